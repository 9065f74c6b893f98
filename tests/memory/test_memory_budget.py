"""A budget for all of a step's tensors. Peaks are read from the allocator, and not from the report."""

import contextlib
import gc
import pickle
import re
import weakref
from types import SimpleNamespace

import pytest
import swap_models
import torch
from torch import nn

import stepkit
from stepkit.swap import BudgetError
from stepkit.torch import MemoryBudget, SwapScheduler

MiB = 2**20
pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)


@pytest.fixture
def memory(tier):
    """The allocator's figures and budgets, both above whatever other tests have left alive."""
    stepkit.use_virtual_memory()
    gc.collect()
    (torch.ones(64, 64, device=tier.device) @ torch.ones(64, 64, device=tier.device)).tanh()

    def take_peak():
        if tier.name == "cpu":
            return stepkit.memory_stats("cpu").peak_bytes, stepkit.reset_peak_memory("cpu")
        return tier.allocator.max_memory_allocated(), tier.allocator.reset_peak_memory_stats()

    _, (start, _) = take_peak(), take_peak()
    left = stepkit._core.TensorCounter().count()[0] if tier.name == "cpu" else start
    return SimpleNamespace(
        left=left,
        take_peak=lambda: take_peak()[0] - start,
        budget=lambda size, *state, **options: MemoryBudget(size + left, *state, device=tier.name, **options),
    )


def tanh_stack(device, depth=6, width=256):
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh()))).to(device)


def train(model, batches, optimizer, block, memory):
    """Returns each step's peak, and its report if there is one."""
    peaks, reports = [], []
    for batch in batches:
        memory.take_peak()
        with block:
            optimizer.zero_grad()
            model(batch).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        peaks.append(memory.take_peak())
        reports.append(block.report() if isinstance(block, (MemoryBudget, SwapScheduler)) else None)
    return peaks, reports


@pytest.mark.parametrize(
    ("build", "given", "share", "options"),
    [
        (lambda device: swap_models.transformer(8, 64, 64, 6, device), 0, 0.6, {"foreach": False}),
        (lambda device: swap_models.transformer(2, 32, 128, 6, device), 2, 0.3, {"foreach": True}),
        (lambda device: swap_models.resnet(device=device), 1, 0.7, {"fused": True}),
        (lambda device: swap_models.wavenet(width=96, device=device), 2, 0.25, {"foreach": False}),
    ],
)
def test_every_tensor_fits_and_the_bits_are_the_same(tier, memory, build, given, share, options):
    def results(size):
        model, batch = build(tier.device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        block = memory.budget(size, *(model, optimizer)[:given]) if size else contextlib.nullcontext()
        figures = train(model, [batch] * 5, optimizer, block, memory)
        return *figures, [tensor.numpy(force=True).tobytes() for tensor in model.state_dict().values()]

    plain, _, expected = results(None)
    gc.collect()
    peaks, reports, weights = results(size := int(share * max(plain)))
    assert weights == expected
    assert max(peaks[2:]) <= size
    for peak, report in zip(peaks, reports, strict=True):
        assert peak <= size + report.overshoot_bytes
        assert sum(report.peak_by_kind.values()) == report.peak_bytes
        assert min(report.peak_by_kind.values()) >= 0
    assert reports[-1].peak_bytes - memory.left == pytest.approx(peaks[-1], rel=0.1 * (tier.name != "cpu"))
    # In slices, the foreach form has fewer temporaries at once.
    assert (
        (0.8 if options.get("foreach") else 0.97)
        <= (reports[-1].unswapped_peak_bytes - memory.left) / plain[-1]
        <= 1.1
    )


def test_new_lengths_keep_the_budget_without_a_plan(tier, memory):
    model = tanh_stack(tier.device, 16, 64)
    optimizer = torch.optim.Adam(model.parameters())
    batches = (torch.ones(length, 64, device=tier.device) for length in (500, 900, 3000, 4000, 1000, 3900))
    peaks, reports = train(model, batches, optimizer, memory.budget(8 * MiB, model, optimizer), memory)
    assert max(peaks) <= 8 * MiB < reports[-1].unswapped_peak_bytes / 2
    # Whether a plan swaps or recomputes depends on the measured times.
    assert [each.moved_bytes + each.recomputed_bytes > 0 for each in reports[1:4]] == [False, True, True]


@pytest.mark.parametrize("given", [0, 2])
def test_a_budget_that_fits_moves_nothing_once_it_has_a_plan(tier, memory, given):
    model, batches = tanh_stack(tier.device), [torch.ones(1024, 256, device=tier.device)] * 5
    optimizer = torch.optim.Adam(model.parameters())
    plain = max(train(model, batches[:2], optimizer, contextlib.nullcontext(), memory)[0])
    budget = memory.budget(int(1.1 * plain), *(model, optimizer)[:given])
    assert [report.moved_bytes for report in train(model, batches, optimizer, budget, memory)[1][2:]] == [
        0
    ] * 3


@pytest.mark.parametrize("given", [0, 1, 2])
def test_the_peak_by_kind_and_by_layer(tier, memory, given):
    model, batch = tanh_stack(tier.device), torch.ones(2048, 256, device=tier.device)
    optimizer = torch.optim.Adam(model.parameters())
    budget = memory.budget(2**40, *(model, optimizer)[:given])
    for _ in range(2):
        with budget:
            for _ in range(2):
                model(batch).sum().backward()
            optimizer.step()
    report, weights = budget.report(), sum(p.nbytes for p in model.parameters())
    kinds = report.peak_by_kind
    assert list(kinds) == ["weights", "gradients", "optimizer", "saved", "other"]
    assert (kinds["weights"], kinds["gradients"]) == (weights, weights)
    assert kinds["optimizer"] == pytest.approx(2 * weights, abs=100)
    assert kinds["saved"] in (5 * batch.nbytes, 6 * batch.nbytes)
    # A tensor belongs to the first layer that saves it, and two passes do not count it twice.
    assert report.peak_by_layer == dict.fromkeys(["0", "1", "3", "5", "7", "9", "11"], batch.nbytes)


def test_gradients_count_as_they_come(tier, memory):
    model, budget = tanh_stack(tier.device), memory.budget(2**40)
    with budget:
        model(torch.ones(1, 256, device=tier.device)).sum().backward()
    assert budget.report().peak_by_kind["gradients"] >= 5 * model[0].weight.nbytes


def test_the_smallest_budget_so_far_serves_every_step_seen(tier, memory):
    def reports(size):
        model = tanh_stack(tier.device, 8, 128)
        optimizer = torch.optim.AdamW(model.parameters())
        budget = memory.budget(size, model, optimizer)
        lengths = (200, 400, 300) * (1 if size == 2**40 else 3)
        return train(
            model, (torch.ones(4, n, 128, device=tier.device) for n in lengths), optimizer, budget, memory
        )

    *_, last = roomy = reports(2**40)[1]
    assert last.min_budget < last.min_budget_so_far == roomy[1].min_budget < last.unswapped_peak_bytes / 2
    assert "the largest so far" in str(last)
    gc.collect()
    slack = 0 if tier.name == "cpu" else 2 * MiB  # a GPU's minimum is a lower bound
    assert max(reports(least := last.min_budget_so_far - memory.left + slack)[0][6:]) <= least


def test_the_tradeoff_and_the_page(tier, memory, tmp_path):
    model = nn.ModuleDict(
        {
            "<b>&": tanh_stack(tier.device),
            "blocks": nn.Sequential(*(tanh_stack(tier.device, 1) for _ in range(3))),
        }
    )
    with (budget := memory.budget(2**40, model)):
        model["blocks"](model["<b>&"](torch.ones(512, 256, device=tier.device))).exp().sum().backward()
    report = budget.report()
    budgets, times = zip(*report.tradeoff, strict=True)
    assert (budgets[0], budgets[-1]) == (report.min_budget, report.unswapped_peak_bytes)
    assert (list(budgets), list(times)) == (sorted(set(budgets)), sorted(times, reverse=True))
    assert times[0] > times[-1] == pytest.approx(sum(op.ms for op in budget.trace().ops))
    assert pickle.loads(pickle.dumps(report)) == report
    report.save(tmp_path / "memory.html")
    page = (tmp_path / "memory.html").read_text()
    for text in (
        "by kind",
        "by layer",
        "by budget",
        "blocks.*.1 (3 layers)",
        "(outside any module)",
    ):
        assert text in str(report)
        assert text in page
    assert "an assumed" in page or tier.emulated  # whose model starts on the host
    assert "<b>&.1" in str(report)
    assert "<b>" not in page


def test_logits_that_do_not_fit_are_named(tier, memory):
    model = nn.Sequential(nn.Embedding(4900, 16), nn.Linear(16, 4900)).to(tier.device)
    tokens, budget = (
        torch.randint(4900, (512,), device=tier.device),
        memory.budget(10 * MiB, model, exact=True),
    )
    with pytest.raises(BudgetError) as raised, budget:
        nn.functional.cross_entropy(model(tokens), tokens).backward()
    assert "9.57 MiB, float32 [512, 4900]: the logits, from layer 1" in str(raised.value)
    assert re.search(r"That was in forward.*With exact=False", str(raised.value), re.S)
    del raised
    gc.collect()

    def loss_of(hidden, targets):
        return nn.functional.cross_entropy(model[1](hidden), targets)

    for _ in range(3):
        memory.take_peak()
        with budget:
            chunks = zip(model[0](tokens).chunk(8), tokens.chunk(8), strict=True)
            sum(
                torch.utils.checkpoint.checkpoint(loss_of, *chunk, use_reentrant=False) for chunk in chunks
            ).backward()
    assert memory.take_peak() <= 10 * MiB


def test_weights_that_do_not_fit_are_named(tier, memory):
    budget, layers = memory.budget(4 * MiB), []
    budget.start()
    layers.append(tanh_stack(tier.device, 8, 512))
    with pytest.raises(
        BudgetError, match=r"(?s)at layer 0\b.*\[512, 512\]: the weight 0.weight.*Pass model="
    ):
        layers[0](torch.ones(8, 512, device=tier.device))
    budget.stop()
    with pytest.raises(BudgetError, match=r"(?s)That was before forward.*pass model= and optimizer="):
        memory.budget(4 * MiB).start()


class GreedyBackward(nn.Module):
    def forward(self, x):
        y = x.sin()
        y.register_hook(lambda grad: grad + x.new_zeros(4 * MiB)[0])
        return y.cos()


def test_a_step_may_pass_the_budget_once_and_is_then_refused(tier, memory):
    model = nn.Sequential(nn.Tanh(), GreedyBackward(), nn.Tanh())
    batch, budget = torch.ones(8, requires_grad=True, device=tier.device), memory.budget(8 * MiB, model)

    def step():
        memory.take_peak()
        with budget:
            model(batch).sum().backward()

    step()
    assert budget.report().overshoot_bytes == pytest.approx(8 * MiB, rel=0.01)
    with pytest.raises(BudgetError, match="That was in backward, at layer 1"):
        step()


@pytest.mark.parametrize("trains", [False, True])
def test_a_write_that_no_version_sees_is_kept_between_calls(tier, memory, trains):
    def weights(budgeted):
        model = tanh_stack(tier.device, 8)
        model[::4].requires_grad_(False)
        with (
            memory.budget(MiB, model) if budgeted else contextlib.nullcontext(),
            torch.set_grad_enabled(trains),
        ):
            for _ in range(3):
                model(torch.ones(256, device=tier.device))
                for p in model.parameters():
                    torch.from_dlpack(p.detach()).mul_(0.5)
        return [p.numpy(force=True).tobytes() for p in model.parameters()]

    assert weights(False) == weights(True)


def test_a_dropped_budget_lets_go_of_everything(tier, memory, tmp_path):
    model = tanh_stack(tier.device)
    optimizer = torch.optim.Adam(model.parameters())
    budget = memory.budget(3 * MiB, model, optimizer, spill_dir=tmp_path)
    train(model, [torch.ones(64, 256, device=tier.device)] * 2, optimizer, budget, memory)
    gone = [weakref.ref(each) for each in (model, optimizer, budget, budget._swapper)]
    del model, optimizer, budget
    gc.collect()
    memory.take_peak()
    assert ([ref() for ref in gone], memory.take_peak()) == ([None] * 4, 0)
