"""The data-parallel optimizers through torch.distributed.checkpoint, and their damaged states."""

import copy
import math
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from parallel_models import INNER, Model, batch, through_a_file, train
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_states
from torch.utils._pytree import tree_map_only

from stepkit.torch import BlockMomentumOptimizer, DataParallelOptimizer, gather_params

KINDS = [(DataParallelOptimizer, {"bits": 1}), (BlockMomentumOptimizer, {"block_size": 40})]
both_kinds = pytest.mark.parametrize(("kind", "options"), KINDS)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), dcp_states.get_state_dict(model, optimizer), strict=True))


def load(model, optimizer, folder, **options):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder, **options)
    dcp_states.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def build(kind, options, inner="adam", seed=0):
    model = Model(seed)
    return model, kind(INNER[inner](model.parameters()), distributed_after=10, **options)


def resumes(rank, size, kind, options, inner, folder):
    unbroken, optimizer = build(kind, options, inner)
    train(unbroken, optimizer, rank, range(9))
    model, optimizer = build(kind, options, inner)
    for step in range(6):
        train(model, optimizer, rank, [step])
        optimizer.zero_grad()
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / str(step))
    for step in range(6):
        resumed, its_optimizer = build(kind, options, inner, seed=1)
        load(resumed, its_optimizer, folder / str(step))
        train(resumed, its_optimizer, rank, range(step + 1, 9))
        assert torch.equal(gather_params(resumed), gather_params(unbroken)), step


@pytest.mark.subprocess
@both_kinds
@pytest.mark.parametrize("inner", ["adam", "plain"])
def test_a_run_resumes_bit_for_bit_from_any_step(pair, tmp_path, kind, options, inner):
    pair.run(resumes, kind, options, inner, tmp_path)


def saves(rank, size, kind, options, folder):
    model, optimizer = build(kind, options)
    train(model, optimizer, rank, range(4))
    optimizer.synchronize()
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    return optimizer.samples_seen


def goes_on(rank, size, kind, options, folder):
    model, optimizer = build(kind, options)
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        load(model, optimizer, folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert any("restart from zero" in str(each.message) for each in found) == ("bits" in options)
    seen = optimizer.samples_seen
    train(model, optimizer, rank, range(3))
    optimizer.synchronize()
    return seen, gather_params(model).tolist()


@pytest.mark.subprocess
@both_kinds
@pytest.mark.slow
def test_a_larger_world_goes_on_together(processes, tmp_path, kind, options):
    seen = processes(2).run(saves, kind, options, tmp_path)[0]
    first, *others = processes(4).run(goes_on, kind, options, tmp_path)
    assert first[0] == seen
    assert all(other == first for other in others)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@both_kinds
def test_other_ways_to_take_a_state_apart(tmp_path, kind, options):
    model, optimizer = build(kind, options)
    train(model, optimizer, 0, range(5))
    dcp.async_save({"optimizer": optimizer}, checkpoint_id=tmp_path, no_dist=True).result()
    state = optimizer.state_dict()
    ways = [dict(state), copy.deepcopy(state), tree_map_only(torch.Tensor, torch.clone, state), None]
    own = state.pop("stepkit")
    INNER["adam"](model.parameters()).load_state_dict(state)
    assert "stepkit" not in state["param_groups"][0]
    for way in [*ways, {**state, "stepkit": own}]:
        its_model, its_optimizer = build(kind, options)
        train(its_model, its_optimizer, 0, [0])
        its_optimizer.load_state_dict(way) if way else dcp.load(
            {"optimizer": its_optimizer}, checkpoint_id=tmp_path
        )
        assert its_optimizer.samples_seen == optimizer.samples_seen
    flat = dcp_states.StateDictOptions(flatten_optimizer_state_dict=True)
    state = dcp_states.get_optimizer_state_dict(model, optimizer, options=flat)
    with pytest.warns(UserWarning, match="flatten_optimizer_state_dict"):
        dcp_states.set_optimizer_state_dict(model, optimizer, state, options=flat)


DAMAGES = [
    ("samples_seen", math.nan),
    ("skipped", "no"),
    ("block", None),
    ("block.steps", math.nan),
    ("block.steps", -1),
    ("block.steps", 10**6),
    ("block.length", 0),
    ("block.samples", math.inf),
    ("block.trained", [99]),
    ("block.last_step_with_data", 0.5),
    ("velocities", []),
    ("velocities", {}),
    ("starts", {"0": torch.ones(1)}),
    ("starts.6", torch.tensor([math.nan])),
    ("velocities.6", torch.tensor([math.inf])),
    ("damping", 2),
    ("quantizer", [1]),
    ("quantizer.sizes", 3),
    ("quantizer.residuals", []),
    ("quantizer.bytes_sent", math.inf),
]


@pytest.mark.parametrize(("path", "value"), DAMAGES, ids=str)
def test_a_damaged_state_is_refused_and_changes_nothing(path, value):
    kind, options = KINDS[not path.startswith(("quantizer", "damping"))]
    model, optimizer = build(kind, options)
    train(model, optimizer, 0, range(4))
    state = through_a_file(optimizer.state_dict())
    *above, last = ["stepkit", *path.split(".")]
    place = state
    for key in above:
        place = place[key]
    place[int(last) if last.isdecimal() else last] = value
    train(model, optimizer, 0, range(3))
    before = repr(through_a_file(optimizer.state_dict()))
    with pytest.raises((TypeError, ValueError), match=rf"^{kind.__name__}\.load_state_dict: "):
        optimizer.load_state_dict(state)
    assert repr(through_a_file(optimizer.state_dict())) == before


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@both_kinds
@pytest.mark.parametrize("layout", ["file", "keyed"])
def test_a_state_of_version_2_resumes(kind, options, layout):
    """The file has a run's weights and states after three steps, and its weights after six."""
    saved = torch.load(Path(__file__).parents[1] / "data" / "optimizer_states_v2.pt", weights_only=True)
    weights, states, expected = saved[kind.__name__]
    optimizer = kind(INNER["sgd"]([weight := nn.Parameter(weights)]), **options)
    optimizer.load_state_dict(states[layout])
    for _ in range(3):
        nn.Identity()(weight)
        weight.grad = weight.detach() - torch.arange(5.0)
        optimizer.step(samples=8)
    torch.testing.assert_close(weight.detach(), expected)


@both_kinds
def test_train_and_eval_are_passed_on_if_there_are_any(kind, options):
    class Switching(torch.optim.SGD):
        def train(self):
            return "training"

        def eval(self):
            return "evaluating"

    optimizer = kind(Switching(Model().parameters()), **options)
    assert (optimizer.train(), optimizer.eval()) == ("training", "evaluating")
    assert not hasattr(build(kind, options)[1], "train")


def test_a_merge_reaches_autocasts_copies_of_the_weights():
    model = Model()
    optimizer = BlockMomentumOptimizer(INNER["plain"](model.parameters()), 1000, block_lr=5)
    train(model, optimizer, 0, range(3))
    with torch.autocast("cpu"):
        before = model(batch(0, 0))
        optimizer.synchronize()
        inside = model(batch(0, 0))
    with torch.autocast("cpu"):
        assert before != inside == model(batch(0, 0))
