"""Keeps a script within its budget outside its steps, where it builds, loads, converts and moves models.

On the CPU, new tensors past a limit get their memory from a spill file: see csrc/memory/overflow.h. On a GPU,
each weight is given to the engine as it arrives, and the engine evicts earlier ones to make room.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from ... import _core
from ..._frameworks.torch import inference_mode
from ..._imports import after_import
from .._compat import loaders, private
from .._compat.events import Subscription
from .memory import State, is_plain
from .stored import extras_of, unwrapped

# What is loaded may never become movable, as a checkpoint that the script keeps does not. So before the first
# step, only one part in this many of the budget is filled with ordinary memory.
_PARTS_BEFORE_FIRST_STEP = 4
# Later, one part in this many is left for the tensors that are too small for the file.
_PARTS_FOR_SMALL_TENSORS = 16
# Mapped pages may fill one part in this many before they are dropped.
_PARTS_FOR_PAGES = 32
# A weight under one part in this many stays where it arrives. DDP may yet hold it in place, and on the host
# it would then be slow for good.
_PARTS_OF_SMALL_WEIGHT = 1024


def _unless_compiling(hook: Callable[..., None]) -> Callable[..., None]:
    """The compiler traces a module's registration hooks when a forward pass assigns to a buffer."""

    def call(*given: Any) -> None:
        if not torch.compiler.is_compiling():
            untraced(*given)

    untraced = _core.outside_compiler(hook)
    return call


def _drop_pages(file: UntypedStorage, data: int, nbytes: int) -> None:
    """The reference to `file` keeps the memory mapped until then."""
    _core.drop_unwritten_pages(data, nbytes)


class CpuLoading:
    def __init__(self, budget: int, spill_dir: bytes, is_in_model: Callable[[], bool]) -> None:
        self._budget, self._limit = budget, budget // _PARTS_BEFORE_FIRST_STEP
        self._overflow = _core.Overflow.instance()
        self._overflow.open(spill_dir, budget // _PARTS_FOR_PAGES)
        self._mapped = weakref.WeakSet[UntypedStorage]()
        self._slices = weakref.WeakKeyDictionary[UntypedStorage, int]()  # of those, with their addresses
        self._checkpoints: list[weakref.finalize[Any, Any]] = []
        self._events = Subscription()
        self._events.add_listener(loaders.MAPPED_FILE, self._watch)
        self._events.add_listener(loaders.STORAGE_SLICE, self._note_slice)
        self._events.add_listener(loaders.OVERWRITING, lambda _, module: self._prepare_for_writes(module))
        # A script may build a model before a step has ended, as after a trial call of another model.
        building = _unless_compiling(lambda *given: None if is_in_model() else self.resume())
        self._events.add_handle(register_module_parameter_registration_hook(building))
        # From then on the budget is the GPU's.
        private.when_cuda_starts(self._overflow.close)
        self.resume()

    def _watch(self, file: UntypedStorage, name: object) -> None:
        self._mapped.add(file)
        if not self._is_paused:
            self._overflow.watch_mapping(file.data_ptr(), file.nbytes())
            self._checkpoints.append(weakref.finalize(file, self._overflow.watch_mapping, file.data_ptr(), 0))

    def _note_slice(self, part: object, file: UntypedStorage) -> None:
        """A tensor that is converted as it is loaded dies at once, but the whole file stays mapped."""
        if isinstance(part, UntypedStorage) and file in self._mapped:
            weakref.finalize(part, _drop_pages, file, part.data_ptr(), part.nbytes()).atexit = False
            self._slices[part] = part.data_ptr()

    def _is_copy_on_write(self, tensor: Tensor) -> bool:
        data = (storage := tensor.untyped_storage()).data_ptr()
        return self._slices.get(storage) == data or self._overflow.is_copy_on_write(data)

    def _prepare_for_writes(self, module: nn.Module) -> None:
        """A write to a mapped checkpoint, or to the spill file after a fork, takes memory that cannot be
        dropped. So such a tensor gets other memory first, unless something else may know its address.
        """
        with private.without_modes():
            for each in (*private.own_parameters(module).values(), *private.own_buffers(module).values()):
                if type(each) not in (Tensor, nn.Parameter) or not is_plain(each) or self._is_paused:
                    continue
                is_alone = private.tensor_use_count(each) == private.tensors_on_storage_of(each) == 1
                if is_alone and each.is_cpu and each.is_contiguous() and self._is_copy_on_write(each):
                    with inference_mode(each.is_inference()):
                        each.data = each.detach().clone()

    def pause(self) -> None:
        """For a step, in which mapped weights count, and drop their pages when they move."""
        self._overflow.set_limit(None)
        self._is_paused, self._limit = True, self._budget - self._budget // _PARTS_FOR_SMALL_TENSORS
        while self._checkpoints:
            self._checkpoints.pop()()

    def resume(self) -> None:
        self._overflow.set_limit(self._limit)
        self._is_paused = False

    def close(self) -> None:
        self.pause()
        self._events.cancel()
        self._overflow.close()


class GpuLoading:
    def __init__(self, state_on: Callable[[torch.device], State | None]) -> None:
        """`state_on` gives the engine's state on a GPU, or None if nothing may be moved there now."""
        self._state_on, self._is_closed = state_on, False
        self._events = Subscription()
        for register in (
            register_module_parameter_registration_hook,
            register_module_buffer_registration_hook,
        ):
            self._events.add_handle(register(_unless_compiling(self._on_registration)))
        self._events.add_listener(loaders.CONVERSION, lambda _, module: self._adopt_module(module))
        loaders.restore_first(self._restore)
        after_import("transformers.modeling_utils", self._slow_down_transformers)

    def close(self) -> None:
        self._is_closed = True
        self._events.cancel()

    def _on_registration(self, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            self._adopt_module(module, tensor)

    def _adopt_module(self, module: nn.Module, *coming: Tensor) -> None:
        tensors = [*coming, *(p for p in private.own_parameters(module).values() if p is not None)]
        with private.without_modes():
            if state := next(filter(None, (self._state_on(each.device) for each in tensors)), None):
                parts = [*(part for each in tensors for part in unwrapped(each)), *extras_of(module)]
                self._adopt(state, parts)

    @staticmethod
    def _adopt(state: State, tensors: Iterable[Tensor]) -> None:
        smallest = state.budget // _PARTS_OF_SMALL_WEIGHT
        large = [
            each
            for each in tensors
            if not nn.parameter.is_lazy(each) and each.numel() * each.element_size() >= smallest
        ]
        state.adopt(large, _core.Kind.WEIGHTS)
        state.swapper.before_update(0, 0)

    def _restore(self, storage: UntypedStorage, location: str) -> UntypedStorage | None:
        """For `torch.load`, which holds each storage until it returns. So the storage stays on the host."""
        state = (
            None
            if self._is_closed or not location.startswith("cuda")
            else self._state_on(torch.device(location))
        )
        if not state or not state.memory.usage:
            return None
        if state.memory.usage()[0] + storage.nbytes() <= state.budget // _PARTS_BEFORE_FIRST_STEP:
            return None
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        state.take_from_cpu([whole], _core.Kind.WEIGHTS)
        return whole.untyped_storage() if state.knows(whole) else None

    def _slow_down_transformers(self) -> None:
        """With a `device_map`, it first allocates the whole model's size on the GPU, to warm the allocator
        up. Then its threads copy weights there faster than the engine could move them out.
        """
        module: Any = sys.modules["transformers.modeling_utils"]
        if not (warm_up := getattr(module, "caching_allocator_warmup", None)):
            return

        @functools.wraps(warm_up)
        def instead(*args: Any, **kwargs: Any) -> None:
            if self._is_closed or not torch.cuda.is_available():
                warm_up(*args, **kwargs)
            else:
                os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"

        module.caching_allocator_warmup = instead
