"""Native kernels for the training step, on PyTorch, NumPy, CuPy and JAX arrays."""

from . import _startup  # noqa: F401  # isort: skip

import importlib
from typing import TYPE_CHECKING

from ._devices import (
    cuda_available,
    devices,
    empty_cache,
    get_num_threads,
    info,
    set_num_threads,
    synchronize,
)
from ._kernels import clamp_, clip_, gather, lerp_, norm, offsets, scale_, scatter, sqnorm, views
from ._memory import MemoryStats, memory_stats, reset_peak_memory, use_virtual_memory
from ._timing.benchmark import BenchmarkResult, benchmark
from ._timing.profiler import Profiler
from ._timing.timer import Timer
from ._version import __version__

if TYPE_CHECKING:
    from . import distributed, swap
else:

    def __getattr__(name: str) -> object:
        """Lazy submodules keep `import stepkit` quick."""
        if name not in ("distributed", "swap"):
            raise AttributeError(f"module 'stepkit' has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


__all__ = [
    "BenchmarkResult",
    "MemoryStats",
    "Profiler",
    "Timer",
    "__version__",
    "benchmark",
    "clamp_",
    "clip_",
    "cuda_available",
    "devices",
    "distributed",
    "empty_cache",
    "gather",
    "get_num_threads",
    "info",
    "lerp_",
    "memory_stats",
    "norm",
    "offsets",
    "reset_peak_memory",
    "scale_",
    "scatter",
    "set_num_threads",
    "sqnorm",
    "swap",
    "synchronize",
    "use_virtual_memory",
    "views",
]
