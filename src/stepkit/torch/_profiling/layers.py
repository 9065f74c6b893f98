"""A model's modules as numbered layers, and their times in a profile."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..._timing.figures import PHASE, Node, Profile
from .._compat import private
from .._compat.members import all_parameters

MAIN_PHASES = ("forward", "backward")
PHASES = (*MAIN_PHASES, "recompute", "evaluation", "generation")


@dataclass(eq=False)
class Layer:
    number: int
    module: "weakref.ref[Module]"
    name: str = ""
    type: str = ""
    parent: "Layer | None" = None
    depth: int = 0
    params: int = 0
    compiled: bool = False

    def ancestors(self) -> Iterator["Layer"]:
        layer = self
        while layer.parent:
            yield (layer := layer.parent)

    @property
    def label(self) -> str:
        return self.name or self.type


@dataclass
class Times:
    """Per step."""

    calls: float = 0
    host_ms: float = 0
    ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))


@dataclass
class TypeTimes:
    """Per step, for all the modules of one class. It has only the forward and the backward pass."""

    type: str
    count: int = 0
    calls: float = 0
    self_ms_by_phase: dict[str, float] = field(default_factory=lambda: {"forward": 0.0, "backward": 0.0})
    whole_ms: float = 0  # with the children, of which one of the same class counts once

    @property
    def self_ms(self) -> float:
        return sum(self.self_ms_by_phase.values())


def _size(parameter: torch.nn.Parameter) -> int:
    return 0 if is_lazy(parameter) else math.prod(parameter.shape)


def _is_container(module: Module) -> bool:
    return type(module).forward is Module.forward and "forward" not in vars(module)


class LayerTree:
    """A module keeps its number when the tree is read again. No module is kept alive."""

    def __init__(self, depth: int | None) -> None:
        self._depth = math.inf if depth is None else depth
        self._by_id: dict[int, Layer] = {}
        self.numbered: list[Layer] = []
        self.listed: list[Layer] = []
        self.has_lazy_parameters = False

    def find(self, module: Module) -> Layer | None:
        layer = self._by_id.get(id(module))
        return layer if layer and layer.module() is module else None

    def read(self, roots: dict[str, Module]) -> list[tuple[Module, Layer]]:
        """Returns the modules to time. Containers such as ModuleList are expanded even past the depth."""
        timed = []
        seen: set[int] = set()
        waiting: list[tuple[str, Module, Layer | None]] = [(*root, None) for root in reversed(roots.items())]
        while waiting:
            name, module, parent = waiting.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            if not (layer := self.find(module)):
                layer = self._by_id[id(module)] = Layer(len(self.numbered), weakref.ref(module))
                self.numbered.append(layer)
            original = private.compiled_original(module)
            layer.name, layer.parent, layer.depth = name, parent, parent.depth + 1 if parent else 0
            layer.type = type(module if original is None else original).__name__
            layer.params = sum(map(_size, all_parameters(module)))
            layer.compiled |= private.is_compiled(module)
            timed.append((module, layer))
            if not layer.compiled and (layer.depth < self._depth or _is_container(module)):
                for key, child in reversed(list(module.named_children())):
                    waiting.append((f"{name}.{key}" if name else key, child, layer))
        # A garbage-collected model keeps its rows.
        gone = [layer for layer in self.listed if [layer, *layer.ancestors()][-1].module() is None]
        self.listed = gone + [layer for _, layer in timed if layer.depth <= self._depth]
        self.has_lazy_parameters = any(is_lazy(p) for root in roots.values() for p in all_parameters(root))
        return timed

    def label(self, number: int, caller: int) -> str:
        """A layer's name, without the calling layer's name as a prefix."""
        layer = self.numbered[number]
        return layer.label.removeprefix(f"{self.numbered[caller].name}.") if caller >= 0 else layer.label

    def times(self, profile: Profile) -> list[Times]:
        """Indexed by layer number. A layer's time includes its children's calls made on its behalf."""
        times = [Times() for _ in self.numbered]
        nodes = [node for node in profile.nodes(PHASE) if node.tag >= 0]
        called = {node.tag for node in nodes}
        covered: dict[Node | None, set[Layer]] = {}
        for node in nodes:
            assert node.parent
            layer, phase, already = self.numbered[node.tag], node.phase, covered.get(node.parent, set())
            caller = self.numbered[node.parent.tag] if node.parent.tag >= 0 else None
            # A shared module is listed under its first parent, but may be called for another.
            owners = {layer} | {
                above
                for above in layer.ancestors()
                if caller is None or above.number not in called or caller in above.ancestors()
            }
            covered[node] = already | owners
            times[node.tag].calls += node.per_step.calls * (phase == "forward")
            for owner in owners - already:
                times[owner.number].ms[phase] += node.per_step.ms
                times[owner.number].host_ms += node.per_step.host_ms
        return times

    def times_by_type(self, profile: Profile) -> list[TypeTimes]:
        """Most costly first. A child is a layer that was called from inside another."""
        nodes = [node for node in profile.nodes(PHASE) if node.tag >= 0 and node.phase in MAIN_PHASES]
        types: dict[str, TypeTimes] = {}
        for layer in dict.fromkeys([*self.listed, *(self.numbered[node.tag] for node in nodes)]):
            types.setdefault(layer.type, TypeTimes(layer.type)).count += 1
        enclosing: dict[Node | None, frozenset[str]] = {}
        for node in nodes:
            own, around = types[self.numbered[node.tag].type], enclosing.get(node.parent, frozenset())
            enclosing[node] = around | {own.type}
            _, ms, _ = node.per_step
            own.calls += node.per_step.calls * (node.phase == "forward")
            own.self_ms_by_phase[node.phase] += max(ms - sum(child.per_step.ms for child in node.children), 0)
            own.whole_ms += ms * (own.type not in around)
        return sorted(types.values(), key=lambda each: -each.self_ms)
