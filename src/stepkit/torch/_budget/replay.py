"""Recomputes a discarded tensor in a *burst* of replays, as foreseen in csrc/swap/planner/expansion.h."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ... import _core
from ..._interrupts import uninterrupted
from .._compat import private
from .checks import ReplayError
from .memory import TorchMemory
from .recipes import Pin, Replayer


class _Source(NamedTuple):
    """Where a replay gets an input: from the engine, from a pinned tensor, or else as a temporary."""

    value: _core.Value
    handle: _core.SwapHandle | None
    pin: Pin | None
    layout: Any


class _Replay:
    def __init__(self, recipe: _core.Recipe) -> None:
        self.recipe, self.products = recipe, recipe.products()
        self.sources: list[_Source] = []
        self.last_place = 0  # of the products that are wanted
        self.bytes = int(max(recipe.growth, 1) * sum(size for *_, size in self.products))


def _name_of(recipe: _core.Recipe) -> str:
    return str(getattr(recipe.function, "__name__", recipe.function))


class _Burst:
    def __init__(self, swapper: _core.Swapper, memory: TorchMemory) -> None:
        self._swapper, self._memory = swapper, memory
        self._replays: dict[int, _Replay] = {}
        self._readers: Counter[_core.Value] = Counter()  # that each temporary has left
        self._temporaries: dict[_core.Value, UntypedStorage] = {}
        self.keys: list[int] = []  # of the calls that have been replayed

    def find_replays(self, wanted: _core.Value) -> None:
        absent = [wanted]
        while absent:
            value = absent.pop()
            if (recipe := value.recipe) is None:
                raise ReplayError("an earlier replay that it depends on has failed")
            if (replay := self._replays.get(recipe.order)) is None:
                replay = self._replays[recipe.order] = _Replay(recipe)
                for each, pin, layout in recipe.inputs():
                    handle = pin.handle if pin else each.handle
                    replay.sources.append(_Source(each, handle, pin, layout))
                    if handle and handle.sample is not None and handle.value:
                        absent.append(handle.value)
                    elif not handle and not pin:
                        absent.append(each)
                        self._readers[each] += 1
            replay.last_place = max(replay.last_place, value.place)

    def run(self) -> None:
        later = sum(replay.bytes for replay in self._replays.values())
        with Replayer(self._memory.device) as replayer:
            for _, replay in sorted(self._replays.items()):
                later -= replay.bytes
                self.keys.append(replay.recipe.key)
                self._hand_over(self._replay(replayer, replay, later))

    def _inputs(self, replay: _Replay, later: int) -> list[tuple[UntypedStorage, Any]]:
        handles = [source.handle for source in replay.sources if source.handle]
        contents = iter(self._swapper.prepare_replay(handles, replay.bytes, later)[1])
        inputs = []
        for value, handle, pin, layout in replay.sources:
            if handle:
                storage, in_other_stream = next(contents)
            elif pin:
                storage, in_other_stream = pin.tensor.untyped_storage(), self._memory.device.type == "cuda"
            else:
                storage, in_other_stream = self._temporaries[value], False
                self._readers[value] -= 1
                if not self._readers[value]:
                    del self._temporaries[value]
            if storage.nbytes() != value.bytes or (pin and pin.has_changed()):
                raise ReplayError(
                    f"an input of {_name_of(replay.recipe)} was changed where that could not be seen"
                )
            if in_other_stream:
                self._memory.keep_for_current_stream(self._memory.bytes_of(storage))
            inputs.append((storage, layout))
        if replay.recipe.is_in_place:
            value, handle, pin, _ = replay.sources[0]
            if handle or pin or value in self._temporaries:
                shared, own = inputs[0][0], inputs[0][0].clone()
                inputs = [(own if storage is shared else storage, layout) for storage, layout in inputs]
        return inputs

    def _is_wanted(self, value: _core.Value) -> bool:
        return value in self._readers or bool((handle := value.handle) and handle.sample is not None)

    def _replay(self, replayer: Replayer, replay: _Replay, later: int) -> dict[_core.Value, UntypedStorage]:
        _, stops_early, last_save, _ = replay.products[replay.last_place]
        hidden: dict[int, _core.Value] = {}
        shown: dict[int, _core.Value] = {}
        made: dict[_core.Value, UntypedStorage] = {}
        for value, is_hidden, position, _ in replay.products[
            : replay.last_place + 1 if stops_early else None
        ]:
            if value and self._is_wanted(value):
                (hidden if is_hidden else shown)[position] = value

        def on_save(position: int, tensor: Tensor) -> None:
            if position in hidden:
                made[hidden[position]] = tensor.untyped_storage()

        inputs = self._inputs(replay, later)
        try:
            results = replayer.run(replay.recipe, inputs, on_save, last_save if stops_early else None)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ReplayError(f"the replay of {_name_of(replay.recipe)} raised {error!r}") from error
        made |= {
            value: results[position].untyped_storage()
            for position, value in shown.items()
            if position in results
        }
        if len(made) < len(hidden) + len(shown) or any(made[value].nbytes() != value.bytes for value in made):
            raise ReplayError(
                f"the replay of {_name_of(replay.recipe)} made other tensors than its first run"
            )
        return made

    def _hand_over(self, made: dict[_core.Value, UntypedStorage]) -> None:
        for value, storage in made.items():
            if (handle := value.handle) and handle.sample is not None:
                self._memory.checks.compare(handle.sample, storage, self.keys)
                value.discards_left -= 1
                handle.refill(storage, keeps_value=value.discards_left > 0)
            else:
                self._temporaries[value] = storage


@uninterrupted
def recompute(handle: _core.SwapHandle, memory: TorchMemory, before_op: bool) -> None:
    """It is `before_op` if backward is waiting for the tensor, as the plan expects."""
    swapper = handle.swapper
    with memory.checks.lock, private.without_transforms():
        burst = _Burst(swapper, memory)
        swapper.pause(before_op)
        try:
            if handle.sample is not None and handle.value:  # or another thread has done it
                burst.find_replays(handle.value)
                burst.run()
        except ReplayError:
            memory.checks.suspects += burst.keys
            raise
        finally:
            del burst
            swapper.resume()
