"""Decides which linear layers are deferred, which of those run in chunks, and the chunks' size."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import _core
from .linear import Linear

_SMALLEST_RESULT = 1 << 20
# A result is deferred unless this many copies of it in float32 would fit. A gated MLP's backward has five.
_MOST_COPIES = 6
_CHUNKS_IN_BUDGET, _FEWEST_CHUNKS = 4, 8
_FEWEST_ROWS, _ROWS_FOR_FULL_SPEED = 8, 512


class Kind(NamedTuple):
    """Linear layers of one kind are taken to be followed by the same calls."""

    features: int
    width: int
    dtype: torch.dtype
    has_grad_mode: bool
    has_autocast: bool


class Need(NamedTuple):
    """The most bytes that one call on whole tensors has at once."""

    forward: float = 0
    backward: float = 0

    def at_least(self, other: "Need") -> "Need":
        return Need(*map(max, self, other))

    def times(self, factor: float) -> "Need":
        return Need(self.forward * factor, self.backward * factor)


Layers = dict[Kind, int]  # with the rows of each


class Policy:
    def __init__(self, swapper: _core.Swapper, budget: int, exact: bool | None) -> None:
        self._swapper, self.budget, self.exact = swapper, budget, exact
        # The same question gets the same answer throughout a step, and in a checkpoint's second run.
        self.answers: dict[object, bool] = {}
        self.is_repeating = False
        self._needs: dict[Kind, Need] = {}  # for each row
        self._too_many_rows: Layers = {}  # with which a step was over the budget
        self._largest_whole: tuple[float, Layers] = 0, {}  # in this step, with its need
        self._known_kinds = 0  # at this step's start
        self._has_new_needs = False  # from the last step

    def begin_step(self) -> None:
        self.answers, self._largest_whole = {}, (0, {})
        self._has_new_needs, self._known_kinds = len(self._needs) > self._known_kinds, len(self._needs)

    def end_step(self) -> bool:
        """Returns whether the next step is likely to defer a layer.

        What a program will keep or go on to compute cannot be foreseen. So if a layer ran whole and the step
        then proved too large, that layer runs in chunks from now on, in place of a refusal.
        """
        need, layers = self._largest_whole
        if layers and (needed := self._swapper.excuse_overrun()):
            # A batch that is only a little shorter would not fit either.
            share_that_fits = need / (need + needed - self.budget)
            self._too_many_rows |= {kind: math.ceil(rows * share_that_fits) for kind, rows in layers.items()}
            return True
        return any(self.answers.values())

    @contextlib.contextmanager
    def repeating(self, answers: dict[object, bool]) -> Iterator[None]:
        """A checkpoint has to save the same tensors in its second run, so it gets the same answers."""
        before = self.answers, self.is_repeating
        try:
            self.answers, self.is_repeating = answers, True
            yield
        finally:
            self.answers, self.is_repeating = before

    def _answer(self, question: object, decide: Callable[[], bool]) -> bool:
        if question not in self.answers and not self.is_repeating:
            self.answers[question] = decide()
        return self.answers.get(question, False)

    def has_room(self, need: Need) -> bool:
        """Only what surely stays counts, so that a step which could fit is not changed."""
        lasting = sum(map(self._swapper.unmanaged.total, (_core.Kind.WEIGHTS, _core.Kind.OPTIMIZER)))
        return max(self._swapper.unmovable_bytes() + need.forward, lasting + need.backward) <= self.budget

    def _has_too_many_rows(self, layers: Layers) -> bool:
        return any(rows >= self._too_many_rows.get(kind, sys.maxsize) for kind, rows in layers.items())

    def _runs_whole(self, layers: Layers, need: Need) -> bool:
        if self._has_too_many_rows(layers) or not self.has_room(need):
            return False
        if max(need) > self._largest_whole[0]:
            self._largest_whole = max(need), dict(layers)
            # The need has room, so only the copies beyond it can pass the budget.
            most = _MOST_COPIES * 4 * sum(rows * kind.width for kind, rows in layers.items())
            self._swapper.tolerate(self.budget + int(max(*need, most - max(need))))
        return True

    def _is_known_to_fit(self, kind: Kind, rows: int) -> bool:
        is_known = self.exact is None and kind in self._needs
        return is_known and self._runs_whole({kind: rows}, self._needs[kind].times(rows))

    def to_defer(self, layer: Linear) -> Layers | None:
        """None if the layer is to run now. What follows it is not known yet, so it may still run whole."""
        features, rows = layer.x.shape[-1], layer.x.shape[:-1].numel()
        size = 4 * rows * layer.width
        if self.exact or size < _SMALLEST_RESULT or layer.width < 2 * features or rows <= _FEWEST_ROWS:
            return None
        has_autocast = torch.is_autocast_enabled(layer.x.device.type)
        kind = Kind(features, layer.width, layer.weight.dtype, torch.is_grad_enabled(), has_autocast)

        def may_be_too_large() -> bool:
            most = Need(_MOST_COPIES * size, _MOST_COPIES * size)
            is_safe = not self._has_too_many_rows({kind: rows}) and self.has_room(most)
            return not (is_safe or self._is_known_to_fit(kind, rows))

        if self._answer((kind, rows), may_be_too_large):
            return {kind: rows}
        if self._has_new_needs and kind in self._needs:
            # The step's plan may be from one that deferred this layer, and so left it no room here.
            self._swapper.expect_growth(int(self._needs[kind].forward * rows), despite_plan=True)
        return None

    def needs_chunks(self, layers: Layers, need: Need, is_cheap: bool) -> bool:
        """For deferred layers. `is_cheap` if chunks would need no replay."""
        for kind, rows in layers.items():
            self._needs[kind] = need.times(1 / rows).at_least(self._needs.get(kind, Need()))
        return self._answer(
            (*layers.items(), need, is_cheap),
            lambda: (self.exact is False and is_cheap) or not self._runs_whole(layers, need),
        )

    def rows_in_chunk(self, row_bytes: int, operands: Iterable[Tensor], layers: Layers) -> int:
        """It goes by the shapes and the budget alone, so a resumed run gets the same bits.

        Each chunk reads the weights and adds to their gradients, so it is quick once it has as many rows as
        they are wide. But most of the budget may be taken, so it is also a small part of the whole.
        """
        widths = (min(each.shape) for each in operands if isinstance(each, nn.Parameter) and each.ndim == 2)
        enough, part = max([_ROWS_FOR_FULL_SPEED, *widths]), -(-max(layers.values()) // _FEWEST_CHUNKS)
        return max(min(self.budget // _CHUNKS_IN_BUDGET // row_bytes, enough, part), _FEWEST_ROWS)
