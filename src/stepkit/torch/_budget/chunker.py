"""Defers a budget's large linear layers, runs them whole or in chunks, and has the engine make room."""

import contextlib
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import _core
from ..._core import size_text
from ..._interrupts import uninterrupted
from ...swap._planning import BudgetError
from .._compat import origins, private
from .._compat.events import Subscription, Update
from .._rewrites import products, tensor
from .._rewrites.calls import Call, Undeferrable
from .._rewrites.deferred import DEFERRAL, Deferral, Group, Source, make_whole
from .._rewrites.linear import as_linear
from .._rewrites.policy import Need, Policy
from .memory import State, is_plain


class Chunker:
    """The `Owner` (_rewrites/owner.py) of a budget's deferred tensors. The tape reports products to it."""

    def __init__(
        self,
        buffers: State,
        step: _core.Step,
        exact: bool | None,
        may_swap: bool,
        record: Callable[[Any, Any, Any], Any],
        obstacles: Sequence[Callable[[], object]],
    ) -> None:
        """`record` runs a call through the tape. Nothing is deferred while any obstacle returns true."""
        self._buffers, self._swapper, self._memory = buffers, buffers.swapper, buffers.memory
        self._step, self._record, self._obstacles = step, record, obstacles
        self.policy = Policy(self._swapper, buffers.budget, exact if self._memory.usage else True, may_swap)
        self.device = self._memory.device
        # In this step or the last. Once chunks have been needed it stays true, so no product goes unseen.
        self.has_deferred = False
        self._serials = itertools.count()
        self._approximations: dict[str, None] = {}  # of this step
        self.is_running_call = False  # while `run` is making a postponed call
        self._changes, self._has_warned = 0, False
        self._groups, self._sources = weakref.WeakSet[Group](), weakref.WeakSet[Source]()
        self._unsubscribe_updates: Callable[[], object] | None = None

    def begin_step(self) -> None:
        self._approximations = {}
        self.policy.begin_step()

    def end_step(self) -> tuple[str, ...]:
        """Returns a description of each approximation that the step made."""
        self._changes += 1
        self.has_deferred = self.policy.end_step()
        return tuple(self._approximations)

    def close(self) -> None:
        if self._unsubscribe_updates:
            self._unsubscribe_updates()

    def defer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns a product's deferred result, or None if the call is to run."""
        layer = None if self.is_running_call else as_linear(function.__name__, args, kwargs)
        if not layer or isinstance(layer.x, nn.Parameter):  # a product of weights, as in merging LoRA
            return None
        if self._is_obstructed() or not (layers := self.policy.to_defer(layer)):
            return None
        call = Call(self, function, args, kwargs)
        call.copy_small_arguments(but=layer.x if layer.saves_its_input else None)
        call.group = Group(self, private.current_hooks(), layers)
        try:
            result = products.product(call)
        except Undeferrable:
            return None
        if (postponed := vars(result)[DEFERRAL].call) and self.policy.has_room(call.group.need):
            postponed.take_cached_casts(layer.weight, layer.bias)
        self.has_deferred = True
        self._groups.add(call.group)
        if not self._unsubscribe_updates:
            self._subscribe_updates()
        return result

    def _is_obstructed(self) -> bool:
        """Whether deferring is ruled out now. In backward it is, since gradients must be ordinary tensors,
        except while a checkpoint runs its layers again.
        """
        node = None if self.policy.is_repeating else private.running_node()
        is_in_backward = node and not (torch.is_grad_enabled() and "Checkpoint" in node.name())
        return is_in_backward or any(each() for each in self._obstacles)

    def may_defer(self, deferrals: list[Deferral]) -> bool:
        """A checkpoint runs twice and must act alike, so it cannot extend a tensor deferred outside it."""
        hooks = private.current_hooks()
        is_elsewhere = any(deferral.group.hooks != hooks for deferral in deferrals) and not _are_ours(hooks)
        is_ours = all(deferral.group.owner is self for deferral in deferrals)
        return is_ours and not is_elsewhere and not self._is_obstructed()

    def outside_other_hooks(self, group: Group) -> contextlib.AbstractContextManager[object]:
        hooks = private.current_hooks()
        if group.hooks == hooks or _are_ours(hooks):
            return contextlib.nullcontext()
        own = group.hooks if group.hooks and _are_ours(group.hooks) else (Tensor.detach, lambda saved: saved)
        return torch.autograd.graph.saved_tensors_hooks(*own)

    def settle(self, group: Group, is_cheap: bool) -> bool:
        if group.is_committed:
            return False
        if self.policy.needs_chunks(group.layers, group.need, is_cheap) or group.has_changed():
            group.commit()
            return False
        with self.outside_other_hooks(group):
            self.expect(int(max(group.need)) // 2)
            make_whole(group, tensor.become)
        return True

    def make_ordinary(self) -> None:
        """Computes the deferred tensors that fit whole. Call it before the weights that they read change."""
        with private.without_modes():
            for group in list(self._groups):
                if any(call() for call in group.calls):
                    self.settle(group, is_cheap=False)

    @uninterrupted
    def _subscribe_updates(self) -> None:
        """Hooks all optimizers until the budget is closed, since an update may follow the step's block."""
        method, updates = weakref.WeakMethod(self._before_update), Subscription()
        updates.add_updates(None, lambda update: (alive := method()) and alive(update))
        self._unsubscribe_updates = weakref.finalize(self, uninterrupted(updates.cancel))

    def _before_update(self, update: Update) -> None:
        self.make_ordinary()
        self._changes += 1
        self.before_write(
            p for group in update.optimizer.param_groups for p in group["params"] if p.grad is not None
        )

    def before_write(self, targets: Iterable[Any]) -> None:
        """Protects the deferred tensors that read `targets`, which are about to be written. Those that fit
        are computed now. The others get a copy of the operand, if there is room for one.
        """
        if not self._sources:
            return
        with private.without_modes():
            written = {
                id(each): each for each in (t.untyped_storage() for t in targets if self.is_ordinary(t))
            }
            if not any(id(source.tensor.untyped_storage()) in written for source in self._sources):
                return
            for group in self._groups:
                group.expect_typical_use()
            self.make_ordinary()
            for source in [each for each in self._sources if id(each.tensor.untyped_storage()) in written]:
                size = source.tensor.nbytes
                if self.policy.has_room(Need(2 * size)) and not source.has_changed():
                    with contextlib.suppress(OSError, MemoryError):
                        self._swapper.before_update(0, size)
                        self._buffers.adopt([source.keep_copy()], _core.Kind.WEIGHTS)

    def note_chunks(self, group: Group) -> None:
        for kind in group.layers:
            layer = f"a linear layer from {kind.features} to {kind.width} features"
            self._approximations[f"{layer} ran in chunks of rows, with the calls that follow it"] = None
        if self.policy.exact is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._memory.caller}: {next(iter(self._approximations))}, because its whole result does "
                "not fit the budget. That changes the last bits of the results. Pass exact=False "
                "(--no-exact) to accept it without this warning, or exact=True (--exact) to have such a step "
                "refused",
                stacklevel=2,
            )

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a postponed call. In forward it goes through the tape, so that plans can recompute it."""
        if not self._step.is_in_forward() or not self._step.is_here():
            return function(*args, **kwargs)
        try:
            self.is_running_call = True
            return self._record(function, args, kwargs)
        finally:
            self.is_running_call = False

    def expect(self, coming: int) -> None:
        """Makes room for `coming` bytes before a large call, unless the step's plan already does."""
        if coming > self.policy.budget // 64 and self._step.is_here():
            self._swapper.expect_growth(coming)

    def fetch(self, operands: Sequence[Tensor]) -> None:
        if self._step.is_here():
            self._buffers.lock(operands, self.policy.budget // 2, False, private.graph_task_id() >= 0)

    @contextlib.contextmanager
    def room_for(self, operands: Sequence[Tensor], coming: int) -> Iterator[None]:
        self.fetch(operands)
        if self._step.is_here():
            self._swapper.begin_op(coming)
        yield
        self.fetch(())

    def require_room(self, call: str, nbytes: int) -> None:
        """Raises `BudgetError` unless `nbytes` fit at once. Outside a step there is no limit."""
        if self._step.is_here() and not self.policy.has_room(Need(nbytes)):
            raise self.refusal(call, "reads all of", nbytes)
        self.expect(nbytes)

    def refusal(self, call: str, why: str, nbytes: int) -> BudgetError:
        return BudgetError(
            f"{self._memory.caller}: {call} {why} a tensor of {size_text(nbytes)} that is only computed in "
            f"chunks, so it needs that tensor whole (budget: {size_text(self.policy.budget)}). Raise the "
            "budget until the tensor fits, or read it a few rows at a time, before the weights change",
            self.policy.budget + 1,
        )

    def is_ordinary(self, value: Any) -> bool:
        if type(value) not in (Tensor, nn.Parameter) or not is_plain(value):
            return False
        return bool(value.device == self.device or (value.is_cpu and not value.ndim))

    def wants_copy(self, operand: Tensor) -> bool:
        """Whether a deferred call copies this operand. Small tensors are copied. Weights are only if FSDP2
        shards the linear layer by itself, since it then frees them before the loss reads the layer's result.
        """
        if not isinstance(operand if (base := private.base_of(operand)) is None else base, nn.Parameter):
            # All uses of a trained leaf share autocast's cast of it, and a copy would get its own.
            is_cached = operand.is_leaf and operand.requires_grad and private.is_autocast_on()
            return operand.nbytes <= self.policy.budget // 16 and not is_cached
        module, fsdp = self._step.running_module(), sys.modules.get("torch.distributed.fsdp")
        return fsdp is not None and isinstance(module, fsdp.FSDPModule) and isinstance(module, nn.Linear)

    def source(self, operand: Tensor, is_own: bool) -> Source:
        source = Source(self, operand, is_own)
        if not is_own:
            self._sources.add(source)
        return source

    def next_serial(self) -> int:
        return next(self._serials)

    def epoch(self) -> object:
        return self._changes, self._step.backward_passes

    def checksum(self, operand: Tensor) -> Tensor:
        return self._memory.checksum(operand.untyped_storage())

    def new_tensor(self, deferral: Deferral) -> Tensor:
        return tensor.new_tensor(deferral, self.device)


def _are_ours(hooks: Any) -> bool:
    return hooks is None or hooks[1] in origins.our_unpack_hooks
