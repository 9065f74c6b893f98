"""Makes autograd behave under stepkit's saved-tensor hooks as it does under none.

Without hooks, autograd keeps the very tensor that an operation was given. So backward sees a later
`tensor.data = ...`, and a custom Function gets the same Python object back. With hooks it keeps only what
they return. So the hooks (csrc/torch/saved_tensors.cpp) give a saved tensor an `Origin` where the program
could notice the difference, and the patches in `patches.ORIGINS` use that `Origin`.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ... import _core
from . import private, sharding

our_unpack_hooks: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
# Each listener is given a tensor whose `data` has just been assigned to.
after_new_data: list[Callable[[Tensor], None]] = []
_this_thread = threading.local()


class Origin:
    """A weak reference to the tensor that was saved. A strong one would keep its memory on the device."""

    def __init__(self, tensor: Tensor, next_node: int) -> None:
        """`next_node` is the number that autograd's next node was to get when the tensor was saved."""
        self.given, self.kind, self.next_node, node = (
            weakref.ref(tensor),
            type(tensor),
            next_node,
            tensor.grad_fn,
        )
        may_be_output = node is not None and (
            private.node_number(node) == next_node - 1 or isinstance(node, BackwardCFunction)
        )
        # The dict is shared, since the program may yet add attributes. An output's empty dict is not: a later
        # attribute could refer to the node that saves the output, and that cycle would never be freed.
        self.attributes = (vars(tensor) or None) if may_be_output else vars(tensor)
        self.reassigned: Tensor | None = None

    def note_new_data(self, tensor: Tensor) -> None:
        """An operation's own output keeps the data that it was saved with. An input follows the new data."""
        self.producer = None if tensor.grad_fn is None else private.node_number(tensor.grad_fn)
        if self.producer is None:
            self.reassigned = tensor
        elif self.producer != self.next_node - 1:
            self.reassigned = tensor.detach()  # the tensor itself could lead back to the node that saved it

    def _is_output_of_running_node(self) -> bool:
        """Catches the outputs that `note_new_data` took for inputs, since other nodes were made meanwhile."""
        node = private.running_node()
        return node is not None and private.node_number(node) == self.producer

    def as_restored(self, tensor: Tensor) -> Tensor:
        caller = sys._getframe().f_back
        if caller and caller.f_code is _saved_tensors.__code__:
            caller.f_locals["origins"].append(self)
        return (
            tensor
            if self.reassigned is None or self._is_output_of_running_node()
            else self.reassigned.detach()
        )

    def as_given(self, restored: Tensor) -> Tensor:
        """The original tensor object if it is alive, or else `restored` with its type and attributes."""
        if (alive := private.referent(self.given)) is not None:
            return alive
        is_wrapper = self.kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if type(restored) is Tensor and self.kind is not Tensor and not is_wrapper:
            restored = restored.as_subclass(self.kind)
        for name, value in (self.attributes or {}).items():
            vars(restored).setdefault(name, value)
        return restored


def refuse_changed(dtype: torch.dtype, shape: Sequence[int], version: int, expected: int) -> None:
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{dtype} {list(shape)}] is at version {version}; expected version {expected} instead. Hint: "
        "torch.autograd.set_detect_anomaly(True) shows the operation that saved it"
    )


def shard_to_save(tensor: Tensor) -> Tensor | None:
    """The shard of a DTensor that is not a weight, since shards can be swapped. None for other subclasses."""
    if not sharding.is_dtensor(tensor) or any(
        isinstance(each, torch.nn.Parameter) for each in (tensor, tensor._base)
    ):
        return None
    return shard if type(shard := sharding.shard_of(tensor)) is Tensor else None


class SavedDTensor:
    """A DTensor's layout and version counter, without its shard."""

    def __init__(self, tensor: Tensor) -> None:
        self._empty = sharding.with_shard(tensor, sharding.shard_of(tensor).new_empty(0))
        self._version = private.version_of(tensor)

    def around(self, shard: Tensor) -> Tensor:
        if (version := private.version_of(self._empty)) != self._version:
            refuse_changed(self._empty.dtype, self._empty.shape, version, self._version)
        return sharding.with_shard(self._empty, shard.detach())


def _saved_tensors(found: Any, context: Any) -> tuple[Tensor | None, ...]:
    origins: list[Origin] = []  # `Origin.as_restored` fills it
    tensors: tuple[Tensor | None, ...] = found.__get__(context)
    if len(origins) != sum(tensor is not None for tensor in tensors):  # they were not saved by our hooks
        return tensors
    pairs = [(tensor, None if tensor is None else origins.pop(0)) for tensor in tensors]
    return tuple(
        origin.as_given(tensor) if tensor is not None and origin and tensor.grad_fn is not context else tensor
        for tensor, origin in pairs
    )


def wrap_saved_tensors(found: Any) -> property:
    """Wraps a custom Function's `ctx.saved_tensors`. Modes stay on, since it may rerun a checkpoint."""
    return property(_core.outside_compiler(functools.partial(_saved_tensors, found), keeps_modes=True))


def _after_new_data(tensor: Tensor, data: Tensor) -> None:
    for origin in _core.origins_of(sys.modules[__name__], tensor):
        origin.note_new_data(tensor)
    for listener in list(after_new_data):
        listener(tensor)


class _DataProperty(property):
    __name__ = "data"  # torch function modes tell PyTorch's attributes apart by this


def wrap_data(found: Any) -> property:
    setter = _core.chained(_core.after_detaching_saves(found.__set__), _after_new_data)
    return _DataProperty(found.__get__, setter)


def wrap_register_hooks(found: Any) -> Any:
    """A saved tensor takes only one pair of hooks. If it has stepkit's, they pass it on to the new pair."""

    def register_hooks(
        self: Any, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        if self.unpack_hook not in our_unpack_hooks or _core.is_replaced(self.data):
            found(self, pack_hook, unpack_hook)
            return
        with torch.no_grad():
            packed = pack_hook(self.unpack_hook(self.data).detach())
        _core.replace_saved_tensor(self.data, lambda: unpack_hook(packed))

    return register_hooks


def own_hooks() -> Any:
    """This thread's pack and unpack hooks if they are stepkit's, or else None."""
    top = private.current_hooks()
    return top if top and top[1] in our_unpack_hooks else None


def wrap_disable_hooks(found: Any) -> Any:
    """`torch.func.grad` and its relatives refuse to run under any hooks, so stepkit's are suspended."""

    @functools.wraps(found)
    def disable(error_message: str, fail_if_non_empty: bool = True) -> None:
        while fail_if_non_empty and (top := own_hooks()):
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
