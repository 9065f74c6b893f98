"""A memory budget for a PyTorch step."""

import sys
import threading
import warnings
from typing import TYPE_CHECKING, Any

import torch

from .._devices import resolve
from ..swap._sizes import Size
from ..swap._swapping import Directory, Swapping
from ._saved import Packer, Storages, unpack

if TYPE_CHECKING:
    from typing_extensions import Self

_this_thread = threading.local()


def _hooks_for(packer: Packer) -> torch.autograd.graph.saved_tensors_hooks:
    hooks: Any = packer.pack, unpack
    # Between the graphs of a compiled module, Dynamo would try to compile the hooks too. Loading it just to
    # say no would take seconds.
    if "torch._dynamo" in sys.modules:
        hooks = map(torch.compiler.disable, hooks)
    return torch.autograd.graph.saved_tensors_hooks(*hooks)


class SwapScheduler(Swapping):
    """Keeps a step within `budget` by moving the tensors that autograd saves, and gives the same bits.

    Put `with scheduler:` around forward and backward. The first step is recorded; later ones follow a plan
    that overlaps the copies with the work. On a GPU the budget covers all of `torch.cuda.memory_allocated()`,
    and tensors go to pinned host memory. On the CPU it covers the saved tensors, which go to a file in
    `spill_dir`.

    `max_prefetch_bytes` caps what is fetched ahead of its use, and `host_budget` the copies on the host.
    """

    def __init__(
        self,
        budget: Size,
        *,
        device: Any = None,
        max_prefetch_bytes: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: Directory | None = None,
    ) -> None:
        super().__init__(budget, max_prefetch_bytes, host_budget, spill_dir)
        self._device = None if device is None else resolve("SwapScheduler", device)
        self._packer: Packer | None = None
        self._index: int | None = None
        self._hooks: Any = None

    def start(self) -> None:
        """Begin a step in this thread."""
        self._require_open()
        if getattr(_this_thread, "scheduler", None) or (self._swapper and self._swapper.in_step):
            raise RuntimeError("SwapScheduler: a step is already running; `with` blocks cannot be nested")
        index = self._device
        if index is None:
            # Another framework may be on a GPU while PyTorch is not.
            on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            index = resolve("SwapScheduler", None if on_gpu else "cpu")
        if index != self._index:
            storages = Storages(index)
            self._packer = Packer(self._open(storages, index), storages)
            self._index = index
        assert self._swapper
        assert self._packer
        self._packer.storages.read_capacity()
        self._hooks = _hooks_for(self._packer)
        try:
            self._swapper.begin_step(with_empty_op=True)
            self._hooks.__enter__()
        except BaseException as error:
            self._swapper.end_step(type(error))
            raise
        _this_thread.scheduler = self

    def stop(self) -> None:
        """End the step. Its graph can still be backpropagated."""
        self._stop(None)

    def _stop(self, error: type[BaseException] | None) -> None:
        if getattr(_this_thread, "scheduler", None) is not self:
            raise RuntimeError("SwapScheduler.stop: this thread has not started a step")
        assert self._swapper
        assert self._packer
        try:
            _this_thread.scheduler = None
            self._hooks.__exit__()
        finally:
            self._swapper.end_step(error)
        if not error and self._packer.other_device and not self._packer.saw_own_device:
            warnings.warn(
                f"SwapScheduler: the step saved its tensors on {self._packer.other_device}, where this "
                "scheduler manages nothing. Pass that as device=",
                stacklevel=3,
            )

    def __enter__(self) -> "Self":
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._stop(kind)
