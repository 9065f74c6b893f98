"""After any fault the error is clear, nothing is lost, and the scheduler goes on working."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import swap_tiers
import torch
from swap_tiers import disk_full_after, spill_files
from test_swap_saved import BYTES, SIDE, Keep, chain

from stepkit.swap import BudgetError
from stepkit.torch import LayerProfiler, SwapScheduler


@pytest.fixture(params=[*swap_tiers.TIERS, "cpu, all counted"])
def tier(request, monkeypatch):
    yield from swap_tiers.prepare(request.param, monkeypatch)


def weight(device="cpu"):
    return torch.nn.Parameter(torch.linspace(-1, 1, SIDE * SIDE, device=device))


def assert_usable(scheduler, x, length=8):
    expected = torch.autograd.grad(chain(x, length).sum(), x)
    with torch.autograd.graph.disable_saved_tensors_hooks("the scheduler has left its hooks on"):
        pass
    for _ in range(2):
        with scheduler:
            torch.testing.assert_close(
                torch.autograd.grad(chain(x, length).sum(), x), expected, rtol=0, atol=0
            )
        assert scheduler.report().moved_bytes > 0


@pytest.mark.exact
def test_a_budget_below_one_tensor(tier):
    scheduler, x = tier.scheduler(3 * BYTES), weight(tier.device)
    with pytest.raises(BudgetError, match=r"at least 256.0 KiB .*budget: 192.0 KiB") as caught, scheduler:
        chain(x.repeat(4))
    assert caught.value.min_budget == 4 * BYTES
    assert_usable(scheduler, x)


@pytest.mark.exact
def test_activations_that_the_program_holds(tier):
    scheduler, x = tier.scheduler(3 * BYTES), weight(tier.device)
    with pytest.raises(BudgetError, match="at once; the program still holds 192"), scheduler:
        [x.tanh() for _ in range(4)]
    assert_usable(scheduler, x)


@pytest.mark.exact
def test_a_host_budget_too_small(tier):
    scheduler, x = tier.scheduler(3 * BYTES, host_budget=2 * BYTES), weight(tier.device)
    with pytest.raises(BudgetError, match=r"host_budget holds only 128\.0 KiB") as caught, scheduler:
        chain(x)
    assert 3 * BYTES < caught.value.min_budget <= 6 * BYTES
    del caught
    gc.collect()
    assert_usable(scheduler, x, length=5)


def test_a_full_disk(tmp_path):
    scheduler, x = SwapScheduler(3 * BYTES, device="cpu", spill_dir=tmp_path), weight()
    with scheduler:
        earlier = chain(x, 4).sum()
    with pytest.raises(OSError, match=f"spill file.*{tmp_path}"), disk_full_after(3 * BYTES), scheduler:
        chain(x)
    assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in (earlier, chain(x, 4).sum())))
    assert_usable(scheduler, x)


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_exception_inside_the_block(tier, kind, in_backward):
    def fail():
        raise kind

    def work():
        loss = chain(Keep.apply(chain(x), fail, [])).sum()
        loss.backward() if in_backward else fail()

    scheduler, x = tier.scheduler(3 * BYTES), weight(tier.device)
    assert_usable(scheduler, x)
    with pytest.raises(kind), scheduler:
        work()
    assert_usable(scheduler, x)


def test_ctrl_c_at_any_moment(tier):
    def many_steps(delay):
        with scheduler:
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(1000):
                chain(x).sum().backward()

    scheduler, x = tier.scheduler(3 * BYTES), weight(tier.device)
    # JAX gives the garbage collector a callback, and Python drops an interrupt that lands in one.
    callbacks, gc.callbacks[:] = gc.callbacks.copy(), []
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for index in range(100):
            with pytest.raises(KeyboardInterrupt):
                many_steps(0.001 + 37e-6 * index)
            assert_usable(scheduler, x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        gc.callbacks[:] = callbacks


def test_misuse(tier):
    scheduler, x = tier.scheduler(3 * BYTES), weight(tier.device)
    for call in (scheduler.stop, scheduler.report, scheduler.trace):
        with pytest.raises(RuntimeError, match=r"not started a step|no step has ended"):
            call()
    scheduler.start()
    for call in (scheduler.start, tier.scheduler(BYTES).start, scheduler.close):
        with pytest.raises(RuntimeError, match=r"a step is (already )?running"):
            call()
    chain(x).sum().backward()
    scheduler.stop()
    assert_usable(scheduler, x)
    scheduler.close()
    assert scheduler.report().moved_bytes > 0
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.start()


@pytest.mark.parametrize(
    "options",
    [
        {"budget": "8 gigs"},
        {"host_budget": -1},
        {"max_prefetch_bytes": []},
        {"spill_dir": 3},
        {"device": "tpu"},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"SwapScheduler: {next(iter(options))} is"):
        SwapScheduler(**{"budget": "1GB"} | options)


def test_a_step_on_another_device_is_warned_of():
    with pytest.warns(UserWarning, match="saved its tensors on meta"), SwapScheduler("1MB", device="cpu"):
        chain(weight("meta"))


def test_other_threads_are_left_alone():
    with SwapScheduler(BYTES, device="cpu") as scheduler:
        thread = threading.Thread(target=chain, args=[weight()])
        thread.start()
        thread.join()
    assert scheduler.trace().sizes == ()


def test_a_dropped_scheduler_gives_its_file_up(tmp_path):
    scheduler = SwapScheduler(3 * BYTES, device="cpu", spill_dir=tmp_path)
    assert_usable(scheduler, weight())
    assert len(spill_files(tmp_path)) == 1
    del scheduler
    assert spill_files(tmp_path) == []


def allocated_after_each(counts):
    import ctypes

    class Statistics(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Statistics
    scheduler, x = SwapScheduler(3 * BYTES, device="cpu"), weight()
    for count in counts:
        for index in range(count):
            with scheduler:
                # More kinds of step than there are plans kept, and a branch that is dropped.
                chain(x, 2)
                chain(x[index % 50 * (index % 2) :]).sum().backward() if index % 3 else chain(x[index:]).sum()
        gc.collect()
        yield mallinfo().used + mallinfo().mapped, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))


@pytest.mark.subprocess
@pytest.mark.slow
def test_memory_is_flat_over_1000_steps():
    script = f"import sys; sys.path[:0] = {sys.path!r}; import test_swap_faults as t; "
    script += "print(list(t.allocated_after_each([300, 1000])))"
    before, after = eval(subprocess.check_output([sys.executable, "-c", script]))
    heap, objects, files = (b - a for a, b in zip(before, after, strict=True))
    assert (heap < 100_000, objects < 100, files) == (True, True, 0), (heap, objects)


@pytest.mark.parametrize("kind", [SwapScheduler, LayerProfiler])
def test_a_finalizer_may_drop_it_in_the_collection_that_frees_its_tensors(kind):
    """The collector queues the callbacks of all weak references before it calls any."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))
    blocks = [SwapScheduler("1GiB", model) if kind is SwapScheduler else LayerProfiler(model)]
    trainer = torch.nn.Module()
    gc.collect()
    weakref.finalize(trainer, lambda: getattr(blocks.pop(), "close", int)())
    with blocks[0]:
        model(torch.ones(8)).sum().backward()
        extra = torch.nn.Tanh()
        extra(torch.ones(1))
    trainer.kept = [trainer, extra, *(p.grad for p in model.parameters())]
    model.zero_grad()
    del trainer, extra
    gc.collect()
    assert blocks == []
