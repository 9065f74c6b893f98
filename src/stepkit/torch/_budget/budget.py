"""The budget of a PyTorch step. `MemoryBudget`, `SwapScheduler` and `stepkit run` all use this one."""

import contextlib
import dataclasses
import gc
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from ... import _core
from ..._devices import CPU, resolve
from ..._frameworks.torch import FRAMEWORK
from ..._interrupts import entry, uninterrupted
from ...swap._report import Report
from ...swap._sizes import Size
from ...swap._swapping import Directory, Swapping
from .._compat import loaders, patches
from .._compat.events import Subscription
from .._compat.members import all_modules, all_parameters
from .._gradients.parameters import with_hooks
from .._search import Models
from .accounting import MemoryAccounting, StepFigures
from .diagnosis import Diagnosis, Given
from .memory import State, TorchMemory, failed_request
from .modules import StepParts, refuse_wrappers
from .recomputer import Recomputer
from .saved import SavedTensorHooks
from .updates import UpdateHooks
from .weights import WeightHooks, take_model_from_cpu

if TYPE_CHECKING:
    from typing_extensions import Self

ModelOrModels = torch.nn.Module | Sequence[torch.nn.Module]

_this_thread = threading.local()
# Called before the program makes a budget. `stepkit run` listens here, and stops following the script.
before_new_budget: list[Callable[[], None]] = []
# The open budgets that have a model or an optimizer.
_with_state: "weakref.WeakSet[Budget]" = weakref.WeakSet()


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _latest_uncaught_error() -> BaseException | None:
    """In a notebook or at Python's prompt, the error that last ended a cell."""
    return getattr(sys, "last_value", None)


def _recover_from_failed_cell() -> None:
    """Frees the tensors that a failed notebook cell has left alive in its traceback. If the cell failed
    between `start()` and `stop()`, this also ends the step.
    """
    if (error := _latest_uncaught_error()) is None:
        return
    running: Budget | None = getattr(_this_thread, "budget", None)
    if is_abandoned := running and running._uncaught_at_start != id(error):
        running._stop(type(error))
    if is_abandoned or vars(_this_thread).pop("failure", None) == id(error):
        traceback.clear_frames(error.__traceback__)
        gc.collect()


class Budget(Swapping):
    """Builds a budget's parts for one device, and begins and ends each step. The native `Step` runs it."""

    _counts_cpu_tensors = True
    _finds_all_state = False  # True if it finds every model and optimizer without being given them
    _by_callback = False  # True if a framework's callback has made it
    _exact: bool | None = True
    _only_measures = False  # nothing is moved or refused

    def __init__(
        self,
        budget: Size,
        max_prefetch_bytes: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: Directory | None = None,
    ) -> None:
        super().__init__(budget, max_prefetch_bytes, host_budget, spill_dir)
        self._device: int | None = None
        self._model: torch.nn.Module | None = None
        self._given_optimizers: list[Any] = []
        self._state: State | None = None
        self._weights: WeightHooks | None = None
        self._recomputer: Recomputer | None = None
        self._updates: list[weakref.ref[UpdateHooks]] = []  # each lives as long as its optimizer
        self._unsubscribe_addresses: Callable[[], object] | None = None
        self._lasting_hooks: Any = None  # saved-tensor hooks for all steps; if None, each makes its own
        self._events = Subscription()
        self._figures = StepFigures({}, {}, 0)

    @property
    def _has_state(self) -> bool:
        return self._model is not None or bool(self._given_optimizers)

    def _manage(self, model: ModelOrModels | None, optimizer: Any, device: Any) -> None:
        """Checks and stores a public constructor's arguments, and takes charge of the state in them."""
        for listener in list(before_new_budget):
            listener()
        _recover_from_failed_cell()
        self._device = None if device is None else resolve(self._name, device)
        models = self._given_models = _as_list(model)  # `Models` would not keep them alive
        for each in models:
            if not isinstance(each, torch.nn.Module):
                raise TypeError(
                    f"{self._name}: model is of type {type(each).__name__}; expected a torch.nn.Module"
                )
            refuse_wrappers(self._name, all_modules(each))
        self._model = Models(models) if len(models) > 1 else next(iter(models), None)
        optimizers = (with_hooks(self._name, each) for each in _as_list(optimizer))
        self._given_optimizers = list({id(each): each for each in optimizers}.values())
        if self._has_state:
            self._take_over()
            self._place_state()

    @uninterrupted
    def _take_over(self) -> None:
        """Closes older budgets that share a weight or an optimizer: two engines cannot move one tensor.

        Their tensors are not fetched. Other older budgets evict their state, because a notebook's cell that
        is run again makes a new model while the old one is alive, whose weights would count against the new
        budget.
        """
        weights = set() if self._model is None else set(map(id, all_parameters(self._model)))
        if _with_state:
            gc.collect()
        for older in list(_with_state):
            if older._has_any_of(weights, self._given_optimizers):
                older._hand_over()
            elif older._state and not older._state.swapper.in_step:
                older._make_way(self._sizes[0].on(older._state.memory.index))
        _with_state.add(self)

    def _make_way(self, other_budget: int) -> None:
        assert self._state
        if self._state.swapper.resident_bytes() > other_budget // 16:
            with contextlib.suppress(OSError, MemoryError, RuntimeError):
                self._adopt()
                self._state.evict()

    def _has_any_of(self, weights: set[int], optimizers: list[Any]) -> bool:
        has_weight = self._model is not None and not weights.isdisjoint(map(id, all_parameters(self._model)))
        return has_weight or not set(map(id, optimizers)).isdisjoint(map(id, self._given_optimizers))

    def _hand_over(self) -> None:
        if self._swapper and self._swapper.in_step:
            raise RuntimeError(f"{self._name}: a step is running on this model or optimizer; end it first")
        self._drop_state()
        _with_state.discard(self)
        self._mark_closed()

    def _place_state(self) -> None:
        """With no `device`, a model that fits waits for the first step: the program may yet move it."""
        index, parameters = self._choose_device(), list(self._parameters())
        size = sum(p.numel() * p.element_size() for p in parameters if not is_lazy(p))
        overflows = self._model is not None and size > self._sizes[0].on(index)
        if self._device is not None or overflows:
            self._move_to(index, take_from_cpu=self._device is not None)
        if self._weights and overflows:
            self._weights.adopt()
            self._weights.prepare_for_holders(parameters)

    def _parameters(self) -> Iterable[torch.Tensor]:
        if self._model is not None:
            return all_parameters(self._model)
        return (p for each in self._optimizers() for group in each.param_groups for p in group["params"])

    def _optimizers(self) -> list[Any]:
        return self._given_optimizers

    def _update_hooks(self) -> list[UpdateHooks]:
        return [hooks for ref in self._updates if (hooks := ref())]

    def _hook_updates(self, optimizer: Any) -> UpdateHooks:
        assert self._state
        hooks = UpdateHooks(self._state, optimizer, owner=self)
        self._updates = [*map(weakref.ref, self._update_hooks()), weakref.ref(hooks)]
        return hooks

    def _memory_on(self, index: int) -> TorchMemory:
        if index == CPU and self._counts_cpu_tensors and not FRAMEWORK.is_counted:
            warnings.warn(
                f"{self._name}: PyTorch's allocations cannot be counted here, so the budget covers only the "
                "tensors that can be swapped",
                stacklevel=2,
            )
        counts_cpu = self._counts_cpu_tensors and FRAMEWORK.is_counted
        return TorchMemory(index, self._name, counts_cpu, self._only_measures)

    def _make_parts(self, memory: TorchMemory) -> State:
        # The diagnosis holds the engine, and the garbage collector cannot see a cycle through the engine. So
        # this callback, which the engine keeps, refers to the diagnosis weakly.
        def explain(needed: int, op_has_ended: bool) -> str:
            return alive.explanation(needed, op_has_ended) if (alive := diagnosis()) else ""

        def make_step(tape: _core.Tape | None) -> _core.Step:
            return _core.Step(state, tape, StepParts(self._budget))

        self._state = state = State(self._open(memory, memory.index, explain), memory, self._budget)
        sees_calls = self._counts_cpu_tensors and not self._only_measures
        self._recomputer = Recomputer(state, make_step, self._exact, self._may_swap) if sees_calls else None
        self._step = self._recomputer.step if self._recomputer else make_step(None)
        self._accounting = MemoryAccounting(state, self._step, self._model)
        has_optimizer = self._finds_all_state or bool(self._given_optimizers)
        given = Given(
            self._model is not None, has_optimizer, self._exact, self._finds_all_state, self._by_callback
        )
        optimizers: Any = weakref.WeakMethod(self._optimizers)
        self._weights = None if self._model is None else WeightHooks(state, self._model)
        self._diagnosis = Diagnosis(
            self._accounting, self._recomputer, self._weights, given, lambda: optimizers()()
        )
        diagnosis = weakref.ref(self._diagnosis)
        if self._has_state and memory.index != CPU and not memory.only_measures:
            (addresses := Subscription()).add_movable_storages(state.all_storages)
            self._unsubscribe_addresses = weakref.finalize(self, uninterrupted(addresses.cancel))
        return state

    def _adopt(self) -> None:
        if self._weights:
            self._weights.adopt()
        for hooks in self._update_hooks():
            hooks.adopt()
        assert self._state
        self._state.evict(only_misplaced=True)

    def _choose_device(self) -> int:
        if self._device is not None:
            return self._device
        # Another framework may be on a GPU while PyTorch is not.
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return CPU
        device = None
        for parameter in self._parameters():
            if (device := parameter.device).type == "cuda":
                return resolve(self._name, device)
        return CPU if device else resolve(self._name, None)

    def _move_to(self, index: int, take_from_cpu: bool = False) -> None:
        memory, parameters = self._memory_on(index), list(self._parameters())
        takes = take_from_cpu and self._model is not None and any(map(memory.is_on_host, parameters))
        if parameters and not takes and all(p.device != memory.device for p in parameters):
            raise ValueError(
                f"{self._name}: the weights are on {parameters[0].device}, but device is {memory.device}"
            )
        memory.read_capacity()
        self._drop_state()
        state = self._make_parts(memory)
        if takes and self._model is not None:
            take_model_from_cpu(state, self._model)
        for hooks in map(self._hook_updates, self._optimizers()):
            if takes:
                hooks.take_from_cpu()

    def _drop_state(self) -> None:
        for hooks in self._update_hooks():
            hooks.remove()
        if self._state:
            self._state.release()
        if self._recomputer:
            self._recomputer.chunker.close()
        if self._unsubscribe_addresses:
            self._unsubscribe_addresses()
        self._weights, self._updates = None, []

    @entry
    def start(self) -> None:
        """Begin a step in this thread."""
        self._require_open()
        _recover_from_failed_cell()
        self._uncaught_at_start = id(_latest_uncaught_error())
        if getattr(_this_thread, "budget", None) or (self._swapper and self._swapper.in_step):
            raise RuntimeError(f"{self._name}: a step is already running; `with` blocks cannot be nested")
        index = self._choose_device()
        if not self._state or index != self._state.memory.index:
            self._move_to(index)
        assert self._state
        memory = self._state.memory
        if self._has_state:
            memory.refuse_capture()
        memory.read_capacity()
        self._adopt()
        self._state.collect_garbage()
        if self._recomputer:
            self._recomputer.begin_step()
        self._accounting.begin_step(self._optimizers())
        try:
            self._step.begin(self._accounting, self._weights, self._recomputer)
            # No empty op during a CUDA graph's capture: its time could not be read until the graph is
            # replayed.
            self._state.swapper.begin_step(with_empty_op=not memory.is_capturing())
            self._subscribe()
            if self._recomputer:
                self._recomputer.start()
            self._hooks = self._lasting_hooks or SavedTensorHooks()
            self._hooks.give_to(self._step)
        except BaseException as error:
            self._end_step(type(error))
            raise
        _this_thread.budget = self

    def _subscribe(self) -> None:
        state_dicts = [patches.STATE_DICT] if self._weights else []
        self._events.add(self._step, patches.MODULE_CALL, patches.BACKWARD, *state_dicts)
        before = self._recomputer.before_update if self._recomputer else lambda update: None
        # No post-update hook under `stepkit run`. Its steps end inside such a hook, and a running hook cannot
        # remove another.
        self._events.add_updates(
            None, before, None if self._finds_all_state else self._accounting.after_update
        )
        if self._has_state and not self._only_measures:
            self._events.add_data_listener(self._after_new_data)
            loaders.hold_while_safetensors_saves()

    def _after_new_data(self, tensor: torch.Tensor) -> None:
        """Ignores a full disk, which must not stop a hand-written update halfway. The next call that needs
        room raises the error.
        """
        with contextlib.suppress(OSError, MemoryError):
            self._step.note_new_data(tensor)

    def _end_step(self, error: type[BaseException] | None, request: int = 0) -> None:
        assert self._state
        was_passive = False
        try:
            if self._recomputer:
                self._recomputer.end_step(succeeded=error is None)
            was_passive = self._step.finish(succeeded=error is None)
        except BaseException as failure:
            error, request = type(failure), 0
            raise
        finally:
            try:
                if not (error and self._state.swapper.is_inherited):  # as when a forked child exits
                    self._state.swapper.end_step(error, request)
            finally:
                self._events.cancel()
                self._step.end()
                if self._weights:
                    self._weights.unhook_gradients()
                self._accounting.end_step()
                if not was_passive:  # a passive step has the figures of the one before it
                    self._figures = self._accounting.figures()
                if self._recomputer:
                    changes = self._recomputer.chunker.end_step() + self._recomputer.cutter.end_step()
                    self._figures = self._figures._replace(approximations=changes)

    @uninterrupted
    def stop(self) -> None:
        """End the step. Its graph can still be backpropagated."""
        self._stop(None)

    def _stop(self, error: type[BaseException] | None, request: int = 0) -> None:
        if getattr(_this_thread, "budget", None) is not self:
            raise RuntimeError(f"{self._name}.stop: this thread has not started a step")
        try:
            _this_thread.budget = None
            if self._recomputer and error is None:
                self._recomputer.chunker.make_ordinary()
        except BaseException as failure:
            error, request = type(failure), 0
            raise
        finally:
            try:
                self._hooks.give_to(None)
                if self._hooks is not self._lasting_hooks:
                    self._hooks.remove(has_failed=error is not None)
            finally:
                self._end_step(error, request)
        if error is None and self._step.other_device and not self._step.saw_own_device:
            warnings.warn(
                f"{self._name}: the step saved its tensors on {self._step.other_device}, where this "
                "budget manages nothing. Pass that as device=",
                stacklevel=3,
            )

    def _report_of(self, swapper: _core.Swapper, step: _core.EndedStep) -> Report:
        report = super()._report_of(swapper, step)
        if self._counts_cpu_tensors:
            report = self._diagnosis.completed(report, step, self._figures)
        # `_forward_ms=0` leaves out the advice to use checkpointing, which does nothing for weights.
        return dataclasses.replace(report, _forward_ms=0) if self._model is not None else report

    @uninterrupted
    def close(self) -> None:
        """Bring everything back to the device, whatever the budget, and give up the host memory or file.

        Weights and state stay where they are if the program shares their memory, or the GPU has no room.
        """
        try:
            super().close()
        finally:
            if self._closed:  # even if a warning has been turned into an error
                self._hand_over()
        if self._recomputer:
            self._recomputer.tape.settle()

    @entry
    def __enter__(self) -> "Self":
        self.start()
        return self

    @uninterrupted
    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, frames: object) -> None:
        _this_thread.failure = id(error)
        self._stop(kind, failed_request(error))
