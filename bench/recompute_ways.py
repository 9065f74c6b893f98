"""Serves one way of running a model's step, as a Worker."""

import json
import sys
import warnings

import torch
from other_families import OTHER_FAMILIES
from recompute_models import MODELS, bert, checkpointing, convnext, smollm2, t5
from steps import Steps, budget_above, work_of
from workers import serve

import stepkit
from stepkit.swap import BudgetError

TABLE_MODELS = {"SmolLM2": smollm2} | MODELS | {"T5": t5, "BERT": bert, "ConvNeXt": convnext}


def make_step(name, stride=None, size=None, updates=False, **options):
    """With a `stride`, each block at that distance is checkpointed. With a `size`, there is a budget."""
    steps = Steps((TABLE_MODELS | OTHER_FAMILIES)[name])
    if updates:
        optimizer = torch.optim.AdamW(steps.model.parameters(), lr=1e-5)
        options |= {"model": steps.model, "optimizer": optimizer}
    budget = size and budget_above(size, **options)

    def figures():
        found = {"peak": steps.peak()}
        if budget:  # The report makes any plan that is due, so no timed step has to.
            report = budget.report()
            found |= {"predicted_ms": report.plan.predicted_ms, "work": work_of(report)}
            found["next_runs_whole"] = not budget._swapper.expects_repeat()
        steps.model.zero_grad(set_to_none=False)
        stepkit.reset_peak_memory("cpu")
        return found

    def step():
        try:
            with budget or checkpointing(steps.blocks[::stride] if stride else []):
                steps.model(steps.batch).backward()
                if updates:
                    optimizer.step()
                    optimizer.zero_grad()
        except BudgetError:
            return lambda: {"refused": True}
        return figures

    stepkit.reset_peak_memory("cpu")
    return step


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*ran in chunks")
    name, way = json.loads(sys.argv[1])
    serve(stepkit.use_virtual_memory, lambda: make_step(name, **way))
