"""Budgets on sharded models and pipeline stages keep the bits of the same run without one."""

import contextlib
import gc

import pytest
import ranks
import torch
from sharded_models import WAYS, Net, batch, full, shard

import stepkit
from stepkit.torch import MemoryBudget, SwapScheduler, guarded_step

pytestmark = pytest.mark.subprocess


@pytest.fixture(scope="module")
def own_ranks():
    """Not the shared ones, since a budget switches the allocator on for good."""
    started = {size: ranks.Processes(size) for size in (2, 4)}
    yield started
    for each in started.values():
        each.close()


def run(build, make_block):
    """`build()` gives a model, its forward and backward pass, and the group of its stages."""
    gc.collect()
    model, propagate, group = build()
    optimizer = torch.optim.AdamW(model.parameters())
    block, reports = make_block(optimizer), []
    for step in range(5):
        with block:
            optimizer.zero_grad()
            propagate(step)
            guarded_step(optimizer, 0.5, group=group)
        reports += [block.report()] if hasattr(block, "report") else []
    return [full(value).tolist() for value in model.state_dict().values()], reports


def compare(build):
    stepkit.use_virtual_memory()
    expected, _ = run(build, lambda _: contextlib.nullcontext())
    whole = run(build, lambda optimizer: MemoryBudget("1TB", optimizer=optimizer))[1][-1]
    assert whole.peak_by_kind["weights"] > 0 < whole.peak_by_kind["optimizer"]
    size = whole.peak_bytes - whole.peak_by_kind["saved"] // 2
    for link in (1e-4, 1e4):

        def budget(optimizer, link=link):
            made = MemoryBudget(size, optimizer=optimizer, device="cpu")
            made._swapper.assume_link(link)
            return made

        found, reports = run(build, budget)
        assert found == expected
        assert max(report.peak_bytes for report in reports[3:]) <= size
        assert reports[-1].moved_bytes + reports[-1].recomputed_bytes > 0


def fits(rank, size, way):
    def build():
        model = shard(Net(depth=8), way, size)
        return model, lambda step: model(batch(step, rows=1024)).backward(), None

    compare(build)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_saved_tensors_move_or_are_recomputed(own_ranks, way):
    own_ranks[2 if way in ("FSDP2", "TP") else 4].run(fits, way)


def fits_stages(rank, size):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def build():
        model = Net(depth=8).blocks[4 * rank : 4 * rank + 4]
        stage = PipelineStage(model, rank, size, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 4, torch.nn.functional.mse_loss)

        def propagate(step):
            rows = batch(step, rows=2048)
            schedule.step(target=rows) if rank else schedule.step(rows)

        return model, propagate, torch.distributed.group.WORLD

    compare(build)


@pytest.mark.slow
def test_pipeline_stages(own_ranks):
    own_ranks[2].run(fits_stages)


def moves_state(rank, size):
    def build():
        model = shard(Net(width=512, depth=8), "FSDP2", size)
        return model, lambda step: model(batch(step, rows=2, width=512)).backward(), None

    expected, _ = run(build, lambda _: contextlib.nullcontext())
    found, reports = run(build, lambda optimizer: SwapScheduler("256KiB", optimizer=optimizer))
    assert found == expected
    shards = sum(p.nbytes for p in Net(width=512, depth=8).parameters()) // size
    assert reports[-1].peak_bytes <= 256 << 10 < 2 * shards * 0.95 < reports[-1].unswapped_peak_bytes


def test_the_shards_of_optimizer_state_move(own_ranks):
    own_ranks[2].run(moves_state)
