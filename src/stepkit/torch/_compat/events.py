"""Subscribing to step events: module calls, backward passes and optimizer updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import _core
from . import origins, private
from .loaders import Announcement
from .patches import (
    ADDRESS_USERS,
    FINISHED_STATE_DICT,
    LOAD_STATE_DICT,
    Patch,
    movable_storages,
    state_dict_editors,
)


class Update(NamedTuple):
    """A call of `optimizer.step`. `args` starts with the optimizer."""

    optimizer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_compiled: bool


class Subscription:
    """The hooks and patches of one user, such as a budget. Call its methods under `uninterrupted`."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def _enlist(self, listeners: list[Any], listener: object) -> None:
        listeners.append(listener)
        self._undo.append(lambda: listeners.remove(listener))

    def add(self, subscriber: _core.Subscriber, *patches: Patch, outermost: bool = False) -> None:
        """The subscriber gets the events of these patches, and of any patch that another has installed."""
        self.add_patches(*patches)
        subscriber.subscribe(outermost)
        self._undo.append(subscriber.unsubscribe)

    def add_patches(self, *patches: Patch) -> None:
        for patch in patches:
            if not patch.is_permanent():
                patch.acquire()
                self._undo.append(patch.release)

    def add_state_dict_editor(self, edit: Callable[[dict[str, Any]], None]) -> None:
        """`edit` is given what any module's outermost `state_dict` call is about to return."""
        self.add_patches(FINISHED_STATE_DICT)
        self._enlist(state_dict_editors, edit)

    def add_load_listener(self, listeners: list[Any], listener: Callable[[Any], None]) -> None:
        """`listeners` is `patches.before_load` or `patches.after_load`."""
        self.add_patches(LOAD_STATE_DICT)
        self._enlist(listeners, listener)

    def add_data_listener(self, listener: Callable[[torch.Tensor], None]) -> None:
        """`listener` hears of assignments to `data`, but only while the saved-tensor hooks patch `data`."""
        self._enlist(origins.after_new_data, listener)

    def add_listener(self, announcement: Announcement, listener: Callable[[Any, Any], None]) -> None:
        self.add_patches(announcement.patch)
        self._enlist(announcement.listeners, listener)

    def add_movable_storages(self, storages: Callable[[], object]) -> None:
        """`storages()` gives the storages to hold in place while a captured CUDA graph lives."""
        self.add_patches(*ADDRESS_USERS)
        self._enlist(movable_storages, storages)

    def add_updates(
        self, optimizer: Any, before: Callable[[Update], object], after: Callable[[Any], None] | None = None
    ) -> None:
        """With `optimizer` None, hooks every optimizer. `before` may return new (args, kwargs) for `step`."""
        announce = private.untraced(lambda *given: before(Update(*given)))
        pre = register_optimizer_step_pre_hook if optimizer is None else optimizer.register_step_pre_hook
        post = register_optimizer_step_post_hook if optimizer is None else optimizer.register_step_post_hook
        self.add_handle(pre(lambda *given: announce(*given, torch.compiler.is_compiling())))
        if after:
            self.add_handle(post(private.untraced(lambda stepped, args, kwargs: after(stepped))))

    def add_handle(self, handle: torch.utils.hooks.RemovableHandle) -> None:
        self._undo.append(handle.remove)

    def cancel(self) -> None:
        while self._undo:
            self._undo.pop()()
