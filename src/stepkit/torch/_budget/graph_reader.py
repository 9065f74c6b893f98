"""Finds the saved tensors by reading autograd's graph, for `stepkit run` with no budget.

Hooks on saved tensors change what a program can see of autograd, and a run that moves nothing needs none.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ... import _core
from .._compat import private
from .accounting import tensors_in
from .memory import is_plain


class GraphReader:
    """It takes the place of `SavedTensorHooks`. A node's hook keeps the views of what that node has saved."""

    def __init__(self) -> None:
        self._step: _core.Step | None = None
        self._first_node, self._read = 0, set[int]()  # by autograd's numbers
        self._views = weakref.WeakValueDictionary[int, _core.KeptView]()  # by the id of the tensor
        self._hooks: list[Any] = []

    def give_to(self, step: _core.Step | None) -> None:
        if self._step:
            self._step.graph_reader = None
        if step:
            step.graph_reader = self._read_below
        self._step, self._first_node, self._read, self._hooks = step, private.next_node_number(), set(), []

    def _new_nodes(self, values: object) -> list[Any]:
        """In the order in which they were made."""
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
        """A view keeps its base alive, so the base is no sign that the program holds the memory."""
        for tensor in private.kept_by(node):
            if type(tensor) is Tensor and is_plain(tensor):
                yield tensor
                if type(base := private.base_of(tensor)) is Tensor:
                    yield base

    def _read_below(self, values: object) -> None:
        assert self._step
        if not private.backward_conditions()[0]:  # the compiler would trace the hooks
            while self._hooks:
                self._hooks.pop().remove()
            return
        with private.without_modes():
            saved = [(node, list(self._kept_by(node))) for node in self._new_nodes(values)]
            ids = [(node, list(map(id, tensors))) for node, tensors in saved if tensors]
            views = {key: view for _, keys in ids for key in keys if (view := self._views.get(key))}
            new = {id(each): each for _, tensors in saved for each in tensors if id(each) not in views}
            if new:
                self._views.update(made := dict(zip(new, self._step.watch(list(new.values())), strict=True)))
                views |= made
        for node, keys in ids:
            hook = functools.partial(
                _before_node, self._step, self._step.layer(), [views[key] for key in keys]
            )
            self._hooks.append(node.register_prehook(_core.outside_compiler(hook)))


def _before_node(step: _core.Step, layer: int, views: list[_core.KeptView], gradients: object) -> None:
    in_use = [step.restore(view, layer) for view in views if step.is_here()]
    in_use.clear()
    if not private.keeps_graph():
        views.clear()
