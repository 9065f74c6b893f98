"""A torch function mode that can be switched on or off at any point, whatever other modes are on."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..._interrupts import uninterrupted
from . import private
from .wrapped import NATIVE_TYPES, original_of

# In evaluation these layers have a fused path, which rounds differently, and which any mode disables.
FUSED_LAYERS = torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder


def _must_be_lowest(mode: object) -> bool:
    """Whether it is the mode of `set_default_device`, which has to stay at the bottom of the stack.

    The mode of `with torch.device(...)` has the same class, but its `__enter__` is never called, and the
    block's end takes off whichever mode is on top.
    """
    return type(mode).__name__ == "DeviceContext" and hasattr(mode, "old_device")


class CallMode(TorchFunctionMode):
    """Gives each call to `record(function, args, kwargs)`.

    It stays below the program's own modes, so that those come and go as if it were not there.
    """

    def __init__(self, record: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        keep_from_compiler(CallMode.__torch_function__.__code__)
        keep_from_compiler(original_of.__code__, and_all_it_calls=True)
        self.record = record
        self.is_on = False

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_compiling():
            return func(*args, **(kwargs or {}))
        if type(func) not in NATIVE_TYPES:
            func = original_of(func, sys._getframe(1))
        return self.record(func, args, kwargs)

    @uninterrupted
    def switch(self, on: bool) -> None:
        """Cannot switch the mode off while its handler runs, since PyTorch has taken it off the stack."""
        modes = [private.pop_mode() for _ in range(private.count_modes())][::-1]
        others = [mode for mode in modes if mode is not self]
        self.is_on = on or (len(others) == len(modes) and self.is_on)
        if on:
            others.insert(bool(others) and _must_be_lowest(others[0]), self)
        for mode in others:
            private.push_mode(mode)


def _modes_that_are_on() -> list[CallMode]:
    modes = map(private.mode_at, range(private.count_modes()))
    return [mode for mode in modes if isinstance(mode, CallMode)]


def _switch_all_off() -> None:
    """The calls of a forked child, such as a data loader's worker, are no part of its parent's step."""
    for mode in _modes_that_are_on():
        mode.switch(False)


os.register_at_fork(after_in_child=_switch_all_off)


def unseen_in_evaluation(forward: Any) -> Any:
    """Makes a layer's `forward`, which a program may call directly, run with no CallMode in evaluation."""
    is_compiled, find_modes = is_compiling, _modes_that_are_on

    def wrapper(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        ours = [] if is_compiled() or self.training else find_modes()
        try:
            for mode in ours:
                mode.switch(False)
            return forward(self, *args, **kwargs)
        finally:
            for mode in ours:
                mode.switch(True)

    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper's globals.
    in_its_module = types.FunctionType(wrapper.__code__, forward.__globals__, closure=wrapper.__closure__)
    return functools.update_wrapper(in_its_module, forward)


@functools.cache
def keep_from_compiler(code: types.CodeType, and_all_it_calls: bool = False) -> None:
    """Makes the compiler skip a handler. Between graphs it would compile that, and the eager call in it."""
    frames = private.find("_C._dynamo.eval_frame")
    if hasattr(frames, "skip_code"):  # until PyTorch 2.7
        frames.skip_code(code)
    else:
        action = private.find("_C._dynamo.eval_frame._FrameAction")
        below = action.SKIP if and_all_it_calls else action.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, below))


def is_pytorchs_own(function: Any) -> bool:
    """Whether the function is a PyTorch tensor operation, which affects only its arguments and generator."""
    if getattr(function, "__objclass__", None) is torch._C.TensorBase:
        return True
    homes = (
        "",
        "._tensor",
        ".functional",
        ".nn.functional",
        "._C._nn",
        "._C._linalg",
        "._C._special",
        "._C._fft",
        "._C._sparse",
    )
    return getattr(function, "__module__", None) in [f"torch{home}" for home in homes]
