"""What `torch.nn.utils.prune` keeps on a layer."""

import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.utils import prune

from . import sharding
from .members import all_modules, all_parameters

UNMASKED_SUFFIX = "_orig"  # of the parameter behind a pruned weight


def watch_pruning(model: nn.Module | None) -> Callable[[], None]:
    """A pruned layer keeps the masked weight of its last call, and its next mask is chosen from that. The
    result computes that weight again, for each layer that has been called since.
    """
    pruned = [
        (module, hook, weakref.ref(getattr(module, hook._tensor_name)))
        for module in (() if model is None else all_modules(model))
        for hook in module._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    ]

    def mask_again() -> None:
        for module, hook, before in pruned:
            is_sharded = any(map(sharding.is_dtensor, all_parameters(module)))  # its mask is not
            if is_sharded or hook not in module._forward_pre_hooks.values():
                continue
            if (masked := getattr(module, hook._tensor_name)) is not before():
                with torch.set_grad_enabled(masked.requires_grad):
                    hook(module, ())

    return mask_again
