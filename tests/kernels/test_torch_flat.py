import pytest
import torch
from samples import same_bits
from torch import nn

from stepkit.torch import AdamW, all_reduce_grads, gather_grads, gather_params, scatter_grads, scatter_params


@pytest.fixture
def model(device):
    """Trainable: a channels_last weight with a gradient, its bias without one, and a tied weight with one."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Conv2d(2, 3, 2), nn.Linear(2, 2), nn.Linear(2, 2, bias=False)])
    model.to(device, memory_format=torch.channels_last)
    model[1].bias.requires_grad_(False)
    model[2].weight = model[1].weight
    for weight in (model[0].weight, model[1].weight):
        weight.grad = torch.randn_like(weight)
    return model


def test_gather_grads_zeroes_the_missing_and_leaves_out_the_frozen_and_tied(model):
    conv, linear, _ = model
    expected = torch.cat(
        [conv.weight.grad.reshape(-1), torch.zeros_like(conv.bias), linear.weight.grad.view(-1)]
    )
    assert same_bits(gather_grads(model), expected)
    out = torch.full_like(expected, 9, dtype=torch.bfloat16)
    assert gather_grads([*model.parameters(), linear.weight], out, scale=0.5) is out
    assert same_bits(out, (expected / 2).bfloat16())
    assert same_bits(gather_grads(model, expected.repeat(2)[::2]), expected)
    assert gather_grads(model, dtype=torch.float64).dtype == torch.float64
    assert conv.bias.grad is None


def test_gather_grads_before_any_backward(model):
    model.half().zero_grad()
    assert same_bits(gather_grads(model), torch.zeros(31, dtype=torch.float16))
    assert same_bits(gather_grads(model.requires_grad_(False)), torch.zeros(0))


def test_scatter_grads_allocates_with_the_parameters_strides(model, device):
    conv, linear, _ = model
    conv.weight.grad, kept = None, linear.weight.grad
    flat = torch.arange(31.0, device=device)
    scatter_grads(model, flat.half(), scale=2)
    assert conv.weight.grad.stride() == conv.weight.stride() != conv.weight.contiguous().stride()
    assert linear.weight.grad is kept
    assert linear.bias.grad is None
    assert torch.equal(torch.cat([conv.weight.grad.reshape(-1), conv.bias.grad, kept.view(-1)]), 2 * flat)


def test_scatter_grads_can_skip_the_missing(model, device):
    scatter_grads(model, torch.arange(31.0, device=device), missing="skip")
    assert model[0].bias.grad is None
    assert model[1].weight.grad.tolist() == [[27, 28], [29, 30]]


def test_a_refused_scatter_allocates_nothing(model, device):
    with pytest.raises(ValueError, match="scatter_grads: flat has 30 elements, but the 3 arrays need 31"):
        scatter_grads(model, torch.zeros(30, device=device))
    with pytest.raises(ValueError, match="missing is 'zero'"):
        scatter_grads(model, torch.zeros(31, device=device), missing="zero")
    assert model[0].bias.grad is None


def test_sparse_gradients_travel_dense(device):
    embedding = nn.Embedding(3, 1, sparse=True, device=device)
    embedding(torch.tensor([2, 0, 2], device=device)).sum().backward()
    flat = gather_grads(embedding)
    assert flat.tolist() == [1, 0, 2]
    scatter_grads(embedding, flat + 1, missing="skip")
    assert embedding.weight.grad.tolist() == [[2], [1], [3]]


def test_scatter_grads_separates_gradients_that_share_memory(device):
    a, b = (nn.Parameter(torch.zeros(2, device=device)) for _ in range(2))
    a.grad = b.grad = torch.zeros(2, device=device)
    scatter_grads([a, b], torch.arange(4.0, device=device))
    assert (a.grad.tolist(), b.grad.tolist()) == ([0, 1], [2, 3])


def test_parameters_round_trip_frozen_ones_included(model):
    flat = gather_params(model)
    assert not flat.requires_grad
    assert same_bits(flat, torch.cat([p.reshape(-1) for p in model.parameters()]))
    addresses = [p.data_ptr() for p in model.parameters()]
    scatter_params(model, gather_params(model, dtype="float64") + 1)
    assert same_bits(torch.cat([p.reshape(-1) for p in model.parameters()]), flat + 1)
    assert [p.data_ptr() for p in model.parameters()] == addresses


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_in_place_of_parameters_get_a_warning(create_graph):
    weight = nn.Parameter(torch.ones(3))
    (grad,) = torch.autograd.grad(weight.square().sum(), weight, create_graph=create_graph)
    for call in (
        gather_grads,
        all_reduce_grads,
        lambda given: scatter_grads(given, torch.ones(3 * create_graph), missing="skip"),
    ):
        for given in [grad], iter([grad]), grad:
            with pytest.warns(UserWarning) as found:  # noqa: PT030, PyTorch warns of a non-leaf's grad too
                call(given)
            assert "Pass the parameters and not their gradients" in str(found[0].message)
            assert found[0].filename == __file__
    assert not len(gather_grads(nn.Linear(1, 1).requires_grad_(False)))


def test_an_adamw_of_gradients_gets_a_warning():
    with pytest.warns(UserWarning, match="Pass the parameters and not their gradients") as found:
        AdamW([torch.ones(3)]).step()
    assert found[0].filename == __file__
    AdamW([nn.Parameter(torch.ones(3))]).step()
