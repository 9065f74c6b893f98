"""A simulation of Llama-1B's body on an H100, under a budget of checkpointing's peak. No GPU runs.

These parts are real. A `MemoryBudget` records a step of Hugging Face's Llama on the CPU, in bfloat16, with
all 16 layers and a batch of 2. The trace's ops, calls, buffers and lifetimes are used as recorded, and so is
what it found can be replayed. The plan and its predicted time are the planner's own.

These parts are modelled.

- Sizes. The recorded model has an eighth of the real sequence of 4,096 tokens, and an eighth of the widths,
  heads and vocabulary. Every size is multiplied by 64, which is exact for weights, gradients and activations,
  and eight times too much for the small rotary tables and the norms' statistics. The scratch memory of the
  CPU's kernels stays in, though a GPU's differs. Arithmetic is multiplied by 512.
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
        result = function(*args, **(kwargs or {}))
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
        self.kernels.append(Kernel(len(self.restored), flops * SHRINK**3, traffic * SHRINK**2, *sizes))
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


def forward_times(trace, log, rates):
    """Returns the milliseconds of each op's forward kernels, and those of each call.

    Each call of this model runs one kernel, which is found by its order and the sizes of its storages. A
    trace splits a call whose results are saved in different ops, and joins the parts by an empty buffer. The
    first part gets all the time. A kernel that has no call runs in the op of the next call, or of the last.
    """
    remaining = deque(kernel for kernel in log.kernels if not kernel.restores)
    op_ms, call_ms, unmatched = [0.0] * len(trace.ops), [], []
    for call in trace.calls:
        reads, writes = (Counter(trace.sizes[b] for b in buffers) for buffers in (call.reads, call.writes))
        del writes[0]
        if reads[0]:
            call_ms.append(0.0)
            continue
        while not (reads <= remaining[0].reads and writes <= remaining[0].writes):
            unmatched.append(remaining.popleft())
            op_ms[call.op] += unmatched[-1].ms(rates)
        call_ms.append(remaining.popleft().ms(rates))
        op_ms[call.op] += call_ms[-1]
    op_ms[trace.calls[-1].op] += sum(kernel.ms(rates) for kernel in remaining)
    assert not any(kernel.flops for kernel in [*unmatched, *remaining]), "a matrix product has no call"
    assert sum(call_ms) > 0.98 * sum(op_ms), "the calls do not account for the forward pass"
    return op_ms, call_ms


def backward_times(trace, log, rates):
    """Returns the milliseconds of each op's backward kernels.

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
    op_ms = [0.0] * len(trace.ops)
    for kernel in log.kernels:
        if kernel.restores:
            op_ms[ops[kernel.restores - 1]] += kernel.ms(rates)
    return op_ms


def on_an_h100(trace, log, rates, foreign_bytes):
    """The trace at the real shape, with modelled times, and without other benchmarks' `foreign_bytes`."""
    forward_ms, call_ms = forward_times(trace, log, rates)
    op_ms = map(sum, zip(forward_ms, backward_times(trace, log, rates), strict=True))
    scale = SHRINK**2
    return Trace(
        [scale * size for size in trace.sizes],
        [
            op._replace(ms=ms, other_bytes=scale * (op.other_bytes - foreign_bytes))
            for op, ms in zip(trace.ops, op_ms, strict=True)
        ],
        trace.persistent,
        [
            call._replace(ms=ms, other_bytes=scale * call.other_bytes)
            for call, ms in zip(trace.calls, call_ms, strict=True)
        ],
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
    model.zero_grad()
    stepkit.reset_peak_memory("cpu")
    forward_and_backward(model, batch, checkpointing(blocks_of(model)))
    their_peak = SHRINK**2 * (stepkit.memory_stats("cpu").peak_bytes - start)
    log = log_of(model, batch, contextlib.nullcontext())
    rates = calibrated_rates(log, log_of(model, batch, checkpointing(blocks_of(model))))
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
    # Checkpointing's peak on the recorded model includes the CPU's scratch memory, as the trace does.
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
