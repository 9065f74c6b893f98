"""Profiler's scopes and files. Durations are checked against sleeps and the clock, not a limit."""

import csv
import json
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser

import pytest

from stepkit import Profiler

KEYS = ["name", "calls", "total_ms", "self_ms", "mean_ms", "min_ms", "max_ms", "std_ms", "host_ms"]


def calls(profiler):
    return {row["name"]: row["calls"] for row in profiler.rows()}


def by_name(profiler):
    return {row["name"]: row for row in profiler.rows()}


def visit(profiler, *names):
    for name in names:
        with profiler.scope(name):
            pass


def slices(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_times_lie_between_the_sleeps_and_the_clock_around_them():
    profiler = Profiler("cpu")
    before = time.perf_counter()
    with profiler.scope("step"):
        time.sleep(0.01)
        profiler.start("forward")
        time.sleep(0.02)
        profiler.stop(name="forward")
    around = (time.perf_counter() - before) * 1e3
    step, forward = profiler.rows()
    assert list(step) == KEYS
    assert (step["name"], forward["name"]) == ("step", "step/forward")
    assert forward["total_ms"] >= 20
    assert step["self_ms"] >= 10
    assert step["host_ms"] == step["total_ms"] <= around
    assert step["self_ms"] == pytest.approx(step["total_ms"] - forward["total_ms"])


@pytest.mark.parametrize("seed", range(5))
def test_statistics_of_random_nests_are_those_of_the_trace(seed, tmp_path):
    rng, profiler, stack, expected = random.Random(seed), Profiler("cpu"), [], {}
    for turn in range(2000):
        if stack and (turn > 1900 or len(stack) == 4 or rng.random() < 0.5):
            expected["/".join(stack)] = expected.get("/".join(stack), 0) + 1
            profiler.stop(stack.pop())
        elif turn <= 1900:
            stack.append(rng.choice("abc"))
            profiler.start(stack[-1])
    assert calls(profiler) == expected
    events = slices(profiler.save(tmp_path / "trace.json"))
    rows = by_name(profiler)
    for name, row in rows.items():
        ms = [event["dur"] / 1e3 for event in events if event["args"]["path"] == name]
        spread = statistics.stdev(ms) if len(ms) > 1 else 0
        found = [row[key] for key in ("mean_ms", "min_ms", "max_ms", "std_ms")]
        assert found == pytest.approx([statistics.mean(ms), min(ms), max(ms), spread], abs=3e-6)
        inside = sum(other["total_ms"] for key, other in rows.items() if key.rpartition("/")[0] == name)
        assert row["self_ms"] == pytest.approx(row["total_ms"] - inside, abs=1e-9)


def test_a_decorator_keeps_the_function_and_follows_recursion():
    profiler = Profiler("cpu")

    @profiler.scope("f")
    def count_down(n):
        """Counts."""
        return count_down(n - 1) if n else "done"

    assert (count_down(n=1), count_down.__name__, count_down.__doc__) == ("done", "count_down", "Counts.")
    assert calls(profiler) == {"f": 1, "f/f": 1}
    with pytest.raises(TypeError, match="generator or coroutine"):
        profiler.scope("g")(lambda: (yield))
    with pytest.raises(TypeError, match="cannot decorate an object of type int"):
        profiler.scope("g")(3)


@pytest.mark.parametrize("step_inside", [False, True])
@pytest.mark.parametrize(("warmup", "steps"), [(0, 3), (1, 3), (2, 5), (3, 3), (3, 2)])
def test_warm_up_steps_are_dropped(warmup, steps, step_inside):
    profiler = Profiler("cpu", warmup=warmup)
    for _ in range(steps):
        with profiler.scope("step"):
            visit(profiler, "work")
            if step_inside:
                profiler.step()
        if not step_inside:
            profiler.step()
    assert calls(profiler) == dict.fromkeys(["step", "step/work"] * (steps > warmup), steps - warmup)


def test_a_scope_around_the_loop_leaves_the_warm_up_out():
    profiler = Profiler("cpu")
    with profiler.scope("epoch"):
        time.sleep(0.02)
        before = time.perf_counter()
        profiler.step()
        visit(profiler, "work")
        profiler.step()
        assert calls(profiler) == {"epoch/work": 1}
    assert by_name(profiler)["epoch"]["total_ms"] <= (time.perf_counter() - before) * 1e3


def test_reset_clears_and_does_not_warm_up_again():
    profiler = Profiler("cpu")
    for name in "ab":
        visit(profiler, name)
        profiler.step()
    profiler.reset()
    assert profiler.rows() == []
    assert "Nothing has been timed" in profiler.table()
    visit(profiler, "c")
    profiler.step()
    assert calls(profiler) == {"c": 1}


def test_switching_on_and_off_inside_a_scope():
    profiler = Profiler("cpu", enabled=False)
    with profiler.scope("unseen"):
        profiler.enable()
        with profiler.scope("seen"):
            profiler.disable()
            visit(profiler, "unseen")
    assert not profiler.enabled
    assert calls(profiler) == {"seen": 1}


def test_each_thread_nests_by_itself():
    profiler, barrier = Profiler("cpu"), threading.Barrier(4)

    def work():
        for _ in range(50):
            with profiler.scope("outer"):
                barrier.wait()
                visit(profiler, "inner")

    with profiler.scope("main"):
        threads = [threading.Thread(target=work) for _ in range(4)]
        threads += [threading.Thread(target=visit, args=(profiler, "brief")) for _ in range(100)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert calls(profiler) == {"main": 1, "outer": 200, "outer/inner": 200, "brief": 100}


def test_misuse_is_explained_and_leaves_it_usable():
    profiler = Profiler("cpu")
    with pytest.raises(RuntimeError, match="'a' was stopped, but it is not open in this thread"):
        profiler.stop("a")
    profiler.start("a")
    profiler.start("b")
    with pytest.raises(RuntimeError, match="'a' was stopped out of order; stop 'b' first"):
        profiler.stop("a")
    profiler.stop("b")
    profiler.stop("a")
    with pytest.raises(RuntimeError, match="out of order"), profiler.scope("a"):
        profiler.start("b")
    with pytest.raises(KeyError), profiler.scope("a"):
        profiler.start("b"), {}["missing"]
    visit(profiler, "c")
    assert calls(profiler) == {"a": 3, "a/b": 3, "c": 1}
    with pytest.raises(RuntimeError, match=r"call stop\(\) for each start\(\)"):
        [profiler.start("never stopped") for _ in range(10_000)]


def test_arguments(tmp_path):
    profiler = Profiler("cpu")
    for call, error, message in [
        (lambda: Profiler("tpu"), ValueError, "Profiler: device is 'tpu'"),
        (lambda: Profiler(warmup=-1), ValueError, "warmup is -1; expected at least 0"),
        (lambda: profiler.scope(3), TypeError, "name is of type int; expected text"),
        (lambda: profiler.start(), TypeError, "expected one argument"),
        (lambda: profiler.table("ns"), ValueError, "unit is 'ns'; expected 's', 'ms' or 'us'"),
        (lambda: profiler.save(tmp_path / "p.txt"), ValueError, "ends in '.txt'; expected '.csv'"),
        (lambda: profiler.save(tmp_path / "absent" / "p.csv"), FileNotFoundError, "absent"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("unit", "per_ms"), [("s", 1e-3), ("ms", 1), ("us", 1e3)])
def test_the_table_is_in_the_unit(unit, per_ms):
    profiler = Profiler("cpu")
    with profiler.scope("nap"):
        time.sleep(0.005)
    total = profiler.table(unit).splitlines()[2].split()[2].replace(",", "")
    assert float(total) == pytest.approx(profiler.rows()[0]["total_ms"] * per_ms, rel=1e-3)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_names_stay_text(tmp_path):
    formulas = ["=1+1", "+x", "-x", "@x"]
    others = ["<script>alert(1)</script>", '" onclick="x', 'a,b\n"c"', "größe 層", "\x1b[2J", "&amp;"]
    profiler = Profiler("cpu")
    visit(profiler, *formulas, *others, "\udcff")
    with profiler.save(tmp_path / "p.CSV").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == KEYS
    assert [row["name"] for row in rows] == [f"'{name}" for name in formulas] + others + ["\\udcff"]
    assert [event["name"] for event in slices(profiler.save(tmp_path / "p.json"))][:-1] == formulas + others
    page = Page(profiler.save(tmp_path / "p.html"))
    assert set(formulas + others) <= set(page.texts)
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"onclick", "src", "href"}
    assert "\x1b" not in profiler.table()


@pytest.mark.parametrize("suffix", [".csv", ".json", ".html"])
def test_an_empty_profile_can_be_saved(tmp_path, suffix):
    assert Profiler("cpu").save(tmp_path / f"p{suffix}").read_text()


@pytest.mark.parametrize(
    ("rank", "name", "written"),
    [
        (0, "p.csv", "p.csv"),
        (1, "p.csv", "p.rank1.csv"),
        (1, "p1.csv", "p1.csv"),
        (1, "p12.csv", "p12.rank1.csv"),
    ],
)
def test_ranks_do_not_share_a_file(tmp_path, monkeypatch, rank, name, written):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Profiler("cpu").save(tmp_path / name) == tmp_path / written
    assert os.listdir(tmp_path) == [written]


@pytest.mark.subprocess
@pytest.mark.slow
def test_memory_stops_growing_even_with_endless_names_and_no_framework_is_loaded():
    script = """
import sys, stepkit
profiler = stepkit.Profiler()
for start in (0, 500_000):
    for step in range(start, start + 500_000):
        with profiler.scope("step"), profiler.scope(f"batch {step}"):
            pass
        profiler.step()
    print(open("/proc/self/statm").read().split()[1])
assert sum(row["calls"] for row in profiler.rows()) == 2 * 999_999
assert not {"torch", "numpy"} & set(sys.modules)
"""
    first, second = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert second - first < 256  # pages
