"""A budget for all the tensors of a PyTorch step."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._devices import CPU
from ..._frameworks.torch import FRAMEWORK
from ..._interrupts import uninterrupted
from ..._memory import use_virtual_memory
from ...swap._report import Report
from ...swap._sizes import Size
from ...swap._swapping import Directory
from .._compat import origins
from .census import Census
from .memory import Registry, TorchMemory
from .recomputer import Recomputer
from .saved import Packer
from .scheduler import SwapScheduler


class StepFigures(NamedTuple):
    """What a report needs of a step, besides the engine's record."""

    peak_by_layer: dict[str, int]
    reserved_bytes: int


class MemoryBudget(SwapScheduler):
    """Keeps all of PyTorch's tensors on a device within `budget`, and gives the same bits.

    Put `with budget:` around forward and backward, or around a whole update. Weights, gradients, optimizer
    state, saved tensors and temporaries all count. Each saved tensor is kept, swapped or recomputed,
    whichever the plan finds quickest. With `model`, weights and gradients are swapped too, and with
    `optimizer` its state. On the CPU it calls `use_virtual_memory()`, and older tensors count once it has
    seen them.

    With `recompute=False` nothing is computed twice. With `swap=False` plans move nothing, though a step
    that has no plan yet still may.

    A step that cannot fit raises `BudgetError`, at the latest when the next step starts. A first or new kind
    of step that could fit may still pass the budget by what one call allocates, which the report's
    `overshoot_bytes` gives. The other arguments are `SwapScheduler`'s.
    """

    _finds_state_itself = False
    _recomputer: Recomputer | None = None

    def __init__(
        self,
        budget: Size,
        model: torch.nn.Module | None = None,
        optimizer: Any = None,
        *,
        device: Any = None,
        recompute: bool = True,
        swap: bool = True,
        max_prefetch_bytes: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: Directory | None = None,
    ) -> None:
        for name, flag in (("recompute", recompute), ("swap", swap)):
            if flag not in (True, False):
                raise TypeError(f"{type(self).__name__}: {name} is {flag!r}; expected True or False")
        self._may_recompute, self._may_swap = bool(recompute), bool(swap)
        self._census: Census | None = None
        self._figures = StepFigures({}, 0)
        super().__init__(
            budget,
            model,
            optimizer,
            device=device,
            max_prefetch_bytes=max_prefetch_bytes,
            host_budget=host_budget,
            spill_dir=spill_dir,
        )
        if self._choose_device() == CPU:
            self._use_allocator()

    def _use_allocator(self) -> None:
        use_virtual_memory()

    def _memory_on(self, index: int) -> TorchMemory:
        if index == CPU:
            self._use_allocator()
            if not FRAMEWORK.is_counted:
                warnings.warn(
                    f"{self._name}: PyTorch's allocations cannot be counted here, so the budget covers "
                    "only the tensors that can be swapped",
                    stacklevel=2,
                )
        return TorchMemory(index, self._name, counts_cpu=FRAMEWORK.is_counted)

    def _open_registry(self, memory: TorchMemory) -> Registry:
        # The collector cannot see through the engine, so it must not hold the census, which holds it.
        def explain(needed: int, op_has_ended: bool) -> str:
            return alive.explain(needed, op_has_ended) if (alive := census()) else ""

        registry = Registry(self._open(memory, memory.index, explain), memory, self._budget, is_cautious=True)
        self._recomputer = Recomputer(registry) if self._may_recompute else None
        self._census = Census(registry, self._model, self._finds_state_itself, self._recomputer)
        census = weakref.ref(self._census)
        return registry

    def _adopt(self) -> None:
        assert self._census
        super()._adopt()
        self._census.begin_step(self._optimizers())
        if self._recomputer:
            self._recomputer.begin_step()

    def _pack_function(self, packer: Packer) -> Callable[[torch.Tensor], origins.Packed]:
        census = self._census
        assert census
        return lambda tensor: (census.unpack, census.pack(packer, tensor))

    def _subscribe(self) -> None:
        assert self._census
        # First, so that a layer has begun by the time that its weights are refused.
        self._census.subscribe()
        super()._subscribe()

    def _end_step(self, error: type[BaseException] | None, request: int = 0) -> None:
        try:
            if self._recomputer:
                self._recomputer.end_step(succeeded=error is None)
        except BaseException as failure:
            super()._end_step(type(failure))
            raise
        super()._end_step(error, request)

    @uninterrupted
    def close(self) -> None:
        """Bring everything back to the device, whatever the budget, and give up the host memory or file.

        Weights and state stay where they are if the program shares their memory, or the GPU has no room.
        """
        super().close()
        if self._recomputer:
            self._recomputer.settle()

    def _unsubscribe(self) -> None:
        assert self._census
        assert self._registry
        super()._unsubscribe()
        self._census.unsubscribe()
        self._figures = StepFigures(self._census.take_saved_by_layer(), self._registry.memory.reserved())

    def _report_of(self, swapper: _core.Swapper, step: _core.Step) -> Report:
        report = super()._report_of(swapper, step)
        return dataclasses.replace(report, _is_whole_step=True, **self._figures._asdict())
