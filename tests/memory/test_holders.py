"""Memory that anything else can reach stays where it is, and no write to a weight or a gradient is lost."""

import contextlib
import ctypes
import gc
import random
import threading
import warnings

import numpy as np
import programs
import pytest
import ranks
import torch
import torch.distributed as dist
from same_bits import digest
from swap_tiers import is_on_host
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.dlpack import to_dlpack

from stepkit.swap import BudgetError
from stepkit.torch import MemoryBudget
from stepkit.torch._compat import private

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
on_cpu, on_gpu, on_both = (
    pytest.mark.parametrize("tier", tiers, indirect=True) for tiers in (["cpu"], [CUDA], ["cpu", CUDA])
)
WIDTH, DEPTH = 131, 16  # a weight has two checksums, and ends in a part of a cell
LAYER = 4 * WIDTH * WIDTH


class Chain(nn.Module):
    """`between()` runs before each layer, in forward and in backward."""

    def __init__(self, device, between=lambda: None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))
        self.between = between
        self.to(device)

    def forward(self, x):
        for layer in self.layers:
            self.between()
            x = layer(x).tanh()
            if x.grad_fn:
                x.register_hook(lambda _: self.between())
        return x.sum()


class Plain(contextlib.nullcontext):
    def close(self):
        pass


def both_ways(on, program, layers=8, kind="MemoryBudget"):
    """`program(make)` returns tensors, and `make(model, optimizer)` a budget or an empty block."""
    expected = list(map(digest, program(lambda *state: Plain())))
    gc.collect()
    others, made = on.level(), []

    def make(*state):
        size = others + layers * LAYER
        if kind == "MemoryBudget":
            made.append(on.budget(size, *state, link=None))
        else:
            made.append(on.tier.whole_scheduler(layers * LAYER if on.tier.exact else size, *state))
        return made[-1]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* stay in host memory")
        assert list(map(digest, program(make))) == expected
    assert made[-1].report().unswapped_peak_bytes > made[-1].report().budget


def train(model, optimizer, block, steps=1):
    for _ in range(steps):
        with block:
            optimizer.zero_grad()
            model(torch.ones(2, WIDTH, device=next(model.parameters()).device)).backward()
            optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def on_storage(storage, device):
    return torch.empty(0, device=device).set_(storage)


def through_a_pointer(tensor, change):
    if tensor.is_cuda:
        return change(on_storage(tensor.untyped_storage(), tensor.device))
    change(np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())))


def negate_two(values):
    """It changes no sum of the words."""
    values[5] *= -1
    values[-1] *= -1


def swap_halves(values):
    values[:4], values[4:8] = values[4:8] + 0, values[:4] + 0


CHANGES = [negate_two, swap_halves, lambda values: values.__imul__(0.99)]
# None of them raises the tensor's version.
WRITES = [
    lambda tensor, change: change(tensor.data.view(-1)),
    lambda tensor, change: change(on_storage(tensor.untyped_storage(), tensor.device)),
    lambda tensor, change: change(torch.from_dlpack(tensor.detach()).view(-1)),
    through_a_pointer,
]


def hold_capsule(tensor):
    """Only C++ refers to the tensor, as in a collective."""
    view = torch.from_dlpack(to_dlpack(tensor))
    return lambda: view.view(-1)


def hold_storage(tensor):
    storage, device = tensor.untyped_storage(), tensor.device
    return lambda: on_storage(storage, device)


def hold_array(tensor):
    view = tensor.data if tensor.is_cuda else torch.from_numpy(tensor.detach().numpy())
    return lambda: view.view(-1)


# Each returns a function that gives the memory which it holds.
HOLDS = [hold_capsule, hold_storage, hold_array]


@pytest.mark.parametrize("kind", ["MemoryBudget", "SwapScheduler"])
@pytest.mark.parametrize("seed", range(5))
@on_both
def test_random_programs(on, seed, kind):
    def program(make):
        rng, holders, seen = random.Random(seed), [], []

        def meddle():
            action, p = rng.random(), rng.choice(parameters)
            tensor = p.grad if rng.random() < 0.4 and p.grad is not None else p
            if action < 0.4:
                rng.choice(WRITES)(tensor, rng.choice(CHANGES))
            elif action < 0.5:
                holders.append(rng.choice(HOLDS)(tensor))
                del holders[:-2]
            elif action < 0.7 and holders:
                seen.append(float((held := rng.choice(holders)()).sum()))
                rng.choice(CHANGES)(held)
            elif action < 0.71 and not tensor.is_cuda and tensor is not p:
                tensor.share_memory_()

        model = Chain(on.name, meddle)
        model.layers[1::3].requires_grad_(False)
        parameters, optimizer = list(model.parameters()), sgd(model)
        block = make(model, optimizer)
        for step in range(6):
            with block:
                optimizer.zero_grad(set_to_none=step % 2 == 0)
                meddle()
                with torch.set_grad_enabled(step != 3):
                    loss = model(torch.ones(2, WIDTH, device=on.name))
                if loss.requires_grad:
                    loss.backward()
                optimizer.step()
            seen.append(loss.item())
            meddle()
        block.close()
        for _ in range(10):
            meddle()
        gradients = [p.grad for p in parameters if p.grad is not None]
        return [torch.tensor(seen), *parameters, *gradients, *(held() for held in holders)]

    both_ways(on, program, layers=10, kind=kind)


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("place", [0, -1])
@on_both
def test_an_export_that_is_kept_over_steps_stays_valid_and_shared(on, hold, place):
    def program(make):
        model = Chain(on.name)
        block, weight = make(model, optimizer := sgd(model)), model.layers[place].weight
        with block:
            model(torch.ones(WIDTH, device=on.name)).backward()
        exports, addresses = [hold(weight), hold(weight.grad)], [weight.data_ptr(), weight.grad.data_ptr()]
        for _ in range(3):
            with block:
                model(torch.ones(WIDTH, device=on.name)).backward()
                optimizer.step()
        block.close()
        assert [weight.data_ptr(), weight.grad.data_ptr()] == addresses
        return [export() for export in exports]

    both_ways(on, program)


@on_gpu
def test_a_tensor_that_cupy_has_been_given_stays(on, monkeypatch):
    if on.tier.emulated:
        address = property(lambda tensor: {"data": (tensor.data_ptr(), False)})
        monkeypatch.setattr(torch.Tensor, "__cuda_array_interface__", address)
    model = Chain(on.name).requires_grad_(False)
    budget, weight = on.budget(on.level() + 4 * LAYER, model), model.layers[3].weight
    address = weight.__cuda_array_interface__["data"][0]
    model.between = lambda: addresses.add(weight.data_ptr())
    addresses = set()
    with budget:
        model(torch.ones(WIDTH, device=on.name))
    assert addresses == {address}
    # The emulator's model comes from the CPU, so it starts on the host. A card's stays on the card.
    assert is_on_host(weight) == on.tier.emulated
    with (
        pytest.warns(UserWarning, match="shares their memory")
        if on.tier.emulated
        else contextlib.nullcontext()
    ):
        budget.close()


@pytest.mark.emulator
@on_gpu
def test_a_cuda_graph_holds_the_weights_while_it_lives(on, monkeypatch):
    class Graph:
        def capture_begin(self):
            pass

    def addresses_in_a_step():
        seen = set()
        model.between = lambda: seen.update(p.data_ptr() for p in model.parameters())
        with budget:
            model(torch.ones(WIDTH))
        return len(seen)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    size, model = on.level() + 4 * LAYER, Chain("cpu")
    budget = on.budget(size, model)
    (graph := Graph()).capture_begin()
    assert addresses_in_a_step() == DEPTH
    del graph
    assert addresses_in_a_step() > DEPTH
    budget.close()


@pytest.mark.parametrize("shared", [slice(0, 3), slice(-3, None), slice(None)], ids=["first", "last", "all"])
@on_cpu
def test_close_changes_no_weight_that_went_into_shared_memory(on, shared):

    def program(make):
        model = Chain(on.name)
        block = make(model, optimizer := sgd(model))
        train(model, optimizer, block, 3)
        model.layers[shared].share_memory()
        train(model, optimizer, block, 3)
        block.close()
        assert all(p.is_shared() for p in model.layers[shared].parameters())
        return list(model.parameters())

    both_ways(on, program, layers=10)


@on_both
def test_a_state_dict_goes_on_sharing_after_close(on):
    def program(make):
        model = Chain(on.name)
        train(model, optimizer := sgd(model), block := make(model, optimizer), 2)
        kept = model.layers[:8].state_dict()
        block.close()
        train(model, optimizer, Plain())
        assert not any(map(is_on_host, model.layers[8:].parameters()))
        return list(kept.values())

    both_ways(on, program)


FOREIGN = {
    "NumPy": lambda array, path: (torch.from_numpy(array), lambda: array),
    "a view in NumPy": lambda array, path: (torch.from_numpy(array[:]), lambda: array),
    "a buffer": lambda array, path: (torch.frombuffer(array, dtype=torch.float32), lambda: array),
    "DLPack": lambda array, path: (torch.from_dlpack(source := torch.tensor(array)), source.numpy),
    "a slice": lambda array, path: (
        on_storage((source := torch.tensor(array)).untyped_storage()[:], "cpu"),
        source.numpy,
    ),
    "a shared file": lambda array, path: (
        array.tofile(path) or on_storage(torch.UntypedStorage.from_file(path, True, array.nbytes)[:], "cpu"),
        lambda: np.fromfile(path, np.float32),
    ),
}


@pytest.mark.parametrize("source", FOREIGN)
@on_cpu
def test_a_weight_on_memory_that_is_not_its_own_goes_on_sharing_it(on, source, tmp_path):

    def program(make):
        model = Chain("cpu")
        values = model.layers[2].weight.detach().numpy().flatten()
        tensor, read = FOREIGN[source](values, str(tmp_path / "weight"))
        model.layers[2].weight = nn.Parameter(tensor.view(WIDTH, WIDTH))
        del tensor
        train(model, optimizer := sgd(model), make(model, optimizer), 3)
        assert np.array_equal(read(), model.layers[2].weight.detach().view(-1))
        return list(model.parameters())

    both_ways(on, program)


@pytest.mark.parametrize(
    "way", ["torch.load", "mmap", "safetensors", "bytes", "a dropped array", "once in NumPy"]
)
@on_cpu
def test_weights_that_only_look_foreign_move(on, way, tmp_path):

    def program(make):
        model, path = Chain("cpu"), tmp_path / "weights"
        if way == "safetensors":
            files = pytest.importorskip("safetensors.torch")
            files.save_file(model.state_dict(), path)
            model.load_state_dict(files.load_file(path), assign=True)
        elif way == "bytes":
            files = pytest.importorskip("safetensors.torch")
            model.load_state_dict(files.load(files.save(model.state_dict())), assign=True)
        elif way == "a dropped array":
            for p in model.parameters():
                p.data = torch.from_numpy(p.detach().numpy().flatten().reshape(p.shape))
        elif way == "once in NumPy":
            assert all(p.detach().numpy().size for p in model.parameters())
        else:
            torch.save(model.state_dict(), path)
            model.load_state_dict(torch.load(path, mmap=way == "mmap"), assign=True)
        train(model, optimizer := sgd(model), make(model, optimizer), 2)
        return list(model.parameters())

    both_ways(on, program, layers=6)


@on_both
def test_batch_norm_s_statistics_in_frozen_parameters_of_any_name(on):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.moving_mean, self.moving_var = (nn.Parameter(torch.ones(WIDTH), False) for _ in range(2))

        def forward(self, x):
            return nn.functional.batch_norm(x.cumsum(0), self.moving_mean, self.moving_var, training=True)

    def program(make):
        model = Chain(on.name)
        model.layers.insert(3, Norm().to(on.name))
        train(model, optimizer := sgd(model), make(model, optimizer), 4)
        return list(model.parameters())

    both_ways(on, program, layers=6)


@pytest.mark.parametrize("place", [0, -1])
@on_both
def test_a_weight_can_be_resized_wherever_it_is(on, place):
    def program(make):
        model = Chain(on.name)
        weight = model.layers[place].requires_grad_(False).weight
        train(model, optimizer := sgd(model), block := make(model, optimizer), 2)
        weight.resize_(2 * WIDTH, WIDTH)[WIDTH:] = 3
        weight.resize_(WIDTH, WIDTH)
        train(model, optimizer, block, 2)
        block.close()
        return [*model.parameters(), weight.resize_(2 * WIDTH, WIDTH)]

    both_ways(on, program)


TRANSFORMS = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "jacfwd": lambda model, x: torch.func.jacfwd(lambda scale: model(x * scale))(x[:1]),
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
    "make_fx": lambda model, x: make_fx(model)(x).forward(2 * x),
    "vmap": lambda model, x: torch.vmap(model)(x.expand(2, -1)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@on_both
def test_weights_move_under_a_transform(on, transform):
    def program(make):
        model, results = Chain(on.name), []
        weights.extend(model.parameters())
        block = make(model, optimizer := sgd(model))
        for _ in range(3):
            with block:
                optimizer.zero_grad()
                (result := TRANSFORMS[transform](model, torch.ones(WIDTH, device=on.name))).sum().backward()
                optimizer.step()
            results.append(result.detach())
        return [*results, *model.state_dict().values()]

    weights = []
    both_ways(on, program)
    # PyTorch 2.14's make_fx never frees what it has traced, which would count in later tests' budgets.
    for weight in weights:
        weight.grad = None
        weight.untyped_storage().resize_(0)


@on_cpu
@pytest.mark.skipif(not private.top_hooks, reason="PyTorch before 2.8 does not show whose hooks are on")
def test_torch_func_takes_the_gradient_of_a_model_that_is_larger_than_the_budget(on):
    def program(make):
        block = make(model := Chain("cpu"))
        results = []
        for _ in range(3):
            with block:
                model(torch.ones(WIDTH)).backward()
                results.append(torch.func.grad(model)(torch.ones(WIDTH)).detach())
        return results

    both_ways(on, program)


@on_both
@pytest.mark.parametrize("change", [nn.Module.double, lambda model: model.requires_grad_(False)])
def test_an_old_graph_does_not_hold_weights_that_have_been_converted_or_frozen(on, change):
    def program(make):
        with (block := make(model := Chain(on.name))):
            (loss := model(torch.ones(WIDTH, device=on.name))).backward()
        change(model).zero_grad()
        for p in model.parameters():
            p.data = p.data.clone()
        with block, torch.no_grad():
            return [loss, model(model.layers[0].weight.new_ones(WIDTH))]

    both_ways(on, program)


def run_steps_beside(work, done, budget, model, steps):
    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(steps):
            with budget, torch.no_grad():
                model(torch.ones(512))
    finally:
        done.set()
        thread.join()


@on_cpu
def test_another_thread_s_calls_on_a_weight_are_not_disturbed(on):
    def work():
        while not done.is_set():
            counter.add_(1)
            sums.append(constant.sum().item())

    size, model = (
        on.level() + 12 * 2**20,
        nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(24))),
    )
    counter, constant = model[3].weight.requires_grad_(False).zero_(), model[9].weight.requires_grad_(False)
    budget, done, sums = on.budget(size, model), threading.Event(), [constant.sum().item()]
    run_steps_beside(work, done, budget, model, steps=12)
    assert len(sums) > 12
    assert (counter.unique().tolist(), set(sums)) == ([len(sums) - 1], {sums[0]})


@pytest.mark.subprocess
def test_another_thread_s_writes_outlast_the_move_after_a_fork():
    programs.run("""
        import threading, torch
        from stepkit.torch import MemoryBudget

        def work():
            global rounds
            while not done.is_set():
                for counter in model.parameters():
                    counter.add_(1)
                rounds += 1

        torch.set_num_threads(1)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(24)))
        for counter in model.requires_grad_(False).parameters():
            counter.zero_()
        budget, done, rounds = MemoryBudget("12MiB", model), threading.Event(), 0
        (thread := threading.Thread(target=work, daemon=True)).start()
        for _ in range(6):
            with budget:
                model(torch.ones(512))
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
        done.set(), thread.join()
        assert {value for each in model.parameters() for value in each.unique().tolist()} == {rounds}
    """)


@pytest.mark.subprocess
def test_no_weight_moves_after_a_fork_while_a_thread_sleeps_in_a_read_into_it():
    programs.run("""
        import threading, torch
        from stepkit.torch import MemoryBudget

        def step_and_find_sharing():
            with budget:
                model(torch.ones(512))
            for line in open("/proc/self/maps"):
                first, end = (int(address, 16) for address in line.split()[0].split("-"))
                if first <= model[12].weight.data_ptr() < end:
                    return line.split()[1][-1]

        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(24)))
        budget, (source, sink) = MemoryBudget("12MiB", model.requires_grad_(False)), os.pipe()
        received = model[12].weight.numpy()[0, :1]
        assert step_and_find_sharing() == "s"
        (thread := threading.Thread(target=lambda: os.readv(source, [received]))).start()
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        assert step_and_find_sharing() == "p"
        os.write(sink, bytes(4)), thread.join()
        assert (step_and_find_sharing(), model[12].weight[0, 0]) == ("s", 0)
    """)


@on_cpu
def test_safetensors_saves_weights_that_another_thread_would_evict_meanwhile(on, monkeypatch):
    def serialize(*args, **kwargs):
        """safetensors has taken the addresses, and has yet to read from them."""
        budget._state.evict()
        reusing.extend(torch.zeros(WIDTH, WIDTH) for _ in range(DEPTH))
        return found(*args, **kwargs)

    safetensors = pytest.importorskip("safetensors.torch")
    model, found, reusing = Chain("cpu").requires_grad_(False), safetensors.serialize, []
    expected = {name: digest(each) for name, each in model.named_parameters()}
    with (budget := on.budget("1GiB", model)):
        model(torch.ones(WIDTH))
    monkeypatch.setattr(safetensors, "serialize", serialize)
    saved = safetensors.load(safetensors.save(dict(model.named_parameters())))
    assert {name: digest(each) for name, each in saved.items()} == expected


@pytest.mark.subprocess
def test_another_thread_s_calls_are_found_where_the_system_hides_its_system_calls():
    """gVisor has no such file, and a process that cannot be dumped may not read its own."""
    programs.run("""
        import ctypes, os, threading, torch
        from stepkit.torch import MemoryBudget

        def step():
            with budget, torch.no_grad():
                model(torch.ones(512))

        def work():
            while not done.is_set():
                counter.add_(1)
                products.append(constant.mm(wide).sum().item())

        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(48)))
        counter, constant = model.requires_grad_(False)[3].weight.zero_(), model[9].weight
        wide, products, done = torch.ones(512, 2048), [], threading.Event()
        budget = MemoryBudget("24MiB", model)
        step(), step()
        if os.getuid() == 0:
            os.setuid(65534)
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        assert not os.access("/proc/self/syscall", os.R_OK)
        (thread := threading.Thread(target=work, daemon=True)).start()
        for _ in range(12):
            step()
        done.set(), thread.join()
        assert (counter.unique().tolist(), len(set(products))) == ([len(products)], 1)
    """)


@on_cpu
def test_another_thread_s_long_calls_on_a_weight_are_not_disturbed(on):
    def work():
        while not done.is_set():
            products.append(constant.mm(wide).sum().item())

    wide = torch.ones(1, 1).expand(512, 4096).contiguous()
    size = on.level() + 24 * 2**20
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(48)))
    constant = model[9].weight.requires_grad_(False)
    budget, done, products = on.budget(size, model), threading.Event(), [constant.mm(wide).sum().item()]
    run_steps_beside(work, done, budget, model, steps=6)
    assert len(products) > 2
    assert set(products) == {products[0]}


@on_both
def test_a_scripted_model_s_weights_move(on):
    def program(make):
        model = nn.Sequential(*map(torch.jit.script, Chain(on.name).layers), nn.Linear(WIDTH, 1))
        block = make(model := model.to(on.name))
        with block, torch.no_grad():
            return [model(torch.ones(WIDTH, device=on.name))]

    both_ways(on, program)


@on_both
def test_a_new_budget_takes_over_from_an_older_one(on):
    def program(make):
        model = Chain(on.name)
        train(model, optimizer := sgd(model), older := make(model, optimizer), 2)
        train(model, optimizer, newer := make(model, optimizer), 2)
        if isinstance(older, MemoryBudget):
            with pytest.raises(RuntimeError, match="has been closed"):
                older.start()
            older.close()
        train(model, optimizer, newer)
        return list(model.parameters())

    both_ways(on, program, layers=6)


@on_cpu
def test_weights_that_are_held_on_the_device_count(on):
    gc.collect()
    size, model = on.level() + 4 * LAYER, Chain(on.name)
    _exports = list(map(hold_capsule, model.parameters()))
    with pytest.raises(BudgetError) as refusal, on.budget(size, model):
        pass
    assert refusal.value.min_budget == size + (DEPTH - 4) * LAYER


def reduce_in_hooks(rank, size, place, budgeted):
    model, handles = Chain("cpu"), []
    optimizer, accumulators = sgd(model), []

    def reduce(p):
        handles.append(dist.all_reduce(p.grad, async_op=True))

    for p in model.parameters():
        if place == "tensor":
            p.register_post_accumulate_grad_hook(reduce)
        else:
            accumulators.append(torch.autograd.graph.get_gradient_edge(p).node)
            accumulators[-1].register_hook(lambda *_, p=p: reduce(p))
    block = MemoryBudget(8 * LAYER, model, optimizer) if budgeted else Plain()
    for _ in range(4):
        with block:
            optimizer.zero_grad()
            model(torch.full((2, WIDTH), rank + 1.0)).backward()
            while handles:
                handles.pop().wait()
            optimizer.step()
    digests = list(map(digest, model.parameters()))
    del model, optimizer, accumulators, block, p
    gc.collect()
    return digests


@pytest.mark.subprocess
@pytest.mark.slow
def test_collectives_that_gradient_hooks_start():
    processes = ranks.Processes(2)  # of its own, since the allocator cannot be switched off again
    try:
        expected = processes.run(reduce_in_hooks, "tensor", False)
        assert expected[0] == expected[1]
        for place in ("tensor", "node"):
            assert processes.run(reduce_in_hooks, place, True) == expected
    finally:
        processes.close()
