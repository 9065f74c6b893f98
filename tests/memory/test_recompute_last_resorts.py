"""Custom Functions, mixtures of experts and quantised layers, all of which checkpointing recomputes."""

import contextlib
import functools
import gc
import random

import pytest
import torch
import transformers as hf
from recompute_models import checkpointing
from same_bits import layers, plain_step
from swap_models import CausalLoss
from torch import nn
from torch.nn import functional as F

from stepkit.swap import BudgetError

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
needs_grouped_mm = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="PyTorch is too old")
as_a_native_kernel = torch._C.DisableTorchFunction  # with `.data`, neither a mode nor a version sees a write


def causal(kind, **options):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 5}
    config = hf.AutoConfig.for_model(kind, num_attention_heads=4, **sizes, **options)
    return CausalLoss(hf.AutoModelForCausalLM.from_config(config)).train(), torch.randint(64, (4, 64))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        # The attention's scores are so large that the first step has little or no room for their trials.
        ("mvp", {"decoder_layers": 5, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}),
        ("roformer", {"is_decoder": True}),
        pytest.param("mixtral", {"num_local_experts": 4, "num_key_value_heads": 2}, marks=needs_grouped_mm),
    ],
)
def test_checkpointing_s_peak_is_met_without_swapping(on, kind, options):
    def checkpointed(model, batch, block, number):
        with checkpointing(
            [each for each in model.modules() if hasattr(type(each), "gradient_checkpointing")]
        ):
            return plain_step(model, batch, block, number)

    build = functools.partial(causal, kind, **options)
    theirs = on.run(build, checkpointed, lambda model: contextlib.nullcontext(), 6)
    growth = theirs.peaks[-1] - theirs.before
    if kind == "roformer" and on.tier.name == "cuda":
        growth += growth // 8  # a GPU's allocator does not tell the peak within the attention's dropout
    gc.collect()
    ours = on.run(build, plain_step, lambda model: on.budget(on.level() + growth, swap=False), 6)
    assert ours.results == theirs.results
    assert ours.peaks[-1] - ours.before <= growth
    assert [report.moved_bytes for report in ours.reports[2:]] == [0] * 4


def function(forward, backward=lambda ctx, gradient: gradient):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), members).apply


def swish(ctx, x):
    ctx.save_for_backward(x)
    return x * x.sigmoid()


def swish_gradient(ctx, gradient):
    gate = (x := ctx.saved_tensors[0]).sigmoid()
    return gradient * gate * (1 + x * (1 - gate))


def exp(ctx, x):
    ctx.save_for_backward(result := x.clamp(max=1).exp_())
    return result


def reusing_what_was_saved(ctx, gradient):
    return ctx.saved_tensors[0].data.mul_(gradient)


def doubled_in_place(ctx, x):
    ctx.mark_dirty(x.mul_(2))
    return x


def filled_natively(ctx, x):
    result = torch.empty_like(x)
    with as_a_native_kernel():
        result.data.copy_(x)
    return result


def written_natively_between_calls(ctx, x):
    before = (result := x * 2).cos()
    with as_a_native_kernel():
        result.data.add_(1)
    return result.add_(before)


def by_grad_mode(ctx, x):
    """Without gradients, attention's kernel can be another one."""
    heads = x.view(2, 2, -1, x.shape[-1])
    return F.scaled_dot_product_attention(heads, heads, heads).reshape(x.shape) + 0


def reversed_rows(x):
    return torch.empty_like(x).index_copy_(0, torch.arange(len(x), device=x.device).flip(0), x)


def assigned_rows(x, rows):
    result = torch.zeros_like(x)
    result[rows] = x
    return result


def summed_into_zeros(x):
    return torch.zeros(x.shape, device=x.device).add_(x)


def with_a_default_device(x):
    with torch.device(x.device):
        return x + torch.rand(x.shape)


@functools.cache
def neighbours(rows, device):
    return (torch.eye(rows).roll(1, 0) / 2).to_sparse().to(device)


MADE_AGAIN = {
    "saves its input": function(swish, swish_gradient),
    "saves its result": function(exp, lambda ctx, gradient: gradient * ctx.saved_tensors[0]),
    "writes to its input in backward": function(swish, reusing_what_was_saved),
    "rounds": function(lambda ctx, x: (x * 8).round_() / 8),
    "draws numbers": function(lambda ctx, x: F.dropout(x + torch.rand_like(x), 0.2)),
    "attends": function(by_grad_mode),
    "an indexed copy": reversed_rows,
    "an indexed assignment": lambda x: assigned_rows(x, torch.arange(len(x), device=x.device).flip(0)),
    "an empty tensor that is half filled": lambda x: x.new_empty(2, *x.shape)[0].copy_(x),
    "noise from no tensor": lambda x: x * torch.randn(*x.shape, device=x.device),
    "noise on the default device": with_a_default_device,
    "a reparameterised sample": lambda x: torch.distributions.Normal(x, x.sigmoid()).rsample(),
    "a sum into zeros": summed_into_zeros,
    "a sparse product": lambda x: torch.sparse.mm(neighbours(len(x), x.device), x),
    "a sparse product by its operator": lambda x: neighbours(len(x), x.device) @ x,
}
ONLY_READ_AGAIN = {
    "marks its input as dirty": lambda x: function(doubled_in_place)(x * 1),
    "a native result": function(filled_natively),
    "a native write between calls": function(written_natively_between_calls),
}


def moved_once_planned(run):
    return {report.moved_bytes for report in run.reports[2:]}


def least_budget(on, build, steps=4):
    """The run under the least budget that swap=False is refused below."""
    with pytest.raises(BudgetError, match="without swapping") as refusal:
        on.compare(build, shares=(0.25,), swap=False)
    least = refusal.value.min_budget
    del refusal
    gc.collect()
    plain = on.run(build, plain_step, lambda model: contextlib.nullcontext(), steps)
    run = on.run(build, plain_step, lambda model: on.budget(least + least // 16, swap=False), steps)
    assert run.results == plain.results
    return run


@pytest.mark.parametrize("name", MADE_AGAIN)
def test_what_only_a_last_resort_can_make(on, name):
    """The layers' results alone are more than the budget, so they cannot be kept."""
    build = layers(lambda x, layer: MADE_AGAIN[name](x.repeat(1, 2))[:, :64], depth=12, rows=256)
    (run,) = on.compare(build, shares=(0.36 if "sparse" in name else 0.3,), steps=6, swap=False)
    assert moved_once_planned(run) == {0}


@pytest.mark.parametrize("name", ONLY_READ_AGAIN)
def test_a_result_that_cannot_be_made_again_is_still_read_by_replays(on, name):
    def middle(x, layer):
        return (y := ONLY_READ_AGAIN[name](x)).repeat(1, 4).cos().cos()[:, :64] + y

    (run,) = on.compare(layers(middle, depth=10, rows=256), shares=(0.3,), steps=6, swap=False)
    assert moved_once_planned(run) == {0}


def test_calls_that_vary_inside_a_function_cost_nothing_where_no_plan_needs_them(on):
    rounds = [0]

    def iterate(ctx, x):
        for _ in range(rounds[0]):
            x = x.cos()
        return x

    def step(model, batch, block, number):
        rounds[0] = 1 + number
        return plain_step(model, batch, block, number)

    (run,) = on.compare(
        layers(lambda x, layer: function(iterate)(x)), step, shares=(0.7,), steps=6, swap=False
    )
    assert moved_once_planned(run) == {0}


def test_small_factory_calls_may_vary(on):
    pick = random.Random(0)

    def middle(x, layer):
        for _ in range(pick.randrange(3)):
            torch.zeros(1)
        return MADE_AGAIN["rounds"](x.repeat(1, 2))[:, :64]

    (run,) = on.compare(layers(middle, depth=12, rows=256), shares=(0.3,), steps=6, swap=False)
    assert moved_once_planned(run) == {0}


def test_a_sparse_matrix_that_changes_is_not_replayed_from(on):
    def middle(x, layer):
        shrinking = torch.eye(len(x), 64).to_sparse().to(x.device)
        x = MADE_AGAIN["rounds"]((x + shrinking.to_dense()).repeat(1, 2))[:, :64]
        shrinking.mul_(0.5)
        return x

    on.compare(layers(middle, depth=12, rows=256), shares=(0.35,), steps=6, swap=False)


def test_an_empty_tensor_has_what_deterministic_mode_fills_it_with(on):
    def half_filled(x, layer):
        (rows := x.new_empty(len(x), 128))[:, :64] = x
        return rows.nan_to_num(0.5).view(len(x), 2, 64).mean(1)

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        (run,) = on.compare(layers(half_filled, depth=12, rows=256), shares=(0.3,), swap=False)
    finally:
        torch.use_deterministic_algorithms(False)
    assert moved_once_planned(run) == {0}


def with_a_native_bias():
    """Returns a model and its step. The bias is zero in the first two steps, so no trial sees the write."""
    bias = [0]

    def add_bias(ctx, x):
        result = x * 2
        with as_a_native_kernel():
            result.data.add_(bias[0])
        return result

    def step(model, batch, block, number):
        bias[0] = max(number - 1, 0)
        return plain_step(model, batch, block, number)

    return layers(lambda x, layer: function(add_bias)(x.repeat(1, 2))[:, :64], depth=12, rows=256), step


@pytest.mark.parametrize(("share", "swap"), [(0.3, True), (0.7, False)])
def test_last_resorts_are_not_used_where_anything_else_fits(on, share, swap):
    (run,) = on.compare(*with_a_native_bias(), shares=(share,), steps=6, swap=swap)
    assert min(run.recomputed[2:]) > 0


def test_a_short_batch_uses_none_although_a_long_one_has_needed_them(on):
    build, step = with_a_native_bias()

    def shortening(model, batch, block, number):
        return step(model, batch if number < 2 else batch[:104], block, number)

    (run,) = on.compare(build, shortening, shares=(0.3,), steps=7, swap=False)
    assert (run.recomputed[-1] > 0, run.reports[-1].moved_bytes) == (True, 0)


def test_a_last_resort_that_goes_wrong_is_an_error(on):
    with pytest.raises(RuntimeError, match="its replay gave other bits"):
        on.compare(*with_a_native_bias(), shares=(0.3,), swap=False)


def test_an_earlier_call_is_not_replayed_from_what_a_function_s_backward_has_written(on):
    def middle(x, layer):
        kept = ONLY_READ_AGAIN["a native result"](x)
        earlier = kept.repeat(1, 8).cos()[:, :64]  # a plan would gain most by replaying this
        return MADE_AGAIN["writes to its input in backward"](kept) + earlier

    assert least_budget(on, layers(middle, depth=16, rows=128)).reports[-1].recomputed_bytes > 0


class RandomProgram(nn.Module):
    """Values have several readers, before and after the Functions that save them and write to them."""

    CALLS = (*MADE_AGAIN.values(), *ONLY_READ_AGAIN.values(), torch.cos, torch.tanh, lambda x: (x * 2).sin())

    def __init__(self, seed):
        super().__init__()
        self.seed, self.weight = seed, nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        pick = random.Random(self.seed)
        for _ in range(10):
            shared = x @ self.weight
            x = sum((pick.choice(self.CALLS)(shared) + 1).sin() for _ in range(3)) / 3
        return x.square().mean()


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_at_their_least_budget(on, seed):
    run = least_budget(on, lambda: (RandomProgram(seed), torch.randn(128, 64)))
    assert run.reports[-1].recomputed_bytes > 0


@pytest.mark.parametrize(
    "add_up",
    [lambda x: x.cumsum(0), lambda x: x.index_add(0, torch.arange(len(x), device=x.device) // 7, x)],
    ids=["cumsum", "index_add"],
)
def test_sums_whose_order_varies_on_a_gpu_are_replayed_only_on_the_cpu(on, add_up):
    (run,) = on.compare(layers(lambda x, layer: add_up(x.repeat(1, 3)).cos()[:, :64]), shares=(0.5,))
    large = {buffer for buffer, size in enumerate(run.trace.sizes) if size == 512 * 3 * 64 * 4}
    reading = [call for call in run.trace.calls if large & set(call.reads) and large & set(call.writes)]
    # Each of the six layers has a cosine, and a sum.
    assert (len(reading) > 6) == (on.tier.name == "cpu")


@pytest.mark.parametrize("kind", ["tensor", "list", "slice"])
def test_an_assignment_that_may_write_an_element_twice_is_not_replayed(on, kind):
    """Which of two writes wins depends on the threads' timing, so a trial can pass by chance."""
    rows = {"tensor": torch.arange(512, device=on.name), "list": [*range(512)], "slice": slice(None)}[kind]
    build = layers(lambda x, layer: assigned_rows(x.repeat(1, 3), rows).cos()[:, :64])
    (run,) = on.compare(build, shares=(0.5,))
    large = {buffer for buffer, size in enumerate(run.trace.sizes) if size == 512 * 3 * 64 * 4}
    assignments = [call for call in run.trace.calls if len(large & set(call.reads)) == 2]
    assert bool(assignments) == (kind == "slice")


@needs_grouped_mm
@pytest.mark.parametrize("divided", ["rows", "columns"])
def test_a_grouped_product_is_replayed_though_it_leaves_a_part_unwritten(on, divided):
    def middle(x, layer):
        ends = torch.tensor([40, 100], dtype=torch.int32, device=x.device)
        experts = layer.extra.weight.view(2, 64, 64).bfloat16()
        rows = x.detach().repeat(5, 1).bfloat16()  # their gradient would be partly unwritten too
        if divided == "rows":
            grouped = F.grouped_mm(rows, experts, offs=ends)
        else:
            grouped = F.grouped_mm(experts, rows.t(), offs=ends).t()
        return torch.cat([grouped[:100].sin().float(), x[100:]]) + x

    build = layers(middle, depth=10, rows=128, extra=lambda: nn.Linear(64, 128, bias=False))
    (run,) = on.compare(build, shares=(0.35,), steps=6)
    large = {buffer for buffer, size in enumerate(run.trace.sizes) if size == 5 * 128 * 64 * 2}
    made = {buffer for call in run.trace.calls for buffer in call.writes}
    assert len(large & made) >= 2 * 9  # each layer's rows and result, after the first layer
    assert min(run.recomputed[2:]) >= 5 * 5 * 128 * 64 * 2  # five of them


class InFourBits(nn.Module):
    """Its scales are large enough to move with a budget's model."""

    def __init__(self, has_nested_scales):
        from bitsandbytes.nn import Linear4bit

        super().__init__()
        make = functools.partial(Linear4bit, compress_statistics=has_nested_scales, quant_type="nf4")
        self.up, self.down = make(64, 4096), make(4096, 64)

    def forward(self, x):
        return self.down(F.silu(self.up(x)))


@pytest.mark.parametrize("gives_model", [False, True])
@pytest.mark.parametrize("has_nested_scales", [False, True])
def test_layers_in_four_bits_are_replayed_by_default(on, has_nested_scales, gives_model):
    extra = functools.partial(InFourBits, has_nested_scales)
    build = layers(lambda x, layer: layer.extra(x), depth=8, rows=128, extra=extra)
    (run,) = on.compare(build, shares=(0.7,), steps=5, gives_model=gives_model)
    assert min(run.recomputed[2:]) >= 128 * 4096 * 4  # a whole result of the wide layer


def test_no_replay_reads_a_buffer_that_moves_with_the_model(on):
    def extra():
        (holder := nn.Module()).register_buffer("table", torch.randn(512, 64))
        return holder

    def step(model, batch, block, number):
        with block:
            loss = model(batch)
            if number >= 3:  # as after a warm-up
                loss.register_hook(lambda _: [each.extra.table.mul_(0.9) for each in model.layers] and None)
            loss.backward()
        return [loss.detach()]

    build = layers(lambda x, layer: x + layer.extra.table, extra=extra)
    (run,) = on.compare(build, step, shares=(0.35,), steps=5, gives_model=True)
    assert run.recomputed[-1] > 0
