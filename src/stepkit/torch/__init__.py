"""Clipping, guarded steps, flat gradients and weight averaging for PyTorch.

`parameters` is a module, a tensor or an iterable of tensors. Tied parameters count once.
"""

from ._clipping import clip_grad_norm_, clip_grad_value_, grad_norm
from ._ema import EMA
from ._flat import gather_grads, gather_params, scatter_grads, scatter_params
from ._guard import guarded_step

__all__ = [
    "EMA",
    "clip_grad_norm_",
    "clip_grad_value_",
    "gather_grads",
    "gather_params",
    "grad_norm",
    "guarded_step",
    "scatter_grads",
    "scatter_params",
]
