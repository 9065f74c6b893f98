"""The private parts of PyTorch that stepkit relies on. Each is found on first use, or raises."""

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint

from ..._interrupts import uninterrupted

# For each key, `private.<key>` is the object at that path under `torch`.
_OBJECTS = {
    "storage_use_count": "_C._storage_Use_Count",
    "tensor_use_count": "Tensor._use_count",
    "set_data": "_C.TensorBase.data.__set__",  # bypasses any patch of `Tensor.data`
    "is_functorch_wrapper": "_C._functorch.is_functorch_wrapped_tensor",
    "is_in_transform": "_C._are_functorch_transforms_active",
    "keeps_graph": "_C._autograd._get_current_graph_task_keep_graph",
    "swap_tensor_impl": "_C._swap_tensor_impl",
    "no_torch_function": "_C._disabled_torch_function_impl",
    "with_modes": "_C._EnableTorchFunction",
    "leaves_of": "utils._pytree.tree_leaves",
    "map_leaves": "utils._pytree.tree_map",
    "running_node": "_C._current_autograd_node",
    "are_hooks_enabled": "_C._autograd._saved_tensors_hooks_is_enabled",
    "set_grad_enabled": "_C._set_grad_enabled",
    "push_hooks": "_C._autograd._push_saved_tensors_default_hooks",
    "pop_hooks": "_C._autograd._pop_saved_tensors_default_hooks",
    "next_node_number": "_C._autograd._get_sequence_nr",
    "graph_task_id": "_C._current_graph_task_id",
    "set_eval_frame": "_C._dynamo.eval_frame.set_eval_frame",
    "module_call_code": "nn.Module._wrapped_call_impl.__code__",
    "queue_callback": "autograd.Variable._execution_engine.queue_callback",
    "tracing_context": "_guards.TracingContext.try_get",
    "has_storage": "_C._has_storage",
    "negated_view": "_neg_view",
    "is_zero_tensor": "Tensor._is_zerotensor",
    "has_modes": "_C._is_torch_function_mode_enabled",
    "without_modes": "_C.DisableTorchFunction",
    "without_dispatch_keys": "_C._ExcludeDispatchKeyGuard",
    "count_modes": "_C._len_torch_function_stack",
    "mode_at": "_C._get_function_stack_at",
    "pop_mode": "_C._pop_torch_function_stack",
    "push_mode": "_C._push_on_torch_function_stack",
    "count_dispatch_modes": "_C._len_torch_dispatch_stack",
    "push_dispatch_mode": "_C._push_on_torch_dispatch_stack",
    "pop_dispatch_mode": "_C._pop_torch_dispatch_stack",
    "is_autocast_on": "_C._is_any_autocast_enabled",
    "tracing_state": "_C._get_tracing_state",
}
# `private.x_name` is the path's last part, and `private.x_of(instance)` reads that attribute.
_NAMES = {
    "version_name": "Tensor._version",
    "base_name": "Tensor._base",
    "tensor_hooks_name": "Tensor._backward_hooks",
    "accumulation_hooks_name": "Tensor._post_accumulate_grad_hooks",
    "tensor_impl_name": "Tensor._cdata",
    "storage_impl_name": "UntypedStorage._cdata",
    "node_number_name": "_C._FunctionBase._sequence_nr",
    "take_hooks_name": "_C._FunctionBase._register_hook_dict",
    "call_name": "nn.Module._call_impl",
    "compiled_call_name": "nn.Module._compiled_call_impl",
    "checkpoint_name": "utils.checkpoint.CheckpointFunction",
    "cast_node_name": "_C._functions.ToCopyBackward0",
}
tensor_type, parameter_type, module_type = torch.Tensor, torch.nn.Parameter, torch.nn.Module
parameters_name, children_name = "_parameters", "_modules"  # of a module's own dicts
revive = getattr(torch.Tensor, "_fix_weakref", None)  # not needed after PyTorch 2.9
top_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # from PyTorch 2.8
shows_saved_tensors = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")  # also from PyTorch 2.8
with torch.inference_mode(False):
    hook_carrier = torch.empty(0, device="cpu")  # lends its `_backward_hooks` to autograd's nodes


def unsupported(need: str) -> RuntimeError:
    return RuntimeError(
        f"stepkit needs torch.{need}, which PyTorch {torch.__version__} does not have. "
        "Use PyTorch 2.6 to 2.14, or a newer stepkit"
    )


def find(path: str) -> Any:
    return _member(torch, path)


_getter_of = functools.cache(operator.attrgetter)


def _member(owner: object, path: str, prefix: str = "") -> Any:
    try:
        return _getter_of(path)(owner)
    except AttributeError:
        raise unsupported(prefix + path) from None


def __getattr__(name: str) -> Any:
    if name in _OBJECTS:
        found = find(_OBJECTS[name])
    elif name in _NAMES:
        find(_NAMES[name])
        found = sys.intern(_NAMES[name].rpartition(".")[2])
    elif name.endswith("_of"):
        found = operator.attrgetter(__getattr__(name.removesuffix("of") + "name"))
    else:
        raise AttributeError(name)
    return globals().setdefault(name, found)


_this = sys.modules[__name__]


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's dict of parameters, with entries that are None. Many times quicker than `parameters`."""
    return _member(module, "_parameters", "nn.Module.")  # type: ignore[no-any-return]


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return _member(module, "_buffers", "nn.Module.")  # type: ignore[no-any-return]


def convert_own_tensors(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Converts the module's tensors as `module.to` does, but not those of its children."""
    _member(module, "_apply", "nn.Module.")(convert, recurse=False)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Empty for a module that is still being built."""
    if "_modules" not in vars(module):
        return _member(torch.nn.Module(), "_modules", "nn.Module.")  # type: ignore[no-any-return]
    return module._modules


def without_wrappers(name: str) -> str:
    """A parameter's name as it is before compiling or checkpointing has wrapped a module above it."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def register_as_dict(kind: type[dict[str, Any]]) -> None:
    """PyTorch's `tree_map` would take a subclass of dict for a leaf."""
    find("utils._pytree.register_pytree_node")(
        kind,
        lambda tree: (list(tree.values()), list(tree)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
    )


def scaler_record(scaler: object, optimizer: object) -> dict[str, Any]:
    """GradScaler has no public way to ask whether the caller has unscaled, or to note a step."""
    return _member(scaler, "_per_optimizer_states", "GradScaler.")[id(optimizer)]  # type: ignore[no-any-return]


@functools.cache
def _require_on_optimizers(*paths: str) -> None:
    for path in paths:
        _member(torch.optim.SGD([hook_carrier], fused=True), path, "optim.SGD.")


class _TrueForScaler:
    """`_step_supports_amp_scaling` for GradScaler only: Lightning refuses to clip if it sees True."""

    def __get__(self, optimizer: Any, kind: object = None) -> bool:
        if optimizer is None or sys._getframe(1).f_globals.get("__name__") == torch.GradScaler.__module__:
            return True
        # Any other caller goes on to `GradScaler.unscale_`, which refuses float16 gradients.
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        return any(p.requires_grad and p.dtype is torch.float16 for p in parameters)


def enable_amp_hooks(kind: Any, *, for_scaler_only: bool = False) -> None:
    """Makes GradScaler always call this optimizer's step, with `grad_scale` and `found_inf` set on it."""
    _require_on_optimizers("_step_supports_amp_scaling")
    kind._step_supports_amp_scaling = _TrueForScaler() if for_scaler_only else True


def unscales_by_itself(optimizer: object) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def runs_step_hooks(optimizer: object) -> bool:
    is_hooked = hasattr(getattr(type(optimizer), "step", None), "hooked")
    if is_hooked and "_optimizer_step_pre_hooks" in vars(optimizer):
        return True
    _require_on_optimizers("step.hooked", "_optimizer_step_pre_hooks")
    return False


def group_preparer(kind: type) -> Any:
    """The method that PyTorch's optimizers call with each parameter group before they update it, or None."""
    return getattr(kind, "_init_group", None)


def when_cuda_starts(function: Callable[[], object]) -> None:
    find("cuda._lazy_call")(function)


def use_expandable_segments() -> None:
    """Switches them on once CUDA starts, since PyTorch reads its allocator's variable only then."""

    def switch_on() -> None:
        variables = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        settings = next(filter(None, map(os.environ.get, variables)), "")
        settings = getattr(torch._C, "_accelerator_getAllocatorSettings", str)() or settings
        if "expandable_segments" in settings or torch.cuda.get_allocator_backend() != "native":
            return
        # The call replaces all the settings. PyTorch 2.10 renamed it.
        change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        change = change or find("cuda.memory._set_allocator_settings")
        change(",".join(filter(None, [settings, "expandable_segments:True"])))

    when_cuda_starts(switch_on)


def is_tracing() -> bool:
    """Whether the compiler, TorchScript or `make_fx` is recording calls, and would record our own too."""
    if _this.tracing_context() is not None or _this.tracing_state() is not None:
        return True
    return bool(_this.count_dispatch_modes()) and any(
        find("_C._get_dispatch_mode")(key) is not None
        for key in find("_C._TorchDispatchModeKey.__members__").values()
    )


@functools.cache
def _transform_keys() -> Any:
    names = (
        "Python PreDispatch Functionalize FuncTorchDynamicLayerFrontMode FuncTorchDynamicLayerBackMode Tracer"
    )
    keys = (find("_C.DispatchKeySet")(find("_C._parse_dispatch_key")(name)) for name in names.split())
    return functools.reduce(operator.or_, keys)


def without_transforms() -> Any:
    """A block in which `torch.func`, tracers and dispatch modes neither see calls nor wrap their results."""
    return _this.without_dispatch_keys(_transform_keys())


def with_dispatch_modes() -> Any:
    """A block inside `without_transforms`, in which dispatch modes see calls again."""
    return find("_C._SetExcludeDispatchKeyGuard")(find("_C.DispatchKey.Python"), False)


def drop_failed_backward() -> None:
    """After an error, the nodes that were ready to run stay in the thread's queue, and keep the rest of the
    graph alive. Only the next backward pass empties that queue, so this runs a tiny one.
    """
    with torch.inference_mode(False), without_transforms():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        run = find("autograd.Variable._execution_engine.run_backward")
        run((leaf,), (leaf.detach(),), False, False, (leaf,), True, False)


def storage_probe() -> torch.Tensor:
    """See csrc/torch/storage_memory.h."""
    with _this.without_modes(), without_transforms():
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage(777))  # type: ignore[no-untyped-call]


def version_probe() -> tuple[torch.Tensor, torch.Tensor, int]:
    """A tensor, an alias of it, and their version. See csrc/torch/storage_memory.h."""
    with _this.without_modes(), without_transforms(), torch.inference_mode(False):
        tensor = storage_probe().zero_().zero_()
        return tensor, tensor.detach(), _this.version_of(tensor)


def lazy_clone(tensor: torch.Tensor) -> None:
    """Makes the tensor's storage copy-on-write. See csrc/torch/write_watch.h."""
    with _this.without_modes(), without_transforms():
        find("_lazy_clone")(tensor)


def borrowing_probes() -> list[tuple[object, torch.UntypedStorage]]:
    """Objects that lend their memory, each with a storage on it. See csrc/torch/storage_memory.h."""
    buffer = bytearray(8)
    with _this.without_modes(), without_transforms():
        pairs: list[tuple[object, torch.Tensor]] = [(buffer, torch.frombuffer(buffer, dtype=torch.uint8))]
        if numpy := sys.modules.get("numpy"):
            pairs.append((array := numpy.zeros(8), torch.from_numpy(array)))
        return [(lender, tensor.untyped_storage()) for lender, tensor in pairs]


def refuse_storage_layout() -> None:
    raise unsupported("UntypedStorage with the fields that it knows")


def is_private_file(storage_handle: int) -> bool:
    """Whether the storage is PyTorch's mapping of a file, and writes to it stay in this process."""
    storage = find("UntypedStorage._new_with_weak_ptr")(storage_handle)
    if "stepkit_is_private" not in vars(storage):
        start = b"%08x-" % storage.data_ptr()
        with open("/proc/self/maps", "rb") as mappings:
            rights = next((line.split()[1] for line in mappings if line.startswith(start)), b"")
        storage.stepkit_is_private = storage.device.type == "cpu" and storage.is_shared() and b"p" in rights
    return bool(storage.stepkit_is_private)


@uninterrupted  # or Ctrl-C could leave gradients switched on or off
def existing_accumulator(leaf: torch.Tensor) -> Any:
    """The leaf's AccumulateGrad node if a graph already holds one, or else None. Looking it up makes a node
    if there is none, which the leaf's use count shows.
    """
    if not leaf.requires_grad or not leaf.is_leaf or leaf.is_inference():
        return None
    before = _this.tensor_use_count(leaf)
    with without_transforms(), torch.inference_mode(False), torch.enable_grad():
        node = leaf.view_as(leaf).grad_fn
    return node.next_functions[0][0] if node and _this.tensor_use_count(leaf) == before else None


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """A block that may use autograd and saved-tensor hooks, though `torch.func` has forbidden both."""
    autograd, layers = find("_C._autograd"), []
    if (refusal := find("_C._autograd._saved_tensors_hooks_get_disabled_error_message")()) is not None:
        autograd._saved_tensors_hooks_enable()
    try:
        while find("_C._functorch.peek_interpreter_stack")() is not None:
            layers.append(find("_C._functorch.pop_dynamic_layer_stack")())
        yield
    finally:
        while layers:
            find("_C._functorch.push_dynamic_layer_stack")(layers.pop())
        if refusal is not None:
            autograd._saved_tensors_hooks_disable(refusal)


def node_number(node: Any) -> int:
    return int(getattr(node, _this.node_number_name)())


def function_of(node: Any) -> Any:
    """The custom Function that a node is the backward of."""
    return _member(node, "_forward_cls", "autograd.Function.")


def gradient_layouts(node: Any) -> list[Any]:
    """The shapes and types of the gradients that a node takes and makes, if this release shows them."""
    try:
        edges = node.next_functions
    except RuntimeError:  # A custom Function's graph has been freed. PyTorch 2.6 would crash on its metadata.
        return []
    layouts = list(getattr(node, "_input_metadata", ()))
    for below, place in edges:
        if place < 16:  # PyTorch lists all of a node's layouts at once, and an `unbind` may have thousands
            layouts += getattr(below, "_input_metadata", ())[place : place + 1]
    return [each for each in layouts if not each.is_nested_tensor and hasattr(each, "dtype")]


def set_node_number(node: Any, number: int) -> None:
    _member(node, "_set_sequence_nr", "autograd.graph.Node.")(number)


def set_tensor_hooks(tensor: torch.Tensor, hooks: object) -> None:
    """Sets the tensor's dict of hooks and gives it to the tensor's node, as a first `register_hook` does."""
    setattr(tensor, _this.tensor_hooks_name, hooks)
    if tensor.grad_fn:
        getattr(tensor.grad_fn, _this.take_hooks_name)(tensor)


@functools.cache
def takes_generator(op: Any) -> bool:
    """Whether any overload of an ATen op has a `generator` argument."""
    schemas = (_member(getattr(op, name), "_schema", "OpOverload.") for name in op.overloads())
    return any(argument.name == "generator" for schema in schemas for argument in schema.arguments)


def referent(reference: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
    """The tensor of a weak reference, made safe to keep: until PyTorch 2.9, C++ may own its Python object."""
    if (tensor := reference()) is not None and revive:
        revive(tensor)
    return tensor


def current_hooks() -> Any:
    """The pack and unpack hooks for saved tensors. None if there are none, or this release does not tell."""
    return top_hooks and top_hooks(True)


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def wrapper_like(kind: type, layout: torch.Tensor, device: torch.device) -> Any:
    """A tensor of a subclass, with no memory. C++ code that asks for its address gets an error."""
    wrapper = find("Tensor._make_wrapper_subclass")(
        kind, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )
    with _this.without_modes():
        find("_C._set_throw_on_mutable_data_ptr")(wrapper)
    return wrapper


def quiet_gradients(outputs: Any, given: Any, inputs: Any, keeps_history: bool) -> Any:
    """Does what `torch.autograd.grad` does, but steps and profilers do not see a backward pass."""
    run = find("autograd.Variable._execution_engine.run_backward")
    return run(outputs, given, keeps_history, keeps_history, tuple(inputs), True, accumulate_grad=False)


def tensors_on_storage_of(tensor: torch.Tensor) -> int:
    return int(_this.storage_use_count(_this.storage_impl_of(tensor.untyped_storage()))) - 1


def writes_or_aliases(operator: Any) -> bool:
    return bool(_member(operator, "_schema", "ops.aten.add.Tensor.").is_mutable or operator.is_view)


def printed_edge() -> int:
    return int(find("_tensor_str.PRINT_OPTS.edgeitems"))


def printed_in_short(tensor: torch.Tensor) -> str:
    """The tensor's repr in the summarised form, however few elements it has."""
    with find("_tensor_str.printoptions")(threshold=0):
        return repr(tensor)


def node_of(tensor: torch.Tensor) -> Any:
    """The tensor's node, or for a view its base's. Reading a view's may rebuild it, and reorder backward."""
    while _this.is_functorch_wrapper(tensor):  # under `vmap`, the node belongs to the whole batch
        tensor = find("_C._functorch.get_unwrapped")(tensor)
    return (tensor if (base := _this.base_of(tensor)) is None else base).grad_fn


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def kept_by(node: Any) -> list[Any]:
    """The tensors that a node has saved, if not through hooks. Nothing is unpacked."""
    try:
        groups = [getattr(node, name) for name in _saved_names(node.__class__)]
    except RuntimeError:  # backward has freed them
        return []
    saved = (each for group in groups for each in (group if isinstance(group, tuple) else [group]))
    return [each.data for each in saved if each is not None and each.unpack_hook is None]


def run_first_after_accumulation(leaf: torch.Tensor, handle: torch.utils.hooks.RemovableHandle) -> bool:
    """Moves a hook before the leaf's other post-accumulate hooks. Returns whether there are any."""
    hooks = _this.accumulation_hooks_of(leaf)
    others = [key for key in hooks if key != handle.id]
    for key in others:
        hooks[key] = hooks.pop(key)
    return bool(others)


def is_making_subclass() -> bool:
    """For a `__torch_dispatch__`: whether it may be called by `_make_subclass`, which takes no wrapper."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("torch._compile", "torch._dynamo")
    ):
        frame = frame.f_back
    return "_make_subclass" in frame.f_code.co_names


def stream_queries(device: int) -> tuple[Callable[[], int], Callable[[], bool]]:
    """Native functions that give a GPU's current stream, and whether a graph is being captured."""
    current = functools.partial(find("_C._cuda_getCurrentRawStream"), device)
    return current, find("_C._cuda_isCurrentStreamCapturing")


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_in_function() -> bool:
    """Whether a custom Function's forward is running. Unlike `no_grad`, it turns off forward-mode AD."""
    return not find("_C._is_fwd_grad_enabled")() and not torch.is_inference_mode_enabled()


def has_loaded_compiler() -> bool:
    return "torch._dynamo" in sys.modules


@functools.cache
def _untraced_call() -> Any:
    """It is shared, because making one and calling it for the first time are slow."""
    return find("_disable_dynamo")(lambda function, *arguments: function(*arguments))


def untraced(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable`, without loading the compiler until the first call."""
    return functools.partial(_untraced_call(), function)


@functools.cache
def _compiled_module_type() -> Any:
    """It also checks the marks that `is_compiled` reads on a function."""
    for mark in ("_torchdynamo_orig_callable", "_torchdynamo_disable"):
        _member(find("compiler.disable")(lambda: None), mark, "compiler.disable(f).")
    return find("_dynamo.eval_frame.OptimizedModule")


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """What `torch.compile(original)` wraps."""
    is_wrapper = has_loaded_compiler() and isinstance(module, _compiled_module_type())
    return _member(module, "_orig_mod", "compile(module).") if is_wrapper else None


def _is_compiled_function(forward: object) -> bool:
    return hasattr(forward, "_torchdynamo_orig_callable") and not getattr(
        forward, "_torchdynamo_disable", False
    )


def is_compiled_type(kind: type[torch.nn.Module]) -> bool:
    is_wrapper = has_loaded_compiler() and issubclass(kind, _compiled_module_type())
    return is_wrapper or issubclass(kind, torch.jit.ScriptModule) or _is_compiled_function(kind.forward)


def is_compiled(module: torch.nn.Module) -> bool:
    own = vars(module)
    has_compiled_call = own.get(_this.compiled_call_name) is not None
    return has_compiled_call or _is_compiled_function(own.get("forward")) or is_compiled_type(type(module))


def backward_conditions() -> tuple[bool, bool]:
    """Whether backward's nodes can take hooks, and whether it may end in an all-reduce."""
    is_compiled = has_loaded_compiler() and find("_dynamo.compiled_autograd.compiled_autograd_enabled")
    return not is_compiled, torch.distributed.is_available() and torch.distributed.is_initialized()


def call_after_backward(function: Callable[[], object]) -> bool:
    """Queues a call for the end of this backward pass. Returns False, and queues nothing, outside a backward
    pass or in one that a reentrant checkpoint has nested in another.
    """
    custom_functions = find("autograd.function.BackwardCFunction.apply.__globals__")
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_globals is custom_functions:
            return False
    if in_backward := _this.graph_task_id() >= 0:
        _this.queue_callback(function)
    return bool(in_backward)


@functools.cache
def _step_wrapper() -> tuple[str, str]:
    """The name and file of the function that runs an optimizer's hooks. The compiler's copies have both."""
    code = find("optim.Optimizer.profile_hook_step")(lambda: None).__code__
    if "self" not in code.co_varnames:
        raise unsupported("optim.Optimizer.profile_hook_step's variable `self`")
    return code.co_name, code.co_filename


def enclosing_steps() -> list[object]:
    """The optimizers whose `step` this thread is in, innermost first."""
    found, (name, file) = [], _step_wrapper()
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_code.co_name == name and frame.f_code.co_filename == file:
            found.append(frame.f_locals.get("self"))
    return found
