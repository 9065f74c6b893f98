"""Runs a program plainly and under budgets that make it recompute, and compares all that it leaves behind."""

import contextlib
import gc
import hashlib
from types import SimpleNamespace

import torch

import stepkit
from stepkit.torch import MemoryBudget

SLOW_LINK = 1e-4  # GB/s. Whatever a test's timings are, plans then swap only what they cannot recompute.


def digest(tensor):
    raw = tensor.detach().cpu().contiguous().reshape(-1).clone().view(torch.uint8)
    return hashlib.sha256(raw.numpy()).hexdigest()


class Device:
    """The CPU, a GPU or the emulator's, with the allocator's own figures."""

    def __init__(self, tier):
        stepkit.use_virtual_memory()
        self.tier, self.name = tier, tier.device
        (torch.ones(64, 64, device=self.name) @ torch.ones(64, 64, device=self.name)).tanh()

    def level(self):
        return (
            stepkit._core.TensorCounter().count()[0]
            if self.tier.name == "cpu"
            else self.tier.allocator.memory_allocated()
        )

    def watch_peak(self):
        """Returns a function that gives the peak from now on."""
        if self.tier.name == "cpu":
            stepkit.reset_peak_memory("cpu")
            older = self.level() - stepkit.memory_stats("cpu").allocated_bytes
            return lambda: stepkit.memory_stats("cpu").peak_bytes + older
        self.tier.allocator.reset_peak_memory_stats()
        return self.tier.allocator.max_memory_allocated

    def budget(self, size, *state, link=SLOW_LINK, **options):
        budget = MemoryBudget(size, *state, device=self.tier.name, **options)
        if link:
            if not budget._swapper:
                budget._move_to(budget._choose_device())
            budget._swapper.assume_link(link)
        return budget

    def run(self, build, step, block, steps):
        """`build()` gives model and batch. `step(model, batch, block, number)` returns what to compare."""
        torch.manual_seed(0)
        model, batch = build()
        model, batch = model.to(self.name), batch.to(self.name)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.grad = torch.zeros_like(parameter)
        run = SimpleNamespace(results=[], peaks=[], reports=[], block=block(model), before=self.level())
        for number in range(steps):
            model.zero_grad(set_to_none=False)
            peak = self.watch_peak()
            results = step(model, batch, run.block, number)
            run.peaks.append(peak())
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            generators = [
                torch.get_rng_state(),
                *([torch.cuda.get_rng_state()] if self.name == "cuda" else []),
            ]
            run.results.append(
                [*map(digest, (*results, *gradients, *model.state_dict().values(), *generators))]
            )
            del results, gradients, generators
            if isinstance(run.block, MemoryBudget):
                run.reports.append(run.block.report())
        return run

    def compare(self, build, step=None, shares=(0.6,), steps=4, gives_model=False, **options):
        """A share is of the plain step's peak above what it starts with. Returns each budget's run."""
        step, runs = step or plain_step, []
        plain = self.run(build, step, lambda model: contextlib.nullcontext(), steps)
        growth = max(plain.peaks) - plain.before
        for share in shares:
            gc.collect()

            def block(model, share=share):
                size = self.level() + int(share * growth)
                return self.budget(size + min(size // 9, 18 << 20), *[model][:gives_model], **options)

            runs.append(run := self.run(build, step, block, steps))
            assert run.results == plain.results
            run.budget, run.trace = run.reports[-1].budget, run.block.trace()
            run.recomputed = [report.recomputed_bytes for report in run.reports]
            run.block.close()
            del run.block
        return runs


def plain_step(model, batch, block, number):
    with block:
        (loss := model(batch)).backward()
    return [loss.detach()]


class Layers(torch.nn.Module):
    """Residual layers, each of which applies `middle(x, layer)` between two matrix products."""

    def __init__(self, middle, depth=6, width=32, extra=torch.nn.Identity):
        super().__init__()
        self.middle, self.layers = middle, torch.nn.ModuleList()
        for _ in range(depth):
            parts = {"up": torch.nn.Linear(width, 2 * width), "down": torch.nn.Linear(2 * width, width)}
            self.layers.append(torch.nn.ModuleDict({**parts, "extra": extra()}))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer.down(self.middle(layer.up(x.tanh()), layer).sin().sigmoid())
        return x.square().mean()


def layers(middle=lambda x, layer: x, rows=512, **options):
    return lambda: (Layers(middle, **options), torch.randn(rows, 32))
