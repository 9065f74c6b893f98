"""Run under torchrun by test_distributed.py. Rank 0 prints the figures as JSON."""

import contextlib
import functools
import json
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import stepkit
from stepkit._bench.turns import Turns
from stepkit.torch import clip_grad_norm_

COUNT = 1000


def clipping(rounds):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    wholes = [torch.randn(16 + index % 50, 64) for index in range(COUNT)]
    parameters = [torch.nn.Parameter(distribute_tensor(each, mesh, [Shard(0)])) for each in wholes]
    exact = torch.cat([each.double().flatten() for each in wholes]).norm().item()
    ways = {"stepkit": clip_grad_norm_, "PyTorch": torch.nn.utils.clip_grad_norm_}
    firsts, errors = {}, {}

    @contextlib.contextmanager
    def with_new_gradients(way):
        for parameter in parameters:
            parameter.grad = parameter.detach().clone()
        dist.barrier()
        yield

    for way, clip in ways.items():
        with with_new_gradients(way), stepkit.Timer("cpu") as timer:
            norm = clip(parameters, 1.0)
        firsts[way], errors[way] = timer.ms, abs(norm.full_tensor().item() / exact - 1)
    calls = {way: functools.partial(clip, parameters, 1.0) for way, clip in ways.items()}
    turns = Turns(calls, with_new_gradients).run(rounds)
    return {way: (firsts[way], turns.median(way), errors[way]) for way in ways}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    figures = clipping(int(sys.argv[1]))
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()
