"""NumPy or CuPy arrays that together may be larger than memory."""

import math
import operator
import threading
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from .. import _core
from .._devices import CPU, resolve
from .._interrupts import Block, entry, left_on_failure, uninterrupted
from ._loans import Lease, Loan, Loans, Memory
from ._sizes import UNLIMITED, Size
from ._swapping import Directory, Swapping

if TYPE_CHECKING:
    from typing_extensions import Self

_ALIGNMENT = 64
_PER_THREAD_STREAM = 2


class _NumPyBackend:
    usage = counter = None
    out_of_memory = MemoryError
    locate = operator.itemgetter(1)  # a Python function's frame, kept by a traceback, would hold the memory

    def __init__(self) -> None:
        import numpy

        self._numpy = numpy

    def allocate(self, nbytes: int) -> Memory:
        """Gives every array the same alignment, since a kernel can round differently at another."""
        padded = self._numpy.empty(nbytes + _ALIGNMENT, "uint8")
        skip = -(address := padded.ctypes.data) % _ALIGNMENT
        return padded[skip : skip + nbytes], (address + skip, nbytes)

    def stream(self) -> int:
        return 0

    def accept(self, array: Any) -> Any:
        if isinstance(array, self._numpy.ndarray) and hasattr(array, "mask"):
            raise TypeError("Pool.put: array is a masked array, whose mask would be lost")
        return self._numpy.asarray(array)

    def view(self, lease: Lease, shape: tuple[int, ...], dtype: Any) -> Any:
        owner = SimpleNamespace(__array_interface__=lease.raw.__array_interface__, lease=lease)
        return self._numpy.ndarray(shape, dtype, self._numpy.asarray(owner))

    def checksum(self, raw: Any) -> object:
        return _core.checksum(raw.ctypes.data, raw.nbytes)

    def copy_back(self, target: Any, source: Any) -> None:
        self.assign(target, source)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def protect(self, view: Any) -> None:
        view.flags.writeable = False


class _CuPyBackend(_NumPyBackend):
    def __init__(self, device: int) -> None:
        super().__init__()
        try:
            import cupy
        except ImportError:
            raise RuntimeError("Pool: a pool on a GPU needs CuPy, which is not installed") from None
        self._cupy = cupy
        self._device = device
        self._streams: dict[int, Any] = {}

    def allocate(self, nbytes: int) -> Memory:
        with self._cupy.cuda.Device(self._device):
            raw = self._cupy.empty(nbytes, "uint8")
        return raw, (raw.data.ptr, nbytes)

    def stream(self) -> int:
        stream = self._cupy.cuda.get_current_stream(self._device)
        self._streams[stream.ptr] = stream  # kept alive, since the engine stores its raw handle
        return int(stream.ptr)

    def accept(self, array: Any) -> Any:
        return array if isinstance(array, self._cupy.ndarray) else super().accept(array)

    def view(self, lease: Lease, shape: tuple[int, ...], dtype: Any) -> Any:
        cuda = self._cupy.cuda
        with cuda.Device(self._device):
            memory = cuda.UnownedMemory(lease.raw.data.ptr, lease.raw.nbytes, lease, self._device)
            return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    def _wait(self) -> None:
        """Waits for every stream seen so far. The engine does not order work on memory that is still lent."""
        self.stream()
        if _PER_THREAD_STREAM in self._streams:  # this handle names a different stream in each thread
            _core.synchronize(self._device)
        for stream in list(self._streams.values()):
            stream.synchronize()

    def checksum(self, raw: Any) -> object:
        if not raw.nbytes:
            return b""
        with self._cupy.cuda.Device(self._device):
            self._wait()
            pieces = self._cupy.empty(_core.count_checksums(raw.nbytes), "uint64")
            _core.take_checksums(raw.data.ptr, raw.nbytes, pieces.data.ptr, self._device, self.stream())
            return pieces.get().tobytes()

    def copy_back(self, target: Any, source: Any) -> None:
        with self._cupy.cuda.Device(self._device):
            self._wait()
            if target is not source:
                self.assign(target, source)
                self._wait()

    def assign(self, target: Any, source: Any) -> None:
        with self._cupy.cuda.Device(self._device):
            if isinstance(source, self._cupy.ndarray):
                self._cupy.copyto(target, source)
            else:
                target.set(source)

    def protect(self, view: Any) -> None:
        """CuPy has no read-only arrays."""


class PoolArray:
    """An array in a `Pool`, wherever it is. It is freed by `free()`, or when the last reference goes."""

    def __init__(self, pool: "Pool", loan: Loan, shape: tuple[int, ...], dtype: Any) -> None:
        self._pool, self._loan, self._shape, self._dtype = pool, loan, shape, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> Any:
        return self._dtype

    def get(self) -> Any:
        """A copy, outside the pool: a NumPy array, or a CuPy array if the pool is on a GPU."""
        with _Use(self._pool, [self], (), is_lent=False) as (array,):
            return array.copy()

    def free(self) -> None:
        """Give its space back. Freeing twice does nothing."""
        with self._pool._loans.lock:
            self._loan.raw = None
            self._loan.handle.free()

    def __array__(self, *arguments: object, **options: object) -> Any:
        raise TypeError("a PoolArray may not be in memory; read it with get(), or inside pool.use()")

    def __repr__(self) -> str:
        return f"<PoolArray {self._shape} {self._dtype}{', freed' if self._loan.handle.freed else ''}>"


class _Use:
    """The block of `Pool.use`. Only `_memories` holds the memory, so that no traceback's frames can.

    `get` and `put` keep no view after their block, so they pass `is_lent=False` and no loan is tracked.
    """

    def __init__(self, pool: "Pool", read: Any, write: Any, is_lent: bool = True) -> None:
        self._pool, self._read, self._write, self._is_lent = pool, read, write, is_lent
        self._memories: list[Memory] = []
        self._views: list[Any] = []
        self._refused: set[int] = set()  # threads whose next `__exit__` must leave the running block alone

    @left_on_failure
    def __enter__(self) -> tuple[Any, ...]:
        pool, backend, loans = self._pool, self._pool._backend, self._pool._loans
        with loans.lock:
            if self in loans.open:
                self._refused.add(threading.get_ident())
                raise RuntimeError(
                    "Pool.use: this block is already running; call use() again to nest another"
                )
            uses = [*pool._uses("read", self._read), *pool._uses("write", self._write)]
            loans.prepare(wanted := [array._loan for array, _ in uses])
            loans.open[self] = wanted
            self._memories = pool._engine.use([(array._loan.handle, writes) for array, writes in uses])
            for index, (array, writes) in enumerate(uses):
                if self._is_lent:
                    lease = loans.lend(array._loan, self._memories, index, writes)
                else:
                    lease = Lease(self._memories[index][0] if array._loan.raw is None else array._loan.raw)
                self._views.append(backend.view(lease, array.shape, array.dtype))
                if not writes:
                    backend.protect(self._views[-1])
        return tuple(self._views)

    @left_on_failure
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._refused and (thread := threading.get_ident()) in self._refused:
            return self._refused.remove(thread)
        for view in self._views:
            self._pool._backend.protect(view)
        self._memories.clear()
        self._views.clear()
        self._pool._loans.open.pop(self, None)

    def __call__(self, function: Any) -> Any:
        return Block(lambda: _Use(self._pool, self._read, self._write))(function)


class Pool(Swapping):
    """Arrays of which at most `budget` bytes are in memory: NumPy's on the CPU, CuPy's on a GPU.

    The rest go to a file in `spill_dir`, or from a GPU to pinned host memory. `with pool:` marks one
    iteration. The first is recorded, and later ones copy arrays out and in ahead of need.
    """

    def __init__(
        self,
        budget: Size,
        device: Any = "cpu",
        *,
        spill_dir: Directory | None = None,
        max_prefetch_bytes: Size | None = None,
    ) -> None:
        super().__init__(budget, max_prefetch_bytes, None, spill_dir)
        index = resolve("Pool", device)
        self._backend = _NumPyBackend() if index == CPU else _CuPyBackend(index)
        self._engine = self._open(self._backend, index)
        self._loans = Loans(self._engine, self._backend, self._budget)

    def empty(self, shape: int | Iterable[int], dtype: Any = "float64") -> PoolArray:
        """A new array with arbitrary contents. It takes no space until it is used."""
        import numpy as np

        self._require_open()
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise TypeError(f"Pool.empty: shape is {shape!r}; expected integers") from None
        dtype = np.dtype(dtype)
        if dtype.hasobject or dtype.subdtype or dtype.itemsize == 0:
            raise TypeError(
                f"Pool: dtype is {dtype}; expected one of fixed size that holds no Python objects"
            )
        nbytes = math.prod(sizes) * dtype.itemsize
        if min(sizes, default=0) < 0 or nbytes >= UNLIMITED:
            raise ValueError(f"Pool.empty: shape is {sizes}; expected sizes from 0, and under 2^60 bytes")
        return PoolArray(self, Loan(self._engine.create(nbytes), nbytes), sizes, dtype)

    def put(self, array: Any) -> PoolArray:
        """Copy an array into the pool."""
        source = self._backend.accept(array)
        handle = self.empty(source.shape, source.dtype)
        try:
            with _Use(self, (), [handle], is_lent=False) as (target,):
                self._backend.assign(target, source)
        except BaseException:
            handle.free()
            raise
        return handle

    def use(
        self, read: PoolArray | Iterable[PoolArray] = (), write: PoolArray | Iterable[PoolArray] = ()
    ) -> _Use:
        """Give the arrays of `read` and then those of `write` to a `with` block. All keep their contents.

        An array, slice or tensor that is kept after the block stays valid, outside the budget. A later write
        to it either reaches the pool or raises.
        """
        # A generator would be empty when the block is entered again.
        read, write = (list(each) if isinstance(each, Iterator) else each for each in (read, write))
        return _Use(self, read, write)

    def _uses(self, argument: str, arrays: Any) -> Iterator[tuple[PoolArray, bool]]:
        is_list = isinstance(arrays, Iterable) and not hasattr(arrays, "dtype")
        for index, array in enumerate(arrays if is_list else [arrays]):
            place = f"Pool.use: {argument}[{index}]"
            if not isinstance(array, PoolArray):
                raise TypeError(f"{place} is of type {type(array).__name__}; expected what put or empty gave")
            if array._pool is not self:
                raise ValueError(f"{place} belongs to another pool")
            if array._loan.handle.freed:
                raise ValueError(f"{place} has been freed")
            yield array, argument == "write"

    @entry
    def __enter__(self) -> "Self":
        self._require_open()
        if self._engine.in_step:
            raise RuntimeError("Pool: an iteration is already running; `with pool:` blocks cannot be nested")
        self._engine.begin_step(with_empty_op=False)
        return self

    @uninterrupted
    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._engine.end_step(kind, request=0)
