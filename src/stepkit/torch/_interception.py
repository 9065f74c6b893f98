"""Puts the native hooks into PyTorch while any layer profiler is on, and takes them out again."""

import functools
import threading
from typing import Any

import torch

from .. import _core
from . import _private

_lock = threading.RLock()
_users = 0
_originals: Any = None


class _UnscriptedProperty(property):
    """TorchScript compiles the `fget` of each property that a module's class has."""

    fget = staticmethod(torch.jit.unused(lambda module: None))


@functools.cache
def _module_call() -> property:
    def forget(module: torch.nn.Module) -> None:
        _private.set_own_compiled_call(module, None)

    return _UnscriptedProperty(_core.module_call_getter(_private), _private.set_own_compiled_call, forget)


@functools.cache
def _timed_frame(original: Any) -> type:
    def construct(frame: object, recompute: Any, *args: Any, **kwargs: Any) -> None:
        original.__init__(frame, _core.timed_recomputation(recompute), *args, **kwargs)

    return type(original.__name__, (original,), {"__init__": construct})


def _backward_conditions() -> tuple[bool, bool]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not _private.compiles_backward(), distributed


def acquire() -> None:
    global _users, _originals
    with _lock:
        if _users == 0:
            descriptor, _originals = _module_call(), (_private.run_engine, _private.checkpoint_frame)
            _private.set_run_engine(_core.timed_backward(_originals[0], _backward_conditions))
            _private.set_checkpoint_frame(_timed_frame(_originals[1]))
            _private.set_module_call(descriptor)
        _users += 1


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if _users == 0:
            _private.set_module_call(None)
            _private.set_run_engine(_originals[0])
            _private.set_checkpoint_frame(_originals[1])
