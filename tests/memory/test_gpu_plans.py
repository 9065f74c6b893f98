"""A GPU's steps take the time that their plans say.

The emulator's model of time stands in for the card. The host is charged only for its calls of CUDA, so no
real clock has a part in these times.
"""

import contextlib

import pytest
import torch
from timed_gpu import Card, TimedGpu

pytestmark = pytest.mark.parametrize(
    "tier", [pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.emulator])], indirect=True
)
CARD = Card(flops_per_ns=21, bytes_per_ns=2.5, link_bytes_per_ns=0.055, host_share=0)


def llama():
    """In bfloat16 its norms copy their inputs, which each block keeps for some calls longer."""
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
    model = LlamaModel(LlamaConfig(vocab_size=64, num_hidden_layers=8, **sizes))
    return model.bfloat16(), torch.randint(64, (2, 128))


def timed_steps(on, card, share, steps):
    """Returns the times of a plain step and of each step under a budget, and the last one's report."""
    model, batch = llama()

    def step(block):
        model.zero_grad()
        start = gpu.synchronize()
        with block:
            model(batch, use_cache=False).last_hidden_state.mean().backward()
        return gpu.synchronize() - start

    with TimedGpu(on.tier, card).running() as gpu:
        before, peak = on.level(), on.watch_peak()
        plain = step(contextlib.nullcontext())
        with contextlib.closing(on.budget(before + int(share * (peak() - before)), link=None)) as budget:
            times = [(on.watch_peak(), step(budget))[1] for _ in range(steps)]
            return plain, times, budget.report()


def test_copies_of_what_the_program_lets_go_of_late_do_not_stall_the_step(on):
    plain, times, report = timed_steps(on, CARD, share=0.35, steps=7)
    assert min(report.moved_bytes, report.recomputed_bytes) > 2**20
    assert report.stall_ms < 0.01 * plain
    assert times[-1] == pytest.approx(report.plan.predicted_ms, rel=0.04)


def test_a_host_that_records_slowly_does_not_lead_to_more_copies_than_can_be_hidden(on):
    _, quick, _ = timed_steps(on, CARD, share=0.35, steps=11)
    _, slow, report = timed_steps(on, CARD._replace(reading_ns=400_000), share=0.35, steps=11)
    assert slow[7] > 1.5 * quick[7]  # which is recorded
    assert slow[10] < 1.05 * quick[10]
    assert slow[10] == pytest.approx(report.plan.predicted_ms, rel=0.1)


def test_the_waits_of_a_step_that_is_bound_by_the_host_are_predicted(on):
    plain, times, report = timed_steps(on, CARD._replace(call_ns=200_000), share=2, steps=11)
    assert plain > 2 * timed_steps(on, CARD, share=2, steps=1)[0]
    assert times[-1] == pytest.approx(report.plan.predicted_ms, rel=0.1)
