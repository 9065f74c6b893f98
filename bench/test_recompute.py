"""A MemoryBudget beside checkpointing, on the CPU.

All ways share a process, a model and stepkit's allocator. They take turns, and each is timed straight after
an untimed step of its own, so that none pays for the page faults or cold caches that another has left. A
way's *cost* is the time that it adds to its plain step, as the median over turns. Peaks are of tensors, above
the weights and the gradients, which stay allocated.
"""

import contextlib
import functools
import gc
import random
import statistics
import time

import pytest
import torch
from plots import save_plot
from recompute_models import MODELS, blocks_of, checkpointing, t5
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import stepkit
from stepkit.swap import BudgetError
from stepkit.torch import LayerProfiler, MemoryBudget

WARM_UP = 2  # a budget plans from its 1st and 2nd steps, and again after the 4th, 8th and so on
MiB = 2**20
aten = torch.ops.aten
# What selective checkpointing keeps, as PyTorch's documentation suggests: products and attention.
COSTLY_OPS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]
TABLE_MODELS = MODELS | {"T5": t5}
panels = {}


@pytest.fixture(autouse=True)
def on_stepkit_s_allocator(device):
    if device != "cpu":
        pytest.skip("for the CPU")
    stepkit.use_virtual_memory()


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def turns(rounds):
    return max(rounds // 2, 3)


class Race:
    def __init__(self, name):
        torch.manual_seed(0)
        self.model, self.batch = TABLE_MODELS[name]()
        self.model(self.batch).backward()
        gc.collect()
        self.start = stepkit.memory_stats("cpu").allocated_bytes
        self.ways, self.ms, self.peaks, self.budgets = {}, {}, {}, {}

    def step(self, context, call=None, batch=None):
        self.model.zero_grad(set_to_none=False)
        stepkit.reset_peak_memory("cpu")
        start = time.perf_counter()
        with context():
            (call or self.model)(self.batch if batch is None else batch).backward()
        return 1e3 * (time.perf_counter() - start), stepkit.memory_stats("cpu").peak_bytes - self.start

    def add(self, way, context=contextlib.nullcontext, call=None, warm_up=1):
        for _ in range(warm_up):
            self.peaks[way] = self.step(context, call)[1]
        self.ways[way], self.ms[way] = (context, call), []
        return self.peaks[way]

    def budget(self, peak, **options):
        """Tensors that other benchmarks have left alive count too."""
        return MemoryBudget(stepkit._core.TensorWatch().count()[0] + peak, **options)

    def add_budget(self, way, peak, **options):
        budget = self.budget(peak, **options)
        with contextlib.suppress(BudgetError):
            self.add(way, lambda: budget, warm_up=WARM_UP)
            self.budgets[way] = budget
            budget.report()  # which makes the next plan, outside the timed steps

    def run(self, turns):
        for turn in range(turns):
            for way in random.Random(turn).sample(list(self.ways), len(self.ways)):
                self.step(*self.ways[way])
                ms, peak = self.step(*self.ways[way])
                self.ms[way].append(ms)
                self.peaks[way] = max(self.peaks[way], peak) if turn else peak

    def cost(self, way, plain="plain"):
        return (
            statistics.median(own / theirs for own, theirs in zip(self.ms[way], self.ms[plain], strict=True))
            - 1
        )

    def line(self, way, plain="plain"):
        return f"{way}: {1 + self.cost(way, plain):.3f}x at {self.peaks[way] / MiB:.0f} MiB"

    def gradients(self, *way):
        torch.manual_seed(1)
        self.step(*way)
        return [p.grad.numpy().copy() for p in self.model.parameters()]


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_against_checkpointing(show, turns, name):
    race = Race(name)
    blocks = blocks_of(race.model)
    selective = functools.partial(create_selective_checkpoint_contexts, COSTLY_OPS)
    race.add("plain")
    high = race.add(other := "checkpointing every other block", lambda: checkpointing(blocks[::2]))
    low = race.add(every := "checkpointing every block", lambda: checkpointing(blocks))
    race.add("selective checkpointing", lambda: checkpointing(blocks, context_fn=selective))
    ours = {
        "swap=False, at every other block's peak": (high, False, other, 0.6),
        "swap=False, at every block's peak": (low, False, every, 1),
        "at every block's peak": (low, True, every, 0.5),
        "at three quarters of that": (low * 3 // 4, True, None, None),
    }
    for way, (peak, swap, *_) in ours.items():
        race.add_budget(way, peak, swap=swap)
    race.run(turns)
    show(
        f"{name}, plain: {statistics.median(race.ms['plain']):.0f} ms at "
        f"{race.peaks['plain'] / MiB:.0f} MiB, on {torch.get_num_threads()} threads, in {turns} turns",
        {},
    )
    for way in (other, every, "selective checkpointing"):
        show(f"{name}, {race.line(way)}", {})
    for way, (peak, _, peer, most) in ours.items():
        if way not in race.budgets:
            show(f"{name}, {way}: refused", {"fits": False})
            continue
        report, ms = race.budgets[way].report(), statistics.median(race.ms[way])
        error = report.plan.predicted_ms / ms - 1
        line = (
            f"{name}, {race.line(way)}; recomputes {report.recomputed_bytes / MiB:.0f} MiB in "
            f"{report.recompute_ms / report.step_ms:.1%} of the step, "
            f"moves {report.moved_bytes / MiB:.0f} MiB, predicted {error:+.1%}"
        )
        targets = {"fits": race.peaks[way] <= peak, "predicted within 10%": abs(error) <= 0.1}
        if peer:
            line += f"; {race.cost(way) / race.cost(peer):.2f} of its cost"
            targets[f"{most} of it"] = race.cost(way) <= most * race.cost(peer)
        show(line, targets)
    lines = {
        "MemoryBudget": [way for way in race.budgets if ours[way][1]],
        "MemoryBudget(swap=False)": [way for way in race.budgets if not ours[way][1]],
        "checkpointing": [other, every],
    }
    points = {label: [*ways, "plain"] for label, ways in lines.items()} | {
        "selective checkpointing": ["selective checkpointing"]
    }
    panels[name] = {
        label: sorted((race.peaks[w] / MiB, 1 + race.cost(w)) for w in ways) for label, ways in points.items()
    }
    if len(panels) == len(TABLE_MODELS):
        show(f"plot: {plot()}", {})


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_the_share_that_checkpointing_repeats(show, name):
    """To set beside a budget's. A share of one step holds when the machine's speed varies between steps."""
    race = Race(name)
    blocks, shares = blocks_of(race.model), []
    for chosen in (blocks[::2], blocks):
        with checkpointing(chosen), LayerProfiler(race.model, warmup=0) as profiler:
            race.step(contextlib.nullcontext)
            profiler.step()
        ms = {row["name"]: row["total_ms"] for row in profiler.rows()}
        shares.append(ms["(step)/recompute"] / ms["(step)"])
    show(f"{name}: checkpointing recomputes for {shares[0]:.1%} and {shares[1]:.1%} of the step", {})


def plot():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    *grid, corner = figure.subplots(2, 3, sharey=True).flat
    for axes, (name, lines) in zip(grid, panels.items(), strict=True):
        for (label, points), marker in zip(lines.items(), "os^D", strict=True):
            axes.plot(*zip(*points, strict=True), marker=marker, label=label)
        axes.set(title=name, xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.supxlabel("peak above weights and gradients (MiB)")
    figure.supylabel("time, over the plain step's")
    corner.axis("off")
    corner.legend(*axes.get_legend_handles_labels(), loc="center")
    return save_plot(figure, "time_and_memory")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it
def test_the_compilers_budget(one_thread, show, turns, name):
    """Against the compiled step with no budget, whose gradients each must have."""
    race = Race(name)

    def compiled(share):
        # A function of its own, so that it is compiled afresh.
        function = torch.compile(eval("lambda batch: model(batch)", {"model": race.model}))
        return lambda: torch._functorch.config.patch(activation_memory_budget=share), function

    ways = {share: compiled(share) for share in (1, 0.3)}
    expected = race.gradients(*ways[1])
    scale = max(abs(each).max() for each in expected)
    for share, way in ways.items():
        error = max(abs(a - b).max() for a, b in zip(race.gradients(*way), expected, strict=True)) / scale
        if error < 1e-3:
            race.add(f"activation_memory_budget={share}", *way)
        else:
            show(
                f"{name}, activation_memory_budget={share}: not timed, "
                f"since gradients are off by {error:.0%} of the largest",
                {},
            )
    race.run(turns)
    plain, *others = race.ways
    show(
        f"{name}, compiled: {statistics.median(race.ms[plain]):.0f} ms at {race.peaks[plain] / MiB:.0f} MiB",
        {},
    )
    for way in others:
        show(f"{name}, {race.line(way, plain)}", {})
    torch.compiler.reset()


@pytest.mark.parametrize("swap", [True, False])
@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_a_new_length_at_every_step(one_thread, show, turns, name, swap):
    """Every step of a new budget counts, its first too. The other budget has run each length twice before."""
    race = Race(name)
    peak = race.add("checkpointing", lambda: checkpointing(blocks_of(race.model)[::2])) * 2 // 3
    longest = race.batch.shape[1]
    lengths = random.Random(0).sample(range(longest // 4, longest + 1), min(3 * turns, 30))
    batches = [race.batch[:, :length].clone() for length in lengths]
    fresh, planned = race.budget(peak, swap=swap), race.budget(peak, swap=swap)
    for batch in batches * 2:
        race.step(lambda: planned, batch=batch)
        planned.report()
    times, peaks = {fresh: [], planned: []}, []
    for batch in batches:
        race.step(lambda: planned, batch=batch)  # makes the plan from the second run, and is not timed
        for budget in (fresh, planned):
            ms, most = race.step(lambda budget=budget: budget, batch=batch)
            times[budget].append(ms)
            peaks.append(most)
    ratio = sum(times[fresh]) / sum(times[planned])
    show(
        f"{name}, swap={swap}, {len(lengths)} new lengths within {peak / MiB:.0f} MiB: "
        f"{ratio:.3f}x the time with plans made "
        f"({sum(times[fresh][1:]) / sum(times[planned][1:]):.3f}x after the first step), "
        f"at {max(peaks) / MiB:.0f} MiB",
        {"1.05x": ratio <= 1.05},
    )


def test_the_cost_of_recording(one_thread, show, rounds):
    """Forward passes of small calls that save nothing, so that only recording differs from the plain run."""
    calls, weight = 2000, torch.ones(64, requires_grad=True)

    def step(block, depth=24):
        with block:
            x = (weight * 2).sin()
            start = time.perf_counter()
            for _ in range(calls):
                x = x + weight
            seconds = time.perf_counter() - start
            # These make the step large, and can only be recomputed from all of the above.
            x = x.expand(2048, 64)
            for _ in range(depth):
                x = x.sin()
            x.sum().backward()
        return 1e6 * seconds / calls

    def budget(size, **options):
        return MemoryBudget(stepkit._core.TensorWatch().count()[0] + size, **options)

    ways = {
        "plain": contextlib.nullcontext(),
        "recomputes": budget(8 * MiB, swap=False),
        "fits": budget(2**40),
    }
    times = {way: [] for way in ways}
    for _ in range(WARM_UP + rounds):
        for way, block in ways.items():
            times[way].append(step(block))
    assert ways["recomputes"].report().recomputed_bytes > 0
    added = {
        way: statistics.median(times[way][WARM_UP:]) - statistics.median(times["plain"][WARM_UP:])
        for way in ways
    }
    show(
        f"recording: {added['recomputes']:.1f} us a call, "
        f"and {added['fits']:.2f} us when the plan recomputes nothing",
        {"8 us": added["recomputes"] <= 8, "nothing": added["fits"] <= 0.2},
    )
