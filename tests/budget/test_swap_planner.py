"""Plans, judged by references that share no code with stepkit, and the simulator's own verdicts."""

import math
import pickle
import random

import pytest
from swap_references import MB, best_ms, layered, least_budget, lru_ms, random_case, replay, unswapped_peak

from stepkit import _core
from stepkit.swap import Action, BudgetError, Link, Op, Trace, plan

LINK = Link(1, 1)  # a megabyte a millisecond


def there_and_back(count, ms):
    return Trace(
        [MB] * count, [Op(ms, [], [b]) for b in range(count)] + [Op(ms, [b], []) for b in range(count)][::-1]
    )


@pytest.mark.parametrize("first_seed", range(0, 1500, 300))
def test_random_plans_keep_every_rule_and_report_true_figures(first_seed):
    for seed in range(first_seed, first_seed + 300):
        rng = random.Random(seed)
        trace, budget, link = random_case(seed, rng.randint(1, 12), rng.randint(0, 30), awkward=seed % 2)
        ahead = rng.choice([None, None, 0, 5 * MB])
        made = plan(trace, budget, link, max_prefetch_bytes=ahead)
        ms, peak, moved = replay(trace, made, budget, link, math.inf if ahead is None else ahead)
        assert (made.predicted_ms, made.peak_bytes, made.moved_bytes) == (pytest.approx(ms), peak, moved), (
            seed
        )
        assert sum(op.ms for op in trace.ops) <= made.lower_bound_ms <= made.predicted_ms, seed
        assert ms <= lru_ms(trace, budget, link) + 1e-6, seed


@pytest.mark.parametrize("persistent_share", [0, 0.4])
def test_no_plan_at_all_beats_the_lower_bound(persistent_share):
    for seed in range(60):
        trace, budget, link = random_case(seed, 3, 6, persistent_share)
        made = plan(trace, budget, link)
        assert best_ms(trace, budget, link, made.predicted_ms) >= made.lower_bound_ms - 1e-9, seed


def test_a_long_trace_gets_the_same_valid_plan_each_time():
    trace, link = layered(3000), Link(5, 7)
    budget = unswapped_peak(trace) // 3
    made = plan(trace, budget, link)
    assert replay(trace, made, budget, link)[0] == pytest.approx(made.predicted_ms)
    assert plan(trace, budget, link) == made


def test_only_the_excess_moves_and_its_copies_are_hidden():
    made = plan(there_and_back(6, ms=2), "5 MB", LINK)
    assert [action[:2] for action in made.actions] == [("copy_out", 0), ("release", 0), ("copy_in", 0)]
    assert (made.moved_bytes, made.peak_bytes, made.predicted_ms, made.lower_bound_ms) == (MB, 5 * MB, 24, 24)


def test_what_fits_is_not_moved():
    made = plan(there_and_back(3, ms=1), 3 * MB, LINK)
    assert (made.actions, made.moved_bytes, made.predicted_ms) == ([], 0, 6)
    assert plan(Trace([], []), 0, LINK).predicted_ms == 0


def test_a_good_host_copy_is_not_written_again():
    ops = [Op(1, [], [0]), Op(1, [], [1]), Op(1, [0], []), Op(1, [1], []), Op(1, [0], []), Op(1, [1], [])]
    assert plan(Trace([MB, MB], ops), MB, LINK).moved_bytes == 2 * MB
    weights = Trace([MB] * 4, [Op(1, [b], []) for b in range(4)], persistent=range(4))
    made = plan(weights, 2 * MB, LINK)
    assert made.moved_bytes == 0
    assert {action.kind for action in made.actions} == {"release", "copy_in"}


def test_without_prefetching_each_buffer_comes_just_before_its_op():
    trace = there_and_back(6, ms=2)
    fetches = [a for a in plan(trace, 3 * MB, LINK, max_prefetch_bytes=0).actions if a.kind == "copy_in"]
    assert fetches == [Action("copy_in", 2, 9), Action("copy_in", 1, 10), Action("copy_in", 0, 11)]


def test_a_budget_error_gives_the_least_that_works():
    for seed in range(50):
        trace, _, link = random_case(seed, 6, 10)
        with pytest.raises(MemoryError, match=r"op \d+ needs .* Raise the budget") as caught:
            plan(trace, least_budget(trace) - 1, link)
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, BudgetError)
        assert plan(trace, error.min_budget, link).peak_bytes == error.min_budget == least_budget(trace)


OUT, RELEASE, IN = range(3)


@pytest.mark.parametrize(
    ("actions", "fault"),
    [
        ([], "overrun the budget"),
        ([(OUT, 0, 1), (RELEASE, 0, 1)], "used while absent"),
        ([(RELEASE, 0, 1), (IN, 0, 3)], "without a good host copy"),
        ([(OUT, 0, 1), (RELEASE, 0, 1), (IN, 0, 2)], "overrun the budget"),
        ([(OUT, 0, 0)], "outside its life"),
        ([(IN, 0, 1)], "copied in while resident"),
        ([(OUT, 7, 1)], "no buffer 7"),
        ([(OUT, 0, 1), (RELEASE, 0, 1), (IN, 0, 3), (IN, 0, 9)], "past the last op"),
    ],
)
def test_the_simulator_rejects(actions, fault):
    with pytest.raises(ValueError, match=fault):
        _core.simulate(there_and_back(2, ms=1)._native, actions, [], MB, MB, 1, 1)


def test_the_simulator_rejects_stale_copies_and_plans_that_cannot_repeat():
    trace = Trace([MB], [Op(1, [], [0])], persistent=[0])._native
    assert _core.simulate(trace, [(IN, 0, 0), (OUT, 0, 1), (RELEASE, 0, 1)], [], MB, MB, 1, 0.5) == 4
    with pytest.raises(ValueError, match="without a good host copy"):
        _core.simulate(trace, [(IN, 0, 0), (RELEASE, 0, 1)], [], MB, MB, 1, 1)
    with pytest.raises(ValueError, match="does not end as it starts"):
        _core.simulate(trace, [(IN, 0, 0)], [], MB, MB, 1, 1)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8GiB", 8 << 30),
        ("500 MB", 500 * MB),
        ("1.5gb", 1500 * MB),
        (" 2 kib ", 2048),
        ("8G", 8000 * MB),
        ("512m", 512 * MB),
        ("8Gi", 8 << 30),
        ("64Ki", 64 << 10),
        ("2 gigabytes", 2000 * MB),
        ("2 gibibytes", 2 << 30),
        ("3 MiByte", 3 << 20),
        ("8B", 8),
        ("8589934592", 8 << 30),
        ("4_000_000", 4 * MB),
        ("1e3", 1000),
        (2e9, 2000 * MB),
    ],
)
def test_sizes(size, expected):
    assert plan(Trace([expected], [Op(1, [0], [])]), size, LINK).peak_bytes == expected
    with pytest.raises(BudgetError):
        plan(Trace([expected + 1], [Op(1, [0], [])]), size, LINK)


@pytest.mark.parametrize(
    "size", ["", "8 GiBs", "G", "_8G", "-1GB", "1,5 GB", "101%", "nan", -1, 0.8, math.inf, None, True, b"1"]
)
def test_a_bad_size_is_named(size):
    with pytest.raises((ValueError, TypeError), match=r"plan: budget is .*; expected"):
        plan(Trace([], []), size, LINK)


@pytest.mark.parametrize(
    ("size", "advice"),
    [("8", "'8GiB' or '8MiB'"), (" 512", "'512MiB'"), ("1.5", "'1.5GiB'"), ("0.8", "'80%'"), (0.8, "'80%'")],
)
def test_a_small_number_alone_has_lost_its_unit(size, advice):
    with pytest.raises(ValueError, match=f"budget is .*; expected a unit, as in .*{advice}"):
        plan(Trace([], []), size, LINK)
    assert plan(Trace([], []), "0", LINK, max_prefetch_bytes="0").peak_bytes == 0


@pytest.mark.parametrize("speed", [0, -1, math.nan, math.inf, "5", None])
def test_a_bad_link_is_named(speed):
    with pytest.raises((ValueError, TypeError), match=r"Link: in_gb_per_s is .*; expected"):
        Link(1, speed)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="expected a Trace"):
        plan("trace.json", 1, LINK)
    with pytest.raises(TypeError, match="expected a Link"):
        plan(Trace([], []), 1, 25)
