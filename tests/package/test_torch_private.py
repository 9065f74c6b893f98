"""PyTorch's private parts stay in stepkit/torch/_compat, which explains any that a release lacks."""

import ast
import operator
import re
import sys
from pathlib import Path

import pytest
import torch
from native_programs import CSRC
from torch import nn

import stepkit.torch
from stepkit.torch import DataParallelOptimizer, LayerProfiler, MemoryBudget, SwapScheduler
from stepkit.torch._compat import private

PATHS = {**private._OBJECTS, **private._NAMES}


@pytest.mark.parametrize("name", PATHS)
def test_each_is_found_or_explained(monkeypatch, name):
    found = getattr(private, name)
    assert found in (operator.attrgetter(PATHS[name])(torch), PATHS[name].rpartition(".")[2])
    monkeypatch.delattr(private, name)
    monkeypatch.setattr(private, "torch", type("Bare", (), {"__version__": "9.0"}))
    with pytest.raises(RuntimeError, match=f"needs torch.{PATHS[name]}, which PyTorch 9.0 does not have"):
        getattr(private, name)


def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)])


def test_a_missing_member_is_explained():
    scaler = torch.GradScaler("cpu")
    del scaler._per_optimizer_states
    with pytest.raises(RuntimeError, match=r"needs torch\.GradScaler\._per_optimizer_states"):
        stepkit.torch.guarded_step(sgd(), scaler=scaler)


@pytest.fixture
def unchecked():
    """Forgets the checks that are made only once."""
    checks = [each for each in vars(private).values() if hasattr(each, "cache_clear")]
    for check in checks:
        check.cache_clear()


@pytest.mark.parametrize(
    ("attribute", "use"),
    [
        ("_optimizer_step_pre_hooks", stepkit.torch.guarded_step),
        ("_step_supports_amp_scaling", DataParallelOptimizer),
    ],
)
def test_an_optimizer_s_renamed_attribute_is_explained(monkeypatch, unchecked, attribute, use):
    def without_it(self, *args, construct=torch.optim.SGD.__init__, **kwargs):
        construct(self, *args, **kwargs)
        vars(self).pop(attribute, None)

    monkeypatch.setattr(torch.optim.SGD, "__init__", without_it)
    with pytest.raises(RuntimeError, match=f"needs torch.optim.SGD.{attribute}"):
        use(sgd())


@pytest.mark.parametrize(
    "path", ["eval_frame.OptimizedModule", "compiled_autograd.compiled_autograd_enabled"]
)
def test_the_compiler_s_renamed_parts_are_explained(monkeypatch, unchecked, path):
    model, _ = nn.Linear(1, 1), torch.compiler.disable(len)
    module, _, name = path.rpartition(".")
    monkeypatch.delattr(sys.modules[f"torch._dynamo.{module}"], name)
    with pytest.raises(RuntimeError, match=f"needs torch._dynamo.{path}"), LayerProfiler(model):
        model(torch.ones(1)).backward()


def test_steps_are_recognised_whatever_pytorch_calls_their_wrapper(monkeypatch, unchecked):
    def renamed(step, wrap=torch.optim.Optimizer.profile_hook_step):
        wrapper = wrap(step)
        wrapper.__code__ = wrapper.__code__.replace(co_name="run_with_hooks")
        return wrapper

    class Noting(torch.optim.SGD):
        def step(self):
            return private.enclosing_steps()

    with monkeypatch.context() as renaming:
        renaming.setattr(torch.optim.Optimizer, "profile_hook_step", staticmethod(renamed))
        optimizer = Noting([torch.ones(1, requires_grad=True)])
        found = optimizer.step()
    private._step_wrapper.cache_clear()
    assert found == [optimizer]


# Every name with an underscore that may be used on something other than `self`, outside _compat.
ALLOWED = {
    *("_getframe", "_make", "_replace", "_asdict", "_fields", "_shutdown", "_run_module_as_main"),  # Python's
    *("_core", "_multiarray_umath", "_ARRAY_API"),  # NumPy's
    "_compat",
    "_optimizer",  # of Lightning's wrapper
    *("_on_evaluation_end", "_on_predict_end"),  # of Lightning's loops
    *("_inner_training_loop", "_run_epoch", "_finalize_training", "_evaluate"),  # of Hugging Face's Trainer
    *("_maybe_log_save_evaluate", "_save_checkpoint", "_load_best_model"),
    *("_fill", "_handle", "_engine", "_pool", "_backend", "_uses", "_native", "_file", "_guard"),  # stepkit's
    *("_loan", "_loans"),
    *("_residuals", "_block", "_starts", "_velocities", "_group", "_hook_state", "_loaded_weights"),
    *("_checks", "_fused_update", "_step", "_last", "_state_bits"),
    *("_averaging", "_by_id", "_follow", "_is_new", "_prepare_update", "_shared_weights"),
    *("_restart", "_round", "_updates", "_hand_over", "_has_any_of", "_backups"),
    *("_state", "_make_way", "_stop", "_uncaught_at_start", "_only", "_children", "_run"),
    *("_bootstrap", "_target"),  # of multiprocessing
    *("_pre_hook", "_post_hook"),  # the ends of public names
}


def trespasses(source):
    """Names with an underscore that are not allowed, and writes to PyTorch's own attributes."""
    found, nodes = set(), list(ast.walk(ast.parse(source)))
    imported = {"torch"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("torch"):
            imported |= {alias.asname or alias.name for alias in node.names}
    for node in nodes:
        target = None
        if isinstance(node, ast.Attribute):
            target = None if isinstance(node.ctx, ast.Load) else node.value
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                found.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            target = node.args[0]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            found.update(str(node.value).split("."))
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            names = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            found.update(".".join(names).split("."))
        if target and ast.unparse(target).partition(".")[0] in imported:
            found.add(f"_write to {ast.unparse(target)}")
    return {name for name in found if re.match("_[^_]", name)} - ALLOWED


def test_no_other_file_uses_one():
    package = Path(stepkit.__file__).parent
    exempt = {"_bench", "_compat", "torch_layout.py"}  # the last has a public fallback
    files = [path for path in package.rglob("*.py") if not exempt & set(path.parts)]
    assert {path.name: found for path in files if (found := trespasses(path.read_text()))} == {}
    native = "".join(path.read_text() for path in CSRC.rglob("*") if path.is_file())
    assert sorted(re.findall(r'"(_[a-zA-Z]\w*)"', native)) == ["_current_frames", "_signal"]  # Python's


@pytest.mark.parametrize(
    "line",
    [
        "module._parameters",
        "self._model._parameters",
        "getattr(module, '_modules')",
        "vars(module)['_buffers']",
        "from torch._C import Graph",
        "import torch._dynamo",
        "torch.Tensor.backward = ours",
        "from torch import nn; setattr(nn.Module, 'to', ours)",
    ],
)
def test_the_search_finds(line):
    assert trespasses(line)


def attributes_of_pytorch():
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners = {id(owner): owner for owner in modules if owner}
    for module in list(owners.values()):
        owners.update({id(each): each for each in vars(module).values() if issubclass(type(each), type)})
    return {(id(owner), name): value for owner in owners.values() for name, value in vars(owner).items()}


ORIGINS = (
    "data saved_tensors save_for_backward"
    + " _saved_tensors_hooks_disable _saved_tensors_hooks_enable" * bool(private.top_hooks)
)
ORIGINS += " register_hooks" * hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
PATCHED = {
    "activations": (
        lambda model: SwapScheduler("1MiB"),
        f"{ORIGINS} _compiled_call_impl _engine_run_backward",
    ),
    "budget": (
        lambda model: MemoryBudget("1TB"),
        f"{ORIGINS} _compiled_call_impl _engine_run_backward __init__ forward __call__",
    ),
    "profiler": (LayerProfiler, "_compiled_call_impl _engine_run_backward __init__"),
    "weights": (
        lambda model: SwapScheduler("1MiB", model),
        f"{ORIGINS} _compiled_call_impl _engine_run_backward _save_to_state_dict",
    ),
}


@pytest.mark.parametrize("user", PATCHED)
def test_only_the_patches_on_the_limits_page_are_made(user):
    def changed():
        after = attributes_of_pytorch()
        keys = before.keys() | after.keys()
        return sorted(key[1] for key in keys if before.get(key, 0) is not after.get(key, 0))

    make, expected = PATCHED[user]
    with (block := make(nn.Linear(1, 1))):
        pass
    before = attributes_of_pytorch()
    with block:
        inside = changed()
    counters = {"next_id"}  # of PyTorch's hook handles
    assert (set(inside) - counters, set(changed()) - counters) == (set(expected.split()), set())
    limits = (CSRC.parent / "docs/limits.md").read_text()
    assert all(f"{name}`" in limits for name in expected.split())
