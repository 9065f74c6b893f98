"""Language models with their real vocabulary, whose logits a budget computes in chunks, on the CPU."""

import gc

import pytest
import torch
import transformers as hf
from costs import at_most, slowdown
from recompute_models import checkpointing
from steps import MiB, Steps, budget_above
from swap_models import CausalLoss
from workers import finetune

import stepkit
from stepkit.torch import MemoryBudget

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore:.*ran in chunks")


@pytest.fixture(autouse=True)
def on_stepkit_s_allocator(device):
    if device != "cpu":
        pytest.skip("for the CPU")
    stepkit.use_virtual_memory()


def language_model(name, tokens, **changes):
    config = hf.AutoConfig.from_pretrained(name, **changes)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return CausalLoss(model), torch.randint(config.vocab_size, tokens)


def two_layers():
    return language_model(SMOLLM2, (2, 1024), num_hidden_layers=2)


def test_the_logits(show, seconds):
    def by_hand(tokens):
        model = steps.model.model
        hidden = model.model(input_ids=tokens, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)
        options = torch.nn.LinearCrossEntropyOptions()
        return torch.nn.functional.linear_cross_entropy(
            hidden, model.lm_head.weight, tokens[:, 1:].flatten(), options=options
        )

    steps = Steps(two_layers)
    steps.add("plain")
    steps.add("linear_cross_entropy, by hand", call=by_hand)
    steps.add_budget(ours := "a budget of 400 MiB", budget_above(400 * MiB))
    turns = steps.compare(seconds)
    for way in steps.ways:
        targets = {
            "1.15x": at_most(slowdown(turns, way, "plain"), 1.15),
            "400 MiB": steps.peaks[way] <= 400 * MiB,
        }
        show(f"two layers of SmolLM2 on 2,048 tokens, {steps.line(way)}", targets if way == ours else {})


def test_the_longest_sequence(show):
    """In the same 400 MiB above weights and gradients. Checkpointing's is found to 16 tokens."""

    def peak_at(length, context):
        steps.batch = torch.randint(1000, (1, length))
        return steps.add("any", context)

    steps, size = Steps(two_layers), 400 * MiB
    fits, too_long = 16, 1024
    while too_long - fits > 16:
        middle = (fits + too_long) // 2
        is_within = peak_at(middle, lambda: checkpointing(steps.blocks)) <= size
        fits, too_long = (middle, too_long) if is_within else (fits, middle)
    budget = budget_above(size)
    peak = peak_at(length := 8 * fits, lambda: budget)
    show(
        f"two layers of SmolLM2 in {size // MiB} MiB: checkpointing trains on at most {fits} tokens; a "
        f"budget's first step on {length}, 8 times as many, peaks at {peak / MiB:.0f} MiB",
        {"8x": peak <= size},
    )


def whisper():
    model = hf.WhisperForConditionalGeneration(hf.AutoConfig.from_pretrained("openai/whisper-tiny"))
    labels = torch.randint(50_000, (2, 64))
    return model, lambda: model(torch.randn(2, 80, 3000), labels=labels).loss


def with_loss(model, batch):
    return model, lambda: model(batch)


FIRST_STEPS = {
    "Whisper-tiny, on 2 clips": (whisper, 250),
    "distilgpt2, on 4 x 192 tokens": (
        lambda: with_loss(*language_model("distilbert/distilgpt2", (4, 192))),
        500,
    ),
    "six layers of SmolLM2, on 4 x 256": (
        lambda: with_loss(*language_model(SMOLLM2, (4, 256), num_hidden_layers=6)),
        600,
    ),
}


@pytest.mark.parametrize("name", FIRST_STEPS)
def test_a_first_step(show, name):
    """With the model and AdamW in the budget's care."""
    build, size = FIRST_STEPS[name]
    gc.collect()
    others = stepkit._core.TensorCounter().count()[0]
    model, loss = build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with (budget := MemoryBudget(others + size * MiB, model.train(), optimizer)):
        loss().backward()
        optimizer.step()
    report = budget.report()
    peak, chunks = (report.peak_bytes - others) / MiB, "in chunks" if report.approximations else "exact"
    show(
        f"the first step of {name}, within {size} MiB: {peak:.0f} MiB, {chunks}",
        {"1.05x": peak <= 1.05 * size},
    )


def test_smollm2_in_trainer_on_4096_tokens(show, tmp_path):
    figures = finetune(tmp_path, "--budget", "600MiB", shape=(2, 4, 1024, 1024))
    assert "ran in chunks" in figures["report"]
    show(
        f"SmolLM2-135M in Trainer, two steps of 4,096 tokens within 600 MiB: {figures['seconds']:.0f} s, and "
        f"the process grows by {figures['growth'] >> 20} MiB, or {figures['training_growth'] >> 20} once the "
        "model is loaded",
        {"768 MiB": figures["growth"] <= 768 * MiB},
    )
