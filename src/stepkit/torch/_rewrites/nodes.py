"""The autograd nodes of deferred tensors, and of the results that are computed from them in chunks.

A deferred tensor's gradient is never stored whole. The node that computed chunks works out the gradients of
all operands below it, and leaves them in their slots. It passes a `Receipt` down in place of the gradient,
and each node that gets a receipt takes its own operands' gradients from the slots. So hooks, DDP's reducer
and `autograd.grad` see each operand's gradient once, at its usual place in the graph.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import private
from .formulas import Formula, GradientPass, Pass, Slot, chunks_of, gradients_of, slots_with_gradients
from .owner import Owner


@dataclass(frozen=True)
class Job:
    """A formula, with the shape and the chunks to compute it in. It holds no operand."""

    owner: Owner
    formula: Formula
    lead: tuple[int, ...]  # the shape that its rows have in the results
    rows_in_chunk: int
    chunk_bytes: int  # the most that a chunk's forward and backward take
    axis: int = -1  # where the columns are in the result
    is_summed: bool = False  # the result is the sum of all rows, in float64

    def chunks(self) -> Iterator[slice]:
        return chunks_of(torch.Size(self.lead).numel(), self.rows_in_chunk)

    def as_rows(self, gradient: Tensor) -> Tensor:
        count = torch.Size(self.lead).numel()
        if self.is_summed:
            return gradient.expand(count)
        if gradient.ndim == len(self.lead):
            return gradient.reshape(count)
        return gradient.movedim(self.axis, -1).reshape(count, gradient.shape[self.axis])


class Operands(NamedTuple):
    tensors: dict[Slot, Tensor]  # all that a formula reads
    own: list[Slot]  # the operands that the formula's last call added
    trained: set[Slot]
    paths: Counter[Slot]  # as in deferred.Deferral


@dataclass(frozen=True, eq=False)
class Sender:
    """One run of a node that has put gradients in slots. They are right only if its receipt arrives once by
    each of these `paths`, and so no hook or Function on the way has dropped, doubled or redirected it.
    """

    paths: Counter[Slot]


class Receipt(Tensor):
    """Stands for a deferred tensor's gradient. `dense` is the part that came as an ordinary tensor."""

    senders: Counter[Sender]  # with the number of paths by which each has come so far
    dense: Tensor | None
    owner: Owner
    __torch_function__ = private.no_torch_function

    @staticmethod
    def like(model: Tensor, device: torch.device, owner: Owner, senders: Counter[Sender]) -> "Receipt":
        receipt: Receipt = private.wrapper_like(Receipt, model, device)
        receipt.senders, receipt.dense, receipt.owner = senders, None, owner
        return receipt

    @classmethod
    def __torch_dispatch__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        receipts = [each for each in private.leaves_of((args, kwargs)) if isinstance(each, Receipt)]
        first = receipts[0]
        if function is not torch.ops.aten.add.Tensor or kwargs or not isinstance(args[1], Tensor):
            is_check = function is torch.ops.aten.isnan.default and torch.is_anomaly_enabled()
            reader = (
                "anomaly detection, unless it has check_nan=False,"
                if is_check
                else f"{function}, in backward,"
            )
            raise first.owner.refusal(reader, "reads the gradient of", first.nbytes)
        total = Receipt.like(first, first.device, first.owner, _senders_of(receipts))
        dense = [part for each in args if (part := getattr(each, "dense", each)) is not None]
        total.dense = sum(dense[1:], dense[0]).expand(first.shape) if dense else None
        return total

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        raise self.owner.refusal("repr", "reads the gradient of", self.nbytes)


def _senders_of(gradients: Iterable[Tensor | None]) -> Counter[Sender]:
    return sum((each.senders for each in gradients if isinstance(each, Receipt)), Counter[Sender]())


@contextlib.contextmanager
def private_graph() -> Iterator[None]:
    """A block for one chunk's short-lived graph, whose saved tensors are hidden from all outer hooks."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def _sum_bytes(tensors: dict[Slot, Tensor], slots: set[Slot]) -> int:
    return sum(4 * tensors[slot].numel() for slot in slots)


def compute(
    job: Job, tensors: dict[Slot, Tensor], eager: set[Slot]
) -> tuple[list[Tensor], dict[Slot, Tensor]]:
    """Returns the results, and for a summed job its gradients with respect to the `eager` operands."""
    results: list[Tensor] = []
    count, sums = torch.Size(job.lead).numel(), dict[Slot, Tensor]()
    with job.owner.room_for(list(tensors.values()), job.chunk_bytes + _sum_bytes(tensors, eager)):
        work = GradientPass(tensors, eager, sums) if eager else Pass(tensors)
        for rows in job.chunks():
            with private_graph() if eager else torch.no_grad():
                parts = work.results(job.formula, rows)
            if isinstance(work, GradientPass):
                work.backward(parts, [torch.ones_like(parts[0])])
            results = results or [part.new_empty((count, *part.shape[1:])) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows] = part.detach()
            del parts, part
        del work
    if job.is_summed:
        return [results[0].sum(dtype=torch.float64)], sums
    shaped = (result.view(job.lead + result.shape[1:]) for result in results)
    # Autograd forbids writing to a view that a Function returns.
    return [(each.movedim(-1, job.axis) if each.ndim else each).detach() for each in shaped], sums


def _replay(job: Job, tensors: dict[Slot, Tensor], wanted: set[Slot], given: list[Tensor | None]) -> None:
    """Computes each chunk again, and adds its gradients to those in the slots."""
    sums = {slot: slot.gradient for slot in wanted if slot.gradient is not None}
    with job.owner.room_for(
        list(tensors.values()), job.chunk_bytes + _sum_bytes(tensors, wanted - set(sums))
    ):
        work = GradientPass(tensors, wanted, sums)
        for rows in job.chunks():
            with private_graph():
                parts = work.results(job.formula, rows)
            work.backward(parts, [g if g is None else g[rows] for g in given])
            del parts
        del work
    for slot, total in sums.items():
        slot.gradient = total


def _replay_plainly(
    job: Job, tensors: dict[Slot, Tensor], wanted: set[Slot], given: list[Tensor | None]
) -> None:
    """As `_replay`, with PyTorch's own backward, which is differentiable and rounds as the plain run does."""
    keeps_history, slots = torch.is_grad_enabled(), list(wanted)
    with torch.enable_grad():
        # Backward stops at these aliases, even if one operand was computed from another.
        aliases = {slot: tensor.view_as(tensor) for slot, tensor in tensors.items()}
    aliases |= {
        slot: tensors[slot].detach().requires_grad_() for slot in slots if not aliases[slot].requires_grad
    }
    for rows in job.chunks():
        with torch.enable_grad():
            parts = Pass(aliases).results(job.formula, rows)
        own = [g if g is None else g[rows] for g in given]
        for slot, gradient in zip(
            slots, gradients_of(parts, own, [aliases[s] for s in slots], keeps_history), strict=True
        ):
            _add(slot, gradient)


def _add(slot: Slot, gradient: Tensor | None) -> None:
    if gradient is not None and slot.gradient is not None:
        gradient = gradient + slot.gradient if torch.is_grad_enabled() else slot.gradient.add_(gradient)
    slot.gradient = slot.gradient if gradient is None else gradient


def _is_vector(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() == max(tensor.shape, default=1)


class Node(torch.autograd.Function):
    """The node of one call. Its inputs are the operands that the call adds, and then its deferred arguments.

    `make(eager)` returns the results, and any gradients of the `eager` operands that it computed with them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        job: Job,
        operands: Operands,
        make: Callable[[set[Slot]], tuple[list[Tensor], dict[Slot, Tensor]]],
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.job, ctx.own, ctx.slots, ctx.paths = job, operands.own, list(operands.tensors), operands.paths
        ctx.wanted = slots_with_gradients(job.formula) & operands.trained
        ctx.inputs = [(private.meta_like(each), each.device) for each in inputs]
        results, sums = make(ctx.wanted)
        ctx.eager = list(sums)
        # Plain autograd saves no bias or other added vector, so a program may change it before backward.
        ctx.vectors = {slot: each for slot, each in operands.tensors.items() if _is_vector(each)}
        saved = (each.clone() if slot in ctx.vectors else each for slot, each in operands.tensors.items())
        ctx.save_for_backward(*saved, *sums.values())
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        senders = _senders_of(given)
        dense = [each.dense if isinstance(each, Receipt) else each for each in given]
        # Unpacking may run a checkpoint again, whose calls the program's modes have to see.
        saved = ctx.saved_tensors if any(each is not None for each in dense) else None
        with private.without_modes():
            if saved:
                senders[_send(ctx, saved, dense)] = 1
            return None, None, None, *_hand_down(ctx, senders)


def _send(ctx: Any, saved: tuple[Tensor, ...], given: list[Tensor | None]) -> Sender:
    """Puts the gradients of all operands below the node in their slots."""
    job, sender = ctx.job, Sender(ctx.paths)
    for slot in ctx.wanted:
        if slot.backward_pass != private.graph_task_id():
            slot.gradient, slot.senders, slot.backward_pass = None, set(), private.graph_task_id()
        slot.senders.add(sender)
    if ctx.eager and not torch.is_grad_enabled():
        for slot, total in zip(ctx.eager, saved[len(ctx.slots) :], strict=True):
            scale = given[0].to(total.dtype)  # type: ignore[union-attr]
            # Multiply into a new tensor, to which autograd can add a tied weight's other gradient in place.
            _add(slot, total * scale)
    else:
        is_plain = torch.is_grad_enabled() or not job.chunk_bytes
        rows = [each if each is None else job.as_rows(each) for each in given]
        tensors = dict(zip(ctx.slots, saved, strict=False))
        for slot, vector in ctx.vectors.items() if torch.is_grad_enabled() else ():
            if vector.requires_grad:  # The copy's values, with the vector's history.
                tensors[slot] = tensors[slot] + (vector - vector.detach()).nan_to_num()
        (_replay_plainly if is_plain else _replay)(job, tensors, ctx.wanted, rows)
    return sender


def _hand_down(ctx: Any, senders: Counter[Sender]) -> Iterator[Tensor | None]:
    owner = ctx.job.owner
    for place, (model, device) in enumerate(ctx.inputs):
        if place >= len(ctx.own):
            yield (
                Receipt.like(model, device, owner, senders)
                if senders and ctx.needs_input_grad[3 + place]
                else None
            )
            continue
        slot = ctx.own[place]
        gradient, slot.gradient = slot.gradient, None
        is_current = slot.backward_pass == private.graph_task_id() and not slot.senders.isdisjoint(senders)
        is_incomplete = is_current and gradient is not None and not slot.senders.issubset(senders)
        is_miscounted = any(count != sender.paths[slot] for sender, count in senders.items())
        if is_incomplete or (is_miscounted and ctx.needs_input_grad[3 + place]):
            raise owner.refusal(
                "a hook or a Function, in backward,", "replaces the gradient of", model.nbytes
            )
        yield gradient.to(model.dtype) if is_current and gradient is not None else None
