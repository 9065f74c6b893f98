"""How to compute any rows of a wide tensor, and the gradients of those rows.

A *formula* describes a matrix. It refers to each operand by a `Slot`, and a `Pass` is given the tensors for
the slots. So autograd can save the operands, and the budget can move them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat import private
from .._compat.settings import Settings

Rows = slice | Tensor
_MOST_IN_A_PARTIAL_SUM = 1 << 22


class Slot:
    """An operand's place in a formula. In backward it holds the gradient until autograd takes that."""

    def __init__(self) -> None:
        self.gradient: Tensor | None = None
        self.senders: set[object] = set()  # a token for each node that has added to the gradient
        self.backward_pass = -1  # the id of the backward pass in which the senders did so


@dataclass(frozen=True, eq=False)
class Operand:
    """The rows of an ordinary tensor, whose last axis is the columns."""

    slot: Slot


@dataclass(frozen=True, eq=False)
class Picked:
    """Row i is row `rows[i]` of another formula."""

    source: "Formula"
    rows: Tensor


@dataclass(frozen=True, eq=False)
class Detached:
    source: "Formula"


@dataclass(frozen=True, eq=False)
class Applied:
    """A function that treats each row by itself. It gets the rows of formulas, and all of a slot's tensor."""

    function: Callable[..., Any]
    parts: tuple["Formula | Slot", ...]
    settings: Settings | None = None  # None if the result does not depend on them


@dataclass(frozen=True, eq=False)
class Product:
    """A linear layer. It computes in `dtype`, which under autocast is not that of its operands."""

    source: "Formula"
    weight: Slot
    is_transposed: bool  # the weight has a row for each input feature
    bias: Slot | None
    dtype: torch.dtype
    settings: Settings


Formula = Operand | Picked | Detached | Applied | Product


def slots_with_gradients(formula: Formula) -> set[Slot]:
    slots, seen, waiting = set(), set(), list[Formula | Slot | None]([formula])
    while waiting:
        if (each := waiting.pop()) in seen:
            continue
        seen.add(each)
        match each:
            case Slot():
                slots.add(each)
            case Operand():
                slots.add(each.slot)
            case Picked():
                waiting.append(each.source)
            case Applied():
                waiting += each.parts
            case Product():
                waiting += [each.source, each.weight, each.bias]
    return slots


def chunks_of(count: int, most: int) -> Iterator[slice]:
    """Slices of about equal sizes, of at most `most` rows. With no rows there is one empty slice."""
    size = -(-count // -(-count // most)) if count else 1
    return (slice(start, start + size) for start in range(0, max(count, 1), size))


def gradients_of(
    results: Sequence[Tensor],
    given: Sequence[Tensor | None],
    leaves: list[Tensor],
    keeps_history: bool = False,
) -> Sequence[Tensor | None]:
    pairs = [(y, g) for y, g in zip(results, given, strict=True) if g is not None and y.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    outputs, gradients = tuple(y for y, _ in pairs), tuple(g.to(y.dtype) for y, g in pairs)
    with torch.autocast(results[0].device.type, enabled=False):
        return list(private.quiet_gradients(outputs, gradients, leaves, keeps_history))


class Pass:
    """Computes formulas for one chunk after another, with PyTorch's own calls on the operands."""

    def __init__(self, tensors: dict[Slot, Tensor]) -> None:
        self.tensors = tensors
        self._prepared: dict[object, Tensor] = {}
        self._without_history: Pass | None = None
        self._values: dict[tuple[Formula, int], tuple[Any, Rows]] = {}  # the rows keep their id in use

    def results(self, formula: Formula, rows: Rows) -> tuple[Tensor, ...]:
        try:
            value = self._value(formula, rows)
        finally:
            self._values.clear()
        return (value,) if isinstance(value, Tensor) else tuple(value)

    def _value(self, formula: Formula, rows: Rows) -> Any:
        if (key := (formula, id(rows))) not in self._values:
            self._values[key] = self._compute(formula, rows), rows
        return self._values[key][0]

    def _compute(self, formula: Formula, rows: Rows) -> Any:
        match formula:
            case Operand(slot):
                return self._rows_of(slot, rows)
            case Picked(source, picked):
                return self._value(source, picked[rows])
            case Detached(source):
                known = self._values.get((source, id(rows)))
                with torch.no_grad():
                    value = known[0] if known else self._apart().results(source, rows)[0]
                return value.detach()
            case Applied(function, parts, settings):
                given = [self._whole(p) if isinstance(p, Slot) else self._value(p, rows) for p in parts]
                if settings is None:
                    return function(*given)
                with settings.applied():
                    return function(*given)
            case Product():
                inputs = self._value(formula.source, rows).to(formula.dtype)
                with formula.settings.applied():
                    return self._product(formula, inputs)

    def _apart(self) -> "Pass":
        """A second pass on detached operands, so that values without history are cached separately."""
        if self._without_history is None:
            self._without_history = Pass({slot: tensor.detach() for slot, tensor in self.tensors.items()})
        return self._without_history

    def _matrix(self, slot: Slot) -> Tensor:
        if slot not in self._prepared:
            self._prepared[slot] = (tensor := self.tensors[slot]).reshape(-1, tensor.shape[-1])
        return self._prepared[slot]

    def _cast(self, slot: Slot, dtype: torch.dtype) -> Tensor:
        if (slot, dtype) not in self._prepared:
            self._prepared[slot, dtype] = self.tensors[slot].to(dtype)
        return self._prepared[slot, dtype]

    def _weight_and_bias(self, formula: Product) -> tuple[Tensor, Tensor | None]:
        weight = self._cast(formula.weight, formula.dtype)
        bias = self._cast(formula.bias, formula.dtype) if formula.bias else None
        return weight.t() if formula.is_transposed else weight, bias

    def _rows_of(self, slot: Slot, rows: Rows) -> Tensor:
        return self._matrix(slot)[rows]

    def _whole(self, slot: Slot) -> Tensor:
        return self.tensors[slot]

    def _product(self, formula: Product, inputs: Tensor) -> Tensor:
        return torch.nn.functional.linear(inputs, *self._weight_and_bias(formula))


class _SummedProduct(torch.autograd.Function):
    """A linear layer whose backward gives the gradients of its weight and bias to `add`, not to autograd."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, operands: tuple[Tensor, Tensor | None], add: Any
    ) -> Tensor:
        ctx.inputs, ctx.weight, ctx.add = x.detach(), operands[0], add
        return torch.nn.functional.linear(x, *operands)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.add(gradient, vars(ctx).pop("inputs"))
        return gradient @ ctx.weight if ctx.needs_input_grad[0] else None, None, None, None


class GradientPass(Pass):
    """Adds each chunk's gradients to one sum for each operand, in at least float32.

    Autograd would make a whole new gradient of a weight for every chunk.
    """

    def __init__(self, tensors: dict[Slot, Tensor], wanted: set[Slot], sums: dict[Slot, Tensor]) -> None:
        super().__init__({slot: tensor.detach() for slot, tensor in tensors.items()})
        self.sums, self._wanted = sums, wanted
        self._anchor = torch.empty(0, requires_grad=True)  # makes backward reach a product of fixed inputs
        self._leaves: list[tuple[Slot, Rows | None, Tensor]] = []

    def _leaf(self, slot: Slot, rows: Rows | None, tensor: Tensor) -> Tensor:
        if slot in self._wanted:
            self._leaves.append((slot, rows, tensor := tensor.detach().requires_grad_()))
        return tensor

    def _rows_of(self, slot: Slot, rows: Rows) -> Tensor:
        return self._leaf(slot, rows, super()._rows_of(slot, rows))

    def _whole(self, slot: Slot) -> Tensor:
        return self._leaf(slot, None, self.tensors[slot])

    def _product(self, formula: Product, inputs: Tensor) -> Tensor:
        def add(gradient: Tensor, x: Tensor) -> None:
            if formula.weight in self._wanted:
                self._add_product(
                    formula.weight, *((x, gradient) if formula.is_transposed else (gradient, x))
                )
            if formula.bias and formula.bias in self._wanted:
                (total := self._sum(formula.bias)).add_(gradient.sum(0, dtype=total.dtype))

        has_use = inputs.requires_grad or not self._wanted.isdisjoint((formula.weight, formula.bias))
        anchor = self._anchor if has_use else self._anchor.detach()
        return _SummedProduct.apply(inputs, anchor, self._weight_and_bias(formula), add)  # type: ignore[no-any-return, no-untyped-call]

    def _sum(self, slot: Slot, is_zeroed: bool = True) -> Tensor:
        if slot not in self.sums:
            tensor, make = self.tensors[slot], torch.zeros if is_zeroed else torch.empty
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            self.sums[slot] = make(tensor.shape, dtype=dtype, device=tensor.device)
        return self.sums[slot]

    def _add_product(self, slot: Slot, left: Tensor, right: Tensor) -> None:
        is_first = slot not in self.sums
        total = self._sum(slot, is_zeroed=False)
        if total.dtype == left.dtype:
            total.addmm_(left.t(), right, beta=not is_first)
            return
        for part in chunks_of(len(total), max(_MOST_IN_A_PARTIAL_SUM // total.shape[1], 1)):
            partial = left[:, part].t() @ right
            total[part].copy_(partial) if is_first else total[part].add_(partial)

    def backward(self, results: Sequence[Tensor], given: Sequence[Tensor | None]) -> None:
        """Adds to `sums` the gradients of the latest chunk's operands, `given` those of its results."""
        leaves, self._leaves = self._leaves, []
        gradients = gradients_of(results, given, [*(leaf for *_, leaf in leaves), self._anchor])
        for (slot, rows, _), gradient in zip(leaves, gradients, strict=False):
            if gradient is None:
                continue
            total = self._sum(slot)
            if rows is None:
                total.add_(gradient)
            elif isinstance(rows, slice):
                total.view(-1, total.shape[-1])[rows].add_(gradient)
            else:  # on a GPU index_add_ sums in an order that varies
                total.view(-1, total.shape[-1]).index_put_((rows,), gradient.to(total.dtype), accumulate=True)
