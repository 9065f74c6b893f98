"""Saving and loading AdamW's state."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from adamw_runs import TYPES, assert_same, flat, parameters, snapshot, train

from stepkit.torch import EMA, AdamW

widths = pytest.mark.parametrize("bits", [32, 8])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)


@widths
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("saved_format", [torch.contiguous_format, torch.channels_last])
def test_a_resume_is_bit_for_bit(device, saved_format, dtype, bits):
    def build(memory_format, seed):
        weights = parameters(device, dtype, [(), (0,), (130,), (3, 4, 5, 6)], seed)
        weights[-1].data = weights[-1].data.contiguous(memory_format=memory_format)
        return weights, AdamW(weights, 0.1 + seed, max_norm=1, ema=EMA(weights, warmup=True), state_bits=bits)

    weights, unbroken = build(saved_format, 0)
    train(unbroken, range(3))
    saved = through_a_file([[p.detach() for p in weights], unbroken.state_dict(), unbroken.ema.state_dict()])
    train(unbroken, range(3, 5))
    # 8-bit blocks keep their order, even in a model with another layout.
    weights, resumed = build(torch.contiguous_format if bits == 8 else saved_format, 1)
    with torch.no_grad():
        torch._foreach_copy_(weights, [each.to(device) for each in saved[0]])
    resumed.load_state_dict(saved[1])
    resumed.ema.load_state_dict(saved[2])
    train(resumed, range(3, 5))
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize("kinds", [(AdamW, torch.optim.AdamW), (torch.optim.AdamW, AdamW)])
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_pytorch_s_state_loads_and_it_loads_ours(kinds, dtype):
    unbroken, weights = parameters(dtype=dtype), parameters(dtype=dtype)
    train(torch.optim.AdamW(unbroken, 0.1, (0.8, 0.9)), range(9))
    optimizer = kinds[0](weights, 0.1, (0.8, 0.9))
    for turn in range(3):
        train(optimizer, range(3 * turn, 3 * turn + 3))
        state, optimizer = through_a_file(optimizer.state_dict()), kinds[1 - turn % 2](weights)
        optimizer.load_state_dict(state)
    assert (flat(weights) - flat(unbroken)).abs().max() < (1e-5 if dtype is torch.float32 else 0.07)


def test_a_state_loads_at_the_other_width(device):
    weights = parameters(device)
    weights[-2].data = weights[-2].data.contiguous(memory_format=torch.channels_last)
    start, exact = copy.deepcopy(weights), AdamW(weights, 0.1)
    train(exact, range(5))
    others = copy.deepcopy(weights)
    narrow, wide = AdamW(others, state_bits=8), AdamW(start)
    narrow.load_state_dict(through_a_file(exact.state_dict()))
    wide.load_state_dict(through_a_file(narrow.state_dict()))
    for name, tolerance in ("exp_avg", 0.01), ("exp_avg_sq", 0.02):
        found, expected = (flat(own[name] for own in each.state.values()) for each in (wide, exact))
        assert 0 < (found - expected).norm() < tolerance * expected.norm()
    before = flat(weights)
    for optimizer in exact, narrow:
        train(optimizer, range(5, 7))
    assert (flat(others) - flat(weights)).norm() < 0.02 * (flat(weights) - before).norm()


def test_a_second_moment_that_overflowed_in_pytorch_gives_no_nan():
    stock = torch.optim.AdamW(weights := parameters(shapes=[(4,)]))
    weights[0].grad = torch.tensor([1e30, 1, 0, -1])
    stock.step()
    assert stock.state[weights[0]]["exp_avg_sq"][0].isinf()
    for bits in 32, 8:
        optimizer = AdamW(weights, state_bits=bits)
        optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
        assert train(optimizer, range(2))[0].isfinite().all()


def entry(name, change):
    def spoil(state):
        state["state"][1][name] = change(state["state"][1][name])

    return spoil


def setting(**values):
    return lambda state: state["param_groups"][0].update(values)


@pytest.mark.parametrize(
    ("bits", "spoil", "message"),
    [
        (32, setting(stepkit_adamw_version=2), "format version 2"),
        (32, setting(params=[0]), r"groups have \[1\] parameters; expected \[2\]"),
        (32, setting(differentiable=True), "differentiable is set"),
        (32, setting(decoupled_weight_decay=False), "settings of Adam"),
        (32, setting(lr=float("nan")), "lr is nan"),
        (32, lambda state: state["param_groups"][0].pop("betas"), "not from an AdamW"),
        (32, lambda state: state.pop("state"), "damaged"),
        (32, lambda state: state["state"][1].pop("exp_avg"), "damaged"),
        (32, entry("exp_avg", lambda t: t[1:]), "parameter 1 has exp_avg of shape"),
        (32, entry("exp_avg", lambda t: t * math.nan), "not a number"),
        (32, entry("exp_avg_sq", torch.neg), "negative"),
        (32, entry("correction", torch.Tensor.tolist), "not a dense tensor"),
        (32, entry("step", torch.neg), "step is -1"),
        (8, entry("exp_avg_codes", torch.Tensor.float), "expected torch.int8"),
        (8, entry("block_scales", lambda t: t[1:]), "block_scales of shape"),
        (8, entry("block_scales", torch.neg), "not any that stepkit writes"),
        (8, entry("block_order", lambda _: 5), "do not fit the shape"),
        (8, entry("block_sharding", lambda _: 512), "another sharding"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(bits, spoil, message):
    optimizer = AdamW(parameters(dtype=torch.bfloat16, shapes=[(5,), (20, 9)]), state_bits=bits)
    train(optimizer, [0])
    spoil(state := through_a_file(optimizer.state_dict()))
    train(optimizer, [1])
    before, settings = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=f"AdamW.load_state_dict: .*{message}"):
        optimizer.load_state_dict(state)
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == settings


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_alike(duplicate):
    weights = parameters(dtype=torch.bfloat16)
    optimizer = AdamW(weights, 0.1, max_norm=1, ema=EMA(weights), state_bits=8)
    train(optimizer, [0])
    other = duplicate(optimizer)
    for each in optimizer, other:
        train(each, [1])
    assert_same(snapshot(other), snapshot(optimizer))


@widths
def test_the_stored_version_1_still_means_the_same(bits):
    """The file has both widths' states after steps 0 to 2 of this run."""
    weights = parameters(dtype=torch.bfloat16, shapes=[(5,), (20, 9)])
    exact = AdamW(weights, 0.1)
    train(exact, range(3))
    stored = torch.load(Path(__file__).parents[1] / "data/adamw_states_v1.pt", weights_only=True)[bits]
    loaded = AdamW(weights)
    loaded.load_state_dict(stored)
    assert (loaded.param_groups[0]["lr"], loaded.state[weights[1]]["step"]) == (0.1, 3)
    assert_same(loaded.state[weights[1]]["correction"], stored["state"][1]["correction"])
    for name in "exp_avg", "exp_avg_sq":
        found, expected = (flat(own[name] for own in each.state.values()) for each in (loaded, exact))
        assert (found - expected).norm() < (0.05 if bits == 8 else 1e-6) * expected.norm()
