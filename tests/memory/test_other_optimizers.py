"""Budgets with optimizers that are not PyTorch's own, shaped like those of popular libraries."""

import contextlib
import copy
import gc
import pickle
from collections import OrderedDict

import pytest
import torch
from same_bits import digest
from torch import nn

from stepkit.swap import BudgetError

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
WEIGHT, DEPTH = 4 * 128 * 128, 48


class Averaging(torch.optim.Optimizer):
    """Keeps four averages of each gradient, in a container that `arrange` makes."""

    def __init__(self, parameters, arrange=lambda tensors: dict(enumerate(tensors)), listed=dict.values):
        super().__init__(parameters, {})
        self.arrange, self.listed = arrange, listed

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not (own := self.state[p]):
                own.update(self.arrange([torch.zeros_like(p) for _ in range(4)]))
            for place, average in enumerate(self.listed(own)):
                p.sub_(average.lerp_(p.grad, 0.5**place), alpha=0.01)


class Lookahead(torch.optim.Optimizer):
    """It sets up the hooks of `step` and no others, as pytorch_optimizer's wrappers do."""

    def __init__(self, parameters):
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
        self.optimizer, self.state = torch.optim.SGD(parameters, 0.01), {}
        self._patch_step_function()

    param_groups = property(lambda self: self.optimizer.param_groups)

    def step(self):
        self.optimizer.step()


class Private(torch.optim.Optimizer):
    """It sets up nothing, as opacus's does."""

    def __init__(self, parameters):
        self.original_optimizer = torch.optim.Adam(parameters)

    def step(self):
        self.original_optimizer.step()


OPTIMIZERS = {
    "tensors": Averaging,
    "a list": lambda parameters: Averaging(parameters, lambda all_: {"m": all_}, lambda own: own["m"]),
    "nested": lambda parameters: Averaging(
        parameters, lambda all_: {"m": {"inner": tuple(all_)}}, lambda own: own["m"]["inner"]
    ),
    "a wrapper with hooks": Lookahead,
    "a wrapper without": Private,
}


def stack(on):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(DEPTH))).to(on.name)


def train(on, make_optimizer, size=None):
    """Returns the peak above the start from the first update on, and the weights."""
    gc.collect()
    start = on.level()
    optimizer = make_optimizer((model := stack(on)).parameters())
    block = on.budget(start + size, model, optimizer, link=None) if size else contextlib.nullcontext()
    peak = None
    for _ in range(3):
        with block:
            model.zero_grad()
            model(torch.ones(1, 128, device=on.name)).sum().backward()
            peak = peak or on.watch_peak()
            optimizer.step()
    return peak() - start, [*map(digest, model.parameters())]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_first_update_keeps_the_budget_too(on, name):
    size = 2 * DEPTH * WEIGHT if "wrapper" not in name else 3 * DEPTH * WEIGHT // 2
    peak, weights = train(on, OPTIMIZERS[name], size)
    assert weights == train(on, OPTIMIZERS[name])[1]
    assert peak <= size


def test_an_optimizer_can_be_copied_after_its_update_has_failed(on):
    optimizer = Averaging((model := stack(on)).parameters(), arrange=None)
    with on.budget("1GiB", model, optimizer), pytest.raises(TypeError):
        optimizer.step()
    assert copy.deepcopy(optimizer.state).default_factory is dict
    assert pickle.loads(pickle.dumps(optimizer.state)).default_factory is dict


def test_what_an_update_needs_is_not_blamed_on_the_batch(on):
    def with_temporaries(tensors):
        torch.ones(4 * DEPTH * WEIGHT, dtype=torch.uint8, device=on.name)
        return dict(enumerate(tensors))

    with pytest.raises(BudgetError) as refusal:
        train(on, lambda parameters: Averaging(parameters, with_temporaries), 2 * DEPTH * WEIGHT)
    assert "batch" not in str(refusal.value)


def test_a_wrapper_that_hides_its_optimizer_is_told_so(on):
    optimizer = Private((model := stack(on)).parameters())
    optimizer.original_optimizer = [optimizer.original_optimizer]
    with pytest.raises(TypeError, match="Pass the optimizer that it wraps"):
        on.budget("1GiB", model, optimizer)
