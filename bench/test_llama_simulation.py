"""A simulation of Llama-1B's body on an H100, under a budget of checkpointing's peak. No GPU runs.

These parts are real. A `MemoryBudget` records a step of Hugging Face's Llama on the CPU, in bfloat16, with
all 16 layers and a batch of 2. The trace's ops, calls, buffers and lifetimes are used as recorded, and so is
what it found can be replayed. The plan and its predicted time are the planner's own.

These parts are modelled.

- Sizes. The recorded model has an eighth of the real sequence of 4,096 tokens, and an eighth of the widths,
  heads and vocabulary. Every size is multiplied by 64, which is exact for weights, gradients and activations,
  and eight times too much for the small rotary tables and the norms' statistics. What the CPU's kernels
  allocate only while they run, such as a float32 copy of a product, is taken out. Arithmetic is multiplied
  by 512.
- Times. No measured time is used. A matrix product or causal attention takes its arithmetic over one rate,
  and any other kernel the bytes that it reads and writes over another. The two rates are solved for, so that
  the kernels of the plain step take 146 ms and those of checkpointing every block 186 ms, as on an H100.
- The link carries 42 GB/s each way, even when both directions run, and does not slow the kernels.

The host's time, the checks of replays, the allocator's rounding and a budget's safety margin are left out.
"""

import contextlib
import gc
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import pytest
import torch
from recompute_models import blocks_of, checkpointing
from swap_ways import forward_and_backward, llama1b
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stepkit
from stepkit.swap import BudgetError, Link, Trace, plan
from stepkit.torch import MemoryBudget

SHRINK = 8
PLAIN_MS, CHECKPOINTING_MS, MOST_MS = 146, 186, 165
PLAIN_BYTES, CHECKPOINTING_BYTES = 16_800_000_000, 5_200_000_000
LINK = Link(out_gb_per_s=42, in_gb_per_s=42)
H100_FLOPS, H100_BYTES_PER_S = 989e12, 3.35e12  # These are the card's limits, which no calibration may pass.
aten = torch.ops.aten
# Attention's forward pass has two matrix products and its backward pass five. Each has the query's place.
ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: (2, 0),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (5, 1),
}


class Kernel(NamedTuple):
    """`flops` and `traffic` are at the real shape, and one is zero. Storages have their recorded sizes."""

    restores: int  # This many activations were restored before it ran.
    flops: int
    traffic: int
    reads: Counter
    writes: Counter
    level: int  # The memory in use when it returned.
    scratch: int  # It took this much more while it ran.

    def ms(self, rates):
        return 1e3 * (self.flops / rates[0] + self.traffic / rates[1])


class KernelLog(TorchDispatchMode):
    """Lists a step's kernels, and the sizes of the saved activations in the order that backward uses them."""

    def __init__(self, model):
        super().__init__()
        self.kernels, self.restored = [], []
        self.weights = {weight.data_ptr() for weight in model.parameters()}

    def restore(self, tensor):
        if tensor.is_floating_point() and tensor.data_ptr() not in self.weights:
            self.restored.append(tensor.untyped_storage().nbytes())
        return tensor

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        stepkit.reset_peak_memory("cpu")
        result = function(*args, **(kwargs or {}))
        memory = stepkit.memory_stats("cpu")
        inputs, outputs = ([t for t in tree_leaves(each) if torch.is_tensor(t)] for each in (args, result))
        if function.is_view or function is aten._unsafe_view.default or not outputs:
            return result
        flops = 0
        if function is aten.mm.default:
            flops = 2 * args[0].shape[1] * result.numel()
        elif function in ATTENTION:
            products, place = ATTENTION[function]
            flops = products * args[place].numel() * args[place].shape[-2]  # The causal mask saves half.
        traffic = 0 if flops else sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in inputs + outputs)
        sizes = (Counter(t.untyped_storage().nbytes() for t in each) for each in (inputs, outputs))
        self.kernels.append(
            Kernel(
                len(self.restored),
                flops * SHRINK**3,
                traffic * SHRINK**2,
                *sizes,
                memory.allocated_bytes,
                memory.peak_bytes - memory.allocated_bytes,
            )
        )
        return result


def log_of(model, batch, context):
    with (log := KernelLog(model)), torch.autograd.graph.saved_tensors_hooks(lambda t: t, log.restore):
        forward_and_backward(model, batch, context)
    return log


def calibrated_rates(plain, checkpointed):
    """Returns the operations a second and the bytes a second that give both steps their known times."""
    work = [
        [float(sum(k.flops for k in log.kernels)), float(sum(k.traffic for k in log.kernels))]
        for log in (plain, checkpointed)
    ]
    rates = 1 / np.linalg.solve(work, [PLAIN_MS / 1e3, CHECKPOINTING_MS / 1e3])
    assert 0 < rates[0] <= H100_FLOPS
    assert 0 < rates[1] <= H100_BYTES_PER_S
    return rates.tolist()


def forward_kernels(trace, log):
    """Returns each op's forward kernels, and each call's.

    Each call of this model runs one kernel, which is found by its order and the sizes of its storages. A
    trace splits a call whose results are saved in different ops, and joins the parts by an empty buffer. The
    first part gets the kernel. A kernel that has no call runs in the op of the next call, or of the last.
    """
    remaining = deque(kernel for kernel in log.kernels if not kernel.restores)
    by_op, by_call, unmatched = [[] for _ in trace.ops], [], []
    for call in trace.calls:
        reads, writes = (Counter(trace.sizes[b] for b in buffers) for buffers in (call.reads, call.writes))
        del writes[0]
        if reads[0]:
            by_call.append([])
            continue
        while not (reads <= remaining[0].reads and writes <= remaining[0].writes):
            unmatched.append(remaining.popleft())
            by_op[call.op].append(unmatched[-1])
        by_call.append([remaining.popleft()])
        by_op[call.op] += by_call[-1]
    by_op[trace.calls[-1].op] += remaining
    others = [*unmatched, *remaining]
    assert not any(kernel.flops for kernel in others), "a matrix product has no call"
    assert sum(k.traffic for k in others) < 0.05 * sum(k.traffic for op in by_op for k in op)
    return by_op, by_call


def backward_kernels(trace, log):
    """Returns each op's backward kernels.

    A kernel runs in the op that restores the last activation before it. Those ops are found from the end of
    the step, by their order and the sizes of their buffers.
    """
    op, ops = len(trace.ops), deque()
    for size in reversed(log.restored):
        op -= 1
        while size not in (trace.sizes[b] for b in (*trace.ops[op].reads, *trace.ops[op].writes)):
            op -= 1
        ops.appendleft(op)
    assert op > trace.calls[-1].op, "backward's ops do not match the restored activations"
    by_op = [[] for _ in trace.ops]
    for kernel in log.kernels:
        if kernel.restores:
            by_op[ops[kernel.restores - 1]].append(kernel)
    return by_op


def on_an_h100(trace, log, rates, foreign_bytes):
    """The trace at the real shape, with modelled times, and without other benchmarks' `foreign_bytes`."""
    scale = SHRINK**2

    def modelled(work, kernels, least):
        """`work` is an op or a call. Its peak falls to the highest level that a kernel has left behind."""
        peak, level = (max((k.level + share * k.scratch for k in kernels), default=0) for share in (1, 0))
        other = max(work.other_bytes - (peak - level), least)
        return work._replace(ms=sum(k.ms(rates) for k in kernels), other_bytes=scale * other)

    forward, by_call = forward_kernels(trace, log)
    ops = zip(trace.ops, forward, backward_kernels(trace, log), trace.other_at_start, strict=True)
    return Trace(
        [scale * size for size in trace.sizes],
        [
            modelled(
                op._replace(other_bytes=op.other_bytes - foreign_bytes), first + second, least - foreign_bytes
            )
            for op, first, second, least in ops
        ],
        trace.persistent,
        [modelled(call, kernels, 0) for call, kernels in zip(trace.calls, by_call, strict=True)],
        trace.overwritten,
        [scale * (size - foreign_bytes) for size in trace.other_at_start],
    )


def test_llama_1b_simulated_on_an_h100(one_thread, show, device):
    if device != "cpu":
        pytest.skip("a GPU runs the real step")
    stepkit.use_virtual_memory()
    gc.collect()
    foreign_bytes = stepkit._core.TensorWatch().count()[0]
    start = stepkit.memory_stats("cpu").allocated_bytes
    torch.manual_seed(0)
    model, batch = llama1b("cpu", SHRINK)
    with contextlib.closing(MemoryBudget("100%", device="cpu")) as budget:
        for _ in range(2):  # The first step also tries out replays.
            forward_and_backward(model, batch, budget)
        recorded = budget.trace()
    log = log_of(model, batch, contextlib.nullcontext())
    checkpointed = log_of(model, batch, checkpointing(blocks_of(model)))
    their_peak = SHRINK**2 * (max(kernel.level for kernel in checkpointed.kernels) - start)
    rates = calibrated_rates(log, checkpointed)
    trace = on_an_h100(recorded, log, rates, foreign_bytes)

    plain, label = plan(trace, 2**50, LINK), "SIMULATION of Llama-1B on an H100"
    assert plain.predicted_ms == pytest.approx(PLAIN_MS)
    assert plain.peak_bytes == pytest.approx(PLAIN_BYTES, rel=0.05)
    show(
        f"{label}, at {rates[0] / 1e12:.0f} TFLOP/s and {rates[1] / 1e12:.2f} TB/s: plain {PLAIN_MS} ms at "
        f"{plain.peak_bytes / 1e9:.1f} GB, checkpointing {CHECKPOINTING_MS} ms at {their_peak / 1e9:.2f} GB; "
        f"on a real card the peaks are {PLAIN_BYTES / 1e9} and {CHECKPOINTING_BYTES / 1e9} GB",
        {},
    )
    ways = {
        "default options": (CHECKPOINTING_BYTES, True),
        "default options, at checkpointing's modelled peak": (their_peak, True),
        "swap=False, at checkpointing's modelled peak": (their_peak, False),
    }
    for way, (size, swap) in ways.items():
        try:
            made = plan(trace, size, LINK, swap=swap)
        except BudgetError as error:
            show(f"{label}, {way}: {error}", {"fits": False})
            continue
        show(
            f"{label}, {way}: {made.predicted_ms:.1f} ms at {made.peak_bytes / 1e9:.2f} GB; "
            f"recomputes {made.recomputed_bytes / 1e9:.1f} GB in {made.recompute_ms:.1f} ms, "
            f"moves {made.moved_bytes / 1e9:.1f} GB",
            {f"{MOST_MS} ms, simulated": made.predicted_ms <= MOST_MS} if way == "default options" else {},
        )
