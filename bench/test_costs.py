"""What a call costs besides its arithmetic: time per array, memory, and the timer."""

import functools
import subprocess
import sys

import pytest
import torch
from costs import repeated, waited

import stepkit
from stepkit._bench.turns import Turns

LONGEST = 20_000
CALLS = {
    "norm": lambda tensors, flat: stepkit.norm(tensors),
    "clip": lambda tensors, flat: stepkit.clip_(tensors, 1),
    "gather": lambda tensors, flat: stepkit.gather(tensors, flat),
    "scatter": lambda tensors, flat: stepkit.scatter(flat, tensors),
}


def tiny_tensors(count, device):
    tensors = [torch.ones(8, device=device) for _ in range(count)]
    return tensors, torch.ones(8 * count, device=device)


@pytest.mark.parametrize("operation", CALLS)
def test_cost_is_linear(show, device, rounds, operation):
    counts = {"short": LONGEST // 10, "long": LONGEST}
    ways = {
        name: waited(device, functools.partial(CALLS[operation], *tiny_tensors(count, device)))
        for name, count in counts.items()
    }
    turns = Turns(ways).run(rounds)
    short, long = (1e6 * turns.median(name) / count for name, count in counts.items())
    ratio = turns.ratio("long", "short")
    show(
        f"{operation}: {short:.0f} ns an array at {LONGEST // 10:,}, {long:.0f} at {LONGEST:,}; "
        f"ten times the arrays take {ratio:.1f} times as long",
        {"within 1.5x": ratio.value <= 15},
    )


def kilobytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def extra_bytes(operation, device):
    """How far one call raises this process's resident memory, and PyTorch's on the GPU."""
    import ctypes

    tensors, flat = tiny_tensors(LONGEST, device)
    CALLS[operation](tensors, flat)
    libc = ctypes.CDLL(None)
    # Otherwise what the first call freed would serve the second unseen, and what that frees would leave.
    libc.malloc_trim(0)
    libc.mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
    libc.mallopt(-4, 0)  # M_MMAP_MAX
    on_gpu = 0
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        on_gpu = -torch.cuda.memory_allocated()
    before = kilobytes("VmRSS")
    CALLS[operation](tensors, flat)
    on_host = 1024 * (kilobytes("VmRSS") - before)
    return on_host + (on_gpu + torch.cuda.max_memory_allocated() if device != "cpu" else 0)


@pytest.mark.parametrize("operation", CALLS)
def test_extra_memory(show, device, operation):
    extra = int(subprocess.check_output([sys.executable, __file__, operation, device]))
    show(
        f"{operation}: {extra / 1e6:.2f} MB of extra memory at {LONGEST:,} arrays",
        {"under 1 MB": extra < 1e6},
    )


def test_timer(show, device):
    def pairs(start, stop):
        return repeated(lambda: (start(), stop()), 200)

    timer = stepkit.Timer(device)
    ways = {"ours": pairs(timer.start, timer.stop)}
    if device != "cpu":
        ways["theirs"] = pairs(*(torch.cuda.Event(enable_timing=True).record for _ in range(2)))
    turns = Turns(ways).run(50)
    line = f"Timer: {1e3 * turns.median('ours') / 200:.2f} us a start and stop"
    if device == "cpu":
        show(line, {})
        return
    ratio = turns.ratio("theirs", "ours")
    show(f"{line}, {ratio:.1f} times cheaper than two torch.cuda.Events", {"3x": ratio.value >= 3})


if __name__ == "__main__":
    print(extra_bytes(*sys.argv[1:]))
