"""Runs a function on several ranks: real processes over Gloo, or threads of this process."""

import datetime
import io
import multiprocessing.connection
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stepkit.distributed._arrays import framework_of
from stepkit.distributed._transport import Transport, done

TIMEOUT = 120  # seconds


def mpiexec(size):
    """The command that starts Python on that many ranks. An exception on one ends them all."""
    launcher = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    return [launcher, "-n", str(size), sys.executable, "-m", "mpi4py"]


def _serve(rank, size, store, backend, pipe):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "Sparse invariant checks")  # as in pyproject.toml
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while job := pipe.recv():
        function, arguments = job
        try:
            outcome = None, function(rank, size, *arguments)
        except BaseException:
            outcome = traceback.format_exc(), None
        torch.save(outcome, buffer := io.BytesIO())
        pipe.send_bytes(buffer.getvalue())


class Processes:
    """Starting a process takes seconds, so tests share them. After a failure they are replaced."""

    def __init__(self, size, backend="gloo"):
        self.size, self._backend, self._workers = size, backend, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, f"{self._folder.name}/store", self._backend, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def run(self, function, *arguments, dying=()):
        """Each rank's `function(rank, size, *arguments)`. The ranks in `dying` are expected to exit."""
        import torch

        if not self._workers:
            self._start()
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers) if rank not in dying}
        results, deadline = [None] * self.size, time.monotonic() + TIMEOUT
        failure = None
        try:
            for _, pipe in self._workers:
                pipe.send((function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
                assert ready, f"ranks {list(waiting.values())} hang"
                rank = waiting.pop(ready[0])
                failure, results[rank] = torch.load(io.BytesIO(ready[0].recv_bytes()), weights_only=False)
                assert failure is None, f"on rank {rank}:\n{failure}"
        finally:
            if waiting or dying or failure:
                self.close()
        return results

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = []


class _Thread(Transport):
    def __init__(self, rank, posts, barrier):
        self.rank, self.size, self._posts, self._barrier = rank, len(posts), posts, barrier

    def _everyones(self, buffer):
        self._posts[self.rank] = framework_of(buffer).to_host(buffer).copy()
        self._barrier.wait(TIMEOUT)
        found = list(self._posts)
        self._barrier.wait(TIMEOUT)
        return found

    def _deliver(self, buffer, host):
        framework_of(buffer).copy_from_host(buffer, host)
        return done

    def all_reduce(self, buffer, dtype):
        import ml_dtypes  # noqa: F401, gives NumPy the name bfloat16

        total = sum(each.view(dtype.name) for each in self._everyones(buffer))
        return self._deliver(buffer, total.astype(dtype.name).view(np.uint8))

    def broadcast(self, buffer, root):
        return self._deliver(buffer, self._everyones(buffer)[root])

    def all_to_all(self, received, sent):
        return self._deliver(
            received, np.concatenate([self.stripe(s, self.rank) for s in self._everyones(sent)])
        )

    def all_gather(self, buffer):
        stripes = [self.stripe(each, rank) for rank, each in enumerate(self._everyones(buffer))]
        return self._deliver(buffer, np.concatenate(stripes))


def on_threads(monkeypatch, size, function):
    """Each rank's `function(rank, group)`, in this process, where the sanitizers and the emulator see it."""
    for module in ("_collectives", "_quantized"):
        monkeypatch.setattr(f"stepkit.distributed.{module}.transport_for", lambda _, group: group)
    posts, barrier = [None] * size, threading.Barrier(size)

    def run(rank):
        try:
            return function(rank, _Thread(rank, posts, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [future.result() for future in futures]
