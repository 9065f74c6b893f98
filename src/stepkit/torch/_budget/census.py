"""Finds out what a step's memory is: the kind of each tensor, and the layer that saved it."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import _core
from ..._interrupts import uninterrupted
from ...swap._breakdown import OUTSIDE_MODULES
from .._compat import patches, private, sharding
from .._compat.events import Subscription
from .memory import Registry, is_plain
from .recomputer import Recomputer
from .refusal import LargestTensors, Place, explanation
from .saved import Packer, Saved, SavedShard, Swappable

_NO_LAYER = 0
_Kind = _core.Kind


def _tensors_in(value: object) -> Iterator[object]:
    """The candidates among a module's inputs or outputs, one level deep."""
    if isinstance(value, dict):
        return iter(dict.values(value))
    return iter(value if isinstance(value, (tuple, list)) else [value])


class Census:
    """A subscriber to step events. A *layer* here is the id of a module.

    The engine knows the kinds of the tensors that it moves. This notes the others, and has the allocator
    count those that are older than itself. It also tells a recomputer where the step is.
    """

    def __init__(
        self, registry: Registry, model: nn.Module | None, has_all_state: bool, recomputer: Recomputer | None
    ) -> None:
        """It `has_all_state` if the engine is given every model and optimizer that it can move."""
        self._recomputer = recomputer
        self._has_all_state = has_all_state
        self._registry, self._memory, self._model = registry, registry.memory, model
        self._unmanaged = registry.swapper.unmanaged
        self._saved_by = _core.Ledger()  # the saved tensors' handles, with a layer for an account
        self._events, self._gradient_hooks = Subscription(), Subscription()
        self._largest = LargestTensors(least=registry.budget // 64)
        self._start_step()

    def _start_step(self) -> None:
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._names: dict[int, str] = {}
        self._classes: Counter[str] = Counter()  # of the outermost modules
        self._has_model = False
        self._calls: dict[int, nn.Module] = {}  # the running ones, by number
        self._passes: list[int] = []
        self._phase = "before forward"
        self._left = self._restored = _NO_LAYER  # the latest layers to return, and to get a saved tensor back
        self._restoring: int | None = None
        self._largest.clear()
        self._saved_by.take_peaks()

    def begin_step(self, optimizers: Iterable[Any]) -> None:
        self._start_step()
        if self._model is not None:
            self._see_module(self._model)
        for optimizer in optimizers:
            self._see_optimizer(optimizer)

    def subscribe(self) -> None:
        self._events.add(_core.PythonSubscriber(self), patches.MODULE_CALL, patches.BACKWARD)
        if self._recomputer or not self._has_all_state:
            before = self._recomputer.before_update if self._recomputer else lambda update: None
            self._events.add_updates(None, before, None if self._has_all_state else self._after_update)

    def unsubscribe(self) -> None:
        self._events.cancel()
        self._gradient_hooks.cancel()
        self._calls, self._passes, self._phase = {}, [], "outside a step"

    def _storage_of(self, tensor: Any) -> torch.UntypedStorage | None:
        """None unless it is an ordinary tensor of this device, or a DTensor with such a shard."""
        if type(tensor) is not Tensor:
            tensor = sharding.local(tensor)
        if (
            type(tensor) in (Tensor, nn.Parameter)
            and tensor.device == self._memory.device
            and is_plain(tensor)
        ):
            return tensor.untyped_storage()  # type: ignore[no-any-return]
        return None

    def _see(self, tensors: Iterable[Any], kind: _core.Kind | None) -> None:
        for tensor in tensors:
            if self._registry.knows(tensor) or (storage := self._storage_of(tensor)) is None:
                continue
            if not self._registry.find_state(storage):
                self._memory.count(storage)
                if kind is not None:
                    self._unmanaged.enter(storage, storage.nbytes(), kind)

    def _see_parameters(self, parameters: Iterable[Any]) -> None:
        leaves = [p for p in parameters if isinstance(p, Tensor) and p.is_leaf]
        self._see(leaves, _Kind.WEIGHTS)
        self._see((p.grad for p in leaves), _Kind.GRADIENTS)

    def _see_module(self, module: nn.Module) -> None:
        """The first model's layers are named as by `named_modules`. Other names begin with a class."""
        parameters = dict(module.named_parameters())
        self._see_parameters(parameters.values())
        self._see(module.buffers(), None)
        prefix, is_a_model = "", bool(parameters) or module is self._model
        if self._has_model or not is_a_model:
            self._classes[kind := type(module).__name__] += 1
            prefix = f"{kind}#{self._classes[kind]}" if self._classes[kind] > 1 else kind
        self._has_model |= is_a_model
        for name, part in module.named_modules(prefix=prefix):
            self._names.setdefault(id(part), name)
        for name, parameter in parameters.items():
            if self._storage_of(parameter) is not None:
                self._largest.note_weight(parameter, f"{prefix}.{name}" if prefix else name)

    def _see_optimizer(self, optimizer: Any) -> None:
        self._see_parameters(p for group in optimizer.param_groups for p in group["params"])
        states = (own for own in optimizer.state.values() if isinstance(own, dict))
        self._see((value for own in states for value in own.values()), _Kind.OPTIMIZER)

    def _is_in_this_step(self) -> bool:
        """On a GPU, backward runs in autograd's threads. Tracing and forked children do not count."""
        if self._memory.is_ignored() or os.getpid() != self._process:
            return False
        return threading.get_ident() == self._thread or bool(self._passes and private.graph_task_id() >= 0)

    def enter_module(self, number: int, module: nn.Module) -> bool:
        if not self._is_in_this_step():
            return False
        if id(module) not in self._names:
            self._see_module(module)
        if not self._passes:
            self._phase = "in forward"
        self._calls[number] = module
        self._left = _NO_LAYER
        if (recomputer := self._recomputer) and recomputer.is_on:
            recomputer.enter_module(number, module)
        return True

    def leave_module(self, output: object) -> None:
        number, module = self._calls.popitem()
        if (recomputer := self._recomputer) and recomputer.is_on:
            recomputer.leave_module(number)
        self._left = id(module)
        for tensor in _tensors_in(output):
            if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            if tensor.nbytes >= self._largest.smallest and (storage := self._storage_of(tensor)) is not None:
                self._largest.note_output(tensor, storage, module)

    def abandon(self, number: int) -> None:
        self._calls.pop(number, None)
        self._passes = [other for other in self._passes if other != number]
        if self._recomputer and self._recomputer.is_on:
            self._recomputer.leave_module(number)

    def before_state_dict(self, module: nn.Module) -> None:
        pass

    def begin_backward(self, number: int, outputs: object) -> bool:
        if not self._is_in_this_step():
            return False
        self._passes.append(number)
        self._phase = "in backward"
        if self._recomputer and self._recomputer.is_on and len(self._passes) == 1:
            self._recomputer.begin_backward()
        if self._model is None:
            self._hook_gradients(
                [getattr(node, "variable", None) for node in _core.accumulators_below(outputs)]
            )
        return True

    def end_backward(self, result: object) -> None:
        self._passes.pop()
        if not self._passes:
            self._phase = "after backward"
            self._unhook_gradients()
            if self._recomputer and self._recomputer.is_on:
                self._recomputer.end_backward()

    @uninterrupted
    def _hook_gradients(self, leaves: list[Any]) -> None:
        see = _core.outside_compiler(lambda leaf: self._see([leaf.grad], _Kind.GRADIENTS))
        distinct: dict[int, Any] = {
            id(p): p for p in leaves if isinstance(p, nn.Parameter) and p.requires_grad
        }
        for leaf in distinct.values():
            if (storage := self._storage_of(leaf.grad)) is not None and self._unmanaged.has(storage):
                continue  # backward adds to it in place
            self._gradient_hooks.add_handle(leaf.register_post_accumulate_grad_hook(see))

    @uninterrupted
    def _unhook_gradients(self) -> None:
        self._gradient_hooks.cancel()

    def _after_update(self, optimizer: Any) -> None:
        if self._is_in_this_step():
            self._see_optimizer(optimizer)

    def _layer(self) -> int:
        return id(next(reversed(self._calls.values()))) if self._calls else _NO_LAYER

    def pack(self, packer: Packer, tensor: Tensor) -> tuple[Saved, int]:
        packed = self._pack(packer, tensor)
        if (recomputer := self._recomputer) and (recomputer.is_on or recomputer.is_undecided):
            recomputer.note_saved(tensor, packed[0], self._calls)
        return packed

    def _pack(self, packer: Packer, tensor: Tensor) -> tuple[Saved, int]:
        layer, storage = self._layer(), self._storage_of(tensor)
        if storage is None or self._unmanaged.has(storage) or self._registry.find_state(storage):
            return packer.pack(tensor), layer
        # Memory that PyTorch does not own, such as a view of a mapped dataset, is not its tensors' memory.
        if storage.resizable():
            self._memory.count(storage)
            self._largest.note_saved(tensor, storage, layer)
        saved = packer.pack(tensor)
        movable = saved.shard if isinstance(saved, SavedShard) else saved
        if isinstance(movable, Swappable) and not self._saved_by.has(movable.handle):
            self._saved_by.enter(movable.handle, storage.nbytes(), layer)
        return saved, layer

    def unpack(self, packed: tuple[Saved, int]) -> Tensor:
        saved, self._restoring = packed
        try:
            tensor = saved.unpack()
            if self._recomputer and self._recomputer.is_on:
                self._recomputer.note_restored(saved, tensor)
            return tensor
        finally:
            self._restored, self._restoring = packed[1], None

    def take_saved_by_layer(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for layer, size in self._saved_by.take_peaks().items():
            name = self._names.get(layer, OUTSIDE_MODULES)
            totals[name] = totals.get(name, 0) + size
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def explain(self, needed: int, op_has_ended: bool) -> str:
        """In backward an op begins with its layer's unpacking; in forward it ends with its layer's save."""
        if self._passes and not self._calls:
            layer = self._restored if op_has_ended or self._restoring is None else self._restoring
            place = Place(self._phase, layer, _NO_LAYER)
        else:
            place = Place(
                self._phase, self._layer(), self._left if self._phase == "in forward" else _NO_LAYER
            )
        unmovable = {
            kind: self._unmanaged.total(kind) for kind in (_Kind.WEIGHTS, _Kind.GRADIENTS, _Kind.OPTIMIZER)
        }
        return explanation(
            needed, place, self._largest, self._names, None if self._has_all_state else unmovable
        )
