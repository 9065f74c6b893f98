"""Under a budget's saved-tensor hooks, autograd behaves as it does under none."""

import contextlib
import gc
import weakref

import pytest
import torch
from same_bits import digest, layers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from stepkit.torch._compat import private

on_both = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
WIDTH = 64


def compare(on, middle, gives_model, after_block=False):
    """`middle(x, layer)` runs in each of eight layers. Returns the last report."""

    def run(make):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8)).to(on.name)
        block, results = make(model), []
        for _ in range(3):
            with block:
                x = torch.linspace(-1, 1, 256 * WIDTH, device=on.name).view(256, WIDTH)
                for layer in model:
                    x = middle(x, layer).tanh()
                if not after_block:
                    x.sum().backward()
            if after_block:
                x.sum().backward()
            results += [digest(p.grad) for p in model.parameters() if p.grad is not None]
        return results, block

    expected, _ = run(lambda model: contextlib.nullcontext())
    gc.collect()
    size = on.level() + 1_300_000
    found, budget = run(lambda model: on.budget(size, *[model][:gives_model]))
    assert found == expected != []
    return budget.report()


def spectral_norm_twice(x, layer):
    if not hasattr(layer, "u"):
        layer.u = torch.ones(WIDTH, device=x.device)
    for _ in range(2):
        layer.u.data = nn.functional.normalize(layer.weight.data @ layer.u.data, dim=0)
        x = nn.functional.linear(x, layer.weight / layer.u.dot(layer.weight.mv(layer.u)))
    return x


def weight_given_new_data(x, layer):
    y = x * layer.bias + x @ layer.weight
    layer.bias.data, layer.weight.data = layer.bias.data * 0.5, layer.weight.data * 0.9
    return y


def input_given_new_data_and_dropped(x, layer):
    y = (hidden := layer(x)).sin()
    hidden.data = hidden.data.sign()
    return y


def output_given_new_data(x, layer):
    y = layer(x).sigmoid()
    y.data = y.data.round()
    return y.cos()


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            x.detach().requires_grad_().sin()  # another node comes between this one and its saving
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def function_s_output_given_new_data(x, layer):
    y = Exponential.apply(layer(x))
    y.data = y.data.round()
    return y


class Tagged(torch.Tensor):
    pass


class ReadsAttributes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, tagged):
        (made := x.cos()).factor = 5
        ctx.save_for_backward(x, None, weight, tagged, made)
        ctx.identity = id(weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, nothing, weight, tagged, made = ctx.saved_tensors
        factors = [getattr(each, "factor", 1) for each in (x, weight, tagged, made)]
        assert (nothing, id(weight), type(tagged), factors) == (None, ctx.identity, Tagged, [2, 3, 4, 5])
        return gradient * weight, (gradient * x).sum(0), None


def attributes_in_backward(x, layer):
    x, tagged = layer(x), torch.ones(1, device=x.device).as_subclass(Tagged)
    layer.bias.factor, tagged.factor = 3, 4
    y = ReadsAttributes.apply(x, layer.bias, tagged)
    x.factor = 2
    return y


def attributes_under_a_checkpoint(x, layer):
    """The checkpoint's hooks lose them, as in PyTorch, and ours unpack its input meanwhile."""
    return torch.utils.checkpoint.checkpoint(
        lambda y: Exponential.apply(y * 0.5), layer(x), use_reentrant=False
    )


CASES = [
    spectral_norm_twice,
    weight_given_new_data,
    input_given_new_data_and_dropped,
    output_given_new_data,
    function_s_output_given_new_data,
    attributes_in_backward,
    attributes_under_a_checkpoint,
]


@pytest.mark.parametrize("gives_model", [False, True])
@pytest.mark.parametrize("middle", CASES)
@on_both
def test_as_plain(on, middle, gives_model):
    compare(on, middle, gives_model)


@pytest.mark.parametrize("middle", [spectral_norm_twice, attributes_in_backward])
@on_both
def test_backward_after_the_block(on, middle):
    compare(on, middle, True, after_block=True)
    assert "saved_tensors" not in vars(torch.autograd.function.BackwardCFunction)


@on_both
def test_new_data_between_the_block_and_backward(on):
    x = torch.ones(4, device=on.name, requires_grad=True)
    with on.budget("1TB"):
        loss = (hidden := x * 2).square().sum()
    hidden.data = hidden.data * 10
    del hidden
    loss.backward()
    assert x.grad.tolist() == [80] * 4
    assert "data" not in vars(torch.Tensor)


@pytest.mark.parametrize("middle", [output_given_new_data, function_s_output_given_new_data])
@on_both
def test_a_graph_with_new_data_is_freed_without_backward(on, middle):
    layer = nn.Linear(WIDTH, WIDTH).to(on.name)
    with on.budget("1TB"):
        y = middle(torch.ones(WIDTH, device=on.name), layer)
    life = weakref.ref(y.untyped_storage())
    del y
    assert (life(), "data" in vars(torch.Tensor)) == (None, False)


TRANSFORMS = {
    "grad": lambda layer, x: torch.func.grad(lambda row: layer(row).sin().sum())(x),
    "jacrev": lambda layer, x: torch.func.jacrev(torch.sin)(layer(x)).sum(0),
    "hessian": lambda layer, x: torch.func.hessian(lambda row: layer(row).sin().sum())(x).sum(0),
    "vjp": lambda layer, x: torch.func.vjp(layer, x)[1](x)[0],
    "per sample": lambda layer, x: torch.vmap(
        torch.func.grad(lambda p, row: torch.func.functional_call(layer, p, row).sin().sum()), (None, 0)
    )(dict(layer.named_parameters()), x.expand(2, -1))["bias"].sum(0),
}


@pytest.mark.skipif(not private.top_hooks, reason="PyTorch before 2.8 does not show whose hooks are on")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("tier", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_torch_func_takes_gradients(on, name):
    report = compare(on, lambda x, layer: layer(x).sin() * TRANSFORMS[name](layer, x[0].clone()), True)
    assert report.moved_bytes + report.recomputed_bytes > 0  # so the hooks came back


@on_both
def test_torch_func_still_refuses_the_program_s_own_hooks(on):
    x = torch.ones(4, device=on.name, requires_grad=True)
    with (budget := on.budget("1TB")):
        with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="saved tensor hooks"):
            torch.func.grad(torch.sum)(x)
        x.exp().sum().backward()
    assert budget.trace().sizes


@pytest.mark.parametrize("tier", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_tensors_are_recomputed_for_a_backward_pass_inside_a_transform(on):
    def step(model, batch, block, number):
        with block:
            loss, weight = model(batch), model.layers[0].up.weight
            rows = torch.vmap(lambda v: torch.autograd.grad(loss, weight, v)[0])(loss.new_ones(1))
        return [rows]

    assert on.compare(layers(), step)[0].recomputed[-1] > 0


@on_both
def test_a_mode_sees_the_attribute_data_by_its_name(on):
    class Naming(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func.__self__.__name__

    x = torch.ones(1, device=on.name)
    with on.budget("1TB"), Naming():
        assert x.data == "data"


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="PyTorch hides its hooks")
@on_both
def test_hooks_on_one_saved_tensor(on):
    def middle(x, layer):
        y = layer(x).exp()
        saved = y.grad_fn._raw_saved_result
        saved.register_hooks(lambda tensor: tensor.half(), lambda tensor: tensor.float())
        with pytest.raises(RuntimeError, match="already been set"):
            saved.register_hooks(lambda tensor: tensor, lambda tensor: tensor)
        return y

    compare(on, middle, gives_model=False)


@pytest.mark.filterwarnings("ignore")  # of the deprecated objects that are looked at
@on_both
def test_a_search_for_leaks_finds_no_tensor_without_its_memory(on):
    def middle(x, layer):
        depth.append(None)
        for each in gc.get_objects() if len(depth) % 24 == 0 else ():
            if type(each) is torch.Tensor and each.shape == x.shape:
                assert each.untyped_storage().nbytes() >= each.element_size()
        return layer(x).exp().sin()

    depth = []
    report = compare(on, middle, gives_model=False)
    assert report.moved_bytes + report.recomputed_bytes > 0


@on_both
def test_a_dispatch_mode_that_keeps_results_keeps_their_memory(on):
    class KeepingTheLast(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            kept[:] = [function(*args, **(kwargs or {}))]
            return kept[0]

    def middle(x, layer):
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in kept)
        calls.append(None)
        with KeepingTheLast() if len(calls) % 8 == 1 else contextlib.nullcontext():
            y = layer(x).exp()
        return y.sin().cos()

    kept, calls = [], []
    report = compare(on, middle, gives_model=False)
    assert report.moved_bytes + report.recomputed_bytes > 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@on_both
def test_nested_tensors(on):
    def middle(x, layer):
        return torch.cat(torch.nested.as_nested_tensor([*layer(x).split([100, 156])]).relu().unbind())

    compare(on, middle, gives_model=False)
