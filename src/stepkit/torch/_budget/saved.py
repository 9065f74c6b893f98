"""Puts the native hooks for saved tensors on, and takes them off. See csrc/torch/saved_tensors.cpp."""

import functools
import weakref

import torch
from torch.autograd.function import BackwardCFunction

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import origins, patches, private
from .._compat.events import Subscription
from .graph_reader import NodeFinder
from .memory import is_plain


class SavedTensorHooks(_core.SavedTensorHooks):
    """They take the tensors that this thread saves, until `remove`. Make and remove them uninterrupted."""

    def __init__(self) -> None:
        super().__init__(origins)
        self._pair = pack, unpack = self.functions()
        self._unhooked: NodeFinder | None = None  # of the nodes since `suspend`
        origins.our_unpack_hooks.add(unpack)
        patched = Subscription()
        try:
            patched.add_patches(*patches.ORIGINS)
            private.push_hooks(pack, unpack)
        except BaseException:
            patched.cancel()
            raise
        # Backward may come after the block, so the patches stay until the last saved tensor is freed.
        self._unpatch = weakref.finalize(unpack, uninterrupted(patched.cancel))

    def begin_step(self, step: _core.Step, swapper: _core.Swapper) -> None:
        self._step, self._swapper = step, swapper
        self.give_to(step)
        step.hooks = self if private.shows_saved_tensors else None

    def end_step(self) -> None:
        self.give_to(None)
        if self._unhooked:
            self.resume()
        del self._step, self._swapper

    def remove(self, has_failed: bool) -> None:
        """A failed step's graph will not be used, but its traceback could keep it alive for long."""
        private.pop_hooks()
        del self._pair
        if has_failed:
            self._unpatch()

    @uninterrupted
    def suspend(self) -> bool:
        """For a step that coasts. Returns False, and does nothing, if the program has hooks of its own on."""
        if private.top_hooks(True) != self._pair:
            return False
        private.pop_hooks()
        if private.top_hooks(True):
            private.push_hooks(*self._pair)
            return False
        self._unhooked = NodeFinder()
        return True

    @uninterrupted
    def resume(self) -> bool:
        """Puts them back, below the program's own. Returns False while `torch.func` forbids all hooks."""
        if not private.are_hooks_enabled() or not self._unhooked:
            return False
        above = []
        while top := private.top_hooks(True):
            above.append(top)
            private.pop_hooks()
        for pair in (self._pair, *reversed(above)):
            private.push_hooks(*pair)
        self._step.graph_reader, self._unhooked = functools.partial(self._catch_up, self._unhooked), None
        return True

    def _catch_up(self, unhooked: NodeFinder, values: object) -> None:
        """Takes over what was saved meanwhile. A custom Function keeps its own, and so the same objects."""
        found = [
            saved
            for node in unhooked.new_below(values)
            if not isinstance(node, BackwardCFunction) and (own := private.saved_without_hooks(node))
            if private.has_unchanged_tensors(node)
            for saved in own
            if type(saved.data) is torch.Tensor and is_plain(saved.data)
        ]
        if not found:
            return
        try:
            self._swapper.begin_catching_up(sum(saved.data.nbytes for saved in found))
            for saved in found:
                saved.register_hooks(*self._pair)
        finally:
            self._swapper.end_catching_up()
