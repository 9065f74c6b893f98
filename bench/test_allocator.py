"""A plain training step on stepkit's allocator, beside glibc's, jemalloc and tcmalloc."""

import contextlib
import ctypes.util
import json
import sys

import pytest
import swap_models
import torch
from workers import Worker, serve, take_turns

import stepkit

WARM_UP, ROUNDS = 3, 9
# Each has the model, and a small one of its kind for the warm-up, whose memory an allocator may keep.
MODELS = {
    "distilgpt2's shape": (swap_models.gpt2, lambda: swap_models.gpt2(1, 16, 1, 48, 256)),
    "ResNet-50": (lambda: swap_models.resnet(16, 224, 64, (3, 4, 6, 3)), swap_models.resnet),
    "tiny tensors": (lambda: swap_models.transformer(1, 8, 32, 24), swap_models.transformer),
}
# The settings that PyTorch's tuning guide gives.
JEMALLOC = "oversize_threshold:1,background_thread:true,metadata_thp:auto,dirty_decay_ms:-1,muzzy_decay_ms:-1"


def training_step(build, is_ours):
    model, batch = build()
    optimizer = torch.optim.AdamW(model.parameters())
    if is_ours:
        stepkit.reset_peak_memory("cpu")

    def step():
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        return (lambda: stepkit.memory_stats("cpu")._asdict()) if is_ours else None

    return step


def started(stack, name, ways):
    environments = {"stepkit": {}, "glibc": {}}
    for way, library in {"jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal"}.items():
        if way in ways:
            if not (path := ctypes.util.find_library(library)):
                pytest.skip(f"lib{library} is not installed")
            environments[way] = {"LD_PRELOAD": path, "MALLOC_CONF": JEMALLOC}
    return {
        way: stack.enter_context(Worker(__file__, name, way == "stepkit", environment=environments[way]))
        for way in ways
    }


@pytest.mark.parametrize("name", list(MODELS)[:2])
def test_a_plain_step(show, device, name):
    if device != "cpu":
        pytest.skip("for the CPU")
    with contextlib.ExitStack() as stack:
        workers = started(stack, name, ["stepkit", "tcmalloc", "jemalloc", "glibc"])
        take_turns(workers.values(), WARM_UP + ROUNDS)
        growth = {way: worker.growth.read() for way, worker in workers.items()}
    ours = workers["stepkit"]
    tensors = ours.steps[-1]["peak_bytes"]
    for way, worker in workers.items():
        time, faults = worker.over(workers["tcmalloc"], WARM_UP), worker.median("faults", WARM_UP)
        targets = {
            "within 3% of tcmalloc": time <= 1.03,
            "least memory": growth[way] == min(growth.values()),
            "1.05x the tensors": growth[way] <= 1.05 * tensors,
            "under 100 faults": faults < 100,
        }
        show(
            f"{name}, {way}: {worker.median('ms', WARM_UP):.0f} ms ({time:.2f}x tcmalloc's), grows by "
            f"{growth[way] >> 20} MiB ({growth[way] / tensors:.3f}x the tensors' {tensors >> 20}), "
            f"{faults:.0f} faults",
            targets if worker is ours else {},
        )


def test_tiny_tensors(show, device):
    """Two processes can differ by a few percent for good, so there are several pairs."""
    if device != "cpu":
        pytest.skip("for the CPU")
    ratios = []
    for _ in range(5):
        with contextlib.ExitStack() as stack:
            workers = started(stack, "tiny tensors", ["stepkit", "glibc"])
            take_turns(workers.values(), 100)
        ratios.append(workers["stepkit"].over(workers["glibc"], WARM_UP))
    low, _, middle, _, high = sorted(ratios)
    show(f"tiny tensors: {middle:.3f}x glibc's time ({low:.3f} to {high:.3f})", {"1.02x": middle <= 1.02})


if __name__ == "__main__":
    name, is_ours = json.loads(sys.argv[1])
    if is_ours:
        stepkit.use_virtual_memory()
    full, small = MODELS[name]
    serve(lambda: training_step(small, is_ours)(), lambda: training_step(full, is_ours))
