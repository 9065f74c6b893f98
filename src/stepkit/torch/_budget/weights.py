"""Gives a model's weights and gradients to the engine, and says when a gradient is about to be used."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import private
from .._compat.events import Subscription
from .._compat.members import all_modules, all_parameters
from .casts import Casts
from .memory import State, is_plain
from .modules import StepParts, held_by_ddp, read_directly, refuse_wrappers, wrapper_refusal
from .stored import extras_of, has_subclass_weight, is_subclass, tensors_under

# Autocast's casts are moved only if together they could exceed the budget divided by this.
_PARTS_FOR_CASTS = 16


def take_model_from_cpu(state: State, model: nn.Module) -> None:
    """Replaces `model.to`, which would put the whole model on the GPU and flatten RNNs' weights there."""
    device = state.memory.device
    for module in all_modules(model):
        if has_subclass_weight(module):  # the subclass's own `to` moves or quantises it
            private.convert_own_tensors(module, lambda tensor: tensor.to(device))
            state.adopt([*all_parameters(module, recurse=False), *extras_of(module)], _core.Kind.WEIGHTS)
            state.evict()
    parameters = list(all_parameters(model))
    extras = [each for module in all_modules(model) for each in extras_of(module)]
    state.take_from_cpu([*parameters, *extras], _core.Kind.WEIGHTS)
    state.take_from_cpu([p.grad for p in parameters], _core.Kind.GRADIENTS)
    state.adopt_gradients(parameters)
    for module in all_modules(model):
        for name, buffer in nn.Module.named_buffers(module, recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))
    for parameter in parameters:
        for tensor in (parameter, parameter.grad):
            if tensor is not None and tensor.device != device:
                tensor.data = tensor.data.to(device)


def _custom_nodes(output: object, first_node: int) -> Iterator[Any]:
    """The nodes of custom Functions that a call has made, given the number of its first node."""
    waiting = [private.node_of(each) for each in private.leaves_of(output) if isinstance(each, Tensor)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) and node not in seen and private.node_number(node) >= first_node:
            seen.add(node)
            waiting += [below for below, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield node


class WeightHooks:
    """Adopts a model's state for the native `Step`, which locks weights itself. Nothing is put on the model.

    `after_call` follows each call of a *special* layer: one with tensors to move besides its parameters.
    """

    def __init__(self, state: State, model: nn.Module) -> None:
        self._state, self._model = state, model
        self.special_layers: set[int] = set()
        self.moves_casts = False
        self._casts = Casts(state)
        self._outer_ddp = weakref.WeakSet[nn.Module]()  # DDP wrappers that were seen around the model
        # By the id of each parameter that has our gradient hooks: whether the program has its own on it.
        self._hooked: dict[int, bool] = {}
        self.reused: dict[int, int] = {}  # by id, the bytes of each weight that gets several gradients to sum
        self._gradients_get_held = False  # as by a collective that a hook starts
        self._last_accumulated: Tensor | None = None  # a parameter
        # By a parameter's id: its incoming gradient's address, and how many tensors autograd has there.
        self._incoming: dict[int, tuple[int, int]] = {}
        self._gradient_hooks = Subscription()

    def adopt(self) -> None:
        modules = list(all_modules(self._model))
        # This runs at every step, so each class is judged only once.
        unusual_kinds = {kind for kind in set(map(type, modules)) if not StepParts.is_ordinary_type(kind)}
        unusual = [each for each in modules if type(each) in unusual_kinds]
        refuse_wrappers(self._state.memory.caller, unusual)
        held = {id(p): p for each in (*unusual, *self._outer_ddp) for p in held_by_ddp(each)}
        self._let_go_of(held.values())
        weights = {
            id(p): p for each in modules for p in private.own_parameters(each).values() if p is not None
        }
        with private.without_modes():
            # Within `functional_call`, a module may have computed tensors in place of its parameters.
            parameters = [p for key, p in weights.items() if key not in held and p.is_leaf]
            owners = (
                modules if any(map(is_subclass, weights.values())) else filter(private.own_buffers, modules)
            )
            extras = {id(each): found for each in owners if (found := extras_of(each))}
            self._state.adopt(parameters, _core.Kind.WEIGHTS)
            self._state.adopt([each for found in extras.values() for each in found], _core.Kind.WEIGHTS)
            self._state.adopt_gradients(parameters)
            cast_bytes = sum(2 * p.numel() for p in parameters if p.requires_grad and self._state.knows(p))
        self.special_layers = set(extras)
        self.moves_casts = cast_bytes > self._state.budget // _PARTS_FOR_CASTS
        scripted = (module for module in unusual if isinstance(module, torch.jit.ScriptModule))
        self._state.memory.script_modules = Counter(
            id(p) for module in scripted for p in all_parameters(module, recurse=False)
        )

    def adopt_if_added(self, module: nn.Module) -> None:
        """Adopts the model again if this is a layer that the program has put into it during the step."""
        is_new = not all(map(self._state.knows, all_parameters(module)))
        if is_new and any(each is module for each in all_modules(self._model)):
            self.adopt()

    def adopt_gradients(self) -> None:
        self._state.adopt_gradients(filter(self._state.knows, all_parameters(self._model)))

    def _let_go_of(self, parameters: Iterable[Tensor]) -> None:
        for parameter in filter(self._state.knows, parameters):
            self._state.forget(parameter)

    def prepare_for_holders(self, tensors: Iterable[Any], harmless_tensors: int = 0) -> None:
        """Evicts tensors that the program is about to hold, so that it holds host copies, unless the step has
        room for them. The step can go on if that fails.
        """
        with contextlib.suppress(OSError, MemoryError):
            self._state.prepare_for_holders(tensors, harmless_tensors)

    def read_directly(self, module: nn.Module) -> list[Any]:
        refusal = wrapper_refusal(self._state.memory.caller, module)
        if refusal and any(map(self._state.knows, all_parameters(module))):
            raise RuntimeError(refusal)
        if held := held_by_ddp(module):
            self._outer_ddp.add(module)
            self._let_go_of(held)
        weights = read_directly(module)
        return [*self._casts.of(weights), *weights]

    def adopt_saved_cast(self, cast: Tensor) -> None:
        if StepParts.is_cast_weight(cast):
            self._casts.adopt_saved(cast)

    def adopt_views_in(self, value: object) -> list[Tensor]:
        """Returns the tensors in `value` that share a weight's memory, and makes them move with it."""
        found = [each for each in tensors_under(value) if is_plain(each)]
        views = [each for each in found if self._state.knows(each.untyped_storage())]
        for view in views:
            if not self._state.knows(view) and self._state.adopt_view(view):
                base = private.base_of(view)
                if base is not None and (self._state.knows(base) or self._state.adopt_view(base)):
                    self._state.memory.note_view(view, base)
        return list(filter(self._state.knows, views))

    def after_call(self, module: nn.Module, output: object, first_node: int, step: _core.Step) -> None:
        """Adopts the layer's casts, and hooks its custom Functions to fetch their weights in backward. A
        quantised layer's Function keeps its weight on `ctx`, where our saved-tensor hooks do not see it.
        """
        if self.moves_casts:
            self._casts.adopt_unsaved(read_directly(module))
        if not (has_subclass_weight(module) or self._state.has_views_of_locked()):
            return
        for node in _custom_nodes(output, first_node):
            if "stepkit" not in node.metadata and (views := self.adopt_views_in(vars(node))):
                weights = [*views, *(extras_of(module) if has_subclass_weight(module) else ())]
                fetch = _core.outside_compiler(lambda gradients, weights=weights: step.fetch(weights))
                node.metadata["stepkit"] = node.register_prehook(fetch)

    def end_backward(self) -> None:
        self.unhook_gradients()
        self._state.lock((), 0, False, False)
        if self._state.memory.counter:
            # Clipping may come next, and needs the same room for host copies as an update.
            self._state.swapper.before_update(0, 0)

    @uninterrupted
    def hook_gradients(self, outputs: object) -> None:
        accumulated, self.reused = _core.outside_compiler(self._after_accumulation), {}
        for node in _core.accumulators_below(outputs):
            p: Any = getattr(node, "variable", None)
            if id(p) in self._hooked:
                self.reused[id(p)] = p.numel() * p.element_size()
            elif self._state.knows(p) and p.requires_grad:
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
        """Runs before the program's hooks, to evict a gradient that they would hold on the device."""
        self._lock_gradient(parameter)
        self._state.lock((), 0, False, True)
        self._last_accumulated, gradient = parameter, parameter.grad
        address, own_tensors = self._incoming.pop(id(parameter), (0, 0))
        if gradient is not None and self._expects_holder(parameter) and self._state.knows(gradient):
            self.prepare_for_holders([gradient], own_tensors if gradient.data_ptr() == address else 0)
