"""The deferred tensor as the program sees it: what each call on one does."""

import contextlib
import functools
import re
import sys
from typing import Any

import torch
from torch import Tensor

from .._compat import private, roles
from .._compat.modes import is_pytorchs_own, keep_from_compiler
from .._compat.wrapped import original_of
from . import layouts, pointwise, rules, views
from .calls import Call, Undeferrable
from .deferred import (
    DEFERRAL,
    Deferral,
    Family,
    HasDeferral,
    Source,
    WithHistoryOf,
    deferral_of,
    exchange,
    has_foreign_history,
)
from .formulas import Applied, Picked

# Attributes and methods that do not read a tensor's values.
_METADATA = re.compile(
    r"shape|dtype|device|layout|ndim|size|dim|ndimension|stride|storage_offset|numel|nelement|element_size|itemsize"
    r"|nbytes|requires_grad|grad|output_nr|retains_grad|names|get_device|is_(?!nonzero|set_to|pinned|shared)\w+"
    r"|_is_\w+|_version|_base|_cdata|_backward_hooks=?|register_hook|has_names|__(len|hash|dir)__|result_type"
)
# Functions that make a new tensor from only the shape and the type of their argument.
_MAKERS = re.compile(r"new_\w+|\w+_like")
# Calls on a tensor's place in the graph. In a committed group, its gradient is a `Receipt`.
_AUTOGRAD = "grad_fn", "retain_grad", "backward", "grad"
_PRINTED_WHOLE = 1000  # elements


class Deferred(HasDeferral):
    """A wide tensor that is computed only where it is read. See deferred.py."""

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = original_of(function, sys._getframe(1))
        return _answer(function, *_ordinary_where_possible((args, roles.complete(function, args, kwargs))))

    @classmethod
    def __torch_dispatch__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Handles calls from C++ code, and from autograd, which has already made its nodes by then."""
        with private.without_modes(), torch.no_grad():
            args, kwargs = _ordinary_where_possible((args, kwargs or {}))
            if not (deferrals := _deferrals_in((args, kwargs))):
                return function(*args, **kwargs)
            name, owner = function.__name__.partition(".")[0], deferrals[0].group.owner
            if name == "detach" and private.is_making_subclass():
                return _values_of(name, args[0]).detach()
            if name in ("detach", "alias") or (name == "view" and tuple(args[1]) == args[0].shape):
                return _detached(args[0], deferrals[0])
            if private.writes_or_aliases(function):
                raise owner.refusal(
                    str(function), "writes to or shares the memory of", deferrals[0].layout.nbytes
                )
            args, kwargs = private.map_leaves(functools.partial(_values_of, name), (args, kwargs))
            return function(*args, **kwargs)


def _deferrals_in(values: object) -> list[Deferral]:
    return [deferral for each in private.leaves_of(values) if (deferral := deferral_of(each))]


def _ordinary_where_possible(values: Any) -> Any:
    """C++ may have kept a deferred tensor whose Python object has since become an ordinary one."""
    if not any(deferral.ordinary is not None for deferral in _deferrals_in(values)):
        return values
    return private.map_leaves(
        lambda each: each if (s := deferral_of(each)) is None or s.ordinary is None else s.ordinary, values
    )


def new_tensor(deferral: Deferral, device: torch.device) -> Tensor:
    keep_from_compiler(Deferred.__torch_function__.__code__, and_all_it_calls=True)
    tensor: Tensor = private.wrapper_like(Deferred, deferral.layout, device)
    vars(tensor)[DEFERRAL] = deferral
    return tensor


def become(tensor: Tensor, deferral: Deferral, ordinary: Tensor) -> None:
    """Turns the program's deferred `tensor` object into `ordinary`, in place."""
    if any(ordinary is each for each in private.leaves_of(deferral.call and deferral.call.arguments)):
        ordinary = ordinary.view_as(ordinary)
    if is_foreign := has_foreign_history(tensor, deferral):
        with torch.enable_grad():
            ordinary = WithHistoryOf.apply(tensor, [ordinary])  # type: ignore[no-untyped-call]
    hooks = private.tensor_hooks_of(tensor)
    exchange(tensor, ordinary)
    if hooks is not None and not is_foreign:
        private.set_tensor_hooks(tensor, hooks)
    deferral.ordinary, deferral.sources, deferral.call, deferral.copied = tensor, {}, None, None


def _detached(tensor: Tensor, deferral: Deferral) -> Tensor:
    call = Call(deferral.group.owner, Tensor.detach, (tensor,), {})
    call.group = deferral.group.leader()
    call.note_formula(deferral)
    formulas = [(deferral.formula, deferral.axis)]
    (result,) = call.defer_views(
        deferral.base, deferral.base_shape, [deferral.layout], deferral.family, formulas, True
    )
    vars(result)[DEFERRAL].copied = deferral.copied or deferral
    return result


def _needs_no_values(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "grad_fn":  # a hook on the node would be lost if the tensor then became ordinary
        deferral = vars(args[0])[DEFERRAL]
        return deferral.group.leader().is_committed or deferral.node_number is None
    if name == "type":
        return len(args) == 1 and not kwargs.get("dtype")
    return bool(_METADATA.fullmatch(name)) and function is not torch.autograd.grad


def _stand_in(tensor: Tensor) -> Tensor:
    """A small tensor of the same shape and type, with strides in the same order, which `*_like` keeps."""
    ranks = sorted({0, *tensor.stride()})
    strides = [ranks.index(stride) for stride in tensor.stride()]
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)


def _first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("input")


def _answer(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not (deferrals := _deferrals_in((args, kwargs))):
        return function(*args, **kwargs)
    owner, name = deferrals[0].group.owner, Call.name_of(function)
    with private.without_modes():
        if _needs_no_values(function, name, args, kwargs):
            return function(*args, **kwargs)
        if (
            _MAKERS.fullmatch(name)
            and len(deferrals) == 1
            and deferral_of(first := _first_argument(args, kwargs))
        ):
            options = {key: each for key, each in kwargs.items() if each is not first}
            return function(_stand_in(first), *args[1:], **options)
        if name in (*views.LIKE_ANOTHER, "type_as", "to") and len(args) == 2 and not deferral_of(args[0]):
            return function(args[0], _stand_in(args[1]))
        has_rule = is_pytorchs_own(function) or function.__name__ == "__get__"
        if has_rule and owner.may_defer(deferrals) and kwargs.get("out") is None:
            with contextlib.suppress(Undeferrable):
                return _by_rule(Call(owner, function, args, kwargs).copy_small_arguments())
        for group in {
            deferral.group.leader() for deferral in _deferrals_in(_ordinary_where_possible((args, kwargs)))
        }:
            if name == "grad_fn":
                group.expect_typical_use()
            owner.settle(group, is_cheap=False)
        args, kwargs = _ordinary_where_possible((args, kwargs))
        if _deferrals_in((args, kwargs)):
            return _in_a_committed_group(Call(owner, function, args, kwargs))
    return owner.run(function, args, kwargs)


def _in_a_committed_group(call: Call) -> Any:
    if call.name in _AUTOGRAD:
        return call.function(*call.args, **call.kwargs)
    if call.name in ("__repr__", "__format__") and call.args[0].numel() > _PRINTED_WHOLE:
        return _summary(call.args[0])
    return _on_copies(call)


def _written(call: Call) -> list[Any]:
    """The arguments that the call writes to, going by its name and options."""
    writes = roles.is_in_place(call.name) or call.name.endswith("=") or call.kwargs.get("inplace")
    target = _first_argument(call.args, call.kwargs) if writes else None
    return list(private.leaves_of([target, call.kwargs.get("out")]))


def _by_rule(call: Call) -> Any:
    if not any(isinstance(each, Tensor) for each in _written(call)):
        if rule := rules.rule_for(call):
            return rule(call)
        raise Undeferrable
    deferral, tensor, function = call.first_deferral(), call.args[0], call.function
    is_activation = call.kwargs.get("inplace") or call.name.endswith("elu_")
    (group := deferral.group.leader()).expect_typical_use(not is_activation)  # a write cannot be postponed
    if call.owner.settle(group, is_cheap=False):
        raise Undeferrable
    deferral.require_readable(call.name)
    if deferral.family.copies or (tensor.requires_grad and not torch.is_grad_enabled()):
        raise Undeferrable
    if call.name == "__setitem__":
        result = _with_columns_set(call, deferral)
    elif not pointwise.is_pointwise(call.operation):
        raise Undeferrable
    else:
        result = pointwise.pointwise(
            call, lambda first, *rest, **options: function(first.clone(), *rest, **options)
        )
    if result.shape != tensor.shape or private.tensor_hooks_of(tensor):
        raise Undeferrable
    # The write does not reach the tensor's views or its base, so later reads of those are refused.
    deferral.family.writer = call.name
    exchange(tensor, result)
    return None if call.name == "__setitem__" else tensor


def _with_columns_set(call: Call, deferral: Deferral) -> Tensor:
    """For `x[..., columns] = number`, as when tokens are ruled out."""
    tensor, index, number = call.args
    *others, columns = index if isinstance(index, tuple) else (index,)
    is_all = len(others) == tensor.ndim - 1 and all(isinstance(o, slice) and o == slice(None) for o in others)
    if (
        not (is_all or (len(others) == 1 and others[0] is ...))
        or deferral.axis != -1
        or isinstance(number, Tensor)
        or deferral_of(columns)
        or columns is None
        or (getattr(columns, "ndim", 1) > 1 and torch.as_tensor(columns).dtype in (torch.bool, torch.uint8))
    ):
        raise Undeferrable
    mask = torch.zeros(deferral.width, dtype=torch.bool, device=call.device)
    mask[..., columns] = True
    return pointwise.pointwise(Call(call.owner, Tensor.masked_fill, (tensor, mask, number), {}))


def _values_of(name: str, value: Any) -> Any:
    """For a deferred tensor, an ordinary one with its values and its place in the graph."""
    if not (deferral := deferral_of(value)):
        return value
    owner, is_contiguous_when_whole = deferral.group.owner, deferral.is_contiguous_when_whole
    deferral.require_readable(name)
    owner.require_room(name, deferral.layout.nbytes)
    is_foreign = has_foreign_history(value, deferral) and not deferral.copied
    call = Call(owner, Tensor.clone, (value,), {}, name)
    with (
        torch.set_grad_enabled(torch.is_grad_enabled() and not is_foreign),
        owner.outside_other_hooks(deferral.group),
    ):
        deferral = call.take(value, deferral, at_any_cost=True)
        deferral.group.leader().commit()
        # A random call draws its numbers in memory order, so the copy keeps the tensor's.
        formula, order = layouts.in_memory_order(
            deferral.formula, deferral.lead, deferral.axis, value, call.device
        )
        (copy,) = call.compute(formula, tuple(deferral.lead[each] for each in order))
    places = [each + (each >= value.ndim + deferral.axis) for each in order]
    if (places := [*places, value.ndim + deferral.axis]) != sorted(places):
        copy = copy.movedim(tuple(range(value.ndim)), places)
    if value.is_contiguous() or name == "view" or is_contiguous_when_whole:
        copy = copy.contiguous()
    return WithHistoryOf.apply(value, [copy]) if is_foreign else copy  # type: ignore[no-untyped-call]


def _on_copies(call: Call) -> Any:
    """Runs the call on whole copies. Those that the program keeps are watched: writes reach only the copy."""
    owner, copies = call.owner, dict[int, tuple[Tensor, Family]]()
    if written := _deferrals_in(_written(call)):
        raise owner.refusal(call.name, "writes to", written[0].layout.nbytes)

    def copy_of(value: Any) -> Any:
        if (deferral := deferral_of(value)) and id(value) not in copies:
            copies[id(value)] = _values_of(call.name, value), deferral.family
        return copies[id(value)][0] if deferral else value

    args, kwargs = private.map_leaves(copy_of, (call.args, call.kwargs))
    before = [Source(owner, copy.detach()) for copy, _ in copies.values()]
    with private.with_modes():
        result = owner.run(call.function, args, kwargs)
    storages = [each.untyped_storage() for each in private.leaves_of(result) if owner.is_ordinary(each)]
    for source, (copy, family) in zip(before, copies.values(), strict=True):
        is_addressed = roles.escapes(call.name) and call.name not in ("__reduce_ex__", "__deepcopy__")
        if is_addressed or any(each is copy.untyped_storage() for each in storages) or source.has_changed():
            family.copies.append(source)
        if is_addressed and not isinstance(result, Tensor):
            family.addressed.append(copy)
    return result


def _summary(tensor: Tensor) -> str:
    """PyTorch prints a large tensor from its edges, so only those are computed."""
    deferral, edge = vars(tensor)[DEFERRAL], private.printed_edge()

    def edges(size: int) -> list[int]:
        return [*range(edge + 1), *range(size - edge, size)] if size > 2 * edge else list(range(size))

    rows = torch.arange(torch.Size(deferral.lead).numel(), device=tensor.device).view(deferral.lead)
    for axis, size in enumerate(deferral.lead):
        rows = rows.index_select(axis, rows.new_tensor(edges(size)))
    call, columns = Call(deferral.group.owner, Tensor.__repr__, (tensor,), {}), edges(deferral.width)
    with torch.no_grad():
        call.take(tensor, deferral, at_any_cost=True)
        formula = Applied(lambda values: values[:, columns], (Picked(deferral.formula, rows.flatten()),))
        (sample,) = call.compute(formula, tuple(rows.shape), deferral.axis)
    return private.printed_in_short(sample)
