"""Swapping from a GPU: the allocator's count, pinned memory and streams."""

import contextlib
import gc

import emulated
import pytest
import swap_models
import torch
from test_swap_faults import assert_usable, weight
from test_swap_saved import BYTES, chain

from stepkit.swap import BudgetError
from stepkit.torch import SwapScheduler

pytestmark = pytest.mark.cuda
counted = pytest.mark.parametrize("tier", ["cuda"], indirect=True)
managed_only = pytest.mark.parametrize("tier", ["cuda, managed only"], indirect=True)


@pytest.fixture
def allocator(tier):
    return tier.allocator


@pytest.fixture
def pinning():
    gc.collect()
    yield emulated.limit_pinning
    emulated.limit_pinning(-1)


def peak_of_step(allocator, model, batch, context):
    model.zero_grad()
    allocator.reset_peak_memory_stats()
    with context:
        model(batch).backward()
    return allocator.max_memory_allocated()


def sized_for(tier, build):
    """On a real GPU the activations must stand out from the libraries' workspaces."""
    return build(batch=8 if tier.emulated else 2048, device=tier.device)


@pytest.mark.parametrize("share", [0.9, 0.6])
@pytest.mark.parametrize("build", [swap_models.transformer, swap_models.resnet])
@counted
def test_the_budget_covers_all_that_the_allocator_counts(tier, allocator, build, share):
    model, batch = sized_for(tier, build)
    plain = peak_of_step(allocator, model, batch, contextlib.nullcontext())
    expected = [parameter.grad.tolist() for parameter in model.parameters()]
    scheduler = tier.whole_scheduler(budget := int(share * plain))
    first = peak_of_step(allocator, model, batch, scheduler)
    assert first <= budget + scheduler.report().overshoot_bytes < plain
    for _ in range(4):
        assert peak_of_step(allocator, model, batch, scheduler) <= scheduler.report().peak_bytes <= budget
        assert [parameter.grad.tolist() for parameter in model.parameters()] == expected
    assert scheduler.report().unswapped_peak_bytes == pytest.approx(plain, rel=0.1)


@counted
def test_a_step_that_fits_moves_nothing_from_the_second_on(tier, allocator):
    model, batch = sized_for(tier, swap_models.transformer)
    scheduler = tier.whole_scheduler(
        int(1.02 * peak_of_step(allocator, model, batch, contextlib.nullcontext()))
    )
    for step in range(4):
        peak_of_step(allocator, model, batch, scheduler)
        assert step == 0 or scheduler.report().moved_bytes == 0


@counted
def test_an_optimizer_inside_the_block_and_peak_statistics_left_alone(tier, allocator):
    model, batch = sized_for(tier, swap_models.transformer)
    plain = peak_of_step(allocator, model, batch, contextlib.nullcontext())
    optimizer, scheduler = torch.optim.AdamW(model.parameters()), tier.whole_scheduler(int(0.8 * plain))
    for step in range(6):
        if step == 2:
            assert allocator.max_memory_allocated() >= plain
            allocator.reset_peak_memory_stats()
        with scheduler:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
    assert allocator.max_memory_allocated() <= 0.8 * plain


@counted
def test_memory_that_cannot_be_swapped_is_named(tier, allocator):
    ballast = torch.empty(4 * BYTES, dtype=torch.uint8, device=tier.device)
    with pytest.raises(BudgetError, match="cannot be swapped") as caught, tier.whole_scheduler(3 * BYTES):
        pass
    assert caught.value.min_budget >= ballast.nbytes


MIB = 1 << 20


def peaks_of(tier, allocator, work, kinds):
    """Steps of 40 MiB of activations, with room for 24."""
    x, peaks = torch.nn.Parameter(torch.ones(MIB // 4, device=tier.device)), []
    allocator.reset_peak_memory_stats()
    before = allocator.max_memory_allocated()
    scheduler = tier.whole_scheduler(before + 24 * MIB)
    for kind in kinds:
        allocator.reset_peak_memory_stats()
        with scheduler:
            torch.autograd.grad(work(chain(x, 40), kind).sum(), x)
        peaks.append((allocator.max_memory_allocated() - before) / MIB)
    return peaks


@counted
def test_kinds_of_step_that_begin_alike_each_keep_the_budget(tier, allocator):
    assert max(peaks_of(tier, allocator, lambda y, width: y.repeat(width).sin(), [1, 4] * 5)[2:]) <= 24


@counted
def test_a_temporary_that_only_some_steps_make(tier, allocator):
    def work(y, logs):
        y.detach().repeat(8 * logs).sum()
        return chain(y, 2)

    assert max(peaks_of(tier, allocator, work, [0, 0, 1] * 4)[3:]) <= 24


@counted
def test_a_new_kind_of_step_leaves_the_room_that_others_took(tier, allocator):
    assert max(peaks_of(tier, allocator, lambda y, cut: y[cut:].repeat(4).sin(), range(5))[1:]) <= 24


@pytest.mark.emulator
@pytest.mark.parametrize(("width", "failures"), [(5, 0), (7, 1)])
@counted
def test_a_first_step_with_a_budget_near_all_memory(tier, allocator, width, failures):
    x, scheduler, allocator.capacity = (
        torch.nn.Parameter(torch.ones(MIB // 4)),
        tier.whole_scheduler(25 * MIB),
        26 * MIB,
    )
    outcomes = []
    for _ in range(4):
        outcomes.append("out of memory")
        with contextlib.suppress(torch.OutOfMemoryError), scheduler:
            y = chain(x, 40)
            y.detach().repeat(2 * width + 1).sum()
            torch.autograd.grad(y.sum(), x)
            outcomes[-1] = "trained"
        del y
    assert outcomes == ["out of memory"] * failures + ["trained"] * (4 - failures)


@pytest.mark.emulator
@counted
@pytest.mark.parametrize(
    ("is_told", "failures"), [(True, 0), (False, 1)], ids=["by the driver", "by running out"]
)
def test_it_learns_that_the_card_gives_less_than_the_budget(tier, allocator, is_told, failures):
    x, scheduler, outcomes = torch.nn.Parameter(torch.ones(MIB // 4)), tier.whole_scheduler(24 * MIB), []
    allocator.capacity, allocator.hidden_bytes = 21 * MIB, 0 if is_told else 80 * MIB
    for _ in range(12):
        outcomes.append("out of memory")
        with contextlib.suppress(torch.OutOfMemoryError), scheduler:
            torch.autograd.grad(chain(x, 40).sum(), x)
            outcomes[-1] = "trained"
    # The first step has no plan, and keeps half of the room free.
    assert outcomes == ["trained"] + ["out of memory"] * failures + ["trained"] * (11 - failures)
    assert 17 * MIB <= scheduler.report().peak_bytes <= 21 * MIB


@pytest.mark.emulator
@counted
def test_it_uses_the_whole_budget_again_once_another_process_has_left(tier, allocator):
    x, scheduler = torch.nn.Parameter(torch.ones(MIB // 4)), tier.whole_scheduler(24 * MIB)

    def step(free_from_the_middle):
        with scheduler:
            allocator.capacity = free_from_the_middle * MIB
            torch.autograd.grad(chain(x, 40).sum(), x)
        return scheduler.report().peak_bytes / MIB

    assert [step(30) for _ in range(3)][-1] >= 21
    with pytest.raises(torch.OutOfMemoryError):
        step(14)
    assert max(step(14) for _ in range(4)) <= 14
    assert [step(30) for _ in range(5)][-1] >= 21


@pytest.mark.emulator
@counted
@pytest.mark.parametrize("layers_before", [0, 40])
def test_impossible_requests_do_not_lower_what_it_uses(tier, allocator, layers_before):
    x, scheduler = torch.nn.Parameter(torch.ones(MIB // 4)), tier.whole_scheduler(24 * MIB)
    allocator.capacity = 100 * MIB
    for step in range(16):
        with contextlib.suppress(torch.OutOfMemoryError), scheduler:
            y = chain(x, layers_before)
            torch.empty(101 * MIB * (step % 4 == 0), dtype=torch.uint8)
            torch.autograd.grad(chain(y, 40 - layers_before).sum(), x)
        del y
    assert scheduler.report().peak_bytes >= 21 * MIB  # the margin is a tenth


@counted
def test_an_update_that_cannot_keep_the_budget_is_refused_before_it_happens_again(tier, allocator):
    x = torch.nn.Parameter(torch.ones(MIB // 4, device=tier.device))
    allocator.reset_peak_memory_stats()
    scheduler = tier.whole_scheduler(allocator.max_memory_allocated() + 8 * MIB)

    def update():
        allocator.reset_peak_memory_stats()
        with scheduler:
            torch.autograd.grad(chain(x, 2).sum(), x)
            x.data += torch.ones(4 * MIB, device=tier.device)[0]

    update()
    assert scheduler.report().overshoot_bytes >= 8 * MIB
    with pytest.raises(BudgetError, match="cannot be swapped"):
        update()
    assert x[0].item() == 2


@counted
def test_a_peak_from_earlier_makes_the_report_say_at_most(tier, allocator):
    x = weight(tier.device)
    allocator.reset_peak_memory_stats()
    before = allocator.max_memory_allocated()
    torch.empty(16 * MIB, device=tier.device)
    with tier.whole_scheduler(before + 8 * BYTES) as scheduler:
        for _ in range(20):
            x.detach() + x.detach()
    assert scheduler.report().min_budget <= before + BYTES
    assert "at most" in str(scheduler.report())
    assert "reset_peak_memory_stats" in str(scheduler.report())


@managed_only
def test_about_what_is_moved_is_pinned_and_only_once(tier):
    count = 17 << 18 if tier.emulated else 81 << 22
    x = torch.nn.Parameter(torch.ones(count // 4, device=tier.device))
    scheduler = tier.whole_scheduler(3 * count)
    for _ in range(4):
        with scheduler:
            chain(x, 12).sum().backward()
        assert 9 * count <= scheduler.report().host_bytes <= 11.01 * count


@pytest.mark.emulator
@managed_only
def test_pinned_memory_refused_and_given_back(tier, pinning):
    scheduler, x, before = tier.whole_scheduler(3 * BYTES), weight(), pinning(0)
    with pytest.raises(MemoryError, match=r"refused to pin 64\.0 KiB"), scheduler:
        chain(x)
    pinning(-1)
    assert_usable(scheduler, x)
    assert pinning(-1) == before + scheduler.report().host_bytes > before
    scheduler.close()
    assert pinning(-1) == before


@pytest.mark.emulator
@managed_only
def test_copies_follow_the_stream_of_the_moment_and_the_host_never_waits(tier):
    scheduler, x = tier.whole_scheduler(3 * BYTES), weight()
    for _ in range(5):
        assert_usable(scheduler, x)
    tier.stream = 71
    emulated.journal()
    with scheduler:
        chain(x).sum().backward()
    calls = [line.split() for line in emulated.journal()]
    copies = [index for index, call in enumerate(calls) if call[0] == "copy"]
    assert len({calls[index][2] for index in copies} - {"70", "71"}) == 2
    assert all(calls[index - 2] == ["follow", "0", calls[index][2], "71"] for index in copies)
    assert "wait" not in {call[0] for call in calls}
    # Memory that was allocated in the other stream would go back to it.
    assert ["follow", "0", "70", calls[copies[0]][2]] in calls


@pytest.mark.gpu
@managed_only
def test_a_step_on_a_busy_stream_other_than_the_first(tier):
    scheduler, x = tier.whole_scheduler(3 * 256 * BYTES), weight("cuda")
    expected = torch.autograd.grad(chain(x.repeat(256)).sum(), x)[0]
    for stream in [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(3))]:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), scheduler:
            torch.cuda._sleep(10**8)
            assert torch.equal(torch.autograd.grad(chain(x.repeat(256)).sum(), x)[0], expected)


@pytest.mark.gpu
@counted
def test_a_model_that_runs_out_of_memory_trains(tier, allocator):
    model, batch = swap_models.transformer(64, 256, 256, 12, device="cuda")
    plain = peak_of_step(allocator, model, batch, contextlib.nullcontext())
    optimizer, scheduler, losses = torch.optim.AdamW(model.parameters()), SwapScheduler(int(0.4 * plain)), []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.6 * plain / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            model(batch)
        gc.collect()
        for _ in range(5):
            with scheduler:
                optimizer.zero_grad()
                losses.append(model(batch))
                losses[-1].backward()
                optimizer.step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert losses[-1] < losses[0]


@pytest.mark.emulator
@counted
def test_a_recorded_op_that_moves_nothing_asks_the_allocator_once(tier):
    model, batch = sized_for(tier, swap_models.transformer)
    scheduler = tier.whole_scheduler("100%")
    for _ in range(2):
        before = tier.readings
        with scheduler:
            model(batch).backward()
    ops = len(scheduler.trace().ops)
    assert ops > 100
    assert ops / 2 < tier.readings - before <= ops + 5  # the step's start and end take a few more
