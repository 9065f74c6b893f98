"""Finds out what a step's memory is: the kind of each tensor, and the layer that saved it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _core
from ..._interrupts import uninterrupted
from ...swap._breakdown import OUTSIDE_MODULES
from .._compat import sharding
from .._compat.events import Subscription
from .memory import State, is_plain
from .refusal import LargestTensors, Place, explanation
from .stored import extras_of, is_wrapper

_Kind = _core.Kind


class StepFigures(NamedTuple):
    """What a report needs of a step, besides the engine's record."""

    saved_by_layer: dict[int, int]
    names: dict[int, str]
    reserved_bytes: int
    approximations: tuple[str, ...] = ()

    def peak_by_name(self) -> dict[str, int]:
        totals = Counter[str]()
        for layer in dict.fromkeys([*self.names, *self.saved_by_layer]):  # equal ones keep the model's order
            totals[self.names.get(layer, OUTSIDE_MODULES)] += self.saved_by_layer.get(layer, 0)
        return dict((+totals).most_common())


def tensors_in(value: object) -> Iterable[object]:
    """The candidates among a module's outputs, one level deep."""
    if isinstance(value, dict):
        return dict.values(value)
    return value if isinstance(value, (tuple, list)) else [value]


class MemoryAccounting:
    """The native step calls it. A *layer* here is the id of a module.

    The engine knows the kinds of the tensors that it moves. This notes the others, and has the allocator
    count those that are older than itself. A step that repeats an earlier one keeps what that one found.
    """

    def __init__(
        self, state: State, step: _core.Step, model: nn.Module | None, has_all_state: bool, exact: bool | None
    ) -> None:
        """It `has_all_state` if the engine is given every model and optimizer that it can move."""
        self._state, self._memory, self._step, self._model = state, state.memory, step, model
        self._has_all_state, self._exact = has_all_state, exact
        self._unmanaged = state.swapper.unmanaged
        self._gradient_hooks = Subscription()
        self._largest = LargestTensors(least=state.budget // 64)
        self.names: dict[int, str] = {}  # by layer
        self._classes: Counter[str] = Counter()  # of the outermost modules
        self._has_model = False

    def begin_step(self, optimizers: Iterable[Any]) -> None:
        self._classes.clear()
        self._largest.forget_activations()
        self._step.smallest_noted = self._largest.smallest
        if self._state.swapper.expects_repeat():
            return
        self.names, self._has_model, self._largest.weight = {}, False, None
        if self._model is not None:
            self.see_module(self._model)
        for optimizer in optimizers:
            self._see_optimizer(optimizer)

    def end_step(self) -> StepFigures:
        self._gradient_hooks.cancel()
        return StepFigures(self._step.saved_by_layer(), self.names, self._memory.reserved())

    def _storage_of(self, tensor: Any) -> torch.UntypedStorage | None:
        """None unless it is an ordinary tensor of this device, or a DTensor with such a shard."""
        if type(tensor) is not Tensor:
            tensor = sharding.local(tensor)
        if (
            isinstance(tensor, Tensor)
            and not (is_wrapper(tensor) or nn.parameter.is_lazy(tensor))
            and tensor.device == self._memory.device
            and is_plain(tensor)
        ):
            return tensor.untyped_storage()  # type: ignore[no-any-return]
        return None

    def _see(self, tensors: Iterable[Any], kind: _core.Kind | None) -> None:
        for tensor in tensors if self._memory.usage else ():
            if self._state.knows(tensor) or (storage := self._storage_of(tensor)) is None:
                continue
            if not self._state.knows(storage):
                self._memory.count(storage)
                if kind is not None:
                    self._unmanaged.enter(storage, storage.nbytes(), kind)

    def _see_parameters(self, parameters: Iterable[Any]) -> None:
        leaves = [p for p in parameters if isinstance(p, Tensor) and p.is_leaf]
        self._see(leaves, _Kind.WEIGHTS)
        self._see((p.grad for p in leaves), _Kind.GRADIENTS)

    def see_module(self, module: nn.Module) -> None:
        """The first model's layers are named as by `named_modules`. Other names begin with a class."""
        parameters = dict(module.named_parameters())
        self._see_parameters(parameters.values())
        self._see((each for part in module.modules() for each in extras_of(part)), _Kind.WEIGHTS)
        self._see(module.buffers(), None)
        prefix, is_a_model = "", bool(parameters) or module is self._model
        if self._has_model or not is_a_model:
            self._classes[kind := type(module).__name__] += 1
            prefix = f"{kind}#{self._classes[kind]}" if self._classes[kind] > 1 else kind
        self._has_model |= is_a_model
        for name, part in module.named_modules(prefix=prefix):
            self.names.setdefault(id(part), name)
        for name, parameter in parameters.items():
            if self._storage_of(parameter) is not None:
                self._largest.note_weight(parameter, f"{prefix}.{name}" if prefix else name)

    def _see_optimizer(self, optimizer: Any) -> None:
        self._see_parameters(p for group in optimizer.param_groups for p in group["params"])
        states = (own for own in optimizer.state.values() if isinstance(own, dict))
        self._see((value for own in states for value in own.values()), _Kind.OPTIMIZER)

    def note_saved(self, tensor: Tensor, layer: int) -> None:
        if is_plain(tensor):
            self._largest.note_saved(tensor, tensor.untyped_storage(), layer)
        self._step.smallest_noted = self._largest.smallest

    def note_output(self, output: object, module: nn.Module) -> None:
        for tensor in tensors_in(output):
            if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            if tensor.nbytes >= self._largest.smallest and (storage := self._storage_of(tensor)) is not None:
                self._largest.note_output(tensor, storage, module)

    @uninterrupted
    def hook_gradients(self, outputs: object) -> None:
        accumulators = _core.accumulators_below(outputs) if self._memory.usage else ()
        leaves = (getattr(node, "variable", None) for node in accumulators)
        see = _core.outside_compiler(lambda leaf: self._see([leaf.grad], _Kind.GRADIENTS))
        distinct: dict[int, Any] = {
            id(p): p for p in leaves if isinstance(p, nn.Parameter) and p.requires_grad
        }
        for leaf in distinct.values():
            if (storage := self._storage_of(leaf.grad)) is not None and self._unmanaged.has(storage):
                continue  # backward adds to it in place
            self._gradient_hooks.add_handle(leaf.register_post_accumulate_grad_hook(see))

    @uninterrupted
    def end_backward(self) -> None:
        self._gradient_hooks.cancel()

    def after_update(self, optimizer: Any) -> None:
        if not self._state.swapper.is_following and self._step.is_here():
            self._see_optimizer(optimizer)

    def explain(self, needed: int, op_has_ended: bool) -> str:
        place = Place(*self._step.place(op_has_ended))
        kinds = _Kind.WEIGHTS, _Kind.GRADIENTS, _Kind.OPTIMIZER
        can_pass_more = self._memory.usage and not self._has_all_state
        unmovable = {kind: self._unmanaged.total(kind) for kind in kinds} if can_pass_more else None
        return explanation(needed, place, self._largest, self.names, unmovable, self._exact)
