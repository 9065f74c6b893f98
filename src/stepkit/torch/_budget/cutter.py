"""Decides whether a graph of `torch.compile`'s is cut for a budget, and runs the parts within the budget."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ... import _core
from ..._core import size_text
from .._compat import compiler, private
from .._rewrites import graphs
from .memory import State
from .stored import unwrapped

_PARTS_IN_BUDGET = 8
_APPROXIMATION = "a compiled graph was cut into parts at its repeated blocks"

# Compiled code outlives a budget, so a part looks for the budget of the step that it runs in.
_this_thread = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_this_thread).clear())  # a forked child is in no step


class GraphCutter:
    def __init__(
        self,
        state: State,
        step: _core.Step,
        exact: bool | None,
        seeing_products: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> None:
        """`seeing_products()` gives a context manager inside which wide linear layers may run in chunks."""
        self._state, self._step, self._exact, self.seeing_products = state, step, exact, seeing_products
        self._has_warned = self._has_run_parts = False
        self.uncut_bytes = 0  # the need of a graph that did not fit, but that `exact=True` kept whole

    def begin_step(self) -> None:
        self._has_run_parts = False
        _this_thread.cutter = self
        compiler.graph_listeners.append(self._compile)

    def end_step(self) -> tuple[str, ...]:
        """Returns a description of each approximation that the step made."""
        if getattr(_this_thread, "cutter", None) is self:
            _this_thread.cutter = None
            compiler.graph_listeners.remove(self._compile)
        return (_APPROXIMATION,) * self._has_run_parts

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any], backend: compiler.Backend) -> Any:
        if getattr(_this_thread, "cutter", None) is not self or not self._state.memory.usage:
            return None
        # The graph's inputs are a part of its need, so those that cannot move must not count twice.
        tensors = {id(each): each for each in inputs if isinstance(each, Tensor)}
        fixed = sum(each.nbytes for each in tensors.values() if self._state.is_unmovable(each))
        room = self._state.budget - max(self._state.swapper.unmovable_bytes() - fixed, 0)
        fakes = compiler.fake_inputs(inputs)
        if graphs.most_needed(graph) <= room or (need := self._need_of(graph, inputs, fakes)) <= room:
            return None
        if self._exact:
            self.uncut_bytes = need
            return None
        self._warn(need)
        return self._build(backend, room, graph, fakes, is_too_large=True)

    def _need_of(self, graph: fx.GraphModule, inputs: Sequence[Any], fakes: Sequence[Any]) -> int:
        """The bytes that the graph needs at once. In inference, unless `exact=False`, movable weights count
        for at most half of the budget: the rest can be read from the host, which is only slower.
        """
        need = graphs.needed(graph, fakes)
        if self._exact is False or graphs.has_backward(fakes):
            return need
        movable = graphs.weight_bytes([each for each in inputs if self._state.knows(each)])
        return need - max(movable - self._state.budget // 2, 0)

    def _build(
        self,
        backend: compiler.Backend,
        room: int,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        is_too_large: bool = False,
    ) -> Callable[..., Any]:
        """Compiles a graph that fits `room`, and cuts a larger one. What cannot be cut runs uncompiled."""
        if not is_too_large and (graphs.most_needed(graph) <= room or graphs.needed(graph, inputs) <= room):
            with compiler.own_compilation():
                return functools.partial(_run_part, backend(graph, inputs), True)
        if parts := graphs.cut(graph, room // _PARTS_IN_BUDGET):
            return graphs.with_built_parts(
                parts, graph, inputs, functools.partial(self._build, backend, room)
            )
        return functools.partial(_run_part, graph.forward, False)

    def _warn(self, need: int) -> None:
        if self._exact is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._state.memory.caller}: {_APPROXIMATION}, because whole it needs about "
                f"{size_text(need)} at once. That changes the last bits of the results, and which numbers "
                "dropout draws. Pass exact=False (--no-exact) to accept it without this warning, or "
                "exact=True (--exact) to have such a step refused",
                stacklevel=2,
            )

    def run_part(self, part: Callable[..., Any], is_compiled: bool, inputs: Sequence[Any]) -> Any:
        self._has_run_parts = True
        with private.without_modes():
            tensors = [inner for each in inputs if isinstance(each, Tensor) for inner in unwrapped(each)]
            self._step.fetch(tensors)
        try:
            with contextlib.nullcontext() if is_compiled else self.seeing_products():
                return part(*inputs)
        finally:
            self._step.fetch(())


def _run_part(part: Callable[..., Any], is_compiled: bool, *inputs: Any) -> Any:
    cutter = getattr(_this_thread, "cutter", None)
    return cutter.run_part(part, is_compiled, inputs) if cutter else part(*inputs)
