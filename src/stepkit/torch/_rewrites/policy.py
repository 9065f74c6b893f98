"""Decides which linear layers are deferred, which of those run in chunks, and the chunks' size."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import _core
from ...swap._sizes import UNLIMITED
from .linear import Linear

_SMALLEST_RESULT = 1 << 20
# A result is deferred unless this many float32 copies of it would fit. A gated MLP's backward needs five.
_MOST_COPIES = 6
_COPIES_OF_LOSS = 3  # what a usual loss needs
_CHUNKS_IN_BUDGET, _FEWEST_CHUNKS = 4, 8
_MOST_REMEMBERED = 4096
_FEWEST_ROWS, _ROWS_FOR_FULL_SPEED = 8, 512


class Kind(NamedTuple):
    """Linear layers of one kind are taken to be followed by the same calls."""

    features: int
    width: int
    dtype: torch.dtype
    has_grad_mode: bool
    has_autocast: bool


class Need(NamedTuple):
    """The peak bytes of any one call on whole tensors, in forward and in backward."""

    forward: float = 0
    backward: float = 0

    def at_least(self, other: "Need") -> "Need":
        return Need(*map(max, self, other))

    def times(self, factor: float) -> "Need":
        return Need(self.forward * factor, self.backward * factor)


Layers = dict[Kind, int]  # the number of rows for each kind


class Policy:
    def __init__(self, swapper: _core.Swapper, budget: int, exact: bool | None, may_swap: bool) -> None:
        self._swapper, self.budget, self.exact, self._may_swap = swapper, budget, exact, may_swap
        # Cached decisions, so that each is the same throughout a step, and in a checkpoint's second run.
        self.answers: dict[object, bool] = {}
        self.is_repeating = False
        self._needs: dict[Kind, Need] = {}  # for one row
        self._too_many_rows: Layers = {}  # row counts that are expected to exceed the budget
        self._largest_whole: tuple[float, Layers] = 0, {}  # the greatest need run whole this step
        self._two_largest: list[int] = []  # of this step's results that could be deferred, as float32 bytes
        # By kind and rows: whether the layer was deferred in the latest earlier step that had it.
        self._was_deferred: dict[object, bool] = {}
        self._has_needed_chunks = False  # in any step

    def begin_step(self) -> None:
        if len(self._was_deferred) > _MOST_REMEMBERED:
            self._was_deferred.clear()
        self._was_deferred |= self.answers
        self.answers, self._largest_whole, self._two_largest = {}, (0, {}), []

    def end_step(self) -> bool:
        """Returns whether the next step may have to defer a layer. Any earlier kind of step may come again.

        What a program will keep or go on to compute cannot be foreseen. So if a layer ran whole and the step
        then proved too large, that layer runs in chunks from now on, in place of a refusal.
        """
        need, layers = self._largest_whole
        if layers and (needed := self._swapper.excuse_overrun(self.budget + self._most_saving(layers))):
            # A batch that is only a little shorter would not fit either.
            share_that_fits = need / (need + needed - self.budget)
            self._too_many_rows |= {kind: math.ceil(rows * share_that_fits) for kind, rows in layers.items()}
            self._has_needed_chunks = True
        return self._has_needed_chunks or any(self.answers.values())

    def _most_saving(self, layers: Layers) -> int:
        """A layer that seemed safe is blamed only for the temporaries of its width at the step's peak."""
        if any(kind in self._needs for kind in layers) or not (step := self._swapper.last_step()):
            return UNLIMITED
        widths = tuple(f" {kind.width}]" for kind in layers)
        return sum(size for *_, tensor, size in step.temporaries_at_peak()[0] if tensor.endswith(widths))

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
        """Whether the need fits. Only memory sure to stay counts, so a step that may fit is unchanged."""
        unmanaged = sum(map(self._swapper.unmanaged.total, (_core.Kind.WEIGHTS, _core.Kind.OPTIMIZER)))
        lasting = unmanaged if self._may_swap else self._swapper.state_bytes()  # which includes those
        return max(self._swapper.unmovable_bytes() + need.forward, lasting + max(need)) <= self.budget

    def _has_too_many_rows(self, layers: Layers) -> bool:
        return any(rows >= self._too_many_rows.get(kind, sys.maxsize) for kind, rows in layers.items())

    def _runs_whole(self, layers: Layers, need: Need) -> bool:
        if self._has_too_many_rows(layers) or not self.has_room(need):
            return False
        self._note_whole(layers, max(need))
        return True

    def _note_whole(self, layers: Layers, need: float) -> None:
        if need > self._largest_whole[0]:
            self._largest_whole = need, dict(layers)
        self._tolerate_more_copies()

    def _tolerate_more_copies(self) -> None:
        """Lets the step pass the budget by as much as chunks could save. The known need fits, so that is only
        the copies beyond it. A loss may compare two results, as in distillation, and so copy both.
        """
        need, layers = self._largest_whole
        if layers:
            size = max(4 * sum(rows * kind.width for kind, rows in layers.items()), sum(self._two_largest))
            self._swapper.tolerate(self.budget + int(max(need, _MOST_COPIES * size - need)))

    def _is_known_to_fit(self, kind: Kind, rows: int) -> bool:
        is_known = self.exact is None and kind in self._needs
        return is_known and self._runs_whole({kind: rows}, self._needs[kind].times(rows))

    def to_defer(self, layer: Linear) -> Layers | None:
        """The layer's kind and rows if it is to be deferred, or else None. It may still run whole later."""
        features, rows = layer.x.shape[-1], layer.x.shape[:-1].numel()
        size = 4 * rows * layer.width
        if self.exact or size < _SMALLEST_RESULT or layer.width < 2 * features or rows <= _FEWEST_ROWS:
            return None
        has_autocast = torch.is_autocast_enabled(layer.x.device.type)
        kind = Kind(features, layer.width, layer.weight.dtype, torch.is_grad_enabled(), has_autocast)
        self._two_largest = sorted([*self._two_largest, size])[-2:]
        self._tolerate_more_copies()

        def may_be_too_large() -> bool:
            most = Need(_MOST_COPIES * size, _MOST_COPIES * size)
            is_safe = not self._has_too_many_rows({kind: rows}) and self.has_room(most)
            if is_safe and not self.has_room(most.times(2)):  # an unusual loss may still need chunks
                self._note_whole({kind: rows}, _COPIES_OF_LOSS * size)
            return not (is_safe or self._is_known_to_fit(kind, rows))

        if self._answer((kind, rows), may_be_too_large):
            return {kind: rows}
        if kind in self._needs and self._was_deferred.get((kind, rows), True):
            # The plan may come from a step that deferred this layer, and so reserved no room for it.
            self._swapper.expect_growth(int(self._needs[kind].forward * rows), despite_plan=True)
        return None

    def needs_chunks(self, layers: Layers, need: Need, is_cheap: bool) -> bool:
        """Whether these deferred layers are to run in chunks. `is_cheap` if chunks would need no replay."""
        for kind, rows in layers.items():
            self._needs[kind] = need.times(1 / rows).at_least(self._needs.get(kind, Need()))
        answer = self._answer(
            (*layers.items(), need, is_cheap),
            lambda: (self.exact is False and is_cheap) or not self._runs_whole(layers, need),
        )
        self._has_needed_chunks |= answer
        return answer

    def rows_in_chunk(self, row_bytes: int, operands: Iterable[Tensor], layers: Layers) -> int:
        """Depends only on the shapes and the budget, so a resumed run gets the same bits.

        Each chunk reads the weights and adds to their gradients, so it is efficient once it has as many rows
        as the weights' shorter side. Most of the budget may be in use, so a chunk is also limited to a
        fraction of the budget and of all rows.
        """
        widths = (min(each.shape) for each in operands if isinstance(each, nn.Parameter) and each.ndim == 2)
        enough, part = max([_ROWS_FOR_FULL_SPEED, *widths]), -(-max(layers.values()) // _FEWEST_CHUNKS)
        return max(min(self.budget // _CHUNKS_IN_BUDGET // row_bytes, enough, part), _FEWEST_ROWS)
