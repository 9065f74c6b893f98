"""Each patch of PyTorch beside the public hook that could stand in for it: its cost, and what it breaks."""

import contextlib
import copy
import functools

import pytest
import torch
from costs import added_cell, added_us
from torch import nn
from torch.nn.modules import module as all_modules
from torch.utils.checkpoint import checkpoint

from stepkit import _core
from stepkit._bench.turns import Turns
from stepkit.torch._compat import patches
from stepkit.torch._compat.events import Subscription

LAYERS, WIDTH = 200, 16


class Listener:
    """It hears every event and does nothing, in Python, as the public hooks below do."""

    def __init__(self):
        self.enter_module = self.leave_module = self.begin_backward = lambda *details: True


@contextlib.contextmanager
def patched(patch):
    subscription = Subscription()
    subscription.add(_core.PythonSubscriber(Listener()), patch)
    try:
        yield
    finally:
        subscription.cancel()


@contextlib.contextmanager
def registered(*registrars):
    with contextlib.ExitStack() as stack:
        for register in registrars:
            stack.enter_context(register(lambda *arguments: None))
        yield


def forward_hooks(model):
    return registered(all_modules.register_module_forward_pre_hook, all_modules.register_module_forward_hook)


@contextlib.contextmanager
def backward_hooks(model):
    with registered(
        all_modules.register_module_full_backward_pre_hook, all_modules.register_module_full_backward_hook
    ):
        yield


def state_dict_hooks(model):
    return registered(*(module.register_state_dict_pre_hook for module in model.modules()))


def compiler_sees_no_hook(context):
    torch.compiler.reset()
    model, calls = nn.Sequential(nn.Linear(2, 2)), []
    with context(model):
        compiled = torch.compile(model, backend=lambda graph, inputs: calls.append(graph) or graph)
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    return len(calls) == 1


def in_place_layer_works(context):
    with context(model := nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))):
        model(torch.ones(2, requires_grad=True)).sum().backward()
    return True


def copy_has_no_hook(context):
    with context(model := nn.Linear(2, 2)):
        return not copy.deepcopy(model)._state_dict_pre_hooks


CASES = {
    "module calls": (patches.MODULE_CALL, forward_hooks, compiler_sees_no_hook),
    "backward": (patches.BACKWARD, backward_hooks, in_place_layer_works),
    "state_dict": (patches.STATE_DICT, state_dict_hooks, copy_has_no_hook),
}


def outcome(check, context):
    try:
        return "yes" if check(context) else "no"
    except (RuntimeError, UserWarning) as error:
        return f"no ({type(error).__name__})"


@pytest.mark.parametrize("event", CASES)
def test_patch_against_public_hook(show, event):
    patch, public, check = CASES[event]
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    batch = torch.ones(WIDTH, WIDTH, requires_grad=True)
    ways = {"plain": contextlib.nullcontext, "patch": lambda model: patched(patch), "public": public}

    def step(context):
        model.zero_grad()
        with context(model):
            functools.reduce(lambda x, layer: layer(x), model, batch).sum().backward()

    turns = Turns({way: functools.partial(step, context) for way, context in ways.items()}).run(101)
    added = {way: added_cell(added_us(turns, way, LAYERS), ".1f") for way in ways}
    show(
        f"{event}: on {1e3 * turns.median('plain') / LAYERS:.0f} us a layer, the patch adds {added['patch']} "
        f"and the public hook {added['public']}; {check.__name__}: patch {outcome(check, ways['patch'])}, "
        f"public {outcome(check, public)}",
        {},
    )


def test_recomputation_as_module_hooks_see_it(show):
    """The only public hook for it is `context_fn`, an argument of the user's own call."""
    calls = []
    output = checkpoint(lambda x: x.exp().sin(), torch.ones(2, requires_grad=True), use_reentrant=False)
    with all_modules.register_module_forward_pre_hook(lambda *arguments: calls.append(arguments)):
        output.sum().backward()
    show(f"recomputation of a function: module hooks see {len(calls)} calls", {})
