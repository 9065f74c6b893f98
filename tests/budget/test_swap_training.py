"""Training with weights, gradients and optimizer state swapped, against the same loop with no scheduler."""

import contextlib
import copy
import functools
import io

import pytest
import swap_models
import torch
from swap_tiers import is_on_host, on_host
from torch import optim

from stepkit.torch import EMA, clip_grad_norm_, guarded_step

ADAM = functools.partial(optim.Adam, lr=1e-3)


def weight_bytes(model):
    return sum(p.nbytes for p in model.parameters())


def everything(model, optimizer):
    state = [value for _, own in sorted(optimizer.state_dict()["state"].items()) for value in own.values()]
    return [*model.state_dict().values(), *(value for value in state if isinstance(value, torch.Tensor))]


def assert_same(ours, theirs):
    assert len(ours) == len(theirs) > 0
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(ours, theirs, strict=True))


def whole_update(model, batch, optimizer, block):
    with block:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def update_outside(model, batch, optimizer, block):
    with block:
        model(batch).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def accumulate(model, batch, optimizer, block):
    for part in batch.chunk(2):
        with block:
            model(part).backward()
    with block:
        clip_grad_norm_(model, 0.1)
        optimizer.step()
        optimizer.zero_grad()


def with_closure(model, batch, optimizer, block):
    def closure():
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        return loss

    with block:
        optimizer.step(closure)


@pytest.fixture
def compare(tier, monkeypatch):
    """Trains twice, and returns the reports of the scheduled run. `share` is of the weights' bytes."""
    if tier.emulated:
        # oneDNN's scratch memory would count as the GPU's, and on some processors it is over these budgets.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its workspace is over these budgets

    def run(build, make_optimizer=ADAM, step=whole_update, share=0.5, steps=10, **options):
        results, reports = [], []
        for scheduled in (False, True):
            model = optimizer = None
            model, batch = build(device=tier.device)
            optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
            budget = int(share * weight_bytes(model))
            block = (
                tier.scheduler(budget, model, optimizer, **options) if scheduled else contextlib.nullcontext()
            )
            for _ in range(steps):
                tier.reset_peak()
                step(model, batch, optimizer, block)
                reports += [block.report()] if scheduled else []
            results.append(on_host(everything(model, optimizer)))
        assert_same(*results)
        return reports

    return run


@pytest.mark.parametrize("prefetch", [None, 0, "20KiB"])
@pytest.mark.parametrize("share", [0.25, 0.9, 2.5])
@pytest.mark.slow(but="0.25-None")
def test_wavenet_with_adam(tier, compare, share, prefetch):
    share = share if tier.exact else min(share, 1.5)  # or with its allowance it would fit
    reports = compare(swap_models.wavenet, share=share, max_prefetch_bytes=prefetch)
    assert all(
        report.peak_bytes <= report.budget < report.unswapped_peak_bytes for report in tier.bound(reports)
    )


@pytest.mark.parametrize("step", [update_outside, accumulate, with_closure])
@pytest.mark.parametrize("share", [0.3, 1.5])
@pytest.mark.slow(but="0.3")
def test_other_loops(tier, compare, step, share):
    reports = compare(swap_models.wavenet, step=step, share=share)
    assert not any(report.overshoot_bytes for report in tier.bound(reports))


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(optim.SGD, {}), (optim.SGD, {"momentum": 0.9}), (optim.Adam, {"amsgrad": True}), (optim.AdamW, {})],
)
def test_each_form_of_the_usual_optimizers(tier, compare, kind, options, form):
    def make(parameters):
        groups = [{"params": parameters[::2], "weight_decay": 0.1}, {"params": parameters[1::2]}]
        return kind(groups, lr=1e-2, **options, **form)

    reports = compare(swap_models.wavenet, make, share=0.3, steps=4)
    assert not any(report.overshoot_bytes for report in tier.bound(reports))


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_pytorch_s_other_optimizers_are_sliced_too(tier, compare, name):
    reports = compare(swap_models.wavenet, getattr(optim, name), share=0.3, steps=3)
    assert not any(report.overshoot_bytes for report in tier.bound(reports))


class Normalised(optim.Optimizer):
    """Its parameters are not independent, so slices would give other results."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        for p in parameters:
            p.data -= self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad) / norm / 100


@pytest.mark.exact
def test_an_unknown_optimizer_is_stepped_whole_and_its_new_state_is_overshoot(compare):
    first, *later = compare(swap_models.wavenet, Normalised, steps=3)
    assert first.overshoot_bytes > 0
    assert not any(report.overshoot_bytes for report in later)
    compare(swap_models.wavenet, functools.partial(optim.LBFGS, lr=0.1, max_iter=3), with_closure, steps=2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(compare, reentrant):
    def build(device):
        model, batch = swap_models.wavenet(device=device)
        return swap_models.checkpointed(model, reentrant), batch

    assert compare(build)[-1].moved_bytes


def test_a_transformer_under_autocast_and_a_network_with_batch_norm(compare, tier):
    def step(model, batch, optimizer, block):
        with block, torch.autocast(tier.device, torch.bfloat16):
            model(batch).backward()
        optimizer.step()

    assert compare(functools.partial(swap_models.transformer, 1, 8, 64, 6), step=step, steps=4)[
        -1
    ].moved_bytes
    assert compare(functools.partial(swap_models.resnet, 2, 16, 16), share=0.8, steps=4)[-1].moved_bytes


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.slow
def test_blocks_that_are_compiled(compare):
    def build(device):
        torch.compiler.reset()
        model, batch = swap_models.wavenet(device=device, depth=8)
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
        return model, batch

    assert compare(build, steps=3)[-1].moved_bytes


def test_a_compiled_update(compare):
    def step(model, batch, optimizer, block):
        with block:
            model(batch).backward()
            torch.compile(lambda: optimizer.step(), backend="eager")()

    torch.compiler.reset()
    assert compare(functools.partial(swap_models.wavenet, depth=2), step=step, share=1.5, steps=3)[
        -1
    ].moved_bytes


@pytest.mark.hub
@pytest.mark.large
@pytest.mark.parametrize(("share", "prefetch"), [(4 / 3, None), (1, 0), (3, "16MiB")])
def test_distilgpt2_with_adamw(tier, compare, share, prefetch):
    build, adamw = (
        functools.partial(swap_models.distilgpt2, 1, 16),
        functools.partial(optim.AdamW, fused=True),
    )
    reports = compare(build, adamw, share=share, max_prefetch_bytes=prefetch)
    assert not any(report.overshoot_bytes for report in tier.bound(reports))


def test_a_step_that_fits_moves_nothing(compare):
    assert [report.moved_bytes for report in compare(swap_models.wavenet, share=20, steps=3)[1:]] == [0, 0]


def test_frozen_weights_are_not_written_back(compare):
    def build(device):
        model, batch = swap_models.wavenet(1, 2, 128, device=device)
        model.blocks.requires_grad_(False)
        return model, batch

    # A new plan, as after the 8th run, may put out a weight that has been resident for steps.
    reports = compare(build, share=0.3, steps=15)
    assert all(report.moved_bytes < 0.05 * report.budget / 0.3 for report in reports[12:])


def test_clipping_guarding_averaging_scheduling_evaluating_and_resuming(tier):
    def train(inside, resume_at=None):
        def build():
            model, batch = swap_models.wavenet(device=tier.device)
            optimizer = optim.AdamW(model.parameters(), fused=True)
            schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
            # Where all memory counts, the averages and the weights that they displace need room too.
            budget = weight_bytes(model) // 3 + weight_bytes(model) * (not tier.exact)
            scheduler = None if inside is None else tier.scheduler(budget, model, optimizer)
            return batch, scheduler, [model, optimizer, schedule, EMA(model, 0.9)]

        batch, scheduler, parts = build()
        seen, kept = [], []
        for step in range(8):
            if step == resume_at:
                torch.save([part.state_dict() for part in parts], file := io.BytesIO())
                batch, scheduler, parts = build()
                for part, state in zip(parts, torch.load(io.BytesIO(file.getvalue()), "cpu"), strict=True):
                    part.load_state_dict(state)
            model, optimizer, schedule, ema = parts
            with contextlib.ExitStack() as block:
                block.enter_context(scheduler or contextlib.nullcontext())
                optimizer.zero_grad()
                (model(batch) * (torch.nan if step == 2 else 1)).backward()
                if not inside:
                    block.close()
                seen.append(guarded_step(optimizer, 0.1).nan_to_num())
                schedule.step()
                ema.update()
                with ema.applied(), torch.no_grad():
                    seen.append(model(batch))
                kept = [model.state_dict()] if step == 5 else kept
                if step == 6:
                    model.load_state_dict({name: value * 0.9 for name, value in kept[0].items()})
        return [*seen, *everything(model, optimizer), *kept[0].values()]

    expected = on_host(train(None))
    for inside in (False, True):
        assert_same(train(inside, resume_at=4), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_with_a_quarter_of_the_weights(tier, mode):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = (
        torch.nn.TransformerEncoder(layer, 12).to(tier.device).eval(),
        torch.randn(2, 5, 32).to(tier.device),
    )
    with mode():
        expected = model(x)
    scheduler = tier.scheduler(weight_bytes(model) // 4, model)
    for step in range(14):
        with mode(), scheduler:
            assert torch.equal(model(x), expected)
        report = scheduler.report()
        assert report.peak_bytes <= report.budget
        assert any(op.reads for op in scheduler.trace().ops)
        assert step < 11 or report.moved_bytes == 0


def test_hooks_fire_once_and_the_optimizer_looks_as_usual(tier):
    model, batch = swap_models.wavenet(device=tier.device)
    optimizer, seen = ADAM(model.parameters()), []
    count = len(optimizer.param_groups[0]["params"])

    def hook(given, *_):
        seen.append((given is optimizer, len(given.param_groups[0]["params"])))

    optimizer.register_step_post_hook(hook)
    scheduler = tier.scheduler(weight_bytes(model) // 4, model, optimizer)
    optimizer.register_step_pre_hook(hook)
    optim.lr_scheduler.StepLR(optimizer, 1)
    whole_update(model, batch, optimizer, scheduler)
    assert seen == [(True, count)] * 2
    assert_same(everything(*copy.deepcopy((model, optimizer))), everything(model, optimizer))


def test_the_optimizer_alone(tier):
    results = []
    for scheduled in (False, True):
        model, batch = swap_models.wavenet(device=tier.device)
        optimizer = ADAM(model.parameters())
        block = (
            tier.scheduler(weight_bytes(model) // 2 * (1 if tier.exact else 2), None, optimizer)
            if scheduled
            else contextlib.nullcontext()
        )
        for _ in range(3):
            whole_update(model, batch, optimizer, block)
        results.append(on_host(everything(model, optimizer)))
    assert_same(*results)
    assert block.report().unswapped_peak_bytes > 1.9 * weight_bytes(model)
    assert not any(map(is_on_host, model.parameters()))
