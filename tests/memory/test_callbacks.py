"""The callbacks, against the real frameworks on their own."""

import gc
import os
import re
import subprocess
import sys

import framework_runs
import pytest
import torch
from framework_runs import DECAY, MAX_NORM, ROWS, Killed, Net, callback_for, train
from torch.utils.data import DataLoader

import stepkit
from stepkit.swap import BudgetError
from stepkit.torch import AdamW, DataParallelOptimizer, gather_params, scatter_params

# Both frameworks give advice through warnings.
pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|transformers).*")]
both = pytest.mark.parametrize("framework", ["transformers", "lightning"])


def ours(framework, room=3 << 20):
    """Tensors that other tests have left alive count too."""
    stepkit.use_virtual_memory()
    gc.collect()
    budget = stepkit._core.TensorCounter().count()[0] + room
    return callback_for(framework, budget=budget, max_norm=MAX_NORM, ema_decay=DECAY, profile=True)


def patches():
    return dict(vars(torch.nn.Module)), torch.autograd._engine_run_backward


@both
def test_the_stock_losses_with_averages_a_budget_and_a_profile(framework, tmp_path):
    stock, before = train(framework, None, tmp_path / "stock"), patches()
    run = train(framework, callback := ours(framework), tmp_path)
    assert run.net.losses == pytest.approx(stock.net.losses, rel=1e-4)
    assert min(value for log in run.logs for name, value in log.items() if "grad_norm" in name) > MAX_NORM
    averages = callback.ema.state_dict()["averages"]
    torch.testing.assert_close(averages, [each.float() for each in run.averages])
    scatter_params(averaged := Net().eval(), gather_params(averages))
    weights = gather_params(run.net)
    run.validate()
    assert run.net.validations[-2:] == [pytest.approx(averaged(ROWS[:1])["loss"].item())] * 2
    assert run.net.validations[-1] != pytest.approx(stock.net.validations[-1])
    assert torch.equal(gather_params(run.net), weights)
    assert callback.report.peak_bytes <= callback.budget < callback.report.unswapped_peak_bytes
    assert sum("stepkit/peak_mib" in log for log in run.logs) == 8
    assert {row["calls"] for row in callback.profiler.layers() if row["type"] == "Linear"} == {2}
    assert patches() == before


@both
def test_a_killed_run_resumes_as_the_unbroken_one(framework, tmp_path):
    unbroken, before = train(framework, first := ours(framework), tmp_path / "unbroken"), patches()
    with pytest.raises(Killed):
        train(framework, ours(framework), tmp_path, dies_at=11)
    assert patches() == before
    resumed = train(framework, second := ours(framework), tmp_path, resumes=True)
    assert (resumed.net.losses, resumed.net.validations) == (
        unbroken.net.losses[8:],
        unbroken.net.validations[1:],
    )
    torch.testing.assert_close(
        *(each.ema.state_dict()["averages"] for each in (first, second)), rtol=0, atol=0
    )


@both
def test_stepkit_s_adamw_gives_the_stock_losses_and_resumes(framework, tmp_path):
    stock = train(framework, None, tmp_path / "stock")
    unbroken = train(framework, ours(framework), tmp_path, adamw=AdamW)
    assert unbroken.net.losses == pytest.approx(stock.net.losses, rel=1e-4)
    for adamw in AdamW, torch.optim.AdamW:
        resumed = train(framework, ours(framework), tmp_path, resumes=True, adamw=adamw)
        assert resumed.net.losses == pytest.approx(unbroken.net.losses[8:], rel=0 if adamw is AdamW else 1e-4)


@both
def test_a_checkpoint_without_averages_is_reported(framework, tmp_path, recwarn):
    train(framework, None, tmp_path)
    train(framework, callback_for(framework, ema_decay=DECAY), tmp_path, resumes=True)
    assert sum(bool(re.search("start at (the|its) weights", str(each.message))) for each in recwarn) == 1


@both
def test_a_second_try_after_a_budget_error(framework, tmp_path):
    stock = train(framework, None, tmp_path / "stock")
    with pytest.raises(BudgetError):
        train(framework, callback := ours(framework, room=1000), tmp_path)
    callback.budget = "1TB"
    assert train(framework, callback, tmp_path).net.losses == pytest.approx(stock.net.losses, rel=1e-4)


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("framework", "wrapper"), [("transformers", "ddp"), ("lightning", "ddp"), ("lightning", "fsdp2")]
)
def test_two_ranks(framework, wrapper, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    program = [framework_runs.__file__, framework, wrapper, tmp_path]
    subprocess.run([*launch, *program], check=True, timeout=600, env=environment)
    results = [torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)]
    assert results[0][0] != results[1][0]
    for stock_losses, stock_averages, losses, averages, resumed_losses, resumed_averages in results:
        assert losses == pytest.approx(stock_losses, rel=1e-4)
        torch.testing.assert_close(averages, stock_averages, rtol=0, atol=1e-4, check_dtype=False)
        assert resumed_losses == losses[8:]
        torch.testing.assert_close([averages, resumed_averages], [results[0][3]] * 2, rtol=0, atol=0)


def test_lightning_swaps_the_state_of_every_optimizer():
    import lightning

    class TwoOptimizers(lightning.LightningModule):
        def training_step(self, rows):
            self.manual_backward(self.layers(torch.ones(2, 256)).square().mean())
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(part.parameters()) for part in (self.layers[:1], self.layers[1:])]

    callback = callback_for("lightning", budget=ours("lightning").budget)
    (learner := TwoOptimizers()).automatic_optimization = False
    learner.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12)))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callback, **quiet)
    trainer.fit(learner, DataLoader(ROWS[:2], batch_size=2))
    assert callback.report.peak_bytes <= callback.budget < callback.report.unswapped_peak_bytes


@pytest.mark.parametrize("way", ["plain", "fused", "data parallel"])
def test_lightning_clips_unscaled_gradients(way):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Learner(lightning.LightningModule):
        def training_step(self, rows):
            return self.layer(rows).float().mean()

        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), 1, fused=way == "fused")
            return DataParallelOptimizer(sgd) if way == "data parallel" else sgd

    (learner := Learner()).layer = torch.nn.Linear(16, 1)
    before, callback = gather_params(learner), callback_for("lightning", max_norm=0.01)
    precision = MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, plugins=precision, callbacks=callback, **quiet
    )
    trainer.fit(learner, DataLoader(ROWS[:2], batch_size=2))
    assert (gather_params(learner) - before).norm() == pytest.approx(0.03, rel=0.01)


@pytest.mark.parametrize(
    "wrong", [{"budget": "8 apples"}, {"max_norm": 0}, {"ema_decay": 2}, {"profile": "no"}]
)
def test_bad_arguments(wrong):
    with pytest.raises((TypeError, ValueError), match=r"^StepkitCallback: "):
        callback_for("lightning", **wrong)
