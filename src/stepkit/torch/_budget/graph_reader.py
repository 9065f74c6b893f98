"""Finds the saved tensors by reading autograd's graph, for `stepkit run` with no budget.

Hooks on saved tensors change what a program can see of autograd, and a run that moves nothing needs none.
"""

import functools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ... import _core
from .._compat import private
from .accounting import tensors_in
from .memory import is_plain

_LATEST_POLLED, _OLDER_POLLED = 16, 4


@dataclass
class _Kept:
    view: _core.KeptView | None  # None once orphaned, when it would keep memory that the plain run frees


class GraphReader:
    """Replaces `SavedTensorHooks`. Each node gets a hook, which owns the views of what the node saved."""

    def __init__(self) -> None:
        self._step: _core.Step | None = None
        self._first_node, self._read = 0, set[int]()  # by autograd's numbers
        self._views = weakref.WeakValueDictionary[int, _Kept]()  # by the id of the tensor
        self._latest, self._older = deque[int](), deque[int]()
        self._hooks: list[Any] = []

    def give_to(self, step: _core.Step | None) -> None:
        if self._step:
            self._step.graph_reader = None
        if step:
            step.graph_reader = self._read_below
        self._step, self._first_node, self._read, self._hooks = step, private.next_node_number(), set(), []

    def _new_nodes(self, values: object) -> list[Any]:
        """The step's nodes below `values` that have not been read yet, in the order they were made."""
        found, waiting = (
            {},
            [private.node_of(each) for each in tensors_in(values) if isinstance(each, Tensor)],
        )
        while waiting:
            if (node := waiting.pop()) is None or hasattr(node, "variable"):
                continue
            if (number := private.node_number(node)) >= self._first_node and number not in self._read:
                self._read.add(number)
                found[number] = node
                waiting += (below for below, _ in node.next_functions)
        return [found[number] for number in sorted(found)]

    def _kept_by(self, node: Any) -> Iterator[Tensor]:
        """The node's saved tensors and their bases. A base is included because its view keeps it alive, so it
        must not be taken for a sign that the program holds the memory.
        """
        for tensor in private.kept_by(node):
            if type(tensor) is Tensor and is_plain(tensor):
                yield tensor
                if type(base := private.base_of(tensor)) is Tensor:
                    yield base

    def _read_below(self, values: object) -> None:
        assert self._step
        if not private.backward_conditions()[0]:  # compiled autograd would trace the hooks
            while self._hooks:
                self._hooks.pop().remove()
            return
        with private.without_modes():
            self._drop_orphans()
            saved = [(node, list(self._kept_by(node))) for node in self._new_nodes(values)]
            ids = [(node, list(map(id, tensors))) for node, tensors in saved if tensors]
            known = {key: kept for _, keys in ids for key in keys if (kept := self._views.get(key))}
            if new := {id(each): each for _, tensors in saved for each in tensors if id(each) not in known}:
                made = dict(zip(new, map(_Kept, self._step.save_unhooked(list(new.values()))), strict=True))
                self._views.update(made)
                self._latest += made
                known |= made
        for node, keys in ids:
            own = [known[key] for key in keys]
            hook = functools.partial(_before_node, self._step, self._step.layer(), own)
            self._hooks.append(node.register_prehook(_core.outside_compiler(hook)))

    def _drop_orphans(self) -> None:
        """Drops the views of tensors that autograd has freed or the program has given other data. No event
        reports either, so the latest views are polled every time, and the older ones in turn.
        """

        def stays(key: int) -> bool:
            if (kept := self._views.get(key)) and kept.view and kept.view.is_orphaned():
                del self._views[key]
                kept.view = None
            return key in self._views

        turn = [self._older.popleft() for _ in range(min(len(self._older), _OLDER_POLLED))]
        self._older += filter(stays, turn)
        self._latest = deque(filter(stays, self._latest))
        while len(self._latest) > _LATEST_POLLED:
            self._older.append(self._latest.popleft())


def _before_node(step: _core.Step, layer: int, own: list[_Kept], gradients: object) -> None:
    in_use = [step.restore(each.view, layer) for each in own if each.view and step.is_here()]
    in_use.clear()
    if not private.keeps_graph():
        own.clear()
