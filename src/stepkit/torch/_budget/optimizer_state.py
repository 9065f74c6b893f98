"""Finds the tensors in an optimizer's `state`, and tells when an unknown update makes new ones."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def state_tensors(entries: Iterable[Any], depth: int = 3) -> Iterator[Tensor]:
    """The tensors in values of `optimizer.state`, also inside containers, such as Shampoo's lists.

    `depth` bounds the nesting, since a container may refer to itself.
    """
    for entry in entries:
        if isinstance(entry, Tensor):
            yield entry
        elif depth and isinstance(entry, (dict, list, tuple, deque)):
            yield from state_tensors(entry.values() if isinstance(entry, dict) else entry, depth - 1)


class NewEntries:
    """Takes the place of `dict` as the factory of `optimizer.state` during an update.

    An update that comes to a parameter with no entry has usually finished the previous parameter's. So this
    is a chance to move that, in an update of which nothing else is known.
    """

    def __init__(self, before_entry: Callable[[], None]) -> None:
        self._before_entry = before_entry

    def __call__(self) -> dict[Any, Any]:
        self._before_entry()
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Its copies and pickles are `dict`, so it does no harm if an error leaves it in place."""
        return type, ({},)


def watch_new_entries(optimizer: Optimizer, before_entry: Callable[[], None] | None) -> None:
    """None stops the watch."""
    state = optimizer.state
    if isinstance(state, defaultdict) and (
        state.default_factory is dict or isinstance(state.default_factory, NewEntries)
    ):
        state.default_factory = NewEntries(before_entry) if before_entry else dict
