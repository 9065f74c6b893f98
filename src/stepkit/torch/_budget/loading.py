"""Keeps a script within the CPU's budget outside its steps, where it builds, loads and converts models.

New tensors past a limit get their memory from a spill file: see csrc/memory/overflow.h.
"""

import contextlib
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import (
    register_module_parameter_registration_hook,
)

from ... import _core
from ..._frameworks.torch import inference_mode
from .._compat import loaders, private, sharding
from .._compat.events import Subscription
from .memory import is_plain

# Before the first step, ordinary memory may fill only the budget divided by this. What is loaded may never
# become movable: a checkpoint that the script keeps is one example.
PARTS_BEFORE_FIRST_STEP = 4
# After that, the budget divided by this is left free for tensors that are too small for the spill file.
_PARTS_FOR_SMALL_TENSORS = 16
# What a script makes between steps cannot move, so ordinary memory for it may take only this share of what
# the steps can do without.
_SHARE_OF_SPARE = 0.75
# The spill file's resident pages may fill the budget divided by this before they are dropped.
_PARTS_FOR_PAGES = 32
# A move of the spill file is followed by this many times as long without one, for scripts that fork often.
_PAUSE_AFTER_MOVE = 2


def unless_compiling(hook: Callable[..., None]) -> Callable[..., None]:
    """Makes a registration hook do nothing while the compiler traces it, as when forward sets a buffer."""

    def call(*given: Any) -> None:
        if not torch.compiler.is_compiling():
            untraced(*given)

    untraced = _core.outside_compiler(hook)
    return call


def _drop_pages(file: UntypedStorage, data: int, nbytes: int) -> None:
    """`file` is an argument only so that the finalizer keeps the memory mapped until this has run."""
    _core.drop_unwritten_pages(data, nbytes)


class CpuLoading:
    def __init__(self, budget: int, spill_dir: bytes, is_in_model: Callable[[], bool]) -> None:
        self._budget, self._limit = budget, budget // PARTS_BEFORE_FIRST_STEP
        self._most_growth, self._steps_need = budget, 0
        self._is_paused, self._overflowed_at_resume = True, 0
        self._process, self._next_move = os.getpid(), 0.0
        self._overflow = _core.Overflow.instance()
        self._overflow.open(spill_dir, budget // _PARTS_FOR_PAGES)
        self._mapped = weakref.WeakSet[UntypedStorage]()
        self._slices = weakref.WeakKeyDictionary[UntypedStorage, int]()  # of mapped files, with addresses
        self._checkpoints: list[weakref.finalize[Any, Any]] = []
        self._events = Subscription()
        self._events.add_listener(loaders.MAPPED_FILE, self._note_file)
        self._events.add_listener(loaders.STORAGE_SLICE, self._note_slice)
        self._events.add_listener(loaders.OVERWRITING, lambda _, module: self._prepare_for_writes(module))
        # A script may build a model before a step has ended, as after a trial call of another model.
        building = unless_compiling(lambda *given: None if is_in_model() else self.resume())
        self._events.add_handle(register_module_parameter_registration_hook(building))
        # Once CUDA starts, the budget applies to the GPU, so CPU tensors stop overflowing.
        private.when_cuda_starts(self._overflow.close)
        self.resume()

    def _note_file(self, file: UntypedStorage, name: object) -> None:
        self._mapped.add(file)
        if not self._is_paused:
            self._overflow.set_mapping(file.data_ptr(), file.nbytes())
            self._checkpoints.append(weakref.finalize(file, self._overflow.set_mapping, file.data_ptr(), 0))

    def _note_slice(self, part: object, file: UntypedStorage) -> None:
        """Drops a slice's pages when it dies. A tensor converted on loading dies long before its file."""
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
        self._overflow.catch_up()
        with private.without_modes():
            for each in (*private.own_parameters(module).values(), *private.own_buffers(module).values()):
                if type(each) not in (Tensor, nn.Parameter) or not is_plain(each) or self._is_paused:
                    continue
                is_alone = private.tensor_use_count(each) == private.tensors_on_storage_of(each) == 1
                if is_alone and each.is_cpu and each.is_contiguous() and self._is_copy_on_write(each):
                    with inference_mode(each.is_inference()):
                        each.data = each.detach().clone()

    def pause(self) -> None:
        """Stops overflowing, for a step. There mapped weights count, and eviction drops their pages."""
        self._overflow.set_limit(None)
        self._is_paused, self._limit = True, self._budget - self._budget // _PARTS_FOR_SMALL_TENSORS
        while self._checkpoints:
            self._checkpoints.pop()()

    def leave_room(self, min_budget: int, unmovable: int) -> None:
        """Takes the least budget of a step that has ended, and the bytes that cannot move now."""
        self._steps_need = max(self._steps_need, min_budget - unmovable)
        self._most_growth = max(int((self._budget - self._steps_need) * _SHARE_OF_SPARE) - unmovable, 0)
        self.resume()

    def move_after_fork(self) -> None:
        """A fork makes the spill file copy-on-write, so that writes to it take ordinary memory. This copies
        the tensors to a new file. Forked children go on sharing the old one.
        """
        if not self._overflow.must_move() or (start := time.monotonic()) < self._next_move:
            return
        # A collective's threads cannot be waited for, and their writes during the move would be lost.
        if os.getpid() == self._process and not sharding.is_distributed():
            with contextlib.suppress(OSError):  # with a full disk, the tensors stay as they are
                self._overflow.move_if_others_wait()
        self._next_move = (now := time.monotonic()) + _PAUSE_AFTER_MOVE * (now - start)

    def has_overflowed_much(self) -> bool:
        """Whether the script has made large tensors since the last pause, as by loading a checkpoint."""
        grown = self._overflow.live_bytes() - self._overflowed_at_resume
        return not self._is_paused and grown > self._budget // _PARTS_FOR_SMALL_TENSORS

    def resume(self) -> None:
        if self._is_paused:
            self._overflowed_at_resume = self._overflow.live_bytes()
        self._overflow.set_limit(self._limit, self._most_growth)
        self._is_paused = False

    def close(self) -> None:
        self.pause()
        self._events.cancel()
        self._overflow.close()
