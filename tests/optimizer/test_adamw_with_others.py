"""AdamW between the schedulers, loss scalers and wrappers that programs put around it."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from stepkit.torch import AdamW, BlockMomentumOptimizer, DataParallelOptimizer, SwapScheduler, guarded_step


def ones(dtype=torch.float32):
    weight = nn.Parameter(torch.ones(4, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    return weight


def test_a_schedule_may_end_below_zero():
    ours, theirs = ones(), ones()
    for optimizer in torch.optim.AdamW([theirs]), AdamW([ours]):
        schedule = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=20, anneal_strategy="linear")
        for _ in range(20):
            optimizer.step()
            schedule.step()
        assert optimizer.param_groups[0]["lr"] < 0
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_an_empty_first_group_under_a_loss_scaler():
    weight, scaler = nn.Parameter(torch.ones(4)), torch.GradScaler("cpu")
    optimizer = AdamW([{"params": []}, {"params": [weight]}], 0.25, weight_decay=0)
    scaler.scale(weight.sum()).backward()
    assert guarded_step(optimizer, 9.0, scaler=scaler) == 2
    torch.testing.assert_close(weight.detach(), torch.full((4,), 0.75))


@pytest.mark.parametrize("setting", [{"max_norm": 1.0}, {"ema": 0.9}])
def test_a_group_cannot_have_a_setting_of_the_whole_optimizer(setting):
    with pytest.raises(ValueError, match="one setting for all parameters"):
        AdamW([{"params": [ones()], **setting}])


@pytest.mark.parametrize("way", ["alone", "swapped", "data parallel"])
def test_a_step_that_raises_leaves_no_loss_scale(way):
    weight, scaler = ones(), torch.GradScaler("cpu")
    optimizer = DataParallelOptimizer(AdamW([weight])) if way == "data parallel" else AdamW([weight])
    with contextlib.ExitStack() as stack:
        if way == "swapped":
            stack.enter_context(contextlib.closing(SwapScheduler("1MB", optimizer=optimizer, device="cpu")))
        for betas in (2, 2), (0.9, 0.999):
            optimizer.param_groups[0]["betas"] = betas
            optimizer.zero_grad()
            scaler.scale(weight.sum()).backward()
            with pytest.raises(ValueError, match="betas") if betas[0] == 2 else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
    assert optimizer.grad_norm == 2


@pytest.mark.parametrize("wrap", [lambda inner: inner, DataParallelOptimizer])
def test_a_guarded_step_through_accelerates_scaler(request, wrap):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    request.addfinalizer(lambda: AcceleratorState._reset_state(True))  # it is shared by the whole process
    weight, accelerator = ones(), Accelerator(cpu=True)
    accelerator.scaler = torch.GradScaler("cpu")
    optimizer = accelerator.prepare(wrap(AdamW([weight])))
    optimizer.zero_grad()
    accelerator.scaler.scale(weight.sum()).backward()
    assert guarded_step(optimizer) == 2


@pytest.mark.filterwarnings("ignore")  # Lightning's advice on workers and devices
@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_clips_for_it_as_for_pytorch_s(precision, algorithm):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.weight, self.kind, self.skips = ones(), kind, []

        def training_step(self, batch, index):
            overflows = index == 1 and precision == "16-mixed"
            return (self.weight * batch).sum() * (1e38 if overflows else 1)

        def on_train_batch_end(self, *_):
            self.skips.append(getattr(self.trainer.optimizers[0], "skipped", None))

        def configure_optimizers(self):
            return self.kind(self.parameters(), 0.1, eps=1)  # so the step follows the gradient's size

    modules = Module(AdamW), Module(torch.optim.AdamW)
    for module in modules:
        scaler = torch.GradScaler("cpu") if precision == "16-mixed" else None
        lightning.Trainer(
            accelerator="cpu",
            plugins=lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler),
            gradient_clip_val=0.5,
            gradient_clip_algorithm=algorithm,
            max_epochs=1,
            barebones=True,
        ).fit(module, iter([torch.arange(4.0) * step for step in (1, 2, 3)]))
    torch.testing.assert_close(modules[0].weight, modules[1].weight)
    assert modules[0].skips == [False, precision == "16-mixed", False]


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 1e-4), (torch.float16, 1e-5)])
@pytest.mark.parametrize("start", [1.0, -1.0])
def test_small_steps_add_up_across_blocks(dtype, lr, start):
    def run(kind, resumes):
        (weight := ones(kind)).data.fill_(start)
        optimizer = BlockMomentumOptimizer(AdamW([weight], lr), 4, block_momentum=0.75, reset_momentum=False)
        for step in range(400):
            optimizer.step(samples=1)
            if resumes and step % 97 == 0:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return weight.detach(), optimizer.state_dict()["stepkit"]["starts"][0]

    (expected, _), (weight, exact) = run(torch.float32, False), run(dtype, False)
    torch.testing.assert_close(exact - start, expected - start, rtol=0.05, atol=0)
    torch.testing.assert_close(weight.float(), exact, rtol=torch.finfo(dtype).eps / 2, atol=0)
    assert torch.equal(run(dtype, True)[1], exact)
