"""Gradient norms and clipping."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ... import _core
from ..._arguments import at_least_zero, real_number
from .._compat import sharding
from . import traced
from .parameters import (
    BEYOND_THE_KERNELS,
    Parameters,
    distinct,
    gradient_values,
    warn_of_gradients,
    without_overlap,
)
from .sharded_norm import ShardedGradients

T = TypeVar("T")


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    group: Any = None,
) -> Tensor:
    """Scale the gradients so that their total norm is at most `max_norm`, and return the norm from before.

    It replaces `torch.nn.utils.clip_grad_norm_`. A NaN or infinite norm changes nothing; with
    `error_if_nonfinite`, which waits for the GPU, it raises. The norm of DTensors is the whole model's, and
    `group` adds ranks that hold other parameters. `foreach` matters only for gradients that are left to
    PyTorch.
    """
    caller = "clip_grad_norm_"
    limit = at_least_zero(caller, "max_norm", max_norm)
    exact, reported = _measure_given(caller, parameters, norm_type, limit, foreach, group)
    if error_if_nonfinite and not exact.isfinite():
        # Up to the full stop these are PyTorch's words, which callers match on.
        raise RuntimeError(
            f"{caller}: The total norm of order {float(norm_type)} for gradients from `parameters` is "
            "non-finite, so it cannot be clipped. Pass error_if_nonfinite=False to leave them as they are "
            "and go on"
        )
    return reported


def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Limit each gradient element to [-clip_value, clip_value]. It replaces PyTorch's function."""
    caller = "clip_grad_value_"
    limit = at_least_zero(caller, "clip_value", clip_value)
    if is_compiling():
        parameters = traced.listed(parameters)
        if (grads := traced.gradients_to_trace(parameters)) is not None:
            return traced.clamp(grads, limit)
    warn_of_gradients(caller, tensors := distinct(caller, parameters), stacklevel=2)
    if sharding.is_distributed():
        tensors = sharding.originals(tensors)
    try:
        _on_gradients(lambda grads: _core.clamp(caller, "gradients", grads, limit), tensors, writes=True)
    except BEYOND_THE_KERNELS:
        torch.nn.utils.clip_grad_value_(tensors, limit, foreach)


def grad_norm(parameters: Parameters, norm_type: float | str = 2.0, *, group: Any = None) -> Tensor:
    """The total norm of the gradients: float32, or float64 if any gradient is.

    The norm of DTensors is the whole model's, and `group` adds ranks that hold other parameters.
    """
    return _measure_given("grad_norm", parameters, norm_type, None, None, group)[1]


def _measure_given(
    caller: str,
    parameters: Parameters,
    norm_type: float | str,
    max_norm: float | None,
    foreach: bool | None,
    group: Any,
) -> tuple[Tensor, Tensor]:
    order = real_number(caller, "norm_type", norm_type)
    if order != order:
        raise ValueError(f"{caller}: norm_type is nan; expected a number or inf")
    if is_compiling() and group is None:
        parameters = traced.listed(parameters)
        if (grads := traced.gradients_to_trace(parameters)) is not None:
            return traced.measure(grads, order, max_norm)
    warn_of_gradients(caller, tensors := distinct(caller, parameters), stacklevel=3)
    return measure(caller, tensors, order, max_norm, foreach, group)


def _needs_other_ranks(caller: str, parameters: list[Tensor], order: float, group: Any) -> bool:
    if group is not None:
        if order <= 0:
            raise ValueError(f"{caller}: norm_type is {order:g}; with a group, expected a number above 0")
        return True
    if sharding.has_fsdp1_shards(parameters):
        raise ValueError(
            f"{caller}: these are shards of FullyShardedDataParallel (FSDP1), which pass for plain tensors. "
            "Pass the group that they are sharded over as group=, or use fully_shard (FSDP2)"
        )
    return order > 0 and sharding.has_dtensors(parameters) and parameters[0].device.type in ("cpu", "cuda")


def measure(
    caller: str,
    parameters: list[Tensor],
    order: float,
    max_norm: float | None = None,
    foreach: bool | None = None,
    group: Any = None,
    overflows: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Clips if there is a `max_norm`. Returns the norm at full precision, and in the public API's dtype.

    `overflows` are a loss scaler's flags. Ranks that share a model come to agree on them.
    """
    suits_kernels = order > 0
    if group is not None or sharding.is_distributed():
        parameters = sharding.originals(parameters)
        if _needs_other_ranks(caller, parameters, order, group):
            gradients = ShardedGradients(caller, parameters, group, writable=max_norm is not None)
            total = gradients.norm(order, overflows)
            for flag in overflows:
                sharding.local(flag).masked_fill_(~total.isfinite().to(flag.device), 1)
            if max_norm is not None:
                gradients.clip(total, max_norm)
            return total, gradients.reported(total)
        suits_kernels &= not sharding.has_dtensors(parameters)

    def kernel(grads: Sequence[Tensor | None]) -> tuple[Tensor | None, bool]:
        if max_norm is None:
            return _core.norm(caller, "gradients", grads, order)
        return _core.clip(caller, "gradients", grads, max_norm, order)

    try:
        if suits_kernels:
            norm, has_double = _on_gradients(kernel, parameters, writes=max_norm is not None)
            norm = torch.zeros((), dtype=torch.float32, device="cpu") if norm is None else norm
            return norm, norm if has_double else norm.float()
    except BEYOND_THE_KERNELS:
        pass
    norm = _measure_with_pytorch(parameters, order, max_norm, foreach)
    return norm, norm if norm.dtype == torch.float64 else norm.float()


def _on_gradients(
    kernel: Callable[[Sequence[Tensor | None]], T], parameters: list[Tensor], *, writes: bool
) -> T:
    # A refused call writes nothing, so the common case needs no checks first.
    try:
        return kernel(_core.gradients(parameters))
    except (_core.UnreadableError, _core.OverlapError):
        pass
    return without_overlap(lambda: kernel(gradient_values(parameters, writable=writes)), parameters)


def _measure_with_pytorch(
    parameters: list[Tensor], order: float, max_norm: float | None, foreach: bool | None
) -> Tensor:
    values = [
        p.grad if sharding.is_dtensor(p) else gradient_values([p], writable=False)[0] for p in parameters
    ]
    grads = [grad for grad in values if grad is not None]
    norm: Tensor = torch.nn.utils.get_total_norm(grads, order, foreach=foreach)
    if max_norm is not None and max_norm < float("inf"):
        # A norm of 0 clips nothing.
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm.nan_to_num(0.0, 0.0), foreach)
    return norm
