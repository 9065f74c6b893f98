"""Swapped weights stay right whatever the program does with them, and through any fault."""

import contextlib
import copy
import gc
import io
import linecache
import os
import random
import sys
import traceback
import weakref

import pytest
import swap_models
import swap_tiers
import torch
from swap_tiers import is_on_host
from test_swap_training import ADAM, assert_same, everything, weight_bytes, whole_update
from torch import nn

from stepkit.swap import BudgetError
from stepkit.torch import LayerProfiler, SwapScheduler

WIDTH = 64
LAYER = 4 * WIDTH * WIDTH


@pytest.fixture(params=[*swap_tiers.TIERS, "cpu, all counted"])
def tier(request, monkeypatch):
    yield from swap_tiers.prepare(request.param, monkeypatch)


# On the CPU, what earlier tests have left alive counts too, and a budget above it has room for the model.
without_other_tensors = pytest.mark.parametrize("tier", swap_tiers.TIERS, indirect=True)


class Chain(nn.Module):
    """`between(model, index, x)` runs before each layer, and may stand in for it."""

    def __init__(self, device, between=lambda *_: None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(12))
        self.between = between
        self.to(device)

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = (layer(x) if (instead := self.between(self, index, x)) is None else instead).tanh()
        return x.sum()


def both_ways(tier, program, layers=4):
    """`program(make)` returns tensors. `make(model, optimizer)` gives a scheduler, or an empty block."""
    expected = swap_tiers.on_host(program(lambda *_: contextlib.nullcontext()))
    assert_same(program(lambda *state: tier.scheduler(layers * LAYER, *state)), expected)


def inputs(tier):
    return torch.ones(2, WIDTH, device=tier.device)


def test_a_module_that_is_skipped_at_first_runs_later(tier):
    def program(make):
        model = Chain(tier.device, lambda model, index, x: x if index % 2 and step < 2 else None)
        block = make(model, optimizer := ADAM(model.parameters()))
        for step in range(5):  # noqa: B007
            whole_update(model, inputs(tier), optimizer, block)
        return everything(model, optimizer)

    both_ways(tier, program)


def test_a_child_s_weight_is_used_without_calling_the_child_and_is_then_fetched_for_it(tier):
    found_on_host = []

    def directly(model, index, x):
        if index == 5:
            found_on_host.append(is_on_host(weight := model.layers[5].weight))
            return nn.functional.linear(x, weight)
        return None

    def program(make):
        model = Chain(tier.device, directly)
        block = make(model, optimizer := ADAM(model.parameters()))
        for _ in range(4):
            whole_update(model, inputs(tier), optimizer, block)
        return everything(model, optimizer)

    both_ways(tier, program)
    assert found_on_host[4:] == [True, False, False, False]


WRITES = {
    "in place": lambda p: p.detach().mul_(0.99),
    "through data": lambda p: p.data.mul_(0.99),
    "through a view's data": lambda p: p[1:].data.mul_(0.99),
    "new data": lambda p: setattr(p, "data", p.data * 0.99),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("seed", range(2))
def test_writes_to_other_layers_in_the_middle_of_forward(tier, write, frozen, seed):
    def program(make):
        rng, outputs = random.Random(seed), []

        def meddle(model, index, x):
            # What forward has saved already is autograd's to guard.
            for layer in model.layers[0 if frozen else index :]:
                if rng.random() < (0.02 if write == "new data" else 0.2):
                    WRITES[write](layer.weight)

        model = Chain(tier.device, meddle).requires_grad_(not frozen)
        block = make(model)
        for _ in range(8):
            with block:
                outputs.append(model(inputs(tier)))
                if not frozen:
                    outputs[-1].backward()
        return [*outputs, *model.parameters(), *(p.grad for p in model.parameters() if not frozen)]

    both_ways(tier, program, layers=6)


def test_writes_that_nothing_can_see_after_backward_and_between_steps(tier):
    def unseen(tensor):
        torch.empty(0, device=tier.device).set_(tensor.untyped_storage()).mul_(0.9)

    def program(make):
        model = Chain(tier.device)
        model.layers[::3].requires_grad_(False)
        block = make(model)
        for _ in range(6):
            with block:
                model(inputs(tier)).backward()
                for p in model.parameters():
                    (unseen(p), unseen(p.grad)) if p.requires_grad else None
            for p in model.parameters():
                unseen(p)
        return [*model.parameters(), *(p.grad for p in model.parameters() if p.requires_grad)]

    both_ways(tier, program, layers=7)


def test_a_fused_update_of_frozen_weights_and_a_teacher_that_follows_through_state_dict(tier):
    def program(make):
        both = nn.ModuleList([model := Chain(tier.device), teacher := Chain(tier.device)]).requires_grad_(
            False
        )
        block = make(both, optimizer := ADAM(model.parameters(), fused=True))
        for _ in range(5):
            with block:
                for _ in range(2):
                    loss = teacher(inputs(tier)) + model(inputs(tier))
                    for p in model.parameters():
                        p.grad = torch.ones_like(p) * loss
                    optimizer.step()
                    for ours, theirs in zip(*(m.state_dict().values() for m in both), strict=True):
                        theirs.data.lerp_(ours, 0.1)
        return everything(both, optimizer)

    both_ways(tier, program, layers=20)


@without_other_tensors
def test_views_that_the_program_keeps_go_on_following_the_weights(tier):
    def program(make):
        model = Chain(tier.device)
        block, views = (
            make(model, optimizer := ADAM(model.parameters())),
            list(model.state_dict().values())[3:],
        )
        for step in range(6):
            whole_update(model, inputs(tier), optimizer, block)
            views += [*model.state_dict().values(), model.layers[0].weight.grad] * (step == 3)
        return [*views, *everything(model, optimizer)]

    both_ways(tier, program)


def test_weights_that_share_memory_and_other_layouts(tier):
    def program(make):
        model = Chain(tier.device)
        first, second, third, fourth = model.layers[:4]
        second.weight = first.weight
        third.weight = nn.Parameter(first.weight.detach().t())
        fourth.weight = nn.Parameter(fourth.weight.detach().repeat(1, 2)[:, 1::2])
        block = make(model, optimizer := ADAM(model.parameters(), foreach=False))
        for _ in range(4):
            whole_update(model, inputs(tier), optimizer, block)
        assert third.weight.data_ptr() == first.weight.data_ptr()
        assert (fourth.weight.stride(), fourth.weight.storage_offset()) == ((2 * WIDTH, 2), 1)
        return everything(model, optimizer)

    both_ways(tier, program, layers=6)


@pytest.mark.parametrize("skew", [4, 8, 24])
def test_weights_that_are_not_aligned_stay_so_and_keep_their_bits(tier, skew):
    """safetensors maps them so, and a product with one row rounds differently at another address."""

    def program(make):
        def misalign():
            for p in model.parameters():
                storage = torch.UntypedStorage(skew + p.nbytes, device=tier.device)[skew:]
                p.data = p.new_empty(0).set_(storage, 0, p.shape).copy_(p.detach())

        model, found = Chain(tier.device), []
        model.between = lambda model, index, x: found.extend(p.data_ptr() % 64 for p in model.parameters())
        misalign()
        block = make(model, optimizer := ADAM(model.parameters()))
        if tier.emulated:  # which has taken them from the CPU, and aligned them as model.cuda() would
            misalign()
        for _ in range(3):
            whole_update(model, inputs(tier)[:1], optimizer, block)
        getattr(block, "close", int)()
        assert {*found, *(p.data_ptr() % 64 for p in model.parameters())} == {skew}
        return everything(model, optimizer)

    both_ways(tier, program)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("form", ["fused", "foreach"])
@pytest.mark.parametrize("tie", ["listed twice", "one memory", "overlapping"])
def test_tied_weights_are_updated_as_they_are_without_slices(form, tie):
    """Only on the CPU, since on a GPU such an update races with itself."""
    tier = swap_tiers.Tier("cpu")

    def program(make):
        model = Chain(tier.device)
        first, middle, last = (model.layers[index] for index in (0, 5, -1))
        if tie == "listed twice":
            last.weight = first.weight
        else:
            rows = torch.cat([first.weight.detach(), last.weight.detach()])
            starts = (0, WIDTH, WIDTH // 2) if tie == "overlapping" else (0, 0, 0)
            for layer, start in zip((first, middle, last), starts, strict=True):
                layer.weight = nn.Parameter(rows[start : start + WIDTH])
            del rows
        listed = [layer.weight for layer in model.layers]
        block = make(model, optimizer := torch.optim.AdamW(listed, 0.01, weight_decay=1, **{form: True}))
        for _ in range(3):
            whole_update(model, inputs(tier), optimizer, block)
        return everything(model, optimizer)

    both_ways(tier, program, layers=6)


def test_a_view_that_takes_the_place_of_a_weight_with_new_data_goes_on_being_written(tier):
    def program(make):
        model = Chain(tier.device)
        first, second = model.layers[:2]
        first.weight.data, second.weight.data = torch.stack([first.weight, second.weight]).detach()
        with (block := make(model)):
            model(inputs(tier))
        view, first.weight.data = second.weight.detach(), first.weight.data.clone()
        for _ in range(3):
            with block:
                model(inputs(tier)).backward()
            view *= 0.5
        return [view, *model.parameters()]

    both_ways(tier, program, layers=6)


@pytest.mark.parametrize("close", [False, True])
def test_backward_after_the_block_and_autograd_s_check_for_changes(tier, close):
    def program(make):
        model = Chain(tier.device)
        with (block := make(model)):
            loss, spoilt = model(inputs(tier)), model(inputs(tier))
        if close:
            getattr(block, "close", int)()
        loss.backward()
        model.layers[1].weight.detach().add_(1)
        gradients = [p.grad.clone() for p in model.parameters()]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoilt.backward()
        return gradients

    both_ways(tier, program)


def test_close_leaves_an_ordinary_model_and_optimizer(tier, tmp_path):
    model = Chain(tier.device)
    optimizer = ADAM(model.parameters())
    scheduler = tier.scheduler(4 * LAYER, model, optimizer, spill_dir=tmp_path)
    with LayerProfiler(model, optimizer, device="cpu") as profiler:
        for _ in range(2):
            whole_update(model, inputs(tier), optimizer, scheduler)
    assert profiler.layers()[2]["backward_ms"] > 0
    assert any(map(is_on_host, model.parameters()))
    before = copy.deepcopy(everything(model, optimizer))
    scheduler.close()
    assert_same(everything(model, optimizer), before)
    assert not any(map(is_on_host, [*everything(model, optimizer), *(p.grad for p in model.parameters())]))
    assert not swap_tiers.spill_files(tmp_path)
    assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_load_state_dict_pre_hooks
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    assert ("data" in vars(torch.Tensor), nn.Module._compiled_call_impl) == (False, None)


@without_other_tensors
def test_the_model_outlives_a_dropped_scheduler_and_the_file_does_not_outlive_the_model(tier, tmp_path):
    model = Chain(tier.device)
    optimizer = ADAM(model.parameters())
    for _ in range(2):
        scheduler = tier.scheduler(4 * LAYER, model, optimizer, spill_dir=tmp_path)
        whole_update(model, inputs(tier), optimizer, scheduler)
        before, life = swap_tiers.on_host(everything(model, optimizer)), weakref.ref(scheduler)
        del scheduler
        gc.collect()
        assert life() is None
        assert_same(everything(model, optimizer), before)
    del model, optimizer
    gc.collect()
    assert not swap_tiers.spill_files(tmp_path)


def saved(model, optimizer):
    torch.save(everything(model, optimizer), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def is_in_finalizer(frame):
    """Other tests' garbage has some. They defer a real Ctrl-C, which a trace function's exception is not."""
    return any(each.f_code is weakref.finalize.__call__.__code__ for each, _ in traceback.walk_stack(frame))


def is_at_with(frame):
    """A trace function also runs between a block's body and its `__exit__`, where no signal is handled."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


@pytest.mark.parametrize("seed", range(4))
def test_ctrl_c_at_any_line_of_forward_or_backward_loses_nothing(tier, seed):
    rng = random.Random(seed)

    def program(make):
        model = Chain(tier.device)
        block = make(model, optimizer := ADAM(model.parameters()))

        def run(events):
            """Interrupts after so many events in stepkit's Python. Returns how many of them were left."""

            def interrupt(frame, event, _):
                nonlocal events
                # Python drops an exception in a weak reference's callback, or as it closes a generator.
                if event == "call" and is_in_finalizer(frame):
                    return None
                is_ours = "stepkit/torch" in frame.f_code.co_filename and frame.f_code.co_name[0] != "<"
                if is_ours and not is_at_with(frame) and (events := events - 1) == 0:
                    raise KeyboardInterrupt
                return interrupt

            with contextlib.suppress(KeyboardInterrupt), block:
                sys.settrace(interrupt)
                try:
                    model(inputs(tier)).backward()
                finally:
                    sys.settrace(None)
            return events

        for _ in range(6):
            whole_update(model, inputs(tier), optimizer, block)
            in_a_pass = -run(0)
            interrupted.append(in_a_pass > 0 and run(rng.randint(1, in_a_pass)) <= 0)
            assert torch._C._is_torch_function_enabled()
        return saved(model, optimizer)

    interrupted = []
    both_ways(tier, program)
    # A pass may be shorter than the one that was counted, once it follows a plan.
    assert sum(interrupted) >= 3


@pytest.mark.exact
def test_a_budget_below_one_weight(tier):
    model = Chain(tier.device)
    expected, optimizer = copy.deepcopy(list(model.parameters())), ADAM(model.parameters())
    with pytest.raises(BudgetError, match=r"at least 16\.0 KiB") as refusal:
        whole_update(model, inputs(tier), optimizer, tier.scheduler(LAYER - 1, model, optimizer))
    assert refusal.value.min_budget == LAYER
    assert_same(saved(model, optimizer), expected)


def test_a_state_dict_from_before_is_named_as_what_holds_the_weights():
    model = Chain("cpu")
    _kept = model.state_dict()
    with pytest.raises(BudgetError, match="state_dict"), SwapScheduler(4 * LAYER, model):
        pass


def test_a_host_budget_that_is_too_small(tier):
    model = Chain(tier.device)
    expected = copy.deepcopy(list(model.parameters()))
    with (
        pytest.raises(BudgetError, match="host_budget"),
        tier.scheduler(2 * LAYER, model, host_budget=4 * LAYER),
    ):
        pass
    assert_same(list(model.parameters()), expected)


@pytest.mark.parametrize("megabytes", [0, 6, 12])
def test_a_full_disk_leaves_the_old_weights_or_a_whole_update(megabytes):
    """It fills as the weights, the gradients or the optimizer's new state move out."""

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(20)))
        return model, ADAM(model.parameters())

    def step(model, optimizer, block):
        whole_update(lambda x: model(x).sum(), torch.ones(256), optimizer, block)

    plain, ours = build(), build()
    scheduler = SwapScheduler("1MiB", *ours)
    with pytest.raises(OSError, match="spill file"), swap_tiers.disk_full_after(megabytes << 20):
        step(*ours, scheduler)
    if megabytes == 12:
        step(*plain, contextlib.nullcontext())
    assert_same(saved(*ours), everything(*plain))
    step(*ours, scheduler), step(*plain, contextlib.nullcontext())
    assert_same(everything(*ours), everything(*plain))


def test_host_memory_stops_growing(tier):
    model = Chain(tier.device)
    optimizer, sizes = ADAM(model.parameters()), []
    scheduler = tier.scheduler(4 * LAYER, model, optimizer)
    for _ in range(60):
        whole_update(model, inputs(tier), optimizer, scheduler)
        sizes.append((scheduler.report().host_bytes, len(scheduler.trace().sizes)))
    assert sizes[-1][1] == sizes[5][1]
    assert sizes[-1][0] <= (4 << 20)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_data_parallel_and_fsdp_are_refused_by_name(one_rank):
    from torch.distributed.fsdp import fully_shard

    model = Chain("cpu")
    scheduler, wrapped = SwapScheduler("1GiB", model), nn.DataParallel(model)
    with pytest.raises(ValueError, match="with DataParallel"):
        SwapScheduler("1GiB", wrapped)
    with pytest.raises(RuntimeError, match="with DataParallel"), scheduler:
        wrapped(torch.ones(WIDTH))
    fully_shard((model := Chain("cpu")).layers[0], mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    with pytest.raises(ValueError, match="FSDP"):
        SwapScheduler("1GiB", model)


def test_graph_capture_is_refused_by_name(tier):
    model = Chain(tier.device)
    scheduler = tier.scheduler("1GiB", model, optimizer := ADAM(model.parameters()))
    scheduler._state.memory.is_capturing = lambda: True
    for call in (scheduler.start, optimizer.step):
        with pytest.raises(RuntimeError, match="CUDA graph capture"):
            call()


def test_arguments():
    with pytest.raises(TypeError, match="model is of type str"):
        SwapScheduler("1GiB", "cpu")
    with pytest.raises(TypeError, match="SwapScheduler: optimizer is of type Parameter"):
        SwapScheduler("1GiB", layer := nn.Linear(1, 1), list(layer.parameters()))
    with pytest.raises(ValueError, match="the weights are on meta, but device is cpu"):
        SwapScheduler("1GiB", Chain("meta"), device="cpu")


@pytest.mark.emulator
@pytest.mark.cuda
@pytest.mark.parametrize("tier", ["cuda, managed only"], indirect=True)
@pytest.mark.parametrize("form", ["fused", "foreach"])
def test_a_model_from_the_cpu_trains_on_a_gpu_that_is_too_small_for_it(tier, form):
    model, batch = swap_models.wavenet(1, 8, 64, 30)
    optimizer, budget = ADAM(model.parameters(), **{form: True}), weight_bytes(model) // 2
    with swap_tiers.counting_allocator() as tier.allocator:
        tier.allocator.capacity = int(1.3 * budget)
        scheduler = tier.whole_scheduler(budget, model, optimizer)
        assert tier.allocator.most == 0
        for step in range(6):
            tier.allocator.reset_peak_memory_stats()
            whole_update(model, batch, optimizer, scheduler)
            assert step < 2 or tier.allocator.most <= budget
        before = [tensor.tolist() for tensor in everything(model, optimizer)]
        with pytest.warns(UserWarning, match="no room"):
            scheduler.close()
    assert [tensor.tolist() for tensor in everything(model, optimizer)] == before


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["fused", "foreach"])
def test_a_model_from_the_cpu_is_never_on_the_gpu_whole(form):
    results = []
    for scheduled in (False, True):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64)), nn.BatchNorm1d(1024))
        for index, p in enumerate(model.parameters()):
            nn.init.normal_(p, std=0.03, generator=torch.Generator().manual_seed(index))
        x = torch.linspace(-1, 1, 8 * 1024, device="cuda").view(8, 1024)
        optimizer = ADAM((model if scheduled else model.cuda()).parameters(), **{form: True})
        torch.cuda.reset_peak_memory_stats()
        budget = torch.cuda.memory_allocated() + weight_bytes(model) // 2
        block = (
            SwapScheduler(budget, model, optimizer, device="cuda") if scheduled else contextlib.nullcontext()
        )
        for _ in range(4):
            whole_update(lambda x, model=model: model(x).square().mean(), x, optimizer, block)
        results.append([tensor.cpu() for tensor in everything(model, optimizer)])
        assert not scheduled or torch.cuda.max_memory_allocated() < 1.2 * budget
        del model, optimizer
        gc.collect()
    assert_same(*results)
