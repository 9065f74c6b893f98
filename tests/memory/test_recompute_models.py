"""Recomputation keeps the bits of real models, however they are trained."""

import contextlib
import functools
import gc

import pytest
import torch
from recompute_models import MODELS, blocks_of, checkpointing, t5, with_lora
from same_bits import layers, plain_step
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from stepkit.swap import BudgetError

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


def small(name):
    return functools.partial((MODELS | {"T5": t5})[name], small=True)


def autocast_step(model, batch, block, number):
    with block:
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch)
        loss.backward()
    return [loss.detach()]


def assert_recomputes_within_the_budget(runs):
    for run in runs:
        assert min(run.recomputed[2:]) > 0
        assert max(run.peaks[2:]) <= run.budget
        assert all(
            peak <= run.budget + r.overshoot_bytes for peak, r in zip(run.peaks, run.reports, strict=True)
        )


@pytest.mark.parametrize("step", [plain_step, autocast_step])
@pytest.mark.parametrize("name", MODELS)
def test_the_four_models(on, name, step):
    assert_recomputes_within_the_budget(
        on.compare(small(name), step, shares=(0.8, 0.7) if name == "ResNet-50" else (0.75, 0.6))
    )


@pytest.mark.hub
@pytest.mark.large
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["in full", "with LoRA"])
def test_smollm2_with_its_key_value_cache(on, adapt):
    import transformers

    def build():
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return adapt(model).train(), torch.randint(49152, (1, 64))

    def step(model, batch, block, number):
        with block:
            output = model(input_ids=batch, labels=batch)
            output.loss.backward()
        return [output.loss.detach(), output.past_key_values.layers[-1].keys.detach()]

    # In full, most of the peak is the embedding's gradient, and only swapping weights makes room for that.
    (run,) = on.compare(build, step, shares=(0.55,), steps=3, gives_model=adapt is not with_lora)
    assert run.recomputed[-1] > 0


@pytest.mark.parametrize("link", [0.3, 0.5, 5, 42])
@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_plans_that_mix_swapping_and_recomputing(on, name, link):
    """At 42 GB/s the CPU's kernels hide all that is moved, unless the copies take their cores."""
    (run,) = on.compare(small(name), shares=(0.55,), steps=7, link=link)
    assert max(run.peaks[2:]) <= run.budget
    assert all(report.moved_bytes + report.recomputed_bytes > 0 for report in run.reports)


def test_a_faster_link_moves_more_and_recomputes_less(on):
    slow, fast = (on.compare(layers(), shares=(0.45,), link=link)[0].reports[-1] for link in (0.01, 500))
    assert slow.moved_bytes < fast.moved_bytes
    assert slow.recomputed_bytes > fast.recomputed_bytes


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("name", [*MODELS, "T5"])
def test_checkpointing_s_peak_is_met_without_swapping(on, name, stride):
    def checkpointed(model, batch, block, number):
        with checkpointing(blocks_of(model)[::stride]):
            return plain_step(model, batch, block, number)

    theirs = on.run(small(name), checkpointed, lambda model: contextlib.nullcontext(), 1)
    growth = theirs.peaks[0] - theirs.before
    gc.collect()
    ours = on.run(small(name), plain_step, lambda model: on.budget(on.level() + growth, swap=False), 4)
    assert ours.results[0][0] == theirs.results[0][0]  # the loss; checkpointing updates statistics twice
    assert ours.peaks[-1] - ours.before <= growth
    assert [report.moved_bytes for report in ours.reports[1:]] == [0, 0, 0]


@pytest.mark.parametrize("name", ["Llama", "ResNet-50"])
def test_without_swapping_nothing_moves(on, name):
    (run,) = on.compare(small(name), shares=(0.7,), steps=5, link=None, swap=False)
    assert [(report.moved_bytes, report.plan.moved_bytes) for report in run.reports[2:]] == [(0, 0)] * 3
    assert_recomputes_within_the_budget([run])
    assert run.reports[-1].recomputed_bytes == pytest.approx(run.reports[-1].plan.recomputed_bytes, rel=0.5)


def test_without_recomputing_nothing_runs_twice(on):
    with FlopCounterMode(display=False) as plain:
        on.compare(layers(), shares=())
    with FlopCounterMode(display=False) as both:
        (run,) = on.compare(layers(), shares=(0.4,), recompute=False)
    assert both.get_total_flops() == 2 * plain.get_total_flops()
    assert (run.trace.calls, run.reports[0].recompute_ms, run.reports[-1].moved_bytes > 0) == ((), 0, True)


def test_a_budget_that_only_swapping_could_keep_is_refused(on):
    with pytest.raises(BudgetError, match=r"without swapping, the least .* Allow swapping"):
        on.compare(layers(), shares=(0.6,), recompute=False, swap=False)


def test_weights_are_swapped_and_replayed_from(on):
    def step(model, batch, block, number):
        results = plain_step(model, batch, block, number)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        return results

    (run,) = on.compare(small("Llama"), step, shares=(-0.05,), steps=5, gives_model=True)
    assert run.recomputed[-1] > 0 < run.reports[-1].moved_bytes


def accumulating(model, batch, block, number):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with block:
        for part in (batch, batch.flip(0)):
            (loss := model(part)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        model(batch).backward()
    return [loss.detach()]


def retaining(model, batch, block, number):
    with block:
        loss = model(batch)
        loss.backward(retain_graph=True)
        loss.square().backward()
    return [loss.detach()]


def with_a_gradient_penalty(model, batch, block, number):
    with block:
        loss = model(batch := batch.clone().requires_grad_())
        (gradient,) = torch.autograd.grad(loss, batch, create_graph=True)
        (loss + gradient.square().sum()).backward()
    return [gradient.detach()]


def once_after_the_block(model, batch, block, number):
    with block:
        loss = model(batch)
        if number != 3:
            loss.backward()
    if number == 3:
        with torch.no_grad():
            model.layers[0].up.bias.add_(1)  # which autograd has not saved
        loss.backward()
    return [loss.detach()]


def updating_before_backward(model, batch, block, number):
    optimizer = torch.optim.SGD([layer.up.bias for layer in model.layers], 1, weight_decay=0.5, fused=True)
    with block:
        loss = model(batch)
        if number == 3:
            optimizer.step()
        loss.backward()
    return [loss.detach()]


@pytest.mark.parametrize(
    "step", [accumulating, retaining, with_a_gradient_penalty, once_after_the_block, updating_before_backward]
)
def test_ways_to_run_backward(on, step):
    dropping = layers(lambda x, layer: nn.functional.dropout(x, 0.2))
    runs = on.compare(dropping, step, shares=(0.7, 0.45), steps=5)
    assert all(min(run.recomputed[2:]) > 0 for run in runs)


def test_control_flow_that_depends_on_the_data(on):
    def middle(x, layer):
        x = x * 2 if torch.rand(()) < 0.85 else x + 1
        return x.cos() if x[0, 0].item() > -2 else x[:, torch.randperm(64, device=x.device)].cos().cos()

    (run,) = on.compare(layers(middle, depth=4), shares=(0.6,), steps=12)
    assert sum(size > 0 for size in run.recomputed) >= 6


def test_a_new_length_is_planned_at_once(on):
    def step(model, batch, block, number):
        return plain_step(model, batch[:, : (64, 44, 52, 41, 60, 47, 57)[number]], block, number)

    (run,) = on.compare(small("GPT-2"), step, shares=(0.35,), steps=7)
    assert min(run.recomputed[1:]) > 0
    assert max(run.peaks[2:]) <= run.budget
    assert max(report.moved_bytes for report in run.reports[2:]) < run.reports[0].moved_bytes / 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_programs_own_checkpoints(on, reentrant):
    def middle(x, layer):
        return torch.utils.checkpoint.checkpoint(layer.extra, x * 2, use_reentrant=reentrant).cos()

    build = layers(middle, extra=lambda: nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.GELU()))
    assert_recomputes_within_the_budget(on.compare(build))


def test_every_other_block_checkpointed(on):
    def step(model, batch, block, number):
        with checkpointing(blocks_of(model)[1::2]):
            return plain_step(model, batch, block, number)

    assert_recomputes_within_the_budget(on.compare(small("GPT-2"), step, shares=(0.75,)))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it
@pytest.mark.parametrize("what", ["a module", "a function"])
def test_compiled_blocks(on, what):
    def function(x):
        return nn.functional.dropout(x.cos() * x)

    def extra():
        block = nn.Sequential(nn.LayerNorm(64), nn.Dropout(), nn.GELU())
        return torch.compile(block, backend="aot_eager", fullgraph=True) if what == "a module" else block

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    build = layers(lambda x, layer: layer.extra(x) if what == "a module" else compiled(x), extra=extra)
    try:
        assert_recomputes_within_the_budget(on.compare(build, shares=(0.7,)))
    finally:
        torch.compiler.reset()


def test_the_report_and_the_chart_show_replays(on, tmp_path):
    (run,) = on.compare(layers())
    (report := run.reports[-1]).save(tmp_path / "memory.html")
    assert 0 < report.recompute_ms < report.step_ms
    assert "recomputed" in str(report)
    assert '<rect class="replay"' in (tmp_path / "memory.html").read_text()
    assert sum(report.peak_by_kind.values()) == report.peak_bytes
    assert report.tradeoff[-2][1] < report.tradeoff[-1][1] * 2, "on this link, only recomputing is that cheap"
