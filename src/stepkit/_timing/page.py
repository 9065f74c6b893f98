"""A profile as a page: one step's timeline, and the tables as trees with bars."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from .._pages import document, svg_line, svg_text, ticks
from .exports import Track, intervals
from .figures import PHASE, Node, Profile, Span
from .tables import NOTHING, Line, Table

_WIDTH, _LEVEL, _LETTER = 1160, 19, 7.2  # pixels
_DEEPEST_DRAWN, _DEEPEST_FOLD, _OPEN_LINES = 12, 100, 40
_COLOURS = (
    "forward",
    "backward",
    "recompute",
    "optimizer",
    "all-reduce",
    "evaluation",
    "generation",
    "scope",
)
_STYLE = """
body { max-width: 1160px; } h2 { font-size: 1.05em; margin: 1.4em 0 .4em; } p { color: var(--grey); }
.forward, .scope { --colour: var(--blue); } .backward { --colour: var(--amber); }
.recompute { --colour: var(--red); } .optimizer { --colour: var(--green); }
.all-reduce, .evaluation, .generation { --colour: var(--purple); } .gap { --colour: var(--grey); }
svg { font-size: 11.5px; } svg text { pointer-events: none; }
rect { fill: var(--colour); fill-opacity: .38; stroke: var(--paper); stroke-width: .5; }
rect:hover { fill-opacity: .7; }
.tree { font-size: 13px; font-variant-numeric: tabular-nums; overflow-x: auto; }
.line { display: grid; grid-template-columns: var(--columns); gap: 1em; align-items: center; padding: 1px 0;
  border-bottom: 1px solid var(--faint); }
.line:hover { background: var(--faint); } summary { cursor: pointer; } .head > * { font-weight: 600; }
.line > span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; } .n { text-align: right; }
.line > :first-child::before { content: ""; display: inline-block; width: 1.1em; color: var(--grey); }
summary.line > :first-child::before { content: "\\25B8"; }
[open] > summary.line > :first-child::before { content: "\\25BE"; }
.bar { display: flex; height: .85em; } i { background: var(--colour); }
"""


def as_page(profile: Profile, tables: Sequence[Table]) -> str:
    before, after = (
        [part for t in tables if t.leads == leads for part in _tree(t)] for leads in (True, False)
    )
    body = "\n".join([*before, *_timeline(profile), *after])
    return document("Where a step's time goes", _STYLE, body or f"<p>{NOTHING}</p>")


def _colour(phase: str) -> str:
    if phase in ("all-gather", "reduce-scatter"):
        return "all-reduce"
    return phase if phase in _COLOURS else "gap"


def _cells(table: Table, line: Line) -> str:
    indent = f' style="padding-left: {line.depth}em"'
    words = [
        f'<span title="{escape(cell)}"{"" if place else indent}>{escape(cell)}</span>'
        for place, cell in enumerate(line.cells[: table.words])
    ]
    numbers = [f'<span class="n">{escape(cell)}</span>' for cell in line.cells[table.words :]]
    bar = [
        f'<i class="{_colour(phase)}" style="width: {share:.2%}"></i>' for phase, share in line.bar if share
    ]
    return "".join([*words, *numbers, '<span class="bar">', *bar, "</span>"])


def _tree(table: Table) -> Iterator[str]:
    widths = [
        max(len(column), *(len(line.cells[place]) + 2 * line.depth * (not place) for line in table.lines))
        for place, column in enumerate(table.columns)
    ]
    columns = [f"minmax(8ch, {min(width + 3, 36)}ch)" for width in widths[: table.words]]
    columns += [f"{width + 1}ch" for width in widths[table.words :]]
    yield f"<h2>{escape(table.title)}</h2>"
    yield f'<div class="tree" style="--columns: {" ".join(columns)} minmax(16ch, 1fr)">'
    yield f'<div class="line head">{_cells(table, Line(0, table.columns, []))}</div>'
    depths = [min(line.depth, _DEEPEST_FOLD) for line in table.lines]
    shown = max(
        limit for limit in {0, *depths} if not limit or sum(d <= limit for d in depths) <= _OPEN_LINES
    )
    for line, depth, following in zip(table.lines, depths, [*depths[1:], 0], strict=True):
        if following > depth:
            yield f'<details{" open" * (depth < shown)}><summary class="line">{_cells(table, line)}</summary>'
        else:
            yield f'<div class="line">{_cells(table, line)}</div>{"</details>" * (depth - following)}'
    yield "</div>"
    if table.note:
        yield f"<p>{escape(table.note)}</p>"


def _typical_step(profile: Profile) -> tuple[str, list[Span]]:
    steps = [span for span in profile.spans if span.node is None]
    # The timeline is capped, so the oldest step in it may have lost its beginning.
    steps = steps[1:] if len(steps) > 1 and steps[0].step else steps
    if not steps:
        return "Timeline", profile.spans
    chosen = sorted(steps, key=lambda span: span.host_ms[1] - span.host_ms[0])[(len(steps) - 1) // 2]
    start, end = chosen.host_ms
    inside = [span for span in profile.spans if span.host_ms[0] < end and span.host_ms[1] > start]
    # A scope around many steps is left out.
    inside = [span for span in inside if span.host_ms[1] - span.host_ms[0] <= 2 * (end - start)]
    return f"A typical step: number {chosen.step + 1:,}", inside


def _timeline(profile: Profile) -> Iterator[str]:
    title, spans = _typical_step(profile)
    tracks: dict[Track, list[tuple[Node, float, float]]] = defaultdict(list)
    for span in spans:
        if span.node and (span.node.tag != PHASE or span.node.parent):
            for track, start, end in intervals(span):
                tracks[track].append((span.node, start, end))
    if not tracks:
        return
    origin = min(start for boxes in tracks.values() for _, start, _ in boxes)
    length = max(1e-6, *(end - origin for boxes in tracks.values() for _, _, end in boxes))
    scale = _WIDTH / length
    drawing, top = [], 0
    for track, boxes in sorted(tracks.items()):
        drawing.append(svg_text(0, top + 14, f"{track.processor}: {track.name}"))
        first = min(node.depth for node, _, _ in boxes)
        boxes = [box for box in boxes if box[0].depth - first <= _DEEPEST_DRAWN]
        drawn_to: dict[int, float] = {}
        for node, start, end in boxes:
            x, width = (start - origin) * scale, (end - start) * scale
            # Draw only one of the boxes that share a pixel.
            if width >= 1 or x >= drawn_to.get(node.depth, 0):
                drawn_to[node.depth] = x + max(width, 1)
                drawing.append(_box(node, x, top + (node.depth - first + 1) * _LEVEL, width, end - start))
        top += (max(drawn_to) - first + 2) * _LEVEL + 4
    axis = [svg_line("grid", tick * scale, _LEVEL, tick * scale, top) for tick in ticks(length)]
    for tick in ticks(length):
        anchor = "start" if tick == 0 else "middle" if tick * scale < _WIDTH - 30 else "end"
        axis.append(svg_text(tick * scale, top + 13, f"{tick:g} ms", anchor))
    yield f"<h2>{title}</h2>"
    yield f'<svg viewBox="0 0 {_WIDTH} {top + 18}" role="img" aria-label="{title}">'
    yield from (*axis, *drawing, "</svg>")


def _box(node: Node, x: float, y: float, width: float, ms: float) -> str:
    letters = int((width - 5) / _LETTER)
    label = (
        node.label if len(node.label) <= letters else node.label[: letters - 1] + "…" if letters > 3 else ""
    )
    return (
        f'<rect class="{_colour(node.phase or "scope")}" x="{x:.1f}" y="{y}" width="{max(width, 0.6):.1f}" '
        f'height="{_LEVEL - 1}"><title>{escape(node.row["name"])}: {ms:.3f} ms</title></rect>'
        f"{svg_text(x + 3, y + 13, label) if label else ''}"
    )
