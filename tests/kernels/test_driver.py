"""The real driver code, against a stub libcuda.so.1 that has no usable card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from native_programs import built

from stepkit import _core

pytestmark = [
    pytest.mark.subprocess,
    pytest.mark.skipif("architecture" not in _core.cuda_build(), reason="needs a build with CUDA"),
]

SCRIPT = """
import ctypes, sys, time, warnings
ctypes.CDLL("libcuda.so.1")  # as a framework would
import pytest, stepkit

reason, has_context = sys.argv[1], sys.argv[2] != ""
assert (stepkit.cuda_available(), stepkit.devices()) == (False, ["cpu"])
assert reason in stepkit.info().partition("No GPU: ")[2], stepkit.info()
with pytest.raises(RuntimeError, match=reason):
    stepkit.Timer("cuda")

def timed():
    with stepkit.Timer() as timer:
        time.sleep(0.002)
    return timer.ms

def profiled():
    profiler = stepkit.Profiler(warmup=0)
    with profiler.scope("sleep"):
        time.sleep(0.002)
    return profiler.rows()[0]["total_ms"]

def benchmarked():
    return stepkit.benchmark(lambda: time.sleep(0.002), max_runs=2, flush_cache=False).min_ms

for measure in (timed, profiled, benchmarked, lambda: stepkit.synchronize() or 2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert measure() >= 2
    assert [reason in str(each.message) for each in caught] == [True] * has_context, caught
stepkit.empty_cache()
"""

FALLBACK = """
import pytest, stepkit.torch, torch
from capsules import edited
framework = stepkit._frameworks.named("torch")
export = framework.export
framework._traits = framework._traits._replace(exchange=None)
framework.export = lambda tensor: edited(export(tensor), device_type=2)

weight = torch.nn.Parameter(torch.zeros(2))
weight.grad = torch.tensor([3.0, 4.0])
with pytest.raises(RuntimeError, match="cannot reach an array on cuda:0: .*compute capability 6.1"):
    stepkit.norm(weight.grad)
ema = stepkit.torch.EMA(weight, 0.5)
assert stepkit.torch.guarded_step(torch.optim.SGD([weight], 1), 2.5).item() == 5
ema.update()
assert ema.state_dict()["averages"][0].tolist() == pytest.approx([-0.75, -1])
"""


@pytest.fixture(scope="module")
def run():
    support, folder = Path(__file__).parents[1] / "support", Path(built("stub_driver", "driver"))

    def with_stub(version, cards, script, *arguments):
        stub = {"LD_LIBRARY_PATH": str(folder), "STUB_DRIVER": str(version), "STUB_CARDS": cards}
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, env=os.environ | stub, cwd=support, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return with_stub


@pytest.mark.parametrize(
    ("version", "cards", "reason"),
    [
        (12000, "90", "the driver supports CUDA 12.0, but this build needs"),
        (99000, "", "the driver finds no card"),
        (99000, "61", "Stub 0 has compute capability 6.1, which this build"),
        (99000, "52 61", "Stub 0 has compute capability 5.2, which this build"),
    ],
    ids=["too old", "no card", "an unsupported card", "two of them"],
)
def test_the_host_is_timed_with_a_warning_that_gives_the_reason(run, version, cards, reason):
    run(version, cards, SCRIPT, reason, cards)


@pytest.mark.skipif(_core.cuda_build() < "CUDA 13", reason="CUDA 12 supports both")
@pytest.mark.parametrize(
    ("version", "cards", "reason"), [(12080, "90", "needs 13.0"), (13000, "70", "with CUDA 12")]
)
def test_what_cuda_13_has_dropped(run, version, cards, reason):
    run(version, cards, SCRIPT, reason, cards)


@pytest.mark.slow
def test_pytorch_does_the_work_on_an_unsupported_card(run):
    run(99000, "61", FALLBACK)
