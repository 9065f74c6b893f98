"""Whole training steps with weights, gradients and optimizer state swapped, and inference."""

import contextlib
import ctypes
import gc
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import swap_models
import torch
from swap_tiers import is_on_host
from swap_ways import llama1b

import stepkit
from stepkit.swap import plan
from stepkit.torch import SwapScheduler

WARM_UP, ROUNDS = 4, 5
WORKLOADS = {
    "cpu": {
        "WaveNet": lambda depth=40: swap_models.wavenet(2, 512, 512, depth),
        "transformer": lambda depth=12: swap_models.transformer(4, 256, 768, depth),
    },
    "cuda": {
        "WaveNet": lambda depth=40: swap_models.wavenet(4, 2048, 1024, depth),
        "transformer": lambda depth=12: swap_models.transformer(8, 1024, 2048, depth),
    },
}


def timed_ms(device, work):
    stepkit.synchronize(device)
    start = time.perf_counter()
    work()
    stepkit.synchronize(device)
    return 1e3 * (time.perf_counter() - start)


def training_step(model, batch, device, budget):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    block = SwapScheduler(budget, model, optimizer, device=device) if budget else contextlib.nullcontext()
    model, batch = model.to(device), batch.to(device)

    def step():
        with block:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()

    return step, block


def serve(workload, device, budget):
    """Runs a step for each line of input. The first is of one block, to load the libraries' own memory."""
    build = WORKLOADS[torch.device(device).type][workload]
    training_step(*build(1), device, None)[0]()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    step = None
    print("{}", flush=True)
    for _ in sys.stdin:
        if not step:
            step, block = training_step(*build(), device, budget)
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats(device)
        figures = {"ms": timed_ms(device, step)}
        if device != "cpu":
            figures["peak"] = torch.cuda.max_memory_allocated(device)
        if budget:
            # The report's plan is from an earlier step, when the machine may have been slower or faster.
            figures["bound"] = plan(block.trace(), budget, block.report().link).lower_bound_ms
        print(json.dumps(figures), flush=True)


class Worker(subprocess.Popen):
    """On the CPU a peak is of anonymous resident memory, read every millisecond, above the empty one."""

    def __init__(self, *arguments):
        command = [sys.executable, __file__, json.dumps(arguments)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self.stdout.readline()
        self.empty, self.steps = self.anonymous(), []

    def anonymous(self):
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])

    def step(self, watch):
        """Watching takes processor time, so a step is either watched or timed."""
        done, samples = threading.Event(), [0]

        def sample():
            while watch and not done.wait(0.001):
                samples.append(self.anonymous() - self.empty)

        (watcher := threading.Thread(target=sample)).start()
        print(file=self.stdin, flush=True)
        figures = json.loads(self.stdout.readline())
        done.set()
        watcher.join()
        return {"peak": max(samples)} | figures

    def peak(self):
        return max(self.step(watch=True)["peak"] for _ in range(2))


@pytest.mark.parametrize("workload", WORKLOADS["cpu"])
def test_a_step_many_times_its_budget(show, device, workload):
    with Worker(workload, device, None) as plain:
        plain.step(watch=False)
        plain_peak = plain.peak()
        # On the CPU, temporaries and the heap's holes come on top of the budget.
        budget = plain_peak // (20 if device == "cpu" else 8)
        with Worker(workload, device, budget) as ours:
            for _ in range(WARM_UP):
                ours.step(watch=False)
            peak = ours.peak()
            rounds = [(plain.step(watch=False), ours.step(watch=False)) for _ in range(ROUNDS)]
    plain_ms, ms = (statistics.median(step["ms"] for step in steps) for steps in zip(*rounds, strict=True))
    over_bound = statistics.median(step["ms"] / step["bound"] for _, step in rounds)
    show(
        f"{workload} with Adam: {plain_ms:.0f} ms at {plain_peak >> 20} MiB; within {budget >> 20} MiB, "
        f"{ms:.0f} ms ({over_bound:.2f}x the bound) at {peak >> 20} MiB, {plain_peak / peak:.1f}x less",
        {"8x": plain_peak >= 8 * peak, "25% of the bound": over_bound <= 1.25},
    )


def median_ms(device, work):
    return statistics.median([timed_ms(device, work) for _ in range(WARM_UP + ROUNDS)][WARM_UP:])


def test_inference_beside_accelerate(show, device):
    if device == "cpu":
        pytest.skip("for a GPU")
    if not importlib.util.find_spec("accelerate"):
        show("accelerate is not installed", {"2x accelerate": False})
        return
    import accelerate

    def median_for(offload):
        model = llama1b(device)[0].cpu().eval()
        tokens = torch.randint(128_000, (1, 512), device=device)
        block = offload(model)

        def infer():
            with torch.no_grad(), block:
                model(tokens)

        return median_ms(device, infer)

    def ours(model):
        return SwapScheduler(sum(p.nbytes for p in model.parameters()) // 4, model, device=device)

    ms = median_for(ours)
    theirs = median_for(
        lambda model: contextlib.nullcontext(accelerate.cpu_offload(model, torch.device(device)))
    )
    show(
        f"Llama-1B on 512 tokens, in a quarter of its weights: {ms:.0f} ms; cpu_offload {theirs:.0f}",
        {"2x accelerate": theirs >= 2 * ms},
    )


def test_fused_adamw_with_its_state_on_the_host(show, device):
    if device == "cpu":
        pytest.skip("for a GPU")
    parameters = [torch.zeros(1 << 22, device=device, requires_grad=True) for _ in range(64)]
    for p in parameters:
        p.grad = torch.ones_like(p)
    optimizer = torch.optim.AdamW(parameters, fused=True)
    scheduler = SwapScheduler(
        torch.cuda.memory_allocated(device) + (64 << 20), None, optimizer, device=device
    )

    def step():
        with scheduler:
            optimizer.step()

    ms = median_ms(device, step)
    state = [own[name] for own in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    speed = sum(tensor.nbytes for tensor in state if is_on_host(tensor)) / ms / 1e6
    show(
        f"fused AdamW with its state on the host: {ms:.0f} ms, {speed:.0f} GB/s each way",
        {"30 GB/s": speed >= 30},
    )


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
