"""Makes autograd behave under stepkit's saved-tensor hooks as it does under none.

Without hooks, autograd keeps the very tensor that an operation was given. So backward sees a later
`tensor.data = ...`, and a custom Function gets the same Python object back. With hooks it keeps only what
they return. This module notes where each saved tensor came from, and three patches (see `patches`) use that.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ... import _core
from . import private

# What a pack function returns: an unpack function, and the argument to call it with.
Packed = tuple[Callable[[Any], Tensor], Any]

_our_unpack_hooks: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
_this_thread = threading.local()


class Origin(weakref.ref[Tensor]):
    """The tensor that the program gave. A strong reference would keep its memory on the device."""

    __slots__ = ("attributes", "kind", "next_node", "producer", "reassigned")

    def __init__(self, tensor: Tensor) -> None:
        self.kind, self.next_node, node = type(tensor), private.next_node_number(), tensor.grad_fn
        may_be_output = node is not None and (
            private.node_number(node) == self.next_node - 1 or isinstance(node, BackwardCFunction)
        )
        # The program may yet add attributes. An output's could lead back to the node that saves it, which
        # would then never be freed.
        self.attributes = (vars(tensor) or None) if may_be_output else vars(tensor)
        self.reassigned: Tensor | None = None

    def note_new_data(self, tensor: Tensor) -> None:
        """An operation's own output keeps the data that it was saved with. An input follows the new data."""
        self.producer = None if tensor.grad_fn is None else private.node_number(tensor.grad_fn)
        if self.producer is None:
            self.reassigned = tensor
        elif self.producer != self.next_node - 1:
            self.reassigned = tensor.detach()  # the tensor itself could lead back to the node that saved it

    def is_output_of_running_node(self) -> bool:
        """Catches the outputs that `note_new_data` took for inputs, since other nodes were made meanwhile."""
        node = private.running_node()
        return node is not None and private.node_number(node) == self.producer

    def as_given(self, restored: Tensor) -> Tensor:
        """The same object if it is alive, and otherwise one with its type and attributes."""
        if (alive := self()) is not None:
            if private.revive:
                private.revive(alive)
            return alive
        if type(restored) is Tensor and self.kind is not Tensor:
            restored = restored.as_subclass(self.kind)
        for name, value in (self.attributes or {}).items():
            vars(restored).setdefault(name, value)
        return restored


def hooks(pack: Callable[[Tensor], Packed]) -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    """A pack hook and an unpack hook. Each tensor that is saved with them keeps the unpack hook alive."""
    unpack = _core.outside_compiler(_unpack)
    _our_unpack_hooks.add(unpack)
    return _core.outside_compiler(lambda tensor: (Origin(tensor), *pack(tensor))), unpack


def _unpack(packed: tuple[Origin, Callable[[Any], Tensor], Any]) -> Tensor:
    origin, unpack, argument = packed
    tensor = unpack(argument)
    caller = sys._getframe().f_back
    if caller and caller.f_code is _saved_tensors.__code__:
        caller.f_locals["origins"].append(origin)
    if origin.reassigned is None or origin.is_output_of_running_node():
        return tensor
    return origin.reassigned.detach()


def _saved_tensors(found: Any, context: Any) -> tuple[Tensor | None, ...]:
    origins: list[Origin] = []  # `_unpack` fills it
    tensors: tuple[Tensor | None, ...] = found.__get__(context)
    if not origins:  # they were saved under other hooks, or under none
        return tensors
    pairs = [(tensor, None if tensor is None else origins.pop(0)) for tensor in tensors]
    return tuple(
        origin.as_given(tensor) if tensor is not None and origin and tensor.grad_fn is not context else tensor
        for tensor, origin in pairs
    )


def wrap_saved_tensors(found: Any) -> property:
    """For `ctx.saved_tensors` in a custom Function."""
    return property(_core.outside_compiler(functools.partial(_saved_tensors, found)))


def _after_new_data(tensor: Tensor, data: Tensor) -> None:
    for reference in weakref.getweakrefs(tensor):
        if isinstance(reference, Origin):
            reference.note_new_data(tensor)


class _DataProperty(property):
    __name__ = "data"  # torch function modes tell PyTorch's attributes apart by this


def wrap_data(found: Any) -> property:
    return _DataProperty(found.__get__, _core.followed_by(found.__set__, _after_new_data))


def are_suspended() -> bool:
    """Whether our hooks have stepped aside in this thread, so that autograd itself keeps what it saves."""
    return "suspended" in vars(_this_thread)


def wrap_disable_hooks(found: Any) -> Any:
    """`torch.func.grad` and its relatives refuse to run under any hooks, so ours step aside for them."""

    @functools.wraps(found)
    def disable(error_message: str, fail_if_non_empty: bool = True) -> None:
        while fail_if_non_empty and (top := private.top_hooks(True)) and top[1] in _our_unpack_hooks:
            vars(_this_thread).setdefault("suspended", []).append(top)
            private.pop_hooks()
        found(error_message, fail_if_non_empty)

    return disable


def wrap_enable_hooks(found: Any) -> Any:
    @functools.wraps(found)
    def enable() -> None:
        found()
        for pair in reversed(vars(_this_thread).pop("suspended", [])):
            torch.autograd.graph.saved_tensors_hooks(*pair).__enter__()

    return enable
