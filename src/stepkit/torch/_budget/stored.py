"""Finds the memory behind a module's weights, whatever library has quantised or wrapped them.

A subclass that wraps other tensors lists them through `__tensor_flatten__`. Any other subclass has memory of
its own, and keeps what belongs to it, such as its scales, in attributes.
"""

import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._compat import private, sharding

# A buffer or scale under this many bytes stays on the device: it frees too little to be worth moving.
_SMALLEST_EXTRA = 16 << 10
_DEEPEST_ATTRIBUTE = 3  # as in weight.quant_state.state2.absmax
_PLAIN_TYPES = Tensor, nn.Parameter
_NOT_SEARCHED = nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType


def is_subclass(tensor: object) -> bool:
    return type(tensor) not in _PLAIN_TYPES and isinstance(tensor, Tensor)


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def unwrapped(tensor: Any) -> Iterator[Tensor]:
    """The tensor itself, or those inside it. A DTensor's shard is left to FSDP or the program."""
    if not is_wrapper(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__") and not sharding.is_dtensor(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from unwrapped(inner)


def tensors_under(value: object, depth: int = _DEEPEST_ATTRIBUTE) -> Iterator[Tensor]:
    """Searches tuples, lists, dicts and the attributes of plain objects."""
    if isinstance(value, Tensor):
        yield from unwrapped(value)
    elif depth and not isinstance(value, _NOT_SEARCHED):
        members = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", ())
        for member in list(members.values() if isinstance(members, dict) else members):
            yield from tensors_under(member, depth - 1)


def has_subclass_weight(module: nn.Module) -> bool:
    return any(map(is_subclass, private.own_parameters(module).values()))


def extras_of(module: nn.Module) -> list[Tensor]:
    """The module's own large tensors that are not its parameters: buffers, inner tensors and scales."""
    if not (private.own_buffers(module) or has_subclass_weight(module)):
        return []
    found = [
        part for each in private.own_buffers(module).values() if each is not None for part in unwrapped(each)
    ]
    if subclasses := list(filter(is_subclass, private.own_parameters(module).values())):
        for weight in subclasses:
            found += unwrapped(weight) if is_wrapper(weight) else tensors_under(vars(weight))
        # A layer may keep the scales, or a second tensor on the weight's memory, in an object of its own.
        found += tensors_under({name: each for name, each in vars(module).items() if name[0] != "_"})
    made = (each for each in found if not nn.parameter.is_lazy(each))
    return [each for each in made if each.numel() * each.element_size() >= _SMALLEST_EXTRA]
