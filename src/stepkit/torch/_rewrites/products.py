"""The rule for linear layers."""

import torch
from torch import Tensor

from .calls import Call, Undeferrable
from .formulas import Product
from .linear import Linear, as_linear


def _type_of_result(layer: Linear, device: torch.device) -> torch.dtype:
    """Finds the type with a 1x1 product, since autocast may change it."""
    x, weight = (torch.zeros(1, 1, dtype=each.dtype, device=device) for each in (layer.x, layer.weight))
    bias = None if layer.bias is None else torch.zeros(1, dtype=layer.bias.dtype, device=device)
    try:
        return torch.nn.functional.linear(x, weight, bias).dtype
    except RuntimeError:
        raise Undeferrable from None


def product(call: Call) -> Tensor:
    """Defers a result that is wider than its input, and computes any other at once."""
    layer = as_linear(call.name, call.args, call.kwargs)
    if not layer or not (dtype := _type_of_result(layer, call.device)).is_floating_point:
        raise Undeferrable
    lead = tuple(layer.x.shape[:-1])
    source, weight = call.rows(layer.x, lead), call.operand(layer.weight)
    bias = None if layer.bias is None else call.operand(layer.bias)
    formula = Product(source, weight, layer.is_transposed, bias, dtype, call.settings)
    assert call.group
    call.group.has_float16 |= dtype is torch.float16
    made, saves = torch.Size(lead).numel() * layer.width * dtype.itemsize, layer.saves_its_input
    has_backward = saves or (torch.is_grad_enabled() and layer.x.requires_grad)
    call.group.note_need(call.input_bytes + made, has_backward * (made + call.input_bytes * (1 + saves)))
    if layer.width > layer.x.shape[-1]:
        return call.defer(formula, lead, torch.empty(layer.width, dtype=dtype, device="meta"))
    return call.compute(formula, lead, is_layer=True)[0]
