"""What cannot be replayed safely is kept or swapped, and a replay that goes wrong says so."""

import contextlib
import ctypes
import gc
import itertools
import random
import weakref

import pytest
import torch
from same_bits import Layers, digest, layers, plain_step
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as fn
from torch.overrides import TorchFunctionMode, has_torch_function

import stepkit
from stepkit.torch import MemoryBudget

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
in_both_modes = pytest.mark.parametrize("when", [3, 5], ids=["recorded", "followed"])
hidden_from_modes = torch._C.DisableTorchFunction


def halve_unseen(x):
    """As a C++ extension would: neither a mode nor a version counter learns of it."""
    with hidden_from_modes():
        x.data.mul_(0.5)
    return x


class RawWrite(torch.autograd.Function):
    """Negates its input through a pointer."""

    @staticmethod
    def forward(ctx, x):
        negated = -x
        if x.is_cuda:
            stepkit.scale_([x], -1)
        else:
            ctypes.memmove(x.data_ptr(), negated.data_ptr(), x.nbytes)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class RawOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        output = torch.empty_like(x)
        with hidden_from_modes():
            output.data.copy_(3 * x)
        return output

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient


class WritesInBackward(torch.autograd.Function):
    """Reuses what it saved for its result, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(2 * gradient)


def through_data(x, layer):
    (x := x * 2).data.clamp_(-1, 1)
    return x


def through_numpy(x, layer):
    (x := x * 2).detach().cpu().numpy()[::2] = 1
    return x


def input_written_later(write):
    def middle(x, layer):
        scale = x.detach().abs() + 1
        y = (x + scale).cos()
        write(scale)
        return y

    return middle


def buffer_written_later(x, layer):
    y = (x + layer.extra.running_mean).cos()
    layer.extra.running_mean.add_(x.detach().mean(0))
    return y


def writes_to_views(x, layer):
    y = x * 2
    y[:, :8] = x[:, 8:16].cos()
    y[:, 32:].mul_(3).clamp_(min=-1)
    y.t()[5].zero_()
    return fn.relu(y.add_(x), inplace=True) + fn.dropout(x + 1, 0.3, inplace=True)


def write_to_a_later_keyword(x, layer):
    offset, matrix = torch.ones(64, device=x.device), x.detach()[:64] + 1
    y = (x + offset).cos()
    torch.addmv_(mat=matrix, vec=matrix[0] + 0, input=offset)
    return y + (x * offset).cos() + matrix.repeat(4, 1)


def write_to_a_real_part(x, layer):
    z = torch.complex(x.detach(), x.detach().cos())
    y = (x + z.abs()).cos()
    z.real = x.detach().sin()
    return y + (x + z.abs()).cos()


def with_max_norm(x, layer):
    before = (x + layer.extra.weight[0]).cos()
    return before + layer.extra(torch.zeros(len(x), dtype=torch.long, device=x.device)).cos()


def with_own_generator(x, layer):
    layer.generator = getattr(layer, "generator", None) or torch.Generator(x.device).manual_seed(1)
    return x * torch.bernoulli(x.detach().sigmoid(), generator=layer.generator)


def under_other_settings(x, layer):
    heads = x.view(4, 2, -1, 64)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        attended = fn.scaled_dot_product_attention(heads, heads, heads).view_as(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer.extra(attended).float()


calls_of_the_custom_op = itertools.count()


@torch.library.custom_op("stepkit_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    next(calls_of_the_custom_op)
    return x * 2


counted.register_autograd(lambda ctx, gradient: gradient * 2)

HAZARDS = {
    "a raw pointer": (lambda x, layer: RawWrite.apply(x * 2),),
    "a raw output": (lambda x, layer: RawOutput.apply(x).cos(),),
    "an unseen write to a product": (lambda x, layer: halve_unseen(x * 2),),
    "an unseen write before a seen one": (lambda x, layer: halve_unseen(x * 2).add_(1),),
    "an unseen write after a save": (lambda x, layer: (y := x * 2).cos() + halve_unseen(y).sum(),),
    "a write in backward": (lambda x, layer: (x * 2).cos() + WritesInBackward.apply(x),),
    ".data": (through_data,),
    "NumPy": (through_numpy,),
    "out=": (lambda x, layer: x + torch.cos(y := x.detach() * 2, out=y),),
    "an input written later": (input_written_later(lambda scale: scale.mul_(2)),),
    "an input written later, unseen": (input_written_later(halve_unseen),),
    "a buffer written later": (buffer_written_later, lambda: nn.BatchNorm1d(64)),
    "writes to views": (writes_to_views,),
    "a write to a later keyword": (write_to_a_later_keyword,),
    "a write to a real part": (write_to_a_real_part,),
    "batch norm": (lambda x, layer: layer.extra(x), lambda: nn.BatchNorm1d(64, momentum=None)),
    "instance norm": (
        lambda x, layer: layer.extra(x.view(4, 32, -1)).view_as(x),
        lambda: nn.InstanceNorm1d(32, track_running_stats=True),
    ),
    "spectral norm": (lambda x, layer: layer.extra(x), lambda: nn.utils.spectral_norm(nn.Linear(64, 64))),
    "max_norm": (with_max_norm, lambda: nn.Embedding(4, 64, max_norm=0.5)),
    "random calls": (lambda x, layer: fn.gumbel_softmax(fn.rrelu(x, training=True) + torch.randn_like(x)),),
    "a generator of its own": (with_own_generator,),
    "other settings": (under_other_settings, lambda: nn.Linear(64, 64)),
    "attention on itself": (
        lambda x, layer: layer.extra(y := x.view(16, -1, 64), y, y)[0].view_as(x),
        lambda: nn.MultiheadAttention(64, 2, dropout=0.1),
    ),
    "an LSTM": (lambda x, layer: layer.extra(x.view(4, -1, 64))[0].view_as(x), lambda: nn.LSTM(64, 64)),
    "complex views": (lambda x, layer: ((z := torch.fft.fft(x)).conj() * z.conj().imag).real / 64,),
    "sparse tensors": (
        lambda x, layer: torch.sparse.mm(torch.eye(64, device=x.device).to_sparse(), x.t()).t(),
    ),
    "vmap": (lambda x, layer: torch.vmap(torch.cos)(x * 2),),
    "arguments that PyTorch hides from modes": (
        lambda x, layer: fn.l1_loss(x, x.detach().cos(), reduction="none", weight=x.detach().abs()),
    ),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazards(on, name):
    middle, *extra = HAZARDS[name]
    build = layers(middle, depth=4, rows=256, **dict(zip(["extra"], extra, strict=False)))
    (run,) = on.compare(build, shares=(0.6,), steps=6)  # the last is in the follow mode
    assert min(run.recomputed[2:]) > 0


def test_no_python_of_the_programs_runs_twice(on):
    first = next(calls_of_the_custom_op)
    (run,) = on.compare(layers(lambda x, layer: counted(x)), shares=(0.5,), steps=3)
    assert next(calls_of_the_custom_op) - first - 1 == 2 * 3 * 6
    assert run.recomputed[-1] > 0


def test_a_call_that_does_not_repeat_its_bits_is_not_replayed(on, monkeypatch):
    noise = itertools.count()

    def drifting(x):
        if has_torch_function((x,)):
            return torch.overrides.handle_torch_function(drifting, (x,), x)
        return x + next(noise) % 7 * 1e-3

    drifting.__module__ = "torch.nn.functional"
    seen = []

    def middle(x, layer):
        seen.append(digest(y := drifting(x)))
        return CheckedInBackward.apply(y, seen[-1])

    class CheckedInBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y, expected):
            ctx.save_for_backward(y)
            ctx.expected = expected
            return y * 1

        @staticmethod
        def backward(ctx, gradient):
            assert digest(ctx.saved_tensors[0]) == ctx.expected
            return gradient, None

    run = on.run(layers(middle), plain_step, lambda model: on.budget(on.level() + 2**20), 4)
    assert run.reports[-1].recomputed_bytes > 0


@pytest.mark.parametrize(
    "write", [lambda x: x.mul_(0.5), lambda x: x.data.mul_(0.5)], ids=["in place", ".data"]
)
@in_both_modes
def test_a_write_that_the_plan_did_not_foresee(on, write, when):
    def step(model, batch, block, number):
        with block:
            loss = model(batch)
            if number == when:
                with torch.no_grad():
                    write(model.layers[0].up.bias)
            loss.backward()
        return [loss.detach()]

    (run,) = on.compare(layers(), step, shares=(0.35,), steps=when + 2)
    assert min(run.recomputed[2:]) > 0


def fail_unseen_write(model, monkeypatch):
    for layer in model.layers:
        halve_unseen(layer.up.bias)


def fail_unseen_counted_write(model, monkeypatch):
    with hidden_from_modes(), torch.no_grad():
        for layer in model.layers:
            layer.up.bias.add_(1)


def fail_call(model, monkeypatch):
    def failing(*given, **named):
        is_replay_input = given == (0,) and named.get("dtype") is torch.float32
        return empty() if is_replay_input else empty(*given, **named)

    empty = torch.empty
    monkeypatch.setattr(torch, "empty", failing)


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (fail_unseen_write, "its replay gave other bits"),
        (fail_unseen_counted_write, "an input of linear was changed"),
        (fail_call, r"the replay of \w+ raised TypeError"),
    ],
)
@in_both_modes
def test_a_fault_in_a_replay_is_an_error_and_the_budget_goes_on(on, monkeypatch, fail, cause, when):
    def step(model, batch, block, number):
        if number == when and isinstance(block, MemoryBudget):
            state = {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}

            def faulty():
                with block, monkeypatch.context() as patch:
                    loss = model(batch)
                    fail(model, patch)
                    loss.backward()

            with pytest.raises(RuntimeError, match=f"could not be recomputed, because {cause}"):
                faulty()
            gc.collect()
            model.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
            model.zero_grad(set_to_none=False)
        return plain_step(model, batch, block, number)

    (run,) = on.compare(layers(), step, shares=(0.35,), steps=when + 3)
    assert run.recomputed[2] > 0
    # A GPU's checks are read at the end of backward, so every call that was replayed is a suspect.
    assert run.recomputed[-1] > 0 or (on.tier.name == "cuda" and run.reports[-1].moved_bytes > 0)


@pytest.mark.parametrize("closes", [False, True])
def test_a_graph_outlives_a_failed_block(on, closes):
    def step(model, batch, block, number):
        with contextlib.suppress(ZeroDivisionError), block:
            loss = model(batch)
            loss.backward() if number < 3 else 1 / 0
        if number == 3:
            if closes and isinstance(block, MemoryBudget):
                block.close()
            loss.backward()
        return [loss.detach()]

    assert on.compare(layers(), step, shares=(0.4,))[0].recomputed[2] > 0


def test_a_saved_tensor_that_is_changed_is_refused_as_ever(on):
    def step(model, batch, block, number):
        model.middle = lambda x, layer: ((y := x * 2).cos(), y.mul_(2) if number == 3 else y)[0]
        with (
            pytest.raises(RuntimeError, match="modified by an inplace")
            if number == 3
            else contextlib.nullcontext()
        ):
            plain_step(model, batch, block, number)
        gc.collect()
        return []

    on.compare(layers(), step, steps=5)


def test_fused_evaluation_keeps_its_path(on):
    def extra():
        return nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)

    def middle(x, layer):
        with torch.no_grad():
            target = layer.extra.eval()(x.view(4, -1, 64)).view_as(x)
        return x * target

    assert on.compare(layers(middle, extra=extra, rows=256), shares=(0.7,))[0].recomputed[-1] > 0


def test_fused_evaluation_keeps_its_path_when_forward_is_called_directly(on):
    def middle(x, layer):
        with torch.no_grad():
            rows = x.view(4, -1, 64)
            padding = torch.arange(128, device=x.device).expand(4, -1) >= 100
            attended = layer.extra.eval().forward(rows, rows, rows, padding, need_weights=False)[0]
        if not scripted:
            scripted.append(torch.jit.script(nn.MultiheadAttention(4, 2)))
        return x * attended.reshape(x.shape)

    scripted, before = [None], nn.MultiheadAttention.forward
    build = layers(middle, depth=2, extra=lambda: nn.MultiheadAttention(64, 2, batch_first=True))
    on.compare(build, shares=(5,), steps=2)
    scripted.clear()
    model, batch = (each.to(on.name) for each in build())
    with on.budget("1TB"):
        model(batch)
    assert (len(scripted), nn.MultiheadAttention.forward) == (1, before)


def test_an_unseen_write_to_one_late_column_is_an_error(on):
    def step(model, batch, block, number):
        with block:
            loss = model(batch)
            if number == 3:
                loss.register_hook(
                    lambda _: [each.up.bias.data[-2].add_(1) for each in model.layers] and None
                )
            loss.backward()
        return [loss.detach()]

    def build():
        return Layers(lambda x, layer: x, width=256), torch.randn(512, 256)

    with pytest.raises(RuntimeError, match="its replay gave other bits"):
        on.compare(build, step, shares=(0.35,))


def test_calls_on_dual_tensors_are_not_replayed(on):
    def middle(x, layer):
        x = (x * x).tanh()
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return torch.add(*forward_ad.unpack_dual((dual * dual).tanh().sin()))

    assert on.compare(layers(middle), shares=(0.5,))[0].recomputed[-1] > 0


def test_the_mode_is_there_only_while_it_is_of_use(on):
    def modes(size, steps, is_training=True):
        seen = []
        model = Layers(lambda x, layer: seen.append(has_torch_function((x,))) or x).to(on.name)
        batch, budget = torch.ones(512, 32, device=on.name), on.budget(on.level() + size)
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.register_step_post_hook(lambda *_: seen.append(has_torch_function((batch,))))
        for _ in range(steps):
            with budget, torch.set_grad_enabled(is_training):
                loss = model(batch)
                if is_training:
                    loss.backward()
                optimizer.step()
            assert not has_torch_function((batch,))
        return seen[-2:]

    # A step that is not followed has it, to see which products are large.
    assert modes(2**30, 1) == modes(2**20, 1, is_training=False) == [True, False]
    assert modes(2**30, 6) == [False, False]
    assert modes(2**20, 5) == [True, False]


def test_the_programs_own_modes_see_what_they_would(on):
    class Counting(TorchFunctionMode):
        sines = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.sines += func is torch.Tensor.sin
            return (
                func(*args, **(kwargs or {})) * 2
                if func is torch.Tensor.sin
                else func(*args, **(kwargs or {}))
            )

    def step(model, batch, block, number):
        with block:
            with torch.device(on.name), Counting() as mode:
                loss = model(batch)
            loss.backward()
        return [loss.detach(), torch.tensor(mode.sines)]

    assert on.compare(layers(), step)[0].recomputed[-1] > 0


def test_nothing_is_left_after_a_step(on):
    run = on.run(
        layers(lambda x, layer: fn.dropout(x)), plain_step, lambda model: on.budget(on.level() + 2**20), 5
    )
    assert run.reports[-1].recomputed_bytes > 0
    assert (run.block._swapper.resident_bytes(), run.block._recomputer.tape.has_recipes()) == (0, False)
    gone = weakref.ref(run.block._swapper)
    del run
    gc.collect()
    assert gone() is None


def test_a_long_chain_of_recipes(on):
    def middle(x, layer):
        for _ in range(1500):
            x = x + 1e-3
        return x

    assert on.compare(layers(middle, depth=2, rows=8), shares=(0.9,), steps=3)[0].trace.calls


UNARY = [
    torch.tanh,
    torch.sigmoid,
    fn.gelu,
    fn.silu,
    lambda x: x * 0.7,
    lambda x: x.softmax(-1),
    lambda x: fn.dropout(x, 0.25),
    lambda x: fn.layer_norm(x, x.shape[-1:]),
    lambda x: x.t().contiguous().t(),
    lambda x: x.bfloat16().cos().float(),
    lambda x: x.sort(-1)[0],
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: (x + 1).relu_(),
    lambda x: fn.hardtanh(x * 2, inplace=True),
    lambda x: (y := x * 1, y[:, ::2].mul_(x[:, 1::2]))[0],
    lambda x: x.detach() + x,
    lambda x: halve_unseen(x * 2),
    lambda x: RawWrite.apply(x.contiguous() * 1),
]
BINARY = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda a, b: (a * 1).add_(b),
    lambda a, b: torch.where(a > 0, b, a),
    lambda a, b: (a @ b[:64].t()).tanh(),
]


class RandomProgram(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.weights = seed, nn.ParameterList(torch.randn(64, 64) / 8 for _ in range(4))

    def forward(self, x):
        pick, live = random.Random(self.seed), [x @ self.weights[0]]
        for _ in range(70):
            a, b, kind = pick.choice(live[-2:]), pick.choice(live), pick.random()
            if kind < 0.15:
                live.append(fn.linear(a, pick.choice(self.weights)))
            else:
                live.append(pick.choice(UNARY)(a) if kind < 0.7 else pick.choice(BINARY)(a, b))
            if len(live) > 3:
                del live[pick.randrange(3)]
        return sum(value.tanh().mean() for value in live)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(on, seed):
    runs = on.compare(lambda: (RandomProgram(seed), torch.randn(128, 64)), shares=(0.8, 0.55), steps=3)
    assert runs[-1].recomputed[-1] > 0


def weight_s_alias_in_a_hook(x, layer, amount):
    alias = layer.up.bias.data
    x.register_hook(lambda _: alias.add_(amount) is None or None)
    return x


def activation_s_alias_in_a_kernel(x, layer, amount):
    alias = (x := x * 2).data
    with hidden_from_modes():
        alias.add_(amount)
    return x


@pytest.mark.parametrize("write", [weight_s_alias_in_a_hook, activation_s_alias_in_a_kernel])
def test_an_unseen_write_through_data_that_changes_nothing_at_first(on, write):
    amount = [0]

    def step(model, batch, block, number):
        amount[0] = 0.5 * (number >= 4)
        return plain_step(model, batch, block, number)

    (run,) = on.compare(layers(lambda x, layer: write(x, layer, amount[0])), step, steps=6)
    assert min(run.recomputed[2:]) > 0
