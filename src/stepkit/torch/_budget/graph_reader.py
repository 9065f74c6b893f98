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


class NodeFinder:
    """Finds each node that autograd makes from now on, once."""

    def __init__(self) -> None:
        self._first, self._found = private.next_node_number(), set[int]()  # by autograd's numbers

    def new_below(self, values: object) -> list[Any]:
        """In the order in which they were made."""
        new, waiting = {}, [private.node_of(each) for each in tensors_in(values) if isinstance(each, Tensor)]
        while waiting:
            if (node := waiting.pop()) is None or hasattr(node, "variable"):
                continue
            if (number := private.node_number(node)) >= self._first and number not in self._found:
                self._found.add(number)
                new[number] = node
                waiting += (below for below, _ in node.next_functions)
        return [new[number] for number in sorted(new)]


class GraphReader:
    """It takes the place of `SavedTensorHooks`. A node's hook keeps the views of what that node has saved."""

    def __init__(self) -> None:
        self._views = weakref.WeakValueDictionary[int, _core.KeptView]()  # by the id of the tensor

    def begin_step(self, step: _core.Step, swapper: _core.Swapper) -> None:
        self._step, self._nodes, self._hooks = step, NodeFinder(), list[Any]()
        step.graph_reader = self._read_below

    def end_step(self) -> None:
        self._hooks.clear()

    def _kept_by(self, node: Any) -> Iterator[Tensor]:
        """A view keeps its base alive, so the base is no sign that the program holds the memory."""
        for tensor in (saved.data for saved in private.saved_without_hooks(node)):
            if type(tensor) is Tensor and is_plain(tensor):
                yield tensor
                if type(base := private.base_of(tensor)) is Tensor:
                    yield base

    def _read_below(self, values: object) -> None:
        if not private.backward_conditions()[0]:  # the compiler would trace the hooks
            while self._hooks:
                self._hooks.pop().remove()
            return
        with private.without_modes():
            saved = [(node, list(self._kept_by(node))) for node in self._nodes.new_below(values)]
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
