"""Virtual memory: stepkit's allocator on the CPU, and the frameworks' own on a GPU."""

import functools
import sys
import threading
import warnings
from typing import Any, NamedTuple

from . import _core, _frameworks
from ._devices import CPU, resolve
from ._frameworks.base import Framework
from ._imports import after_import

_lock = threading.RLock()
_is_on = _is_on_for_gpus = False


class MemoryStats(NamedTuple):
    """The memory of one device's arrays, in bytes."""

    allocated_bytes: int
    """In use now."""
    peak_bytes: int
    """The most that was in use since `reset_peak_memory`."""
    reserved_bytes: int
    """The physical memory that the allocator holds, in use or not."""


def use_virtual_memory() -> None:
    """Serve PyTorch's and NumPy's large arrays from an allocator in which any free memory fits any size.

    The process then stays close to the size of its arrays, and repeated work takes no page faults. On a GPU
    it switches on PyTorch's expandable segments and CuPy's stream-ordered pool, unless the program has chosen
    an allocator. It lasts for the rest of the process, and a framework may be imported before or after.
    """
    global _is_on_for_gpus
    with _lock:
        use_cpu_allocator()
        if not _is_on_for_gpus:
            _is_on_for_gpus = True
            for name in ("torch", "cupy"):
                after_import(name, functools.partial(_switch_on_for_gpus, name))


def use_cpu_allocator() -> None:
    """The CPU's part of `use_virtual_memory`. It changes nothing on a GPU."""
    global _is_on
    with _lock:
        if not _is_on:
            _is_on = True
            for name in ("numpy", "torch"):
                after_import(name, functools.partial(_switch_on, name))


def _switch_on(name: str) -> None:
    framework = _frameworks.named(name)
    if reason := framework.use_cpu_allocator():
        warnings.warn(
            f"use_virtual_memory: {framework.name} keeps its own allocator, because {reason}", stacklevel=5
        )


def _switch_on_for_gpus(name: str) -> None:
    _frameworks.named(name).use_virtual_gpu_memory()


def _require_on(caller: str) -> None:
    if not _is_on:
        raise RuntimeError(
            f"{caller}: nothing counts the CPU's arrays yet. "
            "Call stepkit.use_virtual_memory() before making them"
        )


def _on_gpu() -> list[Framework]:
    return [_frameworks.named(name) for name in ("torch", "cupy") if sys.modules.get(name)]


def memory_stats(device: Any = None) -> MemoryStats:
    """The arrays' memory on a device: by default the GPU that this process is using, or else the CPU.

    On the CPU it needs `use_virtual_memory`. On a GPU the figures are the sums of PyTorch's and CuPy's.
    """
    if (index := resolve("memory_stats", device)) != CPU:
        figures = [framework.gpu_memory(index) for framework in _on_gpu()]
        return MemoryStats(*(sum(each[field] for each in figures) for field in range(3)))
    _require_on("memory_stats")
    return MemoryStats(*_core.allocator_stats())


def reset_peak_memory(device: Any = None) -> None:
    """Start `memory_stats().peak_bytes` again from what is in use now. It frees nothing."""
    if (index := resolve("reset_peak_memory", device)) != CPU:
        for framework in _on_gpu():
            framework.reset_gpu_peak(index)
        return
    _require_on("reset_peak_memory")
    _core.reset_allocator_peak()
