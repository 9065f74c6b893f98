"""Clipping, guarded steps, flat gradients, weight averaging, layer times and memory budgets for PyTorch.

`parameters` is a module, a tensor or an iterable of tensors. Tied parameters count once.
"""

from ._clipping import clip_grad_norm_, clip_grad_value_, grad_norm
from ._ema import EMA
from ._flat import gather_grads, gather_params, scatter_grads, scatter_params
from ._guard import guarded_step
from ._profiler import LayerProfiler
from ._scheduler import SwapScheduler

__all__ = [
    "EMA",
    "LayerProfiler",
    "SwapScheduler",
    "clip_grad_norm_",
    "clip_grad_value_",
    "gather_grads",
    "gather_params",
    "grad_norm",
    "guarded_step",
    "scatter_grads",
    "scatter_params",
]
