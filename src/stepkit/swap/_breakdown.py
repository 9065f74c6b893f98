"""The report's tables: memory by kind, by maker and by layer, and time by budget."""

import re
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from .._core import size_text
from ._planning import Link

KINDS = ("weights", "gradients", "optimizer", "saved", "other")
OUTSIDE_MODULES = "(outside any module)"
_MOST_LAYERS = 10
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


class Row(NamedTuple):
    label: str
    amount: float  # the length of its bar
    figure: str
    remark: str
    colour: str  # a class of the page's style


class Section(NamedTuple):
    title: str
    rows: list[Row]


class Change(NamedTuple):
    """A change that the user could make to the program to save memory."""

    saved_bytes: int
    text: str


def best_changes(changes: Iterable[Change], total: int) -> list[str]:
    """Advice on the two changes that save most. The first must save over 1% of `total`, the second 10%."""
    best = sorted((each for each in changes if each.saved_bytes > total / 100), reverse=True)[:2]
    chosen = best[:1] + [each for each in best[1:] if each.saved_bytes > total / 10]
    return [f"{each.text}. That would save about {size_text(each.saved_bytes)}." for each in chosen]


def with_blocks_folded(layer: str) -> str:
    return _BLOCK_NUMBER.sub("*", layer)


def by_temporary(peak_by_temporary: dict[str, int], other: int, peak: int) -> Section:
    sizes = [row for row in peak_by_temporary.items() if row[1] >= peak / 200][:_MOST_LAYERS]
    if sizes and (rest := other - sum(size for _, size in sizes)) >= peak / 200:
        sizes.append(("(the rest)", rest))
    rows = [Row(label, size, size_text(size), f"{size / peak:.0%}", "other") for label, size in sizes]
    return Section('At the peak, what is in "other"', rows)


def by_kind(peak_by_kind: dict[str, int]) -> Section:
    total = sum(peak_by_kind.values())
    rows = [
        Row(kind, size, size_text(size), f"{size / total:.0%}", kind)
        for kind, size in peak_by_kind.items()
        if total
    ]
    return Section("At the peak, by kind", rows)


def by_layer(peak_by_layer: dict[str, int]) -> Section:
    """The same layer of repeated blocks gets one row, such as `blocks.*.mlp`."""
    groups: dict[str, list[str]] = {}
    blocks = {name[: match.end()] for name in peak_by_layer for match in _BLOCK_NUMBER.finditer(name)}
    for name in peak_by_layer:
        pattern = _BLOCK_NUMBER.sub("*", f"{name}." if name in blocks else name).removesuffix(".")
        groups.setdefault(pattern, []).append(name)
    sizes = [
        (
            f"{pattern} ({len(names)} layers)" if len(names) > 1 else names[0] or "(model)",
            sum(map(peak_by_layer.__getitem__, names)),
        )
        for pattern, names in groups.items()
    ]
    sizes.sort(key=lambda row: -row[1])
    if len(rest := sizes[_MOST_LAYERS:]) > 1:
        sizes[_MOST_LAYERS:] = [(f"({len(rest)} more)", sum(size for _, size in rest))]
    total = sum(peak_by_layer.values())
    rows = [Row(label, size, size_text(size), f"{size / total:.0%}", "saved") for label, size in sizes]
    return Section("Saved for backward, by layer, before swapping", rows)


def by_budget(tradeoff: list[tuple[int, float]], link: Link, is_measured: bool) -> Section:
    speeds = f"{link.out_gb_per_s:.3g} GB/s out and {link.in_gb_per_s:.3g} in"
    title = f"Predicted time, by budget, with copies at {speeds if is_measured else f'an assumed {speeds}'}"
    if len(tradeoff) < 2 or not (least := tradeoff[-1][1]):
        return Section(title, [])
    times = {size_text(size): ms for size, ms in tradeoff}  # budgets that look alike share a row
    rows = [Row(size, ms, f"{ms:.1f} ms", f"+{ms / least - 1:.0%}", "stall") for size, ms in times.items()]
    return Section(title, rows[::-1] if len(rows) > 1 else [])


def as_text(section: Section) -> str:
    width = max(len(row.label) for row in section.rows)
    lines = (f"  {row.label:<{width}}  {row.figure:>11}  {row.remark:>5}".rstrip() for row in section.rows)
    return "\n".join(["", f"{section.title}:", *lines])


def as_html(section: Section) -> str:
    longest = max(row.amount for row in section.rows) or 1
    rows = "".join(
        f"<tr><td>{escape(row.label)}</td><td>{row.figure}</td><td>{row.remark}</td>"
        f'<td><svg height="14"><rect class="{row.colour}" width="{row.amount / longest:.1%}" '
        'height="14"/></svg></td></tr>'
        for row in section.rows
    )
    return f'<h2>{escape(section.title)}</h2><table class="bars">{rows}</table>'
