"""The rule for element-wise calls, and helpers that apply any function to rows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import private
from .calls import Call, Undeferrable
from .deferred import DEFERRAL, deferral_of
from .formulas import Applied, Formula, Slot

_CASTS = "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"
_CASTS_AND_COPIES = *_CASTS, "contiguous", "clone"
# PyTorch does not tag these as pointwise in every release.
_UNTAGGED = (
    "gelu silu softplus mish leaky_relu elu hardswish hardtanh relu6 logsigmoid softsign masked_fill where "
    "floor_divide clip isfinite isneginf isposinf negative multiply divide subtract rsub"
)
# Operations that make a wide temporary, besides their inputs and results.
_NORMALISING = "logsumexp", "cross_entropy"


@functools.cache
def is_pointwise(name: str) -> bool:
    if name in _CASTS_AND_COPIES or name in _UNTAGGED.split():
        return True
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    tags = [tag for each in packet.overloads() for tag in getattr(packet, each).tags] if packet else []
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def with_tensors(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Returns the call as a function of its tensor arguments, with no reference to the original tensors."""
    gap = object()
    if any(
        isinstance(leaf, Tensor)
        for each in (*args, *kwargs.values())
        if not isinstance(each, Tensor)
        for leaf in private.leaves_of(each)
    ):
        raise Undeferrable
    values = [gap if isinstance(each, Tensor) else each for each in (*args, *kwargs.values())]
    count, names = len(args), list(kwargs)

    def run(*tensors: Tensor) -> Any:
        given = iter(tensors)
        filled = [next(given) if each is gap else each for each in values]
        return function(*filled[:count], **dict(zip(names, filled[count:], strict=True)))

    return run


def by_rows(
    call: Call, function: Callable[..., Any], tensors: list[Tensor], lead: tuple[int, ...], axis: int
) -> tuple[Formula, Any]:
    """Returns the formula of `function` on the tensors' rows, and its result for a row of zeros.

    The sample result shows the type and width, and how much memory the call would need on whole tensors. It
    is None if the function returns its first argument.
    """
    parts: list[Formula | Slot] = []
    samples = []
    for tensor in tensors:
        width = tensor.shape[axis] if tensor.ndim >= -axis else 1
        if deferral_of(tensor) or tensor.numel() != width:
            parts.append(call.rows(tensor, lead, axis))
            samples.append(torch.zeros(1, width, dtype=tensor.dtype, device=call.device))
        else:  # all rows share this operand; a scalar stays a scalar, since that affects the result's type
            parts.append(call.operand(tensor := tensor.reshape(1, width) if tensor.ndim else tensor))
            samples.append(tensor.detach())
        samples[-1].requires_grad_(tensor.requires_grad and torch.is_grad_enabled())
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.data_ptr()] = tensor.nbytes

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: samples[0]):
            sample = function(*samples)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise Undeferrable from None  # the call on ordinary tensors will say what is wrong
    results = private.leaves_of(sample)
    if not all(isinstance(each, Tensor) and each.device == call.device for each in results):
        raise Undeferrable
    deferred = [row for row, tensor in zip(samples, tensors, strict=True) if deferral_of(tensor)]
    shared = {row.data_ptr() for row, part in zip(samples, parts, strict=True) if isinstance(part, Slot)}
    kept, row_bytes = [size for at, size in saved.items() if at not in shared], deferred[0].nbytes
    normalised = min((size for size in kept if size >= row_bytes), default=row_bytes)
    # Autocast may first copy the rows to a wider type, and their gradient is then made in that type.
    widened = normalised * (normalised > row_bytes and call.operation in _NORMALISING)
    inner = normalised * (call.operation in _NORMALISING)
    made = sum(each.nbytes for each in results if each is not samples[0])
    backward = sum(kept) + inner + made
    backward += max(sum(row.nbytes for row in deferred if row.requires_grad), widened)
    rows = torch.Size(lead).numel()
    assert call.group
    call.group.note_need(
        call.input_bytes + rows * (made + inner + widened), rows * backward * results[0].requires_grad
    )
    return Applied(function, tuple(parts), call.settings), (sample if sample is not samples[0] else None)


def pointwise_formula(
    call: Call, function: Callable[..., Any], tensors: list[Tensor]
) -> tuple[Formula, tuple[int, ...], Tensor | None, int]:
    axis = next(deferral.axis for each in tensors if (deferral := deferral_of(each)))
    try:
        shape = list(torch.broadcast_tensors(*map(private.meta_like, tensors))[0].shape)  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise Undeferrable from None
    width = shape.pop(axis)
    formula, sample = by_rows(call, function, tensors, tuple(shape), axis)
    if sample is not None and not (isinstance(sample, Tensor) and sample.shape == (1, width)):
        raise Undeferrable
    return formula, tuple(shape), sample, axis


def pointwise(call: Call, function: Any = None) -> Tensor:
    """`function` takes the place of the call's own, with the same arguments."""
    name, tensors = call.operation, call.tensors
    if name in _CASTS_AND_COPIES and (len(tensors) > 1 or "memory_format" in call.kwargs):
        is_like_another = name in ("to", "type_as") and len(call.args) == len(tensors) == 2
        is_cast = is_like_another and "memory_format" not in call.kwargs and tensors[1].device == call.device
        if not (is_cast and deferral_of(tensors[0])):
            raise Undeferrable
        function, tensors = functools.partial(Tensor.to, dtype=tensors[1].dtype, **call.kwargs), tensors[:1]
    else:
        function = with_tensors(function or call.function, call.args, call.kwargs)
    formula, lead, sample, axis = pointwise_formula(call, function, tensors)
    if sample is None:  # the call returns its argument
        if name != "contiguous" or tensors[0].is_contiguous():
            return tensors[0]
        if axis != -1:
            raise Undeferrable
        sample = torch.empty(tensors[0].shape[-1], dtype=tensors[0].dtype, device="meta")
    size = torch.Size(lead).numel() * sample.shape[-1]
    like = next((each for each in tensors if (each.ndim, each.numel()) == (len(lead) + 1, size)), None)
    result = call.defer(formula, lead, sample, axis, None if name == "contiguous" else like)
    if like is not None and (deferral := deferral_of(like)):
        vars(result)[DEFERRAL].is_contiguous_when_whole = deferral.is_contiguous_when_whole
    if name == "clone":
        note_copy(result, tensors[0])
    return result


def note_copy(result: Tensor, original: Tensor) -> None:
    own, other = deferral_of(result), deferral_of(original)
    if (
        own
        and other
        and not result.requires_grad
        and (own.axis, result.shape) == (other.axis, original.shape)
    ):
        own.copied = other.copied or other


def dropout(call: Call) -> Tensor:
    """Accepts only a dropout that does nothing, since chunks could not repeat the plain run's mask."""
    given = call.by_name()
    if given["p"] and given["training"]:
        raise Undeferrable
    return given["input"]  # type: ignore[no-any-return]
