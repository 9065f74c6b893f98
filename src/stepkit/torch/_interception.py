"""Puts the native hooks into PyTorch while any layer profiler is on, and takes them out again."""

import functools
import threading
from typing import Any

import torch

from .. import _core
from . import _private

_lock = threading.RLock()
_users = 0
_run_engine: Any = None


@functools.cache
def _module_call() -> property:
    def forget(module: torch.nn.Module) -> None:
        _private.set_own_compiled_call(module, None)

    return property(_core.module_call_getter(_private), _private.set_own_compiled_call, forget)


def _backward_conditions() -> tuple[bool, bool]:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not _private.compiles_backward(), distributed


def acquire() -> None:
    global _users, _run_engine
    with _lock:
        if _users == 0:
            descriptor, _run_engine = _module_call(), _private.run_engine
            _private.set_run_engine(_core.timed_backward(_run_engine, _backward_conditions))
            _private.set_module_call(descriptor)
        _users += 1


def release() -> None:
    global _users
    with _lock:
        _users -= 1
        if _users == 0:
            _private.set_module_call(None)
            _private.set_run_engine(_run_engine)
