"""What a scheduler asks of PyTorch's GPU allocators, against stand-ins for them."""

import os
import subprocess
import sys

import pytest
import torch

from stepkit.torch._budget import memory

GIB = 1 << 30


@pytest.fixture
def storages(monkeypatch):
    """An 80 GiB card, of which another process and the context have 30 and PyTorch has reserved 10."""

    def make(backend="native", counts=True, fraction=1.0):
        total = dict.fromkeys(("current", "allocated", "peak"), 0)
        answers = {
            "get_allocator_backend": backend,
            "memory_reserved": 10 * GIB,
            "mem_get_info": (40 * GIB, 80 * GIB),
            "get_per_process_memory_fraction": fraction,
            "memory_stats_as_nested_dict": {"allocated_bytes": {"all": total}},
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer, raising=False)
        for name in ("_cuda_getCurrentRawStream", "_cuda_isCurrentStreamCapturing"):
            monkeypatch.setattr(torch._C, name, lambda *_: 0, raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(memory, "memory_of", lambda _: 80 * GIB)
        made = memory.TorchMemory(0, "SwapScheduler")
        made.allocate = lambda _: total.update(allocated=total["allocated"] + 512 * counts)
        made.read_capacity()
        return made

    return make


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 50), (0.25, 20), (2**64 / GIB, 50)])
def test_the_capacity_is_what_the_card_can_still_give(storages, fraction, expected):
    assert storages(fraction=fraction).usage()[3] == expected * GIB


@pytest.mark.parametrize(
    ("backend", "named"),
    [
        ("cudaMallocAsync", "cudaMallocAsync back end"),
        ("pluggable", "pluggable allocator"),
        ("native", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
        ("future", "future allocator"),
    ],
)
def test_an_allocator_that_keeps_no_total_is_refused_by_name(storages, backend, named):
    with pytest.raises(RuntimeError, match=f"{named}.* does not count"):
        storages(backend, counts=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tried to allocate 2.50 GiB. GPU 0 has 3 MiB", 5 * GIB // 2),
        ("Tried to allocate 512 bytes.", 512),
        ("?", 0),
    ],
)
def test_the_size_of_a_failed_request(text, expected):
    assert memory.failed_request(torch.OutOfMemoryError(f"CUDA out of memory. {text}")) == expected


@pytest.mark.gpu
@pytest.mark.subprocess
@pytest.mark.parametrize(
    ("name", "value", "refused"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", True),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", False),
    ],
)
def test_the_real_allocators(name, value, refused):
    command = [
        sys.executable,
        "-c",
        "import stepkit.torch as s; s.SwapScheduler('1GB', device='cuda').start()",
    ]
    done = subprocess.run(command, env=os.environ | {name: value}, capture_output=True, text=True)
    assert (done.returncode != 0, "does not count" in done.stderr) == (refused, refused), done.stderr
