"""What profiling costs, beside torch.profiler in the same run."""

import contextlib
import statistics
import time
import timeit

import pytest
import swap_models
import torch

import stepkit
from stepkit.torch import LayerProfiler

STEPS_A_TURN = 5


def test_scope(benchmark, show, device):
    def block(scope):
        def run():
            with scope("forward"):
                pass

        return run

    torch.ones(1, device=device)
    ways = {
        "on": block(stepkit.Profiler(device).scope),
        "off": block(stepkit.Profiler(device, enabled=False).scope),
        # No torch.profiler is running, which is the cheapest that it gets.
        "theirs": block(torch.profiler.record_function),
    }
    samples = {name: [] for name in ways}

    def take_turns():
        for name, run in ways.items():
            samples[name].append(timeit.timeit(run, number=5000) / 5000 * 1e6)

    benchmark.pedantic(take_turns, rounds=25, warmup_rounds=1)
    on, off, theirs = (statistics.median(samples[name]) for name in ways)
    show(
        f"scope: {on:.2f} us, or {off:.2f} disabled; record_function takes {theirs:.2f}, "
        f"{theirs / on:.1f}x and {theirs / off:.1f}x as long",
        {"3x": theirs >= 3 * on, "10x": theirs >= 10 * off},
    )


MODELS = {
    "cpu": {
        "narrow transformer": (lambda _: swap_models.transformer(1, 8, 32, 24), None),
        "narrow ResNet-50": (lambda _: swap_models.resnet(2, 32, 2, (3, 4, 6, 3)), None),
    },
    "cuda": {
        "ResNet-50, batch 16": (lambda on: swap_models.resnet(16, 224, 64, (3, 4, 6, 3), on), 0.20),
        "ResNet-50, batch 128": (lambda on: swap_models.resnet(128, 224, 64, (3, 4, 6, 3), on), 0.02),
    },
}


@pytest.mark.parametrize("which", range(2))
def test_every_layer(benchmark, show, device, rounds, which):
    name, (build, most) = list(MODELS[torch.device(device).type].items())[which]
    model, batch = build(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    ours = LayerProfiler(model, optimizer, device=device)
    ways = {"plain": contextlib.nullcontext, "ours": lambda: ours, "theirs": torch.profiler.profile}
    samples = {way: [] for way in ways}

    def steps(count):
        for _ in range(count):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        stepkit.synchronize(device)

    # Neither profiler pays for starting or stopping, and torch.profiler does not pay for its analysis.
    def take_turns():
        for way, context in ways.items():
            with context():
                steps(1)
                start = time.perf_counter()
                steps(STEPS_A_TURN)
                samples[way].append((time.perf_counter() - start) / STEPS_A_TURN * 1e3)

    benchmark.pedantic(take_turns, rounds=rounds if device == "cpu" else 7, warmup_rounds=1)
    plain = samples["plain"]
    added = {
        way: statistics.median(ms / base for ms, base in zip(samples[way], plain, strict=True)) - 1
        for way in ways
    }
    show(
        f"{name}, {len(ours.layers())} layers, {statistics.median(plain):.1f} ms a step: "
        f"LayerProfiler adds {added['ours']:.1%}, torch.profiler {added['theirs']:.1%}",
        {f"+{most:.0%}": added["ours"] <= most} if most else {"less": added["ours"] < added["theirs"]},
    )
