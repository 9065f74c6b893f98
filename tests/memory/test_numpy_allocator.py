"""The allocator under NumPy, and on systems that lack what it would like."""

import ctypes.util
import errno
import gc
import os
import threading

import numpy as np
import pytest
from native_programs import built
from programs import run

import stepkit

MiB = 2**20


@pytest.fixture
def allocated():
    """Gives the bytes allocated since the test began."""
    stepkit.use_virtual_memory()
    gc.collect()
    stepkit.empty_cache()
    stepkit.reset_peak_memory("cpu")
    before = stepkit.memory_stats("cpu").allocated_bytes
    return lambda: stepkit.memory_stats("cpu").allocated_bytes - before


def test_the_figures_follow_large_arrays(allocated):
    start = stepkit.memory_stats("cpu")
    small, large = np.ones(100), np.ones(40 * MiB, "uint8")
    assert allocated() == large.nbytes
    del small, large
    now = stepkit.memory_stats("cpu")
    assert (allocated(), now.peak_bytes) == (0, start.peak_bytes + 40 * MiB)
    assert now.reserved_bytes >= start.reserved_bytes + 38 * MiB
    stepkit.reset_peak_memory("cpu")
    assert stepkit.memory_stats("cpu") == now._replace(peak_bytes=now.allocated_bytes)
    stepkit.empty_cache()
    assert stepkit.memory_stats("cpu").reserved_bytes <= start.reserved_bytes + 2 * MiB


def test_other_threads_get_it_too(allocated):
    made = []
    (thread := threading.Thread(target=lambda: made.append(np.ones(MiB, "uint8")))).start()
    thread.join()
    assert allocated() == MiB


def test_zeros_are_zero_on_memory_that_was_used(allocated):
    random, kept = np.random.default_rng(0), []
    for size in random.integers(1, 7 * MiB, 80):
        array = np.zeros(size, "uint8")
        assert not array.any()
        array[:] = 255
        kept = [each for each in [*kept, array] if random.random() < 0.6]


@pytest.mark.parametrize("length", [0, 10, 20_000, 900_000])
def test_resizing_keeps_the_values(allocated, length):
    array = np.arange(100_000)
    array.resize(length, refcheck=False)
    assert array.tolist() == [*range(min(length, 100_000)), *[0] * (length - 100_000)]
    del array
    assert allocated() == 0
    assert np.fromiter(range(300_000), "int64").sum() == sum(range(300_000))


@pytest.mark.parametrize("make", [np.empty, np.zeros])
def test_an_impossible_request_is_numpy_s_own_error(allocated, make):
    reserved = stepkit.memory_stats("cpu").reserved_bytes
    with pytest.raises(MemoryError, match="Unable to allocate"):
        make(2**50, "uint8")
    assert (allocated(), stepkit.memory_stats("cpu").reserved_bytes) == (0, reserved)


@pytest.mark.subprocess
def test_before_and_after_the_call():
    run("""
        import sys
        for call in (stepkit.memory_stats, stepkit.reset_peak_memory):
            try:
                call("cpu")
                raise AssertionError
            except RuntimeError as error:
                assert "stepkit.use_virtual_memory()" in str(error)
        import numpy as np
        older = np.ones(MiB)
        stepkit.use_virtual_memory(), stepkit.use_virtual_memory()
        assert "torch" not in sys.modules
        alive_at_exit = np.ones(MiB)
        older.resize(2 * MiB, refcheck=False)
        del older
        assert stepkit.memory_stats("cpu").allocated_bytes == 8 * MiB
    """)


# Arrays of changing sizes, of which a few small ones outlive their neighbours and hold on to their pages.
CHURN = """
    stepkit.use_virtual_memory()
    import numpy as np
    random, empty, kept = np.random.default_rng(0), resident(), []

    def fill(size):
        arrays = [np.full(size, i % 251, "uint8") for i in range(200 * MiB // size)]
        assert all(array.min() == array.max() == i % 251 for i, array in enumerate(arrays))
        return arrays

    for size in (70_000, 5 * MiB, 300_000, 33 * MiB, 90_000, 150 * MiB):
        kept += [(i % 251, array) for i, array in enumerate(fill(size)) if size < MiB and i % 25 == 0]
        _, peak, reserved = stepkit.memory_stats("cpu")
        assert reserved <= 1.05 * peak + 16 * MiB
    assert resident("VmHWM") - empty <= 1.05 * peak + 22 * MiB, (resident("VmHWM") - empty) / peak
    assert all(array.min() == array.max() == value for value, array in kept)
    stepkit.empty_cache()
    assert resident() - empty <= 1.1 * stepkit.memory_stats("cpu").allocated_bytes + 8 * MiB
"""


@pytest.mark.subprocess
def test_the_process_stays_near_the_peak():
    run(CHURN)


@pytest.mark.subprocess
def test_memory_serves_another_size_without_faults():
    run("""
        import ctypes
        assert ctypes.CDLL(None).prctl(41, 1, 0, 0, 0) == 0  # PR_SET_THP_DISABLE, so that every page shows
        stepkit.use_virtual_memory()
        import numpy as np
        arrays = [np.ones(8 * MiB, "uint8") for _ in range(24)][::2]
        before = faults()
        arrays.append(np.ones(60 * MiB, "uint8"))  # larger than any hole
        assert faults() - before < 1500, faults() - before  # of 15,360 pages
    """)


@pytest.mark.subprocess
def test_without_huge_pages():
    run("import ctypes; assert ctypes.CDLL(None).prctl(41, 1, 0, 0, 0) == 0", CHURN)


@pytest.mark.subprocess
@pytest.mark.parametrize(("mib", "advice"), [(2, "hg"), (512, "nh")])
def test_huge_pages_are_asked_for_only_if_they_are_small_enough(tmp_path, mib, advice):
    if not os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pytest.skip("this kernel has no transparent huge pages")
    (tmp_path / "size").write_text(str(mib * MiB))
    check = """
        array, smaps = np.ones(8 * MiB, "uint8"), open("/proc/self/smaps").read()
        for begin, end, flags in re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S):
            if int(begin, 16) <= array.ctypes.data < int(end, 16):
                print(flags)
    """
    shim = built("huge_page_size")
    assert advice in run(CHURN, check, LD_PRELOAD=shim, SIZE_FILE=str(tmp_path / "size")).split()


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "refusal", [{"REFUSAL": str(errno.EINVAL)}, {"REFUSAL": str(errno.ENOMEM), "UNMAP": "1"}]
)
def test_where_pages_cannot_be_moved(tmp_path, refusal):
    run(CHURN, LD_PRELOAD=built("refusing_mremap"), **refusal)


@pytest.mark.subprocess
def test_under_a_limit_on_addresses():
    limit = """
        import numpy, numpy.random
        resource.setrlimit(resource.RLIMIT_AS, (resident("VmSize") + 480 * MiB,) * 2)
    """
    too_much = """
        del kept
        assert np.ones(400 * MiB, "uint8").all()
        try:
            np.ones(500 * MiB, "uint8")
            raise AssertionError
        except MemoryError:
            assert np.ones(300 * MiB, "uint8").all()
    """
    run(limit, CHURN, too_much)


@pytest.mark.subprocess
def test_under_tcmalloc():
    if not (library := ctypes.util.find_library("tcmalloc_minimal")):
        pytest.skip("tcmalloc is not installed")
    run(CHURN, LD_PRELOAD=library)


@pytest.mark.subprocess
def test_forks_while_other_threads_allocate():
    run("""
        import threading, warnings
        import numpy as np
        warnings.simplefilter("ignore", DeprecationWarning)
        stepkit.use_virtual_memory()
        kept, done = np.arange(MiB), threading.Event()

        def churn():
            while not done.is_set():
                np.sort(kept[:50_000][::-1], kind="stable"), np.zeros(3 * MiB, "uint8")

        (thread := threading.Thread(target=churn)).start()
        for _ in range(40):
            np.ones(64 * MiB, "uint8")
            if (child := os.fork()) == 0:
                has_no_spare = stepkit.memory_stats("cpu").reserved_bytes < 32 * MiB
                kept += np.ones(MiB, "int64")
                os._exit(not (has_no_spare and kept[-1] == MiB))
            assert os.waitpid(child, 0)[1] == 0 and kept[-1] == MiB - 1
        done.set()
    """)
