"""What swapping did in one step."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from .. import _core
from .._core import size_text
from .._files import write_whole
from . import _chart
from ._planning import Link, Plan, plan_of


@dataclass(frozen=True)
class Report:
    """One step's memory and time. Print it, or `save` a chart."""

    budget: int
    peak_bytes: int
    unswapped_peak_bytes: int
    """What the peak would have been with nothing moved."""
    min_budget: int
    """This step could not have run in less."""
    overshoot_bytes: int
    """How far the peak passed the budget."""
    moved_bytes: int
    """Bytes copied out."""
    step_ms: float
    stall_ms: float
    """The part of `step_ms` spent waiting for copies."""
    host_bytes: int
    """The size of the pinned memory or the spill file."""
    link: Link
    """The speeds that the plan assumes."""
    plan: Plan
    """The plan for this kind of step. A first step runs without it."""
    _peak_is_exact: bool = field(repr=False)
    _forward_ms: float = field(repr=False)
    _ops: list[_chart.Work] = field(repr=False)
    _copies: list[_chart.Transfer] = field(repr=False)

    def __str__(self) -> str:
        return "\n".join([*(f"{name:<11} {text}" for name, text in self._figures()), *self._advice()])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page that draws memory, copies and stalls over time."""
        if (suffix := Path(path).suffix).lower() not in (".html", ".htm"):
            raise ValueError(f"Report.save: {os.fspath(path)!r} ends in {suffix!r}; expected '.html'")
        page = _chart.page(
            self._figures(), self._advice(), self._ops, self._copies, self.budget, self.step_ms
        )
        write_whole(path, page)

    def _figures(self) -> list[tuple[str, str]]:
        over = f", {size_text(self.overshoot_bytes)} over the budget" if self.overshoot_bytes else ""
        peak = f"{'' if self._peak_is_exact else 'at most '}{size_text(self.peak_bytes)}{over}"
        figures = [
            ("budget", f"{size_text(self.budget)} (this step needs {size_text(self.min_budget)})"),
            (
                "peak",
                f"{peak} ({size_text(self.unswapped_peak_bytes)} unswapped)",
            ),
            ("moved out", size_text(self.moved_bytes)),
            ("time", f"{self.step_ms:.1f} ms, of which {self.stall_ms:.1f} stalled"),
        ]
        if self.plan.actions:
            speeds = f"{self.link.out_gb_per_s:.3g} GB/s out and {self.link.in_gb_per_s:.3g} in"
            times = f"{self.plan.predicted_ms:.1f} ms (no plan beats {self.plan.lower_bound_ms:.1f})"
            figures.append(("plan", f"{times}, at {speeds}"))
        return figures

    def _advice(self) -> list[str]:
        notes = []
        if self.overshoot_bytes and not self._peak_is_exact:
            notes.append("For an exact peak, call torch.cuda.reset_peak_memory_stats() before the step.")
        # Checkpointing runs the forward pass once more. The plan's stall stands for later steps too.
        stall_ms = min(self.stall_ms, self.plan.predicted_ms - (self.step_ms - self.stall_ms))
        if 0 < self._forward_ms < stall_ms:
            notes.append(
                f"Checkpointing is likely to be faster: it would repeat at most {self._forward_ms:.1f} ms of "
                f"forward work, and swapping stalls for {stall_ms:.1f} ms."
            )
        return notes


def make_report(
    budget: int,
    timeline: _core.Timeline,
    forecast: _core.Forecast,
    link: Link,
    host_bytes: int = 0,
    forward_ms: float = 0,
) -> Report:
    return Report(
        budget=budget,
        peak_bytes=timeline.peak_bytes,
        unswapped_peak_bytes=timeline.unswapped_peak_bytes,
        min_budget=timeline.min_budget,
        overshoot_bytes=max(0, timeline.peak_bytes - budget),
        moved_bytes=timeline.moved_bytes,
        step_ms=timeline.total_ms,
        stall_ms=timeline.stall_ms,
        host_bytes=host_bytes,
        link=link,
        plan=plan_of(forecast),
        _peak_is_exact=timeline.peak_is_exact,
        _forward_ms=forward_ms,
        _ops=list(map(_chart.Work._make, timeline.ops)),
        _copies=list(map(_chart.Transfer._make, timeline.copies)),
    )
