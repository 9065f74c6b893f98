"""Each kernel on each workload, beside PyTorch and NumPy. A missed target is reported and fails nothing."""

from dataclasses import asdict

from stepkit._bench import report
from stepkit._bench.case import OPERATIONS, VARIANTS
from stepkit._bench.race import Race

# How many times faster than PyTorch's usual call: norm, clip, and gather or scatter. Everything else has to
# be no slower than PyTorch's fastest way. The GPU's are set for an H100.
TARGETS = {
    "cpu": {
        "resnet50": (1.8, 1.3, 1.4),
        "gpt2": (1.8, 1.3, 1.4),
        "lora7b": (2.5, 2, 1.4),
        "small2000": (12, 8, 3),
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


def pytest_generate_tests(metafunc):
    workloads = report.default_workloads(metafunc.config.option.device)
    cases = [(workload, operation) for workload in workloads for operation in OPERATIONS]
    cases += [("resnet50", variant) for variant in VARIANTS]
    cases += [("lora7b", variant) for variant in VARIANTS if variant.endswith("misaligned")]
    metafunc.parametrize(("workload", "operation"), cases)


def test_kernel(benchmark, show, device, rounds, workload, operation):
    race = Race(report.make_case(operation, workload, device), device)
    benchmark.pedantic(race.run_ours, setup=race.run_rivals, rounds=rounds)
    row = race.row(workload, operation, benchmark.stats["median"] * 1e3)
    benchmark.extra_info.update(asdict(row))

    if operation in COLUMN:
        ratio = TARGETS[device.partition(":")[0]][workload][COLUMN[operation]]
        targets = {f"stock {ratio}x": row.to_stock >= ratio}
        if device != "cpu" and workload != "small2000":
            targets[f"flat {SHARE_OF_FLAT_ON_GPU:.0%}"] = row.of_flat >= SHARE_OF_FLAT_ON_GPU
    else:
        targets = {"fastest 1x": row.to_fastest_torch >= 1}
    show(report.format_row(row), targets, kernel=True)
