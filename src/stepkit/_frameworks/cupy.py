import warnings
from typing import Any

import cupy

from .. import _core
from .base import Framework, numpy_dtype


class CuPy(Framework):
    name = "CuPy"

    def __init__(self) -> None:
        self._captured: list[Any] = []
        self._async_pool: Any = None
        self._highest_seen: dict[int, int] = {}  # for the default pool, which keeps no peak

    def export(self, array: Any) -> object:
        return array.__dlpack__(stream=-1)  # no waiting: the work goes to CuPy's own current stream

    def stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)

    def empty_cache(self) -> None:
        if _core.device_in_use() >= 0:
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()
            if self._async_pool:
                self._async_pool.free_all_blocks()

    def use_virtual_gpu_memory(self) -> None:
        default = cupy.get_default_memory_pool()
        if cupy.cuda.get_allocator() == default.malloc:
            cupy.cuda.set_allocator(self._allocate_first)

    def _allocate_first(self, size: int) -> Any:
        """Making a pool starts CUDA, so that waits for the first array."""
        default = cupy.get_default_memory_pool()
        supported = cupy.cuda.Device().attributes.get("MemoryPoolsSupported")
        if not supported:
            warnings.warn(
                "use_virtual_memory: CuPy keeps its own allocator, as this GPU has no stream-ordered pool",
                stacklevel=2,
            )
        elif not default.get_limit():
            self._async_pool = cupy.cuda.MemoryAsyncPool()
        cupy.cuda.set_allocator(allocate := (self._async_pool or default).malloc)
        return allocate(size)

    def gpu_memory(self, device: int) -> tuple[int, int, int]:
        runtime, pools = (
            cupy.cuda.runtime,
            list(filter(None, [cupy.get_default_memory_pool(), self._async_pool])),
        )
        with cupy.cuda.Device(device):
            used, reserved = sum(p.used_bytes() for p in pools), sum(p.total_bytes() for p in pools)
        peak = self._highest_seen[device] = max(used, self._highest_seen.get(device, 0))
        if self._async_pool:
            handle = runtime.deviceGetMemPool(device)
            peak = max(peak, runtime.memPoolGetAttribute(handle, runtime.cudaMemPoolAttrUsedMemHigh))
        return used, peak, reserved

    def reset_gpu_peak(self, device: int) -> None:
        self._highest_seen[device] = 0
        if self._async_pool:
            runtime = cupy.cuda.runtime
            runtime.memPoolSetAttribute(
                runtime.deviceGetMemPool(device), runtime.cudaMemPoolAttrUsedMemHigh, 0
            )

    def scalar(self, like: Any, value: float) -> Any:
        with like.device:
            return cupy.full((), value, "float64")

    def empty(self, like: Any, count: int, dtype: str) -> Any:
        with like.device:
            return cupy.empty(count, numpy_dtype(dtype))

    def result_and_workspace(self, like: Any, count: int) -> tuple[Any, Any]:
        both = super().result_and_workspace(like, count)
        stream = cupy.cuda.get_current_stream(like.device.id)
        if stream.ptr and stream.is_capturing():
            # CuPy's pool knows nothing of graphs, and would hand out memory that every replay writes to.
            self._captured.append(both)
        return both

    def to_host(self, array: Any) -> Any:
        with array.device:  # or CuPy would use another GPU's stream
            return cupy.asnumpy(array)

    def copy_from_host(self, array: Any, host: Any) -> None:
        with array.device:
            array.set(host)


FRAMEWORK = CuPy()
