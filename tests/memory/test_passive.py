"""A step that fits as an earlier one did registers nothing, and makes up for that the moment it departs."""

import contextlib
import gc
import weakref

import pytest
import torch
from same_bits import Layers, layers, plain_step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from stepkit.torch import MemoryBudget
from stepkit.torch._budget.memory import TorchMemory

on_both = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
on_cpu = pytest.mark.parametrize("tier", ["cpu"], indirect=True)
on_emulator = pytest.mark.parametrize(
    "tier", [pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.emulator])], indirect=True
)
with_and_without_the_model = pytest.mark.parametrize("gives_model", [False, True])
DEPTH = 6
ODD_STEP = 10  # The steps before it and after it are between the same two plans.
ACTIVATION_BYTES = 512 * 64 * 4


def is_passive(block):
    return isinstance(block, MemoryBudget) and block._swapper.is_passive


class Program:
    """`odd(x, kept)` runs in one layer of one step. `passive` says whether each step still was at its end."""

    def __init__(self, odd=None, layer=DEPTH - 1):
        self.odd, self.layer, self.passive, self.kept = odd, layer, [], []
        self.build = layers(self.middle)

    def middle(self, x, layer):
        return self.odd(x, self.kept) if layer is self.odd_layer else x

    def step(self, model, batch, block, number):
        self.odd_layer = model.layers[self.layer] if self.odd and number == ODD_STEP else None
        model.zero_grad()
        with block:
            (loss := model(batch)).backward()
            if isinstance(block, MemoryBudget):
                self.passive.append(is_passive(block))
        self.kept.clear()
        return [loss.detach()]

    def compare(self, on, share=1.1, steps=13, **options):
        """The plain run is measured without the odd step."""
        usual = on.run(self.build, self.step, lambda model: contextlib.nullcontext(), 2)
        expected = on.run(self.build, self.step, lambda model: contextlib.nullcontext(), steps)
        gc.collect()
        gives_model = options.pop("gives_model", False)

        def block(model):
            size = on.level() + int(share * (max(usual.peaks) - usual.before))
            return on.budget(size + min(size // 9, 18 << 20), *[model][:gives_model], link=None, **options)

        run = on.run(self.build, self.step, block, steps)
        assert run.results == expected.results
        run.budget, run.plain_peaks = run.reports[-1].budget, expected.peaks
        return run


@with_and_without_the_model
@on_both
def test_a_step_that_fits_becomes_passive_and_is_reported_as_it_was(on, gives_model):
    run = (program := Program()).compare(on, share=4, gives_model=gives_model)
    assert program.passive == [False] * 5 + [True] * 2 + [False] * 2 + [True] * 4
    report, recorded = run.reports[-1], run.reports[8]
    for name in ("peak_bytes", "unswapped_peak_bytes", "min_budget", "peak_by_kind", "peak_by_layer"):
        assert getattr(report, name) == getattr(recorded, name), name
    assert report.peak_bytes == run.peaks[-1] or on.tier.name != "cpu"
    assert report.moved_bytes == 0 < report.step_ms
    assert len(run.block.trace().ops) > 4 * DEPTH


def keep_ever_more(x, kept):
    """Only the tensors that were saved before can make room for these."""
    for _ in range(16):
        kept.append(x.detach() + 1)
        x = x.sin()
    return x


@with_and_without_the_model
@on_both
def test_the_tensors_that_were_saved_before_a_departure_are_swapped(on, gives_model):
    run = (program := Program(keep_ever_more)).compare(on, gives_model=gives_model)
    assert program.passive[ODD_STEP - 1 : ODD_STEP + 1] == [True, False]
    assert run.peaks[ODD_STEP] <= run.budget < run.plain_peaks[ODD_STEP] - 16 * ACTIVATION_BYTES
    report = run.reports[ODD_STEP]
    assert run.peaks[ODD_STEP] <= report.peak_bytes == sum(report.peak_by_kind.values())
    assert report.min_budget < run.budget < report.unswapped_peak_bytes
    assert run.reports[-1].moved_bytes == 0


@pytest.mark.parametrize("layer", [DEPTH - 1, DEPTH // 2, 0])
@on_cpu
def test_the_gradients_of_a_step_that_departs_in_backward_are_swapped(on, layer):
    """The weights and their gradients are most of the step's memory. The program takes more than the
    weights' room, before the gradients are made, between them or after them. A GPU's count is read too rarely
    for this.
    """
    weight_bytes, pieces = DEPTH * 2 * 256 * 512 * 4, 24

    class InBackward(Program):
        def keep(self, gradient):
            if self.is_odd:
                self.kept.append(torch.ones(2 * weight_bytes // pieces // 4, device=gradient.device))

        def middle(self, x, own):
            for _ in range(pieces if own is self.hooked else 0):
                (x := x.sin()).register_hook(self.keep)
            return x

        def step(self, model, batch, block, number):
            self.is_odd, self.hooked = number == ODD_STEP, model.layers[layer]
            return super().step(model, batch, block, number)

    (program := InBackward()).build = lambda: (Layers(program.middle, width=256), torch.randn(8, 256))
    run = program.compare(on, share=0.2, gives_model=True)
    assert program.passive[ODD_STEP - 1 : ODD_STEP + 1] == [True, False]
    assert run.peaks[ODD_STEP] <= run.budget < run.plain_peaks[ODD_STEP] - weight_bytes


@on_both
def test_weights_that_begin_to_train_with_no_new_saved_tensor_are_a_departure(on):
    class Tables(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
            self.tables = nn.ParameterDict({f"t{n}": torch.randn(4096, 64) for n in range(12)})

        def forward(self, x):
            x = self[2](self[1](self[0](x)))
            return sum((table[:8] for table in self.tables.values()), x).square().mean()

    class Unfreezing(Program):
        def step(self, model, batch, block, number):
            model.tables.requires_grad_(number == ODD_STEP)
            return super().step(model, batch, block, number)

    (program := Unfreezing()).build = lambda: (Tables(), torch.randn(8, 64))
    model, batch = (each.to(on.name) for each in program.build())
    budget = on.budget(size := on.level() + 6 * 2**20, model)
    for number in range(ODD_STEP + 1):
        peak = on.watch_peak()
        program.step(model, batch, budget, number)
    assert program.passive[-2:] == [True, False]
    assert peak() <= size + model.tables.t0.nbytes  # it may pass the budget by what one call allocates


def give_an_output_new_data(x, kept):
    y = x.sigmoid()
    y.data = y.data.round()
    return y.cos()


def give_an_input_new_data(x, kept):
    y = x.sin()
    x.data = x.data.sign()
    return y


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.saved_tensors[0].factor


def read_an_attribute_in_backward(x, kept):
    y = Squares.apply(x)
    x.factor = 2
    return y


def put_hooks_on_a_saved_tensor(x, kept):
    y = x.exp()
    y.grad_fn._raw_saved_result.register_hooks(lambda saved: saved * 0.5, lambda saved: saved)
    return y


@pytest.mark.parametrize(
    "middle",
    [give_an_output_new_data, give_an_input_new_data, read_an_attribute_in_backward],
)
@on_both
def test_a_passive_step_saves_as_autograd_does(on, middle):
    program = Program()
    program.build = layers(middle)
    program.compare(on, share=4, steps=7)
    assert program.passive[-2:] == [True, True]


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="PyTorch hides its hooks")
@on_both
def test_hooks_on_one_saved_tensor(on):
    Program(put_hooks_on_a_saved_tensor).compare(on, share=4)


@on_both
def test_data_that_is_given_after_a_departure_goes_by_the_tensor_that_was_saved_before(on):
    def odd(x, kept):
        y = x.sin().sigmoid()
        z = y.cos().cos()  # the step departs at these saves
        x.data, y.data = x.data.sign(), y.data.round()
        return z

    Program(odd).compare(on, share=4)


def warmed_up(on, middle, step=plain_step):
    """Returns a model, its batch, and a budget under which their next step will be passive."""
    model, batch = (each.to(on.name) for each in layers(middle)())
    budget = on.budget("100%")
    for number in range(9):
        step(model, batch, budget, number)
    return model, batch, budget


@on_both
def test_a_change_to_a_saved_tensor_is_refused(on):
    saved = []
    model, batch, budget = warmed_up(
        on, lambda x, _: saved.append(x) or x, lambda *given: (plain_step(*given), saved.clear())
    )
    with budget:
        loss = model(batch)
        saved[-1].detach().mul_(2)
        assert is_passive(budget)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.fixture
def outputs():
    """Weak references to outputs that their own nodes save. Nothing but reference counts frees them."""
    gc.disable()
    yield []
    gc.enable()


@pytest.mark.parametrize("ending", ["the block ends", "it fails", "a module is called", "backward follows"])
@on_both
def test_a_graph_that_gets_no_backward_pass_in_the_block_is_freed(on, outputs, ending):
    def middle(x, layer):
        outputs.append(weakref.ref((y := x.exp()).untyped_storage()))
        return y

    model, batch, budget = warmed_up(on, middle)
    model.zero_grad()
    with contextlib.suppress(KeyError), budget:
        loss = model(batch)
        assert is_passive(budget)
        if ending != "backward follows":
            del loss
        if ending == "a module is called":
            nn.Identity()(batch)
            assert not any(each() for each in outputs)
        if ending == "it fails":
            raise KeyError
    if ending == "backward follows":
        loss.backward()
        found = [p.grad.clone() for p in model.parameters()]
        model.zero_grad()
        model(batch).backward()
        assert all(torch.equal(a, p.grad) for a, p in zip(found, model.parameters(), strict=True))
    assert not any(each() for each in outputs)


@on_both
def test_a_step_that_always_drops_a_graph_stays_passive(on, outputs):
    def middle(x, layer):
        unused = weakref.ref(x.exp().untyped_storage())
        assert not unused()
        return x

    model, batch, budget = warmed_up(on, middle)
    with budget:
        model(batch).backward()
        assert is_passive(budget)


@on_both
def test_a_step_that_always_drops_a_graph_in_backward_stays_passive(on):
    def with_unused_branch(x):
        x.exp()
        return x.sin()

    program = Program()
    program.build = layers(lambda x, _: checkpoint(with_unused_branch, x, use_reentrant=True))
    program.compare(on, share=4, steps=7)
    assert program.passive[-2:] == [True, True]


@on_both
def test_a_dispatch_mode_sees_nothing_of_a_departure(on):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    model, batch, budget = warmed_up(on, lambda x, _: x)
    with budget:
        loss = model(batch)
        assert is_passive(budget)
        with Counting():
            nn.Identity()(batch)
        assert not is_passive(budget)
        loss.backward()
    assert not seen


@pytest.mark.parametrize("is_in_block", [True, False])
@on_both
def test_updates(on, is_in_block):
    def run(make):
        torch.manual_seed(0)
        model, batch = (each.to(on.name) for each in layers()())
        block, passive = make(model, optimizer := torch.optim.AdamW(model.parameters())), []
        for _ in range(8):
            with block:
                model(batch).backward()
                if is_in_block:
                    optimizer.step()
                passive.append(is_passive(block))
            if not is_in_block:
                optimizer.step()
                assert not any(passive) or all(block._state.knows(p.grad) for p in model.parameters())
            optimizer.zero_grad()
        return [p.detach().cpu() for p in model.parameters()], passive

    found, passive = run(lambda *state: on.budget("100%", *state))
    expected, _ = run(lambda *state: contextlib.nullcontext())
    assert all(map(torch.equal, found, expected))
    assert passive[-2]


@on_both
def test_a_kind_that_departs_is_not_passive_again_before_its_next_plan(on):
    (program := Program(lambda x, kept: x.cos())).compare(on, share=4, steps=20)
    assert program.passive[ODD_STEP - 1 :] == [True] + [False] * 8 + [True] * 2


@on_both
def test_a_tight_kind_of_step_that_begins_the_same_way_keeps_its_plan(on):
    class Rarely(Program):
        def step(self, model, batch, block, number):
            return super().step(model, batch, block, ODD_STEP if number in (0, 1, 12) else 0)

    program = Rarely(keep_ever_more)
    run = program.compare(on, share=0.7)
    assert not any(program.passive)
    assert run.reports[11].moved_bytes == 0
    assert run.peaks[12] <= run.budget


@on_emulator
def test_a_step_that_changes_its_stream_departs(on):
    def in_other_stream(x, kept):
        on.tier.stream = 71
        return x

    class Changing(Program):
        def step(self, *given):
            on.tier.stream = 70
            return super().step(*given)

    (program := Changing(in_other_stream, layer=2)).compare(on, share=4)
    assert program.passive[ODD_STEP - 1 :] == [True, False, False, False]


@on_emulator
def test_a_step_that_begins_to_capture_a_graph_departs(on, monkeypatch):
    is_capturing, construct = [], TorchMemory.__init__

    def construct_with_captures(memory, *arguments, **options):
        construct(memory, *arguments, **options)
        memory.is_capturing = lambda: bool(is_capturing)

    monkeypatch.setattr(TorchMemory, "__init__", construct_with_captures)
    model, batch, budget = warmed_up(on, lambda x, _: x)
    with budget:
        model.layers[-1].down.register_forward_pre_hook(lambda *_: is_capturing.append(is_passive(budget)))
        loss = model(batch)
        assert (is_capturing, is_passive(budget)) == ([True], False)
        is_capturing.clear()
        loss.backward()
