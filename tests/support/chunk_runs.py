"""Runs a program on a wide layer in float64, plainly, and under a budget that defers the layer."""

import contextlib
import copy
import gc
import warnings

import torch

import stepkit
from stepkit.torch import MemoryBudget
from stepkit.torch._rewrites import policy


@contextlib.contextmanager
def deferring(monkeypatch, runs_whole=False, rows=5, device="cpu"):
    """A budget with room for anything, which treats small layers as if they were too large."""
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ran in chunks")
        patch.setattr(policy, "_SMALLEST_RESULT", 0)
        patch.setattr(policy, "_FEWEST_ROWS", 0)
        patch.setattr(policy, "_MOST_COPIES", 2**50)
        patch.setattr(policy.Policy, "_runs_whole", lambda *_: runs_whole)
        patch.setattr(policy.Policy, "_is_known_to_fit", lambda *_: False)
        patch.setattr(policy.Policy, "rows_in_chunk", lambda *_: rows)
        yield MemoryBudget("50%", device=device)


class InFloat64(torch.overrides.TorchFunctionMode):
    """Models cast to float32 here and there, which would spoil a reference in float64."""

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        args, kwargs = torch.utils._pytree.tree_map(
            lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {})
        )
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs)


def level():
    stepkit.use_virtual_memory()
    gc.collect()
    return stepkit._core.TensorCounter().count()[0]


def outcome(model, program, block=None, autocast=None, scale=1.0):
    """`program(model)` gives a loss. Returns that and every gradient, in float64."""
    model.zero_grad()
    with block or contextlib.nullcontext():
        with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
            loss = program(model)
        (loss * scale).backward()
    named = {name: p.grad / scale for name, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.detach().cpu().double() for name, tensor in (named | {"loss": loss}).items()}


def assert_as_accurate(ours, plain, exact, dtype):
    """No further from float64 than 1.5 times the plain run is.

    A result's own rounding is allowed besides, since the plain run may get a few numbers right by chance.
    """
    assert ours.keys() == plain.keys() == exact.keys()
    for name, wanted in exact.items():
        error, allowed = ((each[name] - wanted).norm().item() for each in (ours, plain))
        rounding = torch.finfo(dtype).eps * wanted.norm().item() * (2 if wanted.numel() < 128 else 0.25)
        assert error <= 1.5 * allowed + rounding, (
            f"{name}: {error:.3g}, against the plain run's {allowed:.3g}"
        )


def compare(model, program, make_budget, dtype=torch.float32, autocast=None, scale=1.0):
    """Returns the outcomes under the budget and without, and the budget's report."""
    exact = outcome(copy.deepcopy(model).double(), program, InFloat64())
    plain = outcome(model := model.to(dtype), program, None, autocast, scale)
    model.zero_grad()
    ours = outcome(model, program, budget := make_budget(), autocast, scale)
    assert_as_accurate(ours, plain, exact, autocast or dtype)
    return ours, plain, budget.report()
