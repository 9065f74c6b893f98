"""The parameter shapes of well-known models, from their published configurations."""

from collections.abc import Iterator
from typing import NamedTuple

Shape = tuple[int, ...]


class Workload(NamedTuple):
    shapes: list[Shape]
    dtype: str


def _convolution_and_batch_norm(outputs: int, inputs: int, side: int) -> list[Shape]:
    return [(outputs, inputs, side, side), (outputs,), (outputs,)]


def _resnet50() -> Iterator[Shape]:
    yield from _convolution_and_batch_norm(64, 3, 7)
    channels = 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        for _ in range(depth):
            yield from _convolution_and_batch_norm(narrow, channels, 1)
            yield from _convolution_and_batch_norm(narrow, narrow, 3)
            yield from _convolution_and_batch_norm(wide, narrow, 1)
            if channels != wide:  # the shortcut's projection
                yield from _convolution_and_batch_norm(wide, channels, 1)
            channels = wide
    yield from [(1000, channels), (1000,)]


def _gpt2() -> Iterator[Shape]:
    width = 768
    layer_norm = [(width,), (width,)]
    yield from [(50257, width), (1024, width)]
    for _ in range(12):
        for expanded, mixed in ((3 * width, width), (4 * width, 4 * width)):  # attention, then the MLP
            yield from [*layer_norm, (width, expanded), (expanded,), (mixed, width), (width,)]
    yield from layer_norm


def _llama_projections(width: int, keys: int, hidden: int) -> list[Shape]:
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def _llama1b() -> Iterator[Shape]:
    width = 2048
    yield (128256, width)
    for _ in range(16):
        yield from [*_llama_projections(width, 512, 8192), (width,), (width,)]
    yield (width,)


def _lora7b() -> Iterator[Shape]:
    """Rank-16 adapters on every projection of a 7-billion-parameter Llama."""
    for outputs, inputs in 32 * _llama_projections(4096, 4096, 11008):
        yield from [(16, inputs), (outputs, 16)]


def small_arrays(count: int) -> list[Shape]:
    return [(257 + 37 * index % 1531,) for index in range(count)]


WORKLOADS = {
    "resnet50": Workload(list(_resnet50()), "float32"),
    "gpt2": Workload(list(_gpt2()), "float32"),
    "llama1b": Workload(list(_llama1b()), "bfloat16"),
    "lora7b": Workload(list(_lora7b()), "bfloat16"),
    "small2000": Workload(small_arrays(2000), "float32"),
}
