"""Replays of random calls on the CPU. They leave the program's generator alone, which other threads may use.

On the CPU, drawing a mask takes many times longer than the rest of dropout, and PyTorch saves it with a whole
float for each element. So the tape packs the mask into bits (csrc/cpu/masks.h). The bits can restore the
mask, and they replace the draw when its call is replayed.

The draw is inside PyTorch's own functions, where only a dispatch mode can reach it. The modes here do not
subclass `TorchDispatchMode`, because that imports the compiler, which takes seconds and much memory.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ... import _core
from .._compat import private

_DRAW = torch.ops.aten.bernoulli_.float
_INTEGERS = {2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def _run_unseen(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator of a replay, hidden from the program's own dispatch modes."""
    with private.without_transforms():
        return func(*args, **(kwargs or {}))


class OwnGenerator:
    """A dispatch mode for a replay. It draws from a copy of the generator as the call first found it."""

    def __init__(self, state: Tensor) -> None:
        self._generator = torch.Generator()
        self._generator.set_state(state)

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return _run_unseen(func, args, kwargs)
        if private.takes_generator(func.overloadpacket):
            return _run_unseen(func.overloadpacket, args, {**(kwargs or {}), "generator": self._generator})
        with private.without_transforms(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._generator.get_state())
            result = func(*args, **(kwargs or {}))
            self._generator.set_state(torch.get_rng_state())
        return result


class MaskFinder(OwnGenerator):
    """`OwnGenerator` for a call's trial replay. It also finds which saved tensor is the call's only draw."""

    def __init__(self, state: Tensor) -> None:
        super().__init__(state)
        self._draws: list[weakref.ref[UntypedStorage] | None] = []  # None for another kind of draw
        self._position = -1

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            is_mask = func is _DRAW and args[0].is_floating_point() and args[0].element_size() in _INTEGERS
            self._draws.append(weakref.ref(args[0].untyped_storage()) if is_mask else None)
        return super().__torch_dispatch__(func, kinds, args, kwargs)

    @property
    def has_drawn(self) -> bool:
        return bool(self._draws)

    def note_saved(self, position: int, storage: UntypedStorage) -> None:
        if self._position < 0 and any(draw and draw() is storage for draw in self._draws):
            self._position = position

    @property
    def position(self) -> int:
        """The mask's index among the tensors that the call saves; -1 unless a mask is its only draw."""
        return self._position if len(self._draws) == 1 else -1


class KnownMask:
    """A dispatch mode for a replay. It answers the draw from the packed mask of the call's first run."""

    def __init__(self, packed: Tensor, nbytes: int) -> None:
        self._packed, self._nbytes = packed, nbytes

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _DRAW or not args[0].nbytes == args[0].untyped_storage().nbytes() == self._nbytes:
            return _run_unseen(func, args, kwargs)
        mask = args[0]
        _core.unpack_mask(
            self._packed.data_ptr(), mask.nbytes, mask.element_size(), _one(mask.dtype), mask.data_ptr()
        )
        return mask


@functools.cache
def _one(dtype: torch.dtype) -> int:
    with private.without_transforms():
        return int(torch.ones(1, dtype=dtype, device="cpu").view(_INTEGERS[dtype.itemsize]).item())


def new_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def unpack_mask(packed: Tensor, nbytes: int, element_bytes: int, value: int) -> Tensor:
    """Rebuilds a mask from its bits. A replay calls this when only the mask is to be recomputed."""
    mask = new_bytes(nbytes)
    _core.unpack_mask(packed.data_ptr(), nbytes, element_bytes, value, mask.data_ptr())
    return mask
