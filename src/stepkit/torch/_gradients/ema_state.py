"""An EMA's saved state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._arguments import real_number, whole_number
from ..._states import require_state
from .._compat import sharding
from .._keyed_state import KeyedState
from . import weights

_VERSION = 2


def _positions(names: Iterable[str]) -> dict[str, int]:
    return {name: position for position, name in enumerate(names)}


def _in_file_layout(state: Mapping[str, Any]) -> dict[str, Any]:
    state = dict(state)
    named = state.pop("named_averages", None)
    if isinstance(named, Mapping) and "averages" not in state:
        state.update(positions=_positions(named), averages=list(named.values()))
    elif isinstance(state.get("positions"), tuple):
        (state["positions"],) = state["positions"]
    return state


class _KeyedAverages(KeyedState):
    """It has "named_averages" for a file's "averages", and "positions" in a tuple, for DCP to keep whole."""

    file_key = "averages"

    def in_file_layout(self) -> dict[str, Any]:
        return _in_file_layout(self)


def checked_decay(caller: str, value: object) -> float:
    decay = real_number(caller, "decay", value)
    if not 0 <= decay <= 1:
        raise ValueError(f"{caller}: decay is {decay:g}; expected a number from 0 to 1")
    return decay


class EMAState(NamedTuple):
    decay: float
    warmup: bool
    updates: int
    names: list[str] | None  # if the EMA was given a module
    averages: list[Tensor]

    def as_dict(self) -> dict[str, Any]:
        state = {"version": _VERSION, "decay": self.decay, "warmup": self.warmup, "updates": self.updates}
        if self.names is None:
            return {**state, "positions": None, "averages": self.averages}
        named = dict(zip(self.names, self.averages, strict=True))
        return _KeyedAverages(state, positions=(_positions(named),), named_averages=named)


def read_state(caller: str, given: Any) -> tuple[EMAState, list[str]]:
    """Also returns the names of averages that were saved, and that DCP has not loaded."""
    state = _in_file_layout(given) if isinstance(given, Mapping) else given
    require_state(caller, state, _VERSION, ("decay", "averages"), "EMA")
    if state["version"] == 1:
        state = {**state, "warmup": False, "updates": 0, "positions": None}
    require_state(caller, state, _VERSION, ("warmup", "updates", "positions"), "EMA")
    averages, positions, warmup = state["averages"], state["positions"], state["warmup"]
    if not isinstance(averages, list | tuple) or not all(isinstance(a, Tensor) for a in averages):
        raise TypeError(f"{caller}: the state's averages are not a list of tensors")
    names = list(positions) if isinstance(positions, Mapping) else None
    if positions is not None and (names is None or positions != _positions(names)):
        raise ValueError(f"{caller}: the state's positions do not number its names in order")
    if not isinstance(warmup, bool):
        raise TypeError(f"{caller}: the state's warmup is {warmup!r}; expected True or False")
    decay = checked_decay(caller, state["decay"])
    updates = whole_number(caller, "the state's count of updates", state["updates"], least=0)
    (all_names,) = saved if isinstance(saved := dict(given).get("positions"), tuple) else ((),)
    left_out = [name for name in all_names if name not in positions]
    return EMAState(decay, warmup, updates, names, list(averages)), left_out


def require_matching(caller: str, argument: str, tensors: Sequence[Tensor], averages: list[Tensor]) -> None:
    if len(tensors) != len(averages):
        raise ValueError(f"{caller}: got {len(tensors)} {argument}, but this EMA averages {len(averages)}")
    for index, (tensor, average) in enumerate(zip(tensors, averages, strict=True)):
        if tensor.shape != average.shape:
            raise ValueError(
                f"{caller}: {argument}[{index}] has shape {tuple(tensor.shape)}, but this EMA's average has "
                f"{tuple(average.shape)}"
            )
        if tensor.is_meta and not average.is_meta:
            raise TypeError(f"{caller}: {argument}[{index}] is a meta tensor, which has no values")
        if tensor.layout != average.layout:
            raise TypeError(f"{caller}: {argument}[{index}] is {tensor.layout}; expected {average.layout}")


def require_loadable(caller: str, averages: Sequence[Any], parameters: Sequence[Any]) -> None:
    for index, (average, parameter) in enumerate(zip(averages, parameters, strict=True)):
        if not (average.is_complex() if parameter.is_complex() else average.is_floating_point()):
            raise TypeError(f"{caller}: averages[{index}] is {average.dtype}; expected {parameter.dtype}")
        if sharding.is_dtensor(average) and weights.shard_place(average) != weights.shard_place(parameter):
            raise ValueError(
                f"{caller}: averages[{index}] is the shard of another rank or another sharding. Load each "
                "rank's own state, or use torch.distributed.checkpoint"
            )
