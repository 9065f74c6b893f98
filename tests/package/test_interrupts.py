"""Wherever Ctrl-C lands in one of our `with` blocks, it arrives, and nothing is lost or left behind."""

import contextlib
import gc
import itertools
import linecache
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import stepkit
from stepkit._interrupts import uninterrupted
from stepkit.swap import Pool
from stepkit.torch import EMA, LayerProfiler, SwapScheduler

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
WIDTH = 32


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def hooks_in_pytorch():
    with torch.autograd.graph.disable_saved_tensors_hooks("saved tensors are still hooked"):
        return (
            nn.Module._compiled_call_impl,
            nn.Module._save_to_state_dict,
            torch.autograd._engine_run_backward,
            torch.utils.checkpoint._CheckpointFrame.__init__,
            "data" in vars(torch.Tensor),
            len(_global_optimizer_pre_hooks),
            torch.is_grad_enabled(),
            torch._C._is_torch_function_enabled(),
            torch.is_inference_mode_enabled(),
            signal.getsignal(signal.SIGINT),
        )


class Case:
    """`work` is what gets interrupted. `check` must pass after that, and `close` at the very end."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            *(m for _ in range(3) for m in (nn.Linear(WIDTH, WIDTH, False), nn.Tanh()))
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0)
        self.weights = [p.detach().clone() for p in self.model.parameters()]
        self.x = torch.ones(16, WIDTH)
        self.slopes = torch.autograd.grad(self.model(self.x).sum(), list(self.model.parameters()))

    def step(self):
        for p in self.model.parameters():
            p.grad = None
        self.model(self.x).sum().backward()

    def check(self):
        for p, weight in zip(self.model.parameters(), self.weights, strict=True):
            assert torch.equal(p, weight)
            assert not p._backward_hooks
            assert not p._post_accumulate_grad_hooks

    def close(self):
        assert not self.optimizer._optimizer_step_pre_hooks | self.optimizer._optimizer_step_post_hooks


class Activations(Case):
    def __init__(self):
        super().__init__()
        self.scheduler = self.make()

    def make(self):
        return SwapScheduler(4 * WIDTH * WIDTH, device="cpu")

    def work(self):
        with self.scheduler:
            self.step()

    def check(self):
        super().check()
        self.work()
        report = self.scheduler.report()
        assert report.peak_bytes <= report.budget < report.unswapped_peak_bytes
        assert all(map(torch.equal, (p.grad for p in self.model.parameters()), self.slopes))

    def close(self):
        self.scheduler.close()
        super().close()


class Weights(Activations):
    def make(self):
        return SwapScheduler(16 * WIDTH * WIDTH, self.model, self.optimizer)


class EmptyBlock(Weights):
    def work(self):
        with self.scheduler:
            pass

    def check(self):
        Case.check(self)
        self.work()


class Closing(Weights):
    def work(self):
        self.scheduler.close()

    def check(self):
        self.close()
        self.scheduler = self.make()
        with self.scheduler:
            self.step()
        Case.check(self)


class Averages(Case):
    def __init__(self):
        super().__init__()
        self.ema = EMA(self.model)
        stepkit.scale_(self.ema.state_dict()["averages"], 0)

    def work(self):
        with self.ema.applied():
            self.model(self.x)

    def check(self):
        super().check()
        self.ema.update(decay=1)


class Profiling(Case):
    def __init__(self):
        super().__init__()
        self.profiler = LayerProfiler(self.model, self.optimizer, warmup=0)

    def work(self):
        with self.profiler, self.profiler.scope("step"), stepkit.Timer():
            self.step()

    def check(self):
        super().check()
        self.profiler.reset()
        self.work()
        self.profiler.step()
        names = [row["name"] for row in self.profiler.rows()]
        assert {"step", "(step)/forward/Sequential/0", "(step)/backward/Sequential/0"} <= set(names)


class Pooled(Case):
    def __init__(self):
        super().__init__()
        self.pool = Pool(8000)
        self.arrays = [self.pool.put(np.full(1000, float(index))) for index in range(2)]

    def work(self):
        with self.pool:
            for array in self.arrays:
                with self.pool.use(write=[array]) as (values,):
                    values *= 1

    def check(self):
        self.work()
        assert [array.get().sum() for array in self.arrays] == [0, 1000]


CASES = [Activations, Weights, EmptyBlock, Closing, Averages, Profiling, Pooled]


def interrupted_at(instruction, work):
    """Sends a real SIGINT after that many instructions of what `work` calls, if it has so many."""
    count = itertools.count(-instruction)

    def trace(frame, event, argument):
        # Between the end of a block's body and its `__exit__`, Python itself handles no signal. Nor does it
        # while it closes a generator expression.
        is_closing = event == "exception" and argument[0] is GeneratorExit
        if frame.f_code is work.__code__ or (is_closing and frame.f_code.co_name == "<genexpr>"):
            frame.f_trace_opcodes = False
            return None
        frame.f_trace_opcodes = True
        is_at_guard = "without_modes()" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "opcode" and not is_at_guard and next(count) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace

    try:
        sys._getframe().f_trace_opcodes = True  # Python 3.12 traces instructions only if asked beforehand
        sys.settrace(trace)
        work()
        sys.settrace(None)
    except KeyboardInterrupt as error:
        sys.settrace(None)
        return error  # whose traceback keeps every frame alive, as it does in a notebook
    assert next(count) <= 0, "the interrupt was swallowed"
    return None


@pytest.fixture(params=CASES)
def case(request):
    made, before = request.param(), hooks_in_pytorch()
    made.check()

    def check():
        assert hooks_in_pytorch() == before
        made.check()

    gc.collect()
    gc.disable()  # other tests' garbage may have finalizers
    yield made.work, check
    gc.enable()
    made.close()
    assert hooks_in_pytorch() == before


@pytest.mark.slow(but="Activations")
def test_at_any_instruction(case):
    """Every one of the first few hundred, and then ever fewer. The timer's test covers those in between."""
    work, check = case
    instruction, rng = 0, random.Random(0)
    while _kept := interrupted_at(instruction, work):
        check()
        instruction += rng.randint(1, 1 + instruction // 100)
    assert instruction > 10


@pytest.mark.slow(but="Weights")
def test_from_a_timer(case):
    work, check = case
    start, rng = time.perf_counter(), random.Random(0)
    work()
    seconds = time.perf_counter() - start
    check()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            with pytest.raises(KeyboardInterrupt) as _kept:  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + 1.2 * seconds * rng.random())
                work()
                for _ in range(10_000):
                    time.sleep(1e-4)
            check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def test_an_interrupt_that_is_caught_inside_the_block_leaves_later_writes_safe():
    case = Weights()
    for instruction in range(0, 6000, 97):
        with case.scheduler:
            interrupted_at(instruction, case.step)
            case.step()
            for p, weight in zip(case.model.parameters(), case.weights, strict=True):
                torch.empty(0).set_(p.untyped_storage()).add_(1)  # which no version counter sees
                weight += 1
        Case.check(case)


@pytest.mark.parametrize("kind", [Weights, Averages, Profiling])
def test_an_entry_that_is_interrupted_has_not_begun(kind, monkeypatch):
    """So `start()` before a `try` is safe, as are ExitStack and the `with` of Python 3.14."""
    case, before, parameters = kind(), hooks_in_pytorch(), nn.Module.parameters
    block = getattr(case, "scheduler", None) or getattr(case, "profiler", None) or case.ema.applied()

    def interrupting(function):
        return lambda *arguments, **options: (
            signal.raise_signal(signal.SIGINT),
            function(*arguments, **options),
        )[1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as _kept:  # noqa: PT012
        patch.setattr(nn.Module, "parameters", interrupting(parameters))
        patch.setattr(torch, "empty_like", interrupting(torch.empty_like))
        block.start() if kind is Weights else contextlib.ExitStack().enter_context(block)
    assert hooks_in_pytorch() == before
    case.check()


FORKING = """
import os, signal, threading
from stepkit._interrupts import uninterrupted

def fork():
    if (child := os.fork()) == 0:
        os._exit(signal.getsignal(signal.SIGINT) is not handler)
    print(os.waitpid(child, 0)[1])

signal.signal(signal.SIGINT, handler := lambda *_: None)
thread = threading.Thread(target=fork)
uninterrupted(lambda: (thread.start(), thread.join()))()
"""


@pytest.mark.subprocess
def test_a_child_that_another_thread_forks_meanwhile_gets_its_signals():
    """In a new process: once DTensor has been used, PyTorch hangs a child that another thread forks."""
    assert subprocess.check_output([sys.executable, "-c", FORKING], text=True) == "0\n"


def test_deferred_handlers_run_once_each_and_in_order_whatever_is_raised():
    seen = []

    @uninterrupted
    def work():
        for number in (signal.SIGUSR2, signal.SIGUSR1):
            signal.raise_signal(number)
        uninterrupted(seen.append)("work")
        raise ZeroDivisionError

    def note(number, _frame):
        seen.append(number)

    before = [signal.signal(number, note) for number in (signal.SIGUSR1, signal.SIGUSR2)]
    try:
        with contextlib.suppress(ZeroDivisionError):
            work()
        assert seen == ["work", signal.SIGUSR2, signal.SIGUSR1]
        assert signal.getsignal(signal.SIGUSR1) is note
    finally:
        list(map(signal.signal, (signal.SIGUSR1, signal.SIGUSR2), before))


def test_blocks_work_in_other_threads_and_as_decorators():
    case, sums = Averages(), []
    evaluate = case.ema.applied()(lambda: sums.append(case.model(case.x).sum().item()))
    thread = threading.Thread(target=evaluate)
    thread.start()
    thread.join()
    evaluate()
    assert sums == [0, 0]
    case.check()
