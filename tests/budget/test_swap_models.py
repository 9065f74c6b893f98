"""Whole models under a budget give the bits of stock PyTorch, whatever else the step uses."""

import contextlib
import functools

import pytest
import swap_models
import torch
import torch.distributed as dist
from swap_tiers import Tier, on_host

ROOMY = "1TB"


def loss_and_backward(model, batch, _):
    model(batch).backward()


def train(model, batch, scheduler, step, steps, before_step=int):
    """The gradients of each step, and then the weights and buffers."""
    torch.manual_seed(1)
    results = []
    for index in range(steps):
        model.zero_grad()
        before_step()
        with scheduler:
            step(model, batch, index)
        results += on_host(parameter.grad for parameter in model.parameters())
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
        yield results
    results += on_host(model.state_dict().values())


def compare(tier, build, step=loss_and_backward, steps=4, share=0.5, new_kinds=(0,)):
    """Trains twice, once with a share of the memory that could be saved. Returns the reports."""
    probe = tier.whole_scheduler(ROOMY)
    list(train(*build(), probe, step, 1, tier.reset_peak))
    least, most = probe.report().min_budget, probe.report().unswapped_peak_bytes
    if (
        not tier.exact
    ):  # the report's is a lower bound, and leaves out what is allocated and freed within an op
        trace = probe.trace()
        least = max(op.other_bytes + sum(trace.sizes[i] for i in {*op.reads, *op.writes}) for op in trace.ops)
    scheduler = tier.whole_scheduler(int(least + share * (most - least)))
    *_, expected = train(*build(), contextlib.nullcontext(), step, steps)
    tier.collect()
    runs = [
        (results, scheduler.report()) for results in train(*build(), scheduler, step, steps, tier.reset_peak)
    ]
    torch.testing.assert_close(runs[-1][0], expected, rtol=0, atol=0)
    reports = [report for _, report in runs]
    assert not any(
        report.overshoot_bytes for i, report in enumerate(reports) if tier.exact or i not in new_kinds
    )
    assert reports[0].moved_bytes > 0
    return reports


@pytest.fixture
def transformer(tier):
    return functools.partial(swap_models.transformer, device=tier.device)


@pytest.mark.parametrize("share", [0, 0.3, 0.8])
@pytest.mark.parametrize("build", [swap_models.transformer, swap_models.resnet])
def test_models(tier, build, share):
    last = compare(tier, lambda: build(device=tier.device), share=share)[-1]
    assert last.moved_bytes >= last.unswapped_peak_bytes - last.budget > 0
    assert last.plan.actions


@pytest.mark.hub
@pytest.mark.large
def test_distilgpt2_with_dropout(tier):
    assert compare(tier, lambda: swap_models.distilgpt2(1, 64, tier.device), steps=2)[-1].moved_bytes


def test_channels_last(tier):
    def build():
        return [part.to(memory_format=torch.channels_last) for part in swap_models.resnet(device=tier.device)]

    compare(tier, build)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(tier, transformer, dtype):
    def step(model, batch, _):
        with torch.autocast(tier.device, dtype):
            loss = model(batch)
        loss.backward()

    compare(tier, transformer, step)


def test_accumulation_inside_one_block(tier, transformer):
    def step(model, batch, _):
        for part in batch.chunk(2):
            model(part).backward()

    compare(tier, transformer, step)


def test_accumulation_with_a_block_for_each_part(tier, transformer):
    grads = []
    for scheduler in (contextlib.nullcontext(), tier.scheduler("300KB" if tier.exact else "400KB")):
        model, batch = transformer()
        for part in [*batch.chunk(2)] * 3:
            with scheduler:
                model(part).backward()
        grads.append(on_host(parameter.grad for parameter in model.parameters()))
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    assert scheduler.report().moved_bytes > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(tier, transformer, reentrant):
    def build():
        model, batch = transformer(depth=12)
        return swap_models.checkpointed(model, reentrant), batch

    compare(tier, build, share=0.2)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, which it normally hides
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)])
@pytest.mark.slow
def test_compiled_blocks(tier, transformer, backend):
    def build():
        model, batch = transformer()
        for block in model.blocks[:-1]:
            block.compile(backend=backend)
        return model, batch

    compare(tier, build)


def test_each_sequence_length_gets_a_plan_of_its_own(tier, transformer):
    lengths = [32, 24, 32, 4, 24, 4, 32, 24]

    def step(model, batch, index):
        hidden = model.blocks(model.embedding(batch[:, : lengths[index]]) + model.positions[: lengths[index]])
        hidden.square().mean().backward()

    reports = compare(tier, transformer, step, steps=len(lengths), share=0.4, new_kinds=(0, 1, 3))
    assert reports[-2].plan.moved_bytes > reports[-1].plan.moved_bytes > 0
    assert reports[3].moved_bytes == reports[5].moved_bytes == 0


def test_a_step_that_strays_from_its_recording(tier, transformer):
    def step(model, batch, index):
        hidden = model.embedding(batch[:, 1:]) + model.positions
        for place in [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1, 4, 3, 2], [0, 1, 2, 3, 3, 1, 4]][index]:
            hidden = model.blocks[place](hidden)
        hidden.square().mean().backward()

    compare(tier, transformer, step, new_kinds=(0, 2, 3))


def test_a_gradient_penalty(tier):
    def build():
        torch.manual_seed(0)
        layers = [layer for _ in range(6) for layer in (torch.nn.Linear(32, 32), torch.nn.Tanh())]
        return torch.nn.Sequential(*layers).to(tier.device), torch.randn(64, 32).to(tier.device)

    def step(model, batch, _):
        output = model(batch.requires_grad_()).sum()
        (slope,) = torch.autograd.grad(output, batch, create_graph=True)
        (output + slope.square().sum()).backward()

    compare(tier, build, step)


@pytest.mark.exact
def test_a_step_that_fits_moves_nothing(tier, transformer):
    probe = tier.whole_scheduler(ROOMY)
    list(train(*transformer(), probe, loss_and_backward, 1))
    scheduler = tier.whole_scheduler(probe.report().peak_bytes)
    for _ in train(*transformer(), scheduler, loss_and_backward, 3):
        report = scheduler.report()
        assert (report.moved_bytes, report.host_bytes, report.stall_ms, report.plan.actions) == (0, 0, 0, [])


def check_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)

    def build():
        model, batch = swap_models.transformer(batch=8)
        return torch.nn.parallel.DistributedDataParallel(model), batch.chunk(2)[rank]

    def step(model, batch, _):
        with model.no_sync():
            model(batch[:2]).backward()
        model(batch[2:]).backward()

    compare(Tier("cpu"), build, step)
    dist.destroy_process_group()


@pytest.mark.subprocess
@pytest.mark.slow
def test_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=2)
