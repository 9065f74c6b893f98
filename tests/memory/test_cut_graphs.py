"""A model that `torch.compile` has made one graph of is cut at its repeated blocks if it would not fit."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepkit.swap import BudgetError

pytestmark = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)

WIDTH, MiB = 32, 2**20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Gpt(nn.Module):
    """Laid out as nanoGPT is, with tied weights and the loss inside."""

    def __init__(self, vocabulary=32, depth=8):
        super().__init__()
        blocks = nn.ModuleList(Block() for _ in range(depth))
        self.transformer = nn.ModuleDict({"wte": nn.Embedding(vocabulary, WIDTH), "h": blocks})
        self.lm_head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, tokens):
        x = self.transformer.wte(tokens)
        for block in self.transformer.h:
            x = block(x)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), tokens.roll(1, 1).flatten())


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def gradients(model, tokens, call=None, block=None):
    model.zero_grad()
    with block or contextlib.nullcontext():
        (model if call is None else call)(tokens).backward()
    found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat(found).double().cpu().numpy()


def assert_as_accurate(ours, model, tokens):
    exact = gradients(copy.deepcopy(model).double(), tokens)
    plain = gradients(copy.deepcopy(model), tokens)
    assert ((ours - exact) ** 2).sum() ** 0.5 <= 1.5 * ((plain - exact) ** 2).sum() ** 0.5


def prepare(on, size, model=None, backend="aot_eager", **options):
    gc.collect()
    before = on.level()
    model = (model or Gpt)().to(on.name)
    return model, torch.compile(model, backend=backend), on.budget(before + size, model, link=None, **options)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_graph_that_does_not_fit_is_cut_with_one_warning(on, backend):
    model, compiled, budget = prepare(on, 9 * MiB, backend=backend)
    tokens = torch.randint(32, (8, 512), device=on.name)
    with pytest.warns(UserWarning, match="cut into parts at its repeated blocks") as caught:
        results = [gradients(model, tokens, compiled, budget) for _ in range(4)]
    report = budget.report()
    assert len([each for each in caught if "cut into" in str(each.message)]) == 1
    assert report.peak_bytes <= report.budget < 0.7 * report.unswapped_peak_bytes
    assert report.approximations == ["a compiled graph was cut into parts at its repeated blocks"]
    budget.close()
    assert_as_accurate(results[-1], model, tokens)
    assert_as_accurate(gradients(model, tokens, compiled), model, tokens)


class Attention(Block):
    def forward(self, x):
        heads = x.unflatten(1, (-1, 8))
        with sdpa_kernel(SDPBackend.MATH):
            heads = F.scaled_dot_product_attention(heads, heads, heads)
        return super().forward(heads.flatten(1, 2))


class Distillation(Gpt):
    """The teacher runs in a mode of its own, between two parts of the student."""

    def __init__(self, mode, kind):
        super().__init__(depth=3)
        self.teacher, self.later = (nn.Sequential(*(kind() for _ in range(3))) for _ in range(2))
        self.mode, self.between = mode, nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        x = embedded = self.transformer.wte(tokens)
        for block in self.transformer.h:
            x = block(x)
        x = self.between(x)
        with self.mode():
            target = self.teacher(embedded)
        return F.mse_loss(self.later(x), target.clone())


MODES = {
    "no_grad": (lambda: torch.no_grad(), Block),
    "inference_mode": (lambda: torch.inference_mode(), Block),
    "sdpa_kernel around blocks": (lambda: sdpa_kernel(SDPBackend.MATH), Block),
    "sdpa_kernel in blocks": (lambda: torch.no_grad(), Attention),
}


@pytest.mark.slow(but="[no_grad")
@pytest.mark.parametrize("name", MODES)
def test_modes_that_the_forward_pass_switches_apply_where_they_did(on, name):
    model, compiled, budget = prepare(on, 8 * MiB, lambda: Distillation(*MODES[name]), exact=False)
    tokens = torch.randint(32, (8, 512), device=on.name)
    ours = [gradients(model, tokens, compiled, budget) for _ in range(2)][-1]
    assert budget.report().approximations
    assert (torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled()) == (True, True)
    budget.close()
    assert_as_accurate(ours, model, tokens)


@pytest.mark.slow
def test_a_part_that_cannot_be_cut_further_may_end_with_a_switch(on):
    class Wide(nn.Sequential):
        def forward(self, tokens):
            x = self[2](self[1](self[0](tokens)))
            with torch.autocast(on.name, enabled=False), sdpa_kernel(SDPBackend.MATH):
                for _ in range(24):
                    x = x + (x @ self[0].weight).tanh() / 8
            return x.square().mean()

    build = lambda: Wide(nn.Embedding(32, WIDTH), Block(), Block())  # noqa: E731
    model, compiled, budget = prepare(on, 8 * MiB, build, exact=False)
    tokens = torch.randint(32, (8, 512), device=on.name)
    ours = gradients(model, tokens, compiled, budget)
    assert budget.report().approximations
    budget.close()
    assert_as_accurate(ours, model, tokens)


def test_a_graph_that_fits_keeps_its_bits(on):
    model, compiled, budget = prepare(on, 28 * MiB)
    tokens = torch.randint(32, (8, 512), device=on.name)
    ours = [gradients(model, tokens, compiled, budget) for _ in range(2)][-1]
    assert budget.report().approximations == []
    torch.compiler.reset()
    assert (ours == gradients(model, tokens, torch.compile(model, backend="aot_eager"))).all()


def test_exact_refuses_and_says_that_cutting_would_help(on):
    model, compiled, budget = prepare(on, 9 * MiB, exact=True)
    tokens = torch.randint(32, (8, 512), device=on.name)
    with pytest.raises(BudgetError, match=r"exact=False .* compiled graph is cut"):
        [gradients(model, tokens, compiled, budget) for _ in range(2)]


@pytest.mark.slow
def test_new_lengths_share_one_cut_graph(on):
    model, compiled, budget = prepare(on, 5 * MiB, lambda: Gpt(depth=4), exact=False)
    for length in (512, 500, 490):
        tokens = torch.randint(32, (6, length), device=on.name)
        with torch.compiler.set_stance("fail_on_recompile" if length == 490 else "default"):
            ours = gradients(model, tokens, compiled, budget)
        assert budget.report().approximations
    budget.close()
    assert_as_accurate(ours, model, tokens)


def test_logits_that_do_not_fit_run_in_chunks_as_beside_blocks_compiled_by_hand(on):
    model, compiled, budget = prepare(on, 10 * MiB, lambda: Gpt(4096, depth=2), exact=False)
    tokens = torch.randint(4096, (2, 512), device=on.name)
    ours = [gradients(model, tokens, compiled, budget) for _ in range(3)][-1]
    report = budget.report()
    assert (report.overshoot_bytes, len(report.approximations)) == (0, 2)
    budget.close()
    assert_as_accurate(ours, model, tokens)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads it
@pytest.mark.parametrize("bucket_mib", [25, 0.05])
def test_under_ddp_which_cuts_the_graph_at_its_buckets_first(on, tmp_path, monkeypatch, bucket_mib):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 50_000)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, compiled, budget = prepare(on, 9 * MiB, exact=False)
        wrapped = nn.parallel.DistributedDataParallel(compiled, bucket_cap_mb=bucket_mib)
        tokens = torch.randint(32, (8, 512), device=on.name)
        ours = [gradients(model, tokens, wrapped, budget) for _ in range(4)][-1]
    finally:
        torch.distributed.destroy_process_group()
    assert (budget.report().overshoot_bytes, len(budget.report().approximations)) == (0, 1)
    budget.close()
    assert_as_accurate(ours, model, tokens)
