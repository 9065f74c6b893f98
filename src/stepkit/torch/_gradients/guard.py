"""An optimizer step that a non-finite gradient cannot spoil."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState

from ..._arguments import at_least_zero
from .._compat import private, scalers, sharding
from .clipping import measure
from .parameters import distinct, parameters_of, unwrapped

# Their fused kernels do nothing when `optimizer.found_inf` is 1. A subclass's step might do more.
_SKIP_ON_DEVICE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


class GradientChecks(NamedTuple):
    """What a loss scaler, or `guarded_step`, knows of this rank's gradients."""

    scale: float = 1.0
    overflowed: bool = False
    max_norm: float | None = None


class SelfGuarding(torch.optim.Optimizer):
    """An optimizer that checks and clips inside `step`, after summing gradients over ranks."""

    _guard: GradientChecks | None = None
    grad_norm: Tensor
    """The norm, before clipping, of the gradient that the last step used."""


class StepChecks(NamedTuple):
    """What a loss scaler, or `guarded_step`, asks of a step, in tensors that may be on a GPU."""

    scale: Tensor | None = None  # of the gradients, if they have not been unscaled
    overflows: Sequence[Tensor] = ()
    max_norm: float | None = None
    group: Any = None


class FusedGuarding(torch.optim.Optimizer):
    """An optimizer whose kernel unscales, clips and skips."""

    _checks: StepChecks | None = None


@contextlib.contextmanager
def dropping_scale_on_error(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """If a step raises, GradScaler leaves its scale on the optimizer, and would apply it twice next time."""
    try:
        yield
    except BaseException:
        for name in "grad_scale", "found_inf":
            vars(optimizer).pop(name, None)
        raise


def only_creates_state(optimizer: torch.optim.Optimizer) -> bool:
    """For an optimizer with no state, torch.distributed.checkpoint takes a step of size zero."""
    groups = optimizer.param_groups
    if optimizer.state or torch.is_grad_enabled() or any(group.get("lr") for group in groups):
        return False
    trainable = (p for group in groups for p in group["params"] if p.requires_grad)
    return all(p.grad is not None and not sharding.local(p.grad).any() for p in trainable)


def guarded_step(
    optimizer: torch.optim.Optimizer,
    max_norm: float | None = None,
    *,
    scaler: GradScaler | None = None,
    group: Any = None,
) -> Tensor:
    """Unscale, clip to `max_norm`, and step unless a gradient is NaN or infinite. Returns the unclipped norm.

    A skipped step leaves the weights and the optimizer's state as they were. With a fused optimizer whose
    state exists, nothing waits for the GPU. Call `scaler.update()` afterwards, as usual. The ranks of a
    sharded model skip together, and `group` adds ranks that hold other parameters.
    """
    caller = "guarded_step"
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"{caller}: optimizer is of type {type(optimizer).__name__}; expected an optimizer")
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"{caller}: scaler is of type {type(scaler).__name__}; expected a GradScaler")
    limit = None if max_norm is None else at_least_zero(caller, "max_norm", max_norm)
    parameters = distinct(caller, parameters_of(optimizer))
    if group is not None and isinstance(unwrapped(optimizer), SelfGuarding):
        raise ValueError(f"{caller}: a data-parallel optimizer clips by itself, and takes no group here")
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    if isinstance(inner := unwrapped(optimizer), FusedGuarding):
        return _fused_step(optimizer, inner, StepChecks(max_norm=limit, group=group), scaler)
    overflows = _unscale_once(scaler, optimizer) if scaler else []
    if isinstance(inner, SelfGuarding):
        inner._guard = GradientChecks(overflowed=any(overflows), max_norm=limit)
        try:
            optimizer.step()
        finally:
            inner._guard = None
        return inner.grad_norm

    exact, reported = measure(caller, parameters, 2.0, limit, None, group, overflows)
    if _can_skip_on_device(optimizer, exact) and not sharding.has_dtensors(parameters):
        skip = exact.mul(0).isnan().float()
        for overflow in overflows:
            skip = skip.maximum(overflow.to(skip.device).reshape(()).clamp(max=1))
        _step_unless(optimizer, skip)
    # On a device that the kernels do not serve, the norm is PyTorch's, and may be a DTensor.
    elif getattr(exact, "full_tensor", lambda: exact)().isfinite() and not any(overflows):
        optimizer.step()
    return reported


def _fused_step(
    optimizer: torch.optim.Optimizer, inner: Any, checks: StepChecks, scaler: GradScaler | None
) -> Tensor:
    """The kernel does the scaler's work, and the scaler is told of the outcome."""
    record = private.scaler_record(scaler, optimizer) if scaler else {}
    is_scaled = bool(scaler) and record["stage"] is OptState.READY
    if scaler and is_scaled:
        scalers.note(scaler, optimizer)
        device = sharding.local(parameters_of(optimizer)[0]).device
        checks = checks._replace(scale=scaler.scale(torch.ones((), dtype=torch.float32, device=device)))
    elif scaler:
        checks = checks._replace(overflows=_unscale_once(scaler, optimizer))
    inner._checks = checks
    try:
        optimizer.step()
    finally:
        inner._checks = None
    norm: Tensor = inner.grad_norm
    if is_scaled:
        record.update(stage=OptState.STEPPED, found_inf_per_device={norm.device: (~norm.isfinite()).float()})
    return norm


def _unscale_once(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Returns the scaler's overflow flags, which stay set even if the caller has clamped the infinity."""
    record = private.scaler_record(scaler, optimizer)
    if record["stage"] is not OptState.UNSCALED:
        scaler.unscale_(optimizer)
    record["stage"] = OptState.STEPPED
    return list(record["found_inf_per_device"].values())


def _can_skip_on_device(optimizer: torch.optim.Optimizer, norm: Tensor) -> bool:
    groups = optimizer.param_groups
    if type(optimizer) not in _SKIP_ON_DEVICE or not all(group.get("fused") for group in groups):
        return False
    is_sgd, on_gpu, state = type(optimizer) is torch.optim.SGD, norm.is_cuda, optimizer.state
    for group in groups:
        # A step creates missing state even when it skips, and SGD then leaves its momentum uninitialised.
        needed = "step" if not is_sgd else "momentum_buffer" if group["momentum"] else None
        for p in group["params"]:
            if p.grad is not None and (
                p.is_cuda != on_gpu or (needed and state.get(p, {}).get(needed) is None)
            ):
                return False
    return True


def _step_unless(optimizer: Any, found_inf: Tensor) -> None:
    optimizer.found_inf = found_inf
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf
