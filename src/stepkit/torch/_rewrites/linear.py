"""Recognises a linear layer, however it is written."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool  # the weight has a row for each input feature

    @property
    def width(self) -> int:
        return self.weight.shape[self.is_transposed]

    @property
    def saves_its_input(self) -> bool:
        return torch.is_grad_enabled() and self.weight.requires_grad


def as_linear(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Linear | None:
    """None unless the call multiplies rows by one matrix, and adds at most one row."""
    match name, args, dict(kwargs):
        case "linear", (Tensor(), Tensor(), *rest), named if len(rest) + len(named) <= 1 and named.keys() <= {
            "bias"
        }:
            layer = Linear(args[0], args[1], (*rest, *named.values(), None)[0], False)
        case "matmul" | "__matmul__" | "mm", (Tensor(), Tensor()), named if not named:
            layer = Linear(args[0], args[1], None, True)
        case "addmm", (Tensor(), Tensor(), Tensor()), named if not named:
            layer = Linear(args[1], args[2], args[0], True)
        case _:
            return None
    x, weight, bias, is_transposed = layer
    if x.is_nested or weight.ndim != 2 or x.ndim < 2 or (name.endswith("mm") and x.ndim != 2):
        return None
    has_bias_row = bias is None or (isinstance(bias, Tensor) and bias.shape == (layer.width,))
    return layer if has_bias_row and x.shape[-1] == weight.shape[not is_transposed] else None
