"""What profiling costs, beside torch.profiler in the same run."""

import contextlib

import pytest
import swap_models
import torch
from costs import at_most, cell, repeated, slowdown, waited

import stepkit
from stepkit._bench.turns import Turns
from stepkit.torch import LayerProfiler

STEPS_A_TURN, SCOPES_A_TURN = 5, 5000


def test_scope(show, device):
    def block(scope):
        def run():
            for _ in range(SCOPES_A_TURN):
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
    turns = Turns(ways).run(25)
    on, off, theirs = (1e3 * turns.median(name) / SCOPES_A_TURN for name in ways)
    to_on, to_off = turns.ratio("theirs", "on"), turns.ratio("theirs", "off")
    show(
        f"scope: {on:.2f} us, or {off:.2f} disabled; record_function takes {theirs:.2f}, "
        f"{to_on:.1f} and {to_off:.1f} times as long",
        {"3x": to_on.value >= 3, "10x": to_off.value >= 10},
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
def test_every_layer(show, device, rounds, which):
    name, (build, most) = list(MODELS[torch.device(device).type].items())[which]
    model, batch = build(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    ours = LayerProfiler(model, optimizer, device=device)
    contexts = {"plain": contextlib.nullcontext, "ours": lambda: ours, "theirs": torch.profiler.profile}

    def step():
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    @contextlib.contextmanager
    def profiled(way):
        """Neither profiler pays for starting or stopping, and torch.profiler's analysis is not timed."""
        with contexts[way]():
            waited(device, step)()
            yield

    ways = dict.fromkeys(contexts, waited(device, repeated(step, STEPS_A_TURN)))
    turns = Turns(ways, profiled).run(rounds if device == "cpu" else 7)
    own, theirs = (slowdown(turns, way, "plain") for way in ("ours", "theirs"))
    show(
        f"{name}, {len(ours.layers())} layers, {turns.median('plain') / STEPS_A_TURN:.1f} ms a step; "
        f"times that with LayerProfiler {cell(own)}, with torch.profiler {cell(theirs)}",
        {f"+{most:.0%}": at_most(own, 1 + most)} if most else {"less": theirs and at_most(own, theirs.value)},
    )
