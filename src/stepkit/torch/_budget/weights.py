"""Gives a model's weights and gradients to the engine, and says when a gradient is about to be used."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import private
from .._compat.events import Subscription
from .memory import State, is_plain
from .modules import read_directly, refuse_wrappers, wrapper_refusal


class WeightHooks:
    """The native step calls it, and itself says when weights are used. It leaves nothing on the model."""

    def __init__(self, state: State, model: nn.Module) -> None:
        self._state, self._model = state, model
        # By the id of each parameter that has our gradient hooks: whether the program has its own on it.
        self._hooked: dict[int, bool] = {}
        self._gradients_get_held = False  # as by a collective that a hook starts
        self._last_accumulated: Tensor | None = None  # a parameter
        # By a parameter's id: its incoming gradient's address, and how many tensors autograd has there.
        self._incoming: dict[int, tuple[int, int]] = {}
        self._gradient_hooks = Subscription()

    def adopt(self) -> None:
        refuse_wrappers(self._state.memory.caller, self._model)
        parameters = list(self._model.parameters())
        self._state.adopt(parameters, _core.Kind.WEIGHTS)
        self._state.adopt_gradients(parameters)
        scripted = (module for module in self._model.modules() if isinstance(module, torch.jit.ScriptModule))
        self._state.memory.script_modules = Counter(
            id(p) for module in scripted for p in module.parameters(recurse=False)
        )

    def prepare_for_holders(self, tensors: Iterable[Any], harmless_tensors: int = 0) -> None:
        """Evicts them, so that the program takes hold of host copies. The step can go on if that fails."""
        with contextlib.suppress(OSError, MemoryError):
            self._state.prepare_for_holders(tensors, harmless_tensors)

    def read_directly(self, module: nn.Module) -> list[Any]:
        refusal = wrapper_refusal(self._state.memory.caller, module)
        if refusal and any(map(self._state.knows, module.parameters())):
            raise RuntimeError(refusal)
        return list(read_directly(module))

    def end_backward(self) -> None:
        self.unhook_gradients()
        self._state.lock((), 0, False, False)
        if self._state.memory.watch:
            # Clipping may come next, and needs the same room for host copies as an update.
            self._state.swapper.before_update(0, 0)

    @uninterrupted
    def hook_gradients(self, outputs: object) -> None:
        accumulated = _core.outside_compiler(self._after_accumulation)
        for node in _core.accumulators_below(outputs):
            p: Any = getattr(node, "variable", None)
            if self._state.knows(p) and p.requires_grad and id(p) not in self._hooked:
                self._state.memory.note_accumulator(node)
                self._gradient_hooks.add_handle(handle := p.register_post_accumulate_grad_hook(accumulated))
                self._hooked[id(p)] = private.run_first_after_accumulation(p, handle)
                before = _core.outside_compiler(functools.partial(self._before_accumulation, p))
                self._gradient_hooks.add_handle(p.register_hook(before))

    @uninterrupted
    def unhook_gradients(self) -> None:
        self._gradient_hooks.cancel()
        self._hooked, self._incoming, self._last_accumulated = {}, {}, None

    def _lock_gradient(self, parameter: Tensor) -> None:
        self._state.adopt_gradients([parameter])
        self._state.lock([parameter.grad], 0, True, True)

    def _expects_holder(self, parameter: Tensor) -> bool:
        return self._gradients_get_held or self._hooked.get(id(parameter), False)

    def _before_accumulation(self, parameter: Tensor, incoming: Tensor | None) -> None:
        if self._last_accumulated is not None and not self._gradients_get_held:
            self._gradients_get_held = self._state.is_held(self._last_accumulated.grad)
        if parameter.grad is not None:
            self._lock_gradient(parameter)
        elif self._expects_holder(parameter) and type(incoming) is Tensor and is_plain(incoming):
            # Autograd may keep this memory as the gradient. Its own tensors on it die after the hooks.
            is_whole = incoming.untyped_storage().nbytes() == incoming.nbytes
            own_tensors = 1 + (private.base_of(incoming) is not None)
            self._incoming[id(parameter)] = incoming.data_ptr(), own_tensors if is_whole else 0

    def _after_accumulation(self, parameter: Tensor) -> None:
        """It runs before the program's hooks. Gradients that those take hold of would fill the device."""
        self._lock_gradient(parameter)
        self._state.lock((), 0, False, True)
        self._last_accumulated, gradient = parameter, parameter.grad
        address, own_tensors = self._incoming.pop(id(parameter), (0, 0))
        if gradient is not None and self._expects_holder(parameter) and self._state.knows(gradient):
            self.prepare_for_holders([gradient], own_tensors if gradient.data_ptr() == address else 0)
