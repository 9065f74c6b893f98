"""Whatever a program does with a deferred tensor gives what the whole one would, or a refusal by name."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from chunk_runs import deferring
from torch import nn
from torch.nn import functional as F

from stepkit.swap import BudgetError
from stepkit.torch import AdamW
from stepkit.torch._rewrites.tensor import Deferred


def layer_and_input():
    torch.manual_seed(0)
    return nn.Linear(8, 64).double(), torch.randn(4, 10, 8, dtype=torch.float64, requires_grad=True)


def loss_of(y):
    return F.cross_entropy(y.flatten(0, 1), torch.arange(40))


def after_the_loss(action):
    def program(layer, x):
        loss = loss_of(y := layer(x))
        found = action(y, layer, x)
        loss.backward()
        return found, layer.weight.grad

    return program


def after_a_change(change):
    def program(layer, x):
        loss_of(y := layer(x)).backward()
        with torch.no_grad():
            change(layer, x)
        return y.sum(-1).detach(), y.argmax(-1), y[0, 0] + 0

    return program


def retained(layer, x):
    (y := layer(x)).retain_grad()
    loss_of(y).backward()
    return y.grad


def hooked(hook):
    def program(layer, x):
        seen = []
        (y := layer(x)).register_hook(lambda gradient: seen.append(gradient.shape) or hook(gradient))
        loss_of(y).backward()
        return seen, layer.weight.grad

    return program


def gradient_of_the_logits(layer, x):
    return torch.autograd.grad(loss_of(y := layer(x)), y)[0] + 0


def write_through_a_view(layer, x):
    (y := layer(x))[:, 1:].mul_(2)
    return y.sum(-1)


def write_under_a_view(layer, x):
    view = (y := layer(x))[:, 1:]
    y += 1
    return y.sum(-1), view.sum(-1)


def write_after_a_use(layer, x):
    doubled = (y := layer(x)) * 2
    y.neg_()
    return doubled.sum(-1), y.sum(-1)


def write_through_numpy(layer, x):
    (y := layer(x).detach())[0].numpy()[:] = 0
    return y.sum(-1)


def write_through_a_column(layer, x):
    (y := layer(x).detach())[..., 3].zero_()
    return y.sum(-1)


def write_to_an_operand(layer, x):
    y = layer(x) * (factor := torch.ones(64))
    factor.zero_()
    return y.sum(-1)


def write_to_the_input(layer, x):
    with torch.no_grad():
        y = layer(x)
        x += 1
        return y.sum(-1)


def in_inference_mode(layer, x):
    with torch.inference_mode():
        return loss_of(layer(x * 2)[:, :, :50]).item()


def only_some_gradients(layer, x):
    loss = layer(x).logsumexp(-1).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    return first, x.grad, layer.weight.grad


def write_through_a_tensor_index(layer, x):
    (y := layer(x))[torch.tensor(1)].mul_(0)
    return y.sum(-1)


def frozen_meanwhile(layer, x):
    y = layer(x)
    layer.requires_grad_(False)
    loss = loss_of(y)
    layer.requires_grad_(True)
    loss.backward()
    return layer.weight.grad


def unfrozen_meanwhile(layer, x):
    y = layer.requires_grad_(False)(x)
    layer.requires_grad_(True)
    loss_of(y).backward()
    return layer.weight.grad is None, x.grad


def hook_on_its_node(layer, x):
    seen = []
    (y := layer(x)).grad_fn.register_prehook(lambda gradients: seen.append(len(gradients)))
    loss_of(y).backward()
    return seen


def sequence_first(layer, x):
    y = layer(x).transpose(0, 1) / 2
    return y.stride(), y.contiguous().view(-1, 64).logsumexp(-1), y.transpose(0, 1).view(-1, 64).amax(-1)


def indexing(layer, x):
    y, rows = layer(x), torch.tensor([2, 0])
    keys = [
        (rows, slice(None), slice(5), ...),
        (..., [3, 7]),
        (..., 2),
        (1, ..., [0], ...),
        (rows, None),
        (rows, 1, 4),
    ]
    return [y[key].sum(-1) for key in keys]


def teacher_in_inference_mode(layer, x):
    with torch.inference_mode():
        teacher = layer(x * 2)
    F.kl_div(layer(x).log_softmax(-1), (teacher / 2).softmax(-1), reduction="sum").backward()
    return layer.weight.grad


def tensors_like_its_views(layer, x):
    y = layer(x)
    views = y, y.transpose(0, 1), y.transpose(0, 1)[:, 1:, ::2], y.mT, y[:, :1].expand(4, 3, 64)
    return [(made.stride(), made) for made in map(torch.randn_like, views)]


def given_by_keyword(layer, x):
    y = layer(x)
    return [
        torch.zeros_like(input=y),
        torch.flatten(input=y, end_dim=1).sum(-1),
        torch.sum(input=y, dim=-1),
        torch.add(other=1, input=y).sum(-1),
    ]


def write_to_a_keyword(layer, x):
    torch.relu_(input=(y := layer(x).detach()))
    return y.sum(-1)


def copied_by_a_cast(layer, x):
    (y := layer(x)).to(x, copy=True).mul_(2)
    return y.sum(-1)


def write_to_a_slice_s_bound(layer, x):
    part = layer(x)[(bound := torch.tensor(1)) :]
    bound += 1
    return part.sum(-1)


def dropout_in_memory_order(layer, x):
    y = layer(x)
    views = y.transpose(0, 1), y.permute(1, 2, 0), y.mT.softmax(1) * 2, y.transpose(0, 1).softmax(-1)
    return [(made.stride(), made) for made in map(F.dropout, views)]


def flat_views_of_picked_columns(layer, x):
    y = layer(x).mT
    return y.topk(3, 1)[1].view(-1), y.gather(1, torch.ones(4, 2, 10).long()).view(-1)


def write_through_contiguous(layer, x):
    (y := layer(x).detach().mT.cumsum(1)).contiguous().mul_(2)
    return y.sum(1)


def columns_in_tuples(layer, x):
    (y := layer(x))[..., (1, 2)] = 0
    y[..., ()] = 1
    return y.sum(-1)


def write_under_a_mask(layer, x):
    (y := layer(x))[..., torch.eye(10, 64).bool()] = 0
    return y.sum(-1)


def targets_in_bytes(layer, x):
    """In a byte, the default `ignore_index` of -100 is 156."""
    return F.cross_entropy(nn.Linear(8, 200).double()(x).flatten(0, 1), torch.arange(140, 180).byte())


class Stopping(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, gradient: None)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.round().clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


def gradient_of(scores):
    def program(layer, x):
        loss_of(scores(layer(x))).backward()
        return layer.weight.grad

    return program


def new_data(layer, x):
    layer.weight.data = layer.weight.data * 2


# Each has whether a tensor that is computed in chunks refuses it.
PROGRAMS = {
    "printing": (after_the_loss(lambda y, *_: str(y.detach())), False),
    "formatting a row": (after_the_loss(lambda y, *_: f"{y[0, 0].detach()}"), False),
    "pickling": (after_the_loss(lambda y, *_: pickle.loads(pickle.dumps(y.detach()))), False),
    "copying": (after_the_loss(lambda y, *_: copy.deepcopy(y.detach())), False),
    "NumPy": (after_the_loss(lambda y, *_: y[1].detach().cpu().numpy().tolist()), False),
    "an element": (after_the_loss(lambda y, *_: y[1, 2, 3].item()), False),
    "its layout": (
        after_the_loss(lambda y, *_: [(v.shape, v.stride(), v.is_contiguous()) for v in (y, y.mT, y[:, 1:])]),
        False,
    ),
    "a tensor like it": (after_the_loss(lambda y, *_: (torch.ones_like(y), y.new_zeros(2))), False),
    "a check for NaN": (after_the_loss(lambda y, *_: bool(y.isnan().any())), False),
    "concatenation": (after_the_loss(lambda y, *_: torch.cat([y, y]).detach()), False),
    "a list of rows": (after_the_loss(lambda y, *_: [row.argmax(-1) for row in y]), False),
    "an update": (after_a_change(lambda layer, x: torch.optim.SGD(layer.parameters(), lr=1).step()), False),
    "stepkit's update": (after_a_change(lambda layer, x: AdamW(layer.float().parameters()).step()), False),
    "a write to the weight": (after_a_change(lambda layer, x: layer.weight.mul_(2)), False),
    "a write through data": (after_a_change(lambda layer, x: layer.bias.data.mul_(2)), False),
    "a write through NumPy": (after_a_change(lambda layer, x: layer.bias.detach().numpy().fill(0)), True),
    "new data": (after_a_change(new_data), False),
    "a write to the saved input": (after_a_change(lambda layer, x: x.data.zero_()), False),
    "a hook that only watches": (hooked(lambda gradient: None), False),
    "a hook that scales": (hooked(lambda gradient: gradient * 2), True),
    "a hook that replaces": (hooked(lambda gradient: torch.ones(4, 10, 64).double()), True),
    "a hook that doubles": (hooked(lambda gradient: gradient + gradient), True),
    "a hook that adds a number": (hooked(lambda gradient: gradient + torch.tensor(0.1)), False),
    "several paths": (gradient_of(lambda y: y * y + (2 * y).sin() - y.detach()), False),
    "a path that is stopped": (gradient_of(lambda y: Stopping.apply(y) + y), True),
    "a straight-through estimator": (gradient_of(StraightThrough.apply), True),
    **{
        each.__name__: (each, True)
        for each in (
            retained,
            gradient_of_the_logits,
            write_through_a_view,
            write_under_a_view,
            write_through_numpy,
            write_through_a_column,
            write_through_a_tensor_index,
            write_to_a_keyword,
            write_through_contiguous,
            write_under_a_mask,
        )
    },
    **{
        each.__name__: (each, False)
        for each in (
            write_after_a_use,
            write_to_an_operand,
            write_to_the_input,
            in_inference_mode,
            only_some_gradients,
            frozen_meanwhile,
            unfrozen_meanwhile,
            hook_on_its_node,
            sequence_first,
            indexing,
            teacher_in_inference_mode,
            tensors_like_its_views,
            given_by_keyword,
            copied_by_a_cast,
            write_to_a_slice_s_bound,
            dropout_in_memory_order,
            flat_views_of_picked_columns,
            columns_in_tuples,
            targets_in_bytes,
        )
    },
}


def assert_same(found, expected, tolerance):
    if isinstance(expected, str | torch.Size | bool | int):
        assert found == expected
    elif isinstance(expected, list | tuple):
        for own, wanted in zip(found, expected, strict=True):
            assert_same(own, wanted, tolerance)
    else:
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("runs_whole", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_as_the_whole_tensor_or_refused(monkeypatch, name, runs_whole):
    program, is_refused = PROGRAMS[name]
    expected = program(*layer_and_input())
    with deferring(monkeypatch, runs_whole) as budget, budget:
        if is_refused and not runs_whole:
            with pytest.raises(BudgetError, match=r"MemoryBudget: \S+.* only computed in chunks"):
                program(*layer_and_input())
        else:
            assert_same(program(*layer_and_input()), expected, 0 if runs_whole else 1e-12)


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("uses", [1, 2])
def test_one_that_is_read_after_autocast_has_the_plain_bits_in_every_step(monkeypatch, uses, kind):
    def weights(block):
        layer, x = (each.float() for each in layer_and_input())
        trained = [kind(each.detach()) for each in layer.parameters()]
        optimizer = torch.optim.SGD(trained, lr=1)
        for _ in range(3):
            with block:
                with torch.autocast("cpu"):
                    results = [F.linear(x.detach() + use, *trained) for use in range(uses)]
                sum(map(loss_of, results)).backward()
            optimizer.step()
        return trained

    with deferring(monkeypatch, runs_whole=True) as budget:
        assert_same(weights(budget), weights(contextlib.nullcontext()), 0)


def test_it_can_be_read_after_the_block_and_the_update(monkeypatch):
    layer, x = layer_and_input()
    expected, optimizer = layer(x).detach(), torch.optim.SGD(layer.parameters(), lr=1)
    with deferring(monkeypatch) as budget:
        with budget:
            loss_of(y := layer(x)).backward()
        optimizer.step()
        budget.close()
    assert isinstance(y, Deferred)
    torch.testing.assert_close(y.detach().flip(0).flip(0), expected)


def test_one_that_has_room_leaves_the_block_as_an_ordinary_tensor(monkeypatch):
    layer, x = layer_and_input()
    with deferring(monkeypatch, runs_whole=True) as budget, budget:
        assert type(y := layer(x)[:, 1:]) is Deferred
    assert type(y) is torch.Tensor
    assert torch.equal(y, layer(x)[:, 1:])


@pytest.mark.parametrize("runs_whole", [False, True])
def test_its_inputs_are_freed_without_the_collector(monkeypatch, runs_whole):
    layer, x = layer_and_input()
    gc.disable()
    try:
        with deferring(monkeypatch, runs_whole) as budget, budget:
            loss = loss_of(layer(hidden := x.sin()).tanh())
            memory = weakref.ref(hidden.untyped_storage())
            del hidden
            loss.backward()
            del loss
        assert memory() is None
    finally:
        gc.enable()


def operators():
    # The import would forbid every later test to change the settings in torch.backends.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    # These give memory that has not been written, or describe the tensor's storage and not its values.
    left_out = "empty", "as_strided", "resize", "jiterator", "sparse", "to_sparse"
    return [
        op
        for op in op_db
        if torch.float64 in op.supported_dtypes("cpu") and not any(word in op.name for word in left_out)
    ]


def on_a_layer(sample, function, is_in_place):
    """The sample's input goes through a linear layer. Returns all results, and the input's gradient."""
    values = sample.input.detach().clone().requires_grad_()
    selection = torch.eye(2 * values.shape[-1], values.shape[-1], dtype=values.dtype)
    y = F.linear(values, selection)[..., : values.shape[-1]].contiguous()
    torch.default_generator.manual_seed(0)
    results = function(y, *copy.deepcopy(sample.args), **copy.deepcopy(sample.kwargs))
    leaves = torch.utils._pytree.tree_leaves([results, y if is_in_place else ()])
    tensors = [each.flip(()) if isinstance(each, Deferred) else each for each in leaves]
    losses = [
        each.sin().sum()
        for each in tensors
        if isinstance(each, torch.Tensor) and each.requires_grad and each.is_floating_point()
    ]
    return tensors, torch.autograd.grad(sum(losses), values, allow_unused=True) if losses else None


@pytest.mark.large
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("runs_whole", [False, True])
def test_pytorch_s_own_operator_samples(monkeypatch, runs_whole):
    with deferring(monkeypatch, runs_whole, rows=4) as budget:
        counts, faults = compare_on_samples(budget, {"rtol": 0, "atol": 0} if runs_whole else {})
    assert not faults, "\n".join(faults)
    assert counts["compared"] > 700
    assert counts["refused"] <= (0 if runs_whole else counts["compared"] // 8)


def compare_on_samples(budget, tolerance):
    torch.manual_seed(0)
    counts, faults = {"compared": 0, "refused": 0}, []
    for op in operators():
        samples = [
            s
            for s in op.sample_inputs_func(op, "cpu", torch.float64, requires_grad=False)
            if isinstance(s.input, torch.Tensor) and s.input.ndim >= 2 and 0 < s.input.numel() < 2000
        ]
        for function in filter(None, (op.op, op.inplace_variant)):
            for sample in samples[:: len(samples) // 3 + 1]:
                try:
                    expected = on_a_layer(sample, function, function is not op.op)
                except (RuntimeError, TypeError, ValueError):
                    continue
                try:
                    with budget:
                        found = on_a_layer(sample, function, function is not op.op)
                    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)
                    counts["compared"] += 1
                except BudgetError:
                    counts["refused"] += 1
                except Exception as error:
                    faults.append(f"{op.name} {function is not op.op} {sample.summary()}: {error!r}"[:400])
    return counts, faults
