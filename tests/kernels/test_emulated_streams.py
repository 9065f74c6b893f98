"""Streams and graphs on the emulator, where a missing dependency gives wrong data."""

import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import emulated
import numpy as np
import pytest
import torch
from test_gpu import every_kernel

import stepkit
from stepkit.swap import Pool
from stepkit.torch import EMA, clip_grad_norm_

pytestmark = [pytest.mark.emulator, pytest.mark.cuda, pytest.mark.usefixtures("emulated_torch")]
COUNT = 1024


def operands():
    return (
        [torch.full((3,), 5.0), torch.full((2, 3), 5.0, dtype=torch.float64).t()],
        torch.empty(10),
        torch.zeros(3),
    )


def test_kernels_wait_in_their_stream_and_need_nothing_from_the_host(emulated_gpu):
    tensors, flat, average = operands()
    with emulated_gpu.held():
        norm, cubic = every_kernel(tensors, flat, average)
        assert (norm.isnan(), tensors[0].tolist()) == (True, [5] * 3)
    assert (norm.item(), cubic.item()) == pytest.approx((15, 10 * 9 ** (1 / 3)))


def test_a_call_comes_between_the_work_of_two_frameworks(emulated_gpu, emulated_torch, monkeypatch):
    ours, theirs = torch.ones(4), torch.nn.Parameter(torch.ones(4))
    streams = iter([9, 70, 9, 9])  # each call asks once for each type of array
    monkeypatch.setattr(emulated_torch, "stream", lambda device: next(streams))
    with emulated_gpu.held():
        stepkit.scale_(theirs, 3)
        stepkit.lerp_(ours, theirs, 1)
        stepkit.scale_(theirs, 2)
    assert (ours.tolist(), theirs.tolist()) == ([3] * 4, [6] * 4)


def test_kernels_and_a_timer_replay_in_a_graph(emulated_gpu):
    (tensors, *others), timer = operands(), stepkit.Timer("cuda:0")
    for _ in range(3):  # so that the timer and the pool have used events
        with timer, stepkit.Timer("cuda:0"):
            pass
    assert timer.ms >= 0
    with emulated_gpu.held():
        with emulated.capturing(70) as replay, timer:
            norm, cubic = every_kernel(tensors, *others)
        emulated_gpu.catch_up()
        assert not timer.ready
        with pytest.raises(RuntimeError, match="graph that has not been replayed"):
            _ = timer.ms
        for value in (2, 0.1, 7):
            for tensor in tensors:
                tensor.fill_(value)
            replay()
            assert timer.ms > 0
            assert (norm.item(), cubic.item()) == pytest.approx((3 * value, 2 * value * 9 ** (1 / 3)))
        # Once it is used outside the graph, the replays no longer touch it.
        for _ in range(2):
            with timer:
                pass
            ms = timer.ms
            replay()
            emulated_gpu.catch_up()
            assert timer.ms == ms


def test_clipping_averaging_and_reading_an_earlier_timer_leave_a_capture_valid(emulated_gpu):
    weight = torch.nn.Parameter(torch.zeros(2))
    ema, weight.grad = EMA(weight, 0.5), torch.tensor([3.0, 4.0])
    with stepkit.Timer("cuda:0") as timer:
        weight.data += 4
    with emulated_gpu.held(), emulated.capturing(70) as replay:
        clip_grad_norm_(weight, 2.5)
        ema.update()
        assert (timer.ms >= 0, timer.ready) == (True, True)
    replay()
    emulated_gpu.catch_up()
    assert [*weight.grad, *ema.state_dict()["averages"][0]] == pytest.approx([1.5, 2, 2, 2])


def test_a_call_that_has_to_wait_cannot_be_captured(emulated_gpu):
    with pytest.raises(emulated.EmulatorError, match="Invalidated"), emulated.capturing(70):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="CaptureUnsupported"):
            stepkit.norm([torch.ones(2), np.ones(2)])


@pytest.mark.parametrize(("launches", "has_gaps"), [(1, False), (1100, True)])
def test_benchmark_says_when_the_launch_queue_has_filled(emulated_gpu, monkeypatch, launches, has_gaps):
    def choose_hold(runner, _host_ms):
        runner._hold_ms = 500  # far longer than the host needs, however slow it is

    monkeypatch.setattr("stepkit._timing.benchmark._Runner._choose_hold", choose_hold)
    result = stepkit.benchmark(
        lambda: [emulated.call("copy", 70, id(None), id(None), 0) for _ in range(launches)],
        device="cuda:0",
        max_runs=2,
        max_time=0,
    )
    assert result.runs_with_gaps == 2 * has_gaps
    assert ("2 of them include the gaps between launches" in str(result)) == has_gaps


def test_a_card_that_the_build_does_not_support_is_left_to_pytorch():
    assert stepkit.devices() == ["cpu", "cuda:0", "cuda:1"]
    assert "Cannot use cuda:2: the Old Emulator has compute capability 6.1" in stepkit.info()
    with pytest.raises(RuntimeError, match="device is 'cuda:2', but the Old Emulator"):
        stepkit.Timer("cuda:2")
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0])
    weight.grad.gpu = 2
    assert clip_grad_norm_(weight, 2.5) == 5
    assert weight.grad.tolist() == pytest.approx([1.5, 2])


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", made := emulated.cupy())
    yield made
    emulated.finish_all()


class Worker:
    """A thread with a stream. `run` returns once the thread has queued its work."""

    def __init__(self, cupy, stream):
        self._thread = ThreadPoolExecutor(1, initializer=cupy.cuda.Stream(stream).__enter__)

    def run(self, function, *arguments):
        return self._thread.submit(function, *arguments).result()


STREAMS = pytest.mark.parametrize(
    "streams", [(11, 12, 13), (2, 2, 2)], ids=["own streams", "per-thread default"]
)


@STREAMS
def test_an_eviction_follows_a_kernel_that_was_launched_after_another_thread_came_in(cupy, streams):
    pool, (first, second) = Pool(2 * 8 * COUNT, "cuda:0"), (Worker(cupy, stream) for stream in streams[:2])
    [pool.put(np.zeros(COUNT)) for _ in range(3)]  # the very first copy follows every stream seen so far
    a, b = first.run(pool.put, np.zeros(COUNT)), second.run(pool.put, np.zeros(COUNT))
    uses = [pool.use(write=[a]), pool.use(write=[b])]
    (values,) = first.run(uses[0].__enter__)
    second.run(uses[1].__enter__)
    emulated.finish_all()  # so that only the kernel below is left to be overtaken
    first.run(values.set, np.ones(COUNT))
    first.run(uses[0].__exit__, None, None, None)
    del values
    second.run(pool.put, np.zeros(COUNT))
    assert second.run(lambda: a.get().get()).tolist() == [1] * COUNT


@STREAMS
@pytest.mark.parametrize("access", ["read", "write"])
@pytest.mark.parametrize("room", [1, 2])
def test_a_write_to_a_kept_cupy_array_reaches_the_pool(cupy, streams, access, room):
    pool, (first, second) = Pool(room * 8 * COUNT, "cuda:0"), (Worker(cupy, stream) for stream in streams[:2])
    arrays = [first.run(pool.put, np.zeros(COUNT)) for _ in range(4)]
    use = pool.use(**{access: arrays[0]})
    kept = list(first.run(use.__enter__))
    first.run(use.__exit__, None, None, None)
    for array in arrays[1:]:
        second.run(array.get)
    emulated.finish_all()  # so that only the write below is left to be overtaken
    first.run(lambda: kept.pop().set(np.ones(COUNT)))
    assert [set(second.run(lambda a=a: a.get().get())) for a in arrays[::-1]] == [{0}, {0}, {0}, {1}]


def test_memory_is_not_reused_while_another_stream_still_reads_it(cupy):
    pool, first, second = Pool(8 * COUNT, "cuda:0"), Worker(cupy, 11), Worker(cupy, 12)
    a, b = (first.run(pool.put, np.full(COUNT, value)) for value in (1.0, 2.0))
    first.run(a.get)  # now it has a copy on the host too, and can leave without another
    second.run(a.get)
    emulated.finish_all()  # so that only the read below is left to be overtaken
    read = second.run(a.get)
    first.run(pool.put, np.zeros(COUNT))
    emulated.call("finish", 11)
    assert (set(second.run(read.get)), set(first.run(lambda: b.get().get()))) == ({1}, {2})


@STREAMS
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_of_threads_that_share_a_pool(cupy, streams, seed):
    """Each thread writes only its own arrays, and all of them read the constants."""
    rng, pool = random.Random(seed), Pool(7 * 8 * COUNT, "cuda:0")
    expected = {pool.put(np.full(COUNT, float(i))): i for i in range(4)}
    constants = list(expected)
    emulated.finish_all()

    def program(own):
        for _ in range(25):
            source, target = rng.choice([*constants, *own]), rng.choice(own)
            with pool.use(read=[source], write=[target]) as arrays:
                yield
                cupy.copyto(*arrays[::-1])
                expected[target] = expected[source]
            del arrays
            yield
        assert [set(array.get().get()) for array in own] == [{expected[array]} for array in own]

    running = []
    for stream in streams:
        worker = Worker(cupy, stream)
        own = {worker.run(pool.put, np.full(COUNT, float(i))): i for i in rng.sample(range(4, 99), 4)}
        expected.update(own)
        running.append((worker, program(list(own))))
    with pool if seed % 2 else contextlib.nullcontext():
        while running:
            worker, steps = entry = rng.choice(running)
            if worker.run(next, steps, "ended"):
                running.remove(entry)
