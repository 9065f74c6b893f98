"""Times several ways of doing a job against each other, in one process."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .case import Way

Around = Callable[[str], contextlib.AbstractContextManager[object]]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def estimate(samples: Sequence[float]) -> Estimate:
    """The Hodges-Lehmann estimate, with Wilcoxon's 95% interval, which is unbounded below six samples."""
    n, means = len(samples), sorted((a + b) / 2 for i, a in enumerate(samples) for b in samples[i:])
    rank = math.floor((len(means) - 1) / 2 - 1.96 * math.sqrt(n * (n + 1) * (2 * n + 1) / 24))
    low, high = (means[rank], means[-1 - rank]) if rank >= 0 else (-math.inf, math.inf)
    return Estimate(statistics.median(means), low, high)


class Turns:
    """In each turn every way runs once untimed, so that it pays for no other way's cold caches or freed
    memory, and then once timed, inside `around(name)`. The order is shuffled, alike in every process.
    """

    def __init__(self, ways: Mapping[str, Way], around: Around = contextlib.nullcontext) -> None:
        self._ways, self._around, self._random = ways, around, random.Random(0)
        self.ms: dict[str, list[float]] = {name: [] for name in ways}

    def run(self, turns: int, seconds: float = 0, is_precise: Callable[[], bool] = lambda: False) -> "Turns":
        """Takes `turns` turns, and then more until `is_precise()` or until `seconds` have passed in all."""
        deadline = time.perf_counter() + seconds
        while (turns := turns - 1) >= 0 or (time.perf_counter() < deadline and not is_precise()):
            self.take_turn(self._random.sample(list(self._ways), len(self._ways)))
        return self

    def take_turn(self, order: list[str]) -> None:
        for name in order:
            self._ways[name]()
            with self._around(name):
                start = time.perf_counter()
                self._ways[name]()
                self.ms[name].append(1e3 * (time.perf_counter() - start))

    def median(self, name: str) -> float:
        return statistics.median(self.ms[name])

    def ratio(self, name: str, base: str) -> Estimate:
        """Times are paired within a turn, which cancels slow changes in the machine's speed."""
        logs = [math.log(own / theirs) for own, theirs in zip(self.ms[name], self.ms[base], strict=True)]
        return Estimate(*map(math.exp, estimate(logs)))
