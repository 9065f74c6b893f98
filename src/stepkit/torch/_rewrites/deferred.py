"""A *deferred* tensor has a shape and a formula, and no memory. Its *deferral* is the record of those.

Deferred tensors that were made from one another form a `Group`. When values are first needed, a group that
fits the budget is made *whole*: its postponed calls run, and its tensors become ordinary, with the plain
run's bits. Any other group is *committed*: every later call that reads it runs in chunks.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._compat import private
from .._compat.settings import Settings
from .formulas import Formula, Slot
from .owner import Owner
from .policy import Layers, Need

DEFERRAL = "stepkit_deferral"  # the attribute that holds a deferred tensor's `Deferral`


class Source:
    """An operand, with its version and checksum, which show whether the program has since written to it."""

    def __init__(self, owner: Owner, tensor: Tensor, is_own: bool = False) -> None:
        self.tensor, self._owner, self._epoch = tensor, owner, owner.epoch()
        self.requires_grad, self.has_history = tensor.requires_grad, not tensor.is_leaf  # as at the call
        self._evidence = None if is_own else (self._marks(), owner.checksum(tensor))

    def _marks(self) -> tuple[object, ...]:
        tensor = self.tensor
        version = None if tensor.is_inference() else private.version_of(tensor)
        return version, tensor.shape, tensor.dtype, tensor.device, tensor.untyped_storage().nbytes()

    def has_changed(self) -> bool:
        """Comparing checksums waits for a GPU, so there it is skipped until the owner's epoch changes."""
        if self._evidence is None or self._evidence[0] != self._marks():
            return self._evidence is not None
        if not self.tensor.is_cpu and self._epoch == self._owner.epoch():
            return False
        return not torch.equal(self._evidence[1], self._owner.checksum(self.tensor))

    def keep_copy(self) -> Tensor:
        with torch.inference_mode(False):
            self.tensor = self.tensor.detach().clone().requires_grad_(self.requires_grad)
        self._evidence = None
        return self.tensor


@dataclass(eq=False)
class Postponed:
    """A call that gave deferred tensors, as the program made it."""

    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None  # None once its group is committed
    settings: Settings
    has_grad_mode: bool
    is_in_inference_mode: bool
    node_number: int
    serial: int
    requires_grad: list[bool]  # of each tensor argument at the call; the program may freeze it later
    results: list["weakref.ref[Tensor]"] = field(default_factory=list)

    def take_cached_casts(self, *weights: Tensor | None) -> None:
        """Replaces the weights in the arguments with autocast's cached casts of them.

        Under autocast all uses of a weight share one cast, in whose type their gradients are summed. The
        postponed call may run after autocast has dropped that cast.
        """
        casts = {id(each): _cached_cast(each) for each in weights if each is not None}
        self.arguments = private.map_leaves(lambda each: casts.get(id(each), each), self.arguments)


def _cached_cast(weight: Tensor) -> Tensor:
    """Autocast's cached cast of the weight, as saved by an empty product. Without one, the weight itself."""
    is_cached = weight.is_leaf and weight.requires_grad and weight.dtype is torch.float32
    if not (is_cached and torch.is_grad_enabled() and torch.is_autocast_enabled(weight.device.type)):
        return weight
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: weight):
        weight.new_empty(0, len(weight), requires_grad=True) @ weight
    (cast,) = (each for each in saved if each.shape == weight.shape)
    saved.clear()
    return cast


@dataclass(eq=False)
class Group:
    owner: Owner
    hooks: Any  # the saved-tensor hooks that were on when the group began
    layers: Layers  # the linear layers whose results began the group
    calls: list["weakref.ref[Postponed]"] = field(default_factory=list)
    need: Need = field(default_factory=Need)  # if the group were whole
    has_float16: bool = False
    is_committed: bool = False
    merged_into: "Group | None" = None

    def leader(self) -> "Group":
        return self.merged_into.leader() if self.merged_into else self

    def take_in(self, other: "Group") -> None:
        if other is not self:
            for kind, rows in other.layers.items():
                self.layers[kind] = max(rows, self.layers.get(kind, 0))
            self.calls += other.calls
            self.has_float16 |= other.has_float16
            self.note_need(*other.need)
            other.merged_into, other.calls = self, []
            if self.is_committed or other.is_committed:
                self.commit()

    def note_need(self, forward_bytes: float, backward_bytes: float) -> None:
        self.need = self.need.at_least(Need(forward_bytes, backward_bytes))

    def expect_typical_use(self, may_be_logits: bool = True) -> None:
        """Raises the need to a typical loss's, for a choice that is made before the next calls are known."""
        for kind, rows in self.layers.items():
            # Autocast computes a loss in float32, and an activation in 16 bits.
            itemsize = kind.dtype.itemsize if not kind.has_autocast else 4 if may_be_logits else 2
            size = rows * kind.width * itemsize
            self.note_need(2 * size, 3 * size * kind.has_grad_mode)

    def expect_a_loss(self) -> None:
        if any(kind.has_grad_mode for kind in self.layers):
            self.expect_typical_use()

    def take_calls(self) -> list[Postponed]:
        """Removes and returns the calls whose results may still be needed, in the program's order."""
        calls, self.calls = [call for ref in self.calls if (call := ref())], []
        return sorted(calls, key=lambda call: call.serial)

    def has_changed(self) -> bool:
        results = (result() for ref in self.calls if (call := ref()) for result in call.results)
        sources = {
            source
            for each in results
            if (deferral := deferral_of(each))
            for source in deferral.sources.values()
        }
        is_cut_off = any(not each.tensor.requires_grad and each.has_history for each in sources)  # by detach_
        return is_cut_off or any(source.has_changed() for source in sources)

    def commit(self) -> None:
        self.is_committed = True
        for call in self.take_calls():
            call.arguments = None


@dataclass(eq=False)
class Family:
    """A deferred tensor and its views, which would share memory if they were ordinary."""

    writer: str | None = None  # the call that wrote to a member; the other members are then stale
    copies: list[Source] = field(default_factory=list)  # given to the program in place of views
    addressed: list[Tensor] = field(default_factory=list)  # copies kept since their addresses escaped

    def look_for_writes(self) -> None:
        """Notes any write to a copy. A copy that the program has dropped is checked once more, and freed."""
        if not self.writer and any(copy.has_changed() for copy in self.copies):
            self.writer = "the program"
        self.copies = [copy for copy in self.copies if private.tensors_on_storage_of(copy.tensor) > 1]


@dataclass(eq=False)
class Deferral:
    """A deferred tensor as a view of the matrix `base`. The meta tensor `layout` has the view's strides."""

    base: Formula
    base_shape: tuple[int, int]
    layout: Tensor
    formula: Formula  # of the tensor's own rows
    axis: int  # where its columns are, counted from the end
    sources: dict[Slot, Source]
    wide_bytes: int  # of one row of each wide value that the formula computes
    depth: int  # the length of the longest chain of calls that led to the tensor
    group: Group
    family: Family
    call: Postponed | None = None
    # By operand: how many paths lead to its node from the tensor's, in autograd's graph.
    paths: Counter[Slot] = field(default_factory=Counter)
    # PyTorch would make it contiguous, which `layout` cannot be unless the columns are last.
    is_contiguous_when_whole: bool = False
    node_number: int | None = None  # of the tensor's `grad_fn` when it was made
    copied: "Deferral | None" = None  # if the tensor is a detached copy, the original's deferral
    ordinary: Tensor | None = None  # the ordinary tensor that it has become, if any

    def require_readable(self, call: str) -> None:
        self.family.look_for_writes()
        if writer := self.family.writer:
            why = f"follows a write by {writer} to another view of"
            raise self.group.owner.refusal(call, why, self.layout.nbytes)

    @property
    def lead(self) -> tuple[int, ...]:
        shape = tuple(self.layout.shape)
        return shape[: self.axis] + shape[len(shape) + self.axis + 1 :]

    @property
    def width(self) -> int:
        return self.layout.shape[self.axis]


class HasDeferral(Tensor):
    """The base class of `Deferred`, for the modules that tensor.py imports."""


def deferral_of(value: object) -> Deferral | None:
    return vars(value)[DEFERRAL] if isinstance(value, HasDeferral) else None


def tensors_in(values: object) -> list[Tensor]:
    return [each for each in private.leaves_of(values) if isinstance(each, Tensor)]


def has_foreign_history(tensor: Tensor, deferral: Deferral) -> bool:
    """Whether a custom Function has returned the tensor, so that its gradient does not follow its formula."""
    node = tensor.grad_fn
    return tensor.requires_grad and (node is None or private.node_number(node) != deferral.node_number)


class WithHistoryOf(torch.autograd.Function):
    """Gives `values[0]` the place in the graph that a deferred tensor has."""

    @staticmethod
    def forward(ctx: Any, deferred: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def exchange(first: Tensor, second: Tensor) -> None:
    """Each Python object becomes the other's tensor. C++ references stay with the tensor that they had."""
    private.swap_tensor_impl(first, second)
    first.__class__, second.__class__ = type(second), type(first)
    deferrals = [vars(each).pop(DEFERRAL, None) for each in (second, first)]
    for tensor, deferral in zip((first, second), deferrals, strict=True):
        if deferral:
            vars(tensor)[DEFERRAL] = deferral


def make_whole(group: Group, become: Callable[[Tensor, Deferral, Tensor], None]) -> None:
    """Runs the postponed calls, and gives their nodes the numbers that they would have had in a plain run.

    Backward orders nodes by number, and summing gradients in another order would change their bits.
    """
    calls = group.take_calls()[::-1]
    try:
        # Autocast empties its cache of weights only when a block ends.
        with torch.autocast(group.owner.device.type, enabled=False):
            while calls:
                _run_postponed(group.owner, calls[-1], become)
                calls.pop()
    finally:
        group.calls += map(weakref.ref, calls)


def _run_postponed(owner: Owner, call: Postponed, become: Callable[[Tensor, Deferral, Tensor], None]) -> None:
    assert call.arguments
    first_node = private.next_node_number()
    with (
        torch.inference_mode(call.is_in_inference_mode),
        torch.set_grad_enabled(call.has_grad_mode),
        call.settings.applied(),
        contextlib.ExitStack() as undo,
    ):
        for tensor, then in zip(tensors_in(call.arguments), call.requires_grad, strict=True):
            if tensor.is_leaf and tensor.requires_grad != then:
                undo.callback(tensor.requires_grad_, not then)
                tensor.requires_grad_(then)
        made = private.leaves_of(owner.run(call.function, *call.arguments))
    waiting = [each.grad_fn for each in made]
    while waiting:
        node = waiting.pop()
        if node is not None and not hasattr(node, "variable") and private.node_number(node) >= first_node:
            private.set_node_number(node, call.node_number)
            waiting += (below for below, _ in node.next_functions)
    for reference, ordinary in zip(call.results, made, strict=True):
        if (result := private.referent(reference)) is not None and (deferral := deferral_of(result)):
            become(result, deferral, ordinary)
    call.arguments = None
