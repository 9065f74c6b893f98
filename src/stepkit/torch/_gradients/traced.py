"""Clipping in PyTorch's own operations, which `torch.compile` can trace into its graph."""

from typing import Any

import torch
from torch import Tensor, nn

from .._compat import sharding
from .parameters import Parameters


def listed(parameters: Parameters) -> list[Any]:
    if isinstance(parameters, nn.Module):
        return list(parameters.parameters())
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def gradients_to_trace(parameters: list[Any]) -> list[Tensor] | None:
    """None where only the eager code gets it right: then the compiler breaks its graph."""
    if not all(isinstance(p, Tensor) for p in parameters) or sharding.has_fsdp1_shards(parameters):
        return None
    grads: list[Any] = [p.grad for p in {id(p): p for p in parameters}.values() if p.grad is not None]
    if not grads:
        return None
    meshes = [getattr(grad, "device_mesh", None) for grad in grads]
    # A parameter of FSDP2's without a gradient may be a gathered copy.
    has_gaps = meshes[0] is not None and not all(hasattr(p, "device_mesh") for p in parameters)
    if has_gaps or any(mesh != meshes[0] for mesh in meshes):
        return None
    return grads if all(grad.layout == torch.strided for grad in grads) else None


def _norm_of(grad: Tensor, order: float) -> Tensor:
    has_float64 = grad.device.type in ("cpu", "cuda")
    wide = torch.promote_types(grad.dtype, torch.float64 if has_float64 else torch.float32)
    return torch.linalg.vector_norm(grad.to(wide), order)  # type: ignore[no-any-return]


def measure(grads: list[Tensor], order: float, max_norm: float | None) -> tuple[Tensor, Tensor]:
    """As `clipping.measure`."""
    with torch.no_grad():
        norms = [_norm_of(grad, order).to(grads[0].device) for grad in grads if grad.numel()]
        norm = torch.linalg.vector_norm(torch.stack(norms), order) if norms else grads[0].real.sum()
        if max_norm is not None:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1)
            factor = torch.where(norm.isfinite(), factor, torch.ones_like(factor))
            # All are read before any is written, since two gradients may share memory.
            scaled = [grad * factor.to(grad.device) for grad in grads]
            for grad, new in zip(grads, scaled, strict=True):
                grad.copy_(new)
    has_double = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
    return norm, norm if has_double else norm.float()


def clamp(grads: list[Tensor], limit: float) -> None:
    with torch.no_grad():
        for grad in grads:
            grad.clamp_(-limit, limit)
