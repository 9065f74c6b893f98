"""The report as a page with one SVG chart."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from .._core import size_text
from .._pages import document, svg_line, svg_text, ticks
from ._breakdown import KINDS, Section, as_html

ADVICE_TITLE = "What would help most"
_WIDTH, _LEFT, _RIGHT = 960, 84, 944
_TOP, _BOTTOM = 16, 316
_LANES_TOP, _LANE = 328, 22
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_STYLE = """
th { text-align: left; padding-right: 1.5em; font-weight: 600; }
.unswapped { stroke: var(--grey); fill: var(--grey); fill-opacity: .15; }
.swapped { stroke: var(--blue); fill: var(--blue); fill-opacity: .3; }
.budget { stroke: var(--ink); stroke-width: 1.5; stroke-dasharray: 7 4; }
.out { fill: var(--amber); } .in { fill: var(--green); } .stall { fill: var(--red); }
.replay { fill: var(--purple); }
.weights { fill: var(--purple); } .gradients { fill: var(--amber); } .optimizer { fill: var(--green); }
.saved { fill: var(--blue); } .other { fill: var(--grey); }
h2 { font-size: 1.05em; margin: 1.4em 0 .3em; }
.bars { width: 100%; border-spacing: 0; table-layout: fixed; }
.bars td { padding: 1px .8em 1px 0; overflow-wrap: anywhere; } .bars svg { display: block; }
.bars td:first-child { width: 55%; }
.bars td:nth-child(2) { width: 6em; text-align: right; }
.bars td:nth-child(3) { width: 3.5em; text-align: right; }
"""


class Work(NamedTuple):
    start_ms: float
    end_ms: float
    bytes: int
    unswapped_bytes: int
    by_kind: Sequence[int] = (0, 0, 0, 0)  # the part of `bytes` in each of KINDS except "other"


class Transfer(NamedTuple):
    start_ms: float
    end_ms: float
    bytes: int
    outward: bool


def page(
    figures: Iterable[tuple[str, str]],
    notes: Iterable[str],
    chart: "Chart",
    sections: Iterable[Section],
    advice: Sequence[str],
) -> str:
    def paragraphs(texts: Iterable[str]) -> str:
        return "".join(f"<p>{escape(text)}</p>" for text in texts)

    rows = "".join(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in figures)
    ending = f"<h2>{ADVICE_TITLE}</h2>{paragraphs(advice)}" if advice else ""
    drawing = "\n".join(chart.elements())
    return document(
        "Memory over one step",
        _STYLE,
        f"<table>{rows}</table>{paragraphs(notes)}\n"
        f'<svg viewBox="0 0 {_WIDTH} 478" role="img" '
        'aria-label="Memory, copies, stalls and replays over time">\n'
        f"{drawing}\n</svg>{''.join(map(as_html, sections))}{ending}",
    )


class Chart:
    """Whatever is finer than a pixel is merged, so that the page stays small for any trace."""

    def __init__(
        self,
        ops: Sequence[Work],
        replays: Sequence[Work],
        copies: Sequence[Transfer],
        budget: int,
        step_ms: float,
        shows_kinds: bool,
    ) -> None:
        self._shows_kinds, self._replays = shows_kinds, replays
        ops = sorted([*ops, *replays], key=lambda work: work[:2])
        self._ops, self._copies, self._budget, self._step_ms = ops, copies, budget, step_ms
        self._most_ms = max([step_ms, 1e-6, *(copy.end_ms for copy in copies)])
        peak = max([1, *(op.unswapped_bytes for op in ops)])
        # A budget far above the peak would flatten the curves.
        self._shows_budget = budget <= 3 * peak
        self._most_bytes = 1.05 * max(peak, budget if self._shows_budget else 0)

    def _x(self, ms: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * ms / self._most_ms

    def _y(self, size: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * size / self._most_bytes

    def elements(self) -> Iterator[str]:
        yield from self._axes()
        yield self._area("unswapped", [op.unswapped_bytes for op in self._ops])
        yield self._area("other" if self._shows_kinds else "swapped", [op.bytes for op in self._ops])
        # Stack the kinds: each area is the sum of a kind and those before it, and the tallest is drawn first.
        for count in range(len(KINDS) - 1, 0, -1) if self._shows_kinds else ():
            yield self._area(KINDS[count - 1], [sum(op.by_kind[:count]) for op in self._ops])
        if self._shows_budget:
            yield svg_line("budget", _LEFT, self._y(self._budget), _RIGHT, self._y(self._budget))
        ends = [0, *(op.end_ms for op in self._ops)]
        starts = [*(op.start_ms for op in self._ops), self._step_ms]
        stalls = [(end, start, 0) for end, start in zip(ends, starts, strict=True) if start - end > 1e-9]
        yield from self._lane(0, "out", "copies out", [copy[:3] for copy in self._copies if copy.outward])
        yield from self._lane(1, "in", "copies in", [copy[:3] for copy in self._copies if not copy.outward])
        yield from self._lane(2, "stall", "stalls", stalls)
        yield from self._lane(3, "replay", "replays", [(*replay[:2], 0) for replay in self._replays])
        yield from self._legend(y=468)

    def _axes(self) -> Iterator[str]:
        power = max(0, int(math.log(self._most_bytes / 2, 1024)))
        for tick in ticks(self._most_bytes / 1024**power):
            y = self._y(tick * 1024**power)
            yield svg_line("grid", _LEFT, y, _RIGHT, y)
            yield svg_text(_LEFT - 8, y + 4, f"{tick:g} {_UNITS[power]}", "end")
        floor = _LANES_TOP + 4 * _LANE
        for tick in ticks(self._most_ms):
            x = self._x(tick)
            yield svg_line("grid", x, _TOP, x, floor)
            yield svg_text(x, floor + 16, f"{tick:g} ms", "middle" if x < _RIGHT - 20 else "end")

    def _area(self, kind: str, sizes: list[int]) -> str:
        starts = [_LEFT, *(round(self._x(op.start_ms)) for op in self._ops[1:])]
        path = f"M{_LEFT} {_BOTTOM}"
        for x, group in itertools.groupby(zip(starts, sizes, strict=False), key=lambda point: point[0]):
            heights = [self._y(size) for _, size in group]
            path += f"H{x}V{min(heights):.1f}V{heights[-1]:.1f}"
        return f'<path class="{kind}" d="{path}H{self._x(self._step_ms):.1f}V{_BOTTOM}Z"/>'

    def _lane(self, row: int, kind: str, name: str, spans: list[tuple[float, float, int]]) -> Iterator[str]:
        top = _LANES_TOP + row * _LANE
        yield svg_text(_LEFT - 8, top + 13, name, "end")
        for _, group in itertools.groupby(sorted(spans), key=lambda span: int(self._x(span[0]))):
            starts, ends, sizes = zip(*group, strict=True)
            ms = sum(ends) - sum(starts)
            width = max(self._x(ms) - _LEFT, 0.3)
            tip = f"{size_text(sum(sizes))} in " if any(sizes) else ""
            yield (
                f'<rect class="{kind}" x="{self._x(starts[0]):.1f}" y="{top}" width="{width:.1f}" '
                f'height="16"><title>{tip}{ms:.3g} ms</title></rect>'
            )

    def _legend(self, y: int) -> Iterator[str]:
        kinds = [(kind, kind) for kind in KINDS] if self._shows_kinds else [("swapped", "with the budget")]
        x = _LEFT
        for kind, words in [("unswapped", "without the budget"), *kinds]:
            yield f'<rect class="{kind}" x="{x}" y="{y - 12}" width="24" height="14"/>'
            yield svg_text(x + 32, y, words)
            x += 52 + 7 * len(words)
        if self._shows_budget:
            yield svg_line("budget", x, y - 5, x + 24, y - 5)
            yield svg_text(x + 32, y, "budget")
