"""Turns the tape on and off as a step goes, and does its rare work. See csrc/torch/tape.h."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._devices import CPU
from ..._interrupts import uninterrupted
from .._compat import patches, private
from .._compat.events import Subscription, Update
from .._compat.modes import CallMode
from .._compat.settings import tuning_watch
from . import roles
from .memory import State
from .replays import ReplayParts, Statistic
from .verifier import ReplayVerifier

_CONSTANTS = (int, bool, str, complex, type(None), type(...))
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


class TapeParts(NamedTuple):
    replays: ReplayParts
    obstacles: tuple[Callable[[], object], ...]  # while any is true, calls cannot be replayed
    is_tuning: Callable[[], bool]  # while it is true, convolutions cannot be replayed
    constant_types: tuple[type, ...] = _CONSTANTS + _TORCH_CONSTANTS


class Recomputer:
    """The mode is on from a step's first saved tensor to its update, and only if the engine wants calls."""

    role_of = staticmethod(roles.role_of)
    complete = staticmethod(roles.complete)
    copy_statistic = Statistic

    def __init__(self, state: State, make_step: Callable[[_core.Tape], _core.Step]) -> None:
        self._swapper, memory = state.swapper, state.memory
        self._replays = ReplayParts(memory.device)
        obstacles = (
            private.count_dispatch_modes,
            private.tracing_state,
            private.is_in_forward_ad,
            private.is_in_transform,
            *([] if memory.index == CPU else [memory.is_capturing]),
        )
        parts = TapeParts(self._replays, obstacles, tuning_watch(memory.index != CPU))
        self.tape = _core.Tape(state, weakref.proxy(self), parts)
        self.step = make_step(self.tape)
        self._mode = CallMode(self.tape.recorder())
        self._verifier = verifier = ReplayVerifier(state, self.step, self.tape, self._replays.generator)
        self.watch, self.note_buffer, self.note_hidden = (
            verifier.watch,
            verifier.note_buffer,
            verifier.note_hidden,
        )
        self.poll_trial, self.check_value = verifier.poll, verifier.check
        self.check_restored, self.check_all_values = verifier.check_restored, verifier.check_all
        self.begin_trial, self.end_trial = verifier.begin_call, verifier.end_call
        self._patches = Subscription()

    def begin_step(self) -> None:
        if self.tape.distrust_suspects():
            self._verifier.forget()
            self._swapper.forget_plans()

    def end_step(self, succeeded: bool) -> None:
        """Backward may come after the block, where writes are not seen. So nothing stays discarded."""
        if not self.tape.is_on:
            return
        try:
            self._mode.switch(False)
            self._mode.is_on = False
            if succeeded:
                self._verifier.check_all()
                self.tape.settle()
        finally:
            self._patches.cancel()
            self._verifier.end_step()
            self.tape.end()

    @uninterrupted
    def start_logging(self) -> None:
        if not self.tape.is_on:
            if not self.tape.begin():
                return
            self._patches.add_patches(*patches.FUSED_ATTENTION)
        self.tape.is_logging = True
        self.update_mode()

    def update_mode(self) -> None:
        wanted = (self.tape.is_logging or self.tape.has_recipes()) and not self.step.hides_calls()
        if wanted != self._mode.is_on and self.step.is_in_forward():
            self._mode.switch(wanted)

    def before_update(self, update: Update) -> None:
        """An update's many small calls are worth neither the time nor a place in the log."""
        if not self.tape.is_on or not self.step.is_here():
            return
        is_in_forward = self.step.is_in_forward()
        with private.without_modes():
            if self.tape.has_recipes() or self.tape.is_trying:
                self._verifier.check_all()
            groups = update.optimizer.param_groups if is_in_forward else ()
            self.tape.before_write(p for group in groups for p in group["params"] if p.grad is not None)
        if is_in_forward:
            self.tape.is_logging = False
            self.update_mode()

    def generator_state(self) -> Tensor:
        return self._replays.generator().get_state()
