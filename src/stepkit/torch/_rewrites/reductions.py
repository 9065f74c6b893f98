"""Calls along a deferred tensor's columns, and the losses that end in one number for each row or for all."""

from typing import Any

import torch
from torch import Tensor

from .._compat import private
from .calls import Call, Undeferrable
from .deferred import DEFERRAL, Deferral, deferral_of
from .formulas import Applied, Formula
from .pointwise import by_rows, pointwise_formula, with_tensors

_WITH_AXIS_SECOND = (
    "softmax log_softmax logsumexp sum mean amax amin max min argmax argmin any all prod var std cumsum sort "
    "count_nonzero gather"
)
# The position of each function's `dim` argument.
ALONG_AN_AXIS = dict.fromkeys(_WITH_AXIS_SECOND.split(), 1) | {"topk": 2, "take_along_dim": 2, "norm": 2}
POINTWISE_LOSSES = (
    "kl_div",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy_with_logits",
)


def _total(call: Call, formula: Formula, lead: tuple[int, ...]) -> Tensor:
    """The sum of all of a formula's elements, in float64."""

    def sums(rows: Tensor) -> Tensor:
        return rows.reshape(len(rows), rows[0].numel() if len(rows) else 1).sum(
            -1, dtype=torch.promote_types(rows.dtype, torch.float32)
        )

    return call.compute(Applied(sums, (formula,)), lead, is_summed=True)[0]


def along_an_axis(call: Call) -> Any:
    deferral, name = call.first_deferral(), call.operation
    tensor, place, args, kwargs = call.args[0], ALONG_AN_AXIS[name], list(call.args), dict(call.kwargs)
    dim = (
        args[place]
        if len(args) > place
        else kwargs.pop("axis", kwargs.get("dim", -1 if name in ("topk", "sort") else None))
    )
    if dim is None and len(args) == 1 and not kwargs:
        return _of_all(call, deferral, name)
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    if type(dim) is not int or dim not in (deferral.axis, deferral.axis + tensor.ndim):
        raise Undeferrable
    if len(args) > place:
        args[place] = -1
    else:
        kwargs["dim"] = -1
    tensors = call.tensors
    for other in tensors[1:]:  # an index, which may cover only some of the rows
        if other.ndim != tensor.ndim or tuple(other.movedim(deferral.axis, -1).shape[:-1]) != deferral.lead:
            raise Undeferrable
    function = with_tensors(call.function, tuple(args), kwargs)
    formula, sample = by_rows(call, function, tensors, deferral.lead, deferral.axis)
    if sample is None:
        raise Undeferrable
    if isinstance(sample, Tensor) and sample.shape == (1, deferral.width):
        result = call.defer(formula, deferral.lead, sample, deferral.axis)
        vars(result)[DEFERRAL].is_contiguous_when_whole = True
        return result
    if name == "logsumexp" and sample.requires_grad:
        # Its backward holds four copies of the scores, and their other uses add one more gradient.
        assert call.group
        call.group.note_need(0, 5 * tensor.nbytes)
    has_columns = private.leaves_of(sample)[0].ndim == 2
    results = call.compute(formula, deferral.lead, deferral.axis if has_columns else -1)
    results = results if name == "sort" else [each.contiguous() for each in results]
    return results[0] if isinstance(sample, Tensor) else type(sample)(results)


def _of_all(call: Call, deferral: Deferral, name: str) -> Tensor:
    """Reduces all elements. Not `max` or `min` with gradients, which ties in different rows would share."""
    tensor = call.args[0]
    if name in ("sum", "mean") and tensor.is_floating_point():
        formula, _ = by_rows(
            call,
            lambda rows: rows.sum(-1, dtype=torch.promote_types(rows.dtype, torch.float32)),
            [tensor],
            deferral.lead,
            deferral.axis,
        )
        dtype = call.function(torch.zeros(1, dtype=tensor.dtype, device=call.device)).dtype
        total: Tensor = _total(call, formula, deferral.lead) / (tensor.numel() if name == "mean" else 1)
        return total.to(dtype)
    if name not in ("sum", "any", "all", "max", "min", "amax", "amin") or (
        tensor.requires_grad and torch.is_grad_enabled() and name not in ("any", "all")
    ):
        raise Undeferrable
    by_row = getattr(torch, f"a{name}" if name in ("max", "min") else name)
    formula, _ = by_rows(call, lambda rows: by_row(rows, -1), [tensor], deferral.lead, deferral.axis)
    return call.function(call.compute(formula, deferral.lead)[0])  # type: ignore[no-any-return]


def pointwise_loss(call: Call) -> Tensor:
    given = call.by_name()
    reduction, first = given["reduction"], given["input"]
    is_weighted_mean = given.get("weight") is not None and reduction == "mean"
    if (
        first.shape != given["target"].shape
        or is_weighted_mean
        or reduction not in ("none", "sum", "mean", "batchmean")
    ):
        raise Undeferrable
    tensors = [each for each in given.values() if isinstance(each, Tensor)]
    function = with_tensors(call.function, (), given | {"reduction": "none"})
    formula, lead, sample, axis = pointwise_formula(call, function, tensors)
    assert sample is not None
    if reduction == "none":
        return call.defer(formula, lead, sample, axis, first)
    count = {"sum": 1, "mean": first.numel(), "batchmean": len(first)}[reduction]
    return _total(call, formula, lead).div(count).to(sample.dtype)


def class_loss(call: Call) -> Tensor:
    given = call.by_name()
    scores, target, weight = given.pop("input"), given.pop("target"), given.pop("weight")
    reduction, loss, deferral = given["reduction"], call.function, deferral_of(scores)
    if not deferral or deferral.axis != 1 - scores.ndim or reduction not in ("none", "sum", "mean"):
        raise Undeferrable
    has_indices = not target.is_floating_point()
    if tuple(target.shape) != (deferral.lead if has_indices else tuple(scores.shape)) or deferral_of(weight):
        raise Undeferrable
    options = given | {"reduction": "none"}

    def by_row(rows: Tensor, targets: Tensor, weights: Tensor | None = None) -> Any:
        targets = targets[:, 0].expand(len(rows)) if has_indices else targets.expand_as(rows)
        return loss(rows, targets, weights if weights is None else weights[0], **options)

    tensors = [scores, target.unsqueeze(1) if has_indices else target]
    if weight is not None:
        tensors.append(weight.view(-1, *[1] * (scores.ndim - 2)))
    formula, sample = by_rows(call, by_row, tensors, deferral.lead, deferral.axis)
    if reduction == "none":
        return call.compute(formula, deferral.lead)[0]
    total = _total(call, formula, deferral.lead)
    if reduction == "mean" and has_indices:
        counts = target.long() != given["ignore_index"]
        count = (counts if weight is None else weight[(target * counts).long()] * counts).sum(
            dtype=torch.float64
        )
        # With every target ignored, PyTorch gives NaN, and gradients of zero.
        has_targets = counts.any()
        total = total / count.where(has_targets, 1) + torch.zeros_like(total).where(has_targets, torch.nan)
    elif reduction == "mean":
        total = total / torch.Size(deferral.lead).numel()
    return total.to(sample.dtype)
