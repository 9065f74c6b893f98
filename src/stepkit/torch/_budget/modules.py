"""The kinds of module and of tensor that a step has to treat with care. See csrc/torch/step.h."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import private
from .._compat.modes import FUSED_LAYERS

# Each keeps its own pointers to the weights, or its own copies.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "DistributedDataParallel (DDP)"),
    ("torch.nn.parallel", "DataParallel", "DataParallel"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "FullyShardedDataParallel (FSDP)"),
    ("torch.distributed.fsdp", "FSDPModule", "fully_shard (FSDP)"),
)


_CONTAINERS = nn.ParameterList, nn.ParameterDict


def _wrappers() -> dict[type, str]:
    return {getattr(sys.modules[at], name): text for at, name, text in _WRAPPERS if sys.modules.get(at)}


def has_wrapper(model: nn.Module) -> bool:
    kinds = tuple(_wrappers())
    return any(isinstance(module, kinds) for module in model.modules())


def wrapper_refusal(caller: str, module: nn.Module) -> str | None:
    """None unless the module itself is a wrapper."""
    name = next((text for kind, text in _wrappers().items() if isinstance(module, kind)), None)
    return name and (
        f"{caller}: model= cannot be used with {name}, which manages the weights' memory itself. "
        "Leave model= out, to swap only activations and optimizer state"
    )


def refuse_wrappers(caller: str, model: nn.Module) -> None:
    kinds = tuple(_wrappers())
    for module in model.modules():
        if isinstance(module, kinds):
            raise ValueError(wrapper_refusal(caller, module))


def read_directly(module: nn.Module) -> Iterator[Any]:
    """The parameters that a call is known to use without calling a child."""
    is_fused = isinstance(module, nn.TransformerEncoderLayer) and not (
        module.training or torch.is_grad_enabled()
    )
    if is_fused or isinstance(module, nn.MultiheadAttention) or private.is_compiled(module):
        yield from module.parameters()
        return
    yield from private.own_parameters(module).values()
    for child in private.children(module).values():
        if isinstance(child, _CONTAINERS):
            yield from child.parameters()


class StepParts:
    """What the native step needs of PyTorch and of Python."""

    parameters_name, children_name = private.parameters_name, private.children_name

    def __init__(self, budget: int) -> None:
        self.budget, self.are_hooks_enabled = budget, private.are_hooks_enabled

    @staticmethod
    def is_ordinary_type(kind: type[nn.Module]) -> bool:
        """False if `read_directly`, `wrapper_refusal` or `must_run_unseen` may single such a module out."""
        return not issubclass(
            kind, (*FUSED_LAYERS, *_CONTAINERS, *_wrappers())
        ) and not private.is_compiled_type(kind)

    @staticmethod
    def must_run_unseen(module: nn.Module) -> bool:
        """Whether a torch function mode would change its kernels."""
        return (isinstance(module, FUSED_LAYERS) and not module.training) or private.is_compiled(module)

    @staticmethod
    def is_cast_weight(tensor: Tensor) -> bool:
        node = tensor.grad_fn
        return bool(
            node and node.name() == private.cast_node_name and hasattr(node.next_functions[0][0], "variable")
        )
