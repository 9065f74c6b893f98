"""Tells the swap engine when a model's weights and gradients are about to be used."""

import contextlib
import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import origins, patches, private
from .._compat.events import Subscription
from .memory import Registry, is_plain

# Each keeps its own pointers to the weights, or its own copies.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "DistributedDataParallel (DDP)"),
    ("torch.nn.parallel", "DataParallel", "DataParallel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "FullyShardedDataParallel (FSDP)"),
    ("torch.distributed.fsdp", "FSDPModule", "fully_shard (FSDP)"),
)


def _wrappers() -> dict[type, str]:
    return {getattr(sys.modules[at], name): text for at, name, text in _WRAPPERS if sys.modules.get(at)}


def _refusal(caller: str, module: nn.Module, wrappers: dict[type, str]) -> str:
    name = next(text for kind, text in wrappers.items() if isinstance(module, kind))
    return (
        f"{caller}: model= cannot be used with {name}, which manages the weights' memory itself. "
        "Leave model= out, to swap only activations and optimizer state"
    )


def has_wrapper(model: nn.Module) -> bool:
    kinds = tuple(_wrappers())
    return any(isinstance(module, kinds) for module in model.modules())


def refuse_wrappers(caller: str, model: nn.Module) -> None:
    kinds = tuple(wrappers := _wrappers())
    for module in model.modules():
        if isinstance(module, kinds):
            raise ValueError(_refusal(caller, module, wrappers))


def _read_directly(module: nn.Module) -> Iterator[Any]:
    """The parameters that a call is known to use without calling a child."""
    is_fused = isinstance(module, nn.TransformerEncoderLayer) and not (
        module.training or torch.is_grad_enabled()
    )
    if is_fused or isinstance(module, nn.MultiheadAttention) or private.is_compiled(module):
        yield from module.parameters()
        return
    yield from private.own_parameters(module).values()
    for child in private.children(module).values():
        if isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            yield from child.parameters()


class WeightHooks:
    """A subscriber to step events (see PythonSubscriber in csrc/torch). It leaves nothing on the model."""

    def __init__(self, registry: Registry, model: nn.Module) -> None:
        self._registry, self._model = registry, model
        # A position in forward is a module's id, and how many calls that module has made so far. These are
        # the ids of weights that were saved at a position without a call of their own module.
        self._learned: dict[tuple[int, int], dict[int, None]] = {}
        # The running module calls, by number, with their positions; and the running backward passes.
        self._calls: dict[int, tuple[int, int]] = {}
        self._passes: list[int] = []
        # By the id of each parameter that has our gradient hooks: whether the program has its own on it.
        self._hooked: dict[int, bool] = {}
        self._gradients_get_held = False  # as by a collective that a hook starts
        self._last_accumulated: Tensor | None = None  # a parameter
        # By a parameter's id: its incoming gradient's address, and how many tensors autograd has there.
        self._incoming: dict[int, tuple[int, int]] = {}
        self._events, self._gradient_hooks = Subscription(), Subscription()

    def adopt(self) -> None:
        refuse_wrappers(self._registry.memory.caller, self._model)
        parameters = list(self._model.parameters())
        self._registry.adopt(parameters, _core.Kind.WEIGHTS)
        self._registry.adopt_gradients(parameters)
        scripted = (module for module in self._model.modules() if isinstance(module, torch.jit.ScriptModule))
        self._registry.memory.script_modules = Counter(
            id(p) for module in scripted for p in module.parameters(recurse=False)
        )

    def subscribe(self) -> None:
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._wrappers = _wrappers()
        self._wrapper_types = tuple(self._wrappers)
        self._calls, self._passes = {}, []
        subscriber = _core.PythonSubscriber(self)
        self._events.add(subscriber, patches.MODULE_CALL, patches.BACKWARD, patches.STATE_DICT)

    def unsubscribe(self) -> None:
        self._events.cancel()
        self._unhook_gradients()

    def prepare_for_holders(self, tensors: Iterable[Any], harmless_tensors: int = 0) -> None:
        """Evicts them, so that the program takes hold of host copies. The step can go on if that fails."""
        with contextlib.suppress(OSError, MemoryError):
            self._registry.prepare_for_holders(tensors, harmless_tensors)

    def before_state_dict(self, module: nn.Module) -> None:
        if self._is_in_this_step():
            self.prepare_for_holders(private.own_parameters(module).values())

    def _is_in_this_step(self) -> bool:
        """On a GPU, backward runs in autograd's threads. Tracing and forked children do not count."""
        if self._registry.memory.is_ignored() or os.getpid() != self._process:
            return False
        return threading.get_ident() == self._thread or bool(self._passes and private.graph_task_id() >= 0)

    def _lock(self, tensors: Iterable[Any]) -> None:
        """Up to half of the budget is fetched; nothing while autograd would hold it until backward."""
        if origins.are_suspended():
            self.prepare_for_holders(tensors)
            tensors = ()
        self._registry.lock(tensors, self._registry.budget // 2, False, bool(self._passes))

    def _learned_at(self, position: tuple[int, int]) -> list[Tensor | None]:
        return list(map(self._registry.tensor, self._learned.get(position, ())))

    def note_saved(self, identity: int) -> None:
        if self._calls:
            self._learned.setdefault(next(reversed(self._calls.values())), {})[identity] = None

    def enter_module(self, number: int, module: nn.Module) -> bool:
        if not self._is_in_this_step():
            return False
        if isinstance(module, self._wrapper_types) and any(map(self._registry.knows, module.parameters())):
            raise RuntimeError(_refusal(self._registry.memory.caller, module, self._wrappers))
        if not self._calls:
            self._registry.memory.refuse_capture()
        self._calls[number] = position = id(module), 0
        self._lock([*_read_directly(module), *self._learned_at(position)])
        return True

    def leave_module(self, output: object) -> None:
        self._calls.popitem()
        if self._calls:
            caller, children = self._calls[number := next(reversed(self._calls))]
            self._calls[number] = position = caller, children + 1
            self._lock(self._learned_at(position))
        else:
            self._lock(())

    def abandon(self, number: int) -> None:
        """Ends a call or a pass whose beginning or end was cut short, at whichever point."""
        self._calls.pop(number, None)
        self._passes = [other for other in self._passes if other != number]
        if self._is_in_this_step() and not self._passes:
            self._unhook_gradients()
            if not self._calls:
                self._lock(())

    def begin_backward(self, number: int, outputs: object) -> bool:
        if not self._is_in_this_step():
            return False
        self._passes.append(number)
        self._hook_gradients(_core.accumulators_below(outputs))
        return True

    def end_backward(self, result: object) -> None:
        self._passes.pop()
        if not self._passes:
            self._unhook_gradients()
            self._lock(())
            if self._registry.memory.watch:
                # Clipping may come next, and needs the same room for host copies as an update.
                self._registry.swapper.before_update(0, 0)

    @uninterrupted
    def _hook_gradients(self, accumulators: list[Any]) -> None:
        accumulated = _core.outside_compiler(self._after_accumulation)
        for node in accumulators:
            p: Any = getattr(node, "variable", None)
            if self._registry.knows(p) and p.requires_grad and id(p) not in self._hooked:
                self._registry.memory.note_accumulator(node)
                self._gradient_hooks.add_handle(handle := p.register_post_accumulate_grad_hook(accumulated))
                self._hooked[id(p)] = private.run_first_after_accumulation(p, handle)
                before = _core.outside_compiler(functools.partial(self._before_accumulation, p))
                self._gradient_hooks.add_handle(p.register_hook(before))

    @uninterrupted
    def _unhook_gradients(self) -> None:
        self._gradient_hooks.cancel()
        self._hooked, self._incoming, self._last_accumulated = {}, {}, None

    def _lock_gradient(self, parameter: Tensor) -> None:
        self._registry.adopt_gradients([parameter])
        self._registry.lock([parameter.grad], 0, True, True)

    def _expects_holder(self, parameter: Tensor) -> bool:
        return self._gradients_get_held or self._hooked.get(id(parameter), False)

    def _before_accumulation(self, parameter: Tensor, incoming: Tensor | None) -> None:
        if self._last_accumulated is not None and not self._gradients_get_held:
            self._gradients_get_held = self._registry.is_held(self._last_accumulated.grad)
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
        self._lock(())
        self._last_accumulated, gradient = parameter, parameter.grad
        address, own_tensors = self._incoming.pop(id(parameter), (0, 0))
        if gradient is not None and self._expects_holder(parameter) and self._registry.knows(gradient):
            self.prepare_for_holders([gradient], own_tensors if gradient.data_ptr() == address else 0)
