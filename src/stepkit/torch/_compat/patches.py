"""Patches: attributes of PyTorch that are replaced for as long as stepkit needs them.

The only other patches are in `compiler`, `list_writes`, `loaders` and `scalers`.
"""

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ... import _core
from ..._interrupts import uninterrupted
from . import origins, private
from .modes import FUSED_LAYERS, unseen_in_evaluation

_INHERITED = object()
_lock = threading.RLock()
# Each change of a class empties Python's cache of its attributes, and of its subclasses'. From Python 3.13,
# a class that has changed 1,000 times loses that cache for good, which makes each call of a module a third
# slower. So a class's patch stays after this many uses.
_MOST_INSTALLS = 100


class _Installed(NamedTuple):
    patch: "Patch"
    ours: object
    replaced: object


# Keyed by the id of `ours`. Covered patches (see `Patch`) are included.
_installed: dict[int, _Installed] = {}


@functools.cache
def load_api() -> None:
    _core.load_api(private, _installed)


class Patch:
    """Replaces the attribute at `torch.<path>` with a wrapper, from the first `acquire` to the last
    `release`.

    A patch is *covered* if another library has replaced the attribute since. It then stays, and passes calls
    on. `trigger` is a use of PyTorch's public API that has to cause the event, so a patch that PyTorch no
    longer goes through is an error. A patch with no event does its work in Python.
    """

    def __init__(
        self,
        event: _core.Event | None,
        path: str,
        wrap: Callable[[Any, Any], Any],
        trigger: Callable[[], object] | None = None,
    ) -> None:
        self.path, self._event, self._wrap, self._trigger = path, event, wrap, trigger
        self._owner_path, _, self._name = path.rpartition(".")
        self._find_owner = operator.attrgetter(self._owner_path)
        self._users = self._installs = 0
        self._is_checked = False

    def is_permanent(self) -> bool:
        """Whether the patch is installed and will stay so, in which case nobody needs to acquire it."""
        return (
            self._installs >= _MOST_INSTALLS
            and self._is_checked
            and id(vars(self._find_owner(torch)).get(self._name)) in _installed
        )

    def _is_reached(self) -> bool:
        return self._event is None or _core.reaches(self._event, self._trigger)

    def _is_in_effect(self, on_top: object) -> bool:
        if id(on_top) in _installed:
            return True
        # Wrapping a covered patch again would announce each event twice. That is harmless only for
        # `Tensor.data`, where no trigger could show whether the covered patch is reached.
        is_covered = self is not DATA and any(each.patch is self for each in _installed.values())
        return is_covered and self._is_reached()

    @uninterrupted
    def acquire(self) -> None:
        with _lock:
            load_api()
            self._owner, found = private.find(self._owner_path), private.find(self.path)
            if not self._is_in_effect(own := vars(self._owner).get(self._name, _INHERITED)):
                ours = self._wrap(self._event, found if own is _INHERITED else own)
                _installed[id(ours)] = _Installed(self, ours, own)
                setattr(self._owner, self._name, ours)
                self._installs += isinstance(self._owner, type)
            self._users += 1
            try:
                self._is_checked = self._is_checked or self._is_reached()
            finally:
                if not self._is_checked:
                    self.release()
            if not self._is_checked:
                raise private.unsupported(f"{self.path} in use")

    @uninterrupted
    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._is_checked and self._installs >= _MOST_INSTALLS:
                return
            while not self._users and (top := _installed.pop(id(vars(self._owner).get(self._name)), None)):
                if top.replaced is _INHERITED:
                    delattr(self._owner, self._name)
                else:
                    setattr(self._owner, self._name, top.replaced)


def _as_method(event: _core.Event, found: Any) -> Any:
    hook = _core.hook(event, found)  # a native function is not bound to an instance
    return functools.wraps(found)(lambda *args, **kwargs: hook(*args, **kwargs))


class _UnscriptedProperty(property):
    """TorchScript compiles the `fget` of each property that a module's class has."""

    fget = staticmethod(torch.jit.unused(lambda module: None))


def _as_module_property(event: _core.Event, found: Any) -> property:
    """The property has a setter, since `module.compile()` sets this attribute on the instance."""

    def store(module: torch.nn.Module, function: object = None) -> None:
        vars(module)[private.compiled_call_name] = function

    getter = _core.hook(event, None if found is None else found.__get__)
    return _UnscriptedProperty(getter, getattr(found, "__set__", store), getattr(found, "__delete__", store))


def _checkpoint() -> None:
    checkpoint = inspect.unwrap(torch.utils.checkpoint.checkpoint)
    is_replaced = getattr(checkpoint, "__module__", None) != torch.utils.checkpoint.__name__
    if is_replaced or not private.has_loaded_compiler():
        # Call the patched class directly. Either another library has replaced `checkpoint`, or calling it
        # would load the compiler before the program has set the variables that the compiler reads.
        with contextlib.suppress(TypeError):  # raised by the original `__init__`, if the patch is not reached
            private.find("utils.checkpoint._CheckpointFrame")(None)
    else:
        with torch.enable_grad():
            checkpoint(lambda: None, use_reentrant=False, preserve_rng_state=False)


# Each editor is given a finished state_dict, and may change it.
state_dict_editors: list[Callable[[dict[str, Any]], None]] = []
_this_thread = threading.local()


def _edited(_: None, found: Any) -> Any:
    @functools.wraps(found)
    def state_dict(*args: Any, **kwargs: Any) -> Any:
        if not state_dict_editors or getattr(_this_thread, "is_in_state_dict", False):
            return found(*args, **kwargs)
        try:
            _this_thread.is_in_state_dict = True
            state = found(*args, **kwargs)
        finally:
            _this_thread.is_in_state_dict = False
        for edit in list(state_dict_editors):
            edit(state)
        return state

    return state_dict


def _as_row(function: str, row: str) -> Patch:
    """Shows the calls of one of FSDP2's functions as a row of every profiler."""

    def wrap(_: None, found: Any) -> Any:
        @functools.wraps(found)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with _core.ExchangeRow(row, interrupts=True):
                return found(*args, **kwargs)

        return timed

    return Patch(None, f"distributed.fsdp._fully_shard._fsdp_param_group.{function}", wrap)


# `__cuda_array_interface__` and CUDA graphs keep a GPU address without a counted reference. This maps the
# tensor or graph to its storages, so that the extra references hold them in place while it lives.
_held_for = WeakIdKeyDictionary()
# Each function gives the storages of one budget's weights, gradients and optimizer state.
movable_storages: list[Callable[[], object]] = []


def _holding_storage(_: None, found: Any) -> property:
    """CuPy and Numba keep only the address and the tensor's Python object."""

    def export(tensor: torch.Tensor) -> Any:
        description = found.__get__(tensor)
        _held_for[tensor] = tensor.untyped_storage()
        return description

    return property(export)


def _holding_all_storages(_: None, found: Any) -> Any:
    """A CUDA graph keeps the address of whatever it uses, and does not say what that is."""

    @functools.wraps(found)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        _held_for[graph] = [storages() for storages in movable_storages]
        found(graph, *args, **kwargs)

    return capture_begin


# Each listener is given a tensor that `swap_tensors` is about to swap, and drops its weak references to it.
before_swap: list[Callable[[torch.Tensor], None]] = []


def _announcing_swap(_: None, found: Any) -> Any:
    @functools.wraps(found)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        for forget in before_swap:
            forget(t1)
            forget(t2)
        found(t1, t2)

    return swap_tensors


_Event = _core.Event
MODULE_CALL = Patch(
    _Event.MODULE_CALL, "nn.Module._compiled_call_impl", _as_module_property, lambda: torch.nn.Identity()(0)
)
BACKWARD = Patch(
    _Event.BACKWARD, "autograd._engine_run_backward", _core.hook, lambda: torch.autograd.backward(())
)
CHECKPOINT = Patch(_Event.CHECKPOINT, "utils.checkpoint._CheckpointFrame.__init__", _as_method, _checkpoint)
STATE_DICT = Patch(
    _Event.STATE_DICT, "nn.Module._save_to_state_dict", _as_method, lambda: torch.nn.Module().state_dict()
)
DATA = Patch(None, "Tensor.data", lambda _, found: origins.wrap_data(found))
_SAVED_TENSORS = Patch(
    None,
    "autograd.function.BackwardCFunction.saved_tensors",
    lambda _, found: origins.wrap_saved_tensors(found),
)
_SAVE_FOR_BACKWARD = Patch(
    None,
    "autograd.function.FunctionCtx.save_for_backward",
    lambda _, found: functools.partialmethod(_core.chained(found, _core.announce_saves)),
)
_HOOK_SWITCHES = (
    Patch(
        None, "_C._autograd._saved_tensors_hooks_disable", lambda _, found: origins.wrap_disable_hooks(found)
    ),
    Patch(
        None, "_C._autograd._saved_tensors_hooks_enable", lambda _, found: origins.wrap_enable_hooks(found)
    ),
)
_REGISTER_HOOKS = Patch(
    None, "_C._autograd.SavedTensor.register_hooks", lambda _, found: origins.wrap_register_hooks(found)
)
# Older releases do not show which hooks are on, or which a saved tensor has.
ORIGINS = (
    DATA,
    _SAVED_TENSORS,
    _SAVE_FOR_BACKWARD,
    *(_HOOK_SWITCHES if private.top_hooks else ()),
    *([_REGISTER_HOOKS] if private.shows_saved_tensors else []),
)
ADDRESS_USERS = (
    Patch(None, "Tensor.__cuda_array_interface__", _holding_storage),
    Patch(None, "cuda.CUDAGraph.capture_begin", _holding_all_storages),
)
SWAP_TENSORS = Patch(None, "utils.swap_tensors", _announcing_swap)
FINISHED_STATE_DICT = Patch(None, "nn.Module.state_dict", _edited)
FUSED_ATTENTION = tuple(
    Patch(None, f"nn.{layer.__name__}.forward", lambda _, found: unseen_in_evaluation(found))
    for layer in FUSED_LAYERS
)
FSDP_EXCHANGES = (
    _as_row("foreach_all_gather", "all-gather"),
    _as_row("foreach_all_gather_copy_out", "all-gather"),
    _as_row("foreach_reduce", "reduce-scatter"),
)

# Each listener is given a module about to load a state_dict. A module hook would be pickled with the model.
before_load: list[Callable[[torch.nn.Module], None]] = []
# Each listener is given the ids of the parameters that a load has found in its state_dict.
after_load: list[Callable[[set[int]], None]] = []


def _announcing_load(_: None, found: Any) -> Any:
    @functools.wraps(found)
    def load_state_dict(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        for listener in list(before_load):
            listener(module)
        result = found(module, *args, **kwargs)
        missing = set(getattr(result, "missing_keys", ()))
        named = torch.nn.Module.named_parameters(module, remove_duplicate=False)  # it may be overridden
        loaded = {id(p) for name, p in named if name not in missing}
        for note in list(after_load):
            note(loaded)
        return result

    return load_state_dict


LOAD_STATE_DICT = Patch(None, "nn.Module.load_state_dict", _announcing_load)
