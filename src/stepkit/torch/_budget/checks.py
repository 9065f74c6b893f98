"""Evidence that a replay has given the bits of the first run."""

import math
import threading
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from .._compat import private

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED_WORDS, _LEAST_STRIDE = 128, 15

Fingerprint = list[int]


class ReplayError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"MemoryBudget: a tensor that backward needs could not be recomputed, because {cause}. Drop this "
            "step's gradients and run it again; the calls involved will be kept or swapped. recompute=False "
            "avoids all replays"
        )

    def __reduce__(self) -> tuple[type[RuntimeError], tuple[object, ...]]:
        return RuntimeError, self.args


def _words(storage: UntypedStorage, sampled: bool) -> Tensor:
    size = math.gcd(storage.data_ptr(), nbytes := storage.nbytes(), 8)
    words = nbytes // size
    # A stride of about a whole number of rows would meet only a few columns of a matrix.
    stride = max(int(words / (_SAMPLED_WORDS + math.pi)), _LEAST_STRIDE) | 1 if sampled else 1
    blank = torch.empty(0, dtype=_WORDS[size], device=storage.device)
    return blank.set_(storage, 0, (-(-words // stride),), (stride,))


def _digest(storage: UntypedStorage) -> Tensor:
    """The sum of all words sees a change to any, and a sample of them a change of order or of signs."""
    with private.without_transforms():
        words = _words(storage, sampled=False)
        return torch.cat([words.sum(0, True, dtype=words.dtype), _words(storage, sampled=True)])


def fingerprint(storage: UntypedStorage) -> Fingerprint:
    """It waits for the GPU."""
    return _digest(storage).tolist()


class ReplayChecks:
    """A checksum and a sample of each tensor are kept when it is discarded, and compared after its replay.

    That catches what the tape cannot see: a write that PyTorch does not count, or a kernel that varies.
    """

    def __init__(self, device: torch.device) -> None:
        self._is_on_gpu = device.type == "cuda"
        self.lock = threading.RLock()  # for a burst
        self.can_defer = False  # whether `finish` will be called
        self.suspects: list[int] = []  # the keys of the calls that have had a part in a fault
        self._differs: Tensor | None = None
        self._last_stream: torch.cuda.Stream | None = None
        self._unconfirmed: set[int] = set()

    def _stream(self, device: torch.device) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(device) if self._is_on_gpu else None

    def take(self, storage: UntypedStorage) -> tuple[Tensor, torch.cuda.Stream | None]:
        return _digest(storage), self._stream(storage.device)

    def _wait_for(self, tensor: Tensor, stream: torch.cuda.Stream | None) -> Tensor:
        if stream and stream != (current := torch.cuda.current_stream(tensor.device)):
            current.wait_stream(stream)
            tensor.record_stream(current)
        return tensor

    def compare(
        self, sample: tuple[Tensor, torch.cuda.Stream | None], storage: UntypedStorage, keys: list[int]
    ) -> None:
        """On a GPU an answer would stall the host, so all of a backward pass's are read at its end."""
        before, after = self._wait_for(*sample), _digest(storage)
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
