"""Keeps files that were pickled by version 0.1.0 opening: they name modules that have since moved."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_FORMER_MODULES = {
    "block_momentum": ["BlockMomentumOptimizer"],
    "clipping": ["clip_grad_norm_", "clip_grad_value_", "grad_norm"],
    "data_parallel": ["DataParallelOptimizer"],
    "ddp_hook": ["quantized_hook"],
    "ema": ["EMA"],
    "flat": ["gather_grads", "gather_params", "scatter_grads", "scatter_params"],
    "gradient_sums": ["all_reduce_grads"],
    "guard": ["guarded_step"],
    "profiler": ["LayerProfiler"],
    "scheduler": ["SwapScheduler"],
}


def add_former_modules(public: Mapping[str, Any]) -> None:
    """Each has only the names that a stored file looks up in it."""
    for former, names in _FORMER_MODULES.items():
        module = ModuleType(f"{__package__}._{former}")
        vars(module).update({name: public[name] for name in names})
        sys.modules[module.__name__] = module
