"""PyTorch's memory on one device, and the state in it that the engine may move.

*State* is weights, large buffers, gradients and optimizer state. Such a tensor always has its values: once
evicted, its storage points at the host copy, which is a mapped file, or pinned memory that PyTorch treats as
the GPU's. So the hooks that fetch state affect only speed.
"""

import gc
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from ... import _core
from ..._devices import CPU
from ..._frameworks.torch import inference_mode
from ..._interrupts import uninterrupted
from ...swap._sizes import UNLIMITED, memory_of, parse_size
from .._compat import patches, private
from .._compat.list_writes import announce_list_writes
from .stored import is_wrapper

# Garbage is collected only once unmovable memory has grown by the budget divided by this.
_PARTS_FOR_GARBAGE = 16
_UNCOUNTED = {
    "native": "allocator, with its cache switched off (PYTORCH_NO_CUDA_MEMORY_CACHING),",
    "cudaMallocAsync": "cudaMallocAsync back end (chosen in PYTORCH_CUDA_ALLOC_CONF)",
    "pluggable": "pluggable allocator (from change_current_allocator)",
}


class _Mark:
    pass


class TorchMemory:
    """A `stepkit.swap._swapping.Backend`, which also serves the native records of storages."""

    out_of_memory = torch.OutOfMemoryError
    announce_list_writes = staticmethod(announce_list_writes)

    def __init__(
        self, index: int, caller: str, counts_cpu: bool = False, only_measures: bool = False
    ) -> None:
        """On a GPU all tensors are counted. On the CPU they are if `counts_cpu`, by stepkit's allocator."""
        self.index, self.caller = index, caller
        self.counter = _core.TensorCounter() if index == CPU and counts_cpu else None
        self.device = torch.device("cpu") if index == CPU else torch.device("cuda", index)
        self.usage: Callable[[], tuple[int, int, int, int]] | None = (
            self._usage if index != CPU or counts_cpu else None
        )
        # A step calls `stream` and `is_capturing` at every call and saved tensor, so neither runs Python.
        self.stream: Callable[[], int] = int
        self.is_capturing: Callable[[], bool] = bool
        if index != CPU and torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            self.stream, self.is_capturing = private.stream_queries(index)
        self.set_data = private.set_data
        self.alignment = 64 if index == CPU else 512  # of what PyTorch's allocator hands out
        self._total = self._capacity = memory_of(index)
        self.only_measures = (
            only_measures  # nothing is moved or refused, as under `stepkit run` with no budget
        )
        # By tensor handle: the C++ references to that tensor that never keep its address. Each entry is an
        # object whose lifetime is that of one such reference.
        self._references = _core.Ledger()
        self._cached = _core.Ledger()  # autocast's casts
        self.script_modules: Counter[int] = Counter()  # by a weight's id: how many ScriptModules own it

    def allocate(self, nbytes: int) -> UntypedStorage:
        return UntypedStorage(nbytes, device=self.device)  # type: ignore[no-untyped-call]

    def count(self, storage: UntypedStorage) -> None:
        """Adds a storage to the CPU's count, which misses those made before stepkit's allocator was on."""
        if self.counter:
            _core.count_storage(storage, storage.data_ptr(), storage.nbytes())

    def checksum(self, storage: UntypedStorage) -> Tensor:
        """One number on the CPU. On a GPU, one for each piece of the memory, computed asynchronously."""
        data, nbytes = storage.data_ptr(), storage.nbytes()
        if self.index == CPU or storage.device != self.device or not nbytes:
            return torch.tensor(_core.checksum(data, nbytes) - 2**63, device="cpu")
        pieces = torch.empty(_core.count_checksums(nbytes), dtype=torch.int64, device=self.device)
        _core.take_checksums(data, nbytes, pieces.data_ptr(), self.index, self.stream())
        return pieces

    def reserved(self) -> int:
        return _core.allocator_stats()[2] if self.index == CPU else torch.cuda.memory_reserved(self.index)

    def can_adopt(self, tensor: Any) -> bool:
        return _can_be_state(tensor, self._cached.has(tensor)) and bool(tensor.device == self.device)

    def views_like(self, tensors: list[Tensor], storage: UntypedStorage) -> list[Tensor]:
        views = []
        for tensor in tensors:
            with inference_mode(tensor.is_inference()):
                view = torch.empty(0, dtype=tensor.dtype, device=self.device)
                views.append(view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()))
        return views

    def known_references(self, tensor: Tensor) -> int:
        """How many of the C++ references to a tensor are known never to keep its address."""
        if accumulator := private.existing_accumulator(tensor):
            self.note_accumulator(accumulator)
        return self._references.total(private.tensor_impl_of(tensor)) + self.script_modules[id(tensor)]

    def note_view(self, view: Tensor, base: Tensor) -> None:
        self._references.enter(view, 1, private.tensor_impl_of(base))

    def note_cached(self, cast: Tensor) -> None:
        """Counts the reference from autocast's cache, for as long as the cast lives. Nothing else refers to a
        cast once the cache has dropped it.
        """
        self._cached.enter(cast, 1, 0)
        self._references.enter(cast, 1, private.tensor_impl_of(cast))

    def note_accumulator(self, node: Any) -> None:
        """Counts an accumulator's reference to its leaf, which outlasts freezing or converting the leaf.

        Nodes have no weak references, so a mark in the node's metadata shows for how long it lives.
        """
        mark = node.metadata.setdefault("stepkit", _Mark())
        self._references.enter(mark, 1, private.tensor_impl_of(node.variable))

    @staticmethod
    @uninterrupted
    def other_threads() -> list[tuple[int | None, int | None]]:
        """Uninterrupted, since Ctrl-C in `enumerate` could leave its lock held and block new threads."""
        own = threading.get_native_id()
        return [
            (each.native_id, each.ident)
            for each in threading.enumerate()
            if each.native_id not in (None, own)
        ]

    def is_on_host(self, tensor: Tensor) -> bool:
        """Whether the tensor is on the CPU while this device is a GPU."""
        return self.index != CPU and tensor.is_cpu

    def is_ignored(self) -> bool:
        """Whether calls are only being traced or captured for later, and so are no part of the step."""
        return private.is_tracing() or (self.only_measures and self.is_capturing())

    def refuse_capture(self) -> None:
        if self.is_capturing() and not self.only_measures:
            raise RuntimeError(
                f"{self.caller}: CUDA graph capture cannot be used with model= or optimizer=, because a "
                "graph would keep the addresses of tensors that move"
            )

    def keep_for_current_stream(self, storage: UntypedStorage) -> None:
        with private.without_transforms():
            whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
            whole.record_stream(torch.cuda.current_stream(self.device))

    def read_capacity(self) -> None:
        """Finds how much of the GPU this process can use. That asks the driver, so it is done once a step."""
        if self.device.type != "cuda":
            return
        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            raise RuntimeError(f"{self.caller}: device is {self.device}, but PyTorch was built without CUDA")
        if self.is_capturing():
            return
        self._require_counting()
        self._capacity = torch.cuda.memory_reserved(self.index) + torch.cuda.mem_get_info(self.index)[0]
        if hasattr(torch.cuda, "get_per_process_memory_fraction"):
            allowed = self._total * torch.cuda.get_per_process_memory_fraction(self.index)
            self._capacity = int(min(self._capacity, allowed))

    def _require_counting(self) -> None:
        """The budget is kept by the allocator's running total, which only PyTorch's caching allocator has."""
        if (backend := torch.cuda.get_allocator_backend()) == "native":
            before = self._usage()[1]
            self.allocate(1)
            if self._usage()[1] > before:
                return
        raise RuntimeError(
            f"{self.caller}: PyTorch's {_UNCOUNTED.get(backend, f'{backend} allocator')} does not count its "
            "memory, so no budget could be kept. Use the default allocator; expandable segments are fine"
        )

    def _usage(self) -> tuple[int, int, int, int]:
        if self.counter:
            return *self.counter.count(), UNLIMITED
        if not (statistics := torch.cuda.memory_stats_as_nested_dict(self.index)):
            return 0, 0, 0, self._capacity
        count = statistics["allocated_bytes"]["all"]
        return count["current"], count["allocated"], count["peak"], self._capacity


def failed_request(error: object) -> int:
    """The size of the allocation that failed, parsed from an out-of-memory error's message; or 0."""
    if isinstance(error, torch.OutOfMemoryError) and (
        match := re.search(r"Tried to allocate (\d+(?:\.\d+)? (?:bytes|[KMGT]iB))", str(error))
    ):
        return parse_size("MemoryBudget", "the request", match[1]).on(CPU)
    return 0


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense tensor with memory of its own, which `torch.func`'s wrappers lack."""
    is_dense = (
        tensor.layout is torch.strided
        and private.has_storage(tensor)
        and not private.is_functorch_wrapper(tensor)
    )
    return is_dense and not (tensor.is_nested or tensor.is_quantized or private.is_zero_tensor(tensor))


def _can_be_state(tensor: Any, may_have_history: bool = False) -> bool:
    if not isinstance(tensor, Tensor) or is_wrapper(tensor) or is_lazy(tensor):
        return False
    is_ordinary = (
        (tensor.is_leaf or may_have_history)
        and is_plain(tensor)
        and not (tensor.is_conj() or tensor.is_neg())
    )
    return bool(is_ordinary and tensor.ndim > 0 and tensor.numel() > 0)


class State(_core.State):
    def __init__(self, swapper: _core.Swapper, memory: TorchMemory, budget: int) -> None:
        patches.load_api()
        super().__init__(swapper, memory, private)
        self.swapper, self.memory, self.budget = swapper, memory, budget
        self._other_after_collection = 0

    def other_bytes(self) -> int:
        """The memory in use outside the engine's buffers; 0 where only those are counted."""
        return self.memory.usage()[0] - self.swapper.resident_bytes() if self.memory.usage else 0

    def collect_garbage(self) -> None:
        """Tensors in reference cycles, such as an earlier trial's model, count until Python collects them.

        That is slow, so it is done only when the memory that the engine cannot move has grown.
        """
        if self.other_bytes() > self._other_after_collection + self.budget // _PARTS_FOR_GARBAGE:
            gc.collect()
            self._other_after_collection = self.other_bytes()

    def is_unmovable(self, tensor: Tensor) -> bool:
        """Whether a tensor that the program refers to has memory that the engine cannot evict."""
        return self.is_held(tensor) if self.knows(tensor) else not is_wrapper(tensor) and is_plain(tensor)

    def take_from_cpu(self, tensors: Iterable[Any], kind: _core.Kind) -> None:
        """Turns CPU tensors into GPU tensors that point at host copies, and so use no GPU memory."""
        by_storage: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            if _can_be_state(tensor) and self.memory.is_on_host(tensor):
                by_storage.setdefault(id(tensor.untyped_storage()), []).append(tensor)
        for aliases in by_storage.values():
            self.adopt_from_cpu(aliases, kind)
