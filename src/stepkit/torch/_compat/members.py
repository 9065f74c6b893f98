"""Lists what is in a module, with `nn.Module`'s own methods.

A program's class may override `parameters`, as to train only its head, or use these names otherwise.
"""

from torch.nn import Module

all_parameters, all_buffers, all_modules = Module.parameters, Module.buffers, Module.modules
