"""DataParallelOptimizer on real processes, against one process with stock PyTorch."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from parallel_models import INNER, Model, assert_same_on_every_rank, batch, through_a_file, train
from torch import nn

from stepkit.distributed import mean_metrics
from stepkit.torch import (
    BlockMomentumOptimizer,
    DataParallelOptimizer,
    LayerProfiler,
    SwapScheduler,
    gather_params,
    guarded_step,
)

spawns = pytest.mark.subprocess


def joined(step, ranks):
    return torch.cat([batch(step, rank) for rank in ranks])


def equals_one_process(rank, size, inner, device, group=None):
    model, alone = Model(rank, device), Model(0, device)
    optimizer = DataParallelOptimizer(
        INNER[inner](model.parameters()), max_norm=0.5, clip_value=0.2, group=group
    )
    stock = INNER[inner](alone.parameters())
    schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (optimizer, stock)]
    for step in range(6):
        train(model, optimizer, rank, [step])
        stock.zero_grad()
        alone(joined(step, range(size))).backward()
        torch.testing.assert_close(
            optimizer.grad_norm, nn.utils.get_total_norm([p.grad for p in alone.parameters()])
        )
        nn.utils.clip_grad_value_(alone.parameters(), 0.2)
        nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
        stock.step()
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(gather_params(model), gather_params(alone), rtol=0, atol=1e-6)
    assert optimizer.samples_seen == sum(len(joined(step, range(size))) for step in range(6))


@spawns
@pytest.mark.parametrize("inner", ["sgd", "adam"])
def test_uneven_batches_equal_one_process_on_the_joined_batch(world, inner):
    world.run(equals_one_process, inner, "cpu")


def replicas_stay_identical(rank, size, bits, device, group=None):
    model = Model(rank, device)
    optimizer = DataParallelOptimizer(INNER["adam"](model.parameters()), bits=bits, group=group)
    held_out = joined(999, range(20))
    before = model(held_out)
    train(model, optimizer, rank, range(80))
    assert_same_on_every_rank(model, group)
    assert model(held_out) < 0.7 * before
    return gather_params(model)


@spawns
def test_replicas_learn_and_stay_identical_at_every_width(world):
    weights = [world.run(replicas_stay_identical, bits, "cpu")[0] for bits in (32, 16, 8, 4, 2, 1)]
    errors = [float((each - weights[0]).norm()) for each in weights[1:]]
    assert 0 < errors[0] < errors[2] < errors[4]


def warms_up(rank, size, bits):
    models = [Model() for _ in range(2)]
    limit = len(joined(0, range(size))) + 1  # the second step begins below it, and the third does not
    exact = DataParallelOptimizer(INNER["sgd"](models[0].parameters()))
    warming = DataParallelOptimizer(INNER["sgd"](models[1].parameters()), bits=bits, distributed_after=limit)
    for step in range(3):
        for model, optimizer in zip(models, (exact, warming), strict=True):
            train(model, optimizer, rank, [step])
        assert torch.equal(*map(gather_params, models)) == (step < 2)


@spawns
@pytest.mark.parametrize("bits", [1, 16])
def test_the_warm_up_is_in_full_precision(pair, bits):
    pair.run(warms_up, bits)


def skips_together(rank, size, bits, way):
    models = [Model() for _ in range(2)]
    optimizers = [DataParallelOptimizer(INNER["adam"](model.parameters()), bits=bits) for model in models]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (8 + rank), enabled="scale" in way)
    for step in range(4):
        optimizer = optimizers[1]
        optimizer.zero_grad()
        optimizer.samples = len(batch(step, rank))
        scaler.scale(models[1](batch(step, rank))).backward()
        if step % 2 == 0 and rank == size - 1:
            models[1].layers[2].weight.grad[3, 3] = math.nan if step else math.inf
        if way == "unscaled first":
            scaler.unscale_(optimizer)
        if "guarded" in way:
            assert guarded_step(optimizer, 1e9, scaler=scaler).isfinite() == step % 2
        else:
            scaler.step(optimizer)
        scaler.update()
        assert optimizer.skipped == (step % 2 == 0)
        if step % 2:
            train(models[0], optimizers[0], rank, [step])
    assert torch.equal(*map(gather_params, models))
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), rtol=0, atol=0)


@spawns
@pytest.mark.parametrize("bits", [32, 16, 1])
@pytest.mark.parametrize("way", ["plain", "scaled", "unscaled first", "guarded", "guarded and scaled"])
def test_one_ranks_overflow_is_skipped_by_all_and_leaves_no_trace(processes, bits, way):
    processes(3).run(skips_together, bits, way)


def leaves_unused_parameters(rank, size, bits):
    some, none = (nn.Parameter(torch.ones(4)) for _ in range(2))
    optimizer = DataParallelOptimizer(torch.optim.SGD([none, some], 1, weight_decay=0.5), bits=bits)
    if rank == 1:
        some.sum().backward()
    optimizer.step()
    assert some.tolist() == pytest.approx([0.5 - 1 / size] * 4, abs=1e-3 if bits == 16 else 1e-7)
    assert (none.grad, none.tolist(), optimizer.samples_seen) == (None, [1] * 4, 0)


@spawns
@pytest.mark.parametrize("bits", [32, 16, 1])
def test_a_parameter_unused_on_one_rank_or_on_all(world, bits):
    world.run(leaves_unused_parameters, bits)


def runs_out(rank, size):
    model, alone, stale = Model(), Model(), nn.Parameter(torch.ones(1))
    optimizer = DataParallelOptimizer(INNER["sgd"]([*model.parameters(), stale]))
    stock, step = INNER["sgd"](alone.parameters()), 0
    while not optimizer.finished:
        if step <= rank:
            train(model, optimizer, rank, [step])
        else:
            for parameter in (*model.parameters(), stale):
                parameter.grad = torch.full_like(parameter, math.nan)
            optimizer.step(samples=0)
        if step < size:
            stock.zero_grad()
            alone(joined(step, range(step, size))).backward()
            stock.step()
        step += 1
    assert (step, optimizer.skipped, stale.item()) == (size + 1, False, 1)
    torch.testing.assert_close(gather_params(model), gather_params(alone), rtol=0, atol=1e-6)
    train(model, optimizer, rank, [0])
    assert not optimizer.finished


@spawns
def test_ranks_may_run_out_of_data(world):
    world.run(runs_out)


def trains_embeddings(rank, size, bits):
    def build():
        torch.manual_seed(0)
        table, head = nn.Embedding(20, 8, sparse=True), nn.Linear(8, 1)
        return nn.Sequential(table, head), [
            torch.optim.SparseAdam(table.parameters()),
            INNER["sgd"](head.parameters()),
        ]

    (model, inner), (alone, stock) = build(), build()
    optimizers = [DataParallelOptimizer(each, bits=bits) for each in inner]
    for step in range(3):
        words = [torch.arange(other + 1) * step + other for other in range(size)]
        for each, own, given in ((model, optimizers, words[rank]), (alone, stock, torch.cat(words))):
            each.zero_grad()
            each(given).square().mean().backward()
            for optimizer in own:
                optimizer.samples = len(given)
                optimizer.step()
    assert_same_on_every_rank(model)
    torch.testing.assert_close(
        gather_params(model), gather_params(alone), rtol=0, atol=1e-6 if bits == 32 else 0.01
    )


@spawns
@pytest.mark.parametrize("bits", [32, 8])
def test_two_optimizers_over_one_model_with_sparse_embeddings(world, bits):
    world.run(trains_embeddings, bits)


def resumes(rank, size, kind, options):
    def build(seed):
        model = Model(seed)
        return model, kind(INNER["adam"](model.parameters()), distributed_after=25, **options)

    model, optimizer = build(0)
    saved = []
    for step in range(12):
        saved.append(through_a_file([model.state_dict(), optimizer.state_dict()]))
        train(model, optimizer, rank, [step])
    for step, (weights, state) in enumerate(saved):
        resumed, its_optimizer = build(1)
        resumed.load_state_dict(weights)
        its_optimizer.load_state_dict(state)
        train(resumed, its_optimizer, rank, range(step, 12))
        assert torch.equal(gather_params(resumed), gather_params(model)), step
        assert its_optimizer.samples_seen == optimizer.samples_seen
    return saved[-1]


@spawns
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DataParallelOptimizer, {"bits": 1}),
        (DataParallelOptimizer, {"bits": 4}),
        (BlockMomentumOptimizer, {"block_size": 60}),
    ],
)
def test_a_run_resumes_bit_for_bit_from_any_step(world, kind, options):
    world.run(resumes, kind, options)


def takes_one_state(rank, size, weights, state):
    model, state = Model(rank), through_a_file(state)  # as it arrives, the ranks share its memory
    optimizer = DataParallelOptimizer(INNER["adam"](model.parameters()), bits=1)
    model.load_state_dict(weights)
    if (rank, size) == (0, 2):
        optimizer.load_state_dict(state)
    else:
        with pytest.warns(UserWarning, match=f"rank 0 of 2 at 1 bits, and this is rank {rank} of {size}"):
            optimizer.load_state_dict(state)
    assert optimizer.samples_seen == state["stepkit"]["samples_seen"]
    train(model, optimizer, rank, range(3))
    assert_same_on_every_rank(model)


@spawns
def test_every_rank_of_any_world_can_go_on_from_rank_0s_state(world, pair):
    world.run(takes_one_state, *pair.run(resumes, DataParallelOptimizer, {"bits": 1})[0])


def disagrees(rank, size):
    def wrapped(model=None, **options):
        return DataParallelOptimizer(INNER["sgd"]((model or Model()).parameters()), **options)

    def step(optimizer, samples=1, **changes):
        optimizer.param_groups[0].update(changes)
        optimizer.step(samples=samples)

    calls = {
        "bits is 2 on rank 1, but 1 on rank 0": lambda: wrapped(bits=1 + rank),
        "bits is 3; expected 1, 2, 4, 8, 16 or 32": lambda: wrapped(bits=2 + rank),
        "max_norm is 1.0 on rank 1, but None": lambda: wrapped(max_norm=rank or None),
        r"parameters\[0\] is float32 of shape \(1, 3\) on rank 1": lambda: wrapped(nn.Linear(2 + rank, 1)),
        r"learning rate \(lr\) of group 0 is 2.0 on rank 1": lambda: step(wrapped(), lr=1 + rank),
        "momentum of group 0 is 1.0 on rank 1": lambda: step(wrapped(), momentum=rank),
        r"betas of group 0 is \[0.5, 1.0\] on": lambda: step(wrapped(), betas=(0.5, torch.tensor(rank))),
        "rank 1 has a count of samples, but rank 0 has none": lambda: step(wrapped(), rank or None),
        "samples is -1": lambda: step(wrapped(), -rank),
        "distributed_after counts samples": lambda: step(wrapped(distributed_after=5), None),
        "block_size is 2 on rank 1": lambda: BlockMomentumOptimizer(
            INNER["sgd"](Model().parameters()), 1 + rank
        ),
        "the call is mean_metrics": lambda: (o := wrapped(), mean_metrics({}) if rank else step(o)),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


@spawns
def test_ranks_that_disagree_all_get_the_error(pair):
    pair.run(disagrees)


def adds_parameters(rank, size, kind, options):
    model = Model(rank)
    optimizer = kind(INNER["sgd"](model.layers[2:].parameters()), **options)
    model.layers[2].requires_grad_(False)
    frozen = model.layers[2].weight.clone()
    optimizer.add_param_group({"params": model.layers[0].parameters(), "lr": 0.01})
    train(model, optimizer, rank, range(4))
    assert torch.equal(model.layers[2].weight, frozen)
    model.layers[2].requires_grad_(True)
    train(model, optimizer, rank, range(4, 8))
    optimizer.synchronize()
    assert not torch.equal(model.layers[2].weight, frozen)
    assert_same_on_every_rank(model)


both_kinds = pytest.mark.parametrize(
    ("kind", "options"), [(DataParallelOptimizer, {"bits": 1}), (BlockMomentumOptimizer, {"block_size": 30})]
)


@spawns
@both_kinds
def test_parameters_can_be_added_frozen_and_thawed(pair, kind, options):
    pair.run(adds_parameters, kind, options)


def with_other_types(rank, size, kind, options, dtype):
    model = Model(rank).to(dtype)
    optimizer = kind(INNER["sgd"](model.parameters()), **options)
    before = gather_params(model)
    train(model, optimizer, rank, range(5))
    optimizer.synchronize()
    assert 0 < (gather_params(model) - before).norm() < before.norm()
    assert_same_on_every_rank(model)


@spawns
@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types_of_weights(pair, kind, options, dtype):
    pair.run(with_other_types, kind, options, dtype)


@both_kinds
def test_it_is_an_optimizer(kind, options):
    model = Model()
    optimizer = kind(inner := INNER["adam"](model.parameters()), **options)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("state"))
    optimizer.samples = torch.tensor(3)
    loss = optimizer.step(lambda: (loss := model(batch(0, 0)), loss.backward())[0])
    assert loss > 0
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(INNER["adam"](model.parameters()).state_dict())
    assert (calls, optimizer.samples_seen, len(optimizer.state)) == (["step", "state"], 3, 0)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups is inner.param_groups
    assert repr(optimizer).startswith(kind.__name__)
    optimizer.zero_grad()
    assert model.layers[0].weight.grad is None
    with pytest.raises(TypeError, match="save its state_dict"):
        pickle.dumps(optimizer)
    for wrong, message in (
        (model, "of type Model"),
        (torch.optim.LBFGS(model.parameters()), "several times"),
    ):
        with pytest.raises(TypeError, match=message):
            kind(wrong, **options)


@both_kinds
def test_a_state_for_another_model_changes_nothing(kind, options):
    model, other = Model(), Model()
    other.layers[4] = nn.Linear(40, 2)
    optimizer, its_optimizer = (kind(INNER["adam"](each.parameters()), **options) for each in (model, other))
    train(other, its_optimizer, 0, range(2))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="in the state, but"):
        optimizer.load_state_dict(its_optimizer.state_dict())
    with pytest.raises(ValueError, match="format version 3"):
        optimizer.load_state_dict({**before, "stepkit": {**before["stepkit"], "version": 3}})
    assert (optimizer.samples_seen, len(optimizer.state)) == (0, 0)


@both_kinds
def test_a_state_of_version_1_resumes(kind, options):
    """The file has a run's weights and state after three steps, and its weights after six."""
    saved = torch.load(Path(__file__).parents[1] / "data" / "optimizer_states_v1.pt", weights_only=True)
    weights, state, expected = saved[kind.__name__]
    weight = nn.Parameter(weights)
    optimizer = kind(INNER["sgd"]([weight]), **options)
    optimizer.load_state_dict(state)
    for _ in range(3):
        weight.grad = weight.detach() - torch.arange(5.0)
        optimizer.step(samples=8)
    torch.testing.assert_close(weight.detach(), expected)


@both_kinds
def test_the_layer_profiler_shows_the_exchange(kind, options):
    model = Model()
    optimizer = kind(INNER["sgd"](model.parameters()), **options)
    with LayerProfiler(model, optimizer, warmup=0) as profiler:
        train(model, optimizer, 0, range(4))
    calls = {row["name"]: row["calls"] for row in profiler.rows()}
    exchanges = 4 if kind is DataParallelOptimizer else 1
    assert (calls["(step)"], calls["(step)/optimizer"], calls["(step)/all-reduce"]) == (4, 4, exchanges)
    assert "all-reduce" in profiler.table()


@both_kinds
def test_it_gives_the_same_bits_under_a_memory_budget(kind, options):
    models = [Model() for _ in range(2)]
    optimizers = [kind(INNER["sgd"](model.parameters()), **options) for model in models]
    train(models[0], optimizers[0], 0, range(4))
    scheduler = SwapScheduler(20_000, models[1], optimizers[1])
    for step in range(4):
        with scheduler:
            train(models[1], optimizers[1], 0, [step])
    scheduler.close()
    assert torch.equal(*map(gather_params, models))


def test_a_forgotten_process_group_gets_a_warning(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="init_process_group") as caught:
        DataParallelOptimizer(INNER["sgd"](Model().parameters()))
    assert caught[0].filename == __file__


def idles_for_a_step(rank, size, kind, options):
    weight, flat = nn.Parameter(torch.zeros(3)), torch.zeros(3)
    weight.grad = flat[:]
    optimizer = kind(torch.optim.SGD([weight], 1), **options)
    for step in range(4):
        flat.zero_()
        (2 * weight).sum().backward()
        if (rank, step) == (1, 1):
            optimizer.step(samples=0)
        else:
            optimizer.samples = 1
            guarded_step(optimizer, 3**0.5)
    assert weight.tolist() == pytest.approx([-4] * 3)
    assert weight.grad.data_ptr() == flat.data_ptr()
    with pytest.raises(ValueError, match=r"max_norm is None, 1\.0"):
        guarded_step(optimizer, rank or None)


@spawns
@pytest.mark.parametrize(
    ("kind", "options"),
    [(DataParallelOptimizer, {}), (BlockMomentumOptimizer, {"block_size": 1, "distributed_after": 99})],
)
def test_an_idle_rank_keeps_its_gradient_buffers_and_clips_like_the_others(pair, kind, options):
    pair.run(idles_for_a_step, kind, options)


def test_a_non_finite_sparse_gradient_commits_no_residual():
    dense, table = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))
    optimizer = DataParallelOptimizer(torch.optim.SGD([dense, table]), bits=1)
    dense.grad, table.grad = torch.arange(4.0), torch.tensor([0, math.nan, 0, 0]).to_sparse()
    optimizer.step()
    assert optimizer.skipped
    assert not optimizer.state_dict()["stepkit"]["quantizer"]["residuals"][0].any()


def test_a_gradient_with_a_pending_conjugation():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.complex64))
    optimizer = DataParallelOptimizer(torch.optim.SGD([weight], 1))
    weight.grad = torch.tensor([1j, 2]).conj()
    optimizer.step()
    assert weight.tolist() == [1j, -2]


def test_damping_outlasts_a_loaded_state():
    weight = nn.Parameter(torch.zeros(4))
    optimizer = DataParallelOptimizer(torch.optim.SGD([weight], 1), bits=1, damping=0.75)
    optimizer.load_state_dict(torch.optim.SGD([weight], 1).state_dict())
    weight.grad = torch.tensor([1.0, 3, -2, -10])  # sent as 2, 2, -6, -6
    optimizer.step()
    (residual,) = optimizer.state_dict()["stepkit"]["quantizer"]["residuals"]
    assert residual.tolist() == [-0.25, 0.25, 1, -1]


@pytest.mark.parametrize(
    ("inner", "bits", "damping"),
    [("adam", 1, 0.5), ("adam", 2, 0.5), ("sgd", 1, 0.5), ("plain", 1, 0), ("adam", 4, 0), ("adam", 32, 0)],
)
def test_the_default_damping_suits_the_momentum(inner, bits, damping):
    models = Model(), Model()
    for model, options in zip(models, ({}, {"damping": damping}), strict=True):
        optimizer = DataParallelOptimizer(INNER[inner](model.parameters()), bits=bits, **options)
        train(model, optimizer, 0, range(4))
        assert optimizer.damping == damping
    assert torch.equal(*map(gather_params, models))


@pytest.mark.parametrize("damping", [0.0, 0.25])
def test_a_run_resumes_with_the_damping_that_it_had(damping):
    def build(**options):
        model = Model()
        return model, DataParallelOptimizer(INNER["adam"](model.parameters()), **{"bits": 1, **options})

    unbroken, optimizer = build(damping=damping)
    train(unbroken, optimizer, 0, range(2))
    weights, state = through_a_file([unbroken.state_dict(), optimizer.state_dict()])
    train(unbroken, optimizer, 0, range(2, 5))
    model, resumed = build()
    model.load_state_dict(weights)
    resumed.load_state_dict(state)
    train(model, resumed, 0, range(2, 5))
    assert torch.equal(gather_params(model), gather_params(unbroken))
    (told := build(damping=1)[1]).load_state_dict(state)
    with pytest.warns(UserWarning, match="restart from zero"):
        (wider := build(bits=2)[1]).load_state_dict(state)
    assert (told.damping, wider.damping) == (1, 0.5)
