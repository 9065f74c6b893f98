"""Views of a deferred tensor, and indexing it."""

from typing import Any

import torch
from torch import Tensor

from .._compat import private
from . import layouts
from .calls import Call, Undeferrable
from .deferred import Family, state_of
from .formulas import Applied, Operand, Picked
from .pointwise import note_copy

_LIKE_ANOTHER = "view_as", "expand_as", "reshape_as"
_OTHERS = (
    "view reshape flatten unflatten transpose swapaxes swapdims permute movedim moveaxis t T mT squeeze "
    "unsqueeze expand narrow select split split_with_sizes chunk tensor_split unbind detach data"
)
VIEWS = *_LIKE_ANOTHER, *_OTHERS.split()


def view(call: Call) -> Any:
    tensor, state = call.args[0], call.take(call.args[0], call.first_state())
    own = call.first_state()
    others = (
        [private.meta_like(each) for each in call.args[1:]] if (call.name in _LIKE_ANOTHER) else call.args[1:]
    )
    if any(isinstance(each, torch.dtype) for each in others) or len(call.tensors) > 1 + (
        call.name in _LIKE_ANOTHER
    ):
        raise Undeferrable
    try:
        made = call.function(state.layout, *others, **call.kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise Undeferrable from None
    views, base, shape, family = private.leaves_of(made), state.base, state.base_shape, own.family
    if made is state.layout:
        return tensor
    if views and views[0].untyped_storage() is not state.layout.untyped_storage():  # reshape has copied
        if state.axis != -1:
            raise Undeferrable
        base, shape, family = state.formula, (torch.Size(state.lead).numel(), state.width), Family()
    formulas = [layouts.formula_of_view(base, shape, each, call.device) for each in views]
    if not all(formulas):
        raise Undeferrable
    results = call.defer_views(
        base, shape, views, family, list(filter(None, formulas)), call.name in ("detach", "data")
    )
    if isinstance(made, Tensor) and (made.stride(), made.storage_offset()) == (
        state.layout.stride(),
        state.layout.storage_offset(),
    ):
        note_copy(results[0], tensor)
    return results[0] if isinstance(made, Tensor) else type(made)(results)


def index(call: Call) -> Any:
    """A tensor in the index picks rows, or one element of each row that it picks."""
    tensor, key = call.args
    items = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(item, Tensor | list | range) for item in items):
        return view(call)
    if any(state_of(item) for item in items) or (state := call.take(tensor, call.first_state())).axis != -1:
        raise Undeferrable
    numbers = torch.arange(torch.Size(state.lead).numel(), device=call.device).view(*state.lead, 1)
    used = sum(
        item.ndim
        if isinstance(item, Tensor) and item.dtype == torch.bool
        else item is not None and item is not ...
        for item in items
    )
    takes_all = isinstance(items[-1], slice) and items[-1] == slice(None)
    if takes_all or items[-1] is ... or (used < tensor.ndim and not any(item is ... for item in items)):
        rows = numbers[key]
        if rows.shape[-1:] != (1,):
            raise Undeferrable
        sample = torch.empty(state.width, dtype=tensor.dtype, device="meta")
        return call.defer(Picked(state.formula, rows.flatten()), tuple(rows.shape[:-1]), sample)
    if used != tensor.ndim or not all(
        isinstance(item, Tensor) and item.dtype != torch.bool for item in items
    ):
        raise Undeferrable
    rows, columns = (
        each.expand(tensor.shape)[key] for each in (numbers, torch.arange(state.width, device=call.device))
    )
    if rows.numel() > numbers.numel():
        raise Undeferrable
    parts = Picked(state.formula, rows.flatten()), Operand(call.operand(columns.unsqueeze(-1), is_own=True))
    formula = Applied(lambda values, at: values.gather(-1, at)[:, 0], parts)
    assert call.group
    call.group.note_need(call.input_bytes, call.input_bytes * tensor.requires_grad)
    return call.compute(formula, tuple(rows.shape))[0]
