"""Keeps a script within a GPU's budget outside its steps, where it builds, loads and moves models.

Each weight is given to the engine as it arrives, and the engine evicts earlier ones to make room. A
checkpoint that is loaded whole stays on the host.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from ... import _core
from ..._imports import after_import
from .._compat import loaders, private
from .._compat.events import Subscription
from .loading import PARTS_BEFORE_FIRST_STEP, unless_compiling
from .memory import State
from .stored import extras_of, unwrapped

# A weight smaller than the budget divided by this is not given to the engine as it loads. DDP may later hold
# it in place, and if it were on the host then, it would stay there and be slow.
_PARTS_OF_SMALL_WEIGHT = 1024


class GpuLoading:
    def __init__(self, state_on: Callable[[torch.device], State | None]) -> None:
        """`state_on` gives the engine's state on a GPU, or None if nothing may be moved there now."""
        self._state_on, self._is_closed = state_on, False
        self._events = Subscription()
        for register in (
            register_module_parameter_registration_hook,
            register_module_buffer_registration_hook,
        ):
            self._events.add_handle(register(unless_compiling(self._on_registration)))
        self._events.add_listener(loaders.CONVERSION, lambda _, module: self._adopt_module(module))
        loaders.restore_first(self._restore)
        self._adopt_loaded = unless_compiling(self._adopt_module)
        self._replace("safetensors.torch", "load_file", self._load_file)
        self._replace("accelerate.utils.modeling", "set_module_tensor_to_device", self._set_module_tensor)
        for module, name in loaders.ALLOCATOR_WARM_UPS:
            self._replace(module, name, self._skip_warm_up)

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

    def _state_for(self, location: object) -> State | None:
        """The state on the GPU that a loader's `device` names, perhaps by number; None for other devices."""
        name = f"cuda:{location}" if isinstance(location, int) else str(location)
        return self._state_on(torch.device(name)) if name.startswith("cuda") and not self._is_closed else None

    @staticmethod
    def _leave_on_host(state: State, loaded: Tensor) -> bool:
        """Once the GPU's share for loading is full, turns a CPU tensor into a GPU tensor whose memory is a
        host copy. Returns whether the tensor is now the engine's.
        """
        usage = state.memory.usage
        if usage and usage()[0] + loaded.nbytes > state.budget // PARTS_BEFORE_FIRST_STEP:
            state.take_from_cpu([loaded], _core.Kind.WEIGHTS)
        return state.knows(loaded)

    def _restore(self, storage: UntypedStorage, location: str) -> UntypedStorage | None:
        """Places a storage for `torch.load`, which holds all until it returns. None leaves it to PyTorch."""
        if not (state := self._state_for(location)):
            return None
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return whole.untyped_storage() if self._leave_on_host(state, whole) else None

    def _replace(self, module: str, name: str, instead: Callable[..., Any]) -> None:
        """Until `close`, calls of `module.name` go to `instead`, whose first argument is the original."""

        def patch() -> None:
            if not (found := getattr(sys.modules[module], name, None)):
                return

            @functools.wraps(found)
            def call(*args: Any, **kwargs: Any) -> Any:
                return found(*args, **kwargs) if self._is_closed else instead(found, *args, **kwargs)

            setattr(sys.modules[module], name, call)

        after_import(module, patch)

    def _load_file(self, found: Any, filename: object, device: object = "cpu", **options: Any) -> Any:
        if not (state := self._state_for(device)):
            return found(filename, device, **options)
        tensors = found(filename, "cpu", **options)
        for name, each in tensors.items():
            if not self._leave_on_host(state, each):
                tensors[name] = each.to(state.memory.device)
        return tensors

    def _set_module_tensor(
        self, found: Any, module: nn.Module, tensor_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        """accelerate assigns a weight without registering it."""
        result = found(module, tensor_name, *args, **kwargs)
        self._adopt_loaded(functools.reduce(getattr, tensor_name.split(".")[:-1], module))
        return result

    @staticmethod
    def _skip_warm_up(found: Any, *args: Any, **kwargs: Any) -> None:
        """Skips the warm-up in which a library given a `device_map` allocates the model's size on the GPU.
        Also turns off transformers' loading threads, which copy weights in faster than they can be evicted.
        """
        if torch.cuda.is_available():
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        else:
            found(*args, **kwargs)
