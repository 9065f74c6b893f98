"""Runs an optimizer's update in slices, on tensors that may be off the device.

Tensors are updated in place, even on the host: an update does too little work on each byte to hide a copy.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import private, sharding
from .._compat.events import Subscription, Update
from .._gradients.guard import dropping_scale_on_error
from .._gradients.parameters import address_range
from .._optimizer.adamw import AdamW, is_fused, state_bits_of
from .memory import State, is_plain
from .optimizer_state import state_tensors, watch_new_entries
from .sliced_groups import SlicedGroups, can_be_sliced, has_own_step, make_groups_whole

_SLICES_IN_BUDGET = 8
_TEMPORARIES = 2  # that an update has at once, each as large as its parameters
_RADAM_TEMPORARIES = 5  # RAdam has these from its sixth update on, so the first steps do not show them


def _new_state_per_byte(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """An upper bound on the bytes of new state for each byte of the parameter."""
    if isinstance(optimizer, torch.optim.SGD):
        return bool(group["momentum"])
    if isinstance(optimizer, AdamW):  # a 16-bit weight has wider moments, and a correction
        has_halves = any(p.element_size() == 2 for p in group["params"])
        if state_bits_of(group, optimizer.state_bits) == 8:
            return 1 + has_halves
        moments = 2 + bool(group.get("amsgrad"))
        return 2 * moments + 1 if has_halves else moments
    return 2 + bool(group.get("amsgrad") or group.get("centered"))


def _shards(tensor: Any) -> int:
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def _bytes(tensor: Tensor) -> int:
    """A DTensor counts as an even shard, so that all ranks slice alike, as an update's collectives need."""
    is_sharded = type(tensor) is not Parameter and sharding.is_dtensor(tensor)
    return (-(-tensor.numel() // _shards(tensor)) if is_sharded else tensor.numel()) * tensor.element_size()


def _inseparable(parameters: list[Tensor]) -> Iterable[list[Tensor]]:
    """Puts together, in order, the parameters that are listed twice or share memory, or whose gradients do.

    The foreach and fused forms take each stage over a whole list, so for these a cut would change the result.
    """
    leaders = {id(p): id(p) for p in parameters}

    def leader(identity: int) -> int:
        while (above := leaders[identity]) != identity:
            leaders[identity] = leaders[above]
            identity = above
        return identity

    ranges = [
        (*address_range(tensor), id(p))
        for p in parameters
        for tensor in (p, p.grad)
        if tensor is not None and type(tensor) in (Tensor, Parameter) and is_plain(tensor) and tensor.numel()
    ]
    reach = previous = 0
    for begin, end, identity in sorted(ranges):
        if begin < reach:
            leaders[leader(identity)] = leader(previous)
        reach, previous = max(reach, end), identity
    together: dict[int, list[Tensor]] = {}
    for p in parameters:
        together.setdefault(leader(id(p)), []).append(p)
    return together.values()


@dataclass
class _Slice:
    parameters: list[Tensor] = field(default_factory=list)
    size: int = 0  # of the parameters that need temporaries, new state or mapped pages
    largest: int = 0  # the largest share of `size` from parameters that cannot be separated
    new_state: int = 0  # an upper bound


class UpdateHooks:
    """An optimizer's hooks. They last until `owner` dies, since an update may come after the step's block.

    The optimizer refers to the hooks. They refer to it weakly, so its state is freed when it is dropped.
    """

    @uninterrupted
    def __init__(self, state: State, optimizer: Optimizer, owner: object) -> None:
        self._state, self._weak_optimizer = state, weakref.ref(optimizer)
        self._has_sliced = False
        self._made = 0  # bytes of new state, since room was last made
        self._failure: Exception | None = None
        self._subscription = Subscription()
        self._subscription.add_updates(optimizer, self._before_step, self._after_step)
        with contextlib.suppress(AttributeError):  # a wrapper may have set up only the hooks of `step`
            self._subscription.add_handle(optimizer.register_load_state_dict_pre_hook(self._before_load))
        self._owner: object = weakref.ref(owner, self.remove)

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._weak_optimizer()
        assert optimizer is not None
        return optimizer

    @uninterrupted
    def remove(self, _dead_owner: object = None) -> None:
        self._owner = None
        self._subscription.cancel()
        if (optimizer := self._weak_optimizer()) is not None:
            make_groups_whole(optimizer)
            watch_new_entries(optimizer, None)

    def _tensors(self, parameters: Any) -> Iterator[Tensor]:
        entries = (own for own in map(self._optimizer.state.get, parameters) if isinstance(own, dict))
        return (each if type(each) is Tensor else sharding.local(each) for each in state_tensors(entries))

    def adopt(self) -> int:
        if (optimizer := self._weak_optimizer()) is None:
            return 0
        return self._state.adopt(self._tensors(optimizer.state), _core.Kind.OPTIMIZER)

    def take_from_cpu(self) -> None:
        """Moves the state to the GPU by reloading it, which puts each tensor where PyTorch wants it."""
        if next(self._tensors(self._optimizer.state), None) is not None:
            self._optimizer.load_state_dict(self._optimizer.state_dict())

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        """Makes a checkpoint's state point at host copies, or PyTorch would put it all on the GPU at once."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        memory = self._state.memory
        if memory.only_measures or any(p.device != memory.device for p in parameters):
            return None

        def taken(value: Any) -> Any:
            if not isinstance(value, Tensor) or not memory.is_on_host(value):
                return value
            self._state.take_from_cpu([alias := value.detach()], _core.Kind.OPTIMIZER)
            return alias

        state = {
            key: {name: private.map_leaves(taken, value) for name, value in own.items()}
            if isinstance(own, dict)
            else own
            for key, own in saved["state"].items()
        }
        return {**saved, "state": state}

    def _make_room(self, coming: int, indivisible: float = 1) -> None:
        """A full disk must not stop an update halfway, so `_after_step` raises the error."""
        made, self._made = self._made, 0
        try:
            if self._failure is None:
                self._state.swapper.before_update(made, coming, indivisible)
        except (OSError, MemoryError) as error:
            self._failure = error

    def _is_left_alone(self) -> bool:
        """True in a forked child, and in a CUDA graph's capture under a budget that only measures."""
        memory = self._state.memory
        return self._state.swapper.is_inherited or (memory.only_measures and memory.is_capturing())

    def _before_step(self, update: Update) -> None:
        make_groups_whole(update.optimizer)
        if update.optimizer is self._weak_optimizer() and not self._is_left_alone():
            with dropping_scale_on_error(self._optimizer):
                self._prepare_step(self._optimizer, update.is_compiled)

    def _prepare_step(self, optimizer: Optimizer, compiled: bool) -> None:
        self._state.memory.refuse_capture()
        self._failure, self._made = None, 0
        self.adopt()
        if not self._state.swapper.in_step:  # a passive step has not given its gradients to the engine
            weights = (p for group in optimizer.param_groups for p in group["params"])
            self._state.adopt_gradients(filter(self._state.knows, weights))
        may_slice = not (compiled or self._state.memory.only_measures) and can_be_sliced(optimizer)
        expects_slices, coming = may_slice and (self._has_sliced or not has_own_step(optimizer)), 0
        if self._state.memory.usage and not expects_slices:
            # This update's needs are unknown, so assume Adam's state and one temporary.
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            coming = sum(
                _bytes(p) * (1 if optimizer.state.get(p) else 3) for p in parameters if p.grad is not None
            )
        self._state.swapper.before_update(0, coming)
        if not (expects_slices or compiled or self._state.memory.only_measures):
            watch_new_entries(optimizer, self._before_entry)
        if may_slice:
            vars(optimizer)["param_groups"] = SlicedGroups(optimizer.param_groups, self._slices)

    def _before_entry(self) -> None:
        """Moves the new state of an update that is not sliced, whenever a slice's worth has been made."""
        if self._weak_optimizer() is None or not self._optimizer.state or self._is_left_alone():
            return
        with private.without_modes():
            latest = self._tensors([next(reversed(self._optimizer.state))])
            self._made += self._state.adopt(latest, _core.Kind.OPTIMIZER)
            if self._made > (most := self._state.budget // (2 * _SLICES_IN_BUDGET)):
                self._make_room(self._made + most)

    def _after_step(self, optimizer: Optimizer) -> None:
        make_groups_whole(optimizer)
        watch_new_entries(optimizer, None)
        if optimizer is not self._weak_optimizer() or self._is_left_alone():
            return
        with dropping_scale_on_error(optimizer):
            self._made += self.adopt()
            self._make_room(0)
            if failure := self._failure:
                self._failure = None
                raise failure

    def _cut(self, group: dict[str, Any]) -> Iterator[_Slice]:
        """Slicing bounds the temporaries, of which a fused update has none, and the mapped pages touched."""
        maps_pages = self._state.memory.counter is not None
        most = self._state.budget // (_SLICES_IN_BUDGET * (2 if maps_pages else 1))
        per_byte = _new_state_per_byte(self._optimizer, group)
        part = _Slice()
        counts_all = maps_pages or not is_fused(self._optimizer, group)
        parameters = [p for p in group["params"] if p.grad is not None]
        is_cut = sum(map(_bytes, parameters)) > most
        for together in _inseparable(parameters) if is_cut else ([p] for p in parameters):
            whole = new = 0
            for p in together:
                whole += (size := _bytes(p))
                new += 0 if self._optimizer.state.get(p) else size
            own = whole if counts_all else new
            if part.parameters and own and part.size + own > most:
                yield part
                part = _Slice()
            part.parameters += together
            part.size += own
            part.largest = max(part.largest, own)
            part.new_state += new * per_byte
        if part.parameters:
            yield part

    def _make_room_for(self, part: _Slice, group: dict[str, Any]) -> None:
        """Makes room for a slice's new state and, if temporaries count, for an estimate of those."""
        if not self._state.memory.usage:
            return self._make_room(part.new_state)
        # The foreach form makes each temporary for a whole slice, and the loop for one parameter at a time.
        is_foreach = part.parameters[0].is_cuda if group.get("foreach") is None else group["foreach"]
        at_once = 0 if is_fused(self._optimizer, group) else part.size if is_foreach else part.largest
        temporaries = _RADAM_TEMPORARIES if isinstance(self._optimizer, torch.optim.RAdam) else _TEMPORARIES
        coming = part.new_state + temporaries * at_once
        least = (part.new_state / part.size + temporaries * bool(at_once)) * part.largest if coming else 0
        self._make_room(coming, min(least / coming, 1) if coming else 1)

    def _slices(self) -> Iterator[dict[str, Any]]:
        self._has_sliced = True
        make_groups_whole(self._optimizer)
        watch_new_entries(self._optimizer, None)
        for group in self._optimizer.param_groups:
            # To the tape, a weight whose address is taken is unsafe to replay from.
            with private.without_modes():
                parts = list(self._cut(group))
            for part in parts:
                self._make_room_for(part, group)
                yield {**group, "params": part.parameters}
                self._made = self._state.adopt(self._tensors(part.parameters), _core.Kind.OPTIMIZER)
