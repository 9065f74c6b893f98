"""Code that reads or edits an optimizer's state does to AdamW what it does to PyTorch's, run in float64."""

import copy
import io

import pytest
import torch
from adamw_runs import TYPES, assert_same, flat, parameters, snapshot, train
from torch import nn

from stepkit.torch import AdamW

widths = pytest.mark.parametrize("bits", [32, 8])
MOMENTS = "exp_avg", "exp_avg_sq"


def state_bytes(optimizer):
    return sum(t.nbytes for own in optimizer.state.values() for t in own.values() if torch.is_tensor(t))


@widths
@pytest.mark.parametrize("dtype", TYPES)
def test_a_reset_of_the_moments(device, dtype, bits):
    p = nn.Parameter(torch.zeros(200, dtype=dtype, device=device))
    optimizer = AdamW([p], 0.01, weight_decay=0, state_bits=bits)
    p.grad = torch.ones_like(p)
    for _ in range(20):
        optimizer.step()
    for name in MOMENTS:
        optimizer.state[p][name] = torch.zeros_like(p)
    p.data.zero_()
    p.grad = -p.grad
    optimizer.step()
    assert p.tolist() == pytest.approx(
        [0.01 * 0.1 / (1 - 0.9**21) / (0.001 / (1 - 0.999**21)) ** 0.5] * 200, 0.01
    )


def each_moment(change):
    return lambda optimizer, p: [change(optimizer.state[p], name, p) for name in MOMENTS]


def each_tensor(change):
    def edit(optimizer, p):
        own = optimizer.state[p]
        own.update({name: change(value) for name, value in own.items() if torch.is_tensor(value)})

    return edit


def prune_apart(own, name, p):
    own[name].mul_(torch.arange(p.numel()).view(p.shape) % (2 if name == "exp_avg" else 3) > 0)


def keep_rows(optimizer, p):
    own = optimizer.state.pop(p)
    for name in MOMENTS:
        own[name] = own[name][::2]
    optimizer.param_groups[0]["params"][0] = smaller = nn.Parameter(p.detach()[::2].clone())
    optimizer.state[smaller] = own


def add_rows(optimizer, p):
    own = optimizer.state[p]
    for name in MOMENTS:
        own[name] = torch.cat([own[name], torch.zeros_like(p[:2])])
    p.grad, p.data = None, torch.cat([p.data, p.data[:2]])


def rebuild(optimizer, p):
    own = optimizer.state[p]
    optimizer.state[p] = {"step": torch.tensor(3), **{name: own.get(name).clone() for name in MOMENTS}}


def edit_a_saved_state(optimizer, p):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] = torch.zeros_like(p)
    optimizer.load_state_dict(saved)


@torch.inference_mode()
def replace_in_inference_mode(optimizer, p):
    for name in "step", *MOMENTS:
        optimizer.state[p][name] = optimizer.state[p][name] * 2


def delete_by_name(optimizer, p):
    for name in "step", *MOMENTS:
        del optimizer.state[p][name]


EDITS = {
    "replaced": each_moment(lambda own, name, p: own.update({name: torch.zeros_like(p)})),
    "one replaced": lambda optimizer, p: optimizer.state[p].update(exp_avg=torch.zeros_like(p)),
    "zeroed": each_moment(lambda own, name, p: name in own and own[name].zero_()),
    "scaled": each_moment(lambda own, name, p: own[name].data.mul_(0.25)),
    "data replaced": each_moment(lambda own, name, p: setattr(own[name], "data", own[name] * 0.25)),
    "popped": each_moment(lambda own, name, p: own.setdefault(name, own.pop(name) * 4)),
    "pruned": each_moment(prune_apart),
    "all zeroed": each_tensor(torch.Tensor.zero_),
    "all zeros": each_tensor(torch.zeros_like),
    "all widened": each_tensor(torch.Tensor.double),
    "all contiguous": each_tensor(torch.Tensor.contiguous),
    "step reset": lambda optimizer, p: optimizer.state[p].update(step=torch.tensor(0)),
    "cleared": lambda optimizer, p: optimizer.state[p].clear(),
    "all cleared": lambda optimizer, p: optimizer.state.clear(),
    "copied": lambda optimizer, p: optimizer.state.update({p: dict(optimizer.state[p])}),
    "deleted": delete_by_name,
    "fewer rows": keep_rows,
    "more rows": add_rows,
    "rebuilt": rebuild,
    "saved": edit_a_saved_state,
    "inference": replace_in_inference_mode,
}


@widths
@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_does_what_it_does_in_pytorch(name, dtype, bits):
    moves = []
    for kind, options, its_dtype in (
        (torch.optim.AdamW, {}, torch.float64),
        (AdamW, {"state_bits": bits}, dtype),
    ):
        p = nn.Parameter(torch.zeros(50, 6, dtype=its_dtype).t())
        optimizer = kind([p], 0.01, eps=1e-2, **options)
        train(optimizer, range(10))
        EDITS[name](optimizer, p)
        (p,) = train(optimizer, [])
        p.data.zero_()
        with torch.inference_mode(name == "inference" and kind is not AdamW):
            train(optimizer, range(10, 13))
        moves.append(flat([p]))
    share = 0.004 if bits == 32 else 0.04 if name == "pruned" else 0.025  # pruning widens a block's range
    assert (moves[1] - moves[0]).norm() < share * moves[0].norm()
    train(fresh := AdamW([p], state_bits=bits), [0])
    assert state_bytes(optimizer) == state_bytes(fresh)
    fresh.load_state_dict(optimizer.state_dict())


@widths
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_reading_changes_nothing(device, dtype, bits):
    read, unread, wide = (AdamW(parameters(device, dtype), state_bits=each) for each in (bits, bits, 32))
    for step in range(4):
        for optimizer in read, unread, wide:
            train(optimizer, [step])
        kept = [own["exp_avg"] for own in read.state.values()]
        exact = flat(own["exp_avg"] for own in wide.state.values())
        assert (flat(kept) - exact).norm() < 0.03 * exact.norm()
        if step % 2:
            assert_same(snapshot(read), snapshot(unread))
            torch.save(list(read.state.values()), file := io.BytesIO())
            assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) == len(kept)
    del kept
    train(read, [4])
    assert state_bytes(read) == state_bytes(unread)
    assert not any(getattr(own, "held", ()) for own in read.state.values())


@widths
@pytest.mark.parametrize("alias", [lambda t: t, lambda t: t.data, lambda t: t[:]])
def test_a_moment_that_the_program_keeps_stays_the_state(alias, bits):
    optimizer = AdamW(parameters(shapes=[(300,)]), weight_decay=0, state_bits=bits)
    (p,) = train(optimizer, [0])
    kept = alias(optimizer.state[p]["exp_avg"])
    first = kept.clone()
    train(optimizer, [1])
    torch.testing.assert_close(kept, first.lerp(p.grad, 0.1), atol=2e-3, rtol=0)
    for reset in kept.zero_, lambda: each_tensor(torch.Tensor.zero_)(optimizer, p):
        train(optimizer, [2])
        reset()
        before = p.detach().clone()
        p.grad.zero_()
        optimizer.step()
        assert torch.equal(p, before)


@widths
def test_an_edit_is_saved_and_so_are_the_program_s_own_entries(bits):
    optimizer = AdamW(parameters(dtype=torch.bfloat16, shapes=[(6, 50)]), state_bits=bits)
    (p,) = train(optimizer, [0])
    keys = list(optimizer.state_dict()["state"][0])
    keep_rows(optimizer, p)
    (p,) = train(optimizer, [])
    optimizer.state[p]["exp_avg"].fill_(0.5)
    optimizer.state[p]["resets"] = 1
    saved = optimizer.state_dict()
    assert sorted(saved["state"][0]) == sorted([*keys, "resets"])
    (loaded := AdamW([p])).load_state_dict(saved)
    assert loaded.state[p]["exp_avg"].mean().item() == pytest.approx(0.5, rel=0.02)
    assert loaded.state[p]["resets"] == 1


@widths
def test_a_moment_of_another_shape_is_refused_and_can_be_put_right(bits):
    optimizer = AdamW(parameters(shapes=[(5,), (4,)]), state_bits=bits)
    before = flat(weights := train(optimizer, [0]))
    optimizer.state[weights[1]]["exp_avg"] = torch.zeros(3)
    with pytest.raises(
        ValueError, match=r"parameter 1 of group 0: .*exp_avg has shape \(3,\), but its weight"
    ):
        optimizer.step()
    assert torch.equal(flat(weights), before)
    optimizer.state[weights[1]]["exp_avg"] = torch.zeros(4)
    optimizer.step()
    assert optimizer.state[weights[1]]["step"] == 2


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_a_weight_that_is_overwritten_goes_on_from_its_new_value(dtype):
    """An old correction is relative to the new weight, so it is no more than that weight's own rounding."""
    optimizer = AdamW(parameters(dtype=dtype, shapes=[(300,)]), 1e-3, (0, 0), weight_decay=0)
    (p,) = train(optimizer, range(3))
    p.data.copy_(start := torch.logspace(-3, 1, 300).to(dtype))
    p.grad = torch.ones_like(p) * (torch.arange(300) % 2)
    optimizer.step()
    assert torch.equal(p[::2], start[::2])
    exact = start.double() - 1e-3 * p.grad.double()
    assert ((p - exact).abs() <= torch.finfo(dtype).eps * start).all()
