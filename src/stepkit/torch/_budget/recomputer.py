"""Turns the tape on and off as a step goes, and does its rare work. See csrc/torch/call_tape.cpp."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ... import _core
from ..._devices import CPU
from ..._interrupts import uninterrupted
from .._compat import patches, private
from .._compat.events import Subscription, Update
from .._compat.modes import FUSED_LAYERS, CallMode
from .._compat.settings import kernel_settings, tuning_watch
from . import roles
from .checks import ReplayError
from .memory import Registry
from .recipes import Input, Pin, Statistic, generator_of
from .replay import recompute
from .saved import Saved, Swappable
from .trial import Trial

_CONSTANTS = (
    int,
    type(None),
    bool,
    str,
    torch.dtype,
    torch.device,
    type(...),
    complex,
    torch.memory_format,
    torch.layout,
)


class TapeParts(NamedTuple):
    device: torch.device
    version_name: str
    obstacles: tuple[Callable[[], object], ...]  # while any is true, calls cannot be replayed
    setting_getters: tuple[Callable[[], object], ...]
    is_tuning: Callable[[], bool]  # while it is true, convolutions cannot be replayed
    is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
    parameter_type: type = nn.Parameter
    constant_types: tuple[type, ...] = _CONSTANTS
    input_type: type = Input


def _must_run_unseen(module: nn.Module) -> bool:
    return (isinstance(module, FUSED_LAYERS) and not module.training) or private.is_compiled(module)


class Recomputer:
    """The mode is on from a step's first saved tensor to its update, and only if the engine wants calls."""

    role_of = staticmethod(roles.role_of)
    complete = staticmethod(roles.complete)
    copy_statistic = Statistic

    def __init__(self, registry: Registry) -> None:
        self._registry, self._swapper, self._memory = registry, registry.swapper, registry.memory
        device, self._checks = self._memory.device, self._memory.checks
        obstacles = (
            private.count_dispatch_modes,
            private.tracing_state,
            private.is_in_forward_ad,
            private.is_in_transform,
        )
        parts = TapeParts(
            device,
            private.version_name,
            obstacles if self._memory.index == CPU else (*obstacles, self._memory.is_capturing),
            tuple(setting.read for setting in kernel_settings(device.type)),
            tuning_watch(self._memory.index != CPU),
        )
        self._swapper.take_sample = self._checks.take
        self._tape = _core.CallTape(self._swapper, weakref.proxy(self), parts)
        self._mode = CallMode(self._tape.recorder())
        self._trial = trial = Trial(registry, self._tape)
        self.watch, self.note_handle, self.note_hidden = trial.watch, trial.note_handle, trial.note_hidden
        self.poll_trial, self.check_value = trial.poll, trial.check
        self.begin_trial, self.end_trial = trial.begin_call, trial.end_call
        self.is_undecided = self.is_on = False
        self._patches = Subscription()
        self._unseen_calls: set[int] = set()  # the numbers of the running modules that the mode is off for

    def begin_step(self) -> None:
        self._thread = os.getpid(), threading.get_ident()
        self.is_undecided = True
        if self._checks.suspects:
            self._tape.distrust(self._checks.suspects)
            self._checks.suspects = []
            self._trial.forget()
            self._swapper.forget_plans()

    def end_step(self, succeeded: bool) -> None:
        """Backward may come after the block, where writes are not seen. So nothing stays discarded."""
        was_on, self.is_undecided, self.is_on = self.is_on, False, False
        if not was_on:
            return
        try:
            self._mode.switch(False)
            self._mode.is_on = self._checks.can_defer = False
            if succeeded:
                self._trial.check_all()
                self.settle()
        finally:
            self._patches.cancel()
            self._trial.end_step()
            self._tape.end()

    def _is_in_forward(self) -> bool:
        return private.graph_task_id() < 0 and (os.getpid(), threading.get_ident()) == self._thread

    def _update_mode(self) -> None:
        wanted = not self._unseen_calls and (self._tape.is_logging or self._tape.has_recipes())
        if wanted != self._mode.is_on and self._is_in_forward():
            self._mode.switch(wanted)

    def note_saved(self, tensor: Tensor, saved: Saved, running: Mapping[int, nn.Module]) -> None:
        """`running` are the module calls that it was saved in, by number."""
        if not self._is_in_forward():
            return
        if self.is_on:
            self._tape.note_saved(tensor, saved.handle if isinstance(saved, Swappable) else None)
            if self._tape.is_logging:
                return
            self._tape.is_logging = True
        elif self._tape.has_saved():
            self.is_undecided, self.is_on = False, self._tape.begin()
            if self.is_on:
                self._patch_attention()
            self._unseen_calls = {number for number, module in running.items() if _must_run_unseen(module)}
        if self.is_on:
            self._update_mode()

    @uninterrupted
    def _patch_attention(self) -> None:
        self._patches.add_patches(*patches.FUSED_ATTENTION)

    def note_restored(self, saved: Saved, tensor: Tensor) -> None:
        if self._tape.is_trying and isinstance(saved, Swappable):
            self._trial.check_restored(saved.handle, tensor)

    def enter_module(self, number: int, module: nn.Module) -> None:
        if _must_run_unseen(module):
            self._unseen_calls.add(number)
            self._update_mode()

    def leave_module(self, number: int) -> None:
        if number in self._unseen_calls:
            self._unseen_calls.remove(number)
            self._update_mode()

    def begin_backward(self) -> None:
        self._checks.can_defer = self._memory.index != CPU
        if self._tape.is_trying:
            self._trial.poll()

    def end_backward(self) -> None:
        self._checks.can_defer = False
        self._trial.check_all()
        self._tape.end_round()
        self._checks.finish()

    def before_update(self, update: Update) -> None:
        """An update's many small calls are worth neither the time nor a place in the log."""
        if not self.is_on or (os.getpid(), threading.get_ident()) != self._thread:
            return
        with private.without_modes():
            if self._tape.has_recipes() or self._tape.is_trying:
                self._trial.check_all()
            groups = update.optimizer.param_groups if private.graph_task_id() < 0 else ()
            self._tape.before_write(p for group in groups for p in group["params"] if p.grad is not None)
        if private.graph_task_id() < 0:
            self._tape.is_logging = False
            self._update_mode()

    def settle(self) -> None:
        """Recomputes all that is discarded, and forgets every recipe. A fault is raised on use."""
        for handle in self._swapper.discarded():
            with contextlib.suppress(ReplayError):
                recompute(handle, self._memory, before_op=False)
        self._tape.drop_recipes()

    def generator_state(self) -> Tensor:
        return generator_of(self._memory.device).get_state()

    def pin(
        self, tensor: Tensor, storage: UntypedStorage, handle: _core.SwapHandle | None, stays: bool
    ) -> Pin:
        """It `stays` if the program keeps it anyway, so that swapping it would free nothing."""
        if not handle and not stays:
            handle = self._registry.hold(storage, storage.nbytes())
        return Pin(tensor, handle)
