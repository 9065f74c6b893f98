"""Puts the native hooks for saved tensors on, and takes them off. See csrc/torch/saved_tensors.cpp."""

import weakref

import torch

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import origins, patches
from .._compat.events import Subscription

_cancel = uninterrupted(Subscription.cancel)


class SavedTensorHooks(_core.SavedTensorHooks):
    """Hooks for the tensors that this thread saves, until `remove`. Make and remove them uninterrupted."""

    def __init__(self) -> None:
        super().__init__(origins)
        pack, unpack = self.functions()
        origins.our_unpack_hooks.add(unpack)
        patched = Subscription()
        try:
            patched.add_patches(*patches.ORIGINS)
            self._block = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
            self._block.__enter__()
        except BaseException:
            patched.cancel()
            raise
        # Backward may come after the block, so the patches stay until the last saved tensor is freed.
        self._unpatch = weakref.finalize(unpack, _cancel, patched)

    def remove(self, has_failed: bool) -> None:
        """After a failure the patches go at once: the graph is unused, but a traceback may keep it alive."""
        self._block.__exit__(None, None, None)
        del self._block
        if has_failed:
            self._unpatch()
