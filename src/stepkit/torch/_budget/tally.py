"""What `stepkit run` has seen of a script: its updates, its other calls, and the step to report."""

from collections import Counter
from typing import NamedTuple

from ... import _core
from .accounting import StepFigures


class EndedStep(NamedTuple):
    swapper: _core.Swapper
    record: _core.EndedStep
    figures: StepFigures
    activity: str  # "training", "evaluation" or "generation"


class Tally:
    def __init__(self) -> None:
        self.updates: Counter[int] = Counter()  # by the optimizer's id
        self.calls: Counter[str] = Counter()  # of models without gradients, by activity
        self.highest_peak = self._training_steps = self._highest_unswapped = 0
        self._largest: EndedStep | None = None
        self._furthest_over: EndedStep | None = None
        self._failed: EndedStep | None = None  # the latest step, if it failed
        self._finished_updates = 0

    @property
    def steps(self) -> int:
        """The number of the script's updates or, if it has made none, of its training steps."""
        return self._finished_updates + max(self.updates.values(), default=0) or self._training_steps

    def retire_optimizers(self) -> None:
        """Adds the updates to the total once all optimizers have died, as after a cross-validation fold."""
        self._finished_updates += max(self.updates.values(), default=0)
        self.updates.clear()

    def add(self, step: EndedStep, budget: int, has_failed: bool) -> None:
        peak, unswapped, _ = step.record.peaks()
        self._training_steps += step.activity == "training"
        self._failed = step if has_failed else None
        if has_failed:
            return
        if peak > max(budget, self.highest_peak):
            self._furthest_over = step
        self.highest_peak = max(self.highest_peak, peak)
        self._highest_unswapped = max(self._highest_unswapped, unswapped)
        # Of steps that are about as large, a later one has a plan, and its times are past warming up.
        if unswapped >= 0.98 * self._highest_unswapped:
            self._largest = step

    def worst(self) -> tuple[EndedStep, str] | None:
        """The step to report, and why it is that one."""
        reasons = (
            (self._failed, "that failed"),
            (self._furthest_over, "that went furthest over the budget"),
            (self._largest, "that needed most memory"),
        )
        return next(((step, reason) for step, reason in reasons if step), None)
