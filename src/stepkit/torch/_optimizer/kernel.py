"""From parameters and their states to calls of AdamW's kernel."""

import itertools
import operator
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.adamw import adamw

from ... import _core
from .._compat import private, sharding
from .._gradients.parameters import summed_gradient
from . import corrections, edits, state


class Settings(NamedTuple):
    rate: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bits: int
    amsgrad: bool
    maximize: bool


# A parameter's tensors, in the kernel's order: weight, gradient, step, first moment, second moment, block
# scales, correction and average. The last three may be None.
Row = tuple[Any, ...]
_GRADIENT, _FIRST_MOMENT, _CORRECTION, _AVERAGE, _COLUMNS = 1, 3, 6, 7, 8
_WRITTEN_LIKE_FIRST_MOMENT = 0, 4, _CORRECTION, _AVERAGE
_AT_32_BITS = operator.itemgetter("step", *state.FLOATS)
_AT_8_BITS = operator.itemgetter("step", *state.CODES, "block_scales")
Entry = tuple[Row, Settings, Tensor]  # and the parameter itself


class Work:
    """The parameters that are updated at once.

    `controls` are the gradients' factor and the EMA's weight. An average that the kernel moves is taken out
    of `averages`. `place_of` names a parameter in an error.
    """

    def __init__(
        self,
        caller: str,
        controls: tuple[Tensor, Tensor],
        states: MutableMapping[Tensor, Any],
        averages: dict[int, Tensor],
        place_of: Callable[[Tensor], str],
    ) -> None:
        self._caller, self._controls, self._place_of = caller, controls, place_of
        self._states, self._averages = states, averages
        self._by_device: dict[torch.device, list[Entry]] = {}
        self._with_amsgrad: list[Entry] = []
        self._dtensors: list[Tensor] = []
        self._prepared: dict[Tensor, tuple[dict[str, Any], int]] = {}  # states that are new or were edited

    def add(self, p: Tensor, settings: Settings) -> None:
        device, grad, average = p.device, p.grad, self._averages.get(id(p))
        if average is not None:
            is_fused = average.dtype is torch.float32 and average.device == device and not settings.amsgrad
            average = self._averages.pop(id(p)) if is_fused else None
        own = self._states.get(p)
        try:
            is_edited = not own or settings.amsgrad or edits.is_edited(own, settings.bits)
            columns = self._prepare(p, settings) if is_edited else _columns(p, own, settings.bits)
        except KeyError:
            columns = self._prepare(p, settings)
        row = (p, grad, *columns, average)
        if type(p) is not Parameter and sharding.is_dtensor(p):
            self._dtensors.append(p)
            grad = sharding.laid_out_like(summed_gradient(p, writable=False), p)
            row = tuple(map(sharding.local, (p, grad, *row[2:])))
        if settings.maximize:
            row = (row[0], private.negated_view(row[_GRADIENT]), *row[2:])
        entries = self._with_amsgrad if settings.amsgrad else self._by_device.setdefault(device, [])
        entries.append((row, settings, p))

    def _prepare(self, p: Tensor, settings: Settings) -> Row:
        own = self._prepared[p][0] if p in self._prepared else self._states.get(p)
        try:
            own = edits.prepared("its state", p, own, settings.bits, amsgrad=settings.amsgrad)
        except ValueError as error:
            raise ValueError(f"{self._caller}: {self._place_of(p)}: {error}") from None
        if self._states.get(p):
            self._states[p] = own
        self._prepared[p] = own, settings.bits
        return _columns(p, own, 8 if state.has_codes(own) else 32)

    def _conformed(self, entry: Entry) -> Entry:
        row, settings, p = entry
        return (*row[:2], *map(sharding.local, self._prepare(p, settings)), row[_AVERAGE]), settings, p

    def run(self) -> None:
        """A new state is kept only once its parameter has been updated."""
        while self._by_device:
            self._run_on(*self._by_device.popitem())
        while self._with_amsgrad:
            self._step_with_amsgrad(*self._with_amsgrad.pop(0))
        if self._dtensors:
            torch.autograd.graph.increment_version(self._dtensors)
        for p, (own, bits) in self._prepared.items():
            if bits == 32 and self._states.get(p) == {}:  # the program may hold the empty dict
                self._states[p].update(own)
            else:
                self._states[p] = own
            edits.finish(p, own, bits)

    def _run_on(self, device: torch.device, entries: list[Entry]) -> None:
        try:
            try:
                left_out = self._call(device, entries)
            except _core.OverlapError:
                raise
            except (TypeError, ValueError):  # nothing was written, and a state may have been cast or moved
                left_out = self._call(device, entries := list(map(self._conformed, entries)))
        except _core.OverlapError:
            # Weights that share memory take their turns, as in PyTorch, and are averaged after the last.
            self._averages.update({id(p): row[_AVERAGE] for row, _, p in entries})
            entries = [((*row[:_AVERAGE], None), settings, p) for row, settings, p in entries]
            left_out = list(range(len(entries)))
        for index in left_out:
            self._call_on_copies(device, self._conformed(entries[index]))

    def _call(self, device: torch.device, entries: list[Entry]) -> list[int]:
        """Returns the indices of those that the kernel cannot take as they are."""
        controls = [each if each.device == device else each.to(device) for each in self._controls]
        native: dict[int, tuple[float, int, float, float, float, float]] = {}
        for _, settings, _ in entries:
            if id(settings) in native:
                continue
            # A rate in a tensor is read by the kernel, so that a captured graph follows a schedule.
            if isinstance(rate := settings.rate, Tensor) and rate.device == device:
                native[id(settings)] = (0.0, len(controls), *settings[1:5])
                controls.append(rate.double().reshape(()))
            else:
                native[id(settings)] = (float(rate), 0, *settings[1:5])
        # `zip` would keep an iterator alive for each parameter, and so start the garbage collector.
        cells = list(itertools.chain.from_iterable([row for row, _, _ in entries]))
        lists = [cells[column::_COLUMNS] for column in range(_COLUMNS)]
        return _core.update_adamw(
            self._caller, lists, [native[id(s)] for _, s, _ in entries], torch.stack(controls)
        )

    def _call_on_copies(self, device: torch.device, entry: Entry) -> None:
        """The copies are in the first moment's order, which is that of its blocks."""
        copies = list(row := entry[0])
        for column in (_GRADIENT, *_WRITTEN_LIKE_FIRST_MOMENT):
            if (tensor := row[column]) is not None:
                copies[column] = torch.empty_like(row[_FIRST_MOMENT], dtype=tensor.dtype).copy_(tensor)
        self._call(device, [(tuple(copies), *entry[1:])])
        for column in _WRITTEN_LIKE_FIRST_MOMENT:
            if row[column] is not None:
                row[column].copy_(copies[column])

    def _step_with_amsgrad(self, row: Row, settings: Settings, p: Tensor) -> None:
        """The kernel has no third moment, so PyTorch does the arithmetic."""
        if (factor := self._controls[0]).isnan():
            return
        weight, grad, step, first, second, _, correction, _ = row
        exact = weight if correction is None else corrections.joined(weight, correction)
        maximum = sharding.local(self._prepared[p][0][state.MAXIMUM])
        options = {name: getattr(settings, name) for name in ("beta1", "beta2", "eps", "weight_decay")}
        lists: Any = [[each] for each in (exact, grad.float() * float(factor), first, second, maximum, step)]
        options.update(lr=float(settings.rate), amsgrad=True, maximize=False, foreach=False)
        adamw(*lists, **options)
        if correction is not None:
            weight.copy_(corrections.split(exact, weight.dtype, correction))


def _columns(p: Tensor, own: Any, bits: int) -> Row:
    """The step, both moments, the scales and the correction. The model may have been cast meanwhile."""
    columns = _AT_8_BITS(own) if bits == 8 else (*_AT_32_BITS(own), None)
    if p.dtype is not torch.float32:
        return *columns, own["correction"]
    if "correction" in own.keys():  # noqa: SIM118, which is quicker than a CodedState's own test
        del own["correction"]
    return *columns, None
