"""The tables of a model's classes of module, of a step's phases and of the layers."""

from collections.abc import Callable, Sequence

from ..._timing.figures import PHASE, Profile
from ..._timing.tables import Line, Table, Unit, clock_note, counted
from .layers import MAIN_PHASES, PHASES, Layer, Times, TypeTimes

_MAX_SHAPES = 3
_ORDER = (
    "between steps",
    "generation",
    "evaluation",
    "all-gather",
    "forward",
    "backward",
    "recompute",
    "reduce-scatter",
    "all-reduce",
    "optimizer",
)


def _sort_key(name: str) -> tuple[int, int]:
    when, _, phase = name.partition(" ")
    shift = {"before": -1, "after": 1}.get(when, 0)
    phase = "all-reduce" if name == "after backward" else phase if shift else name
    return _ORDER.index(phase), shift


def _count(calls: float) -> str:
    return f"{calls:,.2f}".rstrip("0").rstrip(".") if calls else ""


def phase_table(profile: Profile, unit: Unit) -> Table:
    step = next(profile.nodes(PHASE))
    parts = sorted(step.children, key=lambda node: _sort_key(node.label))
    ms, host_ms = (sum(node.per_step[column] for node in parts) for column in (1, 2))
    if profile.steps:
        _, ms, host_ms = step.per_step

    def line(depth: int, name: str, own_ms: float, own_host_ms: float, bar: list[tuple[str, float]]) -> Line:
        host = [unit(own_host_ms)] * profile.on_gpu
        return Line(depth, [name, unit(own_ms), *host, f"{own_ms / (ms or 1):.1%}"], bar)

    shares = [(node.label, node.per_step.ms / (ms or 1)) for node in parts]
    lines = [line(0, "step", ms, host_ms, shares)]
    lines += [
        line(1, node.label, *node.per_step[1:], [share]) for node, share in zip(parts, shares, strict=True)
    ]
    over = (
        f"the mean of {counted(profile.steps, 'step')}" if profile.steps else "so far, as no step has ended"
    )
    columns = ["phase", "time", *["host"] * profile.on_gpu, "share"]
    return Table(f"A step, in {unit.name}: {over}", columns, lines, note=clock_note(profile))


def _shapes(shapes: Sequence[Sequence[int]]) -> str:
    texts = ["x".join(map(str, shape)) or "scalar" for shape in shapes]
    return ", ".join(texts[:_MAX_SHAPES] + ["..."] * (len(texts) > _MAX_SHAPES))


def type_table(types: Sequence[TypeTimes], unit: Unit) -> Table:
    total = sum(each.self_ms for each in types) or 1
    longest = max(each.self_ms for each in types) or 1
    lines = [
        Line(
            0,
            [
                each.type,
                _count(each.count),
                _count(each.calls),
                *(unit(each.self_ms), f"{each.self_ms / total:.1%}"),
                *(unit(each.whole_ms), f"{each.whole_ms / total:.1%}"),
            ],
            [(phase, ms / longest) for phase, ms in each.self_ms_by_phase.items()],
        )
        for each in types
        if each.calls or each.self_ms
    ]
    columns = ["type", "count", "calls", "self", "share", "with children", "share"]
    return Table(f"Types, in {unit.name} a step, forward and backward", columns, lines, leads=True)


def _own_name(layer: Layer) -> str:
    return layer.name.removeprefix(f"{layer.parent.name}.") if layer.parent else layer.name or "(model)"


def _folded(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Puts numbered siblings of the same build together, and so their parts. `layers` are in pre-order."""
    builds: dict[object, int] = {}
    build_of: dict[Layer, int] = {}
    parts: dict[Layer | None, list[tuple[str, int]]] = {}
    for layer in reversed(layers):
        build = layer.type, layer.params, layer.compiled, tuple(parts.get(layer, ()))
        build_of[layer] = builds.setdefault(build, len(builds))
        parts.setdefault(layer.parent, []).append((_own_name(layer), build_of[layer]))
    folds: dict[object, list[Layer]] = {}
    fold_of: dict[Layer | None, int] = {}
    for layer in layers:
        name = _own_name(layer)
        key = fold_of.get(layer.parent), build_of[layer] if name.isdecimal() else name
        folds.setdefault(key, []).append(layer)
        fold_of[layer] = id(folds[key])
    return list(folds.values())


def _fold_name(fold: Sequence[Layer]) -> str:
    names = [_own_name(layer) for layer in fold if layer.parent is fold[0].parent]
    if len(names) == 1:
        return names[0]
    if int(names[-1]) - int(names[0]) + 1 == len(names):
        return f"{names[0]}-{names[-1]} (x{len(names)})"
    return f"{', '.join(names if len(names) < 4 else [*names[:2], '...', names[-1]])} (x{len(names)})"


def layer_table(
    layers: Sequence[Layer],
    times: Sequence[Times],
    input_shapes: Callable[[int], Sequence[Sequence[int]]],
    on_gpu: bool,
    unit: Unit,
) -> Table:
    phases = [phase for phase in PHASES if phase in MAIN_PHASES or any(own.ms[phase] for own in times)]
    longest = max(sum(own.ms.values()) for own in times) or 1
    lines = []
    for fold in _folded(layers):
        first, own = fold[0], [times[layer.number] for layer in fold]
        shapes = list(dict.fromkeys(_shapes(input_shapes(layer.number)) for layer in fold))
        inputs = shapes[0] + " and others" * (len(shapes) > 1)
        ms = {phase: sum(each.ms[phase] for each in own) for phase in phases}
        durations = [*ms.values(), *[sum(each.host_ms for each in own)] * on_gpu]
        cells = [_fold_name(fold), first.type + " (compiled)" * first.compiled, inputs]
        cells += [_count(first.params * len(fold)), _count(sum(each.calls for each in own))]
        cells += [unit(duration) if duration else "" for duration in durations]
        lines.append(Line(first.depth, cells, [(phase, ms[phase] / longest) for phase in phases]))
    columns = ["layer", "type", "inputs", "params", "calls", *phases, *["host"] * on_gpu]
    note = "The figures of repeated blocks are added up." if len(lines) < len(layers) else ""
    return Table(f"Layers, in {unit.name} a step, children included", columns, lines, words=3, note=note)
