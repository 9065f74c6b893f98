"""A cell that is run again, after it has finished or failed. Python's own console stands for the notebook."""

import code
import gc
import sys

import pytest

from stepkit import _core, use_virtual_memory

BUILD = """
model = nn.Sequential(*(m for _ in range(40) for m in (nn.Linear(256, 256), nn.Tanh())))
optimizer = torch.optim.Adam(model.parameters())
"""
BUDGET = "budget = MemoryBudget(size, model, optimizer)\n"
TRAIN = """
for _ in range(3):
    with budget:
        loss = model(torch.ones(64, 256)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def notebook():
    """Gives a function that runs a cell, and returns the error that ended it."""
    use_virtual_memory()
    gc.collect()
    console = code.InteractiveInterpreter({"size": _core.TensorCounter().count()[0] + (8 << 20)})

    def run(cell):
        before = getattr(sys, "last_value", None)
        console.runsource(cell, symbol="exec")
        return None if (after := getattr(sys, "last_value", None)) is before else after

    run("import torch\nfrom torch import nn\nfrom stepkit.torch import MemoryBudget\n")
    yield run
    console.locals.clear()
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


@pytest.mark.parametrize("cell", [BUDGET + TRAIN, BUILD + BUDGET + TRAIN, BUILD + BUDGET])
def test_a_cell_can_be_run_again(notebook, cell):
    cells = [BUILD + BUDGET + TRAIN, cell, cell, TRAIN, "assert budget.report().overshoot_bytes == 0"]
    assert list(map(notebook, cells)) == [None] * len(cells)


@pytest.mark.parametrize("next_cell", [TRAIN, BUDGET + TRAIN])
@pytest.mark.parametrize("block", ["with budget:\n    fail()", "budget.start()\nfail()\nbudget.stop()"])
def test_a_cell_that_failed_inside_a_step_leaves_nothing_in_the_way(notebook, block, next_cell):
    fail = "def fail():\n    large = torch.ones(6 << 18)\n    raise KeyboardInterrupt\n"
    assert notebook(BUILD + BUDGET + TRAIN + fail) is None
    assert isinstance(notebook(block), KeyboardInterrupt)
    assert notebook(next_cell + "assert budget.report().peak_by_kind['other'] < size - (6 << 20)") is None


def test_an_old_error_does_not_excuse_nested_blocks(notebook):
    assert isinstance(notebook(BUILD + BUDGET + "1 / 0"), ZeroDivisionError)
    assert "cannot be nested" in str(notebook("with budget, budget:\n    pass"))
