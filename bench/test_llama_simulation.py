"""A simulation of Llama-1B's body on a card, under a budget of checkpointing's peak. No GPU runs.

`make simulate` runs it, on a build with the CUDA emulator.

These parts are real. Hugging Face's Llama takes whole steps in bfloat16, with all 16 layers and a batch of 2.
The budget records, plans and follows them through its CUDA back end, with its streams, events and checksums.
The host's time is this machine's, scaled so that launching the plain forward pass takes as long as it did
beside an H200.

These parts are modelled (see timed_gpu.py).

- Sizes. The model has a sixteenth of the real sequence of 4,096 tokens, and of the widths and vocabulary. So
  every size counts 256 times, and arithmetic 4,096 times. The budget's margin would count too much, so a
  budget that swaps is given the difference. Its peak is shown.
- Kernels. Matrix products and attention run at the rate that an H200's profile shows. The bandwidth of all
  other kernels is solved for, so that the plain step takes the card's known time. Checkpointing's time is
  then a check of the model.
- The link carries its known speed each way, and does not slow the kernels.

The GPU allocator's rounding and the time to pin memory are left out.
"""

import contextlib
import statistics
from typing import NamedTuple

import pytest
import swap_tiers
from recompute_models import blocks_of, checkpointing
from swap_ways import llama1b
from timed_gpu import Card, TimedGpu

import stepkit
from stepkit.torch import MemoryBudget

SHRINK = 16
SIZE_FACTOR = SHRINK**2
FLOPS_PER_NS = 700_000
PLAIN_FORWARD_LAUNCH_MS = 14
# The margins of csrc/budget/engine/margins.h: a share of a small budget, and bytes of a large one.
MARGIN_SHARE, MARGIN_BYTES = 27 / 256, 18 << 20
WARM_UP, STEPS = 9, 6  # Runs 10 to 15 follow one plan.
MOST_MS = 165


class Known(NamedTuple):
    plain_ms: float
    checkpointing_ms: float
    link_gb_per_s: float


CARDS = {"H100": Known(146, 186, 42), "H200": Known(137, 177, 55)}


class Figures(NamedTuple):
    ms: float
    forward_launch_ms: float
    peak: int

    def __str__(self):
        return (
            f"{self.ms:.1f} ms at {self.peak * SIZE_FACTOR / 1e9:.2f} GB, "
            f"forward launched in {self.forward_launch_ms:.0f} ms"
        )


class Simulation:
    def __init__(self, tier, gpu):
        self.tier, self.gpu = tier, gpu
        self.model, self.batch = llama1b("cpu", SHRINK)

    def step(self, context):
        self.model.zero_grad()
        self.tier.reset_peak()
        start = self.gpu.synchronize()
        with context():
            loss = self.model(self.batch)
            launched = self.gpu.host_ms()
            loss.backward()
        return Figures(self.gpu.synchronize() - start, launched - start, self.tier.allocator.most)

    def run(self, context=contextlib.nullcontext, warm_up=1):
        steps = [self.step(context) for _ in range(warm_up + STEPS)][warm_up:]
        times, launches, peaks = zip(*steps, strict=True)
        return Figures(statistics.median(times), statistics.median(launches), max(peaks))

    def calibrate(self, known, host_slowdown):
        gpu = self.gpu
        launch_ms = self.run().forward_launch_ms
        gpu.use(gpu.card._replace(host_share=0))
        gpu.flops = gpu.bytes = gpu.kernels = 0
        calls_ms = self.step(contextlib.nullcontext).forward_launch_ms
        other_ns = 1e6 * known.plain_ms - gpu.flops / gpu.card.flops_per_ns - gpu.kernels * gpu.card.kernel_ns
        share = (host_slowdown * PLAIN_FORWARD_LAUNCH_MS - calls_ms) / (launch_ms - calls_ms)
        gpu.use(gpu.card._replace(bytes_per_ns=gpu.bytes / other_ns, host_share=share))


@pytest.fixture
def tier(monkeypatch):
    if "emulator" not in stepkit._core.cuda_build():
        pytest.skip("`make simulate` runs it")
    yield from swap_tiers.prepare("cuda", monkeypatch)


@pytest.mark.parametrize("host_slowdown", [1, 1.5])
@pytest.mark.parametrize("name", CARDS)
def test_llama_1b_simulated(one_thread, show, tier, name, host_slowdown):
    known = CARDS[name]
    label = f"SIMULATION of Llama-1B on an {name}" + f", host {host_slowdown}x slower" * (host_slowdown > 1)
    card = Card(FLOPS_PER_NS / SHRINK**3, 1, known.link_gb_per_s / SIZE_FACTOR)
    simulation = Simulation(tier, TimedGpu(tier, card))
    with simulation.gpu.running():
        simulation.calibrate(known, host_slowdown)
        theirs = simulation.run(lambda: checkpointing(blocks_of(simulation.model)))
        show(f"{label}, plain: {simulation.run()}", {})
        is_like_the_card = abs(theirs.ms / known.checkpointing_ms - 1) <= 0.03
        show(f"{label}, checkpointing: {theirs}", {"within 3% of the card's time": is_like_the_card})
        with_margin = int((theirs.peak - MARGIN_BYTES / SIZE_FACTOR) / (1 - MARGIN_SHARE))
        for swap, size in ((True, with_margin), (False, theirs.peak)):
            with contextlib.closing(MemoryBudget(size, device="cuda", swap=swap)) as budget:
                own, report = simulation.run(lambda: budget, WARM_UP), budget.report()
            targets = {f"{MOST_MS} ms": own.ms <= MOST_MS} if swap and name == "H100" else {}
            show(
                f"{label}, swap={swap}: {own}; it predicts {report.plan.predicted_ms:.0f} ms, recomputes "
                f"{report.recomputed_bytes * SIZE_FACTOR / 1e9:.1f} GB and moves "
                f"{report.moved_bytes * SIZE_FACTOR / 1e9:.1f}",
                targets
                | {
                    "no slower than checkpointing": own.ms <= theirs.ms,
                    "predicted within 10%": abs(report.plan.predicted_ms / own.ms - 1) <= 0.1,
                },
            )
