"""Hands an optimizer's parameter groups to its update in slices, while all other code sees them whole."""

import inspect
import sys
from collections import UserList
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .._compat import private
from .._optimizer.adamw import AdamW

Group = dict[str, Any]

# These optimizers update each parameter independently, and read `param_groups` once, in a loop in `step`.
_NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adamax",
    "ASGD",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
_KINDS = (AdamW, *(getattr(torch.optim, name) for name in _NAMES if hasattr(torch.optim, name)))
_MODULES = {f"torch.optim.{prefix}{name.lower()}" for name in _NAMES for prefix in ("", "_")}


def _is_the_programs(function: Any) -> bool:
    """Goes by the globals, since `functools.wraps` copies the name and module."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] not in ("torch", "stepkit")


def can_be_sliced(optimizer: Optimizer) -> bool:
    """Whether the optimizer has a known update, which calls none of the program's code with a slice."""
    prepare = private.group_preparer(type(optimizer))
    is_known = isinstance(optimizer, _KINDS) and not (prepare and _is_the_programs(prepare))
    return is_known and type(vars(optimizer).get("param_groups")) is list


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether the program has replaced `step`, so that the known update may never be called."""
    return _is_the_programs(inspect.unwrap(type(optimizer).step))


class SlicedGroups(UserList[Group]):
    """Takes the place of `optimizer.param_groups` from the start of `step` until the update's loop begins.

    To hooks, closures, wrappers and subclasses it is a view of the optimizer's own list. So it does no harm
    if one of them keeps it, or if an error leaves it in place until the next `step`.
    """

    def __init__(self, groups: list[Group], in_slices: Callable[[], Iterator[Group]]) -> None:
        self.data, self.in_slices = groups, in_slices  # stepkit's AdamW calls `in_slices` itself

    def __iter__(self) -> Iterator[Group]:
        if not torch.compiler.is_compiling():
            caller = sys._getframe(1)
            if caller.f_code.co_name == "step" and caller.f_globals.get("__name__") in _MODULES:
                return self.in_slices()
        return iter(self.data)

    # It passes `isinstance` as a list, and its slices, sums, copies and pickles are ordinary lists.
    __class__ = property(lambda self: list)

    def __copy__(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (self.data,)


def make_groups_whole(optimizer: Optimizer) -> None:
    """Gives the optimizer its own list back."""
    if type(groups := vars(optimizer).get("param_groups")) is SlicedGroups:
        optimizer.param_groups = groups.data
