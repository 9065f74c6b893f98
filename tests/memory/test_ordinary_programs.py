"""What programs do around a step, with no thought of a budget, works as it does without one."""

import contextlib
import copy
import functools
import gc
import inspect
import signal
import weakref
from types import SimpleNamespace

import programs
import pytest
import torch
from same_bits import digest, layers
from script_runs import as_plain, python, weights, write
from torch import nn
from torch.nn import functional as F

from stepkit.torch import AdamW, LayerProfiler, MemoryBudget
from stepkit.torch._budget.memory import TorchMemory
from stepkit.torch._budget.replays import ReplayParts
from stepkit.torch._compat import private

on_cpu = pytest.mark.parametrize("tier", ["cpu"], indirect=True)


def attention(x, **options):
    heads = x.view(8, 2, -1, 32)
    return F.scaled_dot_product_attention(heads, heads, heads, **options).reshape(x.shape)


RANDOM_CALLS = {
    "dropout": lambda x, layer: F.dropout(x, 0.2),
    "noise": lambda x, layer: x * torch.randn_like(x),
    "noise in place": lambda x, layer: x * x.detach().cos().uniform_(),
    "attention": lambda x, layer: attention(x),
    "attention with dropout": lambda x, layer: attention(x, dropout_p=0.1),
}


@on_cpu
@pytest.mark.parametrize("name", RANDOM_CALLS)
def test_replays_do_not_rewind_the_generator_that_other_threads_draw_from(on, monkeypatch, name):
    if name == "noise" and not private.takes_generator(torch.ops.aten.randn_like):
        pytest.skip("in this release it takes no generator")
    rewinds, real = [], torch.default_generator

    def set_state(state):
        rewinds.append(name)
        real.set_state(state)

    spy = SimpleNamespace(get_state=real.get_state, set_state=set_state)
    monkeypatch.setattr(ReplayParts, "generator", lambda self: spy)
    monkeypatch.setattr(torch, "set_rng_state", set_state)
    (run,) = on.compare(layers(RANDOM_CALLS[name]), shares=(0.4,), swap=False)
    assert (rewinds, min(run.recomputed[2:]) > 0) == ([], True)


@on_cpu
def test_a_signal_handler_that_interrupts_the_engine_can_save_and_call_the_model(on, monkeypatch):
    saved, running, allocate = [], [], TorchMemory.allocate

    def interrupted(self, nbytes):
        if running:
            signal.raise_signal(signal.SIGUSR1)
        return allocate(self, nbytes)

    def save(model, batch):
        return [digest(each) for each in (*model.state_dict().values(), model(batch[:4]))]

    def step(model, batch, block, number):
        expected = save(model, batch)
        with block:
            running.append((model, batch))
            (loss := model(batch)).backward()
            running.clear()
        assert all(each == expected for each in saved)
        return [loss.detach()]

    monkeypatch.setattr(TorchMemory, "allocate", interrupted)
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(save(*running[0])))
    try:
        on.compare(layers(depth=3), step, steps=6, gives_model=True, recompute=False)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(saved) > 6


class Probe(nn.Sequential):
    def parameters(self):
        return [{"params": self[-1].parameters()}]


class WithLists(nn.Sequential):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.modules, self.buffers = list(parts), {}


@pytest.mark.parametrize("block", [lambda model: MemoryBudget("100%", model), LayerProfiler])
@pytest.mark.parametrize("kind", [Probe, WithLists])
def test_a_model_may_override_what_lists_its_parts_and_have_lazy_buffers(kind, block):
    def trained(block):
        torch.manual_seed(0)
        model = kind(nn.Linear(8, 8), nn.LazyBatchNorm1d(), nn.Linear(8, 2))
        optimizer, entered = torch.optim.SGD(model.parameters(), 0.1), block(model)
        for batch in torch.randn(3, 4, 8):
            with entered:
                model(batch).square().sum().backward()
                optimizer.step()
        return [digest(each) for each in model.state_dict().values()]

    assert trained(block) == trained(lambda model: contextlib.nullcontext())


@pytest.mark.subprocess
def test_stepkit_run_follows_such_models_and_lets_dropped_optimizers_die(tmp_path):
    write(
        tmp_path,
        """
        import copy, gc, weakref

        class Probe(nn.Sequential):
            def parameters(self):
                return list(super().parameters())

        bystander = nn.Module()
        bystander.parameters = bystander.modules = {}
        shared = Probe(*stack(), nn.LazyBatchNorm1d())
        shared(torch.randn(4, 256))
        torch.optim.Adam(shared.parameters())  # the first one's imports leave garbage
        gc.disable()
        for fold in range(4):
            optimizer = torch.optim.Adam((model := copy.deepcopy(shared)).parameters())
            assert fold == 0 or earlier() is None
            earlier = weakref.ref(optimizer)
            for _ in range(2):
                model(torch.randn(512, 256)).square().mean().backward()
                optimizer.step()
        show(model)
        """,
    )
    assert "stepkit: 8 steps" in as_plain(tmp_path, "6MiB", "train.py").stdout


@pytest.mark.subprocess
def test_stepkit_run_follows_a_model_that_is_called_with_computed_weights(tmp_path):
    write(
        tmp_path,
        """
        import warnings

        optimizer = torch.optim.SGD((model := stack()).parameters(), 0.1)
        warnings.simplefilter("error")
        for _ in range(3):
            adapted = {name: 0.5 * p for name, p in model.named_parameters()}
            torch.func.functional_call(model, adapted, torch.randn(2048, 256)).square().mean().backward()
            optimizer.step()
        show(model)
        """,
    )
    assert "stepkit: 3 steps" in as_plain(tmp_path, "22MiB", "train.py").stdout


@pytest.mark.subprocess
def test_a_forked_child_trains_its_own_copy_of_a_model_that_has_been_swapped(tmp_path):
    write(
        tmp_path,
        """
        import contextlib, multiprocessing
        from stepkit.torch import MemoryBudget

        def step():
            model(torch.ones(4, 256)).square().sum().backward()
            optimizer.step()

        optimizer = torch.optim.Adam((model := stack()).parameters())
        with MemoryBudget(sys.argv[1], model, optimizer) if sys.argv[1:] else contextlib.nullcontext() as b:
            step()
        assert b is None or b.report().moved_bytes > 0
        child = multiprocessing.get_context("fork").Process(target=lambda: (step(), show(model)))
        child.start(), child.join(), show(model)
        sys.exit(child.exitcode)
        """,
    )
    expected = weights(python(tmp_path, "train.py"))
    assert (weights(python(tmp_path, "train.py", "4MiB")), len(set(expected))) == (expected, 2)


@pytest.mark.subprocess
def test_a_forked_child_can_exit_inside_a_step():
    programs.run("""
        import sys, torch
        from stepkit.torch import MemoryBudget

        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(32)))
        with MemoryBudget("4MiB", model):
            loss = model(torch.ones(4, 256)).sum()
            if not (child := os.fork()):
                sys.exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            loss.backward()
    """)


@on_cpu
@pytest.mark.parametrize("is_hooked", [False, True], ids=["inside PyTorch's wrapper", "outside it"])
def test_an_update_s_wrapper_writes_to_the_real_optimizer(on, is_hooked):
    class WarmingUp(torch.optim.Adam):
        updates = 0

        @functools.wraps(torch.optim.Adam.step)
        def step(self):
            self.updates += 1
            for group in self.param_groups:
                group["lr"] = self.updates / 100
            return super().step()

        step.hooked = is_hooked  # copied by `wraps` once any Adam has been made

    def train(make_budget):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
        budget = make_budget(model, optimizer := WarmingUp(model.parameters()))
        for _ in range(3):
            with budget:
                model(torch.ones(64)).sum().backward()
                optimizer.step()
        return optimizer.updates, [*map(digest, model.parameters())]

    assert train(functools.partial(on.budget, "1GiB")) == train(lambda *_: contextlib.nullcontext())


@on_cpu
def test_layers_that_are_added_inside_a_step_move_at_once(on):
    def blocks(count):
        return [nn.Linear(512, 512) for _ in range(count)]  # 1 MiB each

    gc.collect()
    size, model = on.level() + (10 << 20), nn.Sequential(*blocks(1))
    budget, overshoots = on.budget(size, model), []
    for step in range(8):
        with budget:
            model.extend(blocks(6 * (step == 6)))
            model(torch.ones(512)).sum().backward()
        overshoots.append(budget.report().overshoot_bytes)
    assert not any(overshoots)


def counting(update):
    def step(self, *args):
        CALLS[self] = CALLS.get(self, 0) + len(self.param_groups[0]["params"])
        for group in self.param_groups:
            group["lr"] *= 0.9
        return update(self, *args)

    return step


CALLS = weakref.WeakKeyDictionary()


@on_cpu
@pytest.mark.parametrize("base", [torch.optim.AdamW, AdamW])
@pytest.mark.parametrize("copies_name", [False, True])
def test_an_update_inside_the_program_s_own_step_is_sliced(on, base, copies_name):
    step = counting(inspect.unwrap(base.step) if base is AdamW else base.step)
    kind = type("Counting", (base,), {"step": functools.wraps(base.step)(step) if copies_name else step})
    kind.step.hooked = False

    def train(make_budget):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))  # 64 MiB with its update
        budget = make_budget(model, optimizer := kind(model.parameters()))
        groups, peaks = optimizer.param_groups, []
        for _ in range(3):
            with budget:
                model(torch.ones(512)).sum().backward()
                optimizer.step()
            peaks += [budget.report().overshoot_bytes] if hasattr(budget, "report") else [0]
        assert optimizer.param_groups is groups
        return peaks, CALLS[optimizer], groups[0]["lr"], [*map(digest, model.parameters())]

    expected = train(lambda *_: contextlib.nullcontext())
    gc.collect()
    assert train(functools.partial(on.budget, on.level() + (12 << 20))) == expected


@on_cpu
def test_a_step_may_edit_the_list_of_groups_by_any_of_its_names(on):
    class Skipping(torch.optim.SGD):
        def step(self):
            groups = self.param_groups
            assert (isinstance(groups, list), type(groups[:]), type(copy.copy(groups))) == (True, list, list)
            skipped = groups.pop(0)
            shared.append(extra)  # as a wrapper does that shares the list
            super().step()
            groups[:] = [skipped, *groups[:-1]]

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    shared = (optimizer := Skipping([{"params": each.parameters()} for each in model], 1)).param_groups
    extra, before = shared.pop(), [digest(each.bias) for each in model]
    budget = on.budget("1GiB", model, optimizer)
    for _ in range(2):
        with budget:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert [digest(each.bias) == old for each, old in zip(model, before, strict=True)] == [True, False, False]
    assert (optimizer.param_groups is shared, len(shared)) == (True, 2)


@on_cpu
def test_an_override_of_the_update_s_helper_runs_once_for_each_group(on):
    class Counting(torch.optim.AdamW):
        calls = 0

        def _init_group(self, *args):
            self.calls += 1
            return super()._init_group(*args)

    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    with on.budget(on.level() + (24 << 20), model, optimizer := Counting(model.parameters())):
        model(torch.ones(512)).sum().backward()
        optimizer.step()
    assert optimizer.calls == 1


@on_cpu
def test_an_optimizer_is_ordinary_after_its_closure_has_failed(on):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    groups = (optimizer := torch.optim.SGD(first.parameters(), 1)).param_groups
    budget = on.budget("1GiB", [first, second], optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert type(copy.deepcopy(optimizer).param_groups) is list
    optimizer.add_param_group({"params": second.parameters()})
    expected = second.bias.detach() - 1
    with budget:
        second(first(torch.ones(4))).sum().backward()
        optimizer.step()
    assert torch.equal(second.bias, expected)
    assert optimizer.param_groups is groups
    assert len(groups) == 2


@pytest.fixture
def no_collector():
    """Python collects old objects so rarely that a program cannot count on it."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def run_trial(on, make_budget):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).to(on.name)
    optimizer = torch.optim.AdamW(model.parameters())
    budget = make_budget(model, optimizer)
    for _ in range(5):
        with budget:
            optimizer.zero_grad()
            model(torch.ones(1024, 256, device=on.name)).square().mean().backward()
            optimizer.step()
    return model, optimizer, budget


@pytest.mark.parametrize("tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("given", [0, 2])
@pytest.mark.parametrize("closes", [False, True])
def test_a_dropped_budget_is_freed_with_its_model_at_once(on, no_collector, given, closes):
    def budget_for(*state):
        return on.budget(on.level() + (14 << 20), *state[:given])

    run_trial(on, budget_for)  # PyTorch's first update imports modules, and that leaves cycles of frames
    gc.collect()
    before, trial = on.level(), run_trial(on, budget_for)
    if closes:
        trial[-1].close()
    references = [*map(weakref.ref, (*trial, trial[-1]._state))]
    del trial
    assert [each() for each in references] == [None] * 4
    assert on.level() == before


@pytest.mark.parametrize("tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize("shares_budget", [False, True])
def test_earlier_trials_that_only_cycles_keep_alive_do_not_count(on, no_collector, shares_budget):
    """A trainer and its model usually refer to each other."""
    size = on.level() + (16 << 20)
    shared = on.budget(size)
    for _ in range(4):
        model, optimizer, budget = run_trial(on, lambda *state: shared if shares_budget else on.budget(size))
        assert budget.report().peak_bytes <= size
        model.trainer = SimpleNamespace(model=model, optimizer=optimizer)
        del model, optimizer, budget
