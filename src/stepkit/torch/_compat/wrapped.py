"""Finds the function of PyTorch's that was really called, where the program has put a wrapper in its place.

PyTorch tells a `__torch_function__` handler what was called by looking the name up again. After
`F.softmax = wrapper`, the original `softmax` therefore reports `wrapper`, which is already running. A handler
that called it would run it twice.
"""

import functools
import os
import types
from typing import Any

import torch
from torch.overrides import handle_torch_function

NATIVE_TYPES = frozenset((types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType))
_PYTORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_HANDLING = handle_torch_function.__code__
_rebuilt: dict[types.CodeType, types.FunctionType] = {}


def original_of(reported: Any, caller: types.FrameType) -> Any:
    """`reported` is the function that a handler was given, and `caller` the frame that called the handler."""
    if type(reported) is types.FunctionType:  # `functools.wraps` copies the name and module, but not the code
        if reported.__code__.co_filename.startswith(_PYTORCH_FOLDER):
            return reported
    elif type(reported).__module__.partition(".")[0] in ("torch", "builtins"):
        return reported
    if caller.f_code is _HANDLING and caller.f_back:
        return _running_in(caller.f_back, reported)
    base = torch._C.TensorBase
    names = [name for name in _native_methods() & vars(torch.Tensor).keys() if _is_method(name, reported)]
    return getattr(base, names[0]) if len(names) == 1 else reported


@functools.cache
def _native_methods() -> frozenset[str]:
    return frozenset(vars(torch._C.TensorBase))


def _is_method(name: str, reported: Any) -> bool:
    """Some wrappers, such as wrapt's, give a new object at each lookup, which equals the last."""
    return bool(getattr(torch.Tensor, name, None) == reported)


def _running_in(frame: types.FrameType, reported: Any) -> Any:
    """The function that runs in `frame`, if it is PyTorch's and `reported` has taken its name."""
    code = frame.f_code
    names = code.co_name, code.co_name.lstrip("_")  # `max_pool2d` runs as `_max_pool2d`
    is_replaced = any(frame.f_globals.get(name) is reported or _is_method(name, reported) for name in names)
    if not is_replaced or not code.co_filename.startswith(_PYTORCH_FOLDER):
        return reported
    if code not in _rebuilt:
        # A frame does not show its function. This equal one has no defaults, but PyTorch passes them all.
        cells = tuple(types.CellType(frame.f_locals[name]) for name in code.co_freevars)
        _rebuilt[code] = types.FunctionType(code, frame.f_globals, closure=cells)
    return _rebuilt[code]
