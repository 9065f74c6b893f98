"""Views of a deferred tensor, and indexing it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import private
from . import layouts
from .calls import Call, Undeferrable
from .deferred import Deferral, Family, Source
from .formulas import Applied, Operand, Picked
from .pointwise import note_copy

LIKE_ANOTHER = "view_as", "expand_as", "reshape_as"
_OTHERS = (
    "view reshape flatten unflatten transpose swapaxes swapdims permute movedim moveaxis t T mT squeeze "
    "unsqueeze expand narrow select split split_with_sizes chunk tensor_split unbind detach data"
)
VIEWS = *LIKE_ANOTHER, *_OTHERS.split()


def view(call: Call) -> Any:
    own, (tensor, *others) = call.first_deferral(), call.args
    deferral = call.take(tensor, own)
    others = [private.meta_like(each) for each in others] if call.name in LIKE_ANOTHER else others
    if (
        any(isinstance(each, torch.dtype | Tensor) for each in (*call.args[1:], *call.kwargs.values()))
        and call.name not in LIKE_ANOTHER
    ):
        raise Undeferrable
    try:
        made = call.function(deferral.layout, *others, **call.kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise Undeferrable from None
    if made is deferral.layout:
        return tensor
    views, base, shape, family = private.leaves_of(made), deferral.base, deferral.base_shape, own.family
    if views and views[0].untyped_storage() is not deferral.layout.untyped_storage():  # reshape has copied
        if deferral.axis != -1:
            raise Undeferrable
        base, shape, family = deferral.formula, (torch.Size(deferral.lead).numel(), deferral.width), Family()
    formulas = [layouts.formula_of_view(base, shape, each, call.device) for each in views]
    if not all(formulas):
        raise Undeferrable
    is_detached = call.name in ("detach", "data")
    results = call.defer_views(base, shape, views, family, list(filter(None, formulas)), is_detached)
    if not isinstance(made, Tensor):
        return type(made)(results)
    if (made.stride(), made.storage_offset()) == (deferral.layout.stride(), deferral.layout.storage_offset()):
        note_copy(results[0], tensor)
    return results[0]


def _is_list(item: object) -> bool:
    return isinstance(item, Tensor | Sequence)


def _axes_of(item: object) -> int:
    """How many of the tensor's axes an item of an index takes."""
    if item is None or item is ...:
        return 0
    if isinstance(item, slice) or type(item) is int:
        return 1
    if isinstance(item, list | range) and all(type(each) is int for each in item):
        return 1
    if type(item) is not Tensor or item.dtype is torch.uint8:
        raise Undeferrable
    return item.ndim if item.dtype is torch.bool else 1


def _as_number(item: Any) -> Any:
    """Converts an integer tensor with no axes to an int. PyTorch indexes with it as one, and gives a view."""
    if isinstance(item, slice):  # the program may write to a bound before a postponed call reads it
        parts = item.start, item.stop, item.step
        return slice(*(operator.index(each) if hasattr(each, "__index__") else each for each in parts))
    return (
        int(item)
        if type(item) is Tensor and not item.ndim and item.dtype in (torch.int64, torch.int32)
        else item
    )


def index(call: Call) -> Any:
    tensor, key = call.args
    items = list(map(_as_number, key if isinstance(key, tuple) else [key]))
    deferral, left = call.first_deferral(), tensor.ndim - sum(map(_axes_of, items))
    ellipses = [place for place, item in enumerate(items) if item is ...] or [len(items)]
    if left < 0 or len(ellipses) > 1:
        raise Undeferrable
    call.args = tensor, tuple(items)
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * left
    *rows, columns = items
    if not any(map(_is_list, items)) and (deferral.axis != -1 or type(columns) is not int):
        return view(call)
    if deferral.axis != -1 or _axes_of(columns) != 1:
        raise Undeferrable
    if isinstance(columns, slice) and columns == slice(None):
        return _picked_rows(call, call.args[1])
    if not any(map(_is_list, rows)):
        return _picked_columns(call, rows, columns)
    return _picked_elements(call, items)


def _row_numbers(call: Call) -> tuple[Deferral, Tensor]:
    deferral = call.take(call.args[0], call.first_deferral())
    return deferral, torch.arange(torch.Size(deferral.lead).numel(), device=call.device).view(
        *deferral.lead, 1
    )


def _picked_rows(call: Call, key: Any) -> Tensor:
    deferral, numbers = _row_numbers(call)
    rows, sample = numbers[key], torch.empty(deferral.width, dtype=deferral.layout.dtype, device="meta")
    return call.defer(Picked(deferral.formula, rows.flatten()), tuple(rows.shape[:-1]), sample)


def _picked_columns(call: Call, rows: list[Any], columns: Any) -> Tensor:
    """Picks the same columns of each row. A single column would be a view, so it is watched for writes."""
    if isinstance(columns, Tensor) and columns.ndim != 1:
        raise Undeferrable
    deferral, numbers = _row_numbers(call)
    picked, at = numbers[(*rows, 0)], torch.arange(deferral.width, device=call.device)[columns]
    formula = Applied(lambda values: values[:, at], (Picked(deferral.formula, picked.flatten()),))
    assert call.group
    call.group.note_need(call.input_bytes, call.input_bytes * call.args[0].requires_grad)
    (result,) = call.compute(formula, tuple(picked.shape))
    if type(columns) is int:
        call.first_deferral().family.copies.append(Source(call.owner, result.detach()))
    return result


def _picked_elements(call: Call, items: list[Any]) -> Tensor:
    """Indexes every axis with an integer tensor, which takes one element from each picked row."""
    if not all(isinstance(item, Tensor) and item.dtype is not torch.bool for item in items):
        raise Undeferrable
    (deferral, numbers), tensor = _row_numbers(call), call.args[0]
    every = numbers, torch.arange(deferral.width, device=call.device)
    rows, columns = (each.expand(tensor.shape)[tuple(items)] for each in every)
    if rows.numel() > numbers.numel():
        raise Undeferrable
    parts = (
        Picked(deferral.formula, rows.flatten()),
        Operand(call.operand(columns.unsqueeze(-1), is_own=True)),
    )
    assert call.group
    call.group.note_need(call.input_bytes, call.input_bytes * tensor.requires_grad)
    return call.compute(Applied(lambda values, at: values.gather(-1, at)[:, 0], parts), tuple(rows.shape))[0]
