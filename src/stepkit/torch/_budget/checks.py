"""Evidence that a replay has given the bits of the first run."""

import threading
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from ... import _core
from ..._devices import CPU
from .._compat import private

# One number on the CPU; on a GPU, a tensor there with one for each piece of the memory.
Checksum = int | Tensor
Fingerprint = int | list[int]


class ReplayError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"MemoryBudget: a tensor that backward needs could not be recomputed, because {cause}. Drop this "
            "step's gradients and run it again; the calls involved will be kept or swapped. recompute=False "
            "avoids all replays"
        )

    def __reduce__(self) -> tuple[type[RuntimeError], tuple[object, ...]]:
        return RuntimeError, self.args


class ReplayChecks:
    """A checksum of each tensor is taken when it is discarded, and compared after its replay.

    That catches what the tape cannot see: a write that PyTorch does not count, or a kernel that varies.
    """

    def __init__(self, device: torch.device, index: int, current_stream: Callable[[], int]) -> None:
        self._is_on_gpu, self._index, self._current_stream = device.type == "cuda", index, current_stream
        self.lock = threading.RLock()  # for a burst
        self.can_defer = False  # whether `finish` will be called
        self.suspects: list[int] = []  # the keys of the calls that have had a part in a fault
        self._differs: Tensor | None = None
        self._last_stream: torch.cuda.Stream | None = None
        self._unconfirmed: set[int] = set()

    def _stream(self, device: torch.device) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(device) if self._is_on_gpu else None

    def _checksum(self, storage: UntypedStorage) -> Checksum:
        data, nbytes = storage.data_ptr(), storage.nbytes()
        if self._index == CPU or not nbytes:
            return _core.checksum(data, nbytes)
        with private.without_transforms():
            pieces = torch.empty(_core.count_checksums(nbytes), dtype=torch.int64, device=storage.device)
        _core.take_checksums(data, nbytes, pieces.data_ptr(), self._index, self._current_stream())
        return pieces

    def fingerprint(self, storage: UntypedStorage) -> Fingerprint:
        """It waits for the GPU."""
        return checksum if isinstance(checksum := self._checksum(storage), int) else checksum.tolist()

    def take(self, storage: UntypedStorage) -> tuple[Checksum, torch.cuda.Stream | None]:
        return self._checksum(storage), self._stream(storage.device)

    def _wait_for(self, tensor: Tensor, stream: torch.cuda.Stream | None) -> Tensor:
        if stream and stream != (current := torch.cuda.current_stream(tensor.device)):
            current.wait_stream(stream)
            tensor.record_stream(current)
        return tensor

    def compare(
        self, sample: tuple[Checksum, torch.cuda.Stream | None], storage: UntypedStorage, keys: list[int]
    ) -> None:
        """On a GPU an answer would stall the host, so all of a backward pass's are read at its end."""
        (before, stream), after = sample, self._checksum(storage)
        if isinstance(before, int) or isinstance(after, int):
            if before != after:
                raise self._mismatch(keys)
            return
        self._wait_for(before, stream)
        if not self.can_defer:
            if not torch.equal(before, after):
                raise self._mismatch(keys)
            return
        differs = (before != after).any()
        if self._differs is not None:
            differs |= self._wait_for(self._differs, self._last_stream)
        self._differs, self._last_stream = differs, self._stream(storage.device)
        self._unconfirmed.update(keys)

    def finish(self) -> None:
        differs, keys, self._differs, self._unconfirmed = self._differs, self._unconfirmed, None, set()
        if differs is not None and self._wait_for(differs, self._last_stream):
            raise self._mismatch(keys)

    def _mismatch(self, keys: Iterable[int]) -> ReplayError:
        self.suspects += keys
        return ReplayError(
            "its replay gave other bits: something wrote to it or to its inputs in a way that PyTorch does "
            "not count, autocast had cached a weight that has changed since, or a kernel is not deterministic"
        )
