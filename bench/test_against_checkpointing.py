"""A MemoryBudget at the peaks of checkpointing, on the CPU.

Each way has a process on stepkit's allocator, and they take turns. A way's *cost* is the time that it adds to
the plain step. Brackets hold 95% intervals. Peaks are of tensors, above the weights and their gradients.
"""

import contextlib
import statistics

import pytest
import recompute_ways
from costs import at_most, cell, cost_share, narrow, slowdown
from other_families import OTHER_FAMILIES
from plots import save_plot
from recompute_models import MODELS
from recompute_ways import TABLE_MODELS
from slices import SlicedTurns
from steps import MiB
from workers import Worker

from stepkit._bench.turns import estimate

OTHER, EVERY = "checkpointing every other block", "checkpointing every block"
# Each has the peer whose peak is its budget, its options, and the largest share of that peer's cost.
OURS = {
    "swap=False, at every other block's peak": (OTHER, {"swap": False}, 0.6),
    "swap=False, at every block's peak": (EVERY, {"swap": False}, 1),
    "at every block's peak": (EVERY, {}, 0.5),
}
panels = {}


@pytest.fixture
def start_way(device):
    """Starts a process of recompute_ways.py, and runs its first two steps. None if the budget is refused."""
    if device != "cpu":
        pytest.skip("for the CPU")
    with contextlib.ExitStack() as stack:

        def start(name, **way):
            worker = stack.enter_context(Worker(recompute_ways.__file__, name, way))
            return None if any("refused" in worker.step() for _ in range(2)) else worker

        yield start


def compare_ways(label, workers, show, seconds):
    """Shows each way beside its targets. Returns the times over the plain step's, and the peaks."""
    for way in [way for way, worker in workers.items() if not worker]:
        show(f"{label}, {way}: refused", {"fits": False})
        del workers[way]
    turns, peaks = narrow(SlicedTurns(workers), seconds, 0.005), {}
    less_work = {EVERY: [OTHER]} if OTHER in workers else {}
    ratios = {way: slowdown(turns, way, "plain", *less_work.get(way, ())) for way in workers}
    for way, steps in turns.figures.items():
        assert not any("refused" in step for step in steps), f"{way}: a later step was refused"
        peaks[way] = max(step["peak"] for step in steps)
        faults = statistics.median(step["faults"] for step in steps)
        time = (
            f"{estimate(turns.ms[way]):.1f} ms in {len(steps)} turns" if way == "plain" else cell(ratios[way])
        )
        line, targets = f"{label}, {way}: {time} at {peaks[way] / MiB:.0f} MiB, {faults:.0f} faults", {}
        if way in OURS:
            peer, _, most = OURS[way]
            share = ratios[peer] and cost_share(turns, way, peer)
            error = estimate(
                [step["predicted_ms"] / ms - 1 for step, ms in zip(steps, turns.ms[way], strict=True)]
            )
            line += f"; {steps[-1]['work']}; predicted {error:+.1%}"
            line += f"; share of checkpointing's cost {cell(share, '.2f')}"
            targets = {
                f"{most} of it": at_most(share, most),
                "fits": peaks[way] <= peaks[peer],
                "2,000 faults": faults < 2000,
                "predicted within 10%": abs(error.value) <= 0.1,
            }
        show(line, targets)
    return ratios, peaks


@pytest.mark.parametrize("name", [*TABLE_MODELS, *OTHER_FAMILIES])
def test_forward_and_backward(start_way, show, seconds, name):
    workers = {"plain": start_way(name), OTHER: start_way(name, stride=2), EVERY: start_way(name, stride=1)}
    peaks = {way: worker.steps[-1]["peak"] for way, worker in workers.items()}
    budgets = {way: (peaks[peer], options) for way, (peer, options, _) in OURS.items()}
    if name == "SmolLM2":  # Its logits set checkpointing's peak, and only a budget can go below that.
        budgets = {
            "at every block's peak": (peaks[EVERY], {}),
            "at half of that peak": (peaks[EVERY] // 2, {}),
        }
    workers |= {way: start_way(name, size=size, **options) for way, (size, options) in budgets.items()}
    ratios, peaks = compare_ways(name, workers, show, seconds)
    if name in OTHER_FAMILIES:
        return
    lines = {
        "MemoryBudget": [way for way in budgets if "swap=False" not in way],
        "MemoryBudget(swap=False)": [way for way in budgets if "swap=False" in way],
        "checkpointing": [OTHER, EVERY],
    }
    panels[name] = {
        label: sorted((peaks[way] / MiB, *ratios[way]) for way in [*ways, "plain"] if ratios.get(way))
        for label, ways in lines.items()
    }
    if len(panels) == len(TABLE_MODELS):
        show(f"plot: {plot()}", {})


@pytest.mark.parametrize("name", MODELS)
def test_whole_loops(start_way, show, seconds, name):
    """Adds AdamW's update and `zero_grad`. A budget has the model and the optimizer, as in `stepkit run`."""
    workers = {"plain": start_way(name, updates=True), EVERY: start_way(name, updates=True, stride=1)}
    size = workers[EVERY].steps[-1]["peak"]
    for way, (peer, options, _) in OURS.items():
        if peer == EVERY:
            workers[way] = start_way(name, updates=True, size=size, **options)
    compare_ways(f"{name}, whole loop", workers, show, seconds)


def plot():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, (name, lines) in zip(figure.subplots(2, 4, sharey=True).flat, panels.items(), strict=True):
        for (label, points), marker in zip(lines.items(), "os^", strict=True):
            peaks, ratios, lows, highs = zip(*points, strict=True)
            (line,) = axes.plot(peaks, ratios, marker=marker, label=label)
            axes.vlines(peaks, lows, highs, color=line.get_color(), alpha=0.5)
        axes.set(title=name, xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.supxlabel("peak above weights and gradients (MiB)")
    figure.supylabel("time, over the plain step's, with 95% intervals")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return save_plot(figure, "time_and_memory")
