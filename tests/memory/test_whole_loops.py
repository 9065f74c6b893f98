"""Plans for steps that make and free their gradients, and update the weights, as training loops do."""

import contextlib
import gc

import pytest
import torch
from same_bits import digest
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
