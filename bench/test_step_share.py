"""How much of a whole training step the kernels are."""

import statistics
import time

import swap_models
import torch

import stepkit
from stepkit.torch import EMA, clip_grad_norm_


def test_share_of_a_step(show, device):
    model, batch = swap_models.distilgpt2(4, 256, device)
    optimizer, ema = torch.optim.AdamW(model.parameters(), fused=True), EMA(model)
    parts = {
        "forward and backward": lambda: model(batch).backward(),
        "clipping": lambda: clip_grad_norm_(model, 0.01),
        "AdamW": optimizer.step,
        "EMA": ema.update,
    }
    seconds = {name: [] for name in parts}
    for _ in range(4):
        optimizer.zero_grad()
        for name, part in parts.items():
            start = time.perf_counter()
            part()
            stepkit.synchronize(device)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    total = sum(medians.values())
    shares = ", ".join(f"{name} {part / total:.1%}" for name, part in medians.items())
    show(f"distilgpt2, 4 x 256 tokens, {total:.2f} s a step: {shares}", {})
