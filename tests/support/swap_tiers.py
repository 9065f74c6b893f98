"""Runs a budget over the spill file, a real GPU or the emulator's."""

import contextlib
import ctypes
import functools
import gc
import os
import resource
import signal
from pathlib import Path

import pytest
from emulated import call
from native_programs import built

import stepkit
from stepkit.swap._sizes import parse_size

# The last has the allocator's count switched off, so that tests can be exact.
TIERS = ["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda, managed only"))]
COUNTED = ("cuda", "cpu, all counted")


class Tier:
    def __init__(self, name):
        self.name = name.partition(",")[0]
        self.emulated = "emulator" in stepkit._core.cuda_build() and self.name == "cuda"
        self.device = "cpu" if self.emulated else self.name
        self.stream = 70  # the emulator's current one
        self.allocator = None  # with one, a budget covers all of the device's memory
        self.readings = 0  # of the emulator's allocator
        self.on_reading = lambda: None

    @property
    def exact(self):
        """Whether a budget covers only the tensors that the scheduler manages."""
        return self.allocator is None

    def scheduler(self, budget, *state, **options):
        """`budget` is for the managed tensors. Where all memory counts, it grows by what else is there now,
        and by as much again for the gradients and temporaries to come.
        """
        import torch

        if not self.exact:
            model = state[0] if state and state[0] else torch.nn.Module()
            weights = sum(p.nbytes for p in model.parameters())
            self.collect()
            self.reset_peak()
            # Only the CPU's count is exact enough to show every temporary.
            factor = 2.75 if self.name == "cpu" else 2
            budget = int(factor * parse_size("", "", budget).on(-1)) + max(
                self.allocator.memory_allocated() - weights, 0
            )
            if self.name == "cuda":  # Each small tensor, such as a count of steps, takes a whole block.
                budget += 2 * 512 * len(list(model.parameters()))
        return self.whole_scheduler(budget, *state, **options)

    def whole_scheduler(self, budget, *state, **options):
        from stepkit.torch import MemoryBudget, SwapScheduler

        # These tests are of swapping, so no plan may recompute instead.
        kind = SwapScheduler if self.exact else functools.partial(MemoryBudget, recompute=False)
        return kind(budget, *state, device=self.name, **options)

    def collect(self):
        """Where all memory counts, so does that of an earlier run's garbage."""
        if not self.exact:
            gc.collect()

    def reset_peak(self):
        """An older, higher peak loosens the scheduler's bounds."""
        if not self.exact:
            self.allocator.reset_peak_memory_stats()

    def bound(self, reports):
        """Those of the steps that must keep the budget. Where all memory counts, a new kind of step need not,
        and the second is new too, for finding an optimizer's state.
        """
        return reports if self.exact else reports[2:]


def allocate_counted(nbytes):
    """`UntypedStorage` would not use the counting allocator."""
    import torch

    from stepkit.torch._compat import private

    with private.without_transforms():
        return torch.empty(nbytes, dtype=torch.uint8).untyped_storage()


def prepare(name, monkeypatch):
    import backward_thread
    import torch

    from stepkit.torch._budget.memory import TorchMemory

    tier, construct = Tier(name), TorchMemory.__init__

    def usage():
        tier.readings += 1
        tier.on_reading()
        counter = tier.allocator
        return counter.current, counter.ever, counter.most, counter.capacity + counter.hidden_bytes

    def adapted(self, *arguments, **options):
        construct(self, *arguments, **options)
        if self.counter:
            return
        if not tier.allocator:
            self.usage = None
        if tier.emulated:
            self.device = torch.device("cpu")
            self.alignment = 64
            self.stream = lambda: tier.stream
            self.is_capturing = lambda: False
            self.reserved = lambda: 0
            self.keep_for_current_stream = lambda storage: None
            if tier.allocator:
                self.usage = usage
                self.allocate = allocate_counted

    monkeypatch.setattr(TorchMemory, "__init__", adapted)
    with contextlib.ExitStack() as stack:
        if tier.device == "cuda":
            torch.use_deterministic_algorithms(True)
            stack.callback(torch.use_deterministic_algorithms, False)
            # cuBLAS takes a workspace for good in each thread that uses it, and backward has its own thread.
            torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).square().sum().backward()
        if tier.emulated:
            backward_thread.install(monkeypatch)
            # PyTorch's work in these streams is the host's, and comes straight after ours.
            for stream in (70, 71):
                call("set_eager", stream, True)
                stack.callback(call, "set_eager", stream, False)
        if name == "cuda":
            tier.allocator = stack.enter_context(counting_allocator()) if tier.emulated else torch.cuda
            if not tier.emulated:
                gc.collect()
        if name == "cpu, all counted":
            stepkit.use_virtual_memory()
            tier.allocator = CpuCounts()
            gc.collect()
        yield tier


class CpuCounts:
    """It answers as `torch.cuda` does."""

    def memory_allocated(self):
        return stepkit._core.TensorCounter().count()[0]

    def reset_peak_memory_stats(self):
        stepkit.reset_peak_memory("cpu")


class Counts(ctypes.Structure):
    """It answers as `torch.cuda` does."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("current", "ever", "most", "capacity"))
    hidden_bytes = 0  # that it seems to have, and cannot give

    def memory_allocated(self):
        return self.current

    def max_memory_allocated(self):
        return self.most

    def reset_peak_memory_stats(self):
        self.most = self.current


@functools.cache
def counting_library():
    import torch

    home, abi = Path(torch.__file__).parent, int(torch.compiled_with_cxx11_abi())
    library = ctypes.CDLL(built("counting_allocator", TORCH_HOME=home, TORCH_ABI=abi))
    library.start_counting.restype = ctypes.POINTER(Counts)
    return library


@contextlib.contextmanager
def counting_allocator():
    """Counts the CPU memory that PyTorch allocates in the block, as it counts a GPU's."""
    try:
        yield counting_library().start_counting().contents
    finally:
        counting_library().stop_counting()


def on_host(tensors):
    """Copies that no allocator of PyTorch's counts, for results that a test keeps."""
    import torch

    def copied(tensor):
        raw = tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8)
        return torch.from_numpy(raw.numpy(force=True).copy()).view(tensor.dtype).view(tensor.shape)

    return [copied(tensor.clone()) for tensor in tensors]


def is_on_host(tensor):
    """Whether a weight points at its host copy. Memory from an allocator is what its deleter is given, and
    that deleter is not stepkit's. It asks for no address to write to, which would end a write watch.
    """
    import torch

    data, deleter, context = (ctypes.c_void_p * 5).from_address(tensor.untyped_storage()._cdata)[2:]
    assert data == torch._C._data_address(tensor)
    library = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(deleter), library)
    return data != context or library[0] == os.fsencode(stepkit._core.__file__)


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
