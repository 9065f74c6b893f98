"""The kinds of module and of tensor that a step has to treat with care. See csrc/torch/step.h."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import origins, private
from .._compat.members import all_modules, all_parameters
from .._compat.modes import FUSED_LAYERS
from .stored import extras_of

# Wrappers that keep their own copies or shards of the weights: the Python module, class name and label.
_WRAPPERS = (
    ("torch.nn.parallel", "DataParallel", "DataParallel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "FullyShardedDataParallel (FSDP)"),
    ("torch.distributed.fsdp", "FSDPModule", "fully_shard (FSDP)"),
)


_CONTAINERS = nn.ParameterList, nn.ParameterDict


def _wrappers() -> dict[type, str]:
    return {getattr(sys.modules[at], name): text for at, name, text in _WRAPPERS if sys.modules.get(at)}


def has_wrapper(model: nn.Module) -> bool:
    kinds = tuple(_wrappers())
    return any(isinstance(module, kinds) for module in all_modules(model))


def held_by_ddp(module: nn.Module) -> list[Tensor]:
    """DDP's reducer refers to each trainable weight, and so holds it in place."""
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    return [p for p in all_parameters(module) if p.requires_grad] if is_ddp else []


def wrapper_refusal(caller: str, module: nn.Module) -> str | None:
    """The error message if the module itself is one of `_WRAPPERS`; otherwise None."""
    name = next((text for kind, text in _wrappers().items() if isinstance(module, kind)), None)
    return name and (
        f"{caller}: model= cannot be used with {name}, which manages the weights' memory itself. "
        "Leave model= out, to swap only activations and optimizer state"
    )


def refuse_wrappers(caller: str, modules: Iterable[nn.Module]) -> None:
    kinds = tuple(_wrappers())
    for module in modules:
        if isinstance(module, kinds):
            raise ValueError(wrapper_refusal(caller, module))


def read_directly(module: nn.Module) -> list[Any]:
    """The parameters and other weights that a call is known to use without calling a child."""
    is_fused = isinstance(module, nn.TransformerEncoderLayer) and not (
        module.training or torch.is_grad_enabled()
    )
    if is_fused or isinstance(module, nn.MultiheadAttention) or private.is_compiled(module):
        parts = list(all_modules(module))
    else:
        parts = [
            module,
            *(each for each in private.children(module).values() if isinstance(each, _CONTAINERS)),
        ]
    return [each for part in parts for each in (*private.own_parameters(part).values(), *extras_of(part))]


class StepParts:
    """What the native step needs of PyTorch and of Python."""

    parameters_name, children_name = private.parameters_name, private.children_name

    def __init__(self, budget: int) -> None:
        self.budget, self.are_hooks_enabled = budget, private.are_hooks_enabled
        self.is_autocast_on = private.is_autocast_on
        self.running_node, self.drop_failed_backward = private.running_node, private.drop_failed_backward
        self.top_hooks, self.own_hooks = private.top_hooks, origins.own_hooks
        self.push_hooks, self.pop_hooks = private.push_hooks, private.pop_hooks

    @staticmethod
    def is_ordinary_type(kind: type[nn.Module]) -> bool:
        """False if a function in this file may treat modules of this class specially."""
        unusual = *FUSED_LAYERS, *_CONTAINERS, *_wrappers(), nn.parallel.DistributedDataParallel
        return not issubclass(kind, unusual) and not private.is_compiled_type(kind)

    @staticmethod
    def must_run_unseen(module: nn.Module) -> bool:
        """Whether the tape must be off for the module, since a torch function mode changes its kernels."""
        return (isinstance(module, FUSED_LAYERS) and not module.training) or private.is_compiled(module)

    @staticmethod
    def describe_tensor(tensor: Any) -> str:
        """The type and shape of a tensor, or of the metadata that a node has for a gradient."""
        is_nested = getattr(tensor, "is_nested", False) or getattr(tensor, "is_nested_tensor", False)
        return f"{str(tensor.dtype).removeprefix('torch.')} {'nested' if is_nested else list(tensor.shape)}"

    @staticmethod
    def describe_node(node: Any) -> tuple[str, str]:
        """The node's name, and a description of the largest gradient that it takes or makes."""
        largest = max(private.gradient_layouts(node), key=lambda each: math.prod(each.shape), default=None)
        return type(node).__name__, StepParts.describe_tensor(largest) if largest else ""

    @staticmethod
    def is_cast_weight(tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return bool(
            node and node.name() == private.cast_node_name and hasattr(node.next_functions[0][0], "variable")
        )
