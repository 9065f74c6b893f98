"""AdamW's arithmetic, and what its step does besides."""

import copy
import inspect
import math

import emulated
import pytest
import torch
from adamw_runs import TYPES, Reference, assert_same, flat, give_gradients, parameters, snapshot, train
from torch import nn

from stepkit import _core
from stepkit.torch import EMA, AdamW, guarded_step

widths = pytest.mark.parametrize("bits", [32, 8])
SETTINGS = [
    {},
    {"lr": 0.02, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.5, "max_norm": 2.0},
    {"lr": 0.01, "betas": (0.0, 0.0), "weight_decay": 0.0},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_it_follows_float64_as_closely_as_pytorch(device, settings):
    ours, theirs = parameters(device), parameters(device)
    optimizer, reference = AdamW(ours, **settings), Reference(ours, **settings)
    stock = torch.optim.AdamW(theirs, **{k: v for k, v in settings.items() if k != "max_norm"})
    for step in range(30):
        give_gradients(ours, step)
        give_gradients(theirs, step)
        before = flat(p.grad for p in ours)
        reference.step(ours)
        optimizer.step()
        torch.nn.utils.clip_grad_norm_(theirs, settings.get("max_norm", math.inf))
        stock.step()
        assert torch.equal(flat(p.grad for p in ours), before)
        assert (optimizer.grad_norm.item(), optimizer.skipped) == (pytest.approx(reference.norm, 1e-6), False)
    error, stock_error = ((flat(each) - flat(reference.weights)).norm() for each in (ours, theirs))
    assert error <= 1.1 * stock_error < 1e-3
    for name, exact in ("exp_avg", reference.first), ("exp_avg_sq", reference.second):
        torch.testing.assert_close(
            flat(optimizer.state[p][name] for p in ours), flat(exact), rtol=1e-5, atol=1e-7
        )


@widths
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_and_width_stays_near_float64(device, dtype, bits):
    weights = parameters(device, dtype)
    start, optimizer = flat(weights), AdamW(weights, 0.02, max_norm=5, state_bits=bits)
    reference = Reference(weights, 0.02, max_norm=5)
    for step in range(20):
        give_gradients(weights, step)
        reference.step(weights)
        optimizer.step()
    exact = flat(reference.weights)
    rounding = (exact.to(dtype).double() - exact).norm()
    assert (flat(weights) - exact).norm() <= 1.05 * rounding + (0.025 if bits == 8 else 1e-3) * (
        exact - start
    ).norm()


@widths
@pytest.mark.parametrize("dtype", TYPES)
def test_the_bits_do_not_depend_on_the_threads(threads, dtype, bits):
    results = []
    for count in 1, 2, 5:
        threads(count)
        weights = parameters(dtype=dtype, shapes=[(300_001,), (7,), (300, 333)])
        optimizer = AdamW(weights, max_norm=1, ema=EMA(weights, 0.9), state_bits=bits)
        train(optimizer, range(3))
        results.append(snapshot(optimizer))
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("dtype", "lr"), [(torch.bfloat16, 1e-4), (torch.float16, 1e-5), (torch.bfloat16, 5e-6)]
)
def test_steps_too_small_for_the_weight_add_up(device, dtype, lr):
    ours, theirs = (nn.Parameter(torch.ones(8, dtype=dtype, device=device)) for _ in range(2))
    optimizers = AdamW([ours], lr, weight_decay=0), torch.optim.AdamW([theirs], lr, weight_decay=0)
    ours.grad = theirs.grad = torch.ones_like(ours)
    for _ in range(200):
        for optimizer in optimizers:
            optimizer.step()
    spacing = torch.finfo(dtype).eps / 2  # below 1
    exact = ours.double() + optimizers[0].state[ours]["correction"] * spacing / 256
    assert (theirs == 1).all()
    assert ours.tolist() == torch.full((8,), 1 - 200 * lr).to(dtype).tolist()
    assert (1 - exact).tolist() == pytest.approx([200 * lr] * 8, rel=0.05)


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_no_16_bit_value_is_changed_by_a_rate_of_zero(device, dtype):
    values = torch.arange(-(2**15), 2**15, 1 if device == "cpu" else 7).short().view(dtype).to(device)
    weight = nn.Parameter(values.clone())
    optimizer = AdamW([weight], 0)
    train(optimizer, range(2))
    assert_same(weight.detach(), values)
    # The user may overwrite a weight whose correction is not zero.
    for correction in -128, 127:
        optimizer.state[weight]["correction"].fill_(correction)
        train(optimizer, [2])
        is_finite = values.isfinite()
        assert_same(weight.detach()[is_finite], values[is_finite])
        assert_same(weight.isnan(), values.isnan())


@pytest.mark.parametrize("tiny", [1e-3, 1e-9, 1e-25, 0])
def test_at_8_bits_a_tiny_gradient_beside_a_huge_one_takes_no_wild_step(device, tiny):
    weight = nn.Parameter(torch.zeros(128, device=device))
    optimizer = AdamW([weight], 1, eps=1e-30, weight_decay=0, state_bits=8)
    for step in range(40):
        give_gradients([weight], step, tiny)
        weight.grad[0] = 1e6 if step != 20 else 1e30
        before = weight.detach().clone()
        optimizer.step()
        # Exactly, a step is at most about the rate. A square that underflows is float32's own limit.
        assert (weight - before)[: 1 if tiny == 1e-25 else None].abs().max() < 2
    assert weight.isfinite().all()
    assert tiny or not weight[1:].any()


def test_at_8_bits_a_moment_decays_when_its_gradients_stop(device):
    weight = nn.Parameter(torch.zeros(128, device=device))
    optimizer = AdamW([weight], 1, weight_decay=0, state_bits=8)
    for step in range(300):
        # The first two keep the block's scales fixed, and so wide that a step is a hundredth of a code.
        weight.grad = torch.full_like(weight, 1.0 if step == 0 else 0.0)
        weight.grad[:2] = torch.tensor([10, 1e-6])
        before = weight.detach().clone()
        optimizer.step()
    assert torch.equal(weight[2:], before[2:])
    wide = AdamW([weight])
    wide.load_state_dict(optimizer.state_dict())
    ratios = wide.state[weight]["exp_avg_sq"][2:] / (1e-3 * 0.999**299)
    assert ratios.mean().item() == pytest.approx(1, abs=0.03)
    assert 0.7 < ratios.min() <= ratios.max() < 1.3


@widths
def test_huge_gradients_are_clipped_and_stay_finite(device, bits):
    weights = parameters(device, shapes=[(200,)])
    reference = Reference(weights, max_norm=1e-3)
    give_gradients(weights, 0, 1e38)
    reference.step(weights)
    AdamW(weights, max_norm=1e-3, state_bits=bits).step()
    torch.testing.assert_close(flat(weights), flat(reference.weights), rtol=1e-6, atol=1e-7)
    unclipped = AdamW(weights, state_bits=bits)
    for _ in range(3):
        unclipped.step()
    assert not unclipped.skipped
    assert (flat(weights) - flat(reference.weights)).abs().max() < 4e-3


LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "with gaps": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "at an odd offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "negated": lambda t: torch._neg_view(-t),
}


@widths
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_any_layout_of_weight_and_gradient(device, dtype, bits):
    for name, lay_out in LAYOUTS.items():
        for of_weight in True, False:
            plain = parameters(device, dtype, [(3, 4, 5, 20)])
            other = [nn.Parameter(lay_out(plain[0].detach().clone()))] if of_weight else copy.deepcopy(plain)
            optimizers = [AdamW(each, 0.05, ema=EMA(each, 0.5), state_bits=bits) for each in (plain, other)]
            for step in range(3):
                give_gradients(plain, step)
                other[0].grad = (
                    plain[0].grad.clone() if of_weight and step else lay_out(plain[0].grad.clone())
                )
                for optimizer in optimizers:
                    optimizer.step()
            # Rounding at random, and the blocks, follow the order in memory.
            is_reordered = of_weight and name in ("channels_last", "transposed")
            tolerance = 0.02 if is_reordered and (bits, dtype) != (32, torch.float32) else 0
            found, expected = ([each[0], each[2]["averages"]] for each in map(snapshot, optimizers))
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=name)


def test_groups_missing_gradients_schedules_and_shared_memory_are_as_in_pytorch(device):
    results = []
    for kind, options in (AdamW, {}), (torch.optim.AdamW, {"foreach": False}):
        a, b, c, frozen = parameters(device, shapes=[(130,), (9,), (40,), (3,)])
        twin = nn.Parameter(a.detach()[100:])
        groups = [{"params": [a, twin, frozen], "weight_decay": 0.3}, {"params": [b], "betas": (0.7, 0.8)}]
        optimizer = kind(groups, torch.tensor(0.01, device=device), **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
        for step in range(8):
            if step == 5:
                optimizer.param_groups[1]["params"].append(c)

            def closure(step=step, weights=(a, c, b, twin), optimizer=optimizer):
                optimizer.zero_grad()
                give_gradients(weights[: 2 + step % 3], step)
                return step

            assert optimizer.step(closure) == step
            schedule.step()
        assert frozen not in optimizer.state
        results.append([a, b, c, frozen, [optimizer.state[p]["step"].item() for p in (a, b, c, twin)]])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


def test_many_parameters_of_mixed_types_are_each_updated_as_if_alone(device):
    together = [
        nn.Parameter(torch.full((1 + i % 3,), i / 64, dtype=TYPES[i % 7 % 3 * (i < 30)], device=device))
        for i in range(300)
    ]
    alone = copy.deepcopy(together)
    train(AdamW([{"params": [p], "lr": (1 + i) / 1000} for i, p in enumerate(together)]), [0])
    for i in *range(8), 255, 256, 299:
        alone[i].grad = together[i].grad
        AdamW([alone[i]], (1 + i) / 1000).step()
        assert_same(together[i], alone[i])


def test_a_float32_gradient_of_a_16_bit_weight(device):
    if not hasattr(torch.Tensor, "grad_dtype"):
        pytest.skip("a gradient has its weight's type before PyTorch 2.10")
    narrow, wide = (parameters(device, torch.bfloat16) for _ in range(2))
    train(AdamW(narrow, 0.1), [0])
    for p, other in zip(wide, narrow, strict=True):
        p.grad_dtype = torch.float32
        p.grad = other.grad.float()
    AdamW(wide, 0.1).step()
    assert_same(wide, narrow)


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_the_averages_are_those_of_a_separate_update(device, dtype, warmup):
    model = nn.ParameterList(
        [*parameters(device, dtype), nn.Parameter(torch.ones(4, dtype=torch.float64, device=device))]
    )
    fused, separate = (EMA(model, 0.6, warmup=warmup) for _ in range(2))
    optimizer = AdamW(model.parameters(), 0.1, ema=fused)
    for step in range(15):
        optimizer.zero_grad()
        give_gradients(list(model)[step % 4 : -1], step)
        with torch.no_grad():
            model[-1] += 1
        optimizer.step()
        separate.update()
    found, expected = fused.state_dict(), separate.state_dict()
    assert found["updates"] == expected["updates"] == 15
    torch.testing.assert_close(found["averages"], expected["averages"], rtol=1e-6, atol=1e-6)
    before = snapshot(optimizer)
    with fused.applied(), pytest.raises(RuntimeError, match="the model holds the averages"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@widths
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_skipped_step_leaves_no_mark(device, bad, bits):
    def run(skips):
        weights = parameters(device, torch.bfloat16)
        optimizer = AdamW(weights[1:], 0.1, ema=EMA(weights, 0.9, warmup=True), state_bits=bits)
        for step in range(3):
            if skips:
                give_gradients(weights, 9)
                weights[-1].grad[-1] = bad
                optimizer.step()
                assert optimizer.skipped
                assert not optimizer.grad_norm.isfinite()
            train(optimizer, [step])
            assert not optimizer.skipped
        return snapshot(optimizer)

    assert_same(run(skips=True), run(skips=False))


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_loss_scale_changes_nothing_but_an_overflow_lowers_it(device, guarded, unscales):
    plain, scaled = parameters(device), parameters(device)
    expected = AdamW(plain, max_norm=3)
    optimizer = AdamW(scaled, max_norm=9 if guarded else 3)
    scaler = torch.GradScaler(device, 1024.0, growth_interval=2)
    scaler.scale(torch.ones((), device=device))
    scales = []
    for step in range(5):
        give_gradients(scaled, step, scaler.get_scale())
        if step == 2:
            scaled[3].grad[5] = math.inf
        else:
            train(expected, [step])
        if unscales:
            scaler.unscale_(optimizer)
            scaled[3].grad.nan_to_num_()  # the scaler's own flag still counts
        guarded_step(optimizer, 3, scaler=scaler) if guarded else scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        assert optimizer.skipped == (step == 2)
    assert scales == [1024, 2048, 1024, 1024, 2048]
    assert_same([scaled, optimizer.grad_norm], [plain, expected.grad_norm])


def sparse(weights):
    weights[1].grad = weights[1].grad.to_sparse()


def retyped(dtype):
    def change(weights):
        weights[1].grad = None
        weights[1].data = weights[1].data.to(dtype)
        weights[1].grad = torch.ones_like(weights[1])

    return change


def expanded(weights):
    weights[1].data = weights[1].data[:1].expand(4)


def resized(weights):
    weights[1].grad = None
    weights[1].data = weights[1].data.repeat(2)
    weights[1].grad = torch.ones_like(weights[1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (sparse, "parameter 1 of group 0 has a sparse gradient"),
        (retyped(torch.float64), "is torch.float64; expected float32, bfloat16 or float16"),
        (retyped(torch.complex64), "is torch.complex64"),
        (expanded, "is an expanded view"),
        (resized, r"has shape \(4,\), but its weight has \(8,\)"),
    ],
)
def test_a_refused_step_changes_nothing(device, spoil, message):
    optimizer = AdamW(parameters(device, shapes=[(5,), (4,), (3,)]))
    spoil(train(optimizer, [0]))
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"betas": (0.9, 1)},
        {"betas": 0.9},
        {"eps": "small"},
        {"weight_decay": -1},
        {"max_norm": -1},
        {"state_bits": 16},
        {"ema": 0.999},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"AdamW: {next(iter(options))} is "):
        AdamW(parameters(), **options)


def test_a_differentiable_step_is_refused():
    with pytest.raises(ValueError, match="differentiable is set"):
        AdamW(parameters(), differentiable=True)


def test_it_takes_pytorch_s_arguments_in_their_places():
    ours, theirs = (inspect.signature(kind).parameters for kind in (AdamW, torch.optim.AdamW))
    assert [(p.name, p.kind, p.default) for p in list(ours.values())[: len(theirs)]] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize("option", [{"fused": True}, {"foreach": False}, {"capturable": True}])
def test_pytorch_s_choices_of_kernel_change_nothing(option):
    optimizers = [
        AdamW(parameters(), **option),
        AdamW([{"params": parameters(), **option}]),
        AdamW(parameters()),
    ]
    for optimizer in optimizers:
        train(optimizer, range(2))
    assert_same([snapshot(each) for each in optimizers[:2]], [snapshot(optimizers[2])] * 2)


@widths
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("options", ["amsgrad", "maximize", "amsgrad maximize"])
def test_amsgrad_and_maximize_follow_pytorch_in_float64(options, dtype, bits):
    options = {"lr": 0.02, "betas": (0.9, 0.5), **dict.fromkeys(options.split(), True)}
    ours = parameters(dtype=dtype)
    start, theirs = flat(ours), [nn.Parameter(p.detach().double()) for p in ours]
    optimizer = AdamW(ours, **options, max_norm=5, ema=EMA(ours, 0.5), state_bits=bits)
    stock, separate = torch.optim.AdamW(theirs, **options), EMA(ours, 0.5)
    for step in range(12):
        give_gradients(ours, step, math.nan)
        optimizer.step()
        train(optimizer, [step])
        separate.update()
        give_gradients(theirs, step)
        nn.utils.clip_grad_norm_(theirs, 5)
        stock.step()
        if step == 5:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    exact = flat(theirs)
    rounding, share = (exact.to(dtype).double() - exact).norm(), 0.04 if bits == 8 else 2e-3
    assert (flat(ours) - exact).norm() <= 1.05 * rounding + share * (exact - start).norm()
    found, expected = (flat(own["exp_avg"] for own in each.state.values()) for each in (optimizer, stock))
    assert (found - expected).norm() < share * expected.norm()
    torch.testing.assert_close(*(each.state_dict()["averages"] for each in (optimizer.ema, separate)))


def test_a_group_has_its_own_width():
    def build(weights, **options):
        return AdamW([{"params": weights[:1], **options}, {"params": weights[1:]}], 0.1, state_bits=8)

    together, apart = (parameters(shapes=[(300,), (400,)]) for _ in range(2))
    train(optimizer := build(together, state_bits=32), range(3))
    alone = AdamW(apart[:1], 0.1), AdamW(apart[1:], 0.1, state_bits=8)
    for step in range(3):
        give_gradients(apart, step)
        for each in alone:
            each.step()
    assert_same(together, apart)
    for options, name in ({"state_bits": 32}, "exp_avg"), ({}, "exp_avg_codes"):
        (loaded := build(together, **options)).load_state_dict(optimizer.state_dict())
        train(loaded, [3])
        states = loaded.state_dict()["state"]
        assert name in states[0]
        assert "exp_avg_codes" in states[1]
    with pytest.raises(ValueError, match="state_bits is 4"):
        build(together, state_bits=4)


def test_weights_that_share_memory_are_averaged_after_both_updates():
    (weight,) = parameters(shapes=[(130,)])
    both = [weight, nn.Parameter(weight.detach()[100:])]
    separate, optimizer = EMA(both, 0.5), AdamW(both, 0.1, ema=EMA(both, 0.5))
    train(optimizer, [0])
    separate.update()
    torch.testing.assert_close(*(each.state_dict()["averages"] for each in (optimizer.ema, separate)))


@pytest.mark.parametrize("warmup", [False, True])
def test_optimizers_that_share_an_ema_update_it_once(warmup):
    weights = parameters(shapes=[(5,), (6,), (7,), (8,)])
    shared, separate = (EMA(weights, 0.8, warmup=warmup) for _ in range(2))
    optimizers = [AdamW([p], 0.1, ema=shared) for p in weights[:3]]
    for step in range(10):
        weights[3].data += 1  # no optimizer has it
        if step == 4:
            shared.load_state_dict(copy.deepcopy(shared.state_dict()))
        if step == 6:
            optimizers[0] = AdamW(weights[:1], 0.1, ema=shared)
        if step == 8:
            optimizers.pop()
            weights[2].requires_grad_(False)
        for optimizer in optimizers[:: (-1) ** step]:
            train(optimizer, [step])
        separate.update()
    found, expected = shared.state_dict(), separate.state_dict()
    assert found["updates"] == 10
    torch.testing.assert_close(found["averages"], expected["averages"])


def test_each_of_a_shared_ema_s_averages_moves_with_its_own_optimizer():
    weights = parameters(shapes=[(5,), (6,)])
    shared, separate = EMA(weights, 0.8), [EMA(p, 0.8) for p in weights]
    optimizers = [AdamW([p], 0.1, ema=shared) for p in weights]
    for step, turn in enumerate([0, 0, 0, 1] * 3):
        give_gradients([weights[turn]], step, math.inf if step in (4, 7) else 1)
        optimizers[turn].step()
        if not optimizers[turn].skipped:
            separate[turn].update()
    expected = [each.state_dict()["averages"][0] for each in separate]
    torch.testing.assert_close(shared.state_dict()["averages"], expected)


def test_autograd_sees_the_write_and_a_model_may_be_cast_between_steps(device):
    model = nn.Linear(4, 4, device=device)
    optimizer = AdamW(model.parameters(), 0.1)
    for dtype in *TYPES, torch.float32:
        loss = model.to(dtype).weight.square().sum()
        before = flat(model.parameters())
        train(optimizer, [0])
        assert (flat(model.parameters()) - before).abs().max().item() == pytest.approx(0.1, abs=0.01)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inside_a_compiled_function_and_under_inference_mode():
    weights = [parameters() for _ in range(3)]
    optimizers = [AdamW(each, max_norm=1) for each in weights]
    steps = (
        optimizers[0].step,
        torch.compile(lambda: optimizers[1].step(), backend="eager"),
        torch.inference_mode()(optimizers[2].step),
    )
    for number in range(2):
        for each, step in zip(weights, steps, strict=True):
            give_gradients(each, number)
            step()
    for optimizer in optimizers:
        train(optimizer, [2])
    assert_same(weights[1:], weights[:1] * 2)


def test_seven_bytes_a_parameter():
    optimizer = AdamW(parameters(dtype=torch.bfloat16, shapes=[(100, 128)]), state_bits=8)
    (weight,) = train(optimizer, [0])
    tensors = [weight, weight.grad, *filter(torch.is_tensor, optimizer.state[weight].values())]
    assert sum(each.untyped_storage().nbytes() for each in tensors) == 7 * 12800 + 8 * 100 + 4


@pytest.mark.emulator
@widths
def test_the_kernel_never_waits_and_a_graph_of_it_takes_new_steps(
    emulated_torch, emulated_gpu, monkeypatch, bits
):
    weights, expected = (parameters(dtype=torch.bfloat16) for _ in range(2))
    optimizer, calls, kernel = AdamW(weights, 0.1, state_bits=bits), [], _core.update_adamw
    monkeypatch.setattr(_core, "update_adamw", lambda *given: calls.append(given) or kernel(*given))
    train(optimizer, [0])
    with emulated_gpu.held(), emulated.capturing(emulated_gpu.stream) as replay:
        kernel(*calls[0])
    for _ in range(2):
        replay()
    emulated.finish_all()
    train(AdamW(expected, 0.1, state_bits=bits), [0, 0, 0])
    assert_same(weights, expected)


@pytest.mark.gpu
@widths
def test_a_step_never_waits_and_can_be_captured(bits):
    def build():
        weights = parameters("cuda", torch.bfloat16)
        rate = torch.tensor(0.1, device="cuda")
        optimizer = AdamW(weights, rate, max_norm=1, ema=EMA(weights, warmup=True), state_bits=bits)
        return train(optimizer, [0]), rate, optimizer

    weights, rate, optimizer = build()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    others, other_rate, eager = build()
    for step, scale in enumerate([1, math.inf, 1]):
        give_gradients(others, step, scale)
        for p, other in zip(weights, others, strict=True):
            p.grad.copy_(other.grad)
        for each in rate, other_rate:
            each *= 0.5
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            eager.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert optimizer.skipped == eager.skipped == (step == 1)
    assert_same(snapshot(optimizer), snapshot(eager))
