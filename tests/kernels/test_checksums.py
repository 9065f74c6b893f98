"""The checksums that decide what is written back, and whether a replay has given the same bits."""

import random

import pytest
import torch

import stepkit
from stepkit import _core

PIECE = 64 << 10
SIZES = [1, 15, 16, 4099, PIECE, PIECE + 1, 5 * PIECE + 24]


def random_bytes(count):
    return torch.randint(256, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(count))


def reference(data):
    """Of each piece, in Python's own integers."""

    def cell_hash(cell, serial):
        low, high = (int.from_bytes(half, "little") for half in (cell[:8], cell[8:]))
        product = (low ^ serial * 0x9E3779B97F4A7C15 % 2**64) * (high ^ serial * 0xD1342543DE82EF95 % 2**64)
        return (product ^ product >> 64) % 2**64

    pieces = [data[at : at + PIECE] for at in range(0, len(data), PIECE)]
    return [
        sum(cell_hash(piece[at : at + 16], at // 16 + 1) for at in range(0, len(piece), 16)) % 2**64
        for piece in pieces
    ]


@pytest.mark.cuda
@pytest.mark.parametrize("skew", [0, 3])
@pytest.mark.parametrize("size", SIZES)
def test_the_gpu_s_checksums_of_any_layout(cuda, size, skew):
    data = random_bytes(skew + size).to(cuda)[skew:]
    found = torch.zeros(_core.count_checksums(size), dtype=torch.int64, device=cuda)
    _core.take_checksums(data.data_ptr(), size, found.data_ptr(), 0, 0)
    stepkit.synchronize("cuda:0")
    assert [each % 2**64 for each in found.tolist()] == reference(data.cpu().numpy().tobytes())


@pytest.mark.parametrize("size", SIZES)
def test_the_cpu_s_checksum(size):
    data = random_bytes(3 + size)[3:]
    pieces = reference(data.numpy().tobytes())
    expected = sum(each * (2 * number + 1) for number, each in enumerate(pieces)) % 2**64
    assert _core.checksum(data.data_ptr(), size) == expected


@pytest.mark.parametrize("fill", [torch.zeros, torch.ones, torch.randn])
@pytest.mark.parametrize("quick", [False, True])
def test_every_small_change_gives_another_checksum(fill, quick):
    torch.manual_seed(0)
    rng, values = random.Random(0), fill(PIECE // 2)
    checksums = {}
    for _ in range(2000):
        changed, (a, b) = values.clone(), rng.sample(range(len(values)), 2)
        if (kind := rng.randrange(3)) == 0:
            changed.view(torch.int32)[a] ^= 1 << rng.randrange(31)
        else:
            changed[[a, b]] = -values[[a, b]] if kind == 1 else values[[b, a]]
        contents = hash(changed.numpy().tobytes())
        assert (
            checksums.setdefault(_core.checksum(changed.data_ptr(), changed.nbytes, quick), contents)
            == contents
        )
    assert len(checksums) > 1000


@pytest.mark.parametrize("size", [1, 63, 64, 1000, PIECE, 3 * PIECE + 5])
def test_the_quick_checksum_is_the_same_on_every_instruction_set(isa, size):
    data = torch.randint(256, (size + 1,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))[
        1:
    ]
    raw, expected = data.numpy().tobytes(), 0
    for number, start in enumerate(range(0, size, PIECE)):
        piece = raw[start : start + PIECE]
        piece += bytes(64 - len(piece) % 64)
        for place in range(len(piece) // 8):
            word = int.from_bytes(piece[8 * place : 8 * place + 8], "little")
            key = 0x9E3779B97F4A7C15 * (place + 1) % 2**64
            mixed = word ^ (key + (key % 2**32) * (key >> 32)) % 2**64
            expected += (2 * number + 1) * ((mixed % 2**32) * (mixed >> 32) + mixed)
    assert _core.checksum(data.data_ptr(), size, quick=True) == expected % 2**64
