"""Where one step's memory went, and what keeping the budget cost."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._core import Trace, predict_ms, size_text
from .._files import write_whole
from .._pages import in_frame
from . import _breakdown, _chart
from ._planning import Link, Plan, make_plan
from ._sizes import UNLIMITED

_TRADEOFF_POINTS = 8
_ACCEPTABLE_SLOWDOWN = 1.25  # for a budget that a report suggests


@dataclass(frozen=True)
class Report:
    """One step's memory and time. Print it, or `save` a chart."""

    budget: int
    peak_bytes: int
    unswapped_peak_bytes: int
    """What the peak would have been with nothing moved or recomputed."""
    min_budget: int
    """A lower bound on the budget that this step needs."""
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
    min_budget_so_far: int = 0
    """The largest `min_budget` of any step so far."""
    reserved_bytes: int = 0
    """Under a `MemoryBudget`, the physical memory that the allocator held at the step's end."""
    peak_by_kind: dict[str, int] = field(default_factory=dict)
    """`peak_bytes` in five parts: "weights", "gradients", "optimizer", "saved" and "other"."""
    peak_by_layer: dict[str, int] = field(default_factory=dict, repr=False)
    """Under a `MemoryBudget`, what each module's own calls saved, swapped or not. The largest is first."""
    peak_by_temporary: dict[str, int] = field(default_factory=dict, repr=False)
    """Under a `MemoryBudget`, the peak's "other" bytes by the call or backward node that made them."""
    recomputed_bytes: int = 0
    """Bytes of saved tensors that were discarded and made again."""
    recompute_ms: float = 0
    """The part of `step_ms` spent on replays; in a new kind of step, also on checking that they are safe."""
    approximations: list[str] = field(default_factory=list)
    """A line for each thing that changed the rounding. If it is empty, the step had the plain run's bits."""
    _first_sections: Sequence[_breakdown.Section] = field(default=(), repr=False)
    _changes: Sequence[_breakdown.Change] = field(default=(), repr=False)
    _remark: str = field(default="", repr=False)
    _replays: Sequence[_chart.Work] = field(default=(), repr=False)
    _drag: float = field(default=0, repr=False)
    _may_swap: bool = field(default=True, repr=False)
    _is_whole_step: bool = field(default=False, repr=False)
    _is_on_cpu: bool = field(default=False, repr=False)
    _prefetch: int = field(default=UNLIMITED, repr=False)
    _trace: tuple[Any, ...] = field(default=(), repr=False)  # the arguments of a Trace

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the later fields."""
        vars(self).update({name: {} for name in ("peak_by_kind", "peak_by_layer", "peak_by_temporary")})
        vars(self).update({"approximations": [], **state})

    @functools.cached_property
    def tradeoff(self) -> list[tuple[int, float]]:
        """Budgets from `min_budget` up to the unswapped peak, each with the step's predicted milliseconds.

        If swapping is off, the list starts at the first budget that can be met.
        """
        if not self._trace:
            return []
        least, gap = self.min_budget, max(self.unswapped_peak_bytes - self.min_budget, 0)
        budgets = sorted({least + gap * i // (_TRADEOFF_POINTS - 1) for i in range(_TRADEOFF_POINTS)})
        # A pool or a SwapScheduler plans as if copies were free, but on the CPU they take the step's cores.
        link = self.link.out_gb_per_s, self.link.in_gb_per_s, self._drag or float(self._is_on_cpu)
        own_copy_ms = max(sum(copy.end_ms - copy.start_ms for copy in self._copies) - self.stall_ms, 0)
        times = predict_ms(Trace(*self._trace), budgets, self._prefetch, self._may_swap, link, own_copy_ms)
        return [(budget, ms) for budget, ms in zip(budgets, times, strict=True) if math.isfinite(ms)]

    def __str__(self) -> str:
        lines = [f"{name:<11} {text}" for name, text in self._figures()]
        lines += [*self._notes(), *map(_breakdown.as_text, self._sections())]
        if advice := self._advice():
            lines += ["", f"{_chart.ADVICE_TITLE}:", *(f"  {each}" for each in advice)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        """For a notebook."""
        rows = len(self._figures()) + 2 * len(self._notes() + self._advice())
        return in_frame(
            self._page(), 640 + 27 * (rows + sum(2 + len(each.rows) for each in self._sections()))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page that draws memory, copies, replays and stalls over time."""
        if (suffix := Path(path).suffix).lower() not in (".html", ".htm"):
            raise ValueError(f"Report.save: {os.fspath(path)!r} ends in {suffix!r}; expected '.html'")
        write_whole(path, self._page())

    def _page(self) -> str:
        chart = _chart.Chart(
            self._ops, self._replays, self._copies, self.budget, self.step_ms, self._is_whole_step
        )
        return _chart.page(self._figures(), self._notes(), chart, self._sections(), self._advice())

    def _sections(self) -> list[_breakdown.Section]:
        if not self._is_whole_step:
            return []
        sections = [
            *self._first_sections,
            _breakdown.by_kind(self.peak_by_kind),
            _breakdown.by_temporary(self.peak_by_temporary, self.peak_by_kind["other"], self.peak_bytes),
            _breakdown.by_layer(self.peak_by_layer),
            _breakdown.by_budget(self.tradeoff, self.link, is_measured=self.host_bytes > 0),
        ]
        return [section for section in sections if section.rows]

    def _figures(self) -> list[tuple[str, str]]:
        over = f", {size_text(self.overshoot_bytes)} over the budget" if self.overshoot_bytes else ""
        peak = f"{'' if self._peak_is_exact else 'at most '}{size_text(self.peak_bytes)}{over}"
        budget = size_text(self.budget) if self.budget < UNLIMITED else "none"
        needs = f"this step needs at least {size_text(self.min_budget)}"
        if size_text(self.min_budget_so_far) != size_text(self.min_budget) and self.min_budget_so_far:
            needs += f", and the largest so far {size_text(self.min_budget_so_far)}"
        time = f"{self.step_ms:.1f} ms"
        if self.plan.actions or self.moved_bytes:
            time += f", of which {self.stall_ms:.1f} went on copies"
        # The bound comes from the run that was planned, which may have been slower than this step.
        if self.plan.actions and self.plan.lower_bound_ms <= self.step_ms * (1 + 1e-9):
            time += f" (best possible: {self.plan.lower_bound_ms:.1f} ms)"
        speeds = f", at {self.link.out_gb_per_s:.3g} GB/s out and {self.link.in_gb_per_s:.3g} in"
        figures = [
            ("budget", f"{budget} ({needs})"),
            ("peak", f"{peak} ({size_text(self.unswapped_peak_bytes)} without the budget)"),
            ("moved out", size_text(self.moved_bytes) + speeds * bool(self.moved_bytes)),
            ("time", time),
        ]
        if self.budget >= UNLIMITED:
            figures[1:3] = [("peak", peak)]
        if self.recomputed_bytes:
            figures.insert(
                3, ("recomputed", f"{size_text(self.recomputed_bytes)}, in {self.recompute_ms:.1f} ms")
            )
        if self._is_whole_step:
            figures.insert(2, ("reserved", size_text(self.reserved_bytes)))
        return figures

    def _advice(self) -> list[str]:
        changes = list(self._changes)
        if self.budget >= UNLIMITED and self._is_whole_step and len(self.tradeoff) > 1:
            whole, whole_ms = self.tradeoff[-1]
            # Skip the first budget: it is only a lower bound, and may be too small in practice.
            size, ms = next(each for each in self.tradeoff[1:] if each[1] <= _ACCEPTABLE_SLOWDOWN * whole_ms)
            text = f"Set a budget of {size_text(size)}, for about {ms / (whole_ms or 1) - 1:.0%} more time"
            changes.append(_breakdown.Change(whole - size, text))
        return _breakdown.best_changes(changes, self.unswapped_peak_bytes)

    def _notes(self) -> list[str]:
        notes = [f"Not the plain run's bits: {line}." for line in self.approximations]
        notes += filter(None, [self._remark])
        if self.overshoot_bytes and not self._peak_is_exact:
            notes.append("For an exact peak, call torch.cuda.reset_peak_memory_stats() before the step.")
        # Checkpointing costs at most one more forward pass. Compare that with this step's stalls, or with the
        # stalls that the plan predicts for later steps if those are shorter.
        stall_ms = min(self.stall_ms, self.plan.predicted_ms - (self.step_ms - self.stall_ms))
        if 0 < self._forward_ms < stall_ms and not self.plan.recomputed_bytes:
            notes.append(
                f"Checkpointing is likely to be faster: it would repeat at most {self._forward_ms:.1f} ms of "
                f"forward work, and swapping stalls for {stall_ms:.1f} ms."
            )
        return notes


def make_report(
    budget: int, prefetch: int, host_bytes: int = 0, forward_ms: float = 0, **native: Any
) -> Report:
    ops = list(map(_chart.Work._make, native.pop("ops")))
    replays = list(map(_chart.Work._make, native.pop("replays")))
    highest = max(ops + replays, key=lambda op: op.bytes, default=_chart.Work(0, 0, 0, 0))
    return Report(
        budget=budget,
        overshoot_bytes=max(0, native["peak_bytes"] - budget),
        host_bytes=host_bytes,
        link=Link(*native.pop("link")),
        plan=make_plan(**native.pop("plan")),
        min_budget_so_far=native.pop("min_budget_so_far", native["min_budget"]),
        peak_by_kind=dict(
            zip(
                _breakdown.KINDS, [*highest.by_kind, native["peak_bytes"] - sum(highest.by_kind)], strict=True
            )
        ),
        _peak_is_exact=native.pop("peak_is_exact"),
        _forward_ms=forward_ms,
        _ops=ops,
        _replays=replays,
        _drag=native.pop("drag"),
        _copies=list(map(_chart.Transfer._make, native.pop("copies"))),
        _prefetch=prefetch,
        _trace=native.pop("trace"),
        **native,
    )
