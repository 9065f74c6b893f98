"""stepkit's patches of PyTorch live beside another library's, whichever comes and goes first."""

import contextlib
import itertools
import random

import programs
import pytest
import swap_tiers
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepkit import _core
from stepkit.torch import LayerProfiler, SwapScheduler
from stepkit.torch._compat import patches
from stepkit.torch._compat.events import Subscription

ABSENT = object()
PLACES = {
    "module call": (nn.Module, "_compiled_call_impl"),
    "backward": (torch.autograd, "_engine_run_backward"),
    "checkpoint": (torch.utils.checkpoint._CheckpointFrame, "__init__"),
    "state_dict": (nn.Module, "_save_to_state_dict"),
    "data": (torch.Tensor, "data"),
}


class OtherLibrary:
    """It wraps what it finds, counts its calls, and at the end puts back what it found."""

    def __init__(self, place):
        self.owner, self.name = PLACES[place]
        self.is_property = place in ("module call", "data")
        self.calls = 0

    def __enter__(self):
        self.own, found = vars(self.owner).get(self.name, ABSENT), getattr(self.owner, self.name)

        def counted(*args, **kwargs):
            self.calls += 1
            return found and (found.__get__(*args) if self.is_property else found(*args, **kwargs))

        self.wrapper = property(counted, found and found.__set__) if self.is_property else counted
        setattr(self.owner, self.name, self.wrapper)
        return self

    def __exit__(self, *error):
        delattr(self.owner, self.name) if self.own is ABSENT else setattr(self.owner, self.name, self.own)


def held():
    return [vars(owner).get(name, ABSENT) for owner, name in PLACES.values()]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))


def use_every_patch(model):
    checkpoint(model, torch.ones(2, 64), use_reentrant=False).sum().backward()
    return model.state_dict(), model[0].weight.data


@contextlib.contextmanager
def both_users(model):
    with LayerProfiler(model, warmup=0) as profiler, SwapScheduler("1MiB", model):
        yield profiler


def assert_profiled(profiler):
    profiler.step()
    first = profiler.layers()[1]
    assert first["calls"] == 1
    assert min(first["forward_ms"], first["backward_ms"], first["recompute_ms"]) > 0


@pytest.mark.parametrize("place", PLACES)
def test_a_patch_that_was_there_before_is_called_and_stays(place):
    model, before = layers(), held()
    with OtherLibrary(place) as other:
        with both_users(model) as profiler:
            other.calls = 0
            use_every_patch(model)
            assert other.calls > 0
        assert vars(other.owner)[other.name] is other.wrapper
    assert_profiled(profiler)
    assert held() == before


@pytest.mark.parametrize("place", PLACES)
def test_a_patch_that_is_made_during_the_block_outlasts_it(place):
    model, before = layers(), held()
    with contextlib.ExitStack() as later:
        for is_first in (True, False, False):
            with both_users(model) as profiler:
                if is_first:
                    other = later.enter_context(OtherLibrary(place))
                use_every_patch(model)
            assert_profiled(profiler)
            assert vars(other.owner)[other.name] is other.wrapper
            other.calls = 0
            use_every_patch(model)
            assert other.calls > 0
    with both_users(model) as profiler:
        use_every_patch(model)
    assert_profiled(profiler)
    assert held() == before


@pytest.mark.parametrize("place", PLACES)
def test_a_patch_from_before_that_is_undone_during_the_block_stays_undone(place):
    model, before = layers(), held()
    with contextlib.ExitStack() as earlier:
        earlier.enter_context(OtherLibrary(place))
        with both_users(model):
            earlier.close()
            use_every_patch(model)
    assert held() == before
    with both_users(model) as profiler:
        use_every_patch(model)
    assert_profiled(profiler)
    assert held() == before


@pytest.mark.subprocess
def test_many_steps_do_not_use_up_the_classes_versions():
    """Python 3.13 allows a class 1,000. The patches that stay must leave a step with no budget as it was."""
    programs.run("""
        import torch
        from stepkit.torch import MemoryBudget

        model, budget, found = torch.nn.Linear(4, 4), MemoryBudget("1GiB"), []

        def gradient():
            return torch.autograd.grad(model(torch.ones(4)).square().sum(), model.weight)[0]

        expected = gradient()
        for _ in range(120):
            with budget:
                gradient()
            found.append([vars(torch.nn.Module)["_compiled_call_impl"], vars(torch.Tensor).get("data")])
        assert found[0] == found[98] == [None, None]
        assert found[99] == found[-1] and None not in found[-1]
        budget.close()
        assert torch.equal(gradient(), expected)
    """)


def test_a_profiler_leaves_tensor_data_alone():
    with OtherLibrary("data") as other:
        with LayerProfiler(layers()):
            assert torch.Tensor.data is other.wrapper
        assert torch.Tensor.data is other.wrapper


@pytest.mark.parametrize("when", ["before", "during", "during, and bypassing ours"])
def test_writes_through_another_library_s_data_are_kept(tier, monkeypatch, when):
    plain = torch.Tensor.data

    def program(make):
        rng, model = random.Random(0), layers().to(tier.device).requires_grad_(False)
        outputs = []

        def meddle(*_):
            for layer in rng.sample(list(model), 3):
                layer.weight.data.mul_(0.99)

        for layer in model:
            layer.register_forward_pre_hook(meddle)
        block = make(model)
        for _ in range(4):
            with contextlib.ExitStack() as stack:
                if when == "before":
                    stack.enter_context(OtherLibrary("data"))
                stack.enter_context(block)
                if when != "before":
                    stack.enter_context(OtherLibrary("data"))
                if "bypassing" in when:
                    torch.Tensor.data = property(plain.__get__, plain.__set__)
                outputs.append(model(torch.ones(2, 64, device=tier.device)))
        return swap_tiers.on_host([*outputs, *model.parameters()])

    expected = program(lambda model: contextlib.nullcontext())
    found = program(lambda model: tier.scheduler(4 * 4 * 64 * 64, model))
    assert all(itertools.starmap(torch.equal, zip(found, expected, strict=True)))


ALL = [each for each in vars(patches).values() if isinstance(each, patches.Patch) and each._trigger]


@pytest.mark.parametrize("patch", ALL, ids=lambda patch: patch.path)
def test_a_patch_that_pytorch_no_longer_goes_through_is_an_error(monkeypatch, patch):
    """The attribute is still there, as it is when a release keeps an old name for compatibility."""
    owner, name = torch.autograd.function.FunctionCtx, "save_for_forward"
    moved = patches.Patch(
        patch._event, f"autograd.function.FunctionCtx.{name}", lambda *_: id, patch._trigger
    )
    before = vars(owner)[name]
    with pytest.raises(RuntimeError, match=f"needs torch.autograd.function.FunctionCtx.{name} in use"):
        moved.acquire()
    assert vars(owner)[name] is before


def test_a_renamed_attribute_is_an_error_that_leaves_nothing_patched(monkeypatch):
    profiler, before = LayerProfiler(layers()), held()
    with monkeypatch.context() as renaming:
        renaming.delattr(torch.autograd, "_engine_run_backward")
        with pytest.raises(RuntimeError, match=r"needs torch\.autograd\._engine_run_backward"), profiler:
            pass
    assert held() == before


def test_subscribers_hear_each_event_once_and_nest():
    heard, subscription = [], Subscription()

    class Noting:
        def __init__(self, name):
            self.enter_module = lambda *_: not heard.append(f"{name} enter")
            self.leave_module = lambda: heard.append(f"{name} leave")

    subscription.add(_core.PythonSubscriber(Noting("inner")), patches.MODULE_CALL)
    subscription.add(_core.PythonSubscriber(Noting("outer")), patches.MODULE_CALL, outermost=True)
    nn.Identity()(0)
    subscription.cancel()
    nn.Identity()(0)
    assert heard == ["outer enter", "inner enter", "inner leave", "outer leave"]


def test_another_library_s_checkpoint_function_is_not_called(monkeypatch):
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", lambda function, *args: pytest.fail("called"))
    monkeypatch.setattr(patches.CHECKPOINT, "_is_checked", False)
    with (profiler := LayerProfiler(model := nn.Linear(1, 1), warmup=0)):
        model(torch.ones(1)).backward()
        profiler.step()
    assert profiler.layers()[0]["calls"] == 1
