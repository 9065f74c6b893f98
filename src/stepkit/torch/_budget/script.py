"""The budget of `stepkit run`, which finds a script's models, optimizers and steps as the script runs."""

import contextlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from ... import _core
from ..._core import size_text
from ..._devices import CPU, resolve
from ..._interrupts import uninterrupted
from ..._script import print_problem
from ..._timing.ranks import rank_in_job
from ...swap._planning import BudgetError
from ...swap._report import Report
from ...swap._sizes import UNLIMITED, Size
from ...swap._trace import Trace
from .._compat import patches, private
from .._compat.events import Subscription, Update
from .._compat.members import all_modules, all_parameters
from .._search import MAX_SEARCHES, Models, activity_without_grad, search
from .budget import Budget, before_new_budget
from .gpu_loading import GpuLoading
from .graph_reader import GraphReader
from .loading import CpuLoading
from .memory import State
from .modules import has_wrapper
from .saved import SavedTensorHooks
from .tally import EndedStep, Tally

# A step ends after this many calls of one model, so that a loop with no backward is not one endless step. The
# limit is high because an RNN's cell is called many times in a step.
_MOST_CALLS = 512


def _has_weights(module: nn.Module) -> bool:
    try:
        return not isinstance(module, Models) and any(not p.is_meta for p in all_parameters(module))
    except AttributeError:  # it is still being built
        return False


class ScriptBudget(Budget):
    """A step begins with a model's call. It ends with an optimizer's update, or when a model is called again
    after backward or under no_grad. Only the thread that made the budget counts. A fork starts afresh.
    """

    _finds_all_state = True

    def __init__(self, budget: Size, exact: bool | None, on_step: Callable[[bool], None]) -> None:
        """`on_step` is called before each step, with whether it is the first since a fork."""
        self._exact, self._on_step = exact, on_step
        self._only_measures = budget == UNLIMITED
        super().__init__(budget, host_budget=0 if self._only_measures else None)
        self._may_recompute = not self._only_measures
        self._known: list[weakref.ref[Any]] = []  # optimizers
        self._model = self._models = Models()
        self._name = "stepkit run"
        self.has_seen_a_model = self.has_yielded = False
        self._subscriber = _core.PythonSubscriber(self)
        # How often each module has been the outermost call in this step.
        self._calls: Counter[int] = Counter()
        self._calls_without_grad: Counter[int] = Counter()
        self._is_running = self._saw_backward = False
        self._activity = "training"  # of this step
        self._script_events = Subscription()
        self._cpu_loading: CpuLoading | None = None
        self._gpu_loading: GpuLoading | None = None
        self._said: set[str] = set()
        self._begin_process()

    def _begin_process(self) -> None:
        self._script_thread = os.getpid(), threading.get_ident()
        self._members: dict[int, weakref.ref[nn.Module]] = {}  # the modules of every model, swapped or not
        self._searches = 0
        self._unknown_bytes = 0  # the memory outside the engine's buffers, after the last search
        self.tally = Tally()
        self.overrun: BudgetError | None = None  # of a step that has ended; the next step's start raises it
        self._has_excused_overrun = False  # whether the last step's overrun was excused
        self.most_excused_bytes = 0
        self._has_shown_progress = self._only_measures

    def attach(self) -> None:
        """Subscribes to the script's calls. Saved-tensor hooks form a stack, and a step may begin or end
        inside a block of the script's own hooks. So ours are pushed once, at the bottom, and stay.
        """
        reads_graph = self._only_measures and private.shows_saved_tensors
        self._lasting_hooks = GraphReader() if reads_graph else SavedTensorHooks()
        self._script_events.add_patches(patches.SWAP_TENSORS)
        patches.before_swap.append(self._forget)
        self._script_events.add(self._subscriber, patches.MODULE_CALL, patches.BACKWARD, outermost=True)
        self._script_events.add_updates(None, self._before_update, self._after_update)
        before_new_budget.append(self._yield_to_script)
        if not self._only_measures:
            self._cpu_loading = CpuLoading(self._sizes[0].on(CPU), self._spill_directory(), self._is_in_model)
            self._gpu_loading = GpuLoading(self._state_for_loading)
            self._script_events.add_data_listener(self._adopt_new_data)

    def _adopt_new_data(self, tensor: Tensor) -> None:
        """Adopts a GPU weight's new `data` between steps, as in averaging. The CPU has `CpuLoading`."""
        state = None if self._is_running else self._state
        if state and state.memory.index != CPU and self._sees_script():
            with contextlib.suppress(OSError, MemoryError):
                state.take_new_data(tensor, in_backward=False)

    def _is_in_model(self) -> bool:
        return self._subscriber.is_in_call or private.graph_task_id() >= 0

    def _pause_loading(self) -> None:
        if self._cpu_loading:
            self._cpu_loading.pause()

    def limit_loading(self) -> None:
        """Resumes keeping the CPU's budget outside steps. A step or a fork suspends that."""
        if self._cpu_loading:
            self._cpu_loading.resume()

    def leave_alone(self) -> None:
        """Unsubscribes from the script's calls. A step that is running is not ended."""
        before_new_budget.clear()
        patches.before_swap.clear()
        self._script_events.cancel()
        if self._cpu_loading:
            self._cpu_loading.close()
        if self._gpu_loading:
            self._gpu_loading.close()
        self._cpu_loading = self._gpu_loading = None

    def _yield_to_script(self) -> None:
        """Closes this budget when the script makes its own, since two engines cannot move one tensor."""
        self._restart_if_forked()
        self.leave_alone()
        self.end_step(None)
        self.close()
        self.has_yielded = True
        self._say("the script set a budget of its own, and is left alone from here on")

    def _restart_if_forked(self) -> bool:
        """In a forked child, drops the parent's engine and returns True. Weights that it has evicted stay
        usable, and the child's engine adopts them.
        """
        if os.getpid() == self._script_thread[0]:
            return False
        with contextlib.suppress(RuntimeError):
            self.end_step(RuntimeError)
        self._drop_state()
        self._state = self._swapper = None
        self._begin_process()
        self._on_step(True)
        return True

    def _say(self, problem: str) -> None:
        if problem not in self._said and not rank_in_job():
            self._said.add(problem)
            print_problem(problem)

    def _state_for_loading(self, device: torch.device) -> State | None:
        """The state to load into on a GPU, or None if nothing may move now. This ends an evaluation's step,
        which would otherwise last until the next call of a model.
        """
        if (index := self._gpu_index(device)) is None or not self._sees_script():
            return None
        if self._is_in_model() or self._calls:
            return None
        self.end_step(None)
        if not self._state or self._state.memory.index == CPU:
            self._drop_state()
            self._make_parts(self._memory_on(index))
            for optimizer in self._optimizers():
                self._hook_updates(optimizer)
        return self._state if self._state and self._state.memory.index == index else None

    def _gpu_index(self, device: torch.device) -> int | None:
        return resolve(self._name, device) if device.type == "cuda" else None

    def _forget(self, tensor: Tensor) -> None:
        if self._state:
            self._state.forget(tensor)

    def _optimizers(self) -> list[Any]:
        return [optimizer for ref in self._known if (optimizer := ref()) is not None]

    def _parameters(self) -> list[Tensor]:
        trained = (p for each in self._optimizers() for group in each.param_groups for p in group["params"])
        return [p for p in (*super()._parameters(), *trained) if not p.is_meta]

    def _is_ignored(self) -> bool:
        return self._state.memory.is_ignored() if self._state else private.is_tracing()

    def _sees_script(self) -> bool:
        is_outside = private.graph_task_id() < 0 and not self._is_ignored()
        return is_outside and (os.getpid(), threading.get_ident()) == self._script_thread

    def _is_member(self, module: nn.Module) -> bool:
        return (ref := self._members.get(id(module))) is not None and ref() is module

    def _search(self, module: nn.Module) -> None:
        """Finds all models and optimizers, since a teacher or resumed optimizer takes memory before use."""
        self._searches += 1
        self.has_seen_a_model = True
        model, others, optimizers = search(module) if self._searches <= MAX_SEARCHES else (module, [], [])
        candidates = {id(each): each for each in (*self._models.alive(), model, *others)}
        models = [each for each in candidates.values() if _has_weights(each)]
        self._members = {key: ref for key, ref in self._members.items() if ref() is not None}
        self._members |= {id(part): weakref.ref(part) for each in models for part in all_modules(each)}
        # Weights that FSDP or DataParallel manage are not swapped. Only outermost models are listed.
        wrapped = {id(p): p for each in models if has_wrapper(each) for p in all_parameters(each)}
        if wrapped and not self._only_measures:
            self._say("FSDP and DataParallel manage their weights, so those count but are not swapped")
        inner = {id(part) for each in models for part in all_modules(each) if part is not each}
        free = (each for each in models if not any(id(p) in wrapped for p in all_parameters(each)))
        self._models.found = [weakref.ref(each) for each in free if id(each) not in inner]
        if self._state and any(map(self._state.knows, wrapped.values())):
            self._bring_back(self._state.swapper)
            self._move_to(self._state.memory.index)
        for optimizer in optimizers:
            # Skip optimizers that wrap another.
            if private.runs_step_hooks(optimizer) and isinstance(vars(optimizer).get("param_groups"), list):
                self._add_optimizer(optimizer)

    def _add_optimizer(self, optimizer: Any) -> None:
        if not any(optimizer is known for known in self._optimizers()):
            if not self._optimizers():
                self.tally.retire_optimizers()
            self._known = list(map(weakref.ref, [*self._optimizers(), optimizer]))
            if self._state:
                self._hook_updates(optimizer)

    def _has_more_unknown_memory(self, has_loaded: bool) -> bool:
        """Whether much has been allocated between steps, as by a copy of the model or a loaded checkpoint."""
        has_grown = has_loaded or self._count_unknown() > self._unknown_bytes + self._budget // 16
        return has_grown and self._searches < MAX_SEARCHES

    def _count_unknown(self) -> int:
        return self._state.other_bytes() if self._state else 0

    def enter_module(self, module: nn.Module) -> bool:
        """Returns whether this is the call of a model."""
        if private.graph_task_id() >= 0 or self._is_ignored():
            return False
        if isinstance(module, ParametrizationList):
            # The script reads a computed weight, as in `remove_parametrizations`. That begins no step, and
            # nor do the calls inside it.
            return self._sees_script()
        is_new = False
        if not self._is_member(module):
            # A loss function or a transform has no weights, and a slice of a Sequential has known ones.
            owners = [
                part
                for part in all_modules(module)
                if next(all_parameters(part, recurse=False), None) is not None
            ]
            if not owners or not _has_weights(module):
                return False
            is_wrapper = has_wrapper(module) or isinstance(module, nn.parallel.DistributedDataParallel)
            is_new = is_wrapper or not all(map(self._is_member, owners))
        is_new |= self._restart_if_forked()
        if not self._sees_script():
            self._say(
                "a model is called outside the thread that imported PyTorch, and no budget is kept there"
            )
            return False
        most_calls = _MOST_CALLS if torch.is_grad_enabled() else 1
        calls = self._calls if torch.is_grad_enabled() else self._calls_without_grad
        if self._swapper and self._swapper.was_refused:  # the script caught the BudgetError, and goes on
            self.end_step(BudgetError)
        # What has been loaded since an evaluation may be new state, which only a step's start takes over.
        has_loaded = self._cpu_loading is not None and self._cpu_loading.has_overflowed_much()
        if self._saw_backward or is_new or has_loaded or calls[id(module)] >= most_calls:
            self.end_step(None)
        self._pause_loading()
        if not self._is_running:
            if searches := is_new or self._has_more_unknown_memory(has_loaded):
                self._search(module)
            self._begin_step()
            if searches:
                self._unknown_bytes = self._count_unknown()
        if torch.is_grad_enabled():
            self._activity = "training"
        else:
            self.tally.calls[activity := activity_without_grad()] += 1
            self._activity = "training" if self._calls else activity
        calls[id(module)] += 1
        return True

    def leave_module(self) -> None:
        if self._is_running and self._swapper and not (self._calls or self._swapper.was_refused):
            # An overrun up to here is the model's own, so `_note_overrun` must not get to excuse it.
            self._swapper.begin_op()
            if overrun := self._swapper.take_overrun():
                self.overrun = BudgetError(*overrun)
            self.limit_loading()

    def begin_backward(self) -> None:
        if self._is_running:
            self._pause_loading()
        if not self._is_running and not self.has_seen_a_model and self._sees_script():
            self._say(
                "a backward pass ran with no call of a model that stepkit could see, so no budget is kept. "
                "If a compiled function calls the model, compile the model instead"
            )
        # Backward inside a model's call, as for a gradient penalty, does not mark the end of the step.
        self._saw_backward |= self._is_running and not self._subscriber.is_in_call and self._sees_script()

    def end_backward(self) -> None:
        """The step lasts until an update or a model's call, which may be far off, as at an epoch's end."""
        is_in_script = not (self._subscriber.is_in_call or private.enclosing_steps())
        if self._saw_backward and is_in_script and self._sees_script():
            self.limit_loading()

    def _before_update(self, update: Update) -> None:
        """Hooks a new optimizer. PyTorch runs its hooks after this global one, so this update is sliced."""
        if self._sees_script():
            if self._is_running and self._saw_backward:
                self._pause_loading()
            self._add_optimizer(update.optimizer)
            if not self._state:  # its closure will make the first call of the model
                self._move_to(self._choose_device())

    def _after_update(self, optimizer: object) -> None:
        if self._sees_script() and not self._subscriber.is_in_call and len(private.enclosing_steps()) <= 1:
            self.tally.updates[id(optimizer)] += 1
            self.end_step(None)

    @uninterrupted
    def _begin_step(self) -> None:
        if overrun := self.overrun:
            self.overrun = None
            raise overrun
        self._on_step(False)
        self.start()
        self._is_running = True

    def _note_overrun(self, swapper: _core.Swapper, has_trained: bool) -> None:
        """Keeps an overrun for the next step to raise. An evaluation's step lasts until the next model call,
        so it includes whatever the script does in between, such as loading a checkpoint. So its overrun is
        excused, unless the previous step's was excused too.
        """
        overrun = swapper.take_overrun()
        is_excused = bool(overrun) and not (has_trained or self._has_excused_overrun)
        self._has_excused_overrun = is_excused
        if overrun and is_excused:
            self.most_excused_bytes = max(self.most_excused_bytes, overrun[1])
        elif overrun:
            self.overrun = BudgetError(*overrun)

    @uninterrupted
    def end_step(self, error: type[BaseException] | None) -> None:
        if not self._is_running:
            return
        has_trained = self._saw_backward or bool(self._calls)
        self._is_running = self._saw_backward = False
        self._calls.clear()
        self._calls_without_grad.clear()
        was_planned = self._swapper is not None and self._swapper.has_any_plan
        try:
            self._stop(error)
        finally:
            self.limit_loading()
        swapper, record = self._last_step("report")
        self._note_overrun(swapper, has_trained)
        if self._cpu_loading and not (error or self.overrun or self._has_excused_overrun):
            self._cpu_loading.leave_room(record.peaks()[2], self._count_unknown())
            self._cpu_loading.move_after_fork()
        if error:
            self.overrun = None
        step = EndedStep(swapper, record, self._figures, self._activity)
        self.tally.add(step, self._budget, has_failed=bool(error or self.overrun))
        if was_planned and has_trained and not (error or self._has_shown_progress):
            self._has_shown_progress = True
            self._say(_progress(self._report_of(swapper, record)))

    def finish(self, failed: bool) -> tuple[str, Report, Trace] | None:
        """Ends the last step. Returns a heading, report and trace for the worst step; None if none ran."""
        self.leave_alone()
        if self.has_yielded:
            return None
        self.end_step(RuntimeError if failed else None)
        if not (worst := self.tally.worst()):
            return None
        (swapper, record, self._figures, activity), reason = worst
        heading = f"The {'step' if activity == 'training' else f'{activity} call'} {reason}"
        return heading, self._report_of(swapper, record), Trace(*swapper.trace(record))


def _progress(report: Report) -> str:
    spent = report.stall_ms + report.recompute_ms
    peak = f"the first planned step peaked at {size_text(report.peak_bytes)} of {size_text(report.budget)}"
    if report.unswapped_peak_bytes <= report.budget:
        return f"{peak}, so nothing has to move. It took {report.step_ms:,.0f} ms"
    return (
        f"{peak}, down from {size_text(report.unswapped_peak_bytes)}. It took {report.step_ms:,.0f} ms, of "
        f"which {spent / report.step_ms:.0%} went on copies and recomputation"
    )
