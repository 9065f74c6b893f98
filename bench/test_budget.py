"""What a MemoryBudget costs in time, and how well the process's real size keeps to it, on the CPU."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import recompute_models
import swap_models
import torch
from workers import Worker, finetune, serve, take_turns

import stepkit
from stepkit.torch import MemoryBudget

WARM_UP, ROUNDS = 3, 15
LARGE_MODELS = {
    "WaveNet": lambda depth=40: swap_models.wavenet(2, 512, 512, depth),
    "transformer": lambda depth=12: swap_models.transformer(4, 256, 768, depth),
}


@pytest.fixture(autouse=True)
def on_the_cpu(device):
    if device != "cpu":
        pytest.skip("for the CPU")


def figures_of(block):
    def figures():
        report = block.report()
        read = re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1]
        names = ("peak_bytes", "unswapped_peak_bytes", "moved_bytes")
        return {name: getattr(report, name) for name in names} | report.peak_by_kind | {"read": int(read)}

    return figures if isinstance(block, MemoryBudget) else None


def llama_step(budget, depth=8):
    model, batch = swap_models.llama(depth=depth)
    block = MemoryBudget(budget) if budget else contextlib.nullcontext()

    def step():
        model.zero_grad(set_to_none=False)
        with block:
            model(batch).backward()
        return figures_of(block)

    return step


@pytest.mark.parametrize("threads", [1, 2])
def test_time(show, tmp_path, threads):
    """Forward and backward. The gradients stay allocated, so only saved tensors can make the room."""
    shim = tmp_path / "through_disk.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("through_disk.c"), "-o", shim], check=True
    )
    with contextlib.ExitStack() as stack:

        def start(budget, **variables):
            environment = {"OMP_NUM_THREADS": str(threads), **variables}
            return stack.enter_context(Worker(__file__, "llama", budget, environment=environment))

        workers = {"plain": start(None), "fits": start("100%")}
        take_turns(workers.values(), 2)
        whole = workers["fits"].steps[-1]
        budget = whole["peak_bytes"] - whole["saved"] * 3 // 4
        workers |= {"swapped": start(budget), "through the disk": start(budget, LD_PRELOAD=str(shim))}
        for worker in workers.values():
            worker.steps.clear()
        take_turns(workers.values(), WARM_UP + ROUNDS)
        growth = {way: worker.growth.read() for way, worker in workers.items()}
    plain = workers["plain"]
    for way, worker in workers.items():
        time, last = worker.over(plain, WARM_UP), worker.steps[-1]
        line = (
            f"Llama, {threads} threads, {way}: {worker.median('ms', WARM_UP):.0f} ms ({time:.3f}x; "
            f"processor time {worker.over(plain, WARM_UP, 'processor_ms'):.3f}x), "
            f"grows by {growth[way] >> 20} MiB, {worker.median('faults', WARM_UP):.0f} faults"
        )
        if last.get("moved_bytes"):
            line += (
                f", budget {budget >> 20} MiB, moves {last['moved_bytes'] / whole['saved']:.0%} of the saved"
            )
            line += f", reads {(last['read'] - worker.steps[-2]['read']) >> 20} MiB from the disk"
        most = {"fits": 1.02, "swapped": 1.12}.get(way)
        show(line, {f"{most}x": time <= most} if most else {})


def large_model_step(name, budget, *depth):
    model, batch = LARGE_MODELS[name](*depth)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    block = MemoryBudget(budget, model, optimizer) if budget else contextlib.nullcontext()

    def step():
        with block:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        return figures_of(block) or (lambda: {"peak_bytes": stepkit.memory_stats("cpu").peak_bytes})

    return step


@pytest.mark.parametrize("name", LARGE_MODELS)
def test_an_eighth_of_a_large_model(show, name):
    """The weights alone exceed the budget, and are built before it. So the peak is from step 2 on."""
    with Worker(__file__, name, None) as plain:
        take_turns([plain], 2)
        budget = plain.steps[-1]["peak_bytes"] // 8
        with Worker(__file__, name, budget) as ours:
            take_turns([ours], 1)
            at_first = ours.growth.read()
            ours.growth.reset()
            take_turns([ours], 1)
            take_turns([plain, ours], 7)
            growth, plain_growth = ours.growth.read(), plain.growth.read()
    show(
        f"{name} with Adam: {plain.median('ms', WARM_UP):.0f} ms at {plain_growth >> 20} MiB; "
        f"within {budget >> 20} MiB, {ours.over(plain, WARM_UP):.2f}x the time at {growth >> 20} MiB "
        f"({growth / budget:.2f}x the budget), and {at_first >> 20} MiB while the model is built",
        {"1.1x": growth <= 1.1 * budget},
    )


def t5_step(budget, swap=True, small=False):
    model, batch = recompute_models.t5(small)
    block = MemoryBudget(budget, swap=swap) if budget else contextlib.nullcontext()

    def step():
        model.zero_grad(set_to_none=False)
        with block:
            model(batch).backward()

    return step


@pytest.mark.parametrize("swap", [True, False])
@pytest.mark.parametrize("mebibytes", [126, 200, 280])
def test_growth_under_a_small_budget(show, mebibytes, swap):
    """The libraries' buffers are a large share of it. The first is just below checkpointing's peak."""
    with Worker(__file__, "T5", budget := mebibytes << 20, swap) as ours:
        take_turns([ours], 10)
        growth, faults = ours.growth.read(), ours.median("faults", WARM_UP)
    show(
        f"T5 within {mebibytes} MiB, swap={swap}: grows by {growth / budget:.3f}x that, {faults:.0f} faults",
        {"1.1x": growth <= 1.1 * budget, "2,000 faults": faults < 2000},
    )


def test_half_of_smollm2_in_trainer(show, tmp_path):
    """The whole of `stepkit run`, from before the model is loaded, with no warm-up."""

    plain = finetune(tmp_path)
    budget = plain["peak_bytes"] // 2
    ours = finetune(tmp_path, "--budget", str(budget))
    assert ours["losses"] == plain["losses"]
    show(
        f"SmolLM2-135M in Trainer: {plain['seconds']:.0f} s at {plain['growth'] >> 20} MiB; "
        f"within {budget >> 20} MiB, {ours['seconds']:.0f} s at {ours['growth'] >> 20} MiB "
        f"({ours['growth'] / budget:.2f}x the budget)",
        {"1.1x": ours["growth"] <= 1.1 * budget},
    )


if __name__ == "__main__":
    name, budget, *options = json.loads(sys.argv[1])
    stepkit.use_virtual_memory()
    if name == "llama":
        serve(lambda: llama_step(None, 1)(), lambda: llama_step(budget))
    elif name == "T5":
        serve(lambda: t5_step(None, small=True)(), lambda: t5_step(budget, *options))
    else:
        serve(lambda: large_model_step(name, None, 1)(), lambda: large_model_step(name, budget))
