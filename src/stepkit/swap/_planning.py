"""Plans the copies and replays that keep a trace within a budget."""

import numbers
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from .. import _core
from .._devices import resolve
from ._sizes import Size, parse_limit, parse_size
from ._trace import Trace

Kind = Literal["copy_out", "release", "copy_in", "discard", "hold", "recompute"]
KINDS = get_args(Kind)
_SPEEDS = (1e-100, 1e100)


# The batch-size finders of accelerate and Lightning look for these words in a RuntimeError's only argument.
_FOR_BATCH_SIZE_FINDERS = "\nTreat this as you would CUDA out of memory."


class BudgetError(MemoryError, RuntimeError):
    """A budget cannot be met. `min_budget` is a lower bound on the budget that is needed, in bytes."""

    def __init__(self, message: str, min_budget: int) -> None:
        super().__init__(message + _FOR_BATCH_SIZE_FINDERS)
        self.min_budget = min_budget

    def __str__(self) -> str:
        return str(self.args[0]).removesuffix(_FOR_BATCH_SIZE_FINDERS)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.min_budget), vars(self)


@dataclass(frozen=True)
class Link:
    """The speeds of copying to the host and back, in 10^9 bytes a second."""

    out_gb_per_s: float
    in_gb_per_s: float

    def __post_init__(self) -> None:
        for name, speed in vars(self).items():
            if isinstance(speed, bool) or not isinstance(speed, numbers.Real):
                raise TypeError(f"Link: {name} is {speed!r}; expected a number")
            if not _SPEEDS[0] <= getattr(self, name) <= _SPEEDS[1]:
                raise ValueError(f"Link: {name} is {speed!r}; expected a finite number above 0")


class Action(NamedTuple):
    """Something to do just before an op; `before_op` is `len(ops)` for after the last.

    `copy_out` starts a copy to the host. `release` waits for that copy, if any, and frees the device memory.
    `copy_in` takes device memory and starts the copy back. `discard` frees a buffer with no copy, and
    `recompute` replays the call that made it; several in a row for one call are one replay. `hold` keeps a
    buffer that the program is done with, until it is discarded.
    """

    kind: Kind
    buffer: int
    before_op: int


@dataclass(frozen=True)
class Plan:
    """What to copy or recompute and when, with the simulator's figures for it."""

    actions: list[Action] = field(repr=False)
    """In the order to issue them."""
    resident_at_start: list[int] = field(repr=False)
    """The persistent buffers that are on the device at the start, and so at the end."""
    peak_bytes: int
    moved_bytes: int
    """Bytes copied out."""
    predicted_ms: float
    lower_bound_ms: float
    """No plan for this trace, budget and link is faster."""
    recomputed_bytes: int = 0
    """Bytes that ops get back from replays."""
    recompute_ms: float = 0


def plan(
    trace: Trace,
    budget: Size,
    link: Link,
    *,
    max_prefetch_bytes: Size | None = None,
    recompute: bool = True,
    swap: bool = True,
) -> Plan:
    """Plan the copies and replays that keep a trace within `budget`, and delay its ops as little as possible.

    With `swap=True`, it raises `BudgetError` only if one op's buffers and `other_bytes` do not fit.
    `max_prefetch_bytes` caps what is fetched ahead of its use.
    """
    return make_plan(**forecast(trace, budget, link, max_prefetch_bytes, recompute, swap, as_report=False)[0])


def forecast(
    trace: Trace,
    budget: Size,
    link: Link,
    max_prefetch_bytes: Size | None,
    recompute: bool,
    swap: bool,
    as_report: bool,
) -> tuple[dict[str, Any], int]:
    """The arguments of `make_plan` or of `make_report`, and the budget in bytes."""
    if not isinstance(trace, Trace):
        raise TypeError(f"plan: trace is of type {type(trace).__name__}; expected a Trace")
    if not isinstance(link, Link):
        raise TypeError(f"plan: link is {link!r}; expected a Link(out_gb_per_s, in_gb_per_s)")
    size = parse_size("plan", "budget", budget)
    prefetch = parse_limit("plan", "max_prefetch_bytes", max_prefetch_bytes)
    device = resolve("plan", None if size.is_share or prefetch.is_share else "cpu")
    most, ahead = size.on(device), prefetch.on(device)
    native = trace._native if recompute else _core.Trace(trace.sizes, trace.ops, trace.persistent)
    return _core.plan(native, most, ahead, link.out_gb_per_s, link.in_gb_per_s, as_report, bool(swap)), most


def make_plan(actions: list[tuple[int, int, int]], **fields: Any) -> Plan:
    return Plan([Action(KINDS[kind], buffer, op) for kind, buffer, op in actions], **fields)
