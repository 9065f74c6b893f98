"""PyTorch's own attention is one call that saves most of a layer's memory, and may be a step's first."""

import contextlib
import functools
import gc

import pytest
import torch
from recompute_models import checkpointing
from same_bits import plain_step
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


class Encoder(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sin().sum()


def encoder(depth=6, length=128, width=8, **options):
    make = functools.partial(nn.TransformerEncoderLayer, width, 4, width, batch_first=True, **options)
    return lambda: (Encoder(*(make() for _ in range(depth))), torch.randn(2, length, width))


@pytest.mark.parametrize(
    "build",
    [encoder(), encoder(norm_first=True), encoder(12, 64, 64, dropout=0.0)],
    ids=["attention comes first", "a norm comes first", "fused attention"],
)
def test_checkpointing_s_peak_is_met_without_swapping(on, build):
    """There the packed dropout masks do not fit, so replays have to draw them again."""

    def checkpointed(model, batch, block, number):
        with checkpointing(list(model)):
            return plain_step(model, batch, block, number)

    theirs = on.run(build, checkpointed, lambda model: contextlib.nullcontext(), 4)
    growth = theirs.peaks[-1] - theirs.before
    gc.collect()
    ours = on.run(build, plain_step, lambda model: on.budget(on.level() + growth, swap=False), 4)
    assert ours.results == theirs.results
    assert ours.peaks[-1] - ours.before <= growth
    assert [report.moved_bytes for report in ours.reports[1:]] == [0, 0, 0]


@pytest.mark.parametrize("gives_model", [False, True])
@pytest.mark.parametrize("share", [0.5, 2])
def test_steps_that_begin_with_attention_are_followed(on, share, gives_model):
    followed = []

    def step(model, batch, block, number):
        with block:
            (loss := model(batch)).backward()
            followed.append(hasattr(block, "_swapper") and block._swapper.is_following)
        return [loss.detach()]

    (run,) = on.compare(encoder(4), step, shares=(share,), steps=14, gives_model=gives_model)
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


def test_lengths_that_fit_take_turns_with_lengths_that_do_not(on):
    def step(model, batch, block, number):
        return plain_step(model, batch[:, : (128, 32)[number % 2]], block, number)

    (run,) = on.compare(encoder(), step, shares=(0.4,), steps=12)
    assert [size > 0 for size in run.recomputed[4:]] == [True, False] * 4
    assert [report.moved_bytes for report in run.reports[4:]] == [0] * 8
