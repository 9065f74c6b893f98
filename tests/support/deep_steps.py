"""Steps over many small layers, in the shapes that could make their cost quadratic. Each takes the count."""

import functools

import numpy as np
import torch
from torch import nn

from stepkit.swap import Pool
from stepkit.torch import LayerProfiler, SwapScheduler

WIDTH = 16
LAYER = 4 * WIDTH * WIDTH


def stack(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))


def inputs():
    return torch.ones(WIDTH, WIDTH)


def training(model, block, optimizer=None):
    def step():
        with block:
            model.zero_grad()
            model(inputs()).sum().backward()
            if optimizer:
                optimizer.step()

    return step


def activations(layers):
    return training(stack(layers), SwapScheduler(layers * LAYER // 2, device="cpu"))


def weights(layers):
    return training(model := stack(layers), SwapScheduler(layers * LAYER // 2, model))


def optimizer_in_slices(layers):
    optimizer = torch.optim.Adam((model := stack(layers)).parameters())
    return training(model, SwapScheduler(16 * LAYER, model, optimizer), optimizer)


def one_storage(layers, frozen=False):
    model = stack(layers)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters()
    )
    model[1:].requires_grad_(not frozen)
    return training(model, SwapScheduler("1TB", model))


def kept_views(layers):
    step = training(model := stack(layers), scheduler := SwapScheduler(layers * LAYER * 3 // 2, model))
    step.kept = model.state_dict(), scheduler
    return step


def layer_by_layer(layers, trains):
    scheduler = SwapScheduler(layers * LAYER // 2, model := stack(layers))

    def step():
        with scheduler, torch.set_grad_enabled(trains):
            for layer in model:
                output = layer(inputs())
                if trains:
                    output.sum().backward()

    return step


class Listed(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.weights = nn.ParameterList(layer.weight for layer in stack(layers))

    def forward(self, x):
        return functools.reduce(torch.mm, self.weights, x)


def one_module(layers):
    return training(model := Listed(layers), SwapScheduler(layers * LAYER * 2, model))


def state_dicts(layers):
    scheduler = SwapScheduler(layers * LAYER // 2, model := stack(layers))

    def step():
        with scheduler:
            for layer in model:
                layer.state_dict()

    return step


def profiled(layers):
    optimizer = torch.optim.SGD((model := stack(layers)).parameters())
    train = training(model, profiler := LayerProfiler(model, optimizer, warmup=0), optimizer)
    return lambda: (train(), profiler.table())


def pooled(layers):
    pool = Pool(layers * LAYER // 2)
    arrays = [pool.put(np.zeros(LAYER, "uint8")) for _ in range(layers)]

    def step():
        with pool:
            for third in range(3):
                with pool.use(write=arrays[third::3]):
                    pass

    return step


def unrolled_gradients(layers):
    layer = stack(1)
    scheduler = SwapScheduler("1GiB", layer)

    def step():
        with scheduler:
            x = inputs().requires_grad_()
            for _ in range(layers):
                x = x + torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)[0]
            x.sum().backward()

    return step


STEPS = {
    "unrolled calls of autograd.grad": unrolled_gradients,
    "activations": activations,
    "weights": weights,
    "an optimizer in slices": optimizer_in_slices,
    "weights on one storage": one_storage,
    "frozen weights on one storage": functools.partial(one_storage, frozen=True),
    "a kept state_dict": kept_views,
    "layer by layer, no_grad": functools.partial(layer_by_layer, trains=False),
    "a backward pass a layer": functools.partial(layer_by_layer, trains=True),
    "one module's ParameterList": one_module,
    "a state_dict a layer": state_dicts,
    "LayerProfiler": profiled,
    "Pool.use of many arrays": pooled,
}
