"""Estimates from its arguments how much a product, a convolution or attention will allocate."""

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A large result is usually followed by a call that makes another, and in backward it gets a gradient.
_COPIES = 2
_TRANSPOSED_COPIES = 3  # that a transposed convolution holds of its result on the CPU


class LargestProduct(NamedTuple):
    nbytes: int = 0
    module: str = ""  # the name of the Python module that made the call


def calling_module() -> str:
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("stepkit", "torch"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")) if frame else ""


def _convolution_elements(
    x: Tensor, weight: Tensor, is_transposed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> int:
    """The size of the result, apart from its edges."""
    axes, stride = weight.ndim - 2, args[3] if len(args) > 3 else kwargs.get("stride", 1)
    strides = stride if isinstance(stride, tuple | list) else [stride]
    if not (0 < axes < x.ndim and all(type(each) is int and each > 0 for each in strides)):
        return 0
    scale = math.prod(strides) ** (axes if len(strides) == 1 else 1)
    positions = x.numel() // max(x.shape[-axes - 1], 1)
    if not is_transposed:
        return int(positions * len(weight) // scale)
    groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
    return int(positions * weight.shape[1] * groups * scale)


def bytes_for(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The estimate for a call of the function `name`; 0 if the arguments are not understood."""
    tensors = [each for each in args if isinstance(each, Tensor) and not each.is_nested and each.ndim >= 2]
    if len(tensors) < 2:
        return 0
    first, second = tensors[:2] if name == "linear" or "attention" in name or "conv" in name else tensors[-2:]
    if name == "linear":
        elements = first.shape[:-1].numel() * len(second)
    elif "attention" in name:
        # On the CPU, dropout rules out the fused kernel, so the whole matrix of attention weights is made.
        has_weights = first.is_cpu and (
            kwargs.get("dropout_p") or any(isinstance(p, float) and p for p in args[4:5])
        )
        elements = 2 * first.shape[:-1].numel() * second.shape[-2] if has_weights else first.numel()
    elif "conv" in name:
        elements = _convolution_elements(first, second, "transpose" in name, args, kwargs)
    else:
        batch = max(first.shape[:-2].numel(), second.shape[:-2].numel())
        elements = batch * first.shape[-2] * second.shape[-1]
    gradient = second.nbytes if second.requires_grad and torch.is_grad_enabled() else 0
    copies = _TRANSPOSED_COPIES if "transpose" in name else _COPIES
    return copies * max(elements * first.element_size(), gradient)
