"""Whatever saves, loads, predicts or fails, the trained weights survive and the averages are up to date."""

import contextlib
import copy
import functools
import gc
import importlib.util
import math
import os
import pickle
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from framework_runs import DECAY, Killed, callback_for
from torch.nn.utils import parametrize
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from stepkit.torch import EMA, AdamW, DataParallelOptimizer, MemoryBudget, gather_params

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|transformers).*")]
both = pytest.mark.parametrize("framework", ["transformers", "lightning"])
OTHER = torch.tensor([7.0, 8.0, 9.0])
EVALUATION_HOOKS = [
    *(("lightning", f"on_validation_{moment}") for moment in ("start", "batch_end", "epoch_end", "end")),
    *(("transformers", hook) for hook in ("on_prediction_step", "on_evaluate")),
]
HOOKS = [
    *EVALUATION_HOOKS,
    *(("lightning", f"on_{hook}") for hook in ("train_batch_end", "train_epoch_end", "train_end")),
    *(("transformers", f"on_{hook}") for hook in ("optimizer_step", "step_end", "epoch_end", "train_end")),
]


@pytest.fixture
def fits(monkeypatch):
    """Importing the frameworks takes seconds, so it waits for a test that needs them."""
    import line_fits

    # Trainer collects garbage twice in each run, which would take most of a test's time.
    monkeypatch.setattr("accelerate.utils.memory.gc", SimpleNamespace(collect=lambda: 0))
    return line_fits


@pytest.fixture
def make(fits, framework, tmp_path):
    """Makes a run whose `callback` is ours. `others` are listed before it and after it."""

    def make(before=(), after=(), ours=None, **options):
        callback = callback_for(framework, ema_decay=DECAY, **ours or {})
        run = fits.RUNS[framework](tmp_path, [*before, callback, *after], **options)
        run.callback = callback
        return run

    return make


def reference(fits, framework, folder, **options):
    """The trained weight and its average, from a run without stepkit."""
    line = fits.RUNS[framework](folder, [], **options).fit().line
    return line.weight(), fits.average_of([*line.seen, line.weight()])


@pytest.fixture
def plain(fits, framework, tmp_path):
    return reference(fits, framework, tmp_path)


def average(run):
    return run.callback.ema.state_dict()["averages"][0][0]


def load(run, weight=OTHER):
    run.line.layer.load_state_dict({"weight": weight[None]})


def everything(run):
    """What a run changes for its duration."""
    trainer = run.trainer
    owners = [getattr(trainer, name, None) for name in ("accelerator", "strategy", "fit_loop", "test_loop")]
    methods = {"training_step", "prediction_step", "log", "clip_grad_norm_", "validation_step", "run"}
    wrapped = [methods & set(vars(owner)) for owner in (trainer, *filter(None, owners))]
    limit = trainer.args.max_grad_norm if hasattr(trainer, "args") else trainer.gradient_clip_val
    return dict(vars(torch.nn.Module)), torch.autograd._engine_run_backward, wrapped, limit


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(("framework", "hook"), HOOKS)
def test_a_save_from_any_hook(fits, framework, hook, place, make, plain):
    run = make(**{place: [fits.at(framework, hook, lambda: run.save())]})
    run.fit()
    assert_close(run.saved(), plain)
    assert_close((run.line.weight(), run.line.scored), plain)


@both
def test_a_save_from_a_signal_handler_in_the_middle_of_a_forward_pass(framework, make, plain):
    def interrupt(layer, inputs):
        if not layer.training:
            signal.raise_signal(signal.SIGUSR2)

    (run := make()).line.layer.register_forward_pre_hook(interrupt)
    handler = signal.signal(signal.SIGUSR2, lambda *_: run.save())
    try:
        run.fit()
    finally:
        signal.signal(signal.SIGUSR2, handler)
    assert_close(run.saved(), plain)
    assert_close((run.line.weight(), run.line.scored), plain)


@both
def test_predicting_and_saving_after_the_training(framework, make, plain):
    (run := make().fit()).line.scored = None
    assert_close((run.score("predict"), run.line.weight()), plain[::-1])
    run.save()
    assert_close(run.saved(), plain)


@both
@pytest.mark.parametrize("way", ["load_state_dict", "assign", "data", "reordered"])
def test_weights_that_are_loaded_after_the_training_are_scored(framework, way, make):
    run = make().fit()
    new = run.line.weight().flip(0) if way == "reordered" else OTHER
    if way in ("data", "reordered"):
        run.line.layer.weight.data.copy_(new)
    else:
        run.line.load_state_dict({"layer.weight": new[None].clone()}, assign=way == "assign")
    assert_close((run.score(), run.line.weight(), average(run)), (new,) * 3, rtol=0, atol=0)


@both
@pytest.mark.parametrize("change", ["added", "renamed"])
def test_a_load_into_a_layer_that_has_changed_since_the_training(framework, change, make):
    run = make().fit()
    if change == "added":
        run.line.layer.bias = torch.nn.Parameter(torch.zeros(1))
        run.score()
        run.line.load_state_dict({"layer.bias": OTHER[:1]}, strict=False)
        assert run.score()[3] == OTHER[0]
    else:
        parametrize.register_parametrization(run.line.layer, "weight", torch.nn.Identity())
        run.line.load_state_dict({"layer.parametrizations.weight.original": OTHER[None]})
        assert_close(run.score(), OTHER)


@both
def test_a_load_into_a_model_that_has_been_on_the_meta_device(framework, make):
    run = make().fit()
    run.line.to("meta")
    assert run.callback.ema
    run.line.load_state_dict({"layer.weight": OTHER[None].clone()}, assign=True)
    assert_close(run.score(), OTHER)


@pytest.mark.parametrize("framework", ["lightning"])
def test_a_pruned_model_and_its_checkpoint_are_scored_pruned(framework, make, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning

    others = ModelPruning("l1_unstructured", amount=0.3), ModelCheckpoint(tmp_path, "pruned")
    run = make(others, enable_checkpointing=True).fit()
    for checkpoint in (None, "best"):
        assert_close(run.score(ckpt_path=checkpoint), run.line.weight())
        assert run.line.scored.count_nonzero() < 3


@both
def test_a_load_after_a_layer_has_taken_another_s_name(framework, make):
    line = make().line
    line.layer = torch.nn.Sequential(line.layer)
    run = make(line=line).fit()
    line.layer.insert(0, torch.nn.Linear(3, 3, bias=False))
    line.load_state_dict({"layer.1.weight": OTHER[None]}, strict=False)
    assert_close(run.score()[-3:], OTHER)


@both
def test_a_renamed_weight_keeps_its_average(framework, make, plain):
    run = make().fit()
    parametrize.register_parametrization(run.line.layer, "weight", torch.nn.Identity())
    assert_close(run.score(), plain[1])
    assert_close(run.score(), plain[1])


@both
def test_scoring_and_saving_once_no_weight_has_an_average(framework, make):
    """As after an adapter is merged into a frozen model."""
    run = make().fit()
    run.line.base, run.line.layer = torch.nn.Linear(3, 1).requires_grad_(False), torch.nn.Identity()
    run.save()
    assert_close(run.score(), run.line.weight())


@both
def test_an_export_after_a_load_is_of_the_loaded_weights(framework, make):
    load(run := make().fit())
    run.callback.ema.copy_to()
    assert_close(run.line.weight(), OTHER)


@both
def test_what_replaces_no_weight_keeps_the_averages(framework, make, plain):
    run = make().fit()
    with run.callback.ema.applied():
        run.score()
    run.callback.ema.copy_to()
    run.score()
    load(run, plain[0])
    run.line.bfloat16().float()
    assert_close(run.score(), plain[1])


@pytest.mark.parametrize(("framework", "hook"), HOOKS)
def test_a_load_in_any_hook(fits, framework, hook, make):
    run = make([fits.at(framework, hook, lambda: load(run))])
    run.fit()
    assert_close((run.line.weight(), run.score()), (OTHER, OTHER))


@pytest.mark.parametrize(("framework", "hook"), [*HOOKS, ("lightning", "on_after_backward")])
def test_a_load_that_is_undone_changes_nothing(fits, framework, hook, make, plain):
    def there_and_back():
        weight = run.line.weight()
        load(run)
        load(run, weight)

    run = make([fits.at(framework, hook, there_and_back)])
    assert_close((run.fit().line.weight(), run.score()), plain)


@pytest.mark.parametrize(("framework", "hook"), [EVALUATION_HOOKS[1], EVALUATION_HOOKS[4]])
@pytest.mark.parametrize("discards", [False, True])
def test_a_direct_write_in_an_evaluation(fits, framework, hook, discards, make, plain):
    def write():
        if len(run.line.seen) == fits.STEPS:
            run.line.layer.weight.data.mul_(2)

    run = make([fits.at(framework, hook, write)], ours={"discard_writes": discards})
    with contextlib.nullcontext() if discards else pytest.raises(RuntimeError, match="weight was written"):
        run.fit()
    assert_close((run.line.weight(), average(run)), plain)


@both
def test_a_load_inside_the_program_s_own_block_survives_an_evaluation(framework, make):
    run = make().fit()
    with run.callback.ema.applied():
        load(run)
        run.score()
    assert_close((run.line.weight(), average(run)), (OTHER, OTHER))


@both
def test_the_averages_go_on_from_a_load_and_take_clamping_for_training(fits, framework, make):
    def edit():
        load(run) if len(run.line.seen) == 2 else run.line.layer.weight.detach().clamp_(max=8.5)

    hook = "on_step_begin" if framework == "transformers" else "on_train_batch_start"
    run = make([fits.at(framework, hook, edit)], optimizer=lambda p: torch.optim.SGD(p, 1e-3))
    stepped = []
    with register_optimizer_step_post_hook(lambda *_: stepped.append(run.line.weight())):
        run.fit()
    assert_close(average(run), fits.average_of([OTHER, *stepped[2:]]))


@both
@pytest.mark.parametrize("hook", ["begin", "end"])
def test_weights_that_a_callback_writes_before_or_after_the_steps(fits, framework, hook, make):
    name = "on_train_start" if (framework, hook) == ("lightning", "begin") else f"on_train_{hook}"
    run = make(after=[fits.at(framework, name, lambda: [run.line.layer.weight.data.copy_(OTHER)])])
    line = run.fit().line
    assert_close(run.score(), OTHER if hook == "end" else fits.average_of([*line.seen, line.weight()]))


@pytest.mark.parametrize("framework", ["lightning"])
def test_the_best_checkpoint_of_only_weights(fits, framework, make, plain, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    best = ModelCheckpoint(tmp_path, monitor="loss", save_weights_only=True)
    # A backward pass fails if a save has written to its weights.
    early = fits.at(
        framework, "on_before_backward", lambda: run.trainer.save_checkpoint(tmp_path / "a", True)
    )
    run = make([best, early], enable_checkpointing=True)
    run.line.fault = lambda step, rows, loss: loss + 0 * run.line.layer.weight.square().sum()
    assert_close(run.fit().line.weight(), plain[0])
    assert_close(fits.Learner.load_from_checkpoint(best.best_model_path).line.weight(), plain[1])
    trained = torch.load(best.best_model_path)["stepkit_trained_weights"]
    assert_close(trained, {"line.layer.weight": plain[0][None]})
    assert_close(run.score(ckpt_path="best"), plain[1])


@pytest.mark.parametrize("framework", ["lightning"])
def test_a_frozen_model_is_tested_from_a_checkpoint(framework, make, plain, tmp_path):
    make().fit().save()
    (run := make()).module.freeze()
    assert_close((run.score(ckpt_path=tmp_path / "saved.ckpt"), run.line.weight()), plain[::-1])
    assert not run.line.layer.weight.requires_grad


@pytest.mark.parametrize("framework", ["lightning"])
def test_a_module_that_makes_its_own_callbacks(fits, framework, plain, tmp_path):
    class Module(fits.Learner):
        def configure_callbacks(self):
            return callback_for(framework, ema_decay=DECAY)

    assert_close(fits.InLightning(tmp_path, [], module=Module).fit().score(), plain[1])


@pytest.mark.parametrize("framework", ["transformers"])
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_at_the_end(fits, framework, only_model, make, tmp_path):
    trained, averaged = reference(fits, framework, tmp_path, max_steps=3)
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    first = fits.at(framework, "on_train_end", lambda: run.score())
    run = make([first], save_strategy="steps", save_only_model=only_model, **best)
    assert_close((run.fit().line.weight(), run.line.scored), (trained, averaged))
    assert_close(run.saved("checkpoint-3"), (averaged if only_model else trained, averaged))
    resumed = make().fit(tmp_path / "checkpoint-3")
    assert_close((resumed.line.seen[0], average(resumed)), (trained, run.saved("checkpoint-6")[1]))


@pytest.mark.parametrize("framework", ["transformers"])
def test_a_save_that_makes_no_folder(framework, make, plain, monkeypatch, tmp_path):
    """Under FSDP's sharded state dict `save_model` writes nothing. Accelerate runs FSDP only on GPUs."""
    monkeypatch.setattr("transformers.Trainer.save_model", lambda *_, **__: None)
    make(save_strategy="steps").fit()
    assert_close(torch.load(tmp_path / "checkpoint-6/stepkit_ema.pt")["averages"][0][0], plain[1])


@pytest.mark.parametrize(
    ("framework", "hook"),
    [("transformers", ""), *(each for each in EVALUATION_HOOKS if each[0] == "lightning")],
)
def test_an_optimizer_that_rewrites_the_weights_for_evaluation(fits, framework, hook, make, tmp_path):
    def switch(name):
        return lambda: getattr(run.module.optimizers(), name)()

    others = [
        fits.at(framework, hook, switch("eval")),
        fits.at(framework, "on_train_batch_start", switch("train")),
    ]
    others, options = (others, {"num_sanity_val_steps": 0}) if hook else ([], {})
    stock = run = fits.RUNS[framework](tmp_path, others, optimizer=fits.Rewriting, **options)
    stock.fit()
    run = make(after=others, optimizer=fits.Rewriting, **options)
    assert_close(
        (run.fit().line.seen, run.line.weight()), (stock.line.seen, stock.line.weight()), rtol=0, atol=0
    )
    (run.trainer.optimizers[0] if hook else run.trainer.optimizer).train()
    assert_close(run.score(), fits.average_of([*stock.line.seen, stock.line.weight() - 1]))


SKIPPING = {
    "unfused": (lambda p: torch.optim.AdamW(p, 0.1), True),
    "fused": (lambda p: torch.optim.AdamW(p, 0.1, fused=True), True),
    "stepkit's, scaled": (lambda p: AdamW(p, 0.1), True),
    "stepkit's": (lambda p: AdamW(p, 0.1), False),
    "data parallel": (lambda p: DataParallelOptimizer(torch.optim.AdamW(p, 0.1)), False),
    "no gradient": (lambda p: torch.optim.AdamW(p, 0.1), False),
}


@both
@pytest.mark.parametrize("way", SKIPPING)
@pytest.mark.parametrize("budget", [None, "1TB"])
def test_a_skipped_step_does_not_move_the_averages(fits, framework, way, budget, make):
    def fault(step, rows, loss):
        if step == 3 and way == "no gradient":
            return None if framework == "lightning" else torch.zeros((), requires_grad=True)
        return loss * math.inf if step == 3 else loss

    optimizer, scales = SKIPPING[way]
    scaler = torch.GradScaler("cpu", init_scale=4) if scales else None
    run = make(
        ours={"budget": budget}, line=fits.Line(fault), optimizer=optimizer, scaler=scaler, max_steps=4
    )
    seen = run.fit().line.seen
    assert torch.equal(seen[2], seen[3])
    assert run.callback.ema.state_dict()["updates"] == 3
    assert_close(average(run), fits.average_of([*seen[:3], run.line.weight()]))


@pytest.mark.parametrize("framework", ["lightning"])
def test_the_empty_step_of_a_distributed_checkpoint_is_no_update(fits, framework, make, plain):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    run = make(
        [fits.at(framework, "on_validation_end", lambda: get_state_dict(run.module, run.trainer.optimizers))]
    )
    assert_close(average(run.fit()), plain[1])


@pytest.mark.parametrize("framework", ["lightning"])
def test_deepspeed_s_stage_3_is_refused(framework, make):
    (run := make()).trainer.strategy.zero_stage_3 = True
    with pytest.raises(ValueError, match="stage 3"):
        run.fit()


@pytest.mark.parametrize("framework", ["lightning"])
def test_an_optimizer_that_is_replaced_in_the_run(fits, framework, make, plain):
    replace = fits.at(
        framework, "on_train_epoch_start", lambda: run.trainer.strategy.setup_optimizers(run.trainer)
    )
    run = make([replace])
    assert_close(average(run.fit()), plain[1])


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    ("framework", "hook"),
    [
        *HOOKS,
        *(("lightning", f"on_{hook}") for hook in ("train_start", "train_batch_start", "after_backward")),
        *(("transformers", f"on_{hook}") for hook in ("train_begin", "epoch_begin", "log")),
    ],
)
def test_a_failure_in_any_hook_undoes_everything(fits, framework, hook, place, make, monkeypatch):
    def fail():
        raise Killed

    budgets, close = [], MemoryBudget.close
    monkeypatch.setattr(MemoryBudget, "close", lambda self: (budgets.append(self), close(self)))
    options = {"num_sanity_val_steps": 0} if framework == "lightning" else {}
    ours = {"budget": "1TB", "max_norm": 1e6, "profile": True}
    run = make(**{place: [other := fits.at(framework, hook, fail)]}, ours=ours, **options)
    before = everything(run)
    stock = fits.RUNS[framework](run.folder, [other], **options or {"max_grad_norm": 1e6})
    for each in (stock, run):
        with pytest.raises(Killed):
            each.fit()
    assert everything(run) == before
    assert len(budgets) == (hook != "on_train_begin")
    assert_close(run.line.weight(), stock.line.weight())


@pytest.mark.parametrize("framework", ["transformers"])
@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin", "on_step_end", "on_epoch_end"])
def test_a_failure_with_a_callback_that_was_added_later(fits, framework, hook, tmp_path):
    def fail():
        raise Killed

    before = everything(run := fits.InTransformers(tmp_path, []))
    run.trainer.add_callback(callback_for(framework, budget="1TB", max_norm=5, ema_decay=DECAY, profile=True))
    run.trainer.add_callback(fits.at(framework, hook, fail))
    with pytest.raises(Killed):
        run.fit()
    assert everything(run) == before


@pytest.mark.parametrize("framework", ["transformers"])
def test_a_failure_that_the_program_catches_does_not_end_the_run(fits, framework, make, plain):
    def evaluate_nonsense():
        with pytest.raises(RuntimeError, match="shapes"):
            run.trainer.evaluate([{"x": torch.ones(5), "labels": 0}])

    run = make([fits.at(framework, "on_step_end", evaluate_nonsense)])
    assert_close((run.fit().line.weight(), average(run)), plain)


@both
def test_the_model_can_be_copied_and_pickled_in_a_run(fits, framework, make):
    sizes = []
    hook = fits.at(
        framework,
        HOOKS[1][1] if framework == "lightning" else "on_prediction_step",
        lambda: sizes.append(b"stepkit" in pickle.dumps(copy.deepcopy(run.line))),
    )
    run = make([hook])
    run.fit()
    assert set(sizes) == {False}


STRATEGIES = "ddp_fork", "ddp_spawn", "pytorch_lightning.ddp_fork"


@pytest.fixture(scope="module")
def spawned(tmp_path_factory):
    """One program tries both strategies, each in a folder of its own, so it imports Lightning only once."""
    folder, program = tmp_path_factory.mktemp("spawned"), importlib.util.find_spec("line_fits").origin
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(folder)}
    subprocess.run([sys.executable, program, folder, *STRATEGIES], check=True, timeout=600, env=environment)
    return folder


@pytest.mark.subprocess
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_averages_come_back_from_spawned_ranks(fits, strategy, spawned):
    seen, (saved, weight, scored) = (torch.load(spawned / strategy / f) for f in ("seen.pt", "results.pt"))
    assert_close((*saved, weight), (seen[-1], fits.average_of(seen), seen[-1]))
    assert scored == pytest.approx(fits.average_of(seen)[0].item())
    assert not list(spawned.glob("stepkit-*"))


# The frameworks' finders. Stepkit's budget is real here, but what it refuses is simulated.

ALL = {"budget": "1TB", "max_norm": 0.5, "profile": True}


@pytest.fixture(params=["in the step", "at the next step"])
def line(request, fits, monkeypatch):
    """A model whose budget refuses a batch of more than 8 rows."""
    start, overshot = MemoryBudget.__enter__, []

    def refuse(*_):
        raise RuntimeError("CUDA out of memory.")

    def enter(budget):
        if budget in overshot:
            refuse(overshot.clear())
        line.budget = budget
        return start(budget)

    def fault(step, rows, loss):
        if len(rows) > 8 and line.budget:
            refuse() if request.param == "in the step" else overshot.append(line.budget)
        line.rows = len(rows)
        return loss

    monkeypatch.setattr(MemoryBudget, "__enter__", enter)
    monkeypatch.setattr("gc.collect", lambda: 0)  # the finders' collections would take most of the time
    (line := fits.Line(fault)).budget = None
    return line


@pytest.mark.parametrize("framework", ["transformers"])
@pytest.mark.parametrize("options", [{}, {"eval_steps": 1}, {"max_steps": 1, "eval_strategy": "no"}], ids=str)
def test_trainer_finds_a_batch_size(fits, framework, options, line, make):
    run = make(ours=ALL, line=line, auto_find_batch_size=True, per_device_train_batch_size=32, **options)
    before = everything(run)
    steps = run.fit().trainer.state.global_step
    assert 4 < line.rows <= 8
    assert everything(run) == before
    assert_close(average(run), fits.average_of([*line.seen[-steps:], line.weight()]))
    assert (line.weight() - line.seen[-1]).norm() == pytest.approx(0.05 * 0.5, rel=1e-3)


@pytest.mark.parametrize("framework", ["lightning"])
@pytest.mark.parametrize("way", ["power", "binsearch", "one step", "callback", "in the run"])
def test_lightning_finds_a_batch_size(fits, framework, way, line, make):
    from lightning.pytorch.callbacks import BatchSizeFinder
    from lightning.pytorch.tuner import Tuner

    class Later(BatchSizeFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_start(self, trainer, module):
            self.scale_batch_size(trainer, module)

    finders = {"callback": [BatchSizeFinder()], "in the run": [Later()]}.get(way, [])
    run, first = make(finders, ours=ALL, line=line), line.weight()
    before = everything(run)
    if not finders:
        options = {"steps_per_trial": 1} if way == "one step" else {"mode": way}
        Tuner(run.trainer).scale_batch_size(run.module, **options)
    updates = run.fit().callback.ema.state_dict()["updates"]
    assert 7 <= line.rows <= 8
    assert everything(run) == before
    assert_close(line.seen[-updates], first)
    assert_close(average(run), fits.average_of([*line.seen[-updates:], line.weight()]))


@pytest.mark.parametrize("framework", ["lightning"])
def test_lightning_s_learning_rate_finder_leaves_no_trace(framework, make):
    from lightning.pytorch.tuner import Tuner

    alone, run = make(ours=ALL).fit(), make(ours=ALL)
    Tuner(run.trainer).lr_find(run.module, num_training=5, update_attr=False)
    assert_close((run.fit().line.weight(), average(run)), (alone.line.weight(), average(alone)))


def level():
    """The bytes that a budget counts before a test has made anything."""
    gc.collect()
    with (idle := MemoryBudget("1TB")):
        pass
    peak = idle.report().peak_bytes
    idle.close()
    return peak


@both
def test_the_advice_for_another_model_can_be_followed(framework, make):
    size = level() + 3 * 2**20
    teacher = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))  # 4 MiB
    with pytest.raises(MemoryError, match="stepkit run --budget") as raised:
        make(ours={"budget": size}).fit()
    assert "model= a list" not in str(raised.value)
    del teacher


@both
def test_a_budget_below_the_weights_moves_every_average(fits, framework, make):
    class Wide(fits.Line):
        def __init__(self):
            super().__init__(lambda step, rows, loss: loss * math.inf if step == 2 else loss)
            self.wide = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))  # 4 MiB

        def forward(self, x, labels=None):
            return super().forward(x + self.wide(x[:, :1].expand(-1, 256))[:, :3])

        def weight(self):
            return gather_params(self.layer).clone()

    def results(budget):
        own = EMA(line := Wide(), DECAY)
        optimizer = functools.partial(AdamW, max_norm=0.5, ema=own, state_bits=8)
        scaler = torch.GradScaler("cpu", init_scale=4)
        run = make(ours={"budget": budget}, line=line, optimizer=optimizer, scaler=scaler, max_steps=4).fit()
        assert budget is None or run.callback.report.peak_bytes <= budget
        states = own.state_dict(), run.callback.ema.state_dict()
        assert [state["updates"] for state in states] == [3, 3]
        assert_close(*(state["averages"] for state in states))
        return line.state_dict(), line.scored, states[1]["averages"]

    assert_close(results(level() + 3 * 2**20), results(None), rtol=0, atol=0)


@both
def test_a_finder_ends_at_a_batch_that_a_real_budget_accepts(fits, framework, make, monkeypatch):
    from lightning.pytorch.tuner import Tuner

    def fault(step, rows, loss):
        tried.append(len(rows))
        return loss + torch.zeros(len(rows), 2**20)[0, 0]  # a temporary of 4 MiB a row

    size, tried = level() + 34 * 2**20, []
    monkeypatch.setattr("gc.collect", lambda: 0)
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 16}
    run = make(ours={"budget": size}, line=fits.Line(fault), **options if framework == "transformers" else {})
    if framework == "lightning":
        Tuner(run.trainer).scale_batch_size(run.module)
    line = run.fit().line
    assert max(tried) == 16
    assert 4 < tried[-1] <= 8
    assert run.callback.report.peak_bytes <= size
    assert_close(average(run), fits.average_of([*line.seen[-fits.STEPS :], line.weight()]))
