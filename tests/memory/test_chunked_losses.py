"""Losses on a deferred tensor, against float64 and the plain run."""

import random

import pytest
import torch
from chunk_runs import compare, deferring, outcome
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stepkit.swap import BudgetError
from stepkit.torch._compat import private

BATCH, LENGTH, WIDTH, WORDS = 3, 24, 16, 96


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.other = (
            nn.Embedding(WORDS, WIDTH),
            nn.Linear(WIDTH, WORDS),
            nn.Linear(WIDTH, WORDS),
        )
        self.down, self.up, self.back = (
            nn.Linear(WIDTH, 4, bias=False),
            nn.Linear(4, WORDS, bias=False),
            nn.Linear(WORDS, WIDTH),
        )
        self.scale, self.shift = nn.Parameter(torch.tensor(1.3)), nn.Parameter(torch.randn(WORDS))
        self.register_buffer("weights", torch.rand(WORDS))
        self.register_buffer("soft", torch.rand(BATCH, LENGTH, WORDS).softmax(-1))
        self.register_buffer("tokens", torch.randint(WORDS, (BATCH, LENGTH)))
        self.register_buffer("labels", self.tokens.roll(1, 1).where(torch.rand(BATCH, LENGTH) > 0.2, -100))

    def hidden(self):
        return self.table(self.tokens).tanh()

    def forward(self):
        return self.head(self.hidden())


def flat(model, logits, **options):
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), model.labels.view(-1), **options)


def chosen(model, logits):
    return logits.gather(-1, model.tokens[..., None]).squeeze(-1)


def entropy(m):
    logs = m().log_softmax(-1)
    return -(logs.exp() * logs).sum(-1).mean()


def grpo(m):
    logits = m()[:, :-1][:, -8:]
    logits.div_(0.7)
    tokens = m.tokens[:, -8:]
    picked = logits.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
    return (picked - torch.stack([row.logsumexp(-1) for row in logits])).exp().mean()


def distillation(m):
    """The teacher is far from the student: a divergence near zero would be mostly rounding, in any run."""
    with torch.no_grad():
        teacher = m.other(m.hidden()) * 8
    return F.kl_div((m() / 2).log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def with_accuracy(m):
    logits = m()
    return flat(m, logits) * (
        1 + (logits.argmax(-1) == logits.max(dim=-1).indices).sum() + logits.topk(2).indices.shape[-1]
    )


def ruled_out(m):
    logits = m()
    logits[..., [0, 5]] = -30.0
    logits /= 2
    return flat(m, logits)


def gated(m):
    x = m.hidden()
    return (x + m.back(F.silu(m.head(x)) * m.other(x))).square().mean()


def gated_in_one(m):
    gate, up = m().chunk(2, -1)
    return F.linear(F.gelu(gate) * up, m.back.weight[:, : WORDS // 2]).square().mean()


def penalty(m):
    (gradient,) = torch.autograd.grad(loss := flat(m, m()), m.head.weight, create_graph=True)
    return loss + gradient.square().sum()


def twice(m):
    (loss := flat(m, m())).backward(retain_graph=True)
    return 3 * loss


class Sink(torch.autograd.Function):
    """As DDP passes a model's outputs on."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0].square()


def hooked_module(m):
    handle = m.head.register_full_backward_hook(lambda *_: None)
    try:
        return flat(m, m())
    finally:
        handle.remove()


def own_function_and_loss(m):
    logits = m()
    return flat(m, logits) + Cube.apply(logits).mean()


LOSSES = {
    "mean": lambda m: flat(m, m()),
    "sum": lambda m: flat(m, m(), reduction="sum") / 7,
    "none": lambda m: flat(m, m(), reduction="none").square().mean(),
    "weights and smoothing": lambda m: flat(m, m(), weight=m.weights, label_smoothing=0.1),
    "shifted": lambda m: F.cross_entropy(m()[:, :-1].contiguous().view(-1, WORDS), m.labels[:, 1:].flatten()),
    "reshaped": lambda m: F.cross_entropy(m()[:, 1:].reshape(-1, WORDS), m.labels[:, 1:].flatten()),
    "upcast": lambda m: flat(m, m().to(torch.promote_types(m.scale.dtype, torch.float32))),
    "soft cap, scale and shift": lambda m: flat(m, torch.tanh(m() * m.scale / 5) * 5 + m.shift),
    "tied": lambda m: flat(m, F.linear(m.hidden(), m.table.weight)),
    "matmul": lambda m: flat(m, m.hidden() @ m.table.weight.T),
    "addmm": lambda m: flat(m, torch.addmm(m.shift, m.hidden().flatten(0, 1), m.back.weight)),
    "LoRA": lambda m: flat(m, m.head(x := m.hidden()) + m.up(m.down(x)) * 2),
    "classes on axis 1": lambda m: F.cross_entropy(m().transpose(1, 2), m.labels, m.weights),
    "nll on axis 1": lambda m: F.nll_loss(m().permute(0, 2, 1).log_softmax(1), m.labels),
    "probabilities": lambda m: F.cross_entropy(m().flatten(0, 1), m.soft.flatten(0, 1), m.weights),
    "padded vocabulary": lambda m: F.cross_entropy(m()[..., :90].flatten(0, 1), m.tokens.flatten() % 90),
    "masked rows": lambda m: F.cross_entropy(m()[m.labels >= 0], m.labels[m.labels >= 0]),
    "indexed": lambda m: (
        -m().flatten(0, 1).log_softmax(-1)[torch.arange(BATCH * LENGTH), m.tokens.flatten()].mean()
    ),
    "DPO": lambda m: -F.logsigmoid(chosen(m, m().log_softmax(-1)).mean(1).diff()).mean(),
    "z-loss": lambda m: flat(m, logits := m()) + 0.1 * logits.logsumexp(-1).square().mean(),
    "by hand": lambda m: -chosen(m, (logits := m()) - logits.logsumexp(-1, keepdim=True)).mean(),
    "split": lambda m: sum(
        F.cross_entropy(a, b, reduction="sum")
        for a, b in zip(m().flatten(0, 1).split(20), m.tokens.flatten().split(20), strict=True)
    ),
    "squared error": lambda m: F.mse_loss(m(), m.soft),
    "weighted l1": lambda m: F.l1_loss(m(), m.soft, weight=m.soft * 90, reduction="sum"),
    "masked": lambda m: (m().sigmoid() * (m.labels >= 0)[..., None]).masked_fill(m.soft > 0.015, 0).mean(),
    "through DDP's sink": lambda m: flat(m, Sink.apply(m())),
    "a checkpoint": lambda m: checkpoint(lambda x: flat(m, m.head(x)), m.hidden(), use_reentrant=False),
    "a reentrant checkpoint": lambda m: checkpoint(
        lambda x: flat(m, m.head(x)), m.hidden(), use_reentrant=True
    ),
    "a checkpoint of the head": lambda m: flat(m, checkpoint(m.head, m.hidden(), use_reentrant=False)),
    "a reentrant checkpoint of the head": lambda m: flat(
        m, checkpoint(m.head, m.hidden(), use_reentrant=True)
    ),
    "a checkpoint of the loss": lambda m: checkpoint(lambda y: flat(m, y * 2), m(), use_reentrant=False),
    "a checkpoint of an MLP": lambda m: (
        checkpoint(lambda x: m.back(m.head(x).relu()), m.hidden(), use_reentrant=False).square().mean()
    ),
    "a Function": lambda m: flat(m, Cube.apply(m())),
    "no rule": lambda m: m().mean(0).roll(1).cumsum(0).square().mean(),
    **{
        each.__name__: each
        for each in (
            entropy,
            grpo,
            distillation,
            with_accuracy,
            ruled_out,
            gated,
            gated_in_one,
            penalty,
            twice,
            hooked_module,
            own_function_and_loss,
        )
    },
}
# These read a deferred tensor in a way that takes all of it at once.
NEED_A_COPY = (
    "a reentrant checkpoint of the head",
    "a checkpoint of the loss",
    "a Function",
    "no rule",
    "own_function_and_loss",
)
TYPES = {
    "float32": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "autocast": {"autocast": torch.bfloat16},
    "float16 with a loss scale": {"autocast": torch.float16, "scale": 256.0},
}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_loss_in_chunks_is_as_accurate_as_the_plain_one(monkeypatch, name, kind):
    with deferring(monkeypatch) as budget:
        if name not in NEED_A_COPY:
            monkeypatch.setattr("stepkit.torch._budget.chunker.Chunker.require_room", None)
        compare(Head(), LOSSES[name], lambda: budget, **TYPES[kind])
    assert budget.report().approximations


@pytest.mark.parametrize("kind", ["float32", "autocast"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_deferred_tensor_that_has_room_gives_the_plain_bits(monkeypatch, name, kind):
    if name == "a checkpoint of the loss" and not private.top_hooks:
        pytest.skip("this release does not show whose hooks are on")
    with deferring(monkeypatch, runs_whole=True) as budget:
        ours, plain, _ = compare(Head(), LOSSES[name], lambda: budget, **TYPES[kind])
    assert [name for name in plain if not torch.equal(ours[name], plain[name])] == []
    assert budget.report().approximations == []


def test_every_target_is_ignored(monkeypatch):
    (model := Head()).labels.fill_(-100)
    with deferring(monkeypatch) as budget:
        found = outcome(model, LOSSES["mean"], budget)
    assert found.pop("loss").isnan()
    assert not any(gradient.any() for gradient in found.values())


LINKS = [
    lambda m, y, r: y * r.uniform(0.5, 2),
    lambda m, y, r: 1 - y.tanh(),
    lambda m, y, r: y * m.scale,
    lambda m, y, r: y + m.shift[: y.shape[-1]],
    lambda m, y, r: y * y.sigmoid(),
    lambda m, y, r: y.log_softmax(-1),
    lambda m, y, r: y - y.mean(-1, keepdim=True),
    lambda m, y, r: torch.where(y > 0, y, y / 4),
    lambda m, y, r: y[..., 1 : y.shape[-1] - r.randrange(3), :] if y.shape[-2] > 4 else y,
    lambda m, y, r: y[..., r.randrange(3) :],
    lambda m, y, r: y[..., ::2] if y.shape[-1] > 40 else y,
    lambda m, y, r: y.transpose(0, -2).contiguous(),
    lambda m, y, r: y.transpose(-1, -2).sin().transpose(-1, -2),
    lambda m, y, r: y.reshape(-1, y.shape[-1]),
    lambda m, y, r: y.unsqueeze(0).expand(2, *y.shape) if y.ndim < 4 else y[0],
    lambda m, y, r: y[torch.tensor([r.randrange(len(y)) for _ in range(len(y))])],
    lambda m, y, r: y[..., 1:, :] + y[..., :-1, :] if y.shape[-2] > 4 else y,
    lambda m, y, r: y + y.detach().cos(),
    lambda m, y, r: y.clone().mul_(0.5),
    lambda m, y, r: y + m.other(m.hidden())[0, 0, : y.shape[-1]],
]
ENDS = [
    lambda y: y.square().mean(),
    lambda y: y.logsumexp(-1).mean(),
    lambda y: y.amax(-1).sum() + y.var(-1).sum(),
    lambda y: F.cross_entropy(y.reshape(-1, y.shape[-1]), torch.arange(y.shape[:-1].numel()) % 7),
    lambda y: sum(part.softmax(-1).square().sum() for part in y.chunk(2)),
]


@pytest.mark.parametrize("seed", range(150))
def test_random_chains(monkeypatch, seed):
    def program(model):
        chance, y = random.Random(seed), model()
        kept = [y := chance.choice(LINKS)(model, y, chance) for _ in range(chance.randrange(1, 7))]
        return chance.choice(ENDS)(y) + (chance.choice(ENDS)(chance.choice(kept)) if seed % 2 else 0)

    model = Head().double()
    expected = outcome(model, program)
    with deferring(monkeypatch, runs_whole=(is_whole := seed % 5 == 0), rows=1 + seed % 40) as budget:
        found = outcome(model, program, budget)
    torch.testing.assert_close(found, expected, rtol=0 if is_whole else 1e-9, atol=0 if is_whole else 1e-11)
    assert bool(budget.report().approximations) != is_whole


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_is_named_where_it_would_read_a_deferred_gradient(monkeypatch):
    def program(model):
        return flat(model, model() * 2)

    with deferring(monkeypatch) as budget:
        with torch.autograd.detect_anomaly(), pytest.raises(BudgetError, match="check_nan=False"):
            outcome(Head(), program, budget)
        with torch.autograd.detect_anomaly(check_nan=False):
            compare(Head(), program, lambda: budget)
