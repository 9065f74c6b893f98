"""The steps that swapping is measured on, the other ways to shrink them, and a plot of the lot."""

import contextlib

import swap_models
import torch
from plots import save_plot

import stepkit
from stepkit.torch import SwapScheduler

CPU_WORKLOADS = {
    "transformer": lambda: swap_models.transformer(8, 256, 512, 8),
    "resnet50": lambda: swap_models.resnet(8, 224, 64, (3, 4, 6, 3)),
    "distilgpt2": lambda: swap_models.distilgpt2(1, 512),
}


class LlamaBody(swap_models.CausalLoss):
    def forward(self, tokens):
        return self.model(input_ids=tokens, use_cache=False).last_hidden_state.mean()


def gpt2(device):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = swap_models.CausalLoss(GPT2LMHeadModel(GPT2Config()))
    return model.to(device), torch.randint(50_000, (8, 1024), device=device)


def llama1b(device, shrink=1, has_head=False):
    """`shrink` divides the sequence, the vocabulary, the widths and the numbers of heads."""
    from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

    sizes = {
        "vocab_size": 128_256,
        "max_position_embeddings": 4096,
        "hidden_size": 2048,
        "intermediate_size": 8192,
    }
    config = LlamaConfig(
        num_hidden_layers=16,
        num_attention_heads=32 // min(shrink, 8),
        num_key_value_heads=8 // min(shrink, 8),
        tie_word_embeddings=True,
        **{name: size // shrink for name, size in sizes.items()},
    )
    with torch.device(device):
        model = (
            swap_models.CausalLoss(LlamaForCausalLM(config)) if has_head else LlamaBody(LlamaModel(config))
        )
        return model.bfloat16(), torch.randint(128_000 // shrink, (2, 4096 // shrink))


GPU_WORKLOADS = {
    "gpt2": gpt2,
    "llama1b": llama1b,
    "resnet50": lambda device: swap_models.resnet(256, 224, 64, (3, 4, 6, 3), device),
}


def context_for(way, budget, device):
    """The ways that recompute also need `swap_models.checkpointed`."""
    if way == "save_on_cpu":
        return torch.autograd.graph.save_on_cpu(pin_memory=device != "cpu")
    if way == "TRL":
        from trl.models.activation_offloading import OffloadActivations

        return OffloadActivations()
    return contextlib.nullcontext() if budget is None else SwapScheduler(budget, device=device)


def forward_and_backward(model, batch, context):
    model.zero_grad()
    with context:
        model(batch).backward()
    stepkit.synchronize(batch.device)


def plot(name, title, memory, points):
    """`points` are (way, peak bytes, milliseconds). Returns where it saved them."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for way, marker in zip(dict.fromkeys(point[0] for point in points), "sox^Dv", strict=False):
        peaks, times = zip(*sorted(point[1:] for point in points if point[0] == way), strict=True)
        axes.plot([peak / 2**20 for peak in peaks], times, marker=marker, label=way)
    axes.set(title=title, xlabel=f"{memory} (MiB)", ylabel="forward and backward (ms)")
    axes.set_ylim(0, 1.15 * max(point[2] for point in points))
    axes.grid(alpha=0.3)
    axes.legend()
    return save_plot(figure, name)
