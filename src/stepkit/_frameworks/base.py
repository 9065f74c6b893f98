"""The native code's interface to a framework. The defaults suit any DLPack producer."""

from typing import Any, NamedTuple

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for device and managed memory
_LEGACY_DEFAULT_STREAM = 1


class Traits(NamedTuple):
    """How to read the arrays of one type."""

    exchange: object = None  # a capsule with DLPack's C exchange table; without one, `export` is used
    is_numpy: bool = False
    writable: bool = True
    lazy_signs: bool = False  # arrays have is_neg() and is_conj()
    resizable: bool = False  # an array's storage may have been made too small, which `shortfall` tells
    storage_offsets: tuple[int, ...] | None = None  # see torch_layout; they spare most calls of `shortfall`
    refusal: str = ""


class Framework:
    name = "DLPack"

    def traits(self, kind: type) -> Traits:
        return Traits()

    def export(self, array: Any) -> object:
        stream = _LEGACY_DEFAULT_STREAM if array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES else None
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            return array.__dlpack__(stream=stream)

    def explain(self, array: Any, error: object) -> str:
        """Why an array could not be read, worded to follow the argument's name."""
        reason = str(error).partition("\n")[0]
        return f"is a {type(array).__name__} that cannot be read: {reason}"

    def shortfall(self, array: Any) -> tuple[int, int] | None:
        """The bytes that an array needs and the bytes that its storage has, if those are too few."""
        return None

    def stream(self, device: int) -> int | None:
        """The current stream on a GPU. None if the framework has no streams: calls then synchronize."""
        return None

    def mark_written(self, arrays: Any) -> None:
        pass

    def empty_cache(self) -> None:
        pass

    def use_cpu_allocator(self) -> str:
        """Called once. Returns why it cannot be done, worded to follow "because"; or nothing."""
        raise NotImplementedError

    def use_virtual_gpu_memory(self) -> None:
        """Called once. It does not start CUDA."""
        raise NotImplementedError

    def gpu_memory(self, device: int) -> tuple[int, int, int]:
        """The bytes that are allocated, that were at the peak, and that are reserved."""
        raise NotImplementedError

    def reset_gpu_peak(self, device: int) -> None:
        raise NotImplementedError

    def scalar(self, like: Any, value: float) -> Any:
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().asarray(value, **_placement(like))
        import numpy as np

        return np.array(value)

    def empty(self, like: Any, count: int, dtype: str) -> Any:
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
            if hasattr(namespace, dtype):
                return namespace.empty((count,), dtype=getattr(namespace, dtype), **_placement(like))
        if like.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES:
            raise TypeError(f"gather: cannot allocate a {dtype} {type(like).__name__} on a GPU; pass out=")
        import numpy as np

        return np.empty(count, numpy_dtype(dtype))

    def result_and_workspace(self, like: Any, count: int) -> tuple[Any, Any]:
        """A 0-d and a 1-d float64 array for a reduction on the GPU, in a framework that has streams."""
        return self.empty(like, 1, "float64").reshape(()), self.empty(like, count, "float64")

    def view(self, flat: Any, start: int, stop: int, shape: tuple[int, ...]) -> Any:
        if hasattr(flat, "__array_namespace__"):
            return flat.__array_namespace__().reshape(flat[start:stop], shape)
        if not hasattr(flat, "reshape"):
            raise TypeError(f"views: flat is a {type(flat).__name__}, which cannot be sliced and reshaped")
        return flat[start:stop].reshape(shape)

    # The rest is for exchanges between processes, whose buffers are NumPy's, PyTorch's or CuPy's.

    def scratch(self, like: Any, count: int, dtype: str) -> Any:
        """Like `empty`, for memory that other threads and later calls will write."""
        return self.empty(like, count, dtype)

    def as_bytes(self, array: Any) -> Any:
        """A contiguous array's memory as a flat array of bytes that can be written, or None."""
        return None

    def to_host(self, array: Any) -> Any:
        """A NumPy array of the same values: on the CPU, the same memory."""
        import numpy as np

        return np.asarray(array)

    def copy_from_host(self, array: Any, host: Any) -> None:
        """A no-op if `host` is the array's own memory."""
        array[:] = host


def _placement(like: Any) -> dict[str, Any]:
    return {"device": like.device} if hasattr(like, "device") else {}


def numpy_dtype(name: str) -> Any:
    if name != "bfloat16":
        return name
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("gather: NumPy has no bfloat16 of its own; pip install ml_dtypes") from None
    return ml_dtypes.bfloat16
