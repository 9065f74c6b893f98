"""Ways of running one model's step on the CPU, which share a process and take turns."""

import contextlib
import gc
import statistics
from collections import defaultdict

import torch
from costs import cell, compare, slowdown
from recompute_models import blocks_of
from workers import page_faults

import stepkit
from stepkit._bench.turns import estimate
from stepkit.swap import BudgetError
from stepkit.torch import MemoryBudget

# A budget plans again after its 2nd, 4th, 8th... run. After an even number of runs, the first step that
# follows each new plan is an untimed one.
WARM_UP = 2
MiB = 2**20


class Steps:
    """Ways of running one model's forward and backward, and what is measured of them besides time."""

    def __init__(self, build):
        gc.collect()
        stepkit.empty_cache()
        torch.manual_seed(0)
        self.model, self.batch = build()
        self.blocks = blocks_of(self.model)
        self.model(self.batch).backward()
        gc.collect()
        self.start = stepkit.memory_stats("cpu").allocated_bytes
        self.ways, self.budgets, self.peaks = {}, {}, {}
        self.faults = defaultdict(list)

    def way(self, context=contextlib.nullcontext, call=None):
        def step():
            with context():
                (self.model if call is None else call)(self.batch).backward()

        return step

    def peak(self):
        return stepkit.memory_stats("cpu").peak_bytes - self.start

    def add(self, name, context=contextlib.nullcontext, call=None, warm_up=1):
        """Returns the way's peak."""
        way = self.way(context, call)
        for _ in range(warm_up):
            stepkit.reset_peak_memory("cpu")
            way()
        self.ways[name] = way
        return self.peak()

    def add_budget(self, name, budget, warm_up=WARM_UP):
        """A budget that refuses the step is left out."""
        with contextlib.suppress(BudgetError):
            self.add(name, lambda: budget, warm_up=warm_up)
            budget.report()
            self.budgets[name] = budget

    @contextlib.contextmanager
    def around(self, name):
        self.model.zero_grad(set_to_none=False)
        stepkit.reset_peak_memory("cpu")
        before = page_faults()
        yield
        self.faults[name].append(page_faults() - before)
        self.peaks[name] = max(self.peaks.get(name, 0), self.peak())
        if name in self.budgets:  # The report makes any plan that is due, so no timed step has to.
            self.budgets[name].report()

    def compare(self, seconds):
        self.turns = compare(self.ways, seconds, self.around)
        return self.turns

    def line(self, name, *less_work):
        """The first way that was added is the plain one."""
        plain, peak = next(iter(self.ways)), self.peaks[name] / MiB
        rest = f"at {peak:.{0 if peak > 10 else 2}f} MiB, {statistics.median(self.faults[name]):.0f} faults"
        if name != plain:
            return f"{name}: {cell(slowdown(self.turns, name, plain, *less_work))} {rest}"
        ms = self.turns.ms[name]
        return f"{name}: {estimate(ms):.1f} ms {rest}, {torch.get_num_threads()} threads, {len(ms)} turns"

    def work(self, name):
        return work_of(self.budgets[name].report())

    def gradients(self, *way):
        torch.manual_seed(1)
        self.model.zero_grad(set_to_none=False)
        self.way(*way)()
        return [p.grad.numpy().copy() for p in self.model.parameters()]


def work_of(report):
    return (
        f"recomputes {report.recomputed_bytes / MiB:.1f} MiB in "
        f"{report.recompute_ms / report.step_ms:.1%} of the step, "
        f"moves {report.moved_bytes / MiB:.1f} MiB"
    )


def budget_above(size, **options):
    """A budget of `size` bytes above all the tensors that are alive, other benchmarks' included."""
    return MemoryBudget(stepkit._core.TensorCounter().count()[0] + size, **options)
