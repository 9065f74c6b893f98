"""Plans for steps that make and free their gradients, and update the weights, as training loops do."""

import contextlib
import gc
import random

import pytest
import torch
from same_bits import digest, layers
from swap_tiers import is_on_host
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
# Where `zero_grad` comes. The last is as in PyTorch's tutorials.
LOOPS = ("after the update", "before forward", "before backward")
DEPTH, WIDTH, ROWS, STEPS = 8, 128, 512, 7
ACTIVATION = 4 * ROWS * WIDTH


def train(on, loop, size=None, gives_state=False, checkpoints=False, **options):
    """Returns the weights, the last step's peak above the start, and that step's report."""
    gc.collect()
    start = on.level()
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        for _ in range(DEPTH)
    )
    model = nn.Sequential(*blocks).to(on.name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    budget = size and on.budget(start + size, *[model, optimizer][: 2 * gives_state], **options)

    def zero_if(here):
        if loop == here:
            optimizer.zero_grad()

    for _ in range(STEPS):
        peak = on.watch_peak()
        with budget or contextlib.nullcontext():
            zero_if("before forward")
            x = torch.randn(ROWS, WIDTH, device=on.name)
            for block in model:
                x = x + (checkpoint(block, x, use_reentrant=False) if checkpoints else block(x))
            zero_if("before backward")
            x.square().mean().backward()
            optimizer.step()
            zero_if("after the update")
            del x
    reached, report = peak() - start, budget and budget.report()
    state = [*model.parameters(), *(own["momentum_buffer"] for own in optimizer.state.values())]
    assert not any(map(is_on_host, state))
    return [*map(digest, state)], reached, report


@pytest.mark.parametrize("gives_state", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_checkpointing_s_peak_is_met_without_swapping(on, loop, gives_state):
    expected, theirs, _ = train(on, loop, checkpoints=True)
    size = theirs + 2 * ACTIVATION
    weights, peak, report = train(on, loop, size, gives_state, swap=False)
    assert weights == expected
    assert peak <= size
    assert report.moved_bytes == 0 < report.recomputed_bytes
    spacing = (report.unswapped_peak_bytes - report.min_budget) // 7 + 1
    assert report.tradeoff[0][0] <= report.budget + spacing


@pytest.mark.parametrize("link", [1e-4, 100])
@pytest.mark.parametrize("loop", LOOPS)
def test_state_that_has_room_stays_and_activations_give_way(on, loop, link):
    expected, plain, _ = train(on, loop)
    size = plain - 6 * ACTIVATION  # The first step fits, since it has no optimizer state.
    weights, peak, report = train(on, loop, size, gives_state=True, link=link)
    assert weights == expected
    assert peak <= size
    assert (report.moved_bytes, report.recomputed_bytes) == (
        report.plan.moved_bytes,
        report.plan.recomputed_bytes,
    )
    assert report.moved_bytes == 0 or link > 1


def test_radam_s_later_updates_keep_the_budget(on):
    start = on.level()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3))).to(on.name)
    optimizer = torch.optim.RAdam(model.parameters(), foreach=False)
    budget = on.budget(size := start + int(14.3 * 2**20), model, optimizer, link=None)
    for _ in range(8):  # From the sixth on it has more temporaries.
        peak = on.watch_peak()
        with budget:
            model(torch.ones(8, 512, device=on.name)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert peak() <= size


def with_a_momentum_teacher(model, batch, block, number):
    """As in MoCo, the student's weights are read between forward and backward."""
    with block:
        loss = model(batch)
        total = sum(0.1 * p.data.sum() for p in model.parameters())
        loss.backward()
    return [loss.detach(), total]


def at_perturbed_weights(model, batch, block, number):
    """As in sharpness-aware minimisation."""
    with block:
        model(batch).backward()
        for p in model.parameters():
            p.data.add_(p.grad, alpha=0.05)
        (loss := model(batch)).backward()
    return [loss.detach()]


@pytest.mark.parametrize("step", [with_a_momentum_teacher, at_perturbed_weights])
def test_taking_a_weight_s_data_does_not_hinder_recomputation(on, step):
    (run,) = on.compare(layers(), step, shares=(0.4,), steps=7, swap=False)
    assert run.reports[-1].moved_bytes == 0 < run.recomputed[-1]


def test_no_room_is_made_for_an_update_between_two_backward_passes(on):
    def build():
        pairs = ((nn.Linear(WIDTH, WIDTH), nn.LeakyReLU()) for _ in range(DEPTH))
        return nn.Sequential(*(layer for pair in pairs for layer in pair)), torch.randn(2048, WIDTH)

    def with_gradient_penalty(model, batch, block, number):
        with block:
            score = model(x := batch.detach().requires_grad_()).mean()
            (slope,) = torch.autograd.grad(score, x, create_graph=True)
            (score + slope.square().sum()).backward()
        return [score.detach()]

    (run,) = on.compare(build, with_gradient_penalty, (0.72,), steps=6, gives_model=True, swap=False)
    assert run.reports[-1].moved_bytes == 0 < run.recomputed[-1]


def test_micro_batches_of_new_lengths_keep_the_budget_without_swapping(on):
    lengths = random.Random(0)
    rows = [[lengths.randint(1000, 4096) for _ in range(3)] for _ in range(12)]

    def accumulating(model, batch, block, number):
        with block:
            for count in rows[number]:
                model(batch[:count]).backward()
        return []

    (run,) = on.compare(layers(rows=4096), accumulating, shares=(0.4,), steps=len(rows), swap=False)
    assert max(run.peaks[2:]) <= run.budget
    assert min(run.recomputed[3:]) > 0


def test_several_models_and_optimizers(on):
    def train_both(room=None):
        gc.collect()
        start = on.level()
        torch.manual_seed(0)
        models = [nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to(on.name) for _ in range(2)]
        optimizers = [torch.optim.Adam(model.parameters(), foreach=False) for model in models]
        budget = room and on.budget(start + room, [model[:] for model in models], optimizers)
        for _ in range(3):
            peak = on.watch_peak()
            with budget or contextlib.nullcontext():
                models[1](models[0](torch.ones(8, 256, device=on.name))).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        reached = peak() - start
        return (
            [digest(p) for model in models for p in model.parameters()],
            reached,
            budget and budget.report(),
        )

    weights, peak, report = train_both(room := 3 << 20)  # Each model's moments alone take 4 MiB.
    assert weights == train_both()[0]
    assert peak <= room
    assert {name.partition(".")[0] for name in report.peak_by_layer} >= {"Sequential#1", "Sequential#2"}


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("gives_state", [False, True])
def test_a_model_is_replayed_after_its_update_in_the_same_step(on, gives_state, options):
    """As a discriminator is. The generator's recipes keep the tape on through that update."""

    def train(size):
        torch.manual_seed(0)
        first, second = (layers(depth=6)()[0].to(on.name) for _ in range(2))
        optimizers = [torch.optim.SGD(each.parameters(), 0.01, **options) for each in (first, second)]
        batch = torch.randn(512, 32, device=on.name)
        state = ([first, second], optimizers)[: 2 * gives_state]
        block = on.budget(on.level() + size, *state, swap=False) if size else contextlib.nullcontext()
        moved = []
        for _ in range(6):
            with block:
                fake = batch * first(batch)
                second(fake.detach()).backward()
                optimizers[1].step()
                second(fake).backward()
                optimizers[0].step()
                del fake
            moved.append(size and block.report().moved_bytes)
        return [digest(p) for each in (first, second) for p in each.parameters()], moved[3:]

    assert train(1750 << 10) == train(0)


def test_long_steps_that_take_turns_all_get_plans_of_their_own(on):
    weight, budget = torch.ones(1, device=on.name, requires_grad=True), on.budget(on.level() + (64 << 20))
    followed = []
    for length in [*range(1, 7)] * 8:
        with budget:
            x = weight.expand(length)
            for _ in range(1000):
                x = x.tanh()
            followed.append(budget._swapper.is_following)
            x.sum().backward()
    assert any(all(followed[start : start + 6]) for start in range(0, 48, 6))


class Renormed(nn.Linear):
    """It keeps a constraint on its weight, as EEGNet's layers do."""

    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.55)
        return super().forward(x)


@pytest.mark.parametrize("where", ["in forward", "after the update", "in each layer"])
def test_weights_that_are_given_new_data_move_at_once(on, where):
    def run(size):
        gc.collect()
        torch.manual_seed(0)
        start, kind = on.level(), Renormed if where == "in each layer" else nn.Linear
        student, teacher = (nn.Sequential(*(kind(256, 256) for _ in range(32))).to(on.name) for _ in range(2))
        optimizer, peaks = torch.optim.SGD(student.parameters(), lr=0.1, foreach=False), []
        block = size and on.budget(
            start + size, [student, teacher.requires_grad_(False)], optimizer, link=None
        )

        def average_if(here):
            for own, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
                if where == here:
                    own.data = 0.9 * own.data + 0.1 * theirs.data

        for _ in range(STEPS):
            peak = on.watch_peak()
            with block or contextlib.nullcontext():
                output = student(x := torch.randn(8, 256, device=on.name))
                average_if("in forward")
                (output - teacher(x)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                average_if("after the update")
            peaks.append(peak() - start)
        return [*map(digest, (*student.parameters(), *teacher.parameters()))], max(peaks)

    weights, peak = run(size := 4 * 2**20)  # Each model takes 8 MiB.
    assert weights == run(None)[0]
    assert peak <= size
