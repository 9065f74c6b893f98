"""Stacks of PyTorch's own layers, with nothing before them: the first runs before the step has a plan."""

import contextlib
import functools
import gc
import re

import pytest
import torch
from recompute_models import checkpointing
from same_bits import layers, plain_step
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stepkit.swap import BudgetError
from stepkit.swap._sizes import parse_size

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sin().sum()


def encoder(depth=6, length=128, width=8, **options):
    make = functools.partial(nn.TransformerEncoderLayer, width, 4, width, batch_first=True, **options)
    return lambda: (Stack(*(make() for _ in range(depth))), torch.randn(2, length, width))


def perceptron(*between):
    blocks = (nn.Sequential(nn.Linear(16, 128), *between, nn.GELU(), nn.Linear(128, 16)) for _ in range(6))
    return Stack(*blocks), torch.randn(512, 16)


def convolutions():
    def block():
        return nn.Sequential(
            nn.Conv1d(4, 64, 1), nn.GroupNorm(4, 64), nn.SiLU(inplace=True), nn.Conv1d(64, 4, 1)
        )

    return Stack(*(block() for _ in range(6))), torch.randn(4, 4, 512)


STACKS = {
    "attention": encoder(),  # whose packed dropout masks do not fit at checkpointing's peak
    "a norm before attention": encoder(norm_first=True),
    "fused attention": encoder(12, 64, 64, dropout=0.0),
    "perceptron": perceptron,
    "convolutions": convolutions,
}


@pytest.mark.parametrize("name", STACKS)
def test_checkpointing_s_peak_is_met_without_swapping(on, name):
    build = STACKS[name]

    def checkpointed(model, batch, block, number):
        with checkpointing(list(model)):
            return plain_step(model, batch, block, number)

    theirs = on.run(build, checkpointed, lambda model: contextlib.nullcontext(), 4)
    growth = theirs.peaks[-1] - theirs.before
    if name == "convolutions" and on.tier.name != "cpu":
        growth += 512 << 10  # on a GPU, all that a convolution's backward allocates counts as held at once
    gc.collect()
    ours = on.run(build, plain_step, lambda model: on.budget(on.level() + growth, swap=False), 4)
    assert ours.results == theirs.results
    assert ours.peaks[-1] - ours.before <= growth
    assert [report.moved_bytes for report in ours.reports[2:]] == [0, 0]


@pytest.mark.parametrize("gives_model", [False, True])
@pytest.mark.parametrize("share", [0.5, 2])
@pytest.mark.parametrize("build", [encoder(4, 64), perceptron], ids=["attention", "perceptron"])
def test_steps_are_followed(on, build, share, gives_model):
    followed = []

    def step(model, batch, block, number):
        with block:
            (loss := model(batch)).backward()
            followed.append(hasattr(block, "_swapper") and block._swapper.is_following)
        return [loss.detach()]

    (run,) = on.compare(build, step, shares=(share,), steps=14, gives_model=gives_model)
    assert followed[-2:] == [True, True]
    assert (run.recomputed[-1] > 0) == (share < 1)
    assert max(run.peaks[2:]) <= run.budget


def fail(x):
    with pytest.raises(RuntimeError, match="size"):
        F.scaled_dot_product_attention(x, x[..., :4], x)


FIRST_CALLS = {
    "it fails": fail,
    "it saves nothing": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
    "a checkpoint has it": lambda x: checkpoint(
        F.scaled_dot_product_attention, x.detach().requires_grad_(), x, x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_a_first_call_of_attention_that_saves_no_buffer(on, name):
    def step(model, batch, block, number):
        with block:
            if number not in (2, 5):
                FIRST_CALLS[name](batch)
            (loss := model(batch)).backward()
        return [loss.detach()]

    (run,) = on.compare(encoder(), step, shares=(0.6,), steps=8)
    assert run.recomputed[-1] > 0


def unrecorded(write):
    def between(hidden, layer):
        with torch.no_grad():
            write(layer.bias)
        return hidden

    return between


BEFORE_THE_FIRST_SAVE = {
    "the bias is written": unrecorded(lambda bias: bias.add_(1)),
    "its data is written": unrecorded(lambda bias: bias.data.add_(1)),
    "its data is replaced": unrecorded(lambda bias: setattr(bias, "data", bias + 1)),
    "an update": lambda hidden, layer: (
        torch.optim.SGD([layer.bias], 1, weight_decay=1, fused=True).step() or hidden
    ),
    "a backward pass": lambda hidden, layer: hidden.sum().backward(retain_graph=True) or hidden,
    "the result is written": lambda hidden, layer: hidden.add_(1),
    "the result's data is written": lambda hidden, layer: (hidden.data.add_(1), hidden)[1],
    "the result is saved in place": lambda hidden, layer: hidden.relu_(),
    "more calls": lambda hidden, layer: hidden + 1 + hidden,
}


@pytest.mark.parametrize("name", BEFORE_THE_FIRST_SAVE)
def test_what_comes_between_the_first_layer_and_the_first_saved_buffer(on, name):
    def step(model, batch, block, number):
        def hook(layer, _, hidden):
            return BEFORE_THE_FIRST_SAVE[name](hidden, layer) if number in (3, 5, 6, 7) else hidden

        with model[0][0].register_forward_hook(hook):
            return plain_step(model, batch, block, number)

    (run,) = on.compare(perceptron, step, shares=(0.45,), steps=8)
    assert min(run.recomputed[2], run.recomputed[-1]) > 0


@pytest.mark.parametrize("gives_model", [False, True])
def test_lengths_that_fit_take_turns_with_lengths_that_do_not(on, gives_model):
    def step(model, batch, block, number):
        return plain_step(model, batch[:, : (128, 32)[number % 2]], block, number)

    (run,) = on.compare(encoder(), step, shares=(0.4,), steps=12, gives_model=gives_model)
    assert [size > 0 for size in run.recomputed[4:]] == [True, False] * 4
    assert [report.moved_bytes for report in run.reports[4:]] == [0] * 8


class Timed(nn.Module):
    """As in a diffusion model, what it saves first is the same for every length."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.time = inner, nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 1))

    def forward(self, x):
        return self.inner(x + self.time(x.new_ones(8, 8)).mean())


def test_long_batches_after_short_ones_that_begin_alike(on):
    def build():
        model, batch = encoder()()
        return Timed(model), batch

    def step(model, batch, block, number):
        return plain_step(model, batch[:, : 32 if number in (0, 1) else 128], block, number)

    roomy = on.run(build, step, lambda model: contextlib.nullcontext(), 14)
    size = (roomy.peaks[-1] - roomy.before) // 2
    gc.collect()
    run = on.run(build, step, lambda model: on.budget(on.level() + size, swap=False), 14)
    assert run.results == roomy.results
    # What is made before the lengths differ may still be swapped.
    assert all(report.recomputed_bytes > 2 * report.moved_bytes for report in run.reports[5:])


class SquaredError(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target):
        ctx.save_for_backward(output, target)
        return (output - target).square().sum()

    @staticmethod
    def backward(ctx, gradient):
        output, target = ctx.saved_tensors
        return 2 * gradient * (output - target), None


def test_a_custom_loss_that_saves_the_first_layer_s_input(on):
    def step(model, batch, block, number):
        with block:
            (loss := SquaredError.apply(nn.Sequential.forward(model, batch), batch)).backward()
        return [loss.detach()]

    (run,) = on.compare(perceptron, step, shares=(0.55,), steps=5, swap=False)
    assert [report.moved_bytes for report in run.reports[2:]] == [0, 0, 0]


def test_dropout_straight_after_the_first_layer(on):
    build = functools.partial(perceptron, nn.Dropout(0.1))
    (run,) = on.compare(build, shares=(0.5,), steps=5, swap=False)
    assert [report.moved_bytes for report in run.reports[2:]] == [0, 0, 0]


def test_a_followed_step_that_only_swaps_runs_without_the_tape_s_mode(on):
    seen = []

    def step(model, batch, block, number):
        with block:
            loss = model(batch)
            if (
                hasattr(block, "_swapper")
                and block._swapper.is_following
                and not block._recomputer.tape.is_on
            ):
                seen.append(torch.overrides.has_torch_function((batch,)))
            loss.backward()
        return [loss.detach()]

    on.compare(perceptron, step, steps=14, gives_model=True, link=1e5)
    assert set(seen) == {False}


def test_a_refusal_names_tensors_that_cannot_be_recomputed(on):
    def exposing(x, layer):
        for tensor in (x, *layer.parameters()):
            tensor.data_ptr()
        return x

    with pytest.raises(BudgetError, match=r"saved tensors cannot be recomputed.*whose address"):
        on.compare(layers(exposing), shares=(0.3,), steps=5, swap=False)


def test_a_refusal_names_second_derivatives_and_counts_only_what_is_alive_at_once(on):
    def step(model, batch, block, number):
        with block:
            for _ in range(4):  # as L-BFGS calls its closure
                (slope,) = torch.autograd.grad(
                    model(x := batch.detach().requires_grad_()), x, create_graph=True
                )
                slope.square().sum().backward()
                del slope, x
        return []

    with pytest.raises(BudgetError, match=r"cannot be recomputed.*create_graph=True") as refusal:
        on.compare(layers(), step, shares=(0.5,), steps=5, swap=False)
    size = re.search(r"\. (\S+ \S+) of the saved tensors", str(refusal.value))[1]
    assert parse_size("", "", size).on(-1) <= refusal.value.min_budget
