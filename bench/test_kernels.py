"""Each kernel on each workload, beside PyTorch and NumPy."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest

from stepkit._bench import report
from stepkit._bench.case import OPERATIONS, VARIANTS

# How many times faster than PyTorch's usual call: norm, clip, and gather or scatter. Everything else has to
# be no slower than PyTorch's fastest way. The GPU's are set for an H100.
TARGETS = {
    "cpu": {
        "resnet50": (1.8, 1.3, 1.4),
        "gpt2": (1.8, 1.3, 1.4),
        "lora7b": (2.5, 2, 1.4),
        "small2000": (20, 12, 4),
    },
    "cuda": {
        "resnet50": (6, 4, 1.2),
        "gpt2": (2.4, 1.8, 1.1),
        "llama1b": (1.6, 1.3, 1.0),
        "lora7b": (10, 8, 1.5),
        "small2000": (20, 12, 2.5),
    },
}
COLUMN = {"norm": 0, "clip": 1, "gather": 2, "scatter": 2}
SHARE_OF_FLAT_ON_GPU = 0.9
# The loop of bare_loops.c that moves the same bytes, and how many times it moves each.
BARE_LOOPS = {"norm": ("read", 1), "gather": ("copy", 2), "scatter": ("copy", 2), "ema": ("update", 3)}


def pytest_generate_tests(metafunc):
    workloads = report.default_workloads(metafunc.config.option.device)
    cases = [(workload, operation) for workload in workloads for operation in OPERATIONS]
    cases += [("resnet50", variant) for variant in VARIANTS]
    cases += [("lora7b", variant) for variant in VARIANTS if variant.endswith("misaligned")]
    metafunc.parametrize(("workload", "operation"), cases)


@pytest.fixture(scope="module")
def bare_loops(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("bare") / "loops.so", Path(__file__).with_name("bare_loops.c")
    subprocess.run(
        ["cc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", source, "-o", library], check=True
    )
    return ctypes.CDLL(library)


def bare_loop(bare_loops, operation, nbytes):
    name, passes = BARE_LOOPS[operation]
    loop, count = getattr(bare_loops, f"{name}_words"), nbytes // passes // 4
    arrays = [np.ones(count, np.uint32).ctypes for _ in range(2)]
    return lambda: loop(*arrays, ctypes.c_size_t(count))


def test_kernel(request, show, device, rounds, workload, operation):
    case, others = report.make_case(operation, workload, device), {}
    if device == "cpu" and operation in BARE_LOOPS:
        others["bare"] = bare_loop(request.getfixturevalue("bare_loops"), operation, case.nbytes)
    row, turns = report.measure(case, device, rounds, **others)
    to_stock, to_fastest, _ = row.ratios

    if operation in COLUMN:
        ratio = TARGETS[device.partition(":")[0]][workload][COLUMN[operation]]
        targets = {f"stock {ratio}x": to_stock >= ratio}
        if device != "cpu" and workload != "small2000":
            targets[f"flat {SHARE_OF_FLAT_ON_GPU:.0%}"] = row.of_flat >= SHARE_OF_FLAT_ON_GPU
    else:
        targets = {"fastest 1x": to_fastest >= 1}
    stock = min(turns.ratio(name, "ours") for name in turns.ms if name.startswith("stock"))
    bare = f"  {turns.ratio('bare', 'ours'):.0%} of a bare loop" if others else ""
    show(f"{row.line(workload, operation)}  stock {stock:.2f}{bare}", targets, kernel=True)
