"""What a program pickled with a release still loads, although modules have moved."""

import operator
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from adamw_runs import parameters, train

import stepkit
from stepkit.distributed import QuantizedAllReduce
from stepkit.swap import Link, Trace, plan
from stepkit.torch import EMA, AdamW

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def stored():
    return torch.load(DATA / "pickled_objects.pt", weights_only=False)


def test_every_public_class_and_function(stored):
    assert "stepkit.torch.quantized_hook" in stored["names"]
    for name, found in stored["names"].items():
        assert found is operator.attrgetter(name.removeprefix("stepkit."))(stepkit)
        assert pickle.loads(pickle.dumps(found)) is found


def test_an_ema_goes_on_averaging_its_model(stored):
    """Its decay is a half, and it was updated once, after the weight had grown by 1."""
    weight, ema = stored["model"].weight, stored["ema"]
    expected = weight.detach() - 0.25
    ema.update()
    with ema.applied():
        torch.testing.assert_close(weight.detach(), expected)


def test_a_quantizer_keeps_its_residuals(stored):
    fresh = QuantizedAllReduce(bits=1)
    first, second, found = (np.linspace(-1, 2, 700, dtype="float32") for _ in range(3))
    fresh([first])
    fresh([second])
    stored["quantizer"]([found])
    np.testing.assert_allclose(found, second, atol=1e-5)
    assert not np.allclose(found, first, atol=0.1)


def test_results(stored, tmp_path):
    assert stored["trace"] == Trace.load(DATA / "trace_v1.json")
    assert stored["plan"] == plan(stored["trace"], "1GiB", Link(1, 1))
    assert " runs " in str(stored["benchmark"])
    assert str(stored["device"]) == "cpu"
    assert stored["report"].budget == 1 << 20
    assert (stored["report"].peak_by_kind, stored["report"].tradeoff) == ({}, [])
    stored["report"].save(tmp_path / "report.html")


@pytest.mark.parametrize("bits", [32, 8])
def test_an_adamw_goes_on_with_its_averages(bits):
    """The file has this run after steps 0 to 2."""
    model = torch.nn.ParameterList(parameters(dtype=torch.bfloat16, shapes=[(5,), (20, 9)]))
    unbroken = AdamW(model.parameters(), 0.1, max_norm=1, ema=EMA(model, 0.5, warmup=True), state_bits=bits)
    train(unbroken, range(5))
    loaded = torch.load(DATA / "pickled_objects_v2.pt", weights_only=False)[bits]
    assert all(loaded.state[p]["exp_avg"].any() for p in train(loaded, []))
    weights = train(loaded, range(3, 5))
    torch.testing.assert_close(weights, list(model))
    found, expected = (each.ema.state_dict() for each in (loaded, unbroken))
    assert (found["updates"], loaded.state_bits) == (5, bits)
    torch.testing.assert_close(found["averages"], expected["averages"], rtol=0.01, atol=1e-3)


def test_the_report_of_a_budget(tmp_path):
    stored = torch.load(DATA / "pickled_objects_v2.pt", weights_only=False)
    assert (stored["report"].budget, stored["report"].peak_bytes) == (1 << 20, stored["peak_bytes"])
    assert "MiB" in str(stored["report"])
    stored["report"].save(tmp_path / "report.html")


def test_a_former_module_has_only_what_the_files_name():
    assert not hasattr(sys.modules["stepkit.torch._ema"], "weights")
    assert "stepkit.torch._adamw" not in sys.modules


@pytest.mark.subprocess
def test_nothing_has_to_be_imported_first():
    program = "import pickle; print(pickle.loads(b'cstepkit.torch._ema\\nEMA\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "EMA\n"
