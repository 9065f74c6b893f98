"""A whole training step under a budget that has the model and the optimizer, as `stepkit run` gives it.

The step makes its gradients, updates the weights with AdamW and frees the gradients. Each way has a copy of
the model, and they take turns in one process. The budget is the peak of checkpointing every block.
"""

import contextlib
import gc

import pytest
import torch
from costs import at_most, cell, compare, cost_share, slowdown
from recompute_models import MODELS, blocks_of, checkpointing
from steps import MiB

import stepkit
from stepkit.swap import BudgetError
from stepkit.torch import MemoryBudget

WARM_UP = 8
SWAPS = {"the default": True, "swap=False": False}
MOST_SHARE = {"the default": 0.5, "swap=False": 1}


class Loop:
    def __init__(self, build):
        torch.manual_seed(0)
        self.model, self.batch = build()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)
        self.context = contextlib.nullcontext
        self()

    def __call__(self):
        with self.context():
            self.model(self.batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_loop_against_checkpointing(show, device, seconds, name):
    if device != "cpu":
        pytest.skip("for the CPU")
    stepkit.use_virtual_memory()
    loops = {way: Loop(MODELS[name]) for way in ("plain", "checkpointing", *SWAPS)}
    theirs = loops["checkpointing"]
    theirs.context = lambda: checkpointing(blocks_of(theirs.model))
    gc.collect()
    stepkit.reset_peak_memory("cpu")
    theirs()
    size = stepkit._core.TensorCounter().count()[0] + (
        growth := stepkit.memory_stats("cpu").peak_bytes - stepkit.memory_stats("cpu").allocated_bytes
    )
    with contextlib.ExitStack() as stack:
        ways, budgets = dict(loops), {}
        for way, swap in SWAPS.items():
            loop = loops[way]
            budget = MemoryBudget(size, loop.model, loop.optimizer, swap=swap)
            budgets[way], loop.context = (
                stack.enter_context(contextlib.closing(budget)),
                lambda own=budget: own,
            )
            try:
                for _ in range(WARM_UP):
                    loop()
            except BudgetError:
                show(f"{name}, whole loop, {way}: refused", {"fits": False})
                del ways[way], budgets[way]
        turns = compare(ways, seconds)
        show(
            f"{name}, whole loop: plain {turns.median('plain'):.0f} ms, {len(turns.ms['plain'])} turns; "
            f"checkpointing {cell(slowdown(turns, 'checkpointing', 'plain'))} at {growth / MiB:.0f} MiB",
            # Each budget counts the other's tensors, so what one moves out would give the other room.
            {"all state stayed": stepkit._core.TensorCounter().count()[0] + growth >= size - MiB},
        )
        for way, budget in budgets.items():
            share, report = cost_share(turns, way, "checkpointing"), budget.report()
            show(
                f"{name}, whole loop, {way}: {cell(slowdown(turns, way, 'plain'))}, or {cell(share)} of "
                f"checkpointing's cost; recomputes {report.recomputed_bytes / MiB:.0f} MiB and moves "
                f"{report.moved_bytes / MiB:.0f}",
                {f"{MOST_SHARE[way]} of its cost": at_most(share, MOST_SHARE[way])},
            )
