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

NATIVE_TYPES = frozenset((types.BuiltinFunctionType, types.MethodDescriptorType))
_PYTORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_NATIVE_MEMBERS = vars(torch._C.TensorBase)
_HANDLING = handle_torch_function.__code__
_rebuilt: dict[types.CodeType, types.FunctionType] = {}


def original_of(reported: Any, caller: types.FrameType) -> Any:
    """`reported` is the function that a handler was given, and `caller` the frame that called the handler."""
    if type(reported) is types.MethodWrapperType and type(reported.__self__) is property:
        attribute = _replaced_by(reported.__self__)  # `reported` is the property's `__get__` or `__set__`
        return getattr(attribute, reported.__name__) if attribute else reported
    if _is_all_pytorchs(reported):
        return reported
    if caller.f_code is _HANDLING and caller.f_back:
        return _running_in(caller.f_back, reported)
    return _replaced_by(reported) or reported


def _is_all_pytorchs(function: Any) -> bool:
    """Goes by the code, since `functools.wraps` copies the name and module. Looks inside decorators."""
    if type(function) is types.MethodType:
        return _is_all_pytorchs(function.__func__)
    if type(function) is not types.FunctionType:
        return type(function).__module__.partition(".")[0] in ("torch", "builtins")
    inner = getattr(function, "__wrapped__", None)
    is_in_pytorch = function.__code__.co_filename.startswith(_PYTORCH_FOLDER)
    return is_in_pytorch and (inner is None or _is_all_pytorchs(inner))


def _replaced_by(wrapper: Any) -> Any:
    """The native method or attribute of tensors whose name `wrapper` has taken, or None."""
    names = [name for name in _NATIVE_MEMBERS.keys() & vars(torch.Tensor) if _is_member(name, wrapper)]
    names = [name for name in names if not name.startswith("__")] or names  # `__mul__` reports `mul`
    return _NATIVE_MEMBERS[names[0]] if len(names) == 1 else None


def _is_member(name: str, wrapper: Any) -> bool:
    """Each lookup of a `partialmethod` gives a new function, and of wrapt's wrappers a new, equal object."""
    member = vars(torch.Tensor).get(name)
    if type(member) is functools.partialmethod:
        return any(each is member for each in getattr(wrapper, "__dict__", {}).values())
    return bool(getattr(torch.Tensor, name, None) == wrapper)


def _running_in(frame: types.FrameType, reported: Any) -> Any:
    """The function that runs in `frame`, if it is PyTorch's and `reported` has taken its name."""
    code = frame.f_code
    names = code.co_name, code.co_name.lstrip("_")  # `max_pool2d` runs as `_max_pool2d`
    is_replaced = any(frame.f_globals.get(name) is reported or _is_member(name, reported) for name in names)
    if not is_replaced or not code.co_filename.startswith(_PYTORCH_FOLDER):
        return reported
    if code not in _rebuilt:
        # A frame does not show its function. This equal one has no defaults; see `roles.complete`.
        cells = tuple(types.CellType(frame.f_locals[name]) for name in code.co_freevars)
        _rebuilt[code] = types.FunctionType(code, frame.f_globals, closure=cells)
    return _rebuilt[code]
