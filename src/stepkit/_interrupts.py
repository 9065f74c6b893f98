"""Keeping Ctrl-C, and every other signal's handler, out of the code that begins and ends a `with` block."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from . import _core

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


def uninterrupted(function: F) -> F:
    """A signal that arrives during a call is handled straight after it.

    After an `__enter__` that is inside the block, so `__exit__` runs as usual.
    """
    return cast(F, functools.update_wrapper(_core.Uninterrupted(function), function))


class Block(Generic[T]):
    """What `contextlib.contextmanager` makes, except that it is entered and left uninterrupted."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        self._make = make
        self._open: list[contextlib.AbstractContextManager[T]] = []

    @uninterrupted
    def __enter__(self) -> T:
        value = (manager := self._make()).__enter__()
        self._open.append(manager)
        return value

    @uninterrupted
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return self._open.pop().__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def inside(*args: Any, **kwargs: Any) -> Any:
            with Block(self._make):
                return function(*args, **kwargs)

        return cast(F, inside)


def block(generator: Callable[P, Iterator[T]]) -> Callable[P, Block[T]]:
    """To be used as `contextlib.contextmanager` is."""
    make = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def call(*args: P.args, **kwargs: P.kwargs) -> Block[T]:
        return Block(functools.partial(make, *args, **kwargs))

    return call
