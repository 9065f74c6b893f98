"""From `parameters` and `optimizer` arguments to what stepkit can work with."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import _core
from .._compat import private, sharding

Parameters = torch.nn.Module | Tensor | Iterable[Tensor]
T = TypeVar("T")
_MAX_WRAPPERS = 8

# Wrapper subclasses, other kinds of device, and GPUs in a build without CUDA.
BEYOND_THE_KERNELS = (_core.UnreadableError, _core.UnreachableError)
# A 16-bit average cannot take in a step of a thousandth of a difference.
WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def distinct(caller: str, parameters: Parameters) -> list[Tensor]:
    if isinstance(parameters, torch.nn.Module):
        parameters = list(parameters.parameters())
    return _core.distinct(caller, parameters, Tensor, False)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def trainable(caller: str, parameters: Parameters) -> list[Tensor]:
    """For a public function that works on their gradients."""
    if not isinstance(parameters, list):
        parameters = distinct(caller, parameters)
    tensors: list[Tensor] = _core.distinct(caller, parameters, Tensor, True)
    warn_of_gradients(caller, parameters, stacklevel=3)
    return tensors


def warn_of_gradients(caller: str, tensors: list[Tensor], stacklevel: int) -> None:
    """`stacklevel` is as the caller would give it to `warnings.warn`."""
    for tensor in tensors:
        if isinstance(tensor, torch.nn.Parameter) or tensor.retains_grad:
            return
        # With create_graph, a gradient requires one too, but it is no leaf.
        if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
            return
    if tensors:
        warnings.warn(
            f"{caller}: none of the tensors is a parameter or has a .grad, so there are no gradients to use. "
            "Pass the parameters and not their gradients; stepkit.norm, stepkit.clip_ and stepkit.gather "
            "take those",
            stacklevel=stacklevel + 1,
        )


def is_sparse(tensor: Tensor | None) -> bool:
    return tensor is not None and str(tensor.layout).startswith("torch.sparse")


def summed_gradient(parameter: Any, *, writable: bool) -> Any:
    """A DTensor's gradient may be `Partial`: each rank has a term of a sum, which is then taken."""
    grad = parameter.grad
    if any(placement.is_partial() for placement in grad.placements):
        whole = torch.distributed.tensor.Replicate()
        grad = grad.detach().redistribute(
            placements=[whole if p.is_partial() else p for p in grad.placements]
        )
        grad = sharding.with_shard(grad, sharding.shard_of(grad))
        if writable:
            parameter.grad = grad
    return grad


def gradient_values(parameters: list[Tensor], *, writable: bool) -> list[Tensor | None]:
    """Each gradient as a dense tensor with one element per entry that this rank stores.

    If `writable`, they are views.
    """
    values: list[Tensor | None] = []
    for parameter in parameters:
        grad = parameter.grad
        if sharding.is_dtensor(grad):
            grad = sharding.shard_of(summed_gradient(parameter, writable=writable))
        elif grad is not None and grad.is_sparse:
            # Repeated indices stand for their sum.
            grad = grad.coalesce()
            if writable:
                parameter.grad = grad
        values.append(grad.detach().values() if grad is not None and is_sparse(grad) else grad)
    return values


def without_overlap(write: Callable[[], T], parameters: list[Tensor]) -> T:
    """Calls `write`, and if it finds that gradients overlap, separates them and calls it again."""
    try:
        return write()
    except _core.OverlapError:
        _unshare_gradients(parameters)
    return write()


def address_range(tensor: Tensor) -> tuple[int, int]:
    """From the first byte of a dense tensor that has elements, to past its last."""
    begin = tensor.data_ptr()
    if tensor.is_contiguous():
        return begin, begin + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return begin, begin + (last + 1) * tensor.element_size()


def _unshare_gradients(parameters: list[Tensor]) -> None:
    """Gives every gradient its own memory. Autograd can hand two parameters views of one tensor."""
    spans = []
    for index, values in enumerate(gradient_values(parameters, writable=True)):
        if type(values) is Tensor and values.numel() > 0:
            begin, end = address_range(values)
            spans.append((begin, end, index, end - begin < values.nbytes))
    reach = 0
    for begin, end, index, is_expanded in sorted(spans):
        grad = parameters[index].grad
        if grad is not None and (begin < reach or is_expanded):
            parameters[index].grad = grad.clone()
        else:
            reach = end


def unwrapped(optimizer: Any) -> torch.optim.Optimizer | None:
    """Accelerate's and Lightning's wrappers pass for optimizers, but only the one inside runs hooks."""
    for _ in range(_MAX_WRAPPERS):
        if private.runs_step_hooks(optimizer):
            return optimizer  # type: ignore[no-any-return]
        optimizer = getattr(optimizer, "optimizer", None) or getattr(optimizer, "_optimizer", None)
    return None


def with_hooks(caller: str, optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer, or the one that it wraps under any name."""
    members = vars(optimizer).values() if isinstance(optimizer, torch.optim.Optimizer) else ()
    inner = [each for each in members if isinstance(each, torch.optim.Optimizer)]
    if (found := unwrapped(optimizer)) is not None or (len(inner) == 1 and (found := unwrapped(*inner))):
        return found
    if isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"{caller}: {type(optimizer).__name__} has not called Optimizer.__init__, so it runs no hooks. "
            "Pass the optimizer that it wraps"
        )
    raise TypeError(
        f"{caller}: optimizer is of type {type(optimizer).__name__}; expected a torch.optim.Optimizer"
    )
