"""Reaching the parts of a framework that have no callback hook."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any


def surround(
    owner: Any, name: str, around: Callable[..., Any], *first: Any, undo: contextlib.ExitStack | None = None
) -> None:
    """Makes one object's method call `around(*first, method, *arguments)`, unless it already does.

    Without `undo` the wrapper stays, and can be pickled with its owner.
    """
    own = wrapper = vars(owner).get(name)
    while wrapper is not None:
        if isinstance(wrapper, functools.partial) and wrapper.func == around:
            return
        wrapper = getattr(wrapper, "__wrapped__", None)
    wrapper = functools.partial(around, *first, found := getattr(owner, name))
    setattr(owner, name, functools.update_wrapper(wrapper, found, ("__name__", "__doc__")))
    if undo:
        undo.callback(lambda: setattr(owner, name, own) if own else delattr(owner, name))


def inside(block: Callable[[], Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An `around` for `surround`, which calls the method inside `with block():`."""
    with block():
        return method(*args, **kwargs)


def calling_method(kind: type | tuple[type, ...], *needed: str) -> dict[str, Any]:
    """The local variables of the innermost running method of a `kind` that has all the `needed` ones."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names = frame.f_locals
        if isinstance(names.get("self"), kind) and all(name in names for name in needed):
            return dict(names)
    raise RuntimeError("StepkitCallback: this hook was not called by a Trainer")
