"""all_reduce_grads and the hook for DistributedDataParallel."""

import gc
import math

import pytest
import torch
import torch.distributed as dist
from parallel_models import INNER, Model, assert_same_on_every_rank, batch, through_a_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from stepkit.distributed import QuantizedAllReduce
from stepkit.torch import (
    AdamW,
    LayerProfiler,
    all_reduce_grads,
    gather_grads,
    gather_params,
    guarded_step,
    quantized_hook,
)

pytestmark = pytest.mark.subprocess


def sums_whichever_gradients_exist(rank, size, device, group=None):
    names = [
        "everywhere",
        "first",
        "nowhere",
        "sparse",
        "sparse_on_last",
        "mixed",
        "shared",
        "shared_too",
        "frozen",
    ]
    p = {name: nn.Parameter(torch.zeros(6, 3, device=device)) for name in names}
    p["first"] = nn.Parameter(torch.zeros(3, 6, device=device).t())
    p["frozen"].requires_grad_(False)

    def grads(rank):
        def rows(*indices):
            values = torch.arange(3.0 * len(indices)).view(-1, 3) + rank
            return torch.sparse_coo_tensor([indices], values, (6, 3), check_invariants=True).to(device)

        dense = torch.arange(18.0, device=device).view(6, 3) * (rank + 1)
        return {
            "everywhere": dense.clone(),
            "first": dense.clone() if rank == 0 else None,
            "sparse": rows(rank, 5, rank, *[1] * rank),
            "sparse_on_last": rows(2) if rank == size - 1 else None,
            "mixed": rows(0, 0) if rank else dense.clone(),
            "shared": dense,
            "shared_too": dense,
        }

    for name, grad in grads(rank).items():
        p[name].grad = grad
    all_reduce_grads([*p.values(), p["everywhere"]], group, scale=0.5)
    for name in grads(0):
        terms = [grads(other)[name] for other in range(size)]
        assert torch.equal(p[name].grad.to_dense(), sum(t.to_dense() for t in terms if t is not None) / 2), (
            name
        )
        assert p[name].grad.is_sparse == name.startswith("sparse")
    assert p["nowhere"].grad is p["frozen"].grad is None
    assert rank == 0 or p["first"].grad.stride() == p["first"].stride()


def test_ranks_may_differ_in_their_gradients(world):
    world.run(sums_whichever_gradients_exist, "cpu")


def hooked(model, bits, **options):
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.001, **options)
    ddp.register_comm_hook(q := QuantizedAllReduce(bits), quantized_hook)
    return ddp, q


def train(ddp, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        ddp(batch(step, rank)).backward()
        optimizer.step()


def hook_averages(rank, size, bits, device, options):
    model, plain = Model(0, device), Model(0, device)
    ddp, q = hooked(model, bits, **options)
    sum(plain(batch(0, other)) / size for other in range(size)).backward()
    total, steps = 0, 20
    for _ in range(steps):
        model.zero_grad()
        ddp(batch(0, rank)).backward()
        assert_same_on_every_rank([p.grad for p in model.parameters()])
        total += gather_grads(model) / steps
    error = (total - gather_grads(plain)).norm() / gather_grads(plain).norm()
    assert error < {1: 0.5, 2: 0.2, 4: 0.01, 8: 0.001}[bits]
    assert (q.bytes_sent > 0) == (size > 1)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_the_hook_averages_with_error_feedback(world, bits):
    world.run(hook_averages, bits, "cpu", {})


@pytest.mark.parametrize("option", ["static_graph", "gradient_as_bucket_view", "find_unused_parameters"])
def test_the_hook_works_with_ddps_options(pair, option):
    pair.run(hook_averages, 8, "cpu", {option: True})


def hook_follows_loss_scales(rank, size, way):
    """Powers of two scale exactly, so each model ends where it does without a scaler, bit for bit."""

    def start(scale):
        ddp, q = hooked(model := Model(), 1)
        scaler = torch.GradScaler("cpu", scale or 1, growth_interval=2, enabled=bool(scale))
        fused = {"fused": torch.optim.AdamW, "guarded": AdamW}.get(way)
        optimizer = fused(model.parameters(), fused=True) if fused else INNER["sgd"](model.parameters())
        return ddp, [model, optimizer, q, scaler]

    def take_step(step, ddp, owners):
        _, optimizer, _, scaler = owners
        optimizer.zero_grad()
        scaler.scale(ddp(batch(step, rank)) * (math.inf if step == 3 else 1)).backward()
        if way == "guarded":
            guarded_step(optimizer, scaler=scaler)
        elif step != 3 or scaler.is_enabled():
            scaler.step(optimizer)
        scaler.update(2.0 if step == 6 else None)

    runs = [start(scale) for scale in (None, 4, 1024)]
    for step in range(9):
        if step == 2:  # the scale has just grown
            saved, runs[2] = through_a_file([each.state_dict() for each in runs[2][1]]), start(1)
            for place, state in enumerate(saved):
                runs[2][1][place].load_state_dict(state)
        for place in range(3):
            take_step(step, *runs[place])
    plain, *scaled = (gather_params(owners[0]) for _, owners in runs)
    assert all(torch.equal(each, plain) for each in scaled)
    runs.clear()
    gc.collect()
    assert not hasattr(torch.GradScaler.update, "__wrapped__")


@pytest.mark.parametrize("way", ["unfused", "fused", "guarded"])
def test_the_hooks_residuals_follow_the_loss_scale(pair, way):
    pair.run(hook_follows_loss_scales, way)


def hook_resumes(rank, size):
    model = Model()
    (ddp, q), optimizer = hooked(model, 1), INNER["sgd"](model.parameters())
    train(ddp, optimizer, rank, range(3))
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), q.state_dict()])
    train(ddp, optimizer, rank, range(3, 6))

    resumed = Model(1)
    (ddp, q), optimizer = hooked(resumed, 1), INNER["sgd"](resumed.parameters())
    for owner, state in zip((resumed, optimizer, q), saved, strict=True):
        owner.load_state_dict(state)
    train(ddp, optimizer, rank, range(3, 6))
    assert torch.equal(gather_params(resumed), gather_params(model))

    ddp, q = hooked(nn.Linear(8, 1), 1)
    q.load_state_dict(saved[2])
    with pytest.raises((ValueError, RuntimeError), match="residuals are for other parameters"):
        ddp(batch(0, rank)).sum().backward()


def test_the_hook_resumes_bit_for_bit_although_ddp_regroups_its_buckets(world):
    world.run(hook_resumes)


def hook_forgets_an_overflow(rank, size):
    ddp, q = hooked(model := Model(), 1)
    train(ddp, INNER["sgd"](model.parameters()), rank, range(2))
    before = q.state_dict()
    model.layers[0].bias.register_hook(lambda grad: grad / (1 - rank))
    ddp(batch(2, rank)).backward()
    assert not model.layers[0].bias.grad.isfinite().any()
    for name in ("residuals", "stripe_residuals"):
        torch.testing.assert_close(q.state_dict()[name], before[name], rtol=0, atol=0)


def test_an_overflow_in_one_bucket_commits_no_residual_in_any(pair):
    pair.run(hook_forgets_an_overflow)


def hook_overlaps(rank, size):
    ddp, _ = hooked(model := Model(), 1)
    train(ddp, optimizer := INNER["sgd"](model.parameters()), rank, range(2))
    events, send = [], dist.all_to_all_single
    dist.all_to_all_single = lambda *given, **named: events.append(named["async_op"]) or send(*given, **named)
    model.layers[0].weight.register_hook(lambda _: events.append("first layer"))
    try:
        with LayerProfiler(ddp, optimizer, warmup=0) as profiler:
            train(ddp, optimizer, rank, [2])
    finally:
        dist.all_to_all_single = send
    assert events[0] is events[-1] is True
    assert "first layer" in events
    assert "all-reduce" in profiler.table()


def test_buckets_leave_before_backward_ends(pair):
    pair.run(hook_overlaps)


class Awkward(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.unused, self.words = nn.Linear(40, 40), nn.Embedding(9, 40, sparse=sparse)
        self.blocks = nn.ModuleList(nn.Linear(40, 40) for _ in range(3))

    def forward(self, words, reentrant=False):
        x = self.words(words)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x.square().mean()


def hook_copes(rank, size, case):
    model, plain = Awkward(case == "sparse"), Awkward(False)
    options = {}
    if case == "skipped":
        options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    else:
        model.unused.requires_grad_(False)
    ddp, _ = hooked(model, 8, **options)
    sum(plain(torch.tensor([other, 8])) / size for other in range(size)).backward()
    with ddp.join(enable=case == "join"):
        for step in range(2 + rank * (case == "join")):
            model.zero_grad()
            ddp(torch.tensor([rank, 8]), reentrant=case == "reentrant").backward()
            for name in ("words.weight", "blocks.1.weight") if step < 2 else ():
                found, expected = model.get_parameter(name).grad.to_dense(), plain.get_parameter(name).grad
                assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("case", ["sparse", "skipped", "reentrant", "join"])
def test_the_hook_copes(pair, case):
    if case == "skipped" and torch.__version__ < "2.8":
        pytest.skip("DDP has no such option yet")
    pair.run(hook_copes, case)


def hook_widths_differ(rank, size):
    ddp, _ = hooked(Model(), 1 + rank)
    with pytest.raises((ValueError, RuntimeError), match="bits is 2 on rank 1, but 1 on rank 0"):
        ddp(batch(0, rank)).backward()


def test_hooks_that_disagree_raise(pair):
    pair.run(hook_widths_differ)


def hook_keeps_unused(rank, size, set_to_none, options):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.rarely = (nn.Parameter(torch.zeros(count)) for count in (3, 600))

        def forward(self, slope):
            return self.always.sum() + (0 if slope is None else self.rarely @ slope)

    ddp, q = hooked(model := Branches(), 1, find_unused_parameters=True, **options)
    slopes = torch.randn(size, 600, generator=torch.Generator().manual_seed(0))
    delivered = torch.zeros(600)
    for step in range(21):
        model.zero_grad(set_to_none)
        ddp(None if step % 10 else slopes[rank]).backward()
        delivered += 0 if model.rarely.grad is None else model.rarely.grad
        if step == 0 and not options:  # the gradient is kept over a pass that does not use it
            ddp(None).backward()
    # Of the two blocks of `rarely`, each rank owns one, and has the residual of its sum.
    state = q.state_dict()
    key = state["sizes"].index(600)
    owed = state["residuals"][key].clone()
    owed[slice(512) if rank == key else slice(512, None)] += state["stripe_residuals"][key]
    dist.all_reduce(owed)
    torch.testing.assert_close(delivered + owed, 3 * slopes.mean(0), atol=1e-4, rtol=0)
    assert owed.norm() < 3 * slopes.mean(0).norm()


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parameter_that_no_rank_used_keeps_its_residual(pair, set_to_none, options):
    pair.run(hook_keeps_unused, set_to_none, options)
