"""A layer profiler that finds a script's models and optimizers as they are used."""

import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.nn import Module

from ..._timing.ranks import rank_in_job
from ..._timing.tables import Unit, as_text, shortened
from .._compat import private
from .._compat.events import Update
from .._compat.members import all_modules, all_parameters
from .._search import MAX_SEARCHES, kind_of, model_names, search
from .profiler import ModelsProfiler

_MAX_LINES = 60


class ScriptProfiler(ModelsProfiler):
    """A step ends with the first optimizer's update. With no optimizer, it ends when a model is called again.

    `after_step` is told how many steps have been profiled.
    """

    def __init__(self, warmup: int, depth: int | None, after_step: Callable[[int], None]) -> None:
        super().__init__(None, warmup, depth)
        self.rank = rank_in_job()
        self._warmup = warmup
        self._after_step = after_step
        # A WeakValueDictionary runs Python when an entry dies, and would swallow a Ctrl-C there.
        self._models: list[weakref.ref[Module]] = []
        self._kinds: list[str] = []  # their classes' names, which outlast them
        self._members: dict[int, weakref.ref[Module]] = {}
        self._searches = {False: 0, True: 0}  # for a new model, and for a new layer of a known one
        self._trains = False
        self._first_optimizer: Callable[[], object] | None = None
        self._seen_this_step: set[int] = set()  # layers, or the ids of optimizers
        self._steps_to_drop = 0

    def _roots(self) -> dict[str, Module]:
        return {
            name: model
            for name, ref in zip(model_names(self._kinds), self._models, strict=True)
            if (model := ref()) is not None
        }

    def _on_new_module(self, module: Module, inside_layer: bool) -> None:
        super()._on_new_module(module, inside_layer)
        # A slice of a Sequential is a new module around known ones.
        owners = (
            part
            for part in all_modules(module)
            if next(all_parameters(part, recurse=False), None) is not None
        )
        if all((ref := self._members.get(id(part))) and ref() is part for part in owners):
            return
        self._searches[inside_layer] += 1
        if self._searches[inside_layer] > MAX_SEARCHES:
            return
        if not inside_layer:
            self.disable()  # the search is no part of the step
            self._add_model(module)
        parts = (part for model in self._roots().values() for part in all_modules(model))
        self._members = {id(part): weakref.ref(part) for part in parts}
        self._read_models()
        self.enable()

    def _add_model(self, module: Module) -> None:
        model, _, optimizers = search(module)
        self.rank = rank_in_job()
        if self._first_optimizer is None:
            self._timer.before_forward = None if optimizers else self._before_forward
        parts = {id(part) for part in all_modules(model)}
        # A wrapper takes the place of the model inside it.
        inside = [place for place, ref in enumerate(self._models) if id(ref()) in parts]
        for place in reversed(inside):
            del self._models[place], self._kinds[place]
        place = min(inside, default=len(self._models))
        self._models.insert(place, weakref.ref(model))
        self._kinds.insert(place, kind_of(model))
        self._timer.trains |= bool(optimizers)

    def _before_forward(self, layer: int) -> None:
        self._trains |= self._timer.last_phase == "backward"
        if self._timer.last_phase == "backward" if self._trains else layer in self._seen_this_step:
            self.step()
            self._stepped()
        self._seen_this_step.add(layer)

    def _subscribe_to_updates(self) -> None:
        self._events.add_updates(None, self._before_update, self._after_update)

    def _before_update(self, update: Update) -> object:
        if private.graph_task_id() >= 0:  # one of many, each updating a parameter during backward
            self._timer.before_forward = self._before_forward
        elif len(private.enclosing_steps()) <= 1:
            return self._begin_update(update)
        return None

    def _after_update(self, optimizer: object) -> None:
        if private.graph_task_id() >= 0 or len(private.enclosing_steps()) > 1:
            return
        if self._timer.before_forward:  # what counted as steps until now came before the training
            self._timer.before_forward = None
            self._steps_to_drop = max(self._warmup, self._recording.steps > 0)
        if not (self._first_optimizer and self._first_optimizer()) or id(optimizer) in self._seen_this_step:
            self._first_optimizer = weakref.ref(optimizer)
        self._seen_this_step.add(id(optimizer))
        self._timer.end_optimizer(ends_step := self._first_optimizer() is optimizer)
        if ends_step:
            self._stepped()

    def _stepped(self) -> None:
        self._seen_this_step.clear()
        if self._steps_to_drop:
            self._steps_to_drop -= 1
            self.reset()
        self._after_step(self._recording.steps)

    def write_all(self, paths: Sequence[Path]) -> str:
        """Returns the tables, cut to what a terminal can show."""
        profile = self._profile(with_timeline=True)
        for path in paths:
            self._write(profile, path)
        text = as_text(
            [shortened(table, _MAX_LINES) for table in self._tables(profile, Unit("profile", "ms"))]
        )
        notes = {
            "No call of a module with parameters was seen. One from inside a compiled function cannot be.": (
                not self._tree.listed
            ),
            f"Models after the first {MAX_SEARCHES} were not timed.": self._searches[False] > MAX_SEARCHES,
            "No optimizer had made an update, so a step here is one pass of the model.": (
                self._tree.listed and self._first_optimizer is None
            ),
        }
        return "\n".join([text, *(note for note, applies in notes.items() if applies)])
