"""Pools of NumPy arrays, and of CuPy arrays on a GPU."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from swap_tiers import disk_full_after, spill_files

from stepkit.swap import BudgetError, Pool

COUNT = 25_000
BYTES = 8 * COUNT


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def filled(pool, count):
    return [pool.put(np.full(COUNT, float(index))) for index in range(count)]


def value(array):
    values = array.get()
    assert values.min() == values.max()
    return values[0].item()


def sweep(pool, arrays):
    with pool:
        for array in arrays:
            with pool.use(write=[array]) as (values,):
                values += 1
            del values  # or it would outlive its release, outside the budget, until the next is bound


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_plain_numpy(place, seed):
    rng = random.Random(seed)
    pool = Pool(4 * BYTES, place, max_prefetch_bytes=rng.choice([None, 0, BYTES]))
    expected = [
        np.random.default_rng(i).integers(100, size=rng.randint(COUNT // 2, COUNT)) for i in range(14)
    ]
    arrays = [pool.put(values) for values in expected]
    scripts = [[rng.choices(range(14), k=3) for _ in range(25)] for _ in range(2)]
    for _ in range(10):
        with pool:
            for a, b, target in rng.choice(scripts)[: rng.choice([25, 25, 9])]:
                with pool.use(read=[arrays[a], arrays[b]], write=[arrays[target]]) as (x, y, z):
                    z ^= x.sum() % 97 + y[-1]
                expected[target] ^= expected[a].sum() % 97 + expected[b][-1]
        assert pool.report().peak_bytes <= 4 * BYTES < pool.report().unswapped_peak_bytes
    assert [array.get().tolist() for array in arrays] == [values.tolist() for values in expected]


def test_numpy_really_holds_no_more_than_the_budget():
    pool = Pool(4 * BYTES)
    tracemalloc.start()
    try:
        arrays = filled(pool, 16)
        tracemalloc.reset_peak()
        for _ in range(4):
            sweep(pool, arrays)
        assert 3 * BYTES < tracemalloc.get_traced_memory()[1] < 4.5 * BYTES
    finally:
        tracemalloc.stop()


def test_later_iterations_fetch_ahead_and_never_rewrite_what_is_only_read(place):
    pool = Pool(4 * BYTES, place)
    arrays = filled(pool, 8)
    for _ in range(4):
        with pool:
            assert [value(array) for array in arrays] == list(range(8))
    report, trace = pool.report(), pool.trace()
    assert report.moved_bytes == 0
    assert (trace.sizes, trace.persistent) == ((BYTES,) * 8, tuple(range(8)))
    assert [op.reads for op in trace.ops] == [(index,) for index in range(8)]
    assert any(a.kind == "copy_in" and a.before_op != a.buffer for a in report.plan.actions)


@pytest.mark.parametrize(
    "source",
    [
        np.float32(3),
        np.empty((0, 4), "int8"),
        np.arange(12).reshape(3, 4).T[::-1],
        np.array([(1, 2.5)], "i2,f8"),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.array(["text"]),
        np.arange(3, dtype=">i4"),
    ],
    ids=lambda source: str(source.dtype),
)
def test_any_plain_array_comes_back(source):
    pool = Pool(BYTES)
    array = pool.put(source)
    filled(pool, 2)
    assert (array.shape, array.dtype) == (source.shape, source.dtype)
    np.testing.assert_array_equal(array.get(), source, strict=True)


def test_put_and_get_copy(place):
    pool, source = Pool(BYTES, place), np.zeros(3)
    array = pool.put(source)
    source += 1
    array.get()[:] = 2
    assert value(array) == 0


def test_an_array_kept_past_use_never_dangles_and_leaves_the_budget(place):
    pool = Pool(BYTES, place)
    arrays = filled(pool, 3)
    with pool.use(read=[arrays[1]]) as (kept,):
        pass
    sweep(pool, arrays[::2])
    arrays[1].free()
    pool.close()
    assert kept.tolist() == [1] * COUNT


def test_a_write_that_would_be_lost_is_refused():
    pool = Pool("1MB")
    a, b = filled(pool, 2)
    with pool.use(read=[a], write=[b]) as (x, y), pytest.raises(ValueError, match="read-only"):
        x[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        y[0] = 1


def as_tensor(values):
    return pytest.importorskip("torch").from_numpy(values)


@pytest.mark.parametrize("derive", [lambda x: x[:], lambda x: np.asarray(memoryview(x)), as_tensor])
@pytest.mark.parametrize("room", [1, 2, 8])
@pytest.mark.parametrize("closes", [False, True])
def test_writes_through_a_kept_view_reach_the_pool(derive, room, closes):
    pool = Pool(room * BYTES)
    first, *others = filled(pool, 10)
    with pool.use(write=[first]) as (values,):
        kept = derive(values)
    del values
    for turn in range(1, 4):
        sweep(pool, others)
        kept += 1
        assert value(first) == 11 * turn - 10
        with pool.use(write=[first]) as (values,):
            values += 10
        assert kept[0] == 11 * turn
    if closes:
        pool.close()
    kept += 1
    del kept, values
    assert [value(array) for array in (first, *others, first)] == [34, *range(4, 13), 34]


def test_late_writes_that_cancel_around_an_eviction():
    pool = Pool(BYTES)
    first, second = filled(pool, 2)
    with pool.use(write=[first]) as (values,):
        kept = values[:]
    kept += 1
    value(second)
    kept -= 1
    del kept, values
    assert [value(array) for array in (second, first)] == [1, 0]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_write_that_gets_past_the_read_only_flag_reaches_the_pool():
    pool = Pool(BYTES)
    first, second = filled(pool, 2)
    with pool.use(read=[first]) as (values,):
        as_tensor(values).add_(5)
    del values
    assert [value(array) for array in (second, first)] == [1, 5]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_writes_past_the_read_only_flag_that_cancel_around_an_eviction():
    pool = Pool(BYTES)
    second, first = filled(pool, 2)  # `first` has never been copied out
    with pool.use(read=[first]) as (values,):
        kept = as_tensor(values)
    kept += 5
    value(second)
    kept -= 5
    del kept, values
    assert [value(array) for array in (second, first)] == [0, 1]


def test_kept_names_cause_no_rewriting_of_what_is_only_read(place):
    pool = Pool(2 * BYTES, place)
    arrays = filled(pool, 6)
    for _ in range(3):
        with pool:
            for array in arrays:
                with pool.use(read=[array]) as (_values,):
                    pass
    assert pool.report().moved_bytes == 0


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_that_keep_slices(seed):
    rng = random.Random(seed)
    pool = Pool(rng.choice([2, 3, 6]) * BYTES)
    arrays, expected, kept = filled(pool, 8), list(range(8)), []
    for _ in range(8):
        with pool:
            for _ in range(20):
                a, b = rng.randrange(8), rng.randrange(8)
                with pool.use(read=[arrays[a]], write=[arrays[b]]) as (x, y):
                    assert (x[0], y[-1]) == (expected[a], expected[b])
                    kept.append((b, y[:]))
                    del kept[: rng.randrange(3)]
                    assert value(arrays[a]) == expected[a]
                for index in range(len(kept)):
                    kept[index][1][:] += 1
                    expected[kept[index][0]] += 1
        assert pool.report().peak_bytes <= pool.report().budget
    del kept, x, y
    assert [value(array) for array in arrays * 2] == expected * 2


def test_memory_that_was_kept_is_given_up():
    pool = Pool(2 * BYTES)
    tracemalloc.start()
    try:
        arrays, kept = filled(pool, 12), []
        for index, array in enumerate(arrays):
            with pool.use(**{"read" if index % 2 else "write": array}) as views:
                kept.append(views)
        del kept, views
        value(arrays[0])
        assert tracemalloc.get_traced_memory()[0] < 2.5 * BYTES
    finally:
        tracemalloc.stop()


def test_nested_uses_count_together(place):
    pool = Pool(2 * BYTES, place)
    a, b, c = filled(pool, 3)
    with pool.use(write=[a]) as (x,):
        assert (value(b), value(c)) == (1, 2)
        with pytest.raises(BudgetError) as caught, pool.use(read=[b, c]):
            pass
        x += 7
    assert caught.value.min_budget == 3 * BYTES
    assert [value(array) for array in (b, c, a)] == [1, 2, 7]


def test_bad_arguments_leave_the_pool_usable():
    pool = Pool(BYTES)
    kept, freed = filled(pool, 2)
    freed.free()
    freed.free()
    for call, kind, fault in [
        (freed.get, ValueError, r"read\[0\] has been freed"),
        (pool.use(write=[kept, np.ones(1)]).__enter__, TypeError, r"write\[1\] is of type ndarray"),
        (Pool(BYTES).use([kept]).__enter__, ValueError, "another pool"),
        (lambda: pool.put(np.zeros(COUNT + 1)), BudgetError, "for one array"),
        (lambda: pool.put(np.array([None])), TypeError, "Python objects"),
        (lambda: pool.put(np.ma.ones(2)), TypeError, "masked"),
        (lambda: pool.empty((2, -1)), ValueError, "shape is"),
        (lambda: pool.empty(2.5), TypeError, "shape is"),
        (lambda: np.asarray(kept), TypeError, r"read it with get\(\)"),
        (pool.report, RuntimeError, "no step has ended"),
        (lambda: Pool("lots"), ValueError, "Pool: budget is 'lots'"),
    ]:
        with pytest.raises(kind, match=fault):
            call()
    with pool, pytest.raises(RuntimeError, match="cannot be nested"), pool:
        pass
    assert value(kept) == 0


def test_a_share_is_of_the_machines_memory():
    with Pool("50%") as pool:
        pass
    assert 1 << 27 < pool.report().budget <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def test_a_full_disk_loses_nothing(tmp_path):
    pool = Pool(3 * BYTES, spill_dir=tmp_path)
    arrays = filled(pool, 4)
    with pytest.raises(OSError, match=f"cannot write the spill file.*{tmp_path}"), disk_full_after(2 * BYTES):
        arrays += filled(pool, 6)
    sweep(pool, arrays)
    assert [value(array) for array in arrays] == [1, 2, 3, 4]


def test_a_bad_spill_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "absent", tmp_path / "file", "/proc"):
        with pytest.raises(OSError, match=f"cannot create a spill file in spill_dir: .*'{folder}'"):
            Pool("1MB", spill_dir=folder)


def test_close_brings_all_back_and_gives_the_file_up(tmp_path):
    pool = Pool(BYTES, spill_dir=tmp_path)
    arrays = filled(pool, 3)
    assert spill_files(tmp_path)[0] >= 2 * BYTES
    pool.close()
    pool.close()
    assert spill_files(tmp_path) == []
    assert [value(array) for array in arrays] == [0, 1, 2]
    with pytest.raises(RuntimeError, match="closed"):
        pool.empty(1)


def test_the_file_is_reused_and_goes_with_its_pool(tmp_path):
    pool = Pool(BYTES, spill_dir=tmp_path)
    for _ in range(20):
        filled(pool, 4)
    assert spill_files(tmp_path)[0] < 3.1 * BYTES
    del pool
    assert spill_files(tmp_path) == []


def test_threads_share_a_pool(place):
    pool = Pool(4 * BYTES, place)

    def work(_):
        arrays = filled(pool, 3)
        for array in arrays * 20:
            with pool.use(write=[array]) as (values,):
                values += 1
        return [value(array) for array in arrays]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(6))) == [[20, 21, 22]] * 6


@pytest.mark.subprocess
def test_a_forked_child_is_refused_and_harms_nothing():
    pool = Pool(BYTES)
    arrays = filled(pool, 3)
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            with pytest.raises(RuntimeError, match="forked child"):
                arrays[0].get()
            pool.close()
            del arrays, pool
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert [value(array) for array in arrays] == [0, 1, 2]


@pytest.mark.subprocess
def test_a_killed_process_leaves_no_file(tmp_path):
    script = (
        "import sys, stepkit.swap; pool = stepkit.swap.Pool(8000, spill_dir=sys.argv[1]);"
        "arrays = [pool.put([0.0] * 1000) for _ in range(3)]; print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert spill_files(tmp_path, child.pid)[0] >= 16000
        child.kill()
    assert child.returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_a_use_of_a_generator_s_arrays_can_be_entered_again_but_not_nested(place):
    arrays = filled(pool := Pool(4 * BYTES, place), 2)
    use = pool.use(write=(array for array in arrays))
    for _ in range(2):
        with use as (first, second):
            first += second
    assert list(map(value, arrays)) == [2, 1]
    with pytest.raises(RuntimeError, match="already running"), use, use:
        pass
    with use as (first, second):
        with pytest.raises(RuntimeError, match="already running"), use:
            pass
        first += second  # the outer block goes on
    assert list(map(value, arrays)) == [3, 1]
