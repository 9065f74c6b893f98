"""A followed step's backward pass goes without hooks on saved tensors, but gets them for what it saves."""

import contextlib

import pytest
import torch
from same_bits import layers, plain_step
from torch import nn

from stepkit.torch._compat import private

pytestmark = [
    pytest.mark.skipif(not private.top_hooks, reason="PyTorch before 2.8 does not show whose hooks are on"),
    pytest.mark.parametrize("tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True),
]
LATE_STEP = 10  # It follows a recorded step, as do the two steps after it.


def chain(x):
    for _ in range(48):
        x = x.sin()
    return x


def through(function, gradient):
    with torch.enable_grad():
        x = gradient.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]


class Chain(nn.Module):
    forward = staticmethod(chain)


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, work):
        ctx.work = work
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.work(gradient * ctx.saved_tensors[0]), None


class Program:
    """In the chosen steps, the last layer's backward builds a graph that is larger than the model's."""

    def __init__(self, place, chosen):
        self.place, self.chosen, self.had_hooks = place, chosen, []

    def work(self, gradient):
        function = Chain() if self.place == "a module in a hook" else chain
        return through(function, gradient) if self.number in self.chosen else gradient

    def middle(self, x, layer):
        if layer is self.layers[0]:
            x.register_hook(lambda _: self.had_hooks.append(private.current_hooks() is not None))
        if layer is self.layers[-1] and self.place == "a custom Function":
            return Nested.apply(x, self.work)
        if layer is self.layers[-1]:
            x.register_hook(self.work)
        return x

    def step(self, model, batch, block, number):
        self.number, self.layers = number, model.layers
        self.had_hooks = self.had_hooks[:number]
        return plain_step(model, batch, block, number)

    def compare(self, on):
        (run,) = on.compare(layers(self.middle), self.step, [0.6], steps=LATE_STEP + 3, link=None)
        return run


@pytest.mark.parametrize("place", ["a custom Function", "a module in a hook"])
def test_a_backward_pass_that_begins_to_save_stays_within_the_budget(on, place):
    run = (program := Program(place, [LATE_STEP])).compare(on)
    assert program.had_hooks[LATE_STEP - 1 :] == [False, False, True, True]
    assert run.peaks[LATE_STEP] <= run.budget < run.reports[LATE_STEP].unswapped_peak_bytes


def test_the_hooks_stay_on_once_any_backward_pass_has_saved(on):
    run = (program := Program("calls in a hook", [0, LATE_STEP])).compare(on)
    assert all(program.had_hooks)
    assert run.peaks[LATE_STEP] <= run.budget


def warmed_up(on, step):
    """Returns a function that runs a followed step, and calls its argument in backward."""
    in_backward = [lambda: None]

    def middle(x, layer):
        if layer is model.layers[0]:
            x.register_hook(lambda _: in_backward[0]())
        return x

    def run(action):
        in_backward[0] = action
        step(model, batch, budget)

    model, batch = (each.to(on.name) for each in layers(middle)())
    budget = on.budget("100%")
    for _ in range(LATE_STEP):
        run(in_backward[0])
    return run, budget


def test_only_a_pass_that_creates_a_graph_has_the_hooks(on):
    def step(model, batch, budget):
        with budget:
            (slope,) = torch.autograd.grad(model(batch), model.layers[0].up.weight, create_graph=True)
            slope.square().sum().backward()

    seen = []
    warmed_up(on, step)[0](lambda: seen.append(private.current_hooks() is not None))
    assert seen == [True, False]


@pytest.mark.parametrize("theirs_are_outside", [False, True])
def test_the_program_s_own_hooks_are_left_as_they_are(on, theirs_are_outside):
    def step(model, batch, budget):
        theirs = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        with theirs if theirs_are_outside else contextlib.nullcontext(), budget:
            loss = model(batch)
            with contextlib.nullcontext() if theirs_are_outside else theirs:
                seen[:] = [private.current_hooks()]
                loss.backward()
                seen.append(private.current_hooks())

    seen = []
    warmed_up(on, step)[0](lambda: seen.append(private.current_hooks()))
    assert seen == [seen[0]] * 3
    assert private.current_hooks() is None


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_the_hooks_are_back_after_backward(on, error):
    def step(model, batch, budget):
        with budget:
            seen[:] = [private.current_hooks()]
            with contextlib.suppress(KeyError, KeyboardInterrupt):
                model(batch).backward()
            seen.append(private.current_hooks())

    def look_and_fail():
        seen.append(private.current_hooks())
        if error:
            raise error

    seen = []
    warmed_up(on, step)[0](look_and_fail)
    assert seen == [seen[0], None, seen[0]] != [None] * 3
    assert private.current_hooks() is None


def test_a_transform_with_a_module_in_backward(on):
    def look():
        found.append(torch.func.grad(lambda x: nn.Tanh()(x).sum())(torch.zeros(2, device=on.name)).tolist())

    found = []
    warmed_up(on, lambda *given: plain_step(*given, 0))[0](look)
    assert found == [[1, 1]]
    assert private.current_hooks() is None
