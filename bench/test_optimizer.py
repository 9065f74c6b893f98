"""stepkit's AdamW against the same work in PyTorch and bitsandbytes. The ways take turns in one process."""

import contextlib
import importlib.util

import pytest
import torch
from costs import waited
from torch import nn

import stepkit
from stepkit._bench.turns import Turns
from stepkit._bench.workloads import WORKLOADS
from stepkit.torch import EMA, AdamW, SwapScheduler, clip_grad_norm_

MAX_NORM, DECAY = 1.0, 0.999
models = pytest.mark.parametrize("workload", ["resnet50", "gpt2"])


@pytest.fixture(autouse=True)
def fresh_memory():
    """On glibc's malloc, PyTorch's default AdamW would also pay for page faults."""
    stepkit.use_virtual_memory()
    yield
    stepkit.empty_cache()


def weights_of(workload, device, dtype=torch.float32):
    torch.manual_seed(0)
    weights = [
        nn.Parameter(torch.empty(shape, dtype=dtype, device=device).uniform_(-0.1, 0.1))
        for shape in WORKLOADS[workload].shapes
    ]
    for p in weights:
        p.grad = p.detach().roll(1)
    return weights


def in_pytorch(weights, optimizer, averages=None, clip=torch.nn.utils.clip_grad_norm_):
    @torch.no_grad()
    def tail():
        # A limit that falls makes every call scale, as it does when each step has new gradients.
        limits[0] *= 0.99
        clip(weights, limits[0])
        optimizer.step()
        if averages:
            torch._foreach_lerp_(averages, weights, 1 - DECAY)

    limits = [MAX_NORM]
    return tail


def beside_stepkit(ways, device, rounds):
    """Returns each way's time over stepkit's, and a line that lists them."""
    turns = Turns({name: waited(device, way) for name, way in ways.items()}).run(rounds)
    ratios = {name: turns.ratio(name, "stepkit") for name in ways if name != "stepkit"}
    others = "".join(f", {name} {turns.median(name):.1f} ms ({ratio:.2f})" for name, ratio in ratios.items())
    line = f"stepkit {turns.median('stepkit'):.1f} ms{others}"
    return {name: ratio.value for name, ratio in ratios.items()}, line


@models
def test_clip_update_and_average(show, device, rounds, workload):
    ours, theirs = weights_of(workload, device), weights_of(workload, device)
    averages = [p.detach().clone() for p in theirs]
    fused, ema = torch.optim.AdamW(theirs, fused=True), EMA(theirs, DECAY)
    around_fused = in_pytorch(theirs, fused, clip=clip_grad_norm_)
    # The step reads the gradients twice, and reads and writes four more arrays: 40 bytes a parameter.
    source, target = torch.ones(2, 5 * sum(p.numel() for p in ours), device=device)
    ways = {
        "stepkit": AdamW(ours, max_norm=MAX_NORM, ema=EMA(ours, DECAY)).step,
        "fused": in_pytorch(theirs, fused, averages),
        "default": in_pytorch(theirs, torch.optim.AdamW(theirs), averages),
        "stepkit's clip and EMA around fused": lambda: (around_fused(), ema.update()),
        "a copy of as many bytes": lambda: target.copy_(source),
    }
    ratios, line = beside_stepkit(ways, device, rounds)
    targets = {"fused 1.4x": ratios["fused"] >= 1.4, "default 3.5x": ratios["default"] >= 3.5}
    if device != "cpu":
        targets["copy 90%"] = ratios["a copy of as many bytes"] >= 0.9
    show(f"{workload}, with an EMA: {line}", targets)


@models
def test_seven_bytes(show, device, rounds, workload):
    ours, wide = weights_of(workload, device, torch.bfloat16), weights_of(workload, device)
    optimizer = AdamW(ours, max_norm=MAX_NORM, state_bits=8)
    ways = {"stepkit": optimizer.step, "fused float32": in_pytorch(wide, torch.optim.AdamW(wide, fused=True))}
    if importlib.util.find_spec("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit

        theirs = weights_of(workload, device, torch.bfloat16)
        ways["bitsandbytes"] = in_pytorch(theirs, AdamW8bit(theirs))
    ratios, line = beside_stepkit(ways, device, min(rounds, 6) if device == "cpu" else rounds)
    kept = [t for p in ours for t in (p, p.grad, *optimizer.state[p].values()) if torch.is_tensor(t)]
    each = sum(t.untyped_storage().nbytes() for t in kept) / sum(p.numel() for p in ours)
    targets = {"7.2 bytes": each <= 7.2, "fused 1.7x": ratios["fused float32"] >= 1.7}
    if "bitsandbytes" in ratios and device == "cpu":
        targets["bitsandbytes 25x"] = ratios["bitsandbytes"] >= 25
    show(f"{workload}, at {each:.2f} bytes a parameter: {line}", targets)


@models
def test_swapped_state(show, device, rounds, workload):
    """Each scheduler has room for the gradients and little else, so nearly all state is on the host."""

    def way(weights, optimizer, tail):
        others = torch.cuda.memory_allocated() if device != "cpu" else 0
        size = 2 * others + sum(p.nbytes for p in weights) // 16
        scheduler = stack.enter_context(
            contextlib.closing(SwapScheduler(size, optimizer=optimizer, device=device))
        )

        def step():
            with scheduler:
                tail()

        return step

    ours, wide = weights_of(workload, device, torch.bfloat16), weights_of(workload, device)
    optimizer, fused = AdamW(ours, max_norm=MAX_NORM, state_bits=8), torch.optim.AdamW(wide, fused=True)
    with contextlib.ExitStack() as stack:
        ways = {
            "stepkit": way(ours, optimizer, optimizer.step),
            "fused float32": way(wide, fused, in_pytorch(wide, fused, clip=clip_grad_norm_)),
        }
        ratios, line = beside_stepkit(ways, device, rounds)
    show(
        f"{workload}, with its state swapped: {line}",
        {"2x": ratios["fused float32"] >= 2},
    )
