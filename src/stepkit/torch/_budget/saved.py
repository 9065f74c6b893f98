"""Autograd's saved tensors, as storages that the swap engine can move."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._frameworks.torch import inference_mode
from ..._interrupts import uninterrupted
from .._compat import origins, patches, private, sharding
from .._compat.events import Subscription
from .memory import Registry, TorchMemory, is_plain
from .replay import recompute


class Saved:
    """A tensor that stays where it is. Hooks switch off autograd's check for changes, so this makes it."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.version = private.version_of(tensor)

    def unpack(self) -> Tensor:
        if private.version_of(self.tensor) != self.version:
            self.refuse(self.tensor.shape if not self.tensor.is_nested else ())
        return self.tensor

    def refuse(self, shape: Any) -> None:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"[{self.tensor.dtype} {list(shape)}] is at version {private.version_of(self.tensor)}; "
            f"expected version {self.version} instead. Hint: torch.autograd.set_detect_anomaly(True) shows "
            "the operation that saved it"
        )


class Swappable(Saved):
    """A view of a storage that the engine owns. `tensor` is empty, and only shares the version counter."""

    __slots__ = ("handle", "is_conj", "is_neg", "layout", "memory", "writes")

    def __init__(self, tensor: Tensor, handle: _core.SwapHandle, memory: TorchMemory, writes: bool) -> None:
        super().__init__(tensor)
        self.writes = writes
        private.set_data(self.tensor, tensor.new_empty(0))
        self.handle = handle
        self.memory = memory
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.is_conj = tensor.is_conj()
        self.is_neg = tensor.is_neg()

    def unpack(self) -> Tensor:
        if torch.is_inference_mode_enabled():  # whose tensors cannot share a version counter
            with inference_mode(False):
                return self.unpack()
        if private.version_of(self.tensor) != self.version:
            self.refuse(self.layout[1])
        while (contents := self.handle.restore(self.writes)) is None:
            recompute(self.handle, self.memory, before_op=True)
        storage, in_other_stream = contents
        with private.without_transforms():
            view = self.tensor.new_empty(0).set_(storage, *self.layout)
            if in_other_stream:
                self.memory.keep_for_current_stream(view)
            if self.is_conj:
                view = view.conj()
            if self.is_neg:
                view = private.negated_view(view)
            private.set_data(restored := self.tensor.detach(), view)
        return restored


class SavedShard(Saved):
    """A DTensor whose shard the engine owns. `tensor` has an empty shard, and shares the version counter."""

    __slots__ = ("shard",)

    def __init__(self, tensor: Tensor, shard: Swappable) -> None:
        self.tensor = sharding.with_shard(tensor, shard.tensor)
        self.version, self.shard = private.version_of(tensor), shard

    def unpack(self) -> Tensor:
        return sharding.with_shard(super().unpack(), self.shard.unpack())


class Packer:
    """The hook that autograd calls with each tensor that it saves."""

    def __init__(self, registry: Registry, has_state: bool, on_weight: Callable[[int], None] | None) -> None:
        """`on_weight` is given the id of each weight that is saved without having been fetched."""
        self._registry, self._memory = registry, registry.memory
        self._has_state, self._on_weight = has_state, on_weight
        self.saw_own_device = False
        self.other_device: torch.device | None = None

    def pack(self, tensor: Tensor) -> Saved:
        may_be_state = self._has_state and type(tensor) in (Tensor, torch.nn.Parameter) and is_plain(tensor)
        if may_be_state and (state := self._registry.find_state(tensor.untyped_storage())):
            self.saw_own_device = True
            handle, identity = state
            if identity and self._on_weight:
                self._on_weight(identity)
            return Swappable(tensor, handle, self._memory, False)
        if type(tensor) is Tensor:
            return self._pack_activation(tensor, tensor) or Saved(tensor)
        is_sharded = sharding.is_dtensor(tensor) and type(shard := sharding.shard_of(tensor)) is Tensor
        if is_sharded and (saved := self._pack_activation(shard, tensor)):
            return SavedShard(tensor, saved)
        return Saved(tensor)

    def _pack_activation(self, tensor: Tensor, in_graph: Tensor) -> Swappable | None:
        """`in_graph` is the tensor itself, or the DTensor that it is the shard of. None if it cannot move."""
        if tensor.device != self._memory.device:
            self.other_device = tensor.device
            return None
        self.saw_own_device = True
        base = in_graph if (viewed := private.base_of(in_graph)) is None else viewed
        if isinstance(base, torch.nn.Parameter) or not is_plain(tensor) or self._memory.is_capturing():
            return None
        storage = tensor.untyped_storage()
        # Memory that is not PyTorch's own, such as a NumPy array's, would not be freed.
        if not storage.resizable() or not (nbytes := storage.nbytes()):
            return None
        handle = self._registry.save(storage, nbytes, not _is_activation(base))
        return Swappable(tensor, handle, self._memory, True)


def unpack(saved: Saved) -> Tensor:
    return saved.unpack()


class SavedTensorHooks:
    """Gives the tensors that this thread saves to `pack`, until `remove`. Call both methods uninterrupted."""

    def __init__(self, pack: Callable[[Tensor], origins.Packed], is_ignored: Callable[[], bool]) -> None:
        patched = Subscription()
        try:
            patched.add_patches(*patches.ORIGINS)
            hooks = origins.hooks(lambda tensor: (unpack, Saved(tensor)) if is_ignored() else pack(tensor))
            self._block = torch.autograd.graph.saved_tensors_hooks(*hooks)
            self._block.__enter__()
        except BaseException:
            patched.cancel()
            raise
        # Backward may come after the block, so the patches stay until the last saved tensor is freed.
        self._unpatch = weakref.finalize(hooks[1], uninterrupted(patched.cancel))

    def remove(self, has_failed: bool) -> None:
        """A failed step's graph will not be used, but its traceback could keep it alive for long."""
        self._block.__exit__(None, None, None)
        del self._block
        if has_failed:
            self._unpatch()


def _is_activation(tensor: Tensor) -> bool:
    """Inputs, buffers and autocast's cached weights are the program's, until it lets go of them."""
    if tensor.is_leaf:
        return False
    if tensor.element_size() != 2 or (node := tensor.grad_fn) is None:
        return True
    return node.name() != private.cast_node_name or not hasattr(node.next_functions[0][0], "variable")
