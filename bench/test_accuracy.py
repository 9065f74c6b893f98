"""The norm's error on each workload, beside PyTorch's."""

import math

import torch

import stepkit
from stepkit._bench import report
from stepkit._bench.workloads import WORKLOADS


def pytest_generate_tests(metafunc):
    metafunc.parametrize("workload", report.default_workloads(metafunc.config.option.device))


def test_norm_error(show, device, workload):
    shapes, dtype = WORKLOADS[workload]
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=getattr(torch, dtype), device=device) for shape in shapes]
    exact = math.sqrt(math.fsum(t.double().square().sum().item() for t in tensors))
    ours, theirs = (abs(f(tensors).item() / exact - 1) for f in (stepkit.norm, torch.nn.utils.get_total_norm))
    show(
        f"{workload}: the norm's relative error is {ours:.0e}, PyTorch's {theirs:.0e}", {"1e-6": ours <= 1e-6}
    )
