"""Checks that calls can be replayed, in a step that makes new calls. Later steps rely on the verdicts.

Each new kind of call is replayed at once, and trusted only if that gives the same bits. Each value is
fingerprinted when first seen and again after its last use, to find writes that version counters miss.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from ... import _core
from ..._devices import CPU
from ..._interrupts import uninterrupted
from .._compat import private
from .masks import MaskFinder
from .memory import State

# One number on the CPU; on a GPU, one for each piece of the memory.
Fingerprint = int | list[int]

_MOST_KINDS, _MOST_RECENT, _OLDER_IN_A_POLL = 20_000, 48, 8
_SMALLEST_OUTPUT = 65  # bytes; equal to kSmallestOutput in csrc/torch/recipes.h


class _Verdict(NamedTuple):
    growth: float  # the most that a replay allocates for each byte of the outputs
    mask_position: int = -1  # of its dropout mask, among the tensors that it saves
    has_own_generator: bool = False  # its bits repeat under the dispatch mode `OwnGenerator`
    is_untried: bool = False  # there was no room for a trial


_DISTRUSTED = _Verdict(-1)


class _Watch(NamedTuple):
    value: _core.Value
    found: Fingerprint
    source: UntypedStorage | Tensor  # for a weight the tensor, since holding its storage stops eviction


class _Candidate(NamedTuple):
    kind: object
    storages: list[UntypedStorage]
    overwritten: Tensor | None  # the bytes of the first storage, if the call writes to that in place
    generator_state: Tensor
    hidden: dict[int, Fingerprint]  # tensors that the call saves but does not return, by order of saving
    shown: dict[_core.Value, Fingerprint]


def _uncounted_copy(storage: UntypedStorage) -> Tensor:
    """The copy is in NumPy's memory. As a tensor it would be taken for a need of the program's.

    It goes through DLPack, since `Tensor.numpy` would mark the storage as shared for good.
    """
    on_host = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
    return torch.from_numpy(np.from_dlpack(on_host).copy())


class ReplayVerifier:
    def __init__(
        self, state: State, step: _core.Step, tape: _core.Tape, generator: Callable[[], torch.Generator]
    ) -> None:
        self._state, self._swapper, self._memory = state, state.swapper, state.memory
        self._step, self._tape, self._generator = step, tape, generator
        self._verdicts: dict[object, _Verdict] = {}  # by kind of call
        self._known = _DISTRUSTED
        self._candidate: _Candidate | None = None
        # A watch keeps its storage alive until it is polled, which happens before the program's next call.
        self._watches: dict[_core.Value, _Watch] = {}
        self._recent: list[_core.Value] = []
        self._older: deque[_core.Value] = deque()
        # What autograd has saved is checked when it is restored.
        self._saved: dict[int, tuple[_core.Value, Fingerprint]] = {}  # by buffer

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        """A block whose time and memory are left out of the step's trace."""
        self._swapper.pause(False)
        try:
            with private.without_modes(), private.without_transforms():
                yield
        finally:
            self._swapper.resume()

    def _checksum(self, storage: UntypedStorage) -> Fingerprint:
        """On a GPU, this waits for the result."""
        return self._memory.checksum(storage).tolist()

    @uninterrupted
    def _fingerprint(self, source: UntypedStorage | Tensor) -> Fingerprint:
        with self._untraced():
            return self._checksum(source.untyped_storage() if isinstance(source, Tensor) else source)

    def watch(self, value: _core.Value, tensor: Tensor, storage: UntypedStorage, may_be_scales: bool) -> None:
        base = tensor if (viewed := private.base_of(tensor)) is None else viewed
        # A quantised weight's scales move as it does. Other state that is no parameter may be written to.
        is_weight = isinstance(base, nn.Parameter) or (may_be_scales and self._state.knows(base))
        if not is_weight and self._state.knows(storage):
            self._tape.taint(value)
            return
        found = self._fingerprint(storage)
        if self._candidate:
            self._candidate.shown[value] = found
        if is_weight:
            self._watches[value] = _Watch(value, found, base)
        elif (buffer := value.buffer) is not None:
            self._saved[buffer] = value, found
        else:
            self._watches[value] = _Watch(value, found, storage)
            self._recent.append(value)

    def watch_afresh(self, value: _core.Value) -> bool:
        """Returns whether the value has changed. Later checks are against what it holds now."""
        if not (watch := self._watches.get(value)):
            return False
        self._watches[value] = watch._replace(found=self._fingerprint(watch.source))
        return self._watches[value].found != watch.found

    def note_buffer(self, value: _core.Value, buffer: int) -> None:
        if (watch := self._watches.get(value)) and not isinstance(watch.source, Tensor):
            self._saved[buffer] = value, self._watches.pop(value).found

    def check(self, value: _core.Value) -> None:
        if watch := self._watches.pop(value, None):
            value.is_watched = False
            if self._fingerprint(watch.source) != watch.found:
                self._tape.taint(value)

    def check_restored(self, buffer: int, storage: UntypedStorage) -> None:
        if (watch := self._saved.pop(buffer, None)) and self._fingerprint(storage) != watch[1]:
            self._tape.taint(watch[0])

    def _is_still_watched(self, value: _core.Value) -> bool:
        watch = self._watches.get(value)
        if watch and self._state.knows(watch.source):  # it has become a weight's data, which has to move
            self.check(value)
            self._tape.taint(value)
        elif watch and not self._step.foreign_tensors_on(watch.source):
            self.check(value)
        return value in self._watches

    def poll(self) -> None:
        """Checks the values that the program has dropped. It looks at the latest, and at the rest in turn."""
        self._recent = list(filter(self._is_still_watched, self._recent))
        for _ in range(min(len(self._older), _OLDER_IN_A_POLL)):
            if self._is_still_watched(value := self._older.popleft()):
                self._older.append(value)
        self._older += self._recent[:-_MOST_RECENT]
        del self._recent[:-_MOST_RECENT]

    def check_all(self) -> None:
        for value in list(self._watches):
            self.check(value)

    def end_step(self) -> None:
        self._watches, self._recent, self._older, self._candidate = {}, [], deque(), None
        self._saved.clear()
        if len(self._verdicts) > _MOST_KINDS:
            self.forget()

    def forget(self) -> None:
        self._verdicts.clear()

    @uninterrupted
    def begin_call(self, recipe: _core.Recipe, storages: list[UntypedStorage]) -> bool:
        """Returns whether the call is of a new kind, and will be replayed."""
        details = recipe.args, recipe.kwargs, recipe.layouts(), recipe.settings, recipe.has_gradients
        kind = recipe.function, repr(details)
        self._candidate, self._known = None, self._verdicts.get(kind, _DISTRUSTED)
        if kind in self._verdicts:
            return False
        with self._untraced():
            self._swapper.begin_call()
            if recipe.is_in_place and not self._swapper.make_room(storages[0].nbytes()):
                self._known = _Verdict(1, is_untried=True)
                return False
            before = _uncounted_copy(storages[0]) if recipe.is_in_place else None
            self._candidate = _Candidate(kind, storages, before, self._generator().get_state(), {}, {})
        return True

    def note_hidden(self, position: int, storage: UntypedStorage) -> None:
        if self._candidate:
            self._candidate.hidden[position] = self._fingerprint(storage)

    @uninterrupted
    def end_call(self, recipe: _core.Recipe) -> _Verdict:
        if not self._candidate:
            return self._known
        size = sum(sizes := [size for *_, size in recipe.outputs()])
        self._swapper.pause(False)
        try:
            # A GPU's figure is an upper bound, so it is capped. The lower cap decides whether there is room.
            copied = 0 if self._candidate.overwritten is None else len(self._candidate.overwritten)
            needed, largest = max(self._swapper.call_growth() + copied, size), max(sizes, default=0)
            if any(self._swapper.make_room(min(needed, size + cap)) for cap in (2 * largest, largest)):
                found = self._try_out(recipe, self._candidate)
            else:
                draws_unseen = recipe.generator_state is None and self._has_drawn(self._candidate)
                found = None if draws_unseen else _Verdict(1, is_untried=True)
        finally:
            kind, self._candidate = self._candidate.kind, None
            growth = self._swapper.resume()
        growth = needed - copied if found and found.is_untried else growth
        verdict = _DISTRUSTED if found is None else found._replace(growth=growth / size if size else 1)
        self._verdicts[kind] = verdict
        return verdict

    def _has_drawn(self, real: _Candidate) -> bool:
        with private.without_modes(), private.without_transforms():
            return not torch.equal(self._generator().get_state(), real.generator_state)

    def _try_out(self, recipe: _core.Recipe, real: _Candidate) -> _Verdict | None:
        """Returns the verdict without its growth, or None if the call's bits do not repeat."""
        with private.without_modes(), private.without_transforms():
            has_drawn = self._has_drawn(real)
            is_random = recipe.generator_state is not None
            if has_drawn and self._memory.index == CPU:
                finder = MaskFinder(recipe.generator_state if is_random else real.generator_state)
                if self._repeats(recipe, real, finder) and (is_random or not finder.has_drawn):
                    return _Verdict(1, finder.position, has_own_generator=finder.has_drawn)
                has_drawn = finder.has_drawn  # if not, it was another thread that drew
            if has_drawn and not is_random:
                return None
            return _Verdict(1) if self._repeats(recipe, real, None) else None

    def _repeats(self, recipe: _core.Recipe, real: _Candidate, finder: MaskFinder | None) -> bool:
        hidden = {}
        kept = []  # so that the trial takes as much memory as any replay can

        def on_save(position: int, tensor: Tensor) -> None:
            if position in real.hidden:
                kept.append(tensor.untyped_storage())
                hidden[position] = self._checksum(kept[-1])
                if finder:
                    finder.note_saved(position, kept[-1])

        storages = real.storages
        if real.overwritten is not None:
            copy = real.overwritten.to(self._memory.device, copy=True).untyped_storage()
            storages = [copy if each is storages[0] else each for each in storages]
            self._swapper.make_room(0)  # the replay's growth is measured from here
        try:
            results = self._tape.try_out(recipe, storages, on_save, finder)
            # A call that writes in place has that argument as its output at position -1.
            return hidden == real.hidden and all(
                self._checksum(results[position + recipe.is_in_place].untyped_storage()) == real.shown[value]
                for value, position, size in recipe.outputs()
                if value in real.shown and size >= _SMALLEST_OUTPUT
            )
        except Exception:  # such as for a quantised tensor, which cannot be rebuilt from its layout
            return False
