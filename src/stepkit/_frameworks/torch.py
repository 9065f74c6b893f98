import contextlib
import importlib
from typing import Any

import torch

from .. import _core
from .._interrupts import Block
from .base import Framework, Traits
from .torch_layout import find_storage_offsets


def inference_mode(on: bool) -> contextlib.AbstractContextManager[None]:
    """`torch.inference_mode`, but Ctrl-C during entry or exit cannot leave the mode switched."""
    if on == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return Block(lambda: torch.inference_mode(on))


class PyTorch(Framework):
    name = "PyTorch"

    def __init__(self, exchange: object) -> None:
        self._traits = Traits(
            exchange=exchange, lazy_signs=True, resizable=True, storage_offsets=find_storage_offsets()
        )
        self.is_counted = False  # whether the CPU's tensors go through stepkit's allocator

    def traits(self, kind: Any) -> Traits:
        # A subclass that intercepts operators, as DTensor does, exports a pointer that is not its values.
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return Traits(
                refusal=f"is a {kind.__name__}, a tensor subclass that wraps other tensors; "
                "expected a plain tensor, such as a DTensor's to_local()"
            )
        return self._traits

    def export(self, array: Any) -> object:
        # Before 2.10 there is no exchange table. Unlike __dlpack__, this takes parameters and skips streams.
        return torch.to_dlpack(array)  # type: ignore[attr-defined]

    def explain(self, array: Any, error: object) -> str:
        if array.is_meta:
            return "is a meta tensor, which has no values; expected one on the CPU or a CUDA device"
        if array.is_nested or array.layout != torch.strided:
            return f"is a {'nested' if array.is_nested else array.layout} tensor; expected a dense one"
        return super().explain(array, error)

    def shortfall(self, array: Any) -> tuple[int, int] | None:
        try:
            present, axes = array.untyped_storage().nbytes(), zip(array.shape, array.stride(), strict=True)
        except RuntimeError:  # sparse, nested and transformed tensors have no plain storage
            return None
        needed = (array.storage_offset() + sum((n - 1) * step for n, step in axes) + 1) * array.element_size()
        return (needed, present) if array.numel() and present < needed else None

    def stream(self, device: int) -> int:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return 0
        stream = _core.exchange_stream(self._traits.exchange, device)
        return torch.cuda.current_stream(device).cuda_stream if stream is None else stream

    def mark_written(self, arrays: Any) -> None:
        torch.autograd.graph.increment_version(arrays)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def use_virtual_gpu_memory(self) -> None:
        if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            importlib.import_module("stepkit.torch._compat.private").use_expandable_segments()

    def use_cpu_allocator(self) -> str:
        if reason := _core.serve_torch():
            return reason
        probe = torch.UntypedStorage(1 << 16, device="cpu")  # type: ignore[no-untyped-call]
        self.is_counted = _core.counts_tensor(probe.data_ptr())
        return "" if self.is_counted else "this build has an allocator such as mimalloc inside"

    def gpu_memory(self, device: int) -> tuple[int, int, int]:
        cuda = torch.cuda
        return cuda.memory_allocated(device), cuda.max_memory_allocated(device), cuda.memory_reserved(device)

    def reset_gpu_peak(self, device: int) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.reset_peak_memory_stats(device)

    def scalar(self, like: Any, value: float) -> Any:
        return torch.scalar_tensor(value, dtype=torch.float64, device=like.device)

    def empty(self, like: Any, count: int, dtype: str) -> Any:
        return torch.empty(count, dtype=getattr(torch, dtype), device=like.device)

    def result_and_workspace(self, like: Any, count: int) -> tuple[Any, Any]:
        result = torch.empty((), dtype=torch.float64, device=like.device)
        return result, result.new_empty(count)

    def view(self, flat: Any, start: int, stop: int, shape: tuple[int, ...]) -> Any:
        return flat[start:stop].view(shape)

    def scratch(self, like: Any, count: int, dtype: str) -> Any:
        with inference_mode(False):
            return self.empty(like, count, dtype)

    def as_bytes(self, array: Any) -> Any:
        if array.is_inference():
            return None
        with inference_mode(False):
            return array.detach().view(-1).view(torch.uint8)

    def to_host(self, array: Any) -> Any:
        return array.numpy(force=True)

    def copy_from_host(self, array: Any, host: Any) -> None:
        if array.is_cuda or array.data_ptr() != host.ctypes.data:
            array.copy_(torch.from_numpy(host))


FRAMEWORK = PyTorch(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None))
