"""No step stays over the budget in silence, and batch-size finders take a BudgetError for lack of memory."""

import gc
import pickle

import pytest
import torch
from torch import nn

from stepkit.swap import BudgetError

MiB = 2**20
on_both = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


class Greedy(torch.autograd.Function):
    """Makes a temporary of 16 MiB."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        return x + x.new_zeros(4 * MiB * in_forward + 1)[0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient + gradient.new_zeros(4 * MiB * (not ctx.in_forward) + 1)[0], None


PLACES = {
    "forward": lambda model, x: model(Greedy.apply(model(x), True)),
    "the loss's backward": lambda model, x: Greedy.apply(model(x), False),
    "the end of backward": lambda model, x: model(Greedy.apply(x.requires_grad_(), False)),
}


@on_both
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_step_that_cannot_fit_raises_by_the_next_whatever_the_lengths(on, place, recompute):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)).to(on.name)
    optimizer, size = torch.optim.AdamW(model.parameters()), on.level() + 8 * MiB
    budget = on.budget(size, model, optimizer, recompute=recompute)

    def step(length, loss_of=PLACES[place]):
        on.watch_peak()
        with budget:
            loss_of(model, torch.ones(length, 32, device=on.name)).sum().backward()
            optimizer.step()

    for length in range(10, 100, 10):
        with pytest.raises(BudgetError) as refusal:  # noqa: PT012
            step(length)
            step(length + 5)
        assert 16 * MiB < refusal.value.min_budget < size + 9 * MiB
    for length in (10, 20):
        step(length, lambda model, x: model(x))
    assert budget.report().overshoot_bytes == 0


@on_both
@pytest.mark.parametrize("is_replaced", [False, True])
def test_closing_tells_of_a_last_step_that_did_not_fit(on, is_replaced):
    with (budget := on.budget(on.level() + 8 * MiB, model := nn.Linear(1, 1).to(on.name))):
        on.watch_peak()
        Greedy.apply(torch.ones(1, device=on.name), True)
    with pytest.warns(UserWarning, match="the last step did not fit: at least"):
        on.budget("1GiB", model) if is_replaced else budget.close()


@on_both
def test_state_that_a_first_update_makes_is_no_reason_to_refuse(on):
    class Unsliced(torch.optim.Adam):
        def step(self):
            super().step()

    size = on.level() + 3 * MiB
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16))).to(on.name)
    budget = on.budget(size, model, optimizer := Unsliced(model.parameters(), foreach=False))
    for _ in range(3):
        on.watch_peak()
        with budget:
            model(torch.ones(256, device=on.name)).sum().backward()
            optimizer.step()
        assert budget.report().min_budget <= size
    assert budget.report().overshoot_bytes == 0


def test_the_finders_recognise_the_error():
    from accelerate.utils.memory import should_reduce_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    error = pickle.loads(pickle.dumps(BudgetError("too small", 7)))
    assert (should_reduce_batch_size(error), is_oom_error(error), isinstance(error, MemoryError)) == (
        True,
    ) * 3
    assert (str(error), error.min_budget) == ("too small", 7)


@pytest.mark.parametrize("tier", ["cpu"], indirect=True)
def test_a_backward_pass_that_fails_leaves_no_graph_behind(on):
    """PyTorch by itself keeps the nodes that were ready to run until the next backward pass."""

    def fail(gradient):
        raise ZeroDivisionError

    def step():
        with budget:
            first, second = (weight + 1).sin().sum(), (weight + 2).sin()
            second.register_hook(fail)
            (first + second.sum()).backward()

    weight, budget = torch.ones(2**18, requires_grad=True), on.budget("100%")
    before = on.level()
    with pytest.raises(ZeroDivisionError):
        step()
    gc.collect()
    assert on.level() - before < weight.nbytes
