"""What a call costs besides its arithmetic: time per array, memory, and the timer."""

import statistics
import subprocess
import sys
import timeit

import pytest
import torch

import stepkit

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
def test_cost_is_linear(benchmark, show, device, rounds, operation):
    def call(operands):
        CALLS[operation](*operands)
        stepkit.synchronize(device)

    short, long = tiny_tensors(LONGEST // 10, device), tiny_tensors(LONGEST, device)
    each_short = statistics.median(timeit.repeat(lambda: call(short), number=1, repeat=rounds)) / (
        LONGEST // 10
    )
    benchmark.pedantic(call, (long,), rounds=rounds, warmup_rounds=1)
    each_long = benchmark.stats["median"] / LONGEST
    show(
        f"{operation}: {each_short * 1e9:.0f} ns an array at {LONGEST // 10:,}, "
        f"{each_long * 1e9:.0f} at {LONGEST:,}",
        {"within 1.5x": each_long <= 1.5 * each_short},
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


def test_timer(benchmark, show, device):
    def pair(start, stop):
        return lambda: (start(), stop())

    timer = stepkit.Timer(device)
    benchmark.pedantic(pair(timer.start, timer.stop), rounds=50, iterations=200, warmup_rounds=1)
    ours = benchmark.stats["median"]
    line = f"Timer: {ours * 1e6:.2f} us a start and stop"
    if device == "cpu":
        show(line, {})
        return
    events = pair(*(torch.cuda.Event(enable_timing=True).record for _ in range(2)))
    theirs = statistics.median(timeit.repeat(events, number=200, repeat=50)) / 200
    show(f"{line}, {theirs / ours:.1f}x cheaper than two torch.cuda.Events", {"3x": theirs >= 3 * ours})


if __name__ == "__main__":
    print(extra_bytes(*sys.argv[1:]))
