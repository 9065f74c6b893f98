"""Lists what is in a module, with `nn.Module`'s own methods.

A program's class may override `parameters`, as to train only its head, or use these names otherwise.
"""

from torch.nn import Module

parameters_of, buffers_of, modules_of = Module.parameters, Module.buffers, Module.modules
