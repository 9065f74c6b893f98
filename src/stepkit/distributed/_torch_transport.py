"""Collectives through torch.distributed."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._devices import CPU
from .._frameworks.torch import inference_mode
from ._arrays import DType, Listed
from ._transport import Transport, Wait, done

_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
# Neither Gloo nor NCCL has unsigned or complex types. These add up to the same bits.
_SUMMED_AS = {
    "uint16": "int16",
    "uint32": "int32",
    "uint64": "int64",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}
_last_gpus: "weakref.WeakKeyDictionary[Any, torch.device]" = weakref.WeakKeyDictionary()  # by group
_TAG = 0x5374_6570  # apart from the program's own messages


class _Works(list[Any]):
    def wait(self) -> None:
        for work in self:
            work.wait()


class TorchTransport(Transport):
    """Gloo's threads may not write to an inference tensor, so no buffer is one."""

    def __init__(self, group: Any) -> None:
        self._group: Any = group or dist.group.WORLD
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def _gpu_buffer(self, beside: Listed, nbytes: int) -> Any:
        if isinstance(beside.arrays[0], Tensor):
            return super()._gpu_buffer(beside, nbytes)
        with inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", beside.device))

    def alias(self, array: Any) -> Tensor | None:
        own = super().alias(array)
        if isinstance(own, np.ndarray):
            return self.from_host(own)
        return own if isinstance(own, Tensor) else None

    def stay_on(self, device: int) -> None:
        if device != CPU:
            _last_gpus[self._group] = torch.device("cuda", device)

    def from_host(self, host: Any) -> Tensor:
        with inference_mode(False):
            return torch.from_numpy(host)

    def _carrier(self, buffer: Tensor) -> torch.device:
        """Where the engine needs a buffer to be. Gloo copies from a GPU anyway, for the calls that it can."""
        if "cpu" in self._backends and (not buffer.is_cuda or self._backends.get("cuda", "gloo") == "gloo"):
            return torch.device("cpu")
        if buffer.is_cuda:
            return buffer.device
        # A program need not make its card the current one, and NCCL refuses two ranks on one card.
        gpu = _last_gpus.get(self._group) or getattr(self._group, "bound_device_id", None)
        return gpu or torch.device("cuda", torch.cuda.current_device())

    def _run(self, start: Callable[..., Any], buffer: Tensor, *inputs: Tensor) -> Wait:
        """`start` takes the buffers where the engine can reach them, and returns its work or None."""
        if (carrier := self._carrier(buffer)) == buffer.device:
            work = start(buffer, *inputs)
            return done if work is None else work.wait
        with inference_mode(False):
            copies = [each.to(carrier) for each in (buffer, *inputs)]
        work = start(*copies)

        def wait() -> None:
            if work is not None:
                work.wait()
            buffer.copy_(copies[0])

        return wait

    def all_reduce(self, buffer: Tensor, dtype: DType) -> Wait:
        name = _SUMMED_AS.get(dtype.name, dtype.name)

        def start(carried: Tensor) -> Any:
            values = carried.view(getattr(torch, name))
            if name == "int16":  # nor have they this
                dist.all_reduce(wide := values.int(), group=self._group)
                values.copy_(wide)
            elif name in ("float16", "bfloat16") and not carried.is_cuda and self.size > 2:
                # Gloo rounds after every addition.
                self._sum_halves(carried.numpy(), dtype)
            else:
                return dist.all_reduce(values, group=self._group, async_op=True)
            return None

        with inference_mode(False):
            return self._run(start, buffer)

    def broadcast(self, buffer: Tensor, root: int) -> Wait:
        return self._run(
            lambda carried: dist.broadcast(carried, group=self._group, async_op=True, group_src=root), buffer
        )

    def all_to_all(self, received: Tensor, sent: Tensor) -> Wait:
        def start(into: Tensor, out_of: Tensor) -> Any:
            return dist.all_to_all_single(into, out_of, group=self._group, async_op=True)

        return self._run(start, received, sent)

    def all_gather(self, buffer: Tensor) -> Wait:
        def start(carried: Tensor) -> Any:
            own = self.stripe(carried, self.rank)
            if carried.is_cuda:
                return _ALL_GATHER(carried, own, group=self._group, async_op=True)
            # Gloo's own goes through a new buffer and another thread, and takes up to three times as long.
            works = _Works()
            for apart in range(1, self.size):
                source, target = (self.rank - apart) % self.size, (self.rank + apart) % self.size
                works.append(self._group.recv([self.stripe(carried, source)], source, _TAG))
                works.append(self._group.send([own], target, _TAG))
            return works

        with inference_mode(False):
            return self._run(start, buffer)
