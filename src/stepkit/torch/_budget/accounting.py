"""Finds out what a step's memory is: the kind of each tensor, and the layer that saved it."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ... import _core
from ..._interrupts import uninterrupted
from ...swap._breakdown import OUTSIDE_MODULES
from .._compat import private, roles, sharding
from .._compat.events import Subscription
from .._compat.members import all_buffers, all_modules, all_parameters
from .._compat.modes import CallMode
from .._search import kind_of, model_names
from .largest import LargestTensors
from .memory import State, is_plain
from .optimizer_state import state_tensors
from .stored import extras_of, is_wrapper

_Kind = _core.Kind
# These run layers or compiled code, which a torch function mode could change.
_UNHOOKED_NODES = ("Compiled", "Checkpoint")


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    return function(*args, **roles.complete(function, args, kwargs))


class StepFigures(NamedTuple):
    """What a report needs of a step, besides the engine's record."""

    saved_by_layer: dict[int, int]
    names: dict[int, str]
    reserved_bytes: int
    state_bytes: int = 0  # weights, gradients and optimizer state, on the device or not
    batch: int | None = None  # the length of the first axis of the model's input
    approximations: tuple[str, ...] = ()

    def peak_by_name(self) -> dict[str, int]:
        totals = Counter[str]()
        for layer in dict.fromkeys([*self.names, *self.saved_by_layer]):  # ties keep the model's order
            totals[self.names.get(layer, OUTSIDE_MODULES)] += self.saved_by_layer.get(layer, 0)
        return dict((+totals).most_common())


def tensors_in(value: object) -> Iterable[object]:
    """The values in a module's inputs or output that may be tensors, one level deep."""
    if isinstance(value, dict):
        return dict.values(value)
    return value if isinstance(value, (tuple, list)) else [value]


class MemoryAccounting:
    """Classifies a step's tensors and names its layers, for the native `Step`. A *layer* is a module's id.

    The engine knows the kinds of the tensors that it moves. This class notes the kinds of the others, and has
    the allocator count those made before it was installed. A repeated step reuses the earlier findings.
    """

    def __init__(self, state: State, step: _core.Step, model: nn.Module | None) -> None:
        self.state, self._memory, self.step, self._model = state, state.memory, step, model
        self.batch: int | None = None
        self._unmanaged = state.swapper.unmanaged
        self._gradient_hooks, self._node_hooks = Subscription(), Subscription()
        self._seen_nodes: set[int] = set()  # by number, so that no backward pass of a step walks them again
        self.largest = LargestTensors(least=state.budget // 64)
        self.names: dict[int, str] = {}  # by layer
        self._classes: Counter[str] = Counter()  # of the outermost modules
        self._models: list[weakref.ref[nn.Module]] = []

    def begin_step(self, optimizers: Iterable[Any]) -> None:
        self._classes.clear()
        self.largest.forget_activations()
        self.step.smallest_noted = self.largest.smallest
        if self.state.swapper.expects_repeat():
            return
        self.names, self._models, self.largest.weight = {}, [], None
        if self._model is not None:
            self.see_module(self._model)
        for optimizer in optimizers:
            self._see_optimizer(optimizer)

    def end_step(self) -> None:
        self._gradient_hooks.cancel()
        self._node_hooks.cancel()
        self._seen_nodes.clear()

    def figures(self) -> StepFigures:
        return StepFigures(
            self.step.saved_by_layer(),
            self.names,
            self._memory.reserved(),
            self.state.swapper.state_bytes(),
            self.batch,
        )

    def _storage_of(self, tensor: Any) -> torch.UntypedStorage | None:
        """The storage of an ordinary tensor on this device, or of such a DTensor shard; otherwise None."""
        if type(tensor) is not Tensor:
            tensor = sharding.local(tensor)
        if (
            isinstance(tensor, Tensor)
            and not (is_wrapper(tensor) or nn.parameter.is_lazy(tensor))
            and tensor.device == self._memory.device
            and is_plain(tensor)
        ):
            return tensor.untyped_storage()
        return None

    def _see(self, tensors: Iterable[Any], kind: _core.Kind | None) -> None:
        for tensor in tensors if self._memory.usage else ():
            if self.state.knows(tensor) or (storage := self._storage_of(tensor)) is None:
                continue
            if not self.state.knows(storage):
                self._memory.count(storage)
                if kind is not None:
                    self._unmanaged.enter(storage, storage.nbytes(), kind)

    def _see_parameters(self, parameters: Iterable[Any]) -> None:
        leaves = [p for p in parameters if isinstance(p, Tensor) and p.is_leaf]
        self._see(leaves, _Kind.WEIGHTS)
        self._see((p.grad for p in leaves), _Kind.GRADIENTS)

    def see_module(self, module: nn.Module) -> None:
        """Accounts for a module's tensors and names its layers. A single model's layers are named as by
        `named_modules`; other names begin with the name of a class.
        """
        parameters = dict(nn.Module.named_parameters(module))
        self._see_parameters(parameters.values())
        self._see((each for part in all_modules(module) for each in extras_of(part)), _Kind.WEIGHTS)
        self._see(all_buffers(module), None)
        if any(id(each) not in self.names for each in all_modules(module) if private.own_parameters(each)):
            prefix = self._name_models(module)
        else:  # a loss, or a slice of a model
            self._classes[kind := type(module).__name__] += 1
            prefix = (
                ""
                if module is self._model
                else f"{kind}#{self._classes[kind]}"
                if self._classes[kind] > 1
                else kind
            )
            for name, part in module.named_modules(prefix=prefix):
                self.names.setdefault(id(part), name)
        for name, parameter in parameters.items():
            if self._storage_of(parameter) is not None:
                self.largest.note_weight(parameter, f"{prefix}.{name}" if prefix else name)

    def _name_models(self, new: nn.Module) -> str:
        """Names all models' layers, and returns `new`'s prefix. A model that DDP wraps keeps its names."""
        models = [each for ref in self._models if (each := ref()) is not None]
        if any(part is each for part in all_modules(new) for each in models):
            for name, part in new.named_modules(prefix=(kind := type(new).__name__)):
                self.names.setdefault(id(part), name)
            return kind
        self._models.append(weakref.ref(new))
        prefixes = model_names([*map(kind_of, models), kind_of(new)])
        for model, prefix in reversed([*zip([*models, new], prefixes, strict=True)]):
            self.names.update((id(part), name) for name, part in model.named_modules(prefix=prefix))
        return prefixes[-1]

    def other_models_bytes(self) -> int:
        """The bytes of weights and gradients in models that have been called but are not in `model=`."""
        models = [each for ref in self._models if (each := ref()) is not None]
        given = set() if self._model is None else set(map(id, all_parameters(self._model)))
        others = {id(p): p for each in models for p in all_parameters(each) if id(p) not in given}
        storages = (self._storage_of(each) for p in others.values() if p.is_leaf for each in (p, p.grad))
        distinct = {id(each): each for each in storages if each is not None and not self.state.knows(each)}
        return sum(each.nbytes() for each in distinct.values())

    def _see_optimizer(self, optimizer: Any) -> None:
        self._see_parameters(p for group in optimizer.param_groups for p in group["params"])
        self._see(state_tensors(optimizer.state.values()), _Kind.OPTIMIZER)

    def unseen_state_bytes(self, optimizers: Iterable[Any]) -> int:
        """The bytes of optimizer state made since the last update, such as SAM's copies of the weights."""
        entries = (own for each in optimizers for own in each.state.values())
        values = (value for value in state_tensors(entries) if type(value) is Tensor)
        distinct = {id(each.untyped_storage()): size for each in values if (size := self.lasting_bytes(each))}
        return sum(distinct.values())

    def note_saved(self, tensor: Tensor, layer: int) -> None:
        if is_plain(tensor):
            self.largest.note_saved(tensor, tensor.untyped_storage(), layer)
        self.step.smallest_noted = self.largest.smallest

    def note_output(self, output: object, module: nn.Module) -> None:
        for tensor in tensors_in(output):
            if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            if tensor.nbytes >= self.largest.smallest and (storage := self._storage_of(tensor)) is not None:
                self.largest.note_output(tensor, storage, module)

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
        if not self.state.swapper.is_following and self.step.is_here():
            # To the tape, a weight whose storage is taken is unsafe to replay from.
            with private.without_modes():
                self._see_optimizer(optimizer)

    def note_input(self, tensor: Tensor) -> None:
        self.batch = len(tensor) if tensor.ndim and not tensor.is_nested else None

    def lasting_bytes(self, tensor: Tensor) -> int:
        """The size of the tensor's storage, if that counts towards the budget and has no known kind; or 0."""
        if tensor.grad_fn or (storage := self._storage_of(tensor)) is None or self.state.knows(tensor):
            return 0
        is_counted = not self._memory.counter or _core.counts_storage(storage, storage.data_ptr())
        return storage.nbytes() * (is_counted and not self._unmanaged.has(storage))

    @uninterrupted
    def hook_custom_nodes(self, outputs: object) -> None:
        """Runs each custom Function's backward under a `CallMode`, so that the step can name its results.

        Autograd takes the mode off again, when it restores the thread's state after the node.
        """
        for node in (
            _core.nodes_below(outputs, BackwardCFunction, self._seen_nodes) if self._memory.usage else ()
        ):
            is_ours = private.function_of(node).__module__.startswith("stepkit.")
            if not (is_ours or type(node).__name__.startswith(_UNHOOKED_NODES)):
                self._node_hooks.add_handle(node.register_prehook(self._before_custom_node))

    def _before_custom_node(self, gradients: object) -> None:
        self.step.enter_node(private.running_node())
        CallMode(self.step.noting_results(_run)).switch(True)
