"""Lists what is in a module, with `nn.Module`'s own methods.

A program's class may override `parameters`, as to train only its head, or use these names otherwise.
"""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module, Parameter


def all_parameters(module: Module, recurse: bool = True) -> Iterator[Parameter]:
    return Module.parameters(module, recurse)


def all_buffers(module: Module) -> Iterator[Tensor]:
    return Module.buffers(module)


def all_modules(module: Module) -> Iterator[Module]:
    return Module.modules(module)
