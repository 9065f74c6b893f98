"""Runs a SwapScheduler over the spill file, a real GPU or the emulator's."""

import contextlib
import os
import resource
import signal
import weakref
from pathlib import Path


class Tier:
    def __init__(self, name, emulated):
        self.name = name
        self.emulated = emulated and name == "cuda"
        self.device = "cpu" if self.emulated else name
        self.stream = 70  # the emulator's current one
        self.allocator = None  # with one, a budget covers all of the device's memory

    def scheduler(self, budget, *state, **options):
        from stepkit.torch import SwapScheduler

        return SwapScheduler(budget, *state, device=self.name, **options)


def prepare(name, emulated, monkeypatch):
    import torch

    from stepkit.torch._saved import Storages
    from stepkit.torch._state import Tenants

    tier, construct, storage_of = Tier(name, emulated), Storages.__init__, Tenants.storage_of

    def adapted(self, index):
        construct(self, index)
        if not tier.allocator:
            self.usage = None
        if tier.emulated:
            self.device = torch.device("cpu")
            self.stream = lambda: tier.stream
            self.is_capturing = lambda: False
            self.keep_for_current_stream = lambda tensor: None
            if counter := tier.allocator:
                self.usage = lambda: (counter.current, counter.ever, counter.most, counter.capacity)
                self.allocate = lambda nbytes: counter.count(torch.UntypedStorage(nbytes))

    def uncounted(capsule):
        storage = storage_of(capsule)
        storage.counted = True
        return storage

    monkeypatch.setattr(Storages, "__init__", adapted)
    monkeypatch.setattr(Tenants, "storage_of", staticmethod(uncounted))
    if tier.device == "cuda":
        torch.use_deterministic_algorithms(True)
    yield tier
    if tier.device == "cuda":
        torch.use_deterministic_algorithms(False)


def counting_allocator():
    """Counts CPU storages as PyTorch counts a GPU's, while it is entered."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Counter(TorchDispatchMode):
        current = ever = most = 0
        capacity = 2**40

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    self.count(leaf.untyped_storage())
            return result

        def count(self, storage):
            if not hasattr(storage, "counted"):
                if self.current + storage.nbytes() > self.capacity:
                    raise torch.OutOfMemoryError("the emulated GPU is full")
                storage.counted = True
                self.change(storage.nbytes())
                weakref.finalize(storage, self.change, -storage.nbytes())
            return storage

        def change(self, nbytes):
            self.current += nbytes
            self.ever += max(nbytes, 0)
            self.most = max(self.most, self.current)

        def max_memory_allocated(self):
            return self.most

        def reset_peak_memory_stats(self):
            self.most = self.current

    return Counter()


def spill_files(directory, process="self"):
    """The sizes of the nameless files that a process has open in a directory."""
    sizes = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{directory}/"):
                sizes.append(link.stat().st_size)
    return sizes


@contextlib.contextmanager
def disk_full_after(nbytes):
    """No file can grow past this size, not even the one that captures a test's output."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
