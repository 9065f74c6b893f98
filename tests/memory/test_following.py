"""A step that is like an earlier one repeats its moves, and stays right however it then departs."""

import collections
import contextlib
import gc
import random
import time

import emulated
import pytest
import torch
from same_bits import layers, plain_step

from stepkit.swap import BudgetError
from stepkit.torch import MemoryBudget, SwapScheduler

on_both = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
on_emulator = pytest.mark.parametrize(
    "tier", [pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.emulator])], indirect=True
)
KINDS = {
    "fits": {"shares": (4,)},
    "recomputes": {"shares": (0.5,), "swap": False},
    "swaps": {"shares": (0.4,), "recompute": False},
    "with the model": {"shares": (0.3,), "gives_model": True, "link": 1},
}
DEPTH = 6


def noting_step(followed):
    def step(model, batch, block, number):
        with block:
            (loss := model(batch)).backward()
            if isinstance(block, MemoryBudget):
                followed.append(block._swapper.is_following)
        return [loss.detach()]

    return step


@on_both
@pytest.mark.parametrize("kind", KINDS)
def test_all_but_a_few_runs_are_followed_and_reported_as_they_were(on, kind):
    (run,) = on.compare(layers(), noting_step(followed := []), steps=15, **KINDS[kind])
    # A plan is made from runs 2, 4 and 8, and the run after each is timed as the reference.
    assert not any(followed[:5] + followed[7:9])
    assert all(followed[12:])
    # Weights start where the plan before left them, so with those a second reference may be needed.
    assert all(followed[5:7] + followed[9:]) or kind == "with the model"
    for number in (12, 14):
        report, timed = run.reports[number], run.reports[max(n for n in range(12) if not followed[n])]
        assert run.peaks[number] <= report.peak_bytes <= run.budget
        assert report.peak_bytes == run.peaks[number] or on.tier.name != "cpu"
        assert sum(report.peak_by_kind.values()) == report.peak_bytes
        assert report.peak_by_layer == timed.peak_by_layer != {}
        assert report.recomputed_bytes == timed.recomputed_bytes
        assert report.moved_bytes == timed.moved_bytes or kind == "with the model"
        assert (report.recomputed_bytes + report.moved_bytes > 0) == (kind != "fits")
        assert 0 <= report.stall_ms + report.recompute_ms < report.step_ms
    assert len(run.trace.ops) > 4 * DEPTH


class Departed(Exception):
    pass


def fail(x, kept):
    raise Departed


def write_to_an_input_of_replays(x, kept):
    with torch.no_grad():
        kept[0].layers[0].up.bias.data.mul_(0.5)
    return x


def in_backward(departure):
    def hook(x, kept):
        x.register_hook(lambda gradient: departure(gradient, kept) * 1)
        return x

    return hook


DEPARTURES = [
    lambda x, kept: kept.append(x.exp()) or x + kept[-1],  # the program keeps a saved tensor
    lambda x, kept: kept.append(torch.ones(40_000, device=x.device)) or x,  # more memory, and the same saves
    lambda x, kept: x.cos().exp(),  # more saves
    lambda x, kept: x[:, :32].repeat(1, 2).tanh(),  # other calls
    lambda x, kept: x.detach(),  # a shorter backward pass
    lambda x, kept: x + torch.autograd.grad(x.sum(), kept[0].layers[0].up.bias, retain_graph=True)[0],
    write_to_an_input_of_replays,
    fail,
    in_backward(fail),
    in_backward(lambda x, kept: kept.append(torch.ones(40_000, device=x.device)) or x),
]


@on_both
@pytest.mark.parametrize("seed", range(len(DEPARTURES)))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow(but="-0-")
def test_a_followed_step_departs_at_a_random_layer(on, kind, seed):
    place, followed, kept = random.Random(f"{kind} {seed}").randrange(DEPTH), [], []
    countdown = []

    def middle(x, layer):
        return DEPARTURES[seed](x, kept) if countdown and countdown.pop() == 0 else x

    def step(model, batch, block, number):
        kept[:], countdown[:] = [model], range(place + 1) if number == 12 else []
        try:
            with contextlib.suppress(Departed):
                return noting_step(followed)(model, batch, block, number)
            return []
        finally:
            kept.clear()
            gc.collect() if number == 12 else None

    options = KINDS[kind] | {"shares": (KINDS[kind]["shares"][0] + 0.2,)}
    (run,) = on.compare(layers(middle), step, steps=15, **options)
    assert followed[11]
    assert followed[-1] or kind == "with the model"
    assert max(run.peaks[2:12] + run.peaks[13:]) <= run.budget
    assert run.peaks[12] <= run.budget + run.reports[12].overshoot_bytes
    # It may pass the budget only by what the departure allocates at once.
    assert run.peaks[12] <= run.budget + 4 * 512 * 64 * 4


@on_both
@pytest.mark.parametrize("kind", ["recomputes", "swaps"])
@pytest.mark.parametrize("odd", [(3, 64), (120, 64), (70, 1)], ids=["sooner", "later", "smaller"])
def test_inputs_that_the_program_lets_go_of_are_taken_in_as_in_the_reference(on, kind, odd):
    """There are more of them than a step polls at once. One step keeps another number, or another size."""

    def masked(x, layer):
        for _ in range(30):
            masks.append(torch.ones(keeps[1], device=x.device))
            x = x * masks[-1]
        del masks[: -keeps[0]]
        return x

    def step(model, batch, block, number):
        keeps[:] = odd if number == 11 else (70, 64)
        try:
            return noting_step(followed)(model, batch, block, number)
        finally:
            masks.clear()

    masks, keeps, followed = [], [], []
    (run,) = on.compare(layers(masked), step, steps=15, **KINDS[kind] | {"shares": (0.7,)})
    assert all(followed[5:7] + followed[9:11] + followed[-1:])
    assert max(run.peaks[2:]) <= run.budget


@on_both
def test_a_followed_step_that_cannot_fit_is_refused(on):
    is_greedy = []
    model, batch = (
        each.to(on.name) for each in layers(lambda x, _: x + x.new_zeros(2**22)[0] if is_greedy else x)()
    )
    budget = on.budget(on.level() + 2**23)
    for number in range(5):
        plain_step(model, batch, budget, number)

    def greedy_steps():
        is_greedy.append(True)
        # A GPU's count is read only a few times in a followed step, so there the next step finds the cause.
        for number in range(1 if on.tier.name == "cpu" else 3):
            plain_step(model, batch, budget, number)

    with pytest.raises(BudgetError) as refusal:
        greedy_steps()
    assert refusal.value.min_budget > 2**24


@on_both
def test_each_length_follows_its_own_reference(on):
    def step(model, batch, block, number):
        return noting_step(followed)(model, batch[: (512, 384)[number % 2]], block, number)

    followed = []
    (run,) = on.compare(layers(), step, shares=(0.5,), steps=14)
    assert followed[-4:] == [True] * 4
    assert max(run.peaks[4:]) <= run.budget


@on_emulator
@pytest.mark.parametrize("kind", ["fits", "recomputes"])
def test_a_gpu_is_asked_and_timed_a_few_times_in_a_step(on, kind):
    def step(model, batch, block, number):
        emulated.journal()
        before = on.tier.readings
        results = plain_step(model, batch, block, number)
        counts.append(collections.Counter(line.split()[0] for line in emulated.journal()))
        counts[-1]["readings"] = on.tier.readings - before
        return results

    counts = []
    (run,) = on.compare(layers(depth=40), step, steps=7, **KINDS[kind])
    ops, (timed, _, followed) = len(run.trace.ops), counts[-3:]
    assert min(timed["readings"], timed["record"]) >= ops > 300
    assert followed["readings"] <= 12
    # Three time the first layer, which runs before the step has a plan, and two the step's phases.
    assert followed["record"] <= 12
    # One kernel takes a storage's checksum when it is discarded, and one checks its replay.
    plan = run.reports[-1].plan
    saved = {buffer for op in run.trace.ops for buffer in (*op.reads, *op.writes)}
    refilled = sum(action.kind == "recompute" and action.buffer in saved for action in plan.actions)
    assert (followed["launch"] > 0) == (kind == "recomputes")
    assert followed["launch"] <= 2 * refilled


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
@pytest.mark.parametrize("is_followed", [False, True])
def test_a_temporary_that_appears_is_in_the_least_budget(on, is_followed):
    sizes = [1]
    model, batch = layers(lambda x, _: x + x.new_zeros(sizes[-1])[0], depth=2)()
    budget = on.budget("100%")
    for number in range(5 if is_followed else 3):
        plain_step(model, batch, budget, number)
    usual = budget.report().min_budget
    sizes.append(2**20)
    plain_step(model, batch, budget, 0)
    assert usual / 4 < budget.report().min_budget - 2**22 <= usual


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
def test_an_input_that_is_saved_twice_does_not_shift_the_moves(on):
    weight, first, second = torch.ones(2**16, requires_grad=True), torch.ones(2**16), torch.ones(2**16)
    scheduler = SwapScheduler(3 * 2**17)
    for number in range(8):
        with scheduler:
            x = (weight + 1).sin() + weight * first + weight * (first if number == 6 else second)
            for _ in range(8):
                x = x + 1
                address, result = x.data_ptr(), x.sin()
                assert x.data_ptr() == address
                x = result
                del result
            x.sum().backward()


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
@pytest.mark.parametrize("steps_before", [0, 5])
def test_a_saved_batch_in_shared_memory_counts(on, steps_before):
    def step(batch):
        with budget:
            (weight * batch[:64]).tanh().sum().backward()

    def steps_on(batch):
        for _ in range(2):
            step(batch)

    weight, shared = torch.ones(64, requires_grad=True), torch.ones(2**22).share_memory_()
    budget = on.budget(on.level() + 2**23)
    for _ in range(steps_before):
        step(torch.ones(64))
    with pytest.raises(BudgetError):
        steps_on(shared)


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("slow_runs", "is_slow"), [((8,), False), ((2, 4, 5, 8), True)], ids=["once", "usually"]
)
def test_a_prediction_goes_by_the_usual_speed_of_several_runs(on, slow_runs, is_slow):
    """The plan that run 9 has is made from run 8."""
    model, batch = layers()()
    budget = on.budget("100%")
    for run in range(1, 10):
        with budget:
            loss = model(batch)
            time.sleep(0.5 * (run in slow_runs))
            loss.backward()
    assert (budget.report().plan.predicted_ms >= 500) == is_slow


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
def test_the_first_writes_to_a_spill_file_do_not_set_the_link_s_speed(on):
    (run,) = on.compare(layers(), shares=(0.5,), steps=5, link=None, recompute=False)
    first, *_, later = run.reports
    assert min(first.moved_bytes, later.moved_bytes) > 0
    assert first.link.out_gb_per_s == first.link.in_gb_per_s
    assert later.link.out_gb_per_s != later.link.in_gb_per_s


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
@pytest.mark.parametrize(("small_calls", "recomputes"), [(0, True), (12_000, False)])
def test_a_plan_swaps_where_logging_its_calls_would_cost_more(on, small_calls, recomputes):
    """The copies take about 125 ms, and replays a few. The small calls' log counts for 240 ms."""

    class Chain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(64))

        def forward(self, batch):
            shift = (self.weight * 2).sin()
            for _ in range(small_calls):
                shift = shift + 1e-4
            return sum((batch + shift).sin().sum() for _ in range(40))

    (run,) = on.compare(lambda: (Chain(), torch.randn(2048, 64)), shares=(0.5,), link=0.2)
    report = run.reports[-1]
    assert (report.recomputed_bytes > report.moved_bytes) == recomputes
    assert recomputes or report.recomputed_bytes == 0 < report.moved_bytes


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
def test_a_plan_without_swapping_leaves_room_for_the_most_that_a_call_has_taken(on):
    """The temporary is in run 3 alone, and the plan for run 5 on is made from run 4."""

    def middle(x, layer):
        if layer in greedy_layers:
            torch.ones(8 * x.numel())
        return x

    def step(model, batch, block, number):
        greedy_layers[:] = model.layers[-1:] if number == 2 and isinstance(block, MemoryBudget) else []
        return plain_step(model, batch, block, number)

    greedy_layers = []
    (run,) = on.compare(layers(middle, depth=12), step, shares=(0.4,), steps=7, swap=False)
    assert run.reports[2].overshoot_bytes > 0
    assert [report.moved_bytes for report in run.reports[4:]] == [0] * 3


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["fits", "swaps"])
@pytest.mark.parametrize("default", [None, "cpu"])
def test_a_step_that_departs_in_a_device_s_block_does_not_leave_that_device_on(on, kind, default):
    def step(model, batch, block, number):
        with block:
            loss = model(batch)
            with torch.device("meta"):
                for _ in range(2 * (number == 10)):
                    torch.nn.Tanh()(model.layers[0].up.weight.exp().exp())
            assert torch.ones(1).is_cpu
            loss.backward()
        return [loss.detach()]

    torch.set_default_device(default)
    try:
        on.compare(layers(), step, steps=12, **KINDS[kind])
    finally:
        torch.set_default_device(None)
