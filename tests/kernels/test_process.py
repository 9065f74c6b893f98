"""Imports, environment variables, fork and threads."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepkit
from stepkit import _core


def run(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.subprocess
def test_import_loads_no_framework_and_cpu_work_loads_no_driver():
    script = """
        import sys, stepkit
        print(sorted({"torch", "numpy", "cupy", "jax"} & set(sys.modules)))
        import numpy
        with stepkit.Timer():
            stepkit.clip_(stepkit.gather([numpy.ones(9)]), 1)
        stepkit.benchmark(stepkit.synchronize, max_runs=1)
        stepkit.empty_cache()
        has_driver = "libcuda" in open("/proc/self/maps").read()
        print(sorted({"torch", "cupy", "jax"} & set(sys.modules)), has_driver)
    """
    assert run(script) == "[]\n[] False"


@pytest.mark.subprocess
def test_openmp_s_variables_can_be_set_after_the_import():
    script = """
        import os, stepkit
        stepkit.use_virtual_memory()
        os.environ["OMP_NUM_THREADS"] = "3"
        import numpy
        threads = len(os.listdir("/proc/self/task"))
        stepkit.norm(numpy.ones(1 << 20))
        print(stepkit.get_num_threads(), len(os.listdir("/proc/self/task")) - threads)
    """
    assert run(script, OMP_NUM_THREADS="5") == "3 2"


@pytest.mark.subprocess
@pytest.mark.parametrize("cap", ["baseline", "avx2", "avx512", "", "sse9"])
def test_the_instruction_set_can_be_capped(cap):
    script = """
        import stepkit
        try:
            print(stepkit.info().splitlines()[1].split()[1])
        except ValueError as error:
            print(error)
    """
    supported = _core.supported_isas()
    expected = cap if cap in supported else supported[-1]
    if cap == "sse9":
        expected = "STEPKIT_CPU_ISA is 'sse9'; expected baseline, avx2 or avx512"
    assert run(script, STEPKIT_CPU_ISA=cap) == expected


FORK = """
    import os, signal
    import numpy
    x = numpy.ones(1 << 22)
    {before}
    if (child := os.fork()) == 0:
        signal.alarm(60)
        import stepkit
        stepkit.set_num_threads(4)
        os._exit(0 if stepkit.clip_(x, 1) == 2048 and {check} else 1)
    print(os.waitpid(child, 0)[1])
"""


@pytest.mark.subprocess
@pytest.mark.parametrize("first", ["stepkit.norm(x)", "torch.from_numpy(x).sum()"])
def test_calls_work_after_a_fork_from_a_parent_that_has_used_threads(first):
    module = first.partition(".")[0]
    pytest.importorskip(module)
    before = f"import {module}; {module}.set_num_threads(4); {first}"
    assert run(FORK.format(before=before, check="x[-1] < 1")) == "0"


@pytest.mark.gpu
@pytest.mark.subprocess
def test_a_child_can_start_cuda_after_cpu_work_in_the_parent():
    before = (
        "import stepkit, torch; stepkit.norm(torch.ones(2)); stepkit.Timer().start(); stepkit.synchronize()"
    )
    assert (
        run(FORK.format(before=before, check="stepkit.norm(torch.ones(4, device='cuda')).item() == 2")) == "0"
    )


@pytest.mark.gpu
@pytest.mark.subprocess
def test_a_timer_made_before_cuda_starts_times_the_gpu_afterwards():
    script = """
        import stepkit, torch
        timer = stepkit.Timer()
        torch.cuda._sleep(1)
        with timer:
            torch.cuda._sleep(10**9)
        print(timer.ready, timer.ms > 100)
    """
    assert run(script) == "False True"


def test_calls_from_many_threads_at_once():
    def work(value):
        arrays = [np.full(size, float(value)) for size in (5, 300_000, 77)]
        for _ in range(20):
            stepkit.scatter(stepkit.gather(arrays, scale=2), arrays, scale=0.5)
            assert stepkit.sqnorm(arrays) == 300_082 * value**2

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


def test_large_work_releases_the_gil_and_keeps_its_arrays_alive():
    arrays, go = [np.ones(1 << 22)], threading.Event()
    stepkit.sqnorm(arrays)
    thread = threading.Thread(target=lambda: (go.wait(), arrays.clear()))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now the other thread runs only if this one lets go
    try:
        go.set()
        totals = [stepkit.sqnorm(arrays) for _ in range(500) if arrays]
        assert not arrays
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert all(total == 1 << 22 for total in totals)


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "call",
    [
        "norm(arrays)",
        "norm(arrays[:20])",
        "scale_(arrays, 1.0)",
        "norm([arrays[0], Stuck()])",
        "norm(Stuck().__dlpack__() for _ in arrays)",
        "scale_(arrays[:], Stuck().factor())",
    ],
)
def test_the_process_exits_cleanly_while_a_daemon_thread_is_in_a_kernel(call):
    """`Stuck` is Python that a kernel calls, and `late` gives the thread time to meet the end."""
    script = f"""
        import functools, sys, threading, time, numpy, stepkit
        arrays, started = [numpy.ones(16000) for _ in range(300)], threading.Event()
        def stay(*_, **__):
            while True:
                started.set()
        class Stuck:
            __dlpack__ = __dlpack_device__ = stay
            factor = lambda self: type("Number", (), dict(__float__=stay))()
        def work():
            while True:
                stepkit.{call}
                started.set()
        sys.late = type("Late", (), dict(__del__=staticmethod(functools.partial(time.sleep, 0.05))))()
        threading.Thread(target=work, daemon=True).start()
        print(started.wait())
    """
    assert run(script) == "True"
