"""AdamW on sharded models, under DDP and inside the data-parallel optimizers, against one process."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from adamw_runs import assert_same
from sharded_models import WAYS, Net, assert_close, batch, full, shard, twins
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from stepkit.distributed import broadcast_, sum_metrics
from stepkit.torch import (
    EMA,
    AdamW,
    BlockMomentumOptimizer,
    DataParallelOptimizer,
    gather_params,
    guarded_step,
)

pytestmark = pytest.mark.subprocess
widths = pytest.mark.parametrize("bits", [32, 8])


def train(model, optimizer, steps, rows=slice(None), **options):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)[rows]).backward()
        optimizer.step(**options)


def adamw(model, bits=32, **options):
    return AdamW(model.parameters(), 0.01, eps=1e-4, state_bits=bits, **options)


def sharded_steps(rank, size, way, bits):
    models = twins(way, size)
    optimizers = [adamw(model, bits, max_norm=0.1, ema=EMA(model, 0.5)) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, range(3))
        if rank == 0 or model is models[0]:
            grad = model.blocks[0].up.weight.grad
            getattr(grad, "to_local", lambda grad=grad: grad)()[0, 0] = math.nan
        guarded_step(optimizer)
        assert optimizer.skipped
        train(model, optimizer, [3])
    tolerance = {"rtol": 0, "atol": 1e-5 if bits == 32 else 2e-3}
    assert_close(models[1].state_dict(), models[0].state_dict(), **tolerance)
    assert_close(optimizers[1].ema.model_state_dict(), optimizers[0].ema.model_state_dict(), **tolerance)
    assert optimizers[1].grad_norm.item() == pytest.approx(optimizers[0].grad_norm.item(), rel=0.01)
    return optimizers[1].grad_norm.item()


@widths
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_sharded_model_trains_as_the_whole_one(processes, way, bits):
    assert len(set(processes(4).run(sharded_steps, way, bits))) == 1


def resumes(rank, size, way, bits, folder):
    def build(seed):
        model = shard(Net(seed=seed).bfloat16(), way, size)
        return model, adamw(model, bits, max_norm=0.1)

    def run(model, optimizer, steps):
        train(lambda x: model(x.bfloat16()), optimizer, steps)
        return {name: full(value) for name, value in model.state_dict().items()}

    def states(*pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    run(*(unbroken := build(0)), range(2))
    dcp.save(states(*unbroken), checkpoint_id=folder)
    torch.save([each.state_dict() for each in unbroken], own := f"{folder}/{rank}.pt")
    expected = run(*unbroken, range(2, 4))

    dcp.load(loaded := states(*(resumed := build(1))), checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    assert_same(run(*resumed, range(2, 4)), expected)

    model, optimizer = build(2)
    weights, state = torch.load(own, weights_only=False)
    for p, saved in zip(model.parameters(), weights.values(), strict=True):
        getattr(p.data, "_local_tensor", p.data).copy_(getattr(saved, "_local_tensor", saved))
    optimizer.load_state_dict(state)
    assert_same(run(model, optimizer, range(2, 4)), expected)
    with pytest.raises(ValueError, match="shard of another rank"):
        optimizer.load_state_dict(torch.load(f"{folder}/{rank ^ 1}.pt", weights_only=False)[1])


@widths
@pytest.mark.parametrize("way", ["FSDP2", "HSDP", "FSDP2 and TP"])
@pytest.mark.slow
def test_a_sharded_run_resumes_bit_for_bit(processes, tmp_path, way, bits):
    processes(4).run(resumes, way, bits, str(tmp_path))


def changes_sharding(rank, size):
    whole, sharded = twins("FSDP2", size)
    train(whole, source := adamw(whole, 8), range(2))
    optimizers = adamw(sharded, 8), adamw(sharded, 32), adamw(whole, 32)
    optimizers[0].load_state_dict(source.state_dict())
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    optimizers[2].load_state_dict(source.state_dict())
    found, expected = (
        torch.cat([full(own["exp_avg"]).flatten() for own in each.state.values()]) for each in optimizers[1:]
    )
    assert (found - expected).norm() < 0.02 * expected.norm()

    gathered = optimizers[0].state_dict()
    gathered["state"] = {
        key: {name: full(value) if torch.is_tensor(value) else value for name, value in own.items()}
        for key, own in gathered["state"].items()
    }
    with pytest.raises(ValueError, match="cut for another sharding"):
        source.load_state_dict(gathered)


@pytest.mark.slow
def test_whole_8_bit_blocks_load_into_shards_and_gathered_ones_are_refused(pair):
    pair.run(changes_sharding)


def data_parallel(rank, size, way, bits):
    alone = Net()
    model, rows = copy.deepcopy(alone), slice(rank, None, size)
    train(alone, adamw(alone, bits, max_norm=0.1), range(4))
    optimizer = adamw(model, bits, max_norm=0.1)
    if way == "DDP":
        train(
            torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
            optimizer,
            range(4),
            rows,
        )
    elif way == "every step":
        train(model, DataParallelOptimizer(optimizer), range(4), rows)
    else:  # with one batch for all, the mean of the ranks' moves is one process's
        blocks = BlockMomentumOptimizer(
            optimizer, 32, block_momentum=0, block_lr=1 / size, reset_momentum=False
        )
        train(model, blocks, range(4), samples=8)
        blocks.synchronize()
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-5 if bits == 32 else 1e-3)
    weights = copy.deepcopy(model.state_dict())
    train(model, BlockMomentumOptimizer(optimizer, 1), [0], samples=8)
    assert not any(own["exp_avg_codes" if bits == 8 else "exp_avg"].any() for own in optimizer.state.values())
    return weights


@widths
@pytest.mark.parametrize("way", ["DDP", "every step", "blocks"])
def test_replicas_stay_the_same_and_follow_one_process(pair, way, bits):
    assert_same(*pair.run(data_parallel, way, bits))


def averages(rank, size, way, is_inside):
    """The reference averages, in float64, the weights as they last were on all ranks."""
    model = Net(seed=rank)
    ema = EMA(model, 0.75)
    learner, optimizer = model, adamw(model, ema=ema if is_inside else None)
    if way == "DDP":
        learner = torch.nn.parallel.DistributedDataParallel(model)
    elif way == "blocks":
        optimizer = BlockMomentumOptimizer(optimizer, 24, distributed_after=8)
    else:
        optimizer = DataParallelOptimizer(optimizer, bits=way)
    expected = shared = gather_params(model).double()
    owed = 0
    for step in range(7):
        train(learner, optimizer, [step], slice(rank, None, size), **({} if way == "DDP" else {"samples": 4}))
        if step == 6 and way == "blocks":
            optimizer.synchronize()
        broadcast_(first := gather_params(model))
        owed += 1
        is_shared = sum_metrics({"same": torch.equal(first, gather_params(model))})["same"] == size
        shared = first.double() if is_shared else shared
        if is_shared or not is_inside:
            expected, owed = expected.lerp(shared, 1 - 0.75**owed), 0
        if not is_inside:
            ema.update()
        torch.testing.assert_close(gather_params(ema.state_dict()["averages"]), expected.float())
    assert ema.state_dict()["updates"] == 7
    return ema.state_dict()["averages"]


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("way", ["DDP", 32, 1, "blocks"])
def test_ranks_that_were_seeded_differently_have_one_average(pair, way, is_inside):
    assert_same(*pair.run(averages, way, is_inside))


def takes_rank_0s_averages(rank, size):
    model = Net(seed=rank)
    optimizer = AdamW(model.blocks[0].parameters(), ema=EMA(model, 0.5))
    train(model, optimizer, range(3 - rank))
    before = copy.deepcopy(optimizer.ema.state_dict())
    parallel = DataParallelOptimizer(optimizer)
    parallel.add_param_group({"params": [p for p in model.parameters() if p not in optimizer.state]})
    after = optimizer.ema.state_dict()
    # One rank alone may have an EMA.
    train(model, DataParallelOptimizer(adamw(model, ema=None if rank else EMA(model))), [0])
    return [[state["updates"], state["averages"]] for state in (before, after)]


def test_averages_that_have_moved_are_taken_from_rank_0(pair):
    (expected, first), (_, second) = pair.run(takes_rank_0s_averages)
    assert_same([first, second], [expected, expected])


def under_fsdp1(rank, size, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    whole = Net()
    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    optimizers = adamw(whole), adamw(model)
    for each, optimizer in zip((whole, model), optimizers, strict=True):
        train(each, optimizer, range(3))
    assert optimizers[1].grad_norm.item() == pytest.approx(optimizers[0].grad_norm.item(), rel=1e-4)
    if rank == 0:
        next(p.grad for p in model.parameters() if p.grad is not None)[0] = math.nan
    optimizers[1].step()
    assert optimizers[1].skipped
    with FullyShardedDataParallel.summon_full_params(model):
        torch.testing.assert_close(gather_params(model), gather_params(whole), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="FSDP1"):
        train(model, adamw(model, max_norm=1), [0])


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_s_ranks_step_and_skip_together(pair, use_orig_params):
    pair.run(under_fsdp1, use_orig_params)


def edits_shards(rank, size, bits):
    models = twins("FSDP2", size)
    for model in models:
        train(model, optimizer := adamw(model, bits), range(2))
        for p, own in optimizer.state.items():
            own["exp_avg"].neg_()
            own["exp_avg_sq"] = torch.full_like(p, 1e-5, dtype=torch.float64)
        train(model, optimizer, range(2, 4))
        assert all(("exp_avg_codes" in own) == (bits == 8) for own in optimizer.state.values())
    assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=1e-5 if bits == 32 else 2e-3)


@widths
def test_a_sharded_state_can_be_edited(pair, bits):
    pair.run(edits_shards, bits)


def keeps_written_averages(rank, size):
    """torch.distributed.checkpoint can load into a state's tensors, without `load_state_dict`."""
    ema = EMA(model := Net(seed=rank))
    loaded, *others = ema.state_dict()["averages"]
    loaded.fill_(7)
    first, *rest = model.parameters()
    for half in [first], rest:
        optimizer = DataParallelOptimizer(torch.optim.SGD(half))
    expected = gather_params(rest)
    train(model, optimizer, [0])
    assert (loaded == 7).all()
    assert torch.equal(gather_params(others), expected)


def test_only_averages_that_nothing_has_written_start_again(pair):
    pair.run(keeps_written_averages)
