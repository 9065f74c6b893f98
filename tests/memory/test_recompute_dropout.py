"""On the CPU, a dropout mask is kept as bits, and a replay draws no random numbers."""

import contextlib
import subprocess
import sys
import textwrap

import pytest
import torch
from same_bits import layers, plain_step
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from stepkit.swap import BudgetError
from stepkit.torch._budget.masks import KnownMask
from stepkit.torch._budget.recomputer import Recomputer
from stepkit.torch._budget.replays import ReplayParts

pytestmark = pytest.mark.parametrize("tier", ["cpu"], indirect=True)
WRONG_STATE = torch.Generator().manual_seed(99).get_state()


def attention(x, layer):
    heads = x.view(4, 2, -1, 64)
    return F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), dropout_p=0.1).reshape(x.shape)


def attention_layer(x, layer):
    rows = x.view(-1, 4, 64)
    return layer.extra(rows, rows, rows)[0].view(x.shape)


def in_type(dtype):
    return lambda x, layer: F.dropout(x.to(dtype).repeat(4, 1, 1), 0.3).sin().sum(0).float()


DROPOUTS = {
    "plain": lambda x, layer: F.dropout(x, 0.2),
    "in place": lambda x, layer: F.dropout(x, 0.2, inplace=True),
    "transposed": lambda x, layer: F.dropout(x.t(), 0.2).t(),
    "an odd size": lambda x, layer: torch.cat([F.dropout(x[:-1, :-1], 0.2), x[:-1, -1:]], 1)[
        [*range(511), 0]
    ],
    "alpha": lambda x, layer: F.alpha_dropout(x, 0.2, training=True),
    "of channels": lambda x, layer: F.dropout1d(x.view(4, -1, 16), 0.2).view(x.shape),
    "nearly all": lambda x, layer: F.dropout(x, 1 - 1e-7) + x,
    "bfloat16": in_type(torch.bfloat16),
    "float16": in_type(torch.float16),
    "float64": in_type(torch.float64),
    "attention": attention,
    "an attention layer": attention_layer,
}


def forgetting_the_generator(monkeypatch):
    """A step in which, after the first, a replay that draws gets the wrong numbers."""

    def step(model, batch, block, number):
        with monkeypatch.context() as patch:
            if number > 0:
                patch.setattr(Recomputer, "generator_state", lambda *_: WRONG_STATE)
            return plain_step(model, batch, block, number)

    return step


@pytest.mark.parametrize("name", DROPOUTS)
def test_replays_have_the_same_bits_and_draw_nothing(on, name, monkeypatch):
    replayed = []
    monkeypatch.setattr(ReplayParts, "known_mask", lambda _, *given: replayed.append(1) or KnownMask(*given))
    build = layers(DROPOUTS[name], depth=10, extra=lambda: nn.MultiheadAttention(64, 2, dropout=0.1))
    on.compare(build, forgetting_the_generator(monkeypatch), shares=(0.4,), swap=False)
    assert replayed


def test_other_random_numbers_are_drawn_again(on, monkeypatch):
    build = layers(lambda x, layer: x * torch.rand_like(x), depth=10)
    on.compare(build, shares=(0.4,), swap=False)
    with pytest.raises(RuntimeError, match="its replay gave other bits"):
        on.compare(build, forgetting_the_generator(monkeypatch), shares=(0.4,), swap=False)


def test_the_program_s_dispatch_mode_sees_no_replay(on):
    flops = []

    def step(model, batch, block, number):
        with block:
            loss = model(batch)
            with FlopCounterMode(display=False) as counter:
                loss.backward()
        flops.append(counter.get_total_flops())
        return [loss.detach()]

    (run,) = on.compare(layers(attention), step, shares=(0.4,), swap=False)
    assert run.recomputed[-1] > 0
    assert len(set(flops)) == 1


@pytest.mark.parametrize("name", ["plain", "bfloat16", "attention"])
def test_the_plan_has_room_for_the_packed_masks(on, name):
    (run,) = on.compare(layers(DROPOUTS[name]), shares=(0.4,), swap=False)
    assert [report.moved_bytes for report in run.reports[1:]] == [0, 0, 0]
    assert max(run.peaks[1:]) <= run.budget


def test_a_mask_is_made_from_its_bits_alone(on):
    (run,) = on.compare(layers(DROPOUTS["plain"]))
    sizes = [
        ([run.trace.sizes[b] for b in c.reads], [run.trace.sizes[b] for b in c.writes])
        for c in run.trace.calls
    ]
    assert sizes.count(([512 * 64 // 8], [512 * 64 * 4])) == 6  # one for each layer


@pytest.mark.parametrize("name", ["plain", "attention"])
def test_a_rate_or_a_type_that_changes_between_steps(on, name):
    def middle(x, layer):
        x = x.to(layer.dtype)
        if name == "plain":
            return F.dropout(x, layer.rate).float()
        heads = x.view(4, 2, -1, 64)
        return (
            F.scaled_dot_product_attention(heads, heads, heads, dropout_p=layer.rate).reshape(x.shape).float()
        )

    def step(model, batch, block, number):
        for layer in model.layers:
            layer.rate = (0.1, 0.1, 0.1, 0.5, 0, 1, 0.1, 0.3, 0.3)[number]
            layer.dtype = torch.bfloat16 if number > 6 else torch.float32
        return plain_step(model, batch, block, number)

    (run,) = on.compare(layers(middle), step, shares=(0.5,), steps=9)
    assert min(run.recomputed[1:4]) > 0


@pytest.mark.parametrize("change", ["keys need gradients", "weights are returned", "keys are broadcast"])
def test_a_call_that_comes_to_save_other_tensors(on, change):
    """Attention to one key has weights that are all 1, and so look like a mask."""

    def middle(x, layer):
        if change == "weights are returned":
            rows = x.view(-1, 4, 64)
            return layer.extra(rows, rows[:1], rows[:1], need_weights=layer.is_late)[0].view(x.shape)
        queries = x.view(4, -1, 64)
        if change == "keys are broadcast":
            keys = torch.linspace(0, 1, 64 * 64).view(1, 64, 64).repeat(1 if layer.is_late else 4, 1, 1)
            return F.scaled_dot_product_attention(queries, keys, keys, dropout_p=0.5).view(x.shape)
        keys = queries[:, :1].cos()
        keys = keys if layer.is_late else keys.detach()
        return F.scaled_dot_product_attention(queries, keys, queries[:, :1], dropout_p=0.5).view(x.shape)

    def step(model, batch, block, number):
        for layer in model.layers:
            layer.is_late = number > 2
        return plain_step(model, batch, block, number)

    build = layers(middle, extra=lambda: nn.MultiheadAttention(64, 2, dropout=0.5))
    (run,) = on.compare(build, step, shares=(0.4,), steps=6)
    assert run.recomputed[-1] > 0


@pytest.mark.subprocess
def test_replays_work_after_ctrl_c_in_the_first_of_a_process(tier):
    script = """
        import torch
        from stepkit.torch import MemoryBudget
        from stepkit.torch._budget.masks import MaskFinder

        def interrupt(*_):
            MaskFinder.__torch_dispatch__ = usual
            raise KeyboardInterrupt

        def step():
            with budget:
                x = weight.cos()
                for _ in range(16):
                    x = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
                x.sum().backward()

        usual, MaskFinder.__torch_dispatch__ = MaskFinder.__torch_dispatch__, interrupt
        budget, weight = MemoryBudget("6MiB", swap=False), torch.randn(1, 256, 8, requires_grad=True)
        try:
            step()
        except KeyboardInterrupt:
            print("interrupted")
        for _ in range(3):
            step()
        print(budget.report().recomputed_bytes > 0)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.stdout.split() == ["interrupted", "True"], done.stderr


def test_the_trial_of_dropout_in_place_needs_no_larger_budget_than_swapping(on):
    def middle(x, layer):
        return F.dropout(x.repeat(1, 6), 0.1, inplace=True).view(-1, 6, 64).sum(1)

    def least_share(**options):
        for percent in range(16, 40):
            with contextlib.suppress(BudgetError):
                on.compare(layers(middle), shares=(percent / 100,), steps=2, **options)
                return percent

    assert least_share() <= least_share(recompute=False)
