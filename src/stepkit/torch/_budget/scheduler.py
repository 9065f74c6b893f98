"""Runs a PyTorch step's saved tensors and state through the swap engine."""

import dataclasses
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from ... import _core
from ..._devices import CPU, resolve
from ..._interrupts import entry, uninterrupted
from ...swap._report import Report
from ...swap._sizes import Size
from ...swap._swapping import Directory, Swapping
from .._compat import origins
from .._compat.events import Subscription
from .._gradients.parameters import with_hooks
from .memory import Registry, TorchMemory, failed_request
from .saved import Packer, SavedTensorHooks, unpack
from .updates import UpdateHooks
from .weights import WeightHooks, refuse_wrappers

if TYPE_CHECKING:
    from typing_extensions import Self

_this_thread = threading.local()
# `stepkit run` listens here, to leave a script that has a budget of its own alone.
before_new_scheduler: list[Callable[[], None]] = []
# Those that have a model or an optimizer, and have not been closed.
_with_state: "weakref.WeakSet[SwapScheduler]" = weakref.WeakSet()


def _move_the_rest(model: torch.nn.Module, device: torch.device) -> None:
    """`model.to` would have each RNN gather its weights in the GPU's own memory."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))
    for parameter in model.parameters():
        for tensor in (parameter, parameter.grad):
            if tensor is not None and tensor.device != device:
                tensor.data = tensor.data.to(device)


class SwapScheduler(Swapping):
    """Keeps a step within `budget` by moving the tensors that autograd saves, and gives the same bits.

    Put `with scheduler:` around forward and backward. The first step is recorded; later ones follow a plan
    that overlaps the copies with the work. On a GPU the budget covers all of `torch.cuda.memory_allocated()`,
    and tensors go to pinned host memory. On the CPU it covers the saved tensors, which go to a file in
    `spill_dir`.

    With `model`, its weights and gradients move too, and with `optimizer` its state. They stay readable and
    writable throughout. With `device="cuda"`, a model that is on the CPU becomes the GPU's at once, without
    ever being there whole.

    `max_prefetch_bytes` caps what is fetched ahead of its use, and `host_budget` the copies on the host.
    """

    def __init__(
        self,
        budget: Size,
        model: torch.nn.Module | None = None,
        optimizer: Any = None,
        *,
        device: Any = None,
        max_prefetch_bytes: Size | None = None,
        host_budget: Size | None = None,
        spill_dir: Directory | None = None,
    ) -> None:
        super().__init__(budget, max_prefetch_bytes, host_budget, spill_dir)
        for listener in list(before_new_scheduler):
            listener()
        self._device = None if device is None else resolve(self._name, device)
        self._packer: Packer | None = None
        self._registry: Registry | None = None
        self._hooks: SavedTensorHooks | None = None
        self._stop_watching_addresses: Callable[[], object] | None = None
        if model is not None:
            if not isinstance(model, torch.nn.Module):
                raise TypeError(
                    f"{self._name}: model is of type {type(model).__name__}; expected a torch.nn.Module"
                )
            refuse_wrappers(self._name, model)
        self._model = model
        self._optimizer = None if optimizer is None else with_hooks(self._name, optimizer)
        self._weights: WeightHooks | None = None
        self._updates: list[weakref.ref[UpdateHooks]] = []  # each lives as long as its optimizer
        self._has_state = model is not None or optimizer is not None
        if self._has_state:
            self._take_over()
            self._place_state()

    @uninterrupted
    def _take_over(self) -> None:
        """Two engines cannot move the same tensors, so an older one is closed without fetching them."""
        weights = set() if self._model is None else set(map(id, self._model.parameters()))
        for older in list(_with_state):
            if older._has_any_of(weights, self._optimizer):
                older._hand_over()
        _with_state.add(self)

    def _has_any_of(self, weights: set[int], optimizer: object) -> bool:
        has_weight = self._model is not None and not weights.isdisjoint(map(id, self._model.parameters()))
        return has_weight or (optimizer is not None and optimizer is self._optimizer)

    def _hand_over(self) -> None:
        if self._swapper and self._swapper.in_step:
            raise RuntimeError(f"{self._name}: a step is running on this model or optimizer; end it first")
        self._drop_state()
        _with_state.discard(self)
        self._mark_closed()

    def _place_state(self) -> None:
        """With no `device`, a model that fits waits for the first step: the program may yet move it."""
        index, parameters = self._choose_device(), self._parameters()
        size = sum(p.numel() * p.element_size() for p in parameters if not is_lazy(p))
        overflows = self._model is not None and size > self._sizes[0].on(index)
        if self._device is not None or overflows:
            self._move_to(index, take_from_cpu=self._device is not None)
        if self._weights and overflows:
            self._weights.adopt()
            self._weights.prepare_for_holders(parameters)

    def _parameters(self) -> list[torch.Tensor]:
        if self._model is not None:
            return list(self._model.parameters())
        return [p for each in self._optimizers() for group in each.param_groups for p in group["params"]]

    def _optimizers(self) -> list[Any]:
        return [] if self._optimizer is None else [self._optimizer]

    def _update_hooks(self) -> list[UpdateHooks]:
        return [hooks for ref in self._updates if (hooks := ref())]

    def _hook_updates(self, optimizer: Any) -> UpdateHooks:
        assert self._registry
        hooks = UpdateHooks(self._registry, optimizer, owner=self)
        self._updates = [*map(weakref.ref, self._update_hooks()), weakref.ref(hooks)]
        return hooks

    def _memory_on(self, index: int) -> TorchMemory:
        return TorchMemory(index, self._name)

    def _open_registry(self, memory: TorchMemory) -> Registry:
        return Registry(self._open(memory, memory.index), memory, self._budget, is_cautious=False)

    def _pack_function(self, packer: Packer) -> Callable[[torch.Tensor], origins.Packed]:
        return lambda tensor: (unpack, packer.pack(tensor))

    def _hook_saved_tensors(self) -> SavedTensorHooks | None:
        assert self._registry
        assert self._packer
        return SavedTensorHooks(self._pack_function(self._packer), self._registry.memory.is_ignored)

    def _subscribe(self) -> None:
        if self._weights:
            self._weights.subscribe()

    def _unsubscribe(self) -> None:
        if self._weights:
            self._weights.unsubscribe()

    def _adopt(self) -> None:
        if self._weights:
            self._weights.adopt()
        for hooks in self._update_hooks():
            hooks.adopt()

    def _choose_device(self) -> int:
        if self._device is not None:
            return self._device
        if parameters := self._parameters():
            return resolve(self._name, next((p.device for p in parameters if p.is_cuda), "cpu"))
        # Another framework may be on a GPU while PyTorch is not.
        on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        return resolve(self._name, None if on_gpu else "cpu")

    def _move_to(self, index: int, take_from_cpu: bool = False) -> None:
        memory, parameters = self._memory_on(index), self._parameters()
        takes = take_from_cpu and self._model is not None and any(map(memory.is_on_host, parameters))
        if parameters and not takes and all(p.device != memory.device for p in parameters):
            raise ValueError(
                f"{self._name}: the weights are on {parameters[0].device}, but device is {memory.device}"
            )
        memory.read_capacity()
        self._drop_state()
        self._registry = registry = self._open_registry(memory)
        if self._has_state and index != CPU and not memory.only_measures:
            (watching := Subscription()).add_movable_storages(registry.state_storages)
            self._stop_watching_addresses = weakref.finalize(self, uninterrupted(watching.cancel))
        if self._model is not None:
            self._weights = WeightHooks(registry, self._model)
        self._packer = Packer(registry, self._has_state, self._weights.note_saved if self._weights else None)
        if takes and self._model is not None:
            registry.take_from_cpu(parameters, _core.Kind.WEIGHTS)
            registry.take_from_cpu([p.grad for p in parameters], _core.Kind.GRADIENTS)
            registry.adopt_gradients(parameters)
            _move_the_rest(self._model, memory.device)
        for hooks in map(self._hook_updates, self._optimizers()):
            if takes:
                hooks.take_from_cpu()

    def _drop_state(self) -> None:
        for hooks in self._update_hooks():
            hooks.remove()
        if self._registry:
            self._registry.release_state()
        if self._stop_watching_addresses:
            self._stop_watching_addresses()
        self._weights, self._updates = None, []

    @entry
    def start(self) -> None:
        """Begin a step in this thread."""
        self._require_open()
        if getattr(_this_thread, "scheduler", None) or (self._swapper and self._swapper.in_step):
            raise RuntimeError(f"{self._name}: a step is already running; `with` blocks cannot be nested")
        index = self._choose_device()
        if not self._registry or index != self._registry.memory.index:
            self._move_to(index)
        assert self._registry
        memory = self._registry.memory
        if self._has_state:
            memory.refuse_capture()
        memory.read_capacity()
        self._adopt()
        try:
            # An op that is timed inside a graph could not be read until a replay.
            self._registry.swapper.begin_step(with_empty_op=not memory.is_capturing())
            self._subscribe()
            self._hooks = self._hook_saved_tensors()
        except BaseException as error:
            self._end_step(type(error))
            raise
        _this_thread.scheduler = self

    def _end_step(self, error: type[BaseException] | None, request: int = 0) -> None:
        assert self._swapper
        try:
            self._swapper.end_step(error, request)
        finally:
            self._unsubscribe()

    @uninterrupted
    def stop(self) -> None:
        """End the step. Its graph can still be backpropagated."""
        self._stop(None)

    def _stop(self, error: type[BaseException] | None, request: int = 0) -> None:
        if getattr(_this_thread, "scheduler", None) is not self:
            raise RuntimeError(f"{self._name}.stop: this thread has not started a step")
        assert self._packer
        try:
            _this_thread.scheduler = None
            if self._hooks:
                self._hooks.remove(has_failed=error is not None)
        finally:
            self._end_step(error, request)
        if error is None and self._packer.other_device and not self._packer.saw_own_device:
            warnings.warn(
                f"{self._name}: the step saved its tensors on {self._packer.other_device}, where this "
                "scheduler manages nothing. Pass that as device=",
                stacklevel=3,
            )

    def _report_of(self, swapper: _core.Swapper, step: _core.Step) -> Report:
        report = super()._report_of(swapper, step)
        # Checkpointing does nothing for weights.
        return dataclasses.replace(report, _forward_ms=0) if self._model is not None else report

    @uninterrupted
    def close(self) -> None:
        """Bring everything back to the device, whatever the budget, and give up the host memory or file.

        Weights and state stay where they are if the program shares their memory, or the GPU has no room.
        """
        try:
            super().close()
        finally:
            if self._closed:  # even if a warning has been turned into an error
                self._hand_over()

    @entry
    def __enter__(self) -> "Self":
        self.start()
        return self

    @uninterrupted
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: object
    ) -> None:
        self._stop(kind, failed_request(error))
