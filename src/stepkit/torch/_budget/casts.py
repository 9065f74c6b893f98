"""Makes autocast's cached copies of the weights movable.

Autocast keeps one *cast* of each trainable weight until its block ends. The cache cannot be emptied or
switched off, since a weight that is used twice would then have its gradients summed in another type. So the
casts become state, which can leave the device while the cache still refers to them.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ... import _core
from .._compat import private
from .memory import State


class _Found(Exception):
    pass


class _Spy(Tensor):
    """A dummy operand of a matrix product. It raises `_Found` with the other operand's cast."""

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _Found(args[0])


class Casts:
    def __init__(self, state: State) -> None:
        self._state = state
        self._by_weight: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def of(self, weights: Iterable[Any]) -> list[Tensor]:
        return [cast for each in weights if (cast := self._by_weight.get(id(each))) is not None]

    def _may_be_cached(self, weight: Any) -> bool:
        is_eligible = self._state.knows(weight) and weight.requires_grad and weight.dtype is torch.float32
        return is_eligible and id(weight) not in self._by_weight and self._state.has_weak_reference(weight)

    def _adopt(self, weight: Tensor, cast: Tensor) -> None:
        self._by_weight[id(weight)] = cast
        self._state.memory.note_cached(cast)
        self._state.adopt([cast], _core.Kind.SAVED)

    def adopt_saved(self, cast: Any) -> None:
        """Adopts a cast that autograd is saving, if it is the one in autocast's cache. Autocast switches
        itself off inside a call whose operands it has cast, which is how such a cast is recognised.
        """
        is_inside_autocast = torch.is_autocast_cache_enabled() and not torch.is_autocast_enabled(
            cast.device.type
        )
        if is_inside_autocast and self._may_be_cached(weight := cast.grad_fn.next_functions[0][0].variable):
            self._adopt(weight, cast)

    def adopt_unsaved(self, weights: Iterable[Any]) -> None:
        """Adopts the casts that our saved-tensor hooks did not see, as under a checkpoint or `no_grad`."""
        if not torch.is_autocast_cache_enabled() or not private.are_hooks_enabled():
            return
        for weight in filter(self._may_be_cached, weights):
            if torch.is_autocast_enabled(weight.device.type) and (cast := _cached(weight)) is not weight:
                self._adopt(weight, cast)
                self._state.lock([cast], 0, True, private.graph_task_id() >= 0)


def _cached(weight: Tensor) -> Tensor:
    """Returns autocast's cast of the weight, or else the weight, by starting a product that `_Spy` aborts.
    The dummy hooks keep an enclosing checkpoint from seeing what the product saves.
    """
    spy = private.wrapper_like(_Spy, torch.empty(0, 0, dtype=torch.uint8, device="meta"), weight.device)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: None, lambda _: weight):
            torch.mm(weight, spy)
    except _Found as found:
        return found.args[0]  # type: ignore[no-any-return]
    return weight
