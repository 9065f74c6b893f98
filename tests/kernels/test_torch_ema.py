import copy
import io
from pathlib import Path

import pytest
import torch
from samples import FLOATS, name, same_bits, wide
from torch import nn

from stepkit.torch import EMA


def make_model(device, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Linear(3, 2)).to(
        device, dtype, memory_format=torch.channels_last
    )
    model[0].bias.requires_grad_(False)
    return model


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


@torch.no_grad()
def drift(model):
    for p in model.parameters():
        p.add_(torch.randn_like(p))


def averages(ema):
    return ema.state_dict()["averages"]


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_averages_follow_the_float64_recurrence(device, dtype):
    model = make_model(device, dtype)
    ema, expected = EMA(model, 0.9), [wide(p) for p in trainable(model)]
    for decay in (None, 0.5, None, 1, None):
        drift(model)
        ema.update(decay)
        kept = 0.9 if decay is None else decay
        expected = [
            kept * old + (1 - kept) * wide(p) for old, p in zip(expected, trainable(model), strict=True)
        ]
    assert {a.dtype for a in averages(ema)} == {torch.promote_types(dtype, torch.float32)}
    torch.testing.assert_close([wide(a) for a in averages(ema)], expected, rtol=0, atol=2e-6)


def test_a_bfloat16_weight_does_not_stall_the_average(device):
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16, device=device))
    ema = EMA([weight, weight])
    weight.data.fill_(2)
    for _ in range(1000):
        ema.update()
    assert averages(ema)[0].item() == pytest.approx(2 - 0.999**1000, abs=1e-4)


@pytest.mark.parametrize("state_device", [None, "cpu"])
def test_applied_swaps_in_and_restores_exactly_even_after_an_error(device, state_device):
    model = make_model(device, torch.bfloat16)
    start, ema = copy.deepcopy(model), EMA(model, device=state_device)
    drift(model)
    before = copy.deepcopy(model)

    def validate():
        with ema.applied():
            assert all(map(same_bits, trainable(model), trainable(start)))
            assert same_bits(model[0].bias, before[0].bias)
            with ema.applied(discard_writes=True):
                drift(model[1])
            ema.update()

    with pytest.raises(RuntimeError, match=r"EMA\.update: the model holds the averages"):
        validate()
    assert all(map(same_bits, model.parameters(), before.parameters()))
    ema.update(0)
    assert all(map(same_bits, averages(ema), [p.float() for p in trainable(model)]))


def test_copy_to_converts_and_takes_a_frozen_copy_of_the_model(device):
    model = make_model(device)
    ema, expected = EMA(model), [p.detach().clone() for p in trainable(model)]
    drift(model)
    frozen = copy.deepcopy(model).half().requires_grad_(False)
    ema.copy_to(frozen)
    assert all(map(same_bits, [frozen[0].weight, *frozen[1].parameters()], [e.half() for e in expected]))
    assert same_bits(frozen[0].bias, model[0].bias.half())
    for targets in (None, model.parameters(), trainable(model)):
        drift(model)
        ema.copy_to(targets)
        assert all(map(same_bits, trainable(model), expected))
    with pytest.raises(ValueError, match="got 2 parameters, but this EMA averages 3"):
        ema.copy_to(model[1])


def test_a_resumed_average_equals_the_unbroken_one(device):
    model = make_model(device)
    ema = EMA(model, 0.7)
    drift(model)
    ema.update()
    saved = io.BytesIO()
    torch.save(ema.state_dict(), saved)
    resumed = EMA(model)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), map_location="cpu", weights_only=True))
    resumed.load_state_dict(resumed.state_dict())
    drift(model)
    ema.update()
    resumed.update()
    assert all(map(same_bits, averages(resumed), averages(ema)))


def test_state_format_1_loads():
    ema = EMA(nn.Linear(2, 1))
    ema.load_state_dict(torch.load(Path(__file__).parents[1] / "data" / "ema_state_v1.pt", weights_only=True))
    assert (ema.decay, [a.tolist() for a in averages(ema)]) == (0.75, [[[1.5, -2]], [0.25]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: {**s, "version": 3}, ValueError, "format version 3"),
        (lambda s: {"decay": 0.5, "shadow_params": []}, ValueError, "has no 'version'"),
        (lambda s: {**s, "decay": 2}, ValueError, "decay is 2"),
        (lambda s: {**s, "averages": s["averages"][:2]}, ValueError, "got 2 averages"),
        (
            lambda s: {**s, "averages": [*s["averages"][:2], torch.ones(1)]},
            ValueError,
            r"\[2\] has shape \(1,\)",
        ),
        (lambda s: {**s, "averages": [*s["averages"][:2], None]}, TypeError, "not a list of tensors"),
        (lambda s: {**s, "averages": [*s["averages"][:2], torch.ones(2, device="meta")]}, TypeError, "meta"),
        (lambda s: {**s, "averages": [*s["averages"][:2], torch.ones(2).to_sparse()]}, TypeError, "sparse"),
        (lambda s: {**s, "averages": [*s["averages"][:2], torch.arange(2)]}, TypeError, "int64"),
        (lambda s: [s], TypeError, "state is of type list"),
    ],
)
def test_a_bad_state_changes_nothing(change, error, message):
    model = make_model("cpu")
    ema = EMA(model)
    before = copy.deepcopy(ema.state_dict())
    drift(model)
    with pytest.raises(error, match=message):
        ema.load_state_dict(change(EMA(model, 0.5).state_dict()))
    torch.testing.assert_close(ema.state_dict(), before, rtol=0, atol=0)


def test_bad_arguments():
    model = make_model("cpu")
    with pytest.raises(ValueError, match=r"EMA: decay is 1\.5; expected a number from 0 to 1"):
        EMA(model, 1.5)
    with pytest.raises(ValueError, match=r"EMA\.update: decay is nan"):
        EMA(model).update(float("nan"))
    with pytest.raises(ValueError, match="none of the 4 parameters requires a gradient"):
        EMA(model.requires_grad_(False))


def test_weights_that_share_memory():
    first = nn.Parameter(torch.zeros(2, 2))
    second = nn.Parameter(first.data.t())
    ema = EMA([first, second], 0.5)
    first.data.copy_(torch.tensor([[2, 4], [6, 8]]))
    ema.update()
    with ema.applied():
        assert first.tolist() == [[1, 2], [3, 4]]
    assert second.tolist() == [[2, 6], [4, 8]]


def trained_line(device):
    """Its averages are 1 and its weights 5."""
    model = nn.Linear(2, 1, device=device)
    model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    ema = EMA(model)
    for p in model.parameters():
        p.data.fill_(5)
    return model, ema


def values(tensors):
    return [value for tensor in tensors for value in tensor.flatten().tolist()]


WRITES = {
    "in place": lambda model: model.weight.detach().mul_(2),
    "through data": lambda model: model.weight.data[0, 1].zero_(),
    "new data": lambda model: setattr(model.weight, "data", model.weight.data * 2),
    "new parameter": lambda model: setattr(model, "weight", nn.Parameter(model.weight.data * 2)),
    "beside a load": lambda model: (model.weight.data.mul_(2), model.load_state_dict({}, strict=False)),
}


@pytest.mark.parametrize("way", WRITES)
def test_a_write_to_applied_averages_is_undone_and_raises(device, way):
    model, ema = trained_line(device)
    with pytest.raises(RuntimeError, match="weight was written while the model held"), ema.applied():
        WRITES[way](model)
    with ema.applied(discard_writes=True):
        WRITES[way](model)
    assert (values(model.parameters()), values(averages(ema))) == ([5, 5, 5], [1, 1, 1])


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_inside_applied_stays_and_averages_that_it_leaves_do_not(device, assign):
    model, ema = trained_line(device)
    with ema.applied(), ema.applied():
        model.load_state_dict({**model.state_dict(), "bias": torch.zeros(1, device=device)}, assign=assign)
    assert (values(model.parameters()), values(averages(ema))) == ([5, 5, 0], [1, 1, 1])


def test_an_export_inside_applied_stays(device):
    model, ema = trained_line(device)
    with ema.applied(), ema.applied():
        ema.copy_to()
    assert values(model.parameters()) == [1, 1, 1]


def test_casts_nans_and_new_averages_are_no_writes(device):
    model, ema = trained_line(device)
    averages(ema)[0].copy_(torch.tensor([[torch.nan, 0.1]]))
    with ema.applied():
        ema.load_state_dict(EMA(trained_line(device)[0]).state_dict())
        model.bfloat16()
    assert values([*model.parameters(), *averages(ema)]) == [5] * 6


def test_an_embedding_may_rescale_its_applied_averages():
    ema = EMA(model := nn.Embedding(3, 4, max_norm=0.1))
    before = model.weight.detach().clone()
    with ema.applied():
        model(torch.arange(3))
    assert same_bits(model.weight, before)
