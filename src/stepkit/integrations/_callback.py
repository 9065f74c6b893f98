"""What the callbacks of all frameworks share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import _core
from .._arguments import at_least_zero
from ..swap import Report
from ..swap._sizes import Size, parse_size
from ..torch import EMA, LayerProfiler
from ..torch._budget import memory_budget
from ..torch._budget.modules import has_wrapper
from ..torch._gradients.ema import tensors_kept_for
from ..torch._gradients.ema_state import checked_decay
from ..torch._gradients.parameters import unwrapped
from ._averages import NAME, Averages

_MiB = 2**20


class MemoryBudget(memory_budget.MemoryBudget):
    """It also moves the averages, and the weights that are set aside while the model holds the averages.

    It has its base's name, because errors begin with that.
    """

    _by_callback = True

    def _adopt(self) -> None:
        super()._adopt()
        assert self._state
        self._state.adopt(tensors_kept_for(self._parameters()), _core.Kind.OPTIMIZER)


class CallbackBase:
    """`ema`, `profiler` and `report` are None until a run has made them, and stay after it."""

    def __init__(
        self,
        *,
        budget: Size | None = None,
        exact: bool | None = None,
        max_norm: float | None = None,
        ema_decay: float | None = None,
        profile: bool = False,
        discard_writes: bool = False,
    ) -> None:
        if budget is not None:
            parse_size(NAME, "budget", budget)
        if max_norm is not None and at_least_zero(NAME, "max_norm", max_norm) == 0:
            raise ValueError(
                f"{NAME}: max_norm is 0; expected a number above 0, or None to leave clipping alone"
            )
        if profile not in (True, False):
            raise TypeError(f"{NAME}: profile is {profile!r}; expected True or False")
        self.budget, self.profile = budget, bool(profile)
        self.exact = memory_budget.checked_exact(NAME, exact)
        self.max_norm = None if max_norm is None else float(max_norm)
        self.ema_decay = None if ema_decay is None else checked_decay(NAME, ema_decay)
        self._averages = Averages(bool(discard_writes))
        self.profiler: LayerProfiler | None = None
        self._memory_budget: MemoryBudget | None = None
        self._report: Report | None = None
        self._report_is_old = False  # a training step has ended since, and no other step has
        self._run = contextlib.ExitStack()  # undoes all that a run has set up

    @property
    def ema(self) -> EMA | None:
        """The averages, of the weights that the model has now."""
        self._averages.settle()
        return self._averages.ema

    @property
    def report(self) -> Report | None:
        """The memory of the last training step, if there is a budget. Reading it waits for that step."""
        if self._report_is_old and self._memory_budget:
            self._report, self._report_is_old = self._memory_budget.report(), False
        return self._report

    def _begin_run(self, model: nn.Module, wrapped: nn.Module, optimizers: list[Any]) -> None:
        """`wrapped` is what the framework calls, such as DDP or FSDP around the model."""
        self._report = None
        if self.ema_decay is not None:
            self._run.enter_context(self._averages.training())
        if self.budget is not None:
            self._swaps_weights = not has_wrapper(wrapped)
            with_hooks = [each for each in optimizers if unwrapped(each)]
            self._memory_budget = MemoryBudget(
                self.budget, model if self._swaps_weights else None, with_hooks, exact=self.exact
            )
            self._run.callback(self._close_budget, self._memory_budget)
        if self.profile:
            self.profiler = self._run.enter_context(LayerProfiler(model, next(iter(optimizers), None)))

    def _close_budget(self, budget: MemoryBudget) -> None:
        try:
            _ = self.report
        finally:
            self._memory_budget = None
            budget.close()

    def _training_step(self) -> contextlib.ExitStack:
        """An entered block, for a batch."""
        step = contextlib.ExitStack()
        if self._memory_budget:
            self._report_is_old = False
            step.push(self._after_training_step)
            step.enter_context(self._memory_budget)
        return step

    def _after_training_step(self, error: object, *_: object) -> None:
        self._report_is_old = error is None

    def _raise_if_over_budget(self) -> None:
        """A step's BudgetError may wait for the next step. An empty step raises it now, for a finder."""
        if self._memory_budget:
            _ = self.report
            with self._memory_budget:
                pass

    @contextlib.contextmanager
    def _validation(self, shows_averages: bool = True) -> Iterator[None]:
        """A block in which the profiler is off. Afterwards the model has the weights that it had before."""
        _ = self.report
        with contextlib.ExitStack() as block:
            if self.profiler and self.profiler.enabled:
                self.profiler.disable()
                block.callback(self.profiler.enable)
            block.enter_context(self._averages.shown(shows_averages))
            yield

    def _validation_step(self) -> contextlib.AbstractContextManager[object]:
        """A block for a batch. Swapped weights are fetched only inside a budget's block."""
        if not (self._memory_budget and self._swaps_weights):
            return contextlib.nullcontext()
        _ = self.report
        return self._memory_budget

    def _memory_metrics(self) -> dict[str, float]:
        if not (report := self.report):
            return {}
        return {
            "stepkit/peak_mib": report.peak_bytes / _MiB,
            "stepkit/moved_mib": report.moved_bytes / _MiB,
            "stepkit/recomputed_mib": report.recomputed_bytes / _MiB,
        }
