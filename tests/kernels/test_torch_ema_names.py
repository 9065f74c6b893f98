"""An EMA that is given a module follows its parameters by name."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from stepkit.torch import EMA, AdamW, gather_params, scatter_params


def layers(*values, frozen=()):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in values))
    for index, (layer, value) in enumerate(zip(model, values, strict=True)):
        layer.weight.requires_grad_(index not in frozen).data.fill_(value)
    return model


def averaged(ema):
    return [value.item() for value in ema.model_state_dict().values()]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_replaced_parameters_are_followed_and_tensors_are_kept():
    model = layers(0, 0)
    by_name, by_tensor = EMA(model, 0.5), EMA(model.parameters(), 0.5)
    model.load_state_dict(layers(4, 8).state_dict(), assign=True)
    by_name.update()
    by_tensor.update()
    assert averaged(by_name) == [2, 4]
    assert [each.item() for each in by_tensor.state_dict()["averages"]] == [0, 0]
    with pytest.raises(TypeError, match="was given tensors"):
        by_tensor.model_state_dict()


def test_layers_that_are_unfrozen_frozen_renamed_or_resized():
    ema = EMA(model := layers(0, 0, frozen=[1]), 0.5)
    scatter_params(model, torch.tensor([4.0, 4.0]))
    model.requires_grad_(True)
    ema.update()
    model[0].requires_grad_(False)
    model.insert(0, layers(7)[0])
    scatter_params(model, torch.tensor([7.0, 8.0, 8.0]))
    ema.update()
    assert averaged(ema) == [7, 5, 6]
    model[2] = nn.Linear(1, 2, bias=False)
    with pytest.warns(UserWarning, match=r"2\.weight has another shape"):
        ema.update()
    assert torch.equal(ema.model_state_dict()["2.weight"], model[2].weight)


@pytest.mark.parametrize("fused", [False, True])
def test_a_weight_that_is_resized_in_place_starts_again(fused):
    """transformers resizes its embeddings in this way."""
    ema = EMA(model := layers(0), 0.5)
    model[0].weight.data, model[0].weight.grad = torch.full((2, 1), 3.0), torch.ones(2, 1)
    with pytest.warns(UserWarning, match="another shape"):
        AdamW(model.parameters(), 1, weight_decay=0, ema=ema).step() if fused else ema.update()
    torch.testing.assert_close(ema.model_state_dict()["0.weight"], torch.full((2, 1), 3 - fused / 2))


def test_a_weight_that_is_emptied_for_a_while_keeps_its_average():
    ema = EMA(model := layers(0), 0.5)
    model[0].weight.data = torch.empty(0)
    with pytest.raises(ValueError, match="shape"):
        ema.update()
    model[0].weight.data = torch.full((1, 1), 4.0)
    ema.update()
    assert averaged(ema) == [2]


def test_an_ema_whose_parameters_have_all_been_removed():
    """As after an adapter is merged into a frozen model."""
    ema = EMA(model := layers(1, 2, frozen=[0]))
    del model[1]
    ema.update()
    ema.load_state_dict(through_a_file(ema.state_dict()))
    with ema.applied():
        assert averaged(ema) == [1]


def test_a_state_dict_method_that_takes_no_arguments():
    ema = EMA(model := layers(1, 2))
    model.state_dict = lambda: {"head": nn.Module.state_dict(model)["1.weight"]}
    scatter_params(model, torch.zeros(2))
    assert (averaged(ema), gather_params(model).tolist()) == ([2], [0, 0])


@pytest.mark.parametrize("has_gradients", [False, True])
def test_pruning_after_an_evaluation_goes_by_the_trained_weights(has_gradients):
    layer = prune.identity(nn.Linear(2, 1, bias=False), "weight")
    scatter_params(layer, torch.tensor([1.0, 2.0]))
    ema = EMA(layer)
    scatter_params(layer, torch.tensor([4.0, 3.0]))
    with ema.applied(), torch.set_grad_enabled(has_gradients):
        layer(torch.ones(2))
    assert prune.l1_unstructured(layer, "weight", 1).weight.tolist() == [[4, 0]]


def test_a_model_that_is_built_on_the_meta_device_and_then_widened():
    ema = EMA(model := layers(0).to("meta"), 0.5)
    model.to_empty(device="cpu")[0].weight.data.fill_(2)
    ema.update()
    model.double()[0].weight.data.fill_(2 + 2**-40)
    ema.update()
    assert averaged(ema) == [2 + 2**-41]


def test_a_state_is_matched_by_name_or_else_by_position():
    state = through_a_file(EMA(layers(1, 2, 3, frozen=[0])).state_dict())
    (ema := EMA(layers(7, 8, 9, frozen=[2]))).load_state_dict(state)
    assert averaged(ema) == [7, 2, 3]
    ema.copy_to(other := layers(0, 0, 0, frozen=[1]))
    assert gather_params(other).tolist() == [7, 2, 3]
    (ema := EMA(nn.Sequential(layers(0, 0)))).load_state_dict(state)
    assert averaged(ema) == [2, 3]
    with pytest.warns(UserWarning, match="matched by position"):
        EMA(layers(0, 0)).load_state_dict(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_average_that_a_distributed_checkpoint_leaves_out_is_reported(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"ema": EMA(layers(1, 2, 3))}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match=r"0\.weight was not loaded"):
        dcp.load({"ema": (ema := EMA(layers(7, 8, 9, frozen=[0])))}, checkpoint_id=tmp_path)
    assert averaged(ema) == [7, 2, 3]


def test_warmup_caps_the_decay_and_resumes():
    ema, expected = EMA(model := layers(0), 0.3, warmup=True), 0
    for count in range(6):
        model[0].weight.data.fill_(count + 1)
        state, ema = through_a_file(ema.state_dict()), EMA(model)
        ema.load_state_dict(state)
        ema.update()
        decay = min(0.3, (1 + count) / (10 + count))
        expected = decay * expected + (1 - decay) * (count + 1)
        assert averaged(ema) == [pytest.approx(expected)]


@pytest.mark.parametrize("give", [lambda model: model, nn.Module.parameters], ids=["module", "tensors"])
def test_a_state_dict_from_inside_keeps_the_averages_and_the_ties(give):
    model = layers(1, 1)
    model[1].weight = model[0].weight
    ema, before = EMA(give(model)), model.state_dict()
    model[0].weight.data.fill_(5)
    with ema.applied():
        inside, twin = model.state_dict(), copy.deepcopy(model)
    assert [value.item() for value in (*inside.values(), *before.values(), twin[0].weight)] == [1, 1, 5, 5, 1]
    assert inside["0.weight"].data_ptr() == inside["1.weight"].data_ptr()
    assert model.state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()


def test_model_state_dict_has_buffers_and_the_models_types_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    ema, start = EMA(model), copy.deepcopy(model)
    scatter_params(model, 2 * gather_params(model))
    loss = model(torch.randn(3, 2, dtype=torch.bfloat16)).sum()
    expected = {**model.state_dict(), **{name: p.detach() for name, p in start.named_parameters()}}
    torch.testing.assert_close(dict(ema.model_state_dict()), expected, rtol=0, atol=0)
    loss.backward()
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({"0.bias": -state["0.bias"]}))
    assert torch.equal(ema.model_state_dict()["0.bias"], -start[0].bias)


@pytest.mark.parametrize("cache", [lambda: torch.autocast("cpu"), parametrize.cached])
def test_writes_reach_the_copies_that_pytorch_caches(cache):
    model = layers(1, 1)
    parametrizations.weight_norm(model[1])
    ema, one = EMA(model), torch.ones(1, 1)
    scatter_params(model, torch.full((3,), 2.0))
    with cache():
        found = [model(one).item()]
        with ema.applied():
            found.append(model(one).item())
        found.append(model(one).item())
        ema.copy_to()
        found.append(model(one).item())
        scatter_params(model, torch.full((3,), 3.0))
        assert [*found, model(one).item()] == [4, 1, 4, 1, 9]


@pytest.mark.parametrize("layout", ["file", "keyed"])
def test_state_format_2_loads(layout):
    states = torch.load(Path(__file__).parents[1] / "data" / "ema_state_v2.pt", weights_only=True)
    (ema := EMA(layers(0, 0, 0))).load_state_dict(states[layout])
    ema.update()  # its second, with a decay of 2 / 11
    assert (ema.decay, averaged(ema)) == (0.75, pytest.approx([0, 4 / 11, 6 / 11]))


@pytest.mark.parametrize(
    "damage", [{"updates": -1}, {"updates": float("nan")}, {"warmup": "no"}, {"positions": {"0.weight": 1}}]
)
def test_a_damaged_state_changes_nothing(damage):
    ema = EMA(layers(1, 2))
    with pytest.raises((TypeError, ValueError), match=r"EMA\.load_state_dict: the state"):
        ema.load_state_dict(through_a_file(EMA(layers(3, 4)).state_dict()) | damage)
    assert averaged(ema) == [1, 2]


def test_a_model_that_overrides_named_parameters_can_load_while_the_averages_are_applied():
    class Overriding(nn.Sequential):
        def named_parameters(self, prefix="", recurse=True):
            return super().named_parameters(prefix, recurse)

    model = Overriding(*layers(1.0))
    with EMA(model, 0.5).applied():
        model.load_state_dict(layers(3.0).state_dict())
    assert model[0].weight.item() == 3
