"""A model's gradients or weights as one flat tensor."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ... import _core, _frameworks
from .._compat import sharding
from .parameters import Parameters, distinct, is_sparse, trainable, without_overlap
from .weights import copy


def gather_grads(
    parameters: Parameters,
    out: Tensor | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The trainable parameters' gradients, times `scale`, as one flat tensor. A missing one gives zeros."""
    caller = "gather_grads"
    tensors = trainable(caller, parameters)
    grads = _core.gradients(tensors)
    try:
        return _gather(caller, "gradients", grads, out, dtype, scale, tensors)
    except _core.UnreadableError:
        if not any(map(is_sparse, grads)):
            raise
    dense = [grad.to_dense() if grad is not None and is_sparse(grad) else grad for grad in grads]
    return _gather(caller, "gradients", dense, out, dtype, scale, tensors)


def scatter_grads(
    parameters: Parameters,
    flat: Tensor,
    *,
    scale: float = 1.0,
    missing: Literal["allocate", "skip"] = "allocate",
) -> None:
    """Set the trainable parameters' gradients to `flat` times `scale`: the inverse of `gather_grads`.

    A missing gradient is allocated with its parameter's strides, or stays None with `missing="skip"`. A
    sparse one is replaced by a dense one.
    """
    caller = "scatter_grads"
    if missing not in ("allocate", "skip"):
        raise ValueError(f"{caller}: missing is {missing!r}; expected 'allocate' or 'skip'")
    tensors = trainable(caller, parameters)

    def scatter(replace_sparse: bool) -> None:
        grads = list(_core.gradients(tensors))
        new = [i for i, grad in enumerate(grads) if grad is None] if missing == "allocate" else []
        if replace_sparse:
            new += [i for i, grad in enumerate(grads) if is_sparse(grad)]
        for i in new:
            grads[i] = torch.empty_like(tensors[i], dtype=getattr(tensors[i], "grad_dtype", None))
        _core.scatter(caller, "gradients", flat, grads, scale, 1, tensors)
        for i in new:
            tensors[i].grad = grads[i]

    try:
        return scatter(replace_sparse=False)
    except (_core.UnreadableError, _core.OverlapError):
        pass
    return without_overlap(lambda: scatter(replace_sparse=True), tensors)


def gather_params(
    parameters: Parameters, out: Tensor | None = None, *, dtype: torch.dtype | str | None = None
) -> Tensor:
    """All the parameters, frozen ones too, as one flat tensor. DTensors are gathered from their ranks."""
    caller = "gather_params"
    tensors = distinct(caller, parameters)
    if sharding.has_dtensors(tensors):
        tensors = [sharding.laid_out_like(tensor, None) for tensor in tensors]
    return _gather(caller, "parameters", tensors, out, dtype, 1.0, None)


def scatter_params(parameters: Parameters, flat: Tensor) -> None:
    """Copy `flat` into the parameters: the inverse of `gather_params`. A DTensor takes its shard of it."""
    caller = "scatter_params"
    tensors = sharding.originals(distinct(caller, parameters))
    sharding.drop_cached_copies(tensors)
    if not sharding.has_dtensors(tensors):
        return _core.scatter(caller, "parameters", flat, tensors, 1.0, 1, None)
    whole = [torch.empty(p.shape, dtype=p.dtype, device=p.device) for p in tensors]
    _core.scatter(caller, "parameters", flat, whole, 1.0, 1, None)
    return copy(caller, tensors, whole)


def _gather(
    caller: str,
    argument: str,
    tensors: Sequence[Tensor | None],
    out: Tensor | None,
    dtype: torch.dtype | str | None,
    scale: float,
    stand_ins: list[Tensor] | None,
) -> Tensor:
    name = _frameworks.dtype_name(caller, dtype)
    flat: Tensor | None = _core.gather(caller, argument, tensors, out, name, scale, 1, stand_ins)
    return torch.empty(0, dtype=getattr(torch, name or "float32")) if flat is None else flat
