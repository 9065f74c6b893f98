"""LayerProfiler. A planted sleep must be found whole in its layer, which leaves it no room elsewhere."""

import copy
import gc
import pickle
import re
import subprocess
import sys
import threading
import time
import weakref

import pytest
import swap_models
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepkit.torch import LayerProfiler, SwapScheduler

pytestmark = pytest.mark.usefixtures("backward_threads")
NAP = 20  # ms
MATH = torch.nn.attention.SDPBackend.MATH  # the one kind of attention that repeats its bits on a GPU
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Nap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward_ms):
        ctx.ms = backward_ms
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        _ = ctx.saved_tensors
        time.sleep(ctx.ms / 1e3)
        return grad, None


class Slow(nn.Module):
    """The sleep in backward is on the weight's branch, which is all that a first layer has."""

    def __init__(self, forward_ms=0, backward_ms=0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.forward_ms, self.backward_ms = forward_ms, backward_ms

    def forward(self, x):
        time.sleep(self.forward_ms / 1e3)
        return (x * Nap.apply(self.weight, self.backward_ms)).sin()


class Custom(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def profiled(model, run=None, steps=2, **options):
    options.setdefault("device", "cpu")
    with LayerProfiler(model, **options) as profiler:
        for _ in range(steps + 1):
            (run or (lambda: model(torch.ones(2, 4)).sum().backward()))()
            profiler.step()
    return profiler


def layers_of(profiler):
    return {layer["name"]: layer for layer in profiler.layers()}


def phases_of(profiler):
    return {row["name"][7:]: row for row in profiler.rows() if row["name"].count("/") == 1}


def assert_consistent(profiler):
    """Children never take longer than their parent, and the step's parts take exactly as long."""
    rows = profiler.rows()
    for row in rows:
        inside = sum(other["total_ms"] for other in rows if other["name"].rpartition("/")[0] == row["name"])
        assert inside + row["self_ms"] == pytest.approx(row["total_ms"], abs=1e-2)
    assert rows[0]["name"] == "(step)"
    assert rows[0]["self_ms"] == pytest.approx(0, abs=1e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("phase", ["forward_ms", "backward_ms"])
def test_a_planted_delay_is_found_in_its_layer(phase, place, device):
    parts = [Slow(**{phase: NAP * (index == place)}) for index in range(3)]
    profiler = profiled(nn.Sequential(parts[0], nn.Sequential(*parts[1:])), device=device)
    layers = layers_of(profiler)
    assert list(layers) == ["", "0", "1", "1.0", "1.1"]
    assert layers[["0", "1.0", "1.1"][place]][phase] >= NAP
    assert layers[""][phase] >= layers["0"][phase] + layers["1"][phase] - 1e-6
    assert layers["1"][phase] >= layers["1.0"][phase] + layers["1.1"][phase] - 1e-6
    assert_consistent(profiler)


def test_branches_and_a_parent_s_own_work_are_told_apart():
    def forward(self, x):
        return Nap.apply(self.left(x), 3 * NAP) + self.right(x)

    layers = layers_of(profiled(Custom(forward, left=Slow(0, NAP), right=Slow(0, 2 * NAP)), steps=1))
    left, right, whole = (layers[name]["backward_ms"] for name in ("left", "right", ""))
    assert (left >= NAP, right >= 2 * NAP, whole - left - right >= 3 * NAP) == (True, True, True)


def test_dict_outputs_keyword_inputs_shapes_and_parameter_counts():
    inner = Custom(lambda self, *, x, extra: {"y": self.slow(x)}, slow=Slow(0, NAP), tied=nn.Linear(4, 4))
    model = Custom(lambda self, x: self.inner(x=x, extra=[None, x[0]])["y"], inner=inner, tied=inner.tied)
    layers = layers_of(profiled(model))
    assert list(layers) == [name for name, _ in model.named_modules()]
    assert layers["inner"]["backward_ms"] >= NAP
    assert layers["inner"]["input_shapes"] == [(2, 4), (4,)]
    assert [layer["params"] for layer in layers.values()] == [24, 24, 4, 20]
    assert layers["inner.tied"] == {
        **dict.fromkeys(["calls", "forward_ms", "backward_ms", "recompute_ms"], 0),
        **dict.fromkeys(["evaluation_ms", "generation_ms"], 0),
        **{"name": "inner.tied", "type": "Linear", "input_shapes": [], "params": 20},
    }


def test_a_module_called_three_times_counts_each_once():
    profiler = profiled(Custom(lambda self, x: self.f(self.f(self.f(x))), f=Slow(NAP / 4, NAP / 4)))
    whole, part = profiler.layers()
    assert (whole["calls"], part["calls"]) == (1, 3)
    assert all(0.75 * NAP <= part[key] <= whole[key] + 1e-6 for key in ("forward_ms", "backward_ms"))
    assert [row["calls"] for row in profiler.rows() if row["name"].endswith("/f")] == [6, 6]


def test_a_shared_module_counts_for_the_parent_that_calls_it():
    shared = Slow(NAP)
    first, second = Custom(lambda self, x: x, f=shared), Custom(lambda self, x: self.f(x), f=shared)
    layers = layers_of(profiled(nn.Sequential(first, second)))
    assert layers["1"]["forward_ms"] >= layers["0.f"]["forward_ms"] >= NAP
    assert layers["0"]["forward_ms"] + layers["1"]["forward_ms"] <= layers[""]["forward_ms"]


@pytest.mark.parametrize(
    ("depth", "names"), [(0, [""]), (1, ["", "blocks"]), (2, ["", "blocks", "blocks.0"])]
)
def test_depth_and_lists_of_modules(depth, names):
    model = Custom(lambda self, x: self.blocks[0](x), blocks=nn.ModuleList([nn.Sequential(Slow(NAP, NAP))]))
    layers = layers_of(profiled(model, depth=depth, steps=1))
    assert list(layers) == names
    assert all(min(layer["forward_ms"], layer["backward_ms"]) >= NAP for layer in layers.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_neither_forward_nor_backward(reentrant, device):
    def forward(self, x):
        x = Nap.apply(self.first(x), NAP)
        return checkpoint(self.block, x, use_reentrant=reentrant)

    model = Custom(forward, first=Slow(), block=nn.Sequential(Slow(2 * NAP), Slow(0, NAP)))
    profiler = profiled(model, device=device, steps=1)
    layers = layers_of(profiler)
    assert all(layer["calls"] == 1 for layer in layers.values())
    assert all(layers[name]["recompute_ms"] >= 2 * NAP for name in ("", "block", "block.0"))
    assert layers["first"]["recompute_ms"] == 0
    assert layers["block.1"]["backward_ms"] >= NAP
    assert layers[""]["backward_ms"] - layers["block"]["backward_ms"] - layers["first"]["backward_ms"] >= NAP
    assert_consistent(profiler)


@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_layer_s_forward(reentrant, depth):
    def block(self, x):
        def work(x):
            y = self.inner(x)
            time.sleep(NAP / 1e3)
            return y.sin()

        return checkpoint(work, x, use_reentrant=reentrant)

    model = nn.Sequential(Slow(), Custom(block, inner=Slow(0, NAP)), Custom(block, inner=Slow(0, NAP)))
    profiler = profiled(model, depth=depth, steps=1)
    layers = layers_of(profiler)
    assert all(layers[name][key] >= NAP for name in "12" for key in ("recompute_ms", "backward_ms"))
    assert layers["0"]["recompute_ms"] == 0
    assert_consistent(profiler)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_works_while_it_is_on():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4)
    with LayerProfiler(model, device="cpu"):
        assert torch.equal(torch.jit.script(model)(x), torch.jit.trace(model, x)(x))


def test_gradients_of_some_inputs_and_a_second_backward():
    model = nn.Sequential(Slow(), Slow(0, NAP))

    def run():
        loss = model(torch.ones(4)).sum()
        torch.autograd.grad(loss, model[1].weight, retain_graph=True)
        loss.backward()

    assert layers_of(profiled(model, run, steps=1))["1"]["backward_ms"] >= 2 * NAP


def test_backward_in_another_thread():
    model = nn.Sequential(Slow(), Slow(0, NAP))

    def run():
        thread = threading.Thread(target=model(torch.ones(4)).sum().backward)
        thread.start()
        thread.join()

    assert layers_of(profiled(model, run))["1"]["backward_ms"] >= NAP


class SlowSGD(torch.optim.SGD):
    def step(self, closure=None):
        time.sleep(NAP / 1e3)
        return super().step(closure)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("with_closure", [False, True])
def test_the_parts_of_a_step_add_up_to_the_clock_around_it(with_closure, device):
    model = Slow(NAP, NAP)
    torch.optim.SGD(model.parameters())  # so that the parent's step runs hooks too
    optimizer, ends = SlowSGD(model.parameters()), []

    def closure():
        loss = model(torch.ones(4)).sum()
        time.sleep(NAP / 1e3)
        loss.backward()

    with LayerProfiler(model, optimizer, device=device) as profiler:
        for _ in range(3):
            with profiler.scope("load"):
                time.sleep(NAP / 1e3)
            ends.append(time.perf_counter())
            optimizer.step(closure if with_closure else closure())
            profiler.step()  # not needed, and harmless
            ends.append(time.perf_counter())
    phases = phases_of(profiler)
    for name in ("between steps", "forward", "before backward", "backward", "optimizer"):
        assert (phases[name]["calls"], phases[name]["min_ms"] >= NAP) == (2, True)
    assert sum(row["total_ms"] for row in phases.values()) <= (ends[-1] - ends[0]) * 1e3 - NAP
    assert profiler.rows()[0]["calls"] == profiler.rows()[-1]["calls"] == 2
    assert_consistent(profiler)


def test_accumulation_disabled_steps_and_a_block_for_each_step():
    model = Slow()
    optimizer = torch.optim.SGD(model.parameters())
    profiler = LayerProfiler(model, optimizer, device="cpu")
    for step in range(7):
        profiler.enable() if step % 2 == 0 else profiler.disable()
        with profiler:
            for _ in range(3):
                model(torch.ones(4)).sum().backward()
            optimizer.step()
            model(torch.ones(4)) if step == 6 else None  # no part of a whole step
    assert profiler.layers()[0]["calls"] == 3
    assert profiler.rows()[0]["calls"] == 3


def test_without_steps_the_figures_are_totals():
    model = nn.LazyLinear(3)
    with LayerProfiler(model, device="cpu") as profiler, torch.no_grad():
        model(torch.ones(4)), model(torch.ones(4))
    assert [(layer["calls"], layer["params"]) for layer in profiler.layers()] == [(2, 15)]
    assert "no step has ended" in profiler.table()


def state_of(model, optimizer):
    members = (member for owner in (*model.modules(), optimizer) for member in vars(owner).items())
    return [(key, copy.copy(value)) for key, value in members if re.search("(ward|step).*hook|call", key)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["transformer", "resnet", pytest.param("distilgpt2", marks=pytest.mark.hub)])
def test_the_same_bits_and_nothing_left_behind(kind, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    run_engine, results = torch.autograd._engine_run_backward, []
    for on in (False, True):
        model, batch = getattr(swap_models, kind)(device=device)
        swap_models.checkpointed(model) if kind == "distilgpt2" else None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        before, profiler = state_of(model, optimizer), LayerProfiler(model, optimizer)
        with profiler if on else torch.enable_grad(), torch.nn.attention.sdpa_kernel(MATH):
            for _ in range(2):
                model(batch).backward()
                optimizer.step()
        assert state_of(model, optimizer) == before
        results.append(list(model.state_dict().values()))
    assert all(map(torch.equal, *results))
    assert (torch.autograd._engine_run_backward, nn.Module._compiled_call_impl) == (run_engine, None)
    leaves = [layer for layer in profiler.layers() if layer["type"] in ("Linear", "Conv1D", "Conv2d")]
    assert all(layer["backward_ms"] > 0 for layer in leaves if layer["calls"])
    assert (profiler.layers()[0]["recompute_ms"] > 0) == (kind == "distilgpt2")


def test_a_kept_graph_has_no_hooks_and_nothing_is_kept_alive():
    model = nn.Linear(4, 4)
    with LayerProfiler(model, device="cpu") as profiler:
        x = torch.ones(4)
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        clone = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        clone(x)
    handle = loss.grad_fn.register_prehook(lambda _: None)
    assert len(handle.hooks_dict_ref()) == 1
    assert profiler.layers()[0]["calls"] == 1
    lives = [weakref.ref(thing) for thing in (model, x, profiler)]
    del model, x, profiler, loss
    gc.collect()
    assert [life() for life in lives] == [None] * 3


@pytest.mark.parametrize("where", ["forward", "backward", "optimizer"])
def test_an_error_passes_through_and_later_steps_are_right(where):
    model = nn.Sequential(Slow(), Slow())
    optimizer = torch.optim.SGD(model.parameters())

    def fail(*_):
        raise KeyboardInterrupt

    def step(closure=None):
        model(torch.ones(4)).sum().backward()
        optimizer.step(closure)

    with LayerProfiler(model, optimizer, device="cpu") as profiler:
        hook = (model[1].register_forward_hook if where == "forward" else model[1].weight.register_hook)(fail)
        hook.remove() if where == "optimizer" else None
        with pytest.raises(KeyboardInterrupt):
            step(fail)
        hook.remove()
        step(), step()
    assert [layer["calls"] for layer in profiler.layers()] == [1, 1, 1]
    assert_consistent(profiler)


def test_two_profilers_and_a_swap_scheduler_at_once():
    model, batch = swap_models.transformer()
    scheduler = SwapScheduler("200KiB", device="cpu")
    with LayerProfiler(model, device="cpu") as whole, LayerProfiler(model.blocks[0], device="cpu") as part:
        with scheduler:
            model(batch).backward()
        with pytest.raises(RuntimeError, match="on already"), part:
            pass
    assert scheduler.report().moved_bytes
    assert layers_of(whole)["blocks.0"]["backward_ms"] > 0 < part.layers()[0]["backward_ms"]


def compile_in_place(model):
    model.compile(backend="eager", fullgraph=True)
    return model


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    return model


@pytest.mark.parametrize("given", ["compiled", "original"])
@pytest.mark.parametrize(
    "way", [lambda m: torch.compile(m, backend="aot_eager"), compile_in_place, compile_forward]
)
def test_a_compiled_model_is_timed_whole_with_a_warning(way, given):
    torch.compiler.reset()
    model = Custom(lambda self, x: self.inner(x), inner=nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    compiled = way(model)
    compiled(torch.ones(2, 4))
    with (
        pytest.warns(UserWarning, match="Custom is compiled"),
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        profiler = profiled(
            compiled if given == "compiled" else model, lambda: compiled(torch.ones(2, 4)).sum().backward()
        )
    whole = profiler.layers()[0]
    assert (whole["type"], whole["calls"], whole["params"]) == ("Custom", 1, 20)
    assert whole["forward_ms"] > 0 < whole["backward_ms"]


def test_compiling_while_it_is_on():
    torch.compiler.reset()
    model = nn.Sequential(Custom(lambda self, x: self.f(x), f=nn.Linear(4, 4)), nn.Linear(4, 4))
    with LayerProfiler(model, device="cpu") as profiler:
        torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)(torch.ones(4)).backward()
        with pytest.warns(UserWarning, match="never called"):
            profiler.layers()
        compile_in_place(model[0])
        with pytest.warns(UserWarning, match="0 is compiled"):
            model(torch.ones(4))
    assert [layer["calls"] for layer in profiler.layers()] == [1, 1, 0, 1]


def test_arguments():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match="model is of type list"):
        LayerProfiler([model])
    with pytest.raises(TypeError, match="optimizer is of type str"):
        LayerProfiler(model, "cpu")
    with pytest.raises(ValueError, match="LayerProfiler: depth is -1; expected at least 0"):
        LayerProfiler(model, depth=-1)


@pytest.mark.subprocess
@pytest.mark.slow
def test_memory_is_flat_over_100_000_steps():
    script = """
import torch
from stepkit.torch import LayerProfiler
model, x = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Tanh()), torch.ones(2)
with LayerProfiler(model, device="cpu") as profiler:
    for _ in range(2):
        for _ in range(50_000):
            model(x).backward()
            profiler.step()
        print(open("/proc/self/statm").read().split()[1])
assert profiler.rows()[0]["calls"] == 99_999
"""
    first, second = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert second - first < 256  # pages
