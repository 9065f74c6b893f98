"""Step time against `torch.cuda.max_memory_allocated()`, beside PyTorch's and TRL's offloading."""

import functools
import gc
import importlib.util

import pytest
import swap_models
import torch
from swap_ways import GPU_WORKLOADS, context_for, forward_and_backward, plot

from stepkit._bench.turns import Turns
from stepkit.swap import BudgetError

WARM_UP, ROUNDS = 2, 4


class Comparison:
    def __init__(self, show, device, workload):
        self.show, self.device, self.workload = show, device, workload
        self.model, self.batch = GPU_WORKLOADS[workload](device)
        self.points = []

    def measure(self, way, budget=None):
        """The median time, the peak, and a scheduler's last report.

        Each way takes its turns alone, since several ways' pinned memory would not fit at once.
        """
        gc.collect()
        context = context_for(way, budget, self.device)
        torch.cuda.reset_peak_memory_stats(self.device)  # or it would be the last way's
        step = functools.partial(forward_and_backward, self.model, self.batch, context)
        for _ in range(WARM_UP):
            step()
        torch.cuda.reset_peak_memory_stats(self.device)
        ms = Turns({way: step}).run(ROUNDS).median(way)
        self.points.append((way, torch.cuda.max_memory_allocated(self.device), ms))
        return ms, self.points[-1][1], context.report() if budget else None

    def peer(self, way):
        ms, peak, _ = self.measure(way)
        self.show(f"{self.workload}, {way}: {ms:.0f} ms at {peak / 1e9:.1f} GB", {})
        return ms, peak

    def ours(self, budget, target=None, most_ms=None, way="swapping"):
        line = f"{self.workload}, {way} within {budget / 1e9:.1f} GB"
        try:
            ms, peak, report = self.measure(way, int(budget))
        except BudgetError as error:
            self.show(f"{line}: {error}", {target: False} if target else {})
            return
        predicted = report.plan.predicted_ms
        targets = {"budget": peak <= budget, "predicted within 15%": abs(predicted / ms - 1) <= 0.15}
        self.show(
            f"{line}: {ms:.0f} ms ({predicted:.0f} predicted) at {peak / 1e9:.1f} GB",
            targets | ({target: ms <= most_ms} if target else {}),
        )


@pytest.mark.parametrize("workload", GPU_WORKLOADS)
def test_time_against_memory(show, device, workload):
    if device == "cpu":
        pytest.skip("for a GPU")
    compare = Comparison(show, device, workload)
    plain_ms, plain_peak = compare.peer("plain")
    compare.ours(1.1 * plain_peak, "fitting costs 2%", 1.02 * plain_ms)
    compare.ours(plain_peak - 2.5e9, "2.5 GB for 3%" if workload == "gpt2" else None, 1.03 * plain_ms)
    compare.ours(0.65 * plain_peak)
    for way, gain in [("save_on_cpu", 1.5), ("TRL", 1.25)]:
        if way == "TRL" and not importlib.util.find_spec("trl"):
            show(f"{workload}: TRL is not installed", {"1.25x TRL": False})
            continue
        ms, peak = compare.peer(way)
        compare.ours(1.1 * peak, f"{gain}x {way}", ms / gain)
    swap_models.checkpointed(compare.model)
    compare.ours(0.93 * compare.peer("checkpointing")[1], way="checkpointing and swapping")
    title = f"{workload} on {torch.cuda.get_device_name(device)}"
    show(f"plot: {plot(f'gpu_{workload}', title, 'peak allocated', compare.points)}", {})
