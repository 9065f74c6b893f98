"""`stepkit bench`: runs the cases that this machine can, and prints a line for each."""

import contextlib
import functools
import importlib.util
import time
from collections.abc import Sequence
from typing import NamedTuple

from .. import _core
from .._devices import cuda_available, get_num_threads, info, resolve
from .._timing.benchmark import benchmark, cache_flusher
from .._timing.contention import Contention
from .case import OPERATIONS, Case, Way
from .turns import Turns
from .workloads import WORKLOADS

_SETTLE_SECONDS = 0.15  # Idle BLAS and OpenMP threads spin for less than this, and then free their cores.
_COLUMNS = "{:<10} {:<21} {:>8} {:>7} {:>7} {:>7} {:>7} {:>7}"
HEADER = _COLUMNS.format("workload", "operation", "ms", "GB/s", "of flat", "stock", "fastest", "NumPy")
LEGEND = (
    "of flat: the share of the framework's speed on one flat array of the same size\n"
    "stock, fastest, NumPy: how many times faster than PyTorch's usual call, its fastest way, and NumPy's"
)


class Row(NamedTuple):
    ms: float
    gb_per_s: float
    of_flat: float  # On a GPU this compares GPU time alone.
    ratios: list[float | None]  # These are the legend's stock, fastest and NumPy.

    def line(self, workload: str, operation: str) -> str:
        figures = f"{self.ms:.3f}", f"{self.gb_per_s:.1f}", f"{self.of_flat:.0%}"
        ratios = (f"{ratio:.2f}x" if ratio else "-" for ratio in self.ratios)
        return _COLUMNS.format(workload, operation, *figures, *ratios)


def measure(case: Case, device: str, rounds: int, **others: Way) -> tuple[Row, Turns]:
    """Times include waiting for the GPU, whose cache is flushed first. `others` take turns too."""
    kinds = {"stock": case.stock, "tuned": case.tuned, "numpy": case.numpy}
    stock, tuned, numpy = ({f"{kind} {i}": way for i, way in enumerate(kinds[kind])} for kind in kinds)
    ways = {"ours": case.ours, "flat": case.flat, **stock, **tuned, **others}
    if (index := resolve("bench", device)) < 0:
        of_flat = (turns := Turns(ways).run(rounds)).ratio("flat", "ours").value
    else:
        flush, wait = cache_flusher(index), functools.partial(_core.synchronize, index)

        def waited(way: Way) -> Way:
            return lambda: (way(), wait())

        ways = {name: waited(way) for name, way in ways.items()}
        turns = Turns(ways, lambda _: contextlib.nullcontext(waited(flush)())).run(rounds)
        ours, flat = (benchmark(way, device=device, max_runs=10) for way in (case.ours, case.flat))
        of_flat = flat.median_ms / ours.median_ms
    ms = turns.median("ours")
    ratios = [min((turns.ratio(n, "ours").value for n in s), default=None) for s in (stock, stock | tuned)]
    time.sleep(_SETTLE_SECONDS if numpy else 0)  # NumPy has threads of its own, so it takes turns apart.
    apart = Turns(numpy).run(min(5, rounds))
    time.sleep(_SETTLE_SECONDS if numpy else 0)
    ratios.append(min((apart.median(name) / ms for name in numpy), default=None))
    return Row(ms, case.nbytes / ms / 1e6, of_flat, ratios), turns


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def default_device() -> str:
    """The GPU cases are built with PyTorch."""
    if not (_has_torch() and cuda_available()):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def default_workloads(device: str) -> list[str]:
    """llama1b needs 15 GB with the baselines' copies, so on the CPU it runs only when named."""
    return [name for name in WORKLOADS if device != "cpu" or name != "llama1b"]


def make_case(operation: str, workload: str, device: str) -> Case | None:
    if _has_torch():
        from . import torch_cases

        return torch_cases.make(operation, WORKLOADS[workload], device)
    from . import numpy_cases

    return numpy_cases.make(operation, WORKLOADS[workload])


def run(device: str | None, workloads: Sequence[str], rounds: int) -> None:
    device = device or default_device()
    if resolve("bench", device) < 0:
        device = "cpu"
    elif default_device() == "cpu":
        raise RuntimeError("bench: on a GPU this needs a PyTorch that was built with CUDA")
    print(f"{info()}\n\nOn {device}; {rounds} rounds.\n{LEGEND}\n\n{HEADER}", flush=True)
    for workload in workloads or default_workloads(device):
        for operation in OPERATIONS:
            if (case := make_case(operation, workload, device)) is None:
                print(f"{workload:<10} needs PyTorch or ml_dtypes")
                break
            contention = Contention(get_num_threads() if device == "cpu" else 1)
            row = measure(case, device, rounds)[0].line(workload, operation)
            print(row + "  (unreliable: other processes were busy)" * contention.found(), flush=True)
            del case
