"""The parts of test_distributed.py that run under torchrun. Rank 0 prints its figures as JSON."""

import contextlib
import json
import statistics
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from stepkit._bench.turns import Turns
from stepkit._bench.workloads import WORKLOADS
from stepkit.distributed import QuantizedAllReduce, all_reduce_
from stepkit.torch import quantized_hook


def random_arrays(workload):
    shapes, dtype = WORKLOADS[workload]
    torch.manual_seed(dist.get_rank())
    return [torch.randn(shape, dtype=getattr(torch, dtype)) for shape in shapes]


def loopback_bytes():
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
    return int(line.partition(":")[2].split()[0])


def on_all_ranks(ways, rounds, setup=lambda: None):
    """Gives each way's median milliseconds until all ranks are done, and its bytes on the interface."""
    sent = {name: [] for name in ways}

    @contextlib.contextmanager
    def counted(name):
        setup()
        dist.barrier()
        before = loopback_bytes()
        yield
        sent[name].append(loopback_bytes() - before)

    together = {name: lambda way=way: (way(), dist.barrier()) for name, way in ways.items()}
    turns = Turns(together, counted).run(rounds)
    return {name: [turns.median(name), statistics.median(sent[name])] for name in ways}


def flat_sums(workload, rounds):
    arrays = random_arrays(workload)
    flat = torch.cat([array.view(-1) for array in arrays])
    original, lines = flat.clone(), [array.view(-1) for array in arrays]
    views = flat.split([array.numel() for array in arrays])

    def flattened(fill):
        fill()
        dist.all_reduce(flat)
        torch._foreach_copy_(lines, views)

    ways = {
        "ours": lambda: all_reduce_(arrays),
        "cat": lambda: flattened(lambda: torch.cat(lines, out=flat)),
        "foreach": lambda: flattened(lambda: torch._foreach_copy_(views, lines)),
    }
    parts = original.split(list(map(len, views)))
    one_call_each = {"each": lambda: [dist.all_reduce(array) for array in arrays]}  # which takes seconds
    figures = on_all_ranks(ways, int(rounds), lambda: torch._foreach_copy_(lines, parts))
    return figures | on_all_ranks(one_call_each, 3)


class GivenGradients(torch.nn.Module):
    """Its backward pass only copies them."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, gradients, *weights):
            context.gradients = gradients
            return torch.zeros(())

        @staticmethod
        def backward(context, _):
            return None, *(gradient.clone() for gradient in context.gradients)

    def __init__(self, gradients):
        super().__init__()
        self.weights, self.gradients = torch.nn.ParameterList(map(torch.zeros_like, gradients)), gradients

    def forward(self, _):
        return self.Function.apply(self.gradients, *self.weights)


def slow_link(rounds):
    gradients, arrays = random_arrays("resnet50"), random_arrays("resnet50")
    flat = torch.cat([array.view(-1) for array in arrays])

    def under_ddp(state, hook):
        # With several buckets, PowerSGD starts Gloo's collectives in an order that differs between ranks.
        ddp = DistributedDataParallel(GivenGradients(gradients), bucket_cap_mb=200, init_sync=False)
        ddp.register_comm_hook(state, hook)
        return lambda: (ddp.zero_grad(), ddp(0).backward())

    def power_sgd(rank):
        state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)
        return under_ddp(state, powerSGD_hook.powerSGD_hook)

    quantizers = {bits: QuantizedAllReduce(bits) for bits in (8, 4, 2, 1)}
    ways = {
        "float32": lambda: dist.all_reduce(flat),
        **{f"{bits} bit": lambda q=q: q(arrays) for bits, q in quantizers.items()},
        "DDP, float16 hook": under_ddp(None, default_hooks.fp16_compress_hook),
        "DDP, PowerSGD of rank 4": power_sgd(4),
        "DDP, PowerSGD of rank 1": power_sgd(1),
        "DDP, 1 bit hook": under_ddp(QuantizedAllReduce(1), quantized_hook),
    }
    for way in ways.values():  # PowerSGD compresses from its third call on.
        way()
    return on_all_ranks(ways, int(rounds), lambda: torch._foreach_copy_(arrays, gradients))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    figures = globals()[sys.argv[1]](*sys.argv[2:])
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()
