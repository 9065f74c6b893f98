"""Runs real steps on the emulator, with a model of a card's time beside the host's real one.

PyTorch's CPU kernels stand in for the card's. The host's clock stops while one runs, and the stream is kept
busy for as long as the card would take. See emulator/clock.h.
"""

import contextlib
import ctypes
import functools
from typing import NamedTuple

import emulated
import torch
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# Attention's forward pass has two matrix products and its backward pass five. Each has the query's place.
ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: (2, 0),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (5, 1),
}
WITHOUT_KERNEL = ("aten::empty", "aten::new_empty", "aten::set_", "aten::_unsafe_view")
BELOW_AUTOGRAD = "Fake"  # a dispatch key that nothing else uses here
CHECKSUM_PIECE_BYTES = 64 << 10
SHARE_OF_BANDWIDTH = 0.55  # that a card's kernels reach, of what it is specified to have


class Card(NamedTuple):
    """Its rates are for the model that really runs, so they are lower for one that has been shrunk."""

    flops_per_ns: float  # of matrix products and causal attention
    bytes_per_ns: float  # that any other kernel reads and writes
    link_bytes_per_ns: float  # each way, even when both run
    host_share: float = 1  # the time that its host takes, over this machine's
    call_ns: float = 3_000  # that the host takes to launch a kernel, start a copy or record an event
    kernel_ns: float = 3_000  # that each kernel takes besides its work
    reading_ns: int = 15_000  # that the host takes to get the statistics of PyTorch's allocator


class Speeds(ctypes.Structure):
    """`block_ns` is for each block of stepkit's own kernels. The others are as in `Card`."""

    _fields_ = tuple(
        (name, ctypes.c_double)
        for name in ("host_share", "call_ns", "kernel_ns", "block_ns", "link_bytes_per_ns", "bytes_per_ns")
    )


def computed(function, args, kwargs):
    """Many processors multiply bfloat16 matrices far more slowly than float32 ones."""
    if function is aten.mm.default and not kwargs:
        return function(args[0].float(), args[1].float()).to(args[0].dtype)
    return function(*args, **kwargs)


def work_of(function, args, result):
    """A kernel's arithmetic and the bytes that it reads and writes, of which one is zero."""
    if function is aten.mm.default or function is aten.addmm.default:
        return 2 * args[-2].shape[1] * result.numel(), 0
    if function in ATTENTION:
        products, place = ATTENTION[function]
        return products * args[place].numel() * args[place].shape[-2], 0  # the causal mask saves half
    if function.is_view or function.name().startswith(WITHOUT_KERNEL):
        return 0, 0
    tensors = [each for each in tree_leaves((args, result)) if torch.is_tensor(each)]
    return 0, sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)


class TimedGpu:
    def __init__(self, tier, card):
        self._tier, self._library = tier, emulated.library()
        self._library.stepkit_emulator_host_ns.restype = ctypes.c_int64
        self._library.stepkit_emulator_resume_host.argtypes = ctypes.c_size_t, ctypes.c_double
        self._key = torch._C._parse_dispatch_key(BELOW_AUTOGRAD)
        self._outside = functools.partial(
            torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(self._key)
        )
        self.flops = self.bytes = self.kernels = 0  # of PyTorch's kernels so far
        self.use(card)

    def use(self, card):
        self.card, block_ns = card, CHECKSUM_PIECE_BYTES / card.bytes_per_ns
        speeds = Speeds(
            card.host_share,
            card.call_ns,
            card.kernel_ns,
            block_ns,
            card.link_bytes_per_ns,
            card.bytes_per_ns / SHARE_OF_BANDWIDTH,
        )
        self._library.stepkit_emulator_set_speeds(ctypes.byref(speeds))
        delay = ctypes.c_int64(card.reading_ns)
        self._tier.on_reading = lambda: self._library.stepkit_emulator_delay_host(delay)

    def host_ms(self):
        return self._library.stepkit_emulator_host_ns() / 1e6

    def synchronize(self):
        """Returns the time once the card has done all its work."""
        emulated.finish_all()
        return self.host_ms()

    def _run_kernel(self, function, *args, **kwargs):
        self._library.stepkit_emulator_pause_host()
        counts, ns = self._tier.allocator, 0
        before = counts.current, counts.ever, counts.most
        try:
            with self._outside(), torch._C.DisableTorchFunction():
                result = computed(function, args, kwargs)
                flops, nbytes = work_of(function, args, result)
            # A card's kernel has none of the CPU's scratch memory, such as a float32 copy of a product.
            counts.ever = before[1] + max(counts.current - before[0], 0)
            counts.most = max(before[2], counts.current)
            ns = flops / self.card.flops_per_ns + nbytes / self.card.bytes_per_ns
            self.flops, self.bytes, self.kernels = (
                self.flops + flops,
                self.bytes + nbytes,
                self.kernels + (ns > 0),
            )
            return result
        finally:
            self._library.stepkit_emulator_resume_host(self._tier.stream, ns)

    @contextlib.contextmanager
    def running(self):
        with (
            torch.library._scoped_library("_", "IMPL") as library,
            torch._C._IncludeDispatchKeyGuard(self._key),
        ):
            library.fallback(self._run_kernel, BELOW_AUTOGRAD)
            try:
                yield self
            finally:
                self._library.stepkit_emulator_set_speeds(None)
