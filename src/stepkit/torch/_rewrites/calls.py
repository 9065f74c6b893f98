"""One call on deferred tensors: gathers its operands, and then defers its result or computes it in chunks."""

import dataclasses
import inspect
import operator
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import private
from .._compat.settings import Settings
from . import layouts, nodes
from .deferred import Deferral, Family, Group, Postponed, Source, deferral_of, has_foreign_history, tensors_in
from .formulas import Detached, Formula, Operand, Slot
from .owner import Owner

_MOST_DEPTH = 64  # formulas are computed by recursion
_OPERATORS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}


class Undeferrable(Exception):
    """The call has to run on ordinary tensors."""


class Call:
    def __init__(
        self, owner: Owner, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str = ""
    ) -> None:
        self.owner, self.function, self.args, self.kwargs = owner, function, args, kwargs
        self.name = name or self.name_of(function)
        self.device, self.settings = owner.device, Settings(owner.device.type)
        self.group: Group | None = None
        self.sources: dict[Slot, Source] = {}
        self.input_bytes = 0  # of the deferred arguments, if they were whole
        self._own: dict[Slot, Tensor] = {}
        self._deferred: dict[int, tuple[Tensor, Deferral]] = {}
        self._copies: list[Tensor] = []
        self._wide_bytes = self._depth = 0

    @staticmethod
    def name_of(function: Any) -> str:
        """The function's name. For an attribute, its name, followed by "=" if it is being set."""
        name: str = getattr(function, "__name__", "")
        if name not in ("__get__", "__set__"):
            return name
        return getattr(function.__self__, "__name__", "an attribute") + "=" * (name == "__set__")

    @property
    def operation(self) -> str:
        """The name without what marks an operator or an in-place method: "div" for `__rtruediv__`."""
        bare = self.name.strip("_")
        if self.name.startswith("__") and bare[0] in "ri" and hasattr(operator, f"__i{bare[1:]}__"):
            bare = bare[1:]
        return _OPERATORS.get(bare, bare)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]

    def first_deferral(self) -> Deferral:
        """The deferral of the first argument. Raises `Undeferrable` unless that argument is deferred."""
        if not (self.args and (deferral := deferral_of(self.args[0]))):
            raise Undeferrable
        return deferral

    def by_name(self) -> dict[str, Any]:
        """The arguments by parameter name, with defaults, for a function of `torch.nn.functional`."""
        try:
            bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        except (TypeError, ValueError):
            raise Undeferrable from None
        bound.apply_defaults()
        if any(bound.arguments.get(name) is not None for name in ("size_average", "reduce")):
            raise Undeferrable
        return dict(bound.arguments)

    def take(self, tensor: Tensor, deferral: Deferral, at_any_cost: bool = False) -> Deferral:
        """Makes a deferred tensor an input. Returns the deferral whose formula its gradient follows."""
        deferral.require_readable(self.name)
        group = deferral.group.leader()
        if torch.is_grad_enabled() and has_foreign_history(tensor, deferral):
            if not deferral.copied:
                raise Undeferrable
            deferral = deferral.copied
        if deferral.depth >= _MOST_DEPTH and not at_any_cost:
            raise Undeferrable
        if id(tensor) not in self._deferred:
            self._deferred[id(tensor)] = tensor, deferral
            self.input_bytes += deferral.layout.nbytes
            self.note_formula(deferral)
        self.group = self.group or group
        self.group.take_in(group)
        return deferral

    def note_formula(self, deferral: Deferral) -> None:
        if self.sources.keys().isdisjoint(deferral.sources):
            self._wide_bytes += deferral.wide_bytes
        else:  # both formulas start from the same product, and share most of their values
            self._wide_bytes = max(self._wide_bytes, deferral.wide_bytes) + 4 * deferral.width
        self._depth = max(self._depth, deferral.depth)
        self.sources |= deferral.sources

    def copy_small_arguments(self, but: object = None) -> "Call":
        """Copies small arguments, since the program may overwrite them. Weights are watched instead."""

        def copied(value: Any) -> Any:
            if value is but or not (self.owner.is_ordinary(value) and self.owner.wants_copy(value)):
                return value
            if (copy := value.clone()).stride() != value.stride():  # kernels round by the layout
                return value
            self._copies.append(copy)
            return copy

        self.args, self.kwargs = private.map_leaves(copied, (self.args, self.kwargs))
        return self

    def operand(self, tensor: Tensor, is_own: bool = False) -> Slot:
        """Gives an ordinary tensor a slot. It `is_own` if the program cannot reach it to write to it."""
        if not self.owner.is_ordinary(tensor):
            raise Undeferrable
        is_own = is_own or any(tensor.untyped_storage() is copy.untyped_storage() for copy in self._copies)
        self._own[slot := Slot()] = tensor
        self.sources[slot] = self.owner.source(tensor, is_own)
        return slot

    def rows(self, tensor: Tensor, lead: tuple[int, ...], axis: int = -1) -> Formula:
        """The tensor's rows, broadcast to the shape `lead`. Its columns are at `axis`."""
        if deferral := deferral_of(tensor):
            if (deferral := self.take(tensor, deferral)).axis != axis:
                raise Undeferrable
            return layouts.broadcast(deferral.formula, deferral.lead, lead, self.device)
        if axis != -1:
            tensor = tensor[(None,) * (-axis - tensor.ndim)].movedim(axis, -1)
        return layouts.broadcast(Operand(self.operand(tensor)), tuple(tensor.shape[:-1]), lead, self.device)

    def _operands(self) -> dict[Slot, Tensor]:
        return {slot: source.tensor for slot, source in self.sources.items()}

    def _job(self, formula: Formula, lead: tuple[int, ...], width: int, **shape: Any) -> nodes.Job:
        assert self.group
        row_bytes = self._wide_bytes + 8 * width
        rows = self.owner.policy.rows_in_chunk(row_bytes, self._operands().values(), self.group.layers)
        return nodes.Job(
            self.owner, formula, lead, rows, min(rows, torch.Size(lead).numel()) * row_bytes, **shape
        )

    def _paths(self) -> Counter[Slot]:
        below = (deferral.paths for tensor, deferral in self._deferred.values() if tensor.requires_grad)
        return sum(below, Counter(list(self._own)))

    def _through_node(self, job: nodes.Job, make: Callable[[set[Slot]], Any]) -> list[Tensor]:
        inputs = [*self._own.values(), *(tensor for tensor, _ in self._deferred.values())]
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in inputs)):
            return make(set())[0]  # type: ignore[no-any-return]
        for source in self.sources.values():
            if source.tensor.is_inference():  # which cannot be saved
                source.keep_copy()
        trained = {slot for slot, source in self.sources.items() if source.requires_grad}
        operands = nodes.Operands(self._operands(), list(self._own), trained, self._paths())
        return list(nodes.Node.apply(job, operands, make, *inputs))  # type: ignore[no-untyped-call]

    def defer(
        self,
        formula: Formula,
        lead: tuple[int, ...],
        sample: Tensor,
        axis: int = -1,
        like: Tensor | None = None,
    ) -> Tensor:
        """Returns a deferred result. `sample` is an example row; a meta tensor gives only width and type.

        The result's rows are in the same memory order as those of `like`, as after a pointwise call.
        """
        width = sample.shape[-1]
        self._wide_bytes += width * max(sample.element_size(), 4)
        base, layout = layouts.laid_out(formula, (*lead, width), sample.dtype, axis, like, self.device)
        shape, is_detached = (torch.Size(lead).numel(), width), not (sample.is_meta or sample.requires_grad)
        return self.defer_views(base, shape, [layout], Family(), [(formula, axis)], is_detached)[0]

    def defer_views(
        self,
        base: Formula,
        base_shape: tuple[int, int],
        views: list[Tensor],
        family: Family,
        formulas: list[tuple[Formula, int]],
        is_detached: bool = False,
    ) -> list[Tensor]:
        assert self.group
        group, results = self.group, []
        postponed = Postponed(
            self.function,
            None if group.is_committed else (self.args, self.kwargs),
            self.settings,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            private.next_node_number(),
            self.owner.next_serial(),
            [each.requires_grad for each in tensors_in((self.args, self.kwargs))],
        )
        is_detached |= not torch.is_grad_enabled()
        for view, (formula, axis) in zip(views, formulas, strict=True):
            cut = Detached if is_detached or not view.is_floating_point() else lambda same: same
            deferral = Deferral(
                cut(base),
                base_shape,
                view,
                cut(formula),
                axis,
                self.sources,
                self._wide_bytes,
                self._depth + 1,
                group,
                family,
                postponed,
            )
            job = self._job(formula, deferral.lead, deferral.width, axis=axis)
            if not group.is_committed:  # with one chunk, a direct gradient gets the plain run's bits
                job = dataclasses.replace(
                    job, rows_in_chunk=max(base_shape[0], view.numel(), 1), chunk_bytes=0
                )

            def make(eager: object, deferral: Deferral = deferral) -> tuple[list[Tensor], dict[Slot, Tensor]]:
                return [self.owner.new_tensor(deferral)], {}

            tensor = make(None)[0][0] if is_detached else self._through_node(job, make)[0]
            if tensor.grad_fn:
                deferral.node_number, deferral.paths = private.node_number(tensor.grad_fn), self._paths()
            postponed.results.append(weakref.ref(tensor))
            results.append(tensor)
        if not group.is_committed:
            group.calls.append(weakref.ref(postponed))
        return results

    def compute(
        self,
        formula: Formula,
        lead: tuple[int, ...],
        axis: int = -1,
        is_summed: bool = False,
        is_layer: bool = False,
    ) -> list[Tensor]:
        """Computes the formula in chunks. If the group fits, makes it whole and raises `Undeferrable`."""
        assert self.group
        reads_most_rows = 2 * torch.Size(lead).numel() > max(self.group.layers.values())
        has_gradient = torch.is_grad_enabled() and any(
            each.requires_grad for each, _ in self._deferred.values()
        )
        # A check, a metric or a loss of some rows is not the last use. A group cannot be deferred again once
        # it is whole, so allow for the loss that is still to come.
        if not (has_gradient and reads_most_rows and (is_summed or is_layer)):
            self.group.expect_a_loss()
        if self.owner.settle(self.group, is_cheap=is_summed or not torch.is_grad_enabled()):
            raise Undeferrable
        self.owner.fetch(list(self._operands().values()))
        if any(source.has_changed() for source in self.sources.values()):
            raise self.owner.refusal(
                self.name, "comes after a change to the weights or inputs of", self.input_bytes
            )
        self.owner.note_chunks(self.group)
        deferrals = [deferral for _, deferral in self._deferred.values()]
        job = self._job(
            formula, lead, max(deferral.width for deferral in deferrals), axis=axis, is_summed=is_summed
        )
        # Computing gradients with each forward chunk saves a replay. It is not done for a few rows, as in a
        # loop, since each call would keep full-size gradients; nor in float16, which underflows until
        # backward supplies the loss scale.
        is_eager = is_summed and reads_most_rows and not self.group.has_float16
        return self._through_node(
            job, lambda wanted: nodes.compute(job, self._operands(), wanted if is_eager else set())
        )
