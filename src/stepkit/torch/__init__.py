"""Clipping, flat gradients, weight averaging, layer times, memory budgets and data parallelism for PyTorch.

`parameters` is a module, a tensor or an iterable of tensors. Tied parameters count once.
"""

# First, since `stepkit run` imports from this package as soon as PyTorch has been imported.
import torch  # noqa: F401

from . import _pickles
from ._budget.memory_budget import MemoryBudget, SwapScheduler
from ._gradients.clipping import clip_grad_norm_, clip_grad_value_, grad_norm
from ._gradients.ema import EMA
from ._gradients.flat import gather_grads, gather_params, scatter_grads, scatter_params
from ._gradients.guard import guarded_step
from ._optimizer.adamw import AdamW
from ._parallel.block_momentum import BlockMomentumOptimizer
from ._parallel.data_parallel import DataParallelOptimizer
from ._parallel.ddp_hook import quantized_hook
from ._parallel.gradient_sums import all_reduce_grads
from ._profiling.profiler import LayerProfiler

__all__ = [
    "EMA",
    "AdamW",
    "BlockMomentumOptimizer",
    "DataParallelOptimizer",
    "LayerProfiler",
    "MemoryBudget",
    "SwapScheduler",
    "all_reduce_grads",
    "clip_grad_norm_",
    "clip_grad_value_",
    "gather_grads",
    "gather_params",
    "grad_norm",
    "guarded_step",
    "quantized_hook",
    "scatter_grads",
    "scatter_params",
]

_pickles.add_former_modules(globals())
