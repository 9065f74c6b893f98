"""The allocator under PyTorch, and the frameworks' own on a GPU."""

import contextlib
import ctypes.util
import gc
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from native_programs import built
from programs import run

import stepkit
from stepkit import _memory
from stepkit.torch._compat import private

TRAINING = """
    import hashlib, swap_models, torch
    torch.ones(1 << 20).tanh()
    for model, batch in (swap_models.transformer(8, 64, 128, 2), swap_models.resnet()):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        weights = torch.cat([p.detach().view(-1) for p in model.parameters()])
        print(hashlib.sha256(weights.numpy()).hexdigest())
"""


def test_tensors_of_every_size_are_counted():
    stepkit.use_virtual_memory()
    gc.collect()
    before = stepkit.memory_stats("cpu").allocated_bytes
    tensors = [
        torch.ones(size, dtype=torch.uint8) for size in (0, 1, 65_535, 65_536, 5_000_000, *range(3000))
    ]
    assert stepkit.memory_stats("cpu").allocated_bytes - before == sum(t.nbytes for t in tensors)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    tensors[4].resize_(9_000_000).share_memory_()
    del tensors
    assert stepkit.memory_stats("cpu").allocated_bytes == before


@pytest.mark.subprocess
@pytest.mark.slow
def test_results_keep_their_bits_on_any_malloc():
    expected = run(TRAINING)
    tcmalloc = {"LD_PRELOAD": ctypes.util.find_library("tcmalloc_minimal") or ""}
    counted = 'assert stepkit.memory_stats("cpu").peak_bytes > 8 * MiB'
    assert run("stepkit.use_virtual_memory()", TRAINING, counted) == expected
    assert run("import torch; stepkit.use_virtual_memory()", TRAINING, counted, **tcmalloc) == expected


@pytest.mark.subprocess
def test_older_tensors_loader_workers_an_impossible_request_and_exit():
    run(
        """
        import torch
        older = [torch.ones(size) for size in (10, 100_000, 20 * MiB)]
        stepkit.use_virtual_memory()
        data = torch.arange(64 * 50_000).view(64, -1)
        assert data.data_ptr() % 4096 == 0
        del older
        assert stepkit.memory_stats("cpu").allocated_bytes == data.nbytes
        for _ in range(2):
            options = dict(num_workers=1, collate_fn=lambda rows: torch.stack(rows) + 1)
            loader = torch.utils.data.DataLoader(data, 8, **options)
            assert torch.equal(torch.cat(list(loader)), data + 1)
        try:
            torch.empty(2**50, dtype=torch.uint8)
            raise AssertionError
        except RuntimeError as error:
            assert "DefaultCPUAllocator: can't allocate memory" in str(error)
        import threading, time
        def churn():
            while True:
                torch.UntypedStorage(MiB), time.sleep(0.001)
        threading.Thread(target=churn, daemon=True).start()
        """,
        THP_MEM_ALLOC_ENABLE="1",
    )


@pytest.mark.subprocess
def test_where_pytorch_cannot_be_taken_over():
    run("""
        import torch, warnings
        from stepkit.torch import MemoryBudget
        stepkit._core.serve_torch = lambda: ""  # as with mimalloc inside: it succeeds, and no tensor comes
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stepkit.use_virtual_memory()
            with (budget := MemoryBudget("2MiB", device="cpu")):
                (weight := torch.ones(MiB // 4, requires_grad=True)).exp().sin().cos().tanh().sum().backward()
        assert "PyTorch keeps its own allocator, because" in str(caught[0].message)
        assert "covers only the tensors that can be swapped" in str(caught[1].message)
        assert budget.report().moved_bytes > 0
    """)


@pytest.mark.subprocess
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.slow
def test_beside_a_profiler_that_redirects_free(tmp_path, is_first):
    run(f"""
        import ctypes, torch, warnings
        profiler = ctypes.CDLL({built("redirecting_profiler")!r})
        if {is_first}:
            profiler.start()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stepkit.use_virtual_memory()
        assert ["has redirected free" in str(each.message) for each in caught] == [True] * {is_first}
        tensor = torch.ones(MiB)
        assert profiler.start() > 0
        del tensor
        assert stepkit.memory_stats("cpu").allocated_bytes == 0
    """)


@pytest.mark.subprocess
@pytest.mark.large
def test_memory_is_flat_over_1000_steps_of_random_lengths():
    run("""
        import random, torch
        from stepkit.torch import MemoryBudget
        torch.set_num_threads(1)
        from torch import nn
        model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.Tanh())))
        optimizer = torch.optim.Adam(model.parameters())
        budget, sizes = MemoryBudget("2500KiB", model, optimizer), []
        random.seed(0)
        for step in range(1000):
            with budget:
                model(torch.ones(random.randint(100, 4000), 32)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            sizes.append((resident(), len(open("/proc/self/maps").readlines())))
        early, early_maps = map(max, zip(*sizes[200:400]))
        late, late_maps = map(max, zip(*sizes[800:]))
        assert budget.report().host_bytes > 0
        assert late <= early + 3 * MiB and late_maps <= early_maps + 20, (early, late, early_maps, late_maps)
    """)


@pytest.mark.parametrize(
    ("settings", "backend", "expected"),
    [
        ("", "native", ["expandable_segments:True"]),
        ("max_split_size_mb:64", "native", ["max_split_size_mb:64,expandable_segments:True"]),
        ("expandable_segments:False", "native", []),
        ("backend:cudaMallocAsync", "cudaMallocAsync", []),
    ],
)
def test_pytorch_s_settings_are_changed_when_cuda_starts(monkeypatch, settings, backend, expected):
    at_start, changes = [], []
    monkeypatch.setattr(torch.cuda, "_lazy_call", at_start.append)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", str, raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", changes.append, raising=False)
    private.use_expandable_segments()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    assert changes == []
    at_start[0]()
    assert changes == expected


class StandInPool:
    used = limit = 0

    def malloc(self, size):
        self.used += size
        return self

    def get_limit(self):
        return self.limit

    def used_bytes(self):
        return self.used

    def total_bytes(self):
        return 2 * self.used


@pytest.mark.parametrize("choice", ["none", "a limit", "an allocator"])
def test_cupy_gets_its_stream_ordered_pool_unless_the_program_chose(monkeypatch, choice):
    default, own, attributes = StandInPool(), StandInPool(), {"high": 70}
    default.limit = choice == "a limit"
    allocator = [own.malloc if choice == "an allocator" else default.malloc]
    device = contextlib.nullcontext()
    device.attributes = {"MemoryPoolsSupported": 1}
    runtime = SimpleNamespace(
        cudaMemPoolAttrUsedMemHigh="high",
        deviceGetMemPool=lambda index: attributes,
        memPoolGetAttribute=dict.get,
        memPoolSetAttribute=dict.__setitem__,
    )
    cuda = SimpleNamespace(
        get_allocator=lambda: allocator[-1],
        set_allocator=allocator.append,
        MemoryAsyncPool=StandInPool,
        Device=lambda *index: device,
        runtime=runtime,
    )
    monkeypatch.setitem(
        sys.modules, "cupy", SimpleNamespace(cuda=cuda, get_default_memory_pool=lambda: default)
    )
    spec = importlib.util.find_spec("stepkit._frameworks.cupy")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(_memory, "_on_gpu", lambda: [module.FRAMEWORK])
    monkeypatch.setattr(_memory, "resolve", lambda caller, device: 0)
    module.FRAMEWORK.use_virtual_gpu_memory()
    first, second = allocator[-1](10), allocator[-1](20)
    assert first is second
    assert (first is default, first is own) == (choice == "a limit", choice == "an allocator")
    if choice == "none":
        assert stepkit.memory_stats() == (30, 70, 60)
        stepkit.reset_peak_memory()
        assert stepkit.memory_stats() == (30, 30, 60)


@pytest.mark.gpu
@pytest.mark.subprocess
def test_on_a_gpu_the_allocators_and_figures_are_the_frameworks():
    run("""
        stepkit.use_virtual_memory()
        import cupy, torch
        tensor = torch.ones(64 * MiB, dtype=torch.uint8, device="cuda")
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        assert stepkit.memory_stats().allocated_bytes == torch.cuda.memory_allocated()
        array = cupy.ones(32 * MiB, "uint8")
        assert cupy.get_default_memory_pool().used_bytes() == 0
        assert stepkit.memory_stats().allocated_bytes == 96 * MiB
        del tensor, array
        stepkit.synchronize()
        assert stepkit.memory_stats().peak_bytes >= 96 * MiB
        stepkit.empty_cache(), stepkit.reset_peak_memory()
        assert stepkit.memory_stats().peak_bytes < MiB
    """)
