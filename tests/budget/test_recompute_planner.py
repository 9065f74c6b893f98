"""Plans that recompute, judged by references that share no code with stepkit."""

import contextlib
import pickle
import random
from pathlib import Path

import pytest
from recompute_references import best_ms, play, random_case, random_network
from swap_references import MB, unswapped_peak

from stepkit import _core
from stepkit._cli import main
from stepkit.swap import BudgetError, Call, Link, Op, Trace, plan

SLOW = Link(0.01, 0.01)
VERSION_2 = Path(__file__).parents[1] / "data" / "trace_v2.json"
# Buffers 1 and 2 are saved, and are cheap to make from the temporary 0, which is not. Buffer 3 comes later.
FORK = Trace(
    [MB, 4 * MB, 4 * MB, 8 * MB],
    [
        Op(10, [], [], MB),
        Op(1, [], [1], MB),
        Op(2, [], [2], MB),
        Op(9, [], [3]),
        Op(9, [3], []),
        Op(3, [2], []),
        Op(3, [1], []),
    ],
    calls=[Call(10, [], [0], 0), Call(1, [0], [1], 1), Call(2, [0], [2], 2)],
    other_at_start=[0] * 7,
)


@pytest.mark.parametrize("swap", [True, False])
def test_random_plans_keep_every_rule_and_report_true_figures(swap):
    recomputing = 0
    seeds = 48 if "emulator" in _core.cuda_build() else 120  # the sanitizers slow the search 40 times
    for seed in range(seeds):
        trace, budget, link = random_case(seed, 2 + seed % 24, overwritten_share=seed % 2 / 2)
        with contextlib.suppress(*[BudgetError][: not swap]):
            made = plan(trace, budget, link, swap=swap)
            ms, peak, recomputed = play(trace, made, budget, link)
            assert (made.predicted_ms, made.peak_bytes, made.recomputed_bytes) == (
                pytest.approx(ms),
                peak,
                recomputed,
            )
            assert made.lower_bound_ms <= ms + 1e-9
            assert (
                ms <= plan(trace, budget, link, recompute=False).predicted_ms * 1.02
                if swap
                else not made.moved_bytes
            )
            recomputing += recomputed > 0
    assert recomputing > seeds / 3


def test_no_plan_beats_exhaustive_search_and_most_match_it():
    gaps = []
    for seed in range(60):
        trace, budget, link = random_case(seed, 6)
        with contextlib.suppress(BudgetError):
            gaps.append(plan(trace, budget, link, swap=False).predicted_ms / best_ms(trace, budget) - 1)
    assert min(gaps) > -1e-9
    assert sum(gap < 1e-9 for gap in gaps) > 0.8 * len(gaps) > 10


@pytest.mark.parametrize("seed", range(5))
def test_layers_that_differ_get_nearly_the_best_plan(seed):
    """Each layer saves one buffer, and a large op comes after them all. What to keep is then a knapsack."""
    rng = random.Random(seed)
    sizes = [rng.randint(1, 40) for _ in range(60)]
    times = [size * rng.uniform(0.5, 2) for size in sizes]
    room, turn = sum(sizes) // 8, Op(1, [], [], 100 * MB)
    forward = [Op(ms, [], [layer]) for layer, ms in enumerate(times)]
    backward = [Op(2 * ms, [layer], []) for layer, ms in enumerate(times)][::-1]
    calls = [Call(ms, [], [layer], layer) for layer, ms in enumerate(times)]
    ops = [*forward, turn, *backward]
    trace = Trace([size * MB for size in sizes], ops, calls=calls, other_at_start=[0] * len(ops))
    most_saved = [0] * (room + 1)  # by the room that is used
    for size, ms in zip(sizes, times, strict=True):
        for used in range(room, size - 1, -1):
            most_saved[used] = max(most_saved[used], most_saved[used - size] + ms)
    made = plan(trace, (room + 100) * MB, SLOW, swap=False)
    assert 0.98 * most_saved[room] <= sum(times) - made.recompute_ms <= most_saved[room] + 1e-6


def test_a_value_that_was_never_saved_is_the_one_to_hold():
    made = plan(FORK, 9 * MB, SLOW)
    assert {action[:2] for action in made.actions if action.kind != "discard"} == {
        ("hold", 0),
        ("recompute", 1),
        ("recompute", 2),
    }
    assert (made.recompute_ms, made.recomputed_bytes, made.moved_bytes, made.predicted_ms) == (
        3,
        8 * MB,
        0,
        40,
    )


def test_what_is_overwritten_is_recomputed_and_not_held():
    trace = Trace(FORK.sizes, FORK.ops, (), FORK.calls, [0], FORK.other_at_start)
    made = plan(trace, 9 * MB, SLOW, swap=False)
    assert made.recompute_ms >= 10 + 1 + 2
    assert play(trace, made, 9 * MB, SLOW)[0] == pytest.approx(made.predicted_ms)


def test_a_fast_link_is_used_instead():
    made = plan(FORK, 13 * MB, Link(100, 100))
    assert (made.recomputed_bytes, made.moved_bytes) == (0, 4 * MB)


@pytest.mark.parametrize("share", [0.1, 0.2, 0.4])
@pytest.mark.parametrize("seed", range(4))
def test_a_link_that_is_too_slow_for_all_is_used_without_waiting_for_it(seed, share):
    """It can move this share of the peak during forward, where two thirds have to go."""
    trace = random_network(seed, 200)
    plain_ms, peak = sum(op.ms for op in trace.ops), unswapped_peak(trace)
    link = Link(*[share * peak / (plain_ms / 3) / 1e6] * 2)
    made = plan(trace, peak // 3, link)
    assert made.moved_bytes > share * peak / 2
    assert play(trace, made, peak // 3, link)[0] - made.recompute_ms < 1.003 * plain_ms


def test_without_swapping_the_least_budget_is_given():
    with pytest.raises(BudgetError, match="without swapping") as raised:
        plan(FORK, 8 * MB, SLOW, swap=False, recompute=False)
    assert raised.value.min_budget == unswapped_peak(FORK)


def test_a_long_trace_gets_the_same_valid_plan_each_time():
    trace = random_network(0, 2000)
    made = plan(trace, budget := unswapped_peak(trace) // 6, SLOW, swap=False)
    assert play(trace, made, budget, SLOW)[0] == pytest.approx(made.predicted_ms)
    assert plan(trace, budget, SLOW, swap=False) == made


DISCARD, HOLD, RECOMPUTE = 3, 4, 5


@pytest.mark.parametrize(
    ("actions", "budget", "fault"),
    [
        ([(DISCARD, 1, 2)], 99, "buffer 1 is used while absent"),
        ([(DISCARD, 1, 2), (RECOMPUTE, 1, 6)], 99, "buffer 0 is replayed from while absent"),
        ([(HOLD, 0, 3)], 99, "held after the program has let go"),
        ([(HOLD, 0, 2)], 99, "does not end as it starts"),
        ([(HOLD, 0, 2), (RECOMPUTE, 1, 6)], 99, "although it has its contents"),
        ([(DISCARD, 3, 4), (RECOMPUTE, 3, 4)], 99, "that no call makes"),
        ([(DISCARD, 1, 2), (HOLD, 0, 2), (DISCARD, 2, 3), (RECOMPUTE, 2, 4)], 12, "overrun the budget"),
    ],
)
def test_the_simulator_refuses(actions, budget, fault):
    with pytest.raises(ValueError, match=fault):
        _core.simulate(FORK._native, actions, [], budget * MB, MB, 1, 1)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"calls": [Call(1, [9], [], 0)]}, r"calls\[0\].reads names buffer 9"),
        ({"calls": [Call(-1, [], [], 0)]}, r"calls\[0\].ms is -1"),
        ({"calls": [Call(1, [], [], 7)]}, r"calls\[0\].op is 7"),
        ({"calls": FORK.calls[::-1]}, r"calls\[1\].op is 1; expected calls in order"),
        ({"calls": [Call(1, [0], [0], 0)]}, "writes buffer 0, which a call has used before"),
        ({"calls": [(1, [], [])]}, "expected a Call"),
        ({"overwritten": [1]}, "overwritten names buffer 1; expected one that only calls use"),
        ({"other_at_start": [0]}, "other_at_start has 1 items"),
        ({"other_at_start": [MB] * 7}, r"other_at_start\[3\] is 1000000"),
    ],
)
def test_a_bad_call_is_named(fields, fault):
    with pytest.raises((TypeError, ValueError), match=f"Trace: .*{fault}"):
        Trace(FORK.sizes, FORK.ops, **fields)


def test_version_2_opens_and_round_trips(tmp_path):
    assert Trace.load(VERSION_2) == FORK
    (trace := random_network(1, 30, overwritten_share=0.5)).save(tmp_path / "trace.json")
    assert Trace.load(tmp_path / "trace.json") == trace == pickle.loads(pickle.dumps(trace))
    assert trace.overwritten


def test_the_command_shows_replays(tmp_path, capsys):
    command = ["plan", str(VERSION_2), "--budget", "9MB", "--bandwidth", "0.01"]
    assert main([*command, "-o", str(tmp_path / "plan.html")]) == 0
    assert "recomputed  7.63 MiB, in 3.0 ms" in capsys.readouterr().out
    assert (tmp_path / "plan.html").read_text().count('<rect class="replay"') == 2
    assert main([*command, "--no-recompute"]) == 0
    assert "recomputed" not in capsys.readouterr().out
    assert main([*command, "--no-recompute", "--no-swap"]) == 1
    assert "without swapping" in capsys.readouterr().err
