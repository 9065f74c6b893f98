"""Graphs that outlive their last backward pass, or that have none. Checkpointing keeps little of them."""

import contextlib
import gc

import pytest
import torch
from same_bits import layers, plain_step
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
STEPS = 8


class Stack(nn.Module):
    is_checkpointed = False

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(16), nn.Linear(16, 96), nn.GELU(), nn.Dropout(0.1), nn.Linear(96, 16), nn.Tanh()
            )
            for _ in range(8)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x))
        return x


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Stack(), Stack()
        self.kept = None  # as a script's variable, which lives until the next step assigns it

    def update(self, stack):
        torch.optim.SGD(stack.parameters(), 1e-2).step()

    def loss(self, batch):
        return self.first(batch).square().mean()


def build():
    return Pair(), torch.randn(256, 16)


def retained_and_dropped(pair, batch):
    pair.loss(batch).backward(retain_graph=True)
    pair.update(pair.first)


def retained_past_the_update(pair, batch):
    (loss := pair.loss(batch)).backward(retain_graph=True)
    pair.update(pair.first)
    return loss.detach()


def retained_into_the_next_step(pair, batch):
    pair.kept = pair.loss(batch)
    pair.kept.backward(retain_graph=True)
    pair.update(pair.first)


def retained_past_an_update_by_hand(pair, batch):
    pair.kept = pair.loss(batch)
    pair.kept.backward(retain_graph=True)
    for weight in pair.first.parameters():
        weight.data.add_(weight.grad, alpha=-1e-2)


def a_teacher_with_gradients(pair, batch):
    target = pair.second(batch).detach()
    (pair.first(batch) - target).square().mean().backward()
    pair.update(pair.first)


def an_unused_branch(pair, batch):
    loss, unused = pair.loss(batch), pair.second(batch)
    loss.backward()
    return unused.detach().sum()


def an_evaluation_with_gradients(pair, batch):
    pair.kept = pair.loss(batch)
    return pair.kept.detach()


def adversaries(pair, batch):
    fake = pair.first(batch)
    pair.second(fake).square().mean().backward(retain_graph=True)
    pair.update(pair.second)
    pair.second(fake).mean().backward()
    pair.update(pair.first)


PROGRAMS = [
    retained_and_dropped,
    retained_past_the_update,
    retained_into_the_next_step,
    retained_past_an_update_by_hand,
    a_teacher_with_gradients,
    an_unused_branch,
    an_evaluation_with_gradients,
    adversaries,
]


def step_of(program, after=lambda pair, number: None):
    def step(pair, batch, block, number):
        with block:
            result = program(pair, batch)
        after(pair, number)
        return [] if result is None else [result]

    return step


def at_checkpointing_s_peak(on, step, gives_model=False, **options):
    """Returns the run under a budget, whose results must be the plain run's."""

    def unbudgeted():
        return on.run(build, step, lambda pair: contextlib.nullcontext(), STEPS)

    def checkpointed():
        pair, batch = build()
        pair.first.is_checkpointed = pair.second.is_checkpointed = True
        return pair, batch

    plain, theirs = unbudgeted(), on.run(checkpointed, step, lambda pair: contextlib.nullcontext(), 3)
    growth = theirs.peaks[-1] - theirs.before
    assert growth < (plain.peaks[-1] - plain.before) / 2
    if on.tier.name == "cuda":
        growth += growth // 8  # its allocator does not tell the peak within a call
    gc.collect()
    ours = on.run(
        build, step, lambda pair: on.budget(on.level() + growth, *[pair][:gives_model], **options), STEPS
    )
    assert ours.results == plain.results
    assert max(ours.peaks[2:]) <= ours.reports[-1].budget
    ours.moved = [report.moved_bytes for report in ours.reports]
    return ours


@pytest.mark.parametrize("gives_model", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_checkpointing_s_peak_is_met_without_swapping(on, program, gives_model):
    run = at_checkpointing_s_peak(on, step_of(program), gives_model, swap=False)
    # A graph that is kept from the previous step had that step's plan, which may have held a little more.
    assert max(run.moved[3:]) < run.moved[0] / 50


def test_by_default_a_graph_that_dies_before_backward_need_not_be_swapped(on):
    run = at_checkpointing_s_peak(on, step_of(a_teacher_with_gradients))
    assert max(run.moved[3:]) < run.moved[0] / 8


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("with_backward", [False, True])
def test_a_graph_that_the_plan_takes_for_dead_can_still_be_used(on, with_backward, swap):
    def step(pair, batch, block, number):
        with block:
            loss = pair.loss(batch)
            if with_backward:
                loss.backward(retain_graph=True)
            if number in (4, 6):
                loss.backward()
            del loss
            pair.second(batch).mean().backward()
        return []

    at_checkpointing_s_peak(on, step, swap=swap)


DROPPED_AT_ONCE = {
    "a check": lambda x: x if x.isfinite().all() else x.nan_to_num(),
    "a check of any array": lambda x: x if torch.as_tensor(x).isfinite().all() else x.nan_to_num(),
    "a metric": lambda x: (x.norm().item(), x)[1],
    "a metric after the last use": lambda x: (x + 1, x.norm().item())[0],
    "a stable softmax": lambda x: x - x.amax(-1, keepdim=True).detach(),
    "a scale": lambda x: x / x.std(-1, keepdim=True).detach(),
    "a later save": lambda x: x / x.std(-1, keepdim=True).detach() + x.sin(),
    "straight through": lambda x: x + (x.clamp(-0.5, 0.5) - x).detach(),
}


@pytest.mark.parametrize("name", DROPPED_AT_ONCE)
def test_what_a_dropped_graph_has_saved_can_still_be_recomputed(on, name):
    build = layers(lambda x, layer: DROPPED_AT_ONCE[name](x.repeat(1, 2))[:, :64], depth=12, rows=256)
    (run,) = on.compare(build, shares=(0.3,), steps=6, swap=False)
    assert [report.moved_bytes for report in run.reports[1:]] == [0] * 5


def test_a_replay_input_that_only_a_dropped_branch_has_saved(on):
    """As the initial state of a linear attention, whose final state goes unused in training."""

    def attend(x):
        state = torch.ones(64, device=x.device)
        result = x + state
        state = state * x[0]  # saves the initial state
        return result

    (run,) = on.compare(layers(lambda x, layer: attend(x)), shares=(0.55,), swap=False)
    assert [report.moved_bytes for report in run.reports[1:]] == [0] * 3


@pytest.mark.parametrize("second_passes", [[5], range(STEPS)], ids=["once", "always"])
def test_an_update_in_a_gradient_s_hook_comes_between_two_passes(on, second_passes):
    def step(pair, batch, block, number):
        optimizer = torch.optim.SGD([bias := pair.first.blocks[1][1].bias], 0.1)
        with block, bias.register_post_accumulate_grad_hook(lambda _: optimizer.step()):
            (loss := pair.loss(batch)).backward(retain_graph=True)
            if number in second_passes:
                loss.backward()
            del loss
            pair.second(batch).mean().backward()
        return []

    on.compare(build, step, shares=(0.3,), steps=STEPS)


def test_by_default_a_retained_graph_survives_a_write_that_nothing_shows(on):
    def step(pair, batch, block, number):
        with block:
            (loss := pair.loss(batch)).backward(retain_graph=True)
            with torch._C.DisableTorchFunction():
                pair.first.blocks[1][1].bias.data.add_(0.1)
            if number == 5:
                loss.backward()
            del loss
        return []

    on.compare(build, step, shares=(0.3,), steps=7)


def test_plans_stop_replaying_from_a_weight_that_a_hook_updates_too_early(on):
    def step(model, batch, block, number):
        optimizer = torch.optim.SGD([bias := model.layers[-1].up.bias], 0.1)
        model.middle = lambda x, layer: x + bias.detach() if layer is model.layers[1] else x
        with bias.register_post_accumulate_grad_hook(lambda _: optimizer.step()):
            return plain_step(model, batch, block, number)

    (run,) = on.compare(layers(depth=10), step, shares=(0.35,), steps=STEPS, swap=False)
    assert [report.moved_bytes for report in run.reports[-3:]] == [0] * 3


@pytest.mark.parametrize("closes", [False, True])
def test_backward_can_follow_the_block(on, closes):
    def step(pair, batch, block, number):
        with block:
            loss = pair.loss(batch)
        if closes and number == STEPS - 1 and not isinstance(block, contextlib.nullcontext):
            block.close()
        loss.backward()
        return [loss.detach()]

    on.compare(build, step, shares=(0.4,), steps=STEPS, swap=False)


def used_late(pair, number):
    """Plain PyTorch allows this, since a linear layer does not save its bias."""
    if number == 5:
        pair.first.blocks[1][1].bias.data.add_(1)
        pair.kept.backward()


def test_by_default_a_graph_survives_changes_after_its_step(on):
    on.compare(build, step_of(an_evaluation_with_gradients, used_late), shares=(0.3,), steps=7)


def test_an_abandoned_graph_whose_weights_have_changed_is_an_error(on):
    step = step_of(an_evaluation_with_gradients, used_late)
    with pytest.raises(RuntimeError, match=r"could not be recomputed.*kept past"):
        on.compare(build, step, shares=(0.3,), steps=7, swap=False)
