"""Where a PyTorch step's time goes, layer by layer."""

import warnings
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch.nn import Module

from ... import _core
from ..._arguments import whole_if_possible, whole_number
from ..._interrupts import entry, uninterrupted
from ..._timing.figures import PHASE, Profile
from ..._timing.profiler import Profiler
from ..._timing.tables import Table, Unit
from .._compat import patches, private, sharding
from .._compat.events import Subscription, Update
from .._compat.members import all_parameters
from .._gradients.parameters import with_hooks
from .._search import activity_without_grad
from .layer_tables import layer_table, phase_table, type_table
from .layers import LayerTree

if TYPE_CHECKING:
    from typing_extensions import Self


class LayerRow(TypedDict):
    name: str
    type: str
    input_shapes: list[tuple[int, ...]]
    params: int
    calls: float
    forward_ms: float
    backward_ms: float
    recompute_ms: float
    evaluation_ms: float
    generation_ms: float


class TypeRow(TypedDict):
    type: str
    count: int
    calls: float
    self_ms: float
    share: float


class ModelsProfiler(Profiler):
    """Times the layers of whichever models `_roots` gives."""

    def __init__(self, device: Any, warmup: int, depth: int | None) -> None:
        super().__init__(device, warmup=warmup)
        self._tree = LayerTree(
            None if depth is None else whole_number(type(self).__name__, "depth", depth, least=0)
        )
        self._timer = _core.LayerTimer(self._recording)
        self._timer.phase_of_call = lambda: "forward" if torch.is_grad_enabled() else activity_without_grad()
        self._follows_model = device is None
        self._on = False
        self._events = Subscription()
        self._warned_of_compiler = False

    def _roots(self) -> dict[str, Module]:
        raise NotImplementedError

    def _subscribe_to_updates(self) -> None:
        raise NotImplementedError

    def _begin_update(self, update: Update) -> object:
        """Returns the arguments for the optimizer's step, with its closure wrapped."""
        _, args, kwargs, _ = update
        self._timer.begin_optimizer()
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._timer.outside_optimizer(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._timer.outside_optimizer(args[1])), kwargs
        return None

    @entry
    def __enter__(self) -> "Self":
        if self._on:
            raise RuntimeError(f"{type(self).__name__}: it is on already; `with` blocks cannot be nested")
        self._on = True
        try:
            needed = patches.MODULE_CALL, patches.BACKWARD, patches.CHECKPOINT
            self._events.add(self._timer, *needed, outermost=True)
            self._subscribe_to_updates()
            self._read_models()
            self._timer.on_new_module = self._on_new_module
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    @uninterrupted
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._on = False
        self._events.cancel()

    def _read_models(self) -> None:
        timed = self._tree.read(roots := self._roots())
        if not self._on:
            return
        for module, layer in timed:
            self._timer.add(module, layer.number, layer.compiled)
        if any(map(sharding.uses_fsdp2, roots.values())):
            self._events.add_patches(*patches.FSDP_EXCHANGES)
        gpus = (p.device.index for root in roots.values() for p in all_parameters(root) if p.is_cuda)
        if self._follows_model and (gpu := next(gpus, None)) is not None and not _core.why_unusable(gpu):
            self._recording.place_on(gpu)
        self._warn_of_compiler()

    def _warn_of_compiler(self) -> None:
        compiled = [layer.label for layer in self._tree.listed if layer.compiled]
        if compiled and not self._warned_of_compiler:
            self._warned_of_compiler = True
            which = (
                f"{compiled[0]} is"
                if len(compiled) == 1
                else f"{compiled[0]} and {len(compiled) - 1} more are"
            )
            warnings.warn(
                f"{type(self).__name__}: {which} compiled, and so timed as a whole. "
                "To see the layers inside, profile without compiling",
                stacklevel=4,
            )

    def _on_new_module(self, module: Module, inside_layer: bool) -> None:
        """Called for a module that is not being timed, and for one that has since been compiled."""
        original = private.compiled_original(module)
        if layer := self._tree.find(module if original is None else original):
            layer.compiled |= private.is_compiled(module)
            self._timer.add(module, layer.number, layer.compiled)
            self._warn_of_compiler()

    def layers(self) -> list[LayerRow]:
        """A dict for each module, in `named_modules` order. Figures are per step, children included."""
        times = self._tree.times(self._profile())
        return [
            LayerRow(
                name=layer.name,
                type=layer.type,
                input_shapes=[tuple(shape) for shape in self._timer.input_shapes(layer.number)],
                params=layer.params,
                calls=whole_if_possible(own.calls),
                forward_ms=own.ms["forward"],
                backward_ms=own.ms["backward"],
                recompute_ms=own.ms["recompute"],
                evaluation_ms=own.ms["evaluation"],
                generation_ms=own.ms["generation"],
            )
            for layer in self._tree.listed
            for own in [times[layer.number]]
        ]

    def by_type(self) -> list[TypeRow]:
        """A dict for each class of module, most costly first.

        `self_ms` is forward and backward in a step, less the children's, and `share` its part of the sum.
        """
        types = self._tree.times_by_type(self._profile())
        total = sum(each.self_ms for each in types) or 1
        return [
            TypeRow(
                type=each.type,
                count=each.count,
                calls=whole_if_possible(each.calls),
                self_ms=each.self_ms,
                share=each.self_ms / total,
            )
            for each in types
        ]

    def _profile(self, with_timeline: bool = False) -> Profile:
        if self._tree.has_lazy_parameters:
            self._read_models()
        return super()._profile(with_timeline)

    def _layer_label(self, layer: int, parent_tag: int) -> str:
        return self._tree.label(layer, parent_tag)

    def _tables(self, profile: Profile, unit: Unit) -> list[Table]:
        tables = [phase_table(profile, unit)] if any(profile.nodes(PHASE)) else []
        if tables and self._tree.listed:
            times = self._tree.times(profile)
            if (by_type := type_table(self._tree.times_by_type(profile), unit)).lines:
                tables.insert(0, by_type)
            tables.append(
                layer_table(self._tree.listed, times, self._timer.input_shapes, profile.on_gpu, unit)
            )
        return tables + super()._tables(profile, unit)


class LayerProfiler(ModelsProfiler):
    """A `Profiler` that times each module's forward, backward and recomputation while it is on, in `with`.

    With `optimizer`, its step is timed too, and ends the iteration; otherwise call `step()`. `depth` is the
    deepest level to time, and the model's is 0. The model is not changed, and gives the same bits.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Any = None,
        *,
        device: Any = None,
        warmup: int = 1,
        depth: int | None = None,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(
                f"LayerProfiler: model is of type {type(model).__name__}; expected a torch.nn.Module"
            )
        super().__init__(device, warmup, depth)
        self._model = model
        self._optimizer = None if optimizer is None else with_hooks("LayerProfiler", optimizer)
        self._timer.trains = optimizer is not None
        self._read_models()

    def _roots(self) -> dict[str, Module]:
        return {"": self._model}

    def _subscribe_to_updates(self) -> None:
        if self._optimizer is not None:
            self._events.add_updates(self._optimizer, self._before_update, self._after_update)

    def _before_update(self, update: Update) -> object:
        return self._begin_update(update) if _is_outermost(update.optimizer) else None

    def _after_update(self, optimizer: object) -> None:
        if _is_outermost(optimizer):
            self._timer.end_optimizer(ends_step=True)

    def step(self) -> None:
        """End an iteration, unless the optimizer just has."""
        if self._optimizer is None or self._timer.last_phase:
            super().step()

    def _profile(self, with_timeline: bool = False) -> Profile:
        profile = super()._profile(with_timeline)
        nodes = list(profile.nodes(PHASE))
        if nodes and all(node.tag == PHASE for node in nodes):
            warnings.warn(
                "LayerProfiler: the model was never called. A call from inside a compiled function or a CUDA "
                "graph cannot be seen",
                stacklevel=3,
            )
        return profile


def _is_outermost(optimizer: object) -> bool:
    """A subclass's step that calls its parent's runs the hooks twice."""
    return sum(other is optimizer for other in private.enclosing_steps()) <= 1
