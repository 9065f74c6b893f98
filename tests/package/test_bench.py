"""The benchmarks' harness: its turns, its intervals, and the flag that fails on a missed target."""

import contextlib
import math
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepkit._bench.turns import Turns, estimate


def test_each_timed_run_follows_an_untimed_one_and_the_order_varies():
    log = []

    def around(name):
        return contextlib.nullcontext(log.append("timed"))

    turns = Turns({name: lambda name=name: log.append(name) for name in "abc"}, around).run(10)
    order = log[::3]
    assert log == [entry for name in order for entry in (name, "timed", name)]
    assert len({tuple(order[first : first + 3]) for first in range(0, 30, 3)}) > 1
    assert [len(ms) for ms in turns.ms.values()] == [10] * 3


@pytest.mark.parametrize(("seconds", "enough", "taken"), [(60, 5, 5), (60, 0, 2), (0, 5, 2)])
def test_turns_go_on_until_they_are_precise_or_time_is_up(seconds, enough, taken):
    turns = Turns({"a": lambda: None})
    assert len(turns.run(2, seconds, lambda: len(turns.ms["a"]) >= enough).ms["a"]) == taken


def test_a_ratio_ignores_drift_and_one_outlier():
    turns = Turns({})
    turns.ms = {"plain": [10.0 + turn for turn in range(12)], "slow": [15 + 1.5 * turn for turn in range(12)]}
    turns.ms["slow"][3] *= 10
    assert turns.ratio("slow", "plain") == pytest.approx((1.5, 1.5, 1.5))


@pytest.mark.parametrize("count", [6, 10, 30])
def test_the_interval_holds_the_true_value_95_times_in_100(count):
    noise = random.Random(0)
    found = [estimate([noise.gauss(0, 1) for _ in range(count)]) for _ in range(1000)]
    assert 935 <= sum(low <= 0 <= high for _, low, high in found) <= 985


def test_too_few_samples_give_no_interval():
    assert estimate([1, 2, 3, 4, 5]) == (3, -math.inf, math.inf)


@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("met", "flag", "status"), [(False, False, 0), (False, True, 1), (None, True, 1), (True, True, 0)]
)
def test_fail_on_miss(tmp_path, met, flag, status):
    shutil.copy(Path(__file__).parents[2] / "bench" / "conftest.py", tmp_path)
    (tmp_path / "test_target.py").write_text(f"def test(show): show('a figure', {{'a target': {met}}})")
    command = [sys.executable, "-m", "pytest", "--device=cpu", *["--fail-on-miss"] * flag]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in run.stdout
    assert run.returncode == status


@pytest.mark.subprocess
def test_sliced_steps_overlap_and_each_is_charged_only_its_own_slices(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    from slices import SlicedTurns
    from workers import Worker

    (script := tmp_path / "spin.py").write_text(
        "import time, workers\n"
        "def spin():\n"
        "    until = time.process_time() + 0.25\n"
        "    while time.process_time() < until: pass\n"
        "workers.serve(int, lambda: spin)\n"
    )
    with Worker(script) as first, Worker(script) as second:
        first.step(), second.step()
        second.steps[-1]["next_runs_whole"] = True
        turns = SlicedTurns({"a": first, "b": second}).run(2)
    assert turns.figures == {"a": first.steps[1:], "b": second.steps[2:]}
    for turn, steps in enumerate(zip(*turns.figures.values(), strict=True)):
        starts, ends = zip(*((1e3 * s["start"], 1e3 * s["start"] + s["ms"]) for s in steps), strict=True)
        assert max(starts) < min(ends)
        assert 400 < turns.ms["a"][turn] + turns.ms["b"][turn] <= max(ends) - min(starts) + 1e-3
