"""Turns the tape on and off as a step goes, and does its rare or slow work. See csrc/torch/tape.h."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._devices import CPU
from ..._interrupts import uninterrupted
from .._compat import compiler, patches, private, roles
from .._compat.events import Subscription, Update
from .._compat.modes import CallMode
from .._compat.settings import tuning_check
from .._compat.unwritten import zeroing_unwritten
from .._rewrites.tensor import Deferred
from . import foresight, masks
from .chunker import Chunker
from .cutter import GraphCutter
from .memory import State
from .replays import ReplayParts, Statistic
from .verifier import ReplayVerifier

_CONSTANTS = (int, bool, str, complex, type(None), type(...))
_TORCH_CONSTANTS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


class TapeParts(NamedTuple):
    replays: ReplayParts
    obstacles: tuple[Callable[[], object], ...]  # while any is true, calls cannot be replayed
    is_tuning: Callable[[], bool]  # while it is true, convolutions cannot be replayed
    is_in_function: Callable[[], bool] = private.is_in_function
    deferred_type: type = Deferred  # calls on these are left to their own handler
    unpack_mask: Callable[..., Tensor] = masks.unpack_mask
    constant_types: tuple[type, ...] = _CONSTANTS + _TORCH_CONSTANTS


class Recomputer:
    """Owns the tape and the torch function mode that feeds it. The mode is on until a step's update. In a
    followed step it is on only if the engine wants the calls or still may, or if layers are being deferred.
    """

    complete, may_write_twice = staticmethod(roles.complete), staticmethod(roles.may_write_twice)
    copy_statistic, is_sparse_constant = Statistic, staticmethod(roles.is_sparse_constant)
    is_large_factory = staticmethod(roles.is_large_factory)
    new_bytes = staticmethod(masks.new_bytes)

    def __init__(
        self, state: State, make_step: Callable[[_core.Tape], _core.Step], exact: bool | None, may_swap: bool
    ) -> None:
        self._swapper, memory = state.swapper, state.memory
        self._device, self._replays = memory.device, ReplayParts(memory.device)
        obstacles = (
            private.count_dispatch_modes,
            private.tracing_state,
            private.is_in_forward_ad,
            private.is_in_transform,
            *([] if memory.index == CPU else [memory.is_capturing]),
        )
        is_on_gpu = memory.index != CPU
        self.role_of = functools.partial(roles.role_of, is_on_gpu=is_on_gpu)
        self.zeroing_unwritten = functools.partial(zeroing_unwritten, is_on_gpu=is_on_gpu)
        parts = TapeParts(self._replays, obstacles, tuning_check(is_on_gpu))
        self.tape = _core.Tape(state, weakref.proxy(self), parts)
        self.step = make_step(self.tape)
        self._mode = CallMode(self.step.noting_results(recorder := self.tape.recorder()))
        self.chunker = Chunker(state, self.step, exact, may_swap, recorder, obstacles)
        seeing_products = weakref.WeakMethod(self._seeing_products)
        self.cutter = GraphCutter(state, self.step, exact, lambda: seeing_products()())  # type: ignore[misc]
        self.largest_product = foresight.LargestProduct()
        self._is_in_step = self.is_updating = False
        self._verifier = verifier = ReplayVerifier(state, self.step, self.tape, self._replays.generator)
        self.watch, self.watch_afresh = verifier.watch, verifier.watch_afresh
        self.note_buffer, self.note_hidden = verifier.note_buffer, verifier.note_hidden
        self.poll_trial, self.check_value = verifier.poll, verifier.check
        self.check_restored, self.check_all_values = verifier.check_restored, verifier.check_all
        self.begin_trial, self.end_trial = verifier.begin_call, verifier.end_call
        self._patches = Subscription()

    @property
    def sees_calls(self) -> bool:
        return self._mode.is_on

    def begin_step(self) -> None:
        if self.tape.distrust_suspects():
            self._verifier.forget()
            self._swapper.forget_plans()

    def start(self) -> None:
        """Call it after the engine's step has begun; `begin_step` comes before that."""
        self.chunker.begin_step()
        self.cutter.begin_step()
        self._patches.add_patches(*patches.FUSED_ATTENTION, patches.CHECKPOINT, *compiler.BACKENDS)
        self._is_in_step, self.tape.has_deferred = True, self.chunker.has_deferred
        self.tape.may_log_early = self._swapper.may_recompute()
        self.enter_model()

    def end_step(self, succeeded: bool) -> None:
        """Recomputes all that is discarded, since backward may follow the block, where writes go unseen."""
        try:
            self._mode.switch(False)
            self._mode.is_on = self._is_in_step = False
            if succeeded and self.tape.is_on:
                self._verifier.check_all()
                self.tape.settle_at_end()
        finally:
            self._patches.cancel()
            self.tape.may_log_early = False
            self.end_log()

    def end_log(self) -> None:
        self._verifier.end_step()
        self.tape.end()

    @uninterrupted
    def start_logging(self) -> None:
        if self.tape.is_on or self.tape.begin():
            self.tape.is_logging = True
        else:
            self.end_log()
        self.enter_model()

    def enter_model(self) -> None:
        self.is_updating = False
        self.update_mode()

    def update_mode(self) -> None:
        sees_products = not self.is_updating and (self.chunker.has_deferred or not self._swapper.is_following)
        awaits_first_layer = self.tape.may_log_early and self._swapper.has_tight_step()
        wanted = self.tape.is_logging or self.tape.has_recipes() or sees_products or awaits_first_layer
        wanted = wanted and self._is_in_step and not self.step.hides_calls()
        if wanted != self._mode.is_on and self.step.is_in_forward():
            self._mode.switch(wanted)

    def before_product(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """Returns the deferred result, or None if the call is to run."""
        if private.tracing_state() is not None:  # reading a shape would make TorchScript's tracer warn
            return None
        with private.without_modes():
            result = self.chunker.defer(function, args, kwargs or {})
            self.tape.has_deferred = self.chunker.has_deferred
            if result is None and not self._swapper.has_plan and self.step.is_in_forward():
                self.chunker.expect(size := foresight.bytes_for(function.__name__, args, kwargs or {}))
                if size > self.largest_product.nbytes and not self.chunker.is_running_call:
                    self.largest_product = foresight.LargestProduct(size, foresight.calling_module())
        return result

    def before_write(self, target: object) -> None:
        self.chunker.before_write(private.leaves_of(target))

    @contextlib.contextmanager
    def _seeing_products(self) -> Iterator[None]:
        """Lets products be deferred off the tape: in a checkpoint's second run, or a part of a cut graph."""
        mode = CallMode(self._defer_or_run)
        try:
            mode.switch(True)
            yield
        finally:
            mode.switch(False)

    def _defer_or_run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        kwargs, role = roles.complete(function, args, kwargs), roles.role_of(function, args, kwargs)
        is_product = role and role.is_product and not any(isinstance(each, Deferred) for each in args)
        result = self.before_product(function, args, kwargs) if is_product else None
        return function(*args, **kwargs) if result is None else result

    def for_second_run(self, run: Callable[..., Any]) -> Callable[..., Any]:
        policy, answers = self.chunker.policy, self.chunker.policy.answers

        def run_again(*args: Any, **kwargs: Any) -> Any:
            if not any(answers.values()) and not self.chunker.has_deferred:
                return run(*args, **kwargs)
            with policy.repeating(answers), self._seeing_products():
                return run(*args, **kwargs)

        return run_again

    def around_backward(self) -> object:
        """The context for backward, in which a reentrant checkpoint's layers may be deferred again."""
        return self._seeing_products()

    def before_update(self, update: Update) -> None:
        """Prepares for the writes to the weights, and stops logging: an update's many small calls are not
        worth the time or the space in the log.
        """
        if not self.step.is_here():
            return
        is_in_forward = self.step.is_in_forward()
        if self.tape.is_early:
            self.end_log()
        with private.without_modes():
            if self.tape.has_recipes() or self.tape.is_trying:
                self._verifier.check_all()
            groups = update.optimizer.param_groups if self.tape.is_on else ()
            self.tape.before_write(p for group in groups for p in group["params"] if p.grad is not None)
        if is_in_forward:
            self.tape.is_logging, self.is_updating = False, True
            self.update_mode()

    def with_device(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """For the recipe of a call that takes no tensor. Replays run outside the mode of a default device."""
        return kwargs | {"device": self._device}

    def generator_state(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The generator's state for a random call's recipe; None if the call draws nothing. The copy is in
        NumPy's memory, which is not counted, because no plan allows for it.
        """
        if roles.is_attention_without_dropout(function, args, kwargs):
            return None
        return torch.from_numpy(self._replays.generator().get_state().numpy().copy())
