"""A program's wrapper around one of PyTorch's functions runs as often under a budget as it does plainly."""

import contextlib
import functools
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from chunk_runs import deferring
from same_bits import layers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

from stepkit.torch import MemoryBudget

on_cpu = pytest.mark.parametrize("tier", ["cpu"], indirect=True)


def halving(original):
    return lambda x, *args, **kwargs: original(x / 2, *args, **kwargs)


WRAPPERS = {
    "a function": halving,
    "with the original's name": lambda original: functools.wraps(original)(halving(original)),
    "under a decorator of PyTorch's": lambda original: torch.autocast("cpu", enabled=False)(
        halving(original)
    ),
}
# `__getitem__` is left out: once it has been assigned, Python takes tensors for sequences for good.
CALLS = {
    "a function in Python": (F, "softmax", lambda x: F.softmax(x, -1)),
    "one with two forms": (F, "max_pool1d", lambda x: F.max_pool1d(x, 3, 1, 1)),
    "one with a hidden argument": (
        F,
        "l1_loss",
        lambda x: F.l1_loss(x, torch.ones_like(x), reduction="none", weight=x.detach().abs()),
    ),
    "a native method": (Tensor, "log_softmax", lambda x: x.log_softmax(-1)),
    "a method in Python": (Tensor, "unflatten", lambda x: x.unflatten(-1, (8, 8)).flatten(-2)),
    "a method that an operator does not call": (Tensor, "sub", lambda x: x - 1),
    "backward": (Tensor, "backward", lambda x: x),
}


@on_cpu
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", CALLS)
def test_a_wrapper_runs_once_in_a_recomputed_step(on, name, wrapper):
    owner, attribute, call = CALLS[name]
    with mock.patch.object(owner, attribute, WRAPPERS[wrapper](getattr(owner, attribute))):
        (run,) = on.compare(layers(lambda x, layer: call(x), depth=4, rows=256))
    assert min(run.recomputed[2:]) > 0


@on_cpu
@pytest.mark.parametrize("name", ["a native method", "a method in Python"])
def test_a_partial_method_runs_once(on, name):
    owner, attribute, call = CALLS[name]
    with mock.patch.object(owner, attribute, functools.partialmethod(halving(getattr(owner, attribute)))):
        (run,) = on.compare(layers(lambda x, layer: call(x), depth=4, rows=256))
    assert min(run.recomputed[2:]) > 0


@on_cpu
def test_a_wrapper_of_a_function_that_hides_an_argument_from_modes_runs_once(on):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    wrapping = mock.patch.object(torch.autograd, "backward", wraps=torch.autograd.backward)
    with wrapping as wrapper, on.budget("1GiB", model):
        torch.autograd.backward([model(torch.ones(64, 64)).sum()])
    # A step may check its patch of autograd with a backward pass of no tensors.
    assert [len(call.args[0]) for call in wrapper.call_args_list if call.args[0]] == [1], wrapper.mock_calls
    assert model[0].weight.grad is not None


@on_cpu
def test_a_bound_method_runs_once(on):
    halved = types.MethodType(lambda original, x, dim: original(x / 2, dim), F.softmax)
    with mock.patch.object(F, "softmax", halved):
        (run,) = on.compare(layers(lambda x, layer: F.softmax(x, -1), depth=4, rows=256))
    assert min(run.recomputed[2:]) > 0


@on_cpu
def test_a_wrapper_of_a_method_and_its_operator_runs_once(on):
    halved = halving(Tensor.matmul)
    with mock.patch.multiple(Tensor, matmul=halved, __matmul__=halved):
        (run,) = on.compare(layers(lambda x, layer: x @ torch.eye(64), depth=4, rows=256))
    assert min(run.recomputed[2:]) > 0


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it
def test_the_search_for_wrappers_is_not_compiled():
    def eager(x):  # a graph break in a loop leaves the whole function uncompiled
        for _ in range(2):
            x = F.elu(F.silu(F.softmax(F.relu(x), -1)))
            x = x + 1 if x.sum() > 0 else x
        return x

    torch.compiler.reset()
    layer, compiled = nn.Linear(8, 8), torch.compile(lambda x: eager(x.sin()).cos(), backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True), MemoryBudget("1GiB", device="cpu"):
        compiled(layer(torch.ones(4, 8)).tanh()).sum().backward()
    assert layer.weight.grad.any()


@on_cpu
def test_a_property_runs_once(on):
    with mock.patch.object(Tensor, "mT", property(halving(Tensor.mT.__get__))):
        (run,) = on.compare(layers(lambda x, layer: x.t().mT, depth=4, rows=256))
    assert min(run.recomputed[2:]) > 0


@on_cpu
def test_a_spy_counts_the_programs_calls(on):
    with mock.patch.object(F, "softmax", wraps=F.softmax) as spy:
        on.compare(layers(lambda x, layer: F.softmax(x, -1), depth=4), shares=(4,), steps=3)
    assert spy.call_count == 2 * 3 * 4
    remains = weakref.ref(spy)  # it holds every tensor that it has seen
    del spy
    gc.collect()
    assert remains() is None


@on_cpu
def test_another_librarys_overridable_function_is_left_alone(on):
    def doubled(x):
        return handle_torch_function(doubled, (x,), x) if has_torch_function((x,)) else x * 2

    (run,) = on.compare(layers(lambda x, layer: doubled(x), depth=4))
    assert min(run.recomputed[2:]) > 0


@pytest.mark.parametrize("name", CALLS)
def test_a_wrapper_runs_once_on_a_deferred_tensor(monkeypatch, name):
    owner, attribute, call = CALLS[name]
    gradients = []
    halved = mock.patch.object(owner, attribute, halving(getattr(owner, attribute)))
    with halved, deferring(monkeypatch) as budget:
        for block in contextlib.nullcontext(), budget:
            torch.manual_seed(0)
            layer = nn.Linear(8, 64).double()
            with block:
                F.cross_entropy(call(layer(torch.randn(40, 8).double())), torch.arange(40)).backward()
            gradients.append(layer.weight.grad)
    torch.testing.assert_close(*gradients)
