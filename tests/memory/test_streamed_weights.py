"""Frozen and quantised weights, large buffers and autocast's casts, under a budget below their size."""

import collections
import contextlib
import copy
import ctypes
import gc
import warnings

import emulated
import pytest
import torch
from same_bits import digest
from swap_tiers import is_on_host
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepkit

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)

WIDTH, DEPTH, STEPS = 256, 24, 7


class Adapted(nn.Module):
    """A frozen layer beside a small trainable one, as in LoRA."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False)

    def forward(self, x):
        return x + (self.base(x) + self.up(self.down(x))).tanh()


class KeepsAView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = {"weight": [weight.t()]}
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.kept["weight"][0].t(), None


class HandWritten(nn.Linear):
    def forward(self, x):
        return KeepsAView.apply(x, self.weight)


class InBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 127, (WIDTH, 4 * WIDTH), dtype=torch.int8))

    def forward(self, x):
        return x @ (self.codes[:, :WIDTH] / 2000)


def frozen(kind=nn.Linear):
    return kind(WIDTH, WIDTH, bias=False).requires_grad_(False)


def in_4_bits(device, **options):
    from bitsandbytes.nn import Linear4bit

    return nn.Sequential(*(Linear4bit(WIDTH, WIDTH, bias=False, **options) for _ in range(3))).to(device)


def in_8_bits(device):
    from bitsandbytes.nn import Linear8bitLt

    layers = (Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False) for _ in range(2))
    return nn.Sequential(*layers).to(device)


def torchao_int8(device):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(layers := nn.Sequential(frozen(), frozen()).to(device), Int8WeightOnlyConfig())
    return layers


def torchao_nf4(device):
    from torchao.quantization import to_nf4

    layers = nn.Sequential(*(frozen() for _ in range(3))).to(device)
    for layer in layers:
        layer.weight = nn.Parameter(to_nf4(layer.weight, 64, 64), requires_grad=False)
    return layers


BASES = {
    "plain": lambda device: frozen(),
    "a Function keeps a view": lambda device: frozen(HandWritten),
    "buffers": lambda device: InBuffers(),
    "bitsandbytes, 4 bits": lambda device: in_4_bits(device, quant_type="nf4", compress_statistics=False),
    "bitsandbytes, 4 bits, nested scales": in_4_bits,
    "bitsandbytes, 8 bits": in_8_bits,
    "torchao, int8": torchao_int8,
    "torchao, NF4": torchao_nf4,
}


def train(on, build, step, budget=None, steps=STEPS):
    """Returns the results, and the budget's reports. `budget` is above the memory that is in use before."""
    gc.collect()
    torch.manual_seed(0)
    before = on.level()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = build().to(on.name)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    block = on.budget(before + budget, model, optimizer, link=None) if budget else contextlib.nullcontext()
    results, reports, peaks = [], [], []
    for number in range(steps):
        batch = torch.randn(4, WIDTH).to(on.name)
        peak = on.watch_peak()
        with block:
            (loss := step(model, batch, number)).backward()
            optimizer.step()
            optimizer.zero_grad()
        peaks.append(peak() - before)
        results.append(loss.item())
        reports += [block.report()] if budget else []
    with block, torch.no_grad():
        results.append(digest(model(batch)))
    results += [digest(p) for p in model.parameters() if p.requires_grad]
    if budget:
        block.close()
    return results, reports, peaks


def compare(on, build, step, budget, unforeseen=0, **options):
    expected, _, plain_peaks = train(on, build, step, **options)
    results, reports, peaks = train(on, build, step, budget, **options)
    assert results == expected
    assert max(peaks[2:]) - unforeseen <= budget < 0.6 * plain_peaks[-1]
    return reports


def forward(model, batch, number):
    return model(batch).square().mean()


def checkpointed(model, batch, number):
    for block in model:
        batch = checkpoint(block, batch, use_reentrant=False)
    return batch.square().mean()


@pytest.mark.parametrize("name", BASES)
@pytest.mark.slow(but="4 bits-")
def test_a_frozen_model_trains_in_less_than_its_size(on, name):
    def build():
        return nn.Sequential(*(Adapted(BASES[name](on.name)) for _ in range(2 * DEPTH)))

    reports = compare(on, build, forward, 3 << 20, steps=4)
    if name not in ("buffers", "torchao, int8"):  # those save what they unpack
        assert reports[-1].moved_bytes < 1 << 20


@pytest.mark.parametrize("name", ["plain", "bitsandbytes, 4 bits", "torchao, int8"])
@pytest.mark.slow(but="torchao")
def test_it_does_so_under_checkpointing(on, name):
    def build():
        return nn.Sequential(*(Adapted(BASES[name](on.name)) for _ in range(2 * DEPTH)))

    compare(on, build, checkpointed, 3 << 20, steps=3)


def test_quantised_weights_can_be_saved_and_copied_after_an_interrupt(on):
    torch.manual_seed(0)
    model = nn.Sequential(*(Adapted(in_4_bits(on.name)) for _ in range(DEPTH))).to(on.name)
    expected = {name: digest(each) for name, each in model.state_dict().items()}
    gc.collect()
    budget = on.budget(on.level() - (1 << 20), model, link=None)

    def interrupt(*_):
        raise KeyboardInterrupt

    for register in (model[9].register_forward_hook, model[9].register_full_backward_hook):
        with register(interrupt), pytest.raises(KeyboardInterrupt), budget:
            model(torch.ones(4, WIDTH, device=on.name)).sum().backward()
        assert any(is_on_host(p) for p in model.parameters())
        for each in (model, copy.deepcopy(model)):
            assert {name: digest(tensor) for name, tensor in each.state_dict().items()} == expected
        del each


def test_a_weight_that_is_exported_stays_though_its_function_keeps_a_view(on):
    model = nn.Sequential(*(Adapted(frozen(HandWritten)) for _ in range(DEPTH))).to(on.name)
    gc.collect()
    budget = on.budget(on.level() - (4 << 20), model, link=None)
    export = torch.from_dlpack(model[3].base.weight.t())
    for _ in range(3):
        with budget:
            model(torch.ones(4, WIDTH, device=on.name)).sum().backward()
    assert export.data_ptr() == model[3].base.weight.data_ptr()
    assert is_on_host(model[4].base.weight) or is_on_host(model[12].base.weight)


WRITES = {
    "in place": lambda weight: weight[100, 77].add_(1),
    "through .data": lambda weight: weight.data[100, 77].add_(1),
    "through the storage": lambda weight: weight.new_empty(0).set_(weight.untyped_storage()).mul_(1.5),
    "raw element": lambda weight: weight.new_empty(0).set_(weight.untyped_storage())[5077].add_(1),
    "raw list": lambda weight: torch._foreach_mul_([weight.new_empty(0).set_(weight.untyped_storage())], 1.5),
    "by stepkit's kernel": lambda weight: stepkit.scale_([weight.data], 1.5),
    "new data": lambda weight: setattr(weight, "data", weight * 2),
}


@pytest.mark.parametrize("how", WRITES)
def test_a_write_to_a_frozen_weight_just_before_its_use_is_seen(on, how):
    """On a GPU the weight is being fetched by then."""

    def step(model, batch, number):
        for place, block in enumerate(model):
            if number in (3, 6) and place % 3 == 2:
                WRITES[how](block.base.weight)
            batch = block(batch)
        return batch.square().mean()

    new_weight = 4 * WIDTH * WIDTH * (how == "new data")
    compare(on, lambda: nn.Sequential(*(Adapted(frozen()) for _ in range(DEPTH))), step, 3 << 20, new_weight)


def test_a_write_that_lands_long_after_it_was_queued_is_seen(on):
    """As one in a stream of the program's does. It has its address before any fetch could begin."""

    def step(model, batch, number):
        weights = [block.base.weight for block in model]
        addresses = [each.data_ptr() if number == 5 and is_on_host(each) else None for each in weights]
        for block, weight, address in zip(model, weights, addresses, strict=True):
            if address:
                if on.name == "cuda":
                    torch.cuda.synchronize()
                ctypes.c_float.from_address(address + 4 * 5077).value = 3
                written.append(address)
            elif number == 5:
                weight.view(-1)[5077] = 3
            batch = block(batch)
        return batch.square().mean()

    written = []
    compare(on, lambda: nn.Sequential(*(Adapted(frozen()) for _ in range(DEPTH))), step, 3 << 20)
    assert len(written) > DEPTH // 2


def resized(weight):
    weight.untyped_storage().resize_(weight.nbytes + 512)
    weight.mul_(1)


@pytest.mark.parametrize("change", [resized, torch._lazy_clone])
def test_a_frozen_weight_s_host_copy_can_be_resized_or_shared(on, change):
    model = nn.Sequential(*(Adapted(frozen()) for _ in range(DEPTH))).to(on.name)
    batch, weight = torch.ones(4, WIDTH, device=on.name), model[DEPTH // 2].base.weight
    expected = digest(model(batch)), digest(weight)
    gc.collect()
    budget, clone = on.budget(on.level() - (3 << 20), model, link=None), None
    for number in range(5):
        if number == 3:
            assert is_on_host(weight)
            # A host copy can be shared only while it is watched, and only before PyTorch 2.13.
            is_allowed = change is resized or torch._C._is_cow_tensor(weight)
            with contextlib.nullcontext() if is_allowed else pytest.raises(RuntimeError):
                clone = change(weight)
        with budget:
            (result := model(batch)).sum().backward()
        assert (digest(result), digest(weight)) == expected
    weight.zero_()
    budget.close()
    assert clone is None or digest(clone) == expected[1]


def test_on_a_gpu_frozen_weights_are_fetched_ahead_of_their_use_and_only_once(on):
    def step(model, batch, number):
        ahead.clear()
        if on.tier.emulated:
            emulated.journal()
        for block in model:
            batch = block(batch)
            in_place = sum(p.nbytes for p in model.parameters() if not is_on_host(p))
            ahead.append(on.level() - before - in_place)
        if on.tier.emulated:
            calls[:] = [collections.Counter(line.split()[0] for line in emulated.journal())]
        return batch.square().mean()

    def build():
        return nn.Sequential(Adapted(frozen()), *(frozen() for _ in range(DEPTH - 1)))

    gc.collect()
    ahead, calls, before = [], [], on.level()
    train(on, build, step, 3 << 20)
    staged = [size >= 4 * WIDTH * WIDTH + 20 * 1024 * place for place, size in enumerate(ahead)]
    assert sum(staged) > DEPTH // 3 if on.tier.name == "cuda" else not any(staged)
    for counts in calls:
        assert DEPTH // 3 < counts["copy"] <= DEPTH
        # One kernel takes a fetched weight's checksums, and one looks for changes when it leaves.
        assert counts["launch"] <= counts["copy"] + DEPTH


def used_twice(model, batch, number):
    return model(model(batch)).float().square().mean()


def with_a_teacher_pass(model, batch, number):
    result = model(batch)
    with torch.no_grad():
        target = model(-batch)
    return (model(result) - target).float().square().mean()


@pytest.mark.parametrize("step", [forward, used_twice, checkpointed, with_a_teacher_pass])
@pytest.mark.slow(but="used_twice")
def test_autocast_s_casts_move_and_keep_the_bits(on, step):
    def under_autocast(model, batch, number):
        with torch.autocast(on.name, torch.bfloat16):
            return step(model, batch, number)

    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2 * DEPTH)))

    # The casts take 6 MiB. A weight that is used twice keeps its first gradient until it has the second.
    compare(on, build, under_autocast, (3 if step in (forward, checkpointed) else 9) << 20)


def test_autocast_s_casts_do_not_pin_a_model_in_evaluation(on):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2 * DEPTH))).to(on.name)
    batch = torch.ones(4, WIDTH, device=on.name)
    with torch.no_grad(), torch.autocast(on.name, torch.bfloat16):
        expected = digest(model(batch))
    gc.collect()
    budget = on.budget(on.level() - (9 << 20), model, link=None)
    for _ in range(3):
        with budget, torch.no_grad(), torch.autocast(on.name, torch.bfloat16):
            assert digest(model(batch)) == expected
    assert budget.report().overshoot_bytes == 0
