"""Recomputation on the CPU: a host-bound step, changing lengths, and peers other than plain checkpointing.

All ways are on stepkit's allocator, and take turns. A way's *cost* is the time that it adds to the plain
step. Brackets hold 95% intervals. Peaks are of tensors, above the weights and the
gradients, which stay allocated.
"""

import contextlib
import functools
import random

import pytest
import torch
from costs import LEAST_TURNS, added_cell, added_us, at_most, cell, slowdown
from recompute_models import MODELS, checkpointing, host_bound_llama
from recompute_ways import TABLE_MODELS
from steps import WARM_UP, MiB, Steps, budget_above
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import stepkit
from stepkit._bench.turns import Turns
from stepkit.torch import LayerProfiler, MemoryBudget

OTHER, EVERY = "checkpointing every other block", "checkpointing every block"
aten = torch.ops.aten
# What selective checkpointing keeps, as PyTorch's documentation suggests: products and attention.
COSTLY_OPS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]


@pytest.fixture(autouse=True)
def on_stepkit_s_allocator(device):
    if device != "cpu":
        pytest.skip("for the CPU")
    stepkit.use_virtual_memory()


def test_host_bound(one_thread, show, seconds):
    steps = Steps(host_bound_llama)
    steps.add("plain")
    steps.add(EVERY, lambda: checkpointing(steps.blocks))
    hooks = functools.partial(torch.autograd.graph.saved_tensors_hooks, lambda x: x, lambda x: x)
    steps.add(bare := "hooks on saved tensors that do nothing", hooks)
    steps.add_budget(fits := "a budget that fits", MemoryBudget("100%"), warm_up=8)
    report = steps.budgets[fits].report()
    size = (report.min_budget + report.unswapped_peak_bytes) // 2
    steps.add_budget(half := "swap=False, halfway to the minimum", MemoryBudget(size, swap=False), warm_up=8)
    turns = steps.compare(seconds)
    for way in ("plain", EVERY, bare):
        show(f"host-bound, {steps.line(way)}", {})
    show(f"host-bound, {steps.line(fits)}", {"1.25x": at_most(slowdown(turns, fits, "plain"), 1.25)})
    if half in steps.budgets:
        ratio = (
            slowdown(turns, half, "plain") and slowdown(turns, EVERY, "plain") and turns.ratio(half, EVERY)
        )
        show(
            f"host-bound, {steps.line(half)}; {steps.work(half)}; over checkpointing's time {cell(ratio)}",
            {"less than checkpointing": ratio and ratio.value < 1},
        )
    else:
        show(f"host-bound, {half}: refused", {"fits": False})


def test_host_bound_with_the_model(one_thread, show, seconds):
    """A budget hooks the model that it is given, so the plain step runs on a second copy."""
    steps = Steps(host_bound_llama)
    twin, _ = host_bound_llama()
    steps.add("plain", call=twin)
    steps.start = stepkit.memory_stats("cpu").allocated_bytes
    with contextlib.closing(MemoryBudget("100%", steps.model)) as budget:
        steps.add_budget(way := "a budget that fits, with model=", budget, warm_up=8)
        steps.compare(seconds / 4)
    show(f"host-bound, {steps.line(way)}", {})


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_other_peaks(show, seconds, name):
    """Selective checkpointing, and a budget that checkpointing cannot meet. Neither has a target of time."""
    steps = Steps(TABLE_MODELS[name])
    selective = functools.partial(create_selective_checkpoint_contexts, COSTLY_OPS)
    steps.add("plain")
    size = steps.add(EVERY, lambda: checkpointing(steps.blocks)) * 3 // 4
    del steps.ways[EVERY]
    steps.add("selective checkpointing", lambda: checkpointing(steps.blocks, context_fn=selective))
    steps.add_budget(way := "at three quarters of every block's peak", budget_above(size))
    steps.compare(seconds)
    show(f"{name}, {steps.line('selective checkpointing')}", {})
    if way in steps.budgets:
        show(f"{name}, {steps.line(way)}; {steps.work(way)}", {"fits": steps.peaks[way] <= size})
    else:
        show(f"{name}, {way}: refused", {})


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_the_share_that_checkpointing_repeats(show, name):
    """To set beside a budget's. A share of one step holds when the machine's speed varies between steps."""
    steps, shares = Steps(TABLE_MODELS[name]), []
    for chosen in (steps.blocks[::2], steps.blocks):
        with checkpointing(chosen), LayerProfiler(steps.model, warmup=0) as profiler:
            steps.way()()
            profiler.step()
        ms = {row["name"]: row["total_ms"] for row in profiler.rows()}
        shares.append(ms["(step)/recompute"] / ms["(step)"])
    show(f"{name}: checkpointing recomputes for {shares[0]:.1%} and {shares[1]:.1%} of the step", {})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it
def test_the_compilers_budget(one_thread, show, seconds, name):
    """Against the compiled step with no budget, whose gradients each must have."""
    steps = Steps(MODELS[name])

    def compiled(share):
        # A function of its own, so that it is compiled afresh.
        function = torch.compile(eval("lambda batch: model(batch)", {"model": steps.model}))
        return lambda: torch._functorch.config.patch(activation_memory_budget=share), function

    ways = {share: compiled(share) for share in (1, 0.3)}
    expected = steps.gradients(*ways[1])
    scale = max(abs(each).max() for each in expected)
    for share, way in ways.items():
        error = max(abs(a - b).max() for a, b in zip(steps.gradients(*way), expected, strict=True)) / scale
        if error < 1e-3:
            steps.add(f"activation_memory_budget={share}", *way)
        else:
            show(
                f"{name}, activation_memory_budget={share}: not timed, "
                f"since gradients are off by {error:.0%} of the largest",
                {},
            )
    steps.compare(seconds)
    for way in steps.ways:
        show(f"{name}, compiled, {steps.line(way)}", {})
    torch.compiler.reset()


@pytest.mark.parametrize("swap", [True, False])
@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_a_new_length_at_every_step(one_thread, show, name, swap):
    """Every step of a new budget counts, its first too. The other budget has run each length twice before."""
    steps = Steps(MODELS[name])
    size = steps.add(OTHER, lambda: checkpointing(steps.blocks[::2])) * 2 // 3
    longest = steps.batch.shape[1]
    lengths = random.Random(0).sample(range(longest // 4, longest + 1), 30)
    batches = [steps.batch[:, :length].clone() for length in lengths]
    steps.budgets = {way: budget_above(size, swap=swap) for way in ("fresh", "planned")}
    planned = steps.way(lambda: steps.budgets["planned"])
    for steps.batch in batches * 2:
        planned()
        steps.budgets["planned"].report()
    chosen = ["planned"]

    @contextlib.contextmanager
    def around(way):
        """Every untimed step is the planned budget's, so each length is new to the fresh one."""
        steps.budgets["planned"].report()
        chosen.append(way)
        stepkit.reset_peak_memory("cpu")
        yield
        peaks.append(steps.peak())
        chosen.pop()

    turns, peaks = (
        Turns(dict.fromkeys(steps.budgets, steps.way(lambda: steps.budgets[chosen[-1]])), around),
        [],
    )
    for steps.batch in batches:
        turns.run(1)
    fresh_ms, planned_ms = turns.ms.values()
    ratio = sum(fresh_ms) / sum(planned_ms)
    total = f"{ratio:.3f}x" if ratio >= 1 else cell(None)
    show(
        f"{name}, swap={swap}, {len(lengths)} new lengths within {size / MiB:.0f} MiB, at "
        f"{max(peaks) / MiB:.0f} MiB; time over that with plans made: all steps {total}, "
        f"a typical step {cell(slowdown(turns, 'fresh', 'planned'))}",
        {"1.05x": ratio <= 1.05},
    )


def test_the_cost_of_recording(one_thread, show, rounds):
    """Forward passes of small calls that save nothing, so that only recording differs from the plain run."""
    calls, weight, chain = 2000, torch.ones(64, requires_grad=True), [torch.ones(64)]

    def small_calls():
        x = chain[0]
        for _ in range(calls):
            x = x + weight
        chain[0] = x

    @contextlib.contextmanager
    def rest_of_the_step(way):
        """Only the small calls are timed. Their untimed run is outside any step."""
        with blocks[way]:
            chain[0] = (weight * 2).sin()
            yield
            # These make the step large, and can only be recomputed from all of the small calls.
            x = chain[0].expand(2048, 64)
            for _ in range(24):
                x = x.sin()
            x.sum().backward()
        chain[0] = torch.ones(64)

    blocks = {
        "plain": contextlib.nullcontext(),
        "recomputes": budget_above(8 * MiB, swap=False),
        "fits": budget_above(2**40),
    }
    ways = dict.fromkeys(blocks, small_calls)
    Turns(ways, rest_of_the_step).run(WARM_UP)
    turns = Turns(ways, rest_of_the_step).run(max(rounds, LEAST_TURNS))
    assert blocks["recomputes"].report().recomputed_bytes > 0
    recomputes, fits = (added_us(turns, way, calls) for way in ("recomputes", "fits"))
    show(
        f"recording, in us a call: {added_cell(recomputes, '.1f')}, "
        f"and {added_cell(fits, '.2f')} when the plan recomputes nothing",
        {"8 us": recomputes.value <= 8, "nothing": fits.value <= 0.2},
    )
