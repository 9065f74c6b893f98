"""The private parts of `torch.compile` that cutting a graph needs. They are used only while compiling."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx, is_grad_enabled, set_grad_enabled

from . import private
from .patches import Patch

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# Each listener is given a graph, its inputs and the back end. It returns what is to run, or None to decline.
graph_listeners: list[Callable[[fx.GraphModule, Sequence[Any], Backend], Any]] = []


def _offering_graphs(_: None, found: Any) -> Any:
    @functools.wraps(found)
    def call(backend: Any, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        compile_graph = functools.partial(found, backend, **options)
        # The eager back end saves each tensor as it goes, as a model that is not compiled does.
        for listener in () if backend.compiler_name == "eager" else list(graph_listeners):
            counts = _find("_dynamo.utils", "counters")["aot_autograd"]
            before = counts["total"]
            if (compiled := listener(graph, inputs, compile_graph)) is not None:
                # DDP's own splitter reads this count, to tell whether it may run the result on fake tensors.
                counts["total"] = before
                return compiled
        return compile_graph(graph, inputs)

    return call


BACKENDS = tuple(
    Patch(None, f"{name}.__call__", _offering_graphs)
    for name in ("_TorchCompileInductorWrapper", "_TorchCompileWrapper")
)


def _find(module: str, name: str) -> Any:
    with contextlib.suppress(ImportError):
        importlib.import_module(f"torch.{module}")
    return private.find(f"{module}.{name}")


def fake_inputs(inputs: Sequence[Any]) -> list[Any]:
    """Fake tensors for the inputs, with the symbolic sizes that the compiler has given the real ones."""
    to_fake, is_fake = _find("_dynamo.utils", "to_fake_tensor"), _find("_subclasses.fake_tensor", "is_fake")
    mode = private.tracing_context().fake_mode
    return [
        to_fake(each, mode) if isinstance(each, Tensor) and not is_fake(each) else each for each in inputs
    ]


@contextlib.contextmanager
def own_compilation() -> Iterator[None]:
    """A back end notes facts about its graph in the compiler's context, and reads them again when it
    compiles the backward pass. So each part of a graph gets a context of its own.
    """
    context = _find("_guards", "TracingContext")(private.tracing_context().fake_mode)
    with _find("_guards", "tracing")(context), _without_saved_tensor_hooks(), keeping_grad_mode():
        yield


def keeping_grad_mode() -> contextlib.AbstractContextManager[None]:
    """A block that restores grad mode, since tracing a graph that switches the mode really switches it."""
    return set_grad_enabled(is_grad_enabled())


def _without_saved_tensor_hooks() -> Any:
    return _find("_dynamo.utils", "_disable_saved_tensors_hooks_during_tracing")()


def fake_outputs(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    mode = private.tracing_context().fake_mode
    with _without_saved_tensor_hooks(), mode:
        return _find("_dynamo.utils", "deepcopy_to_fake_tensor")(graph, mode)(*inputs)


def carries(switch: fx.Node) -> bool:
    """Whether `split_module` repeats this switch of a mode in each part that it applies to."""
    names = "_C._set_grad_enabled", "amp._enter_autocast", "amp._exit_autocast"
    return switch.target in map(private.find, names)


def forget_sources(part: fx.GraphModule, whole: fx.GraphModule) -> None:
    """Drops the sources that the back end makes guards from: a part's inputs are not program variables."""
    part.meta = dict(whole.meta)
    for node in part.graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


class _Traced(Exception):
    pass


def passes_of(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[fx.Graph]:
    """The forward and the backward pass in ATen's ops, as Inductor would get them. Without gradients there
    is only the first, and there is neither if the graph cannot be traced.
    """
    min_cut = _find("_functorch.partitioners", "min_cut_rematerialization_partition")

    def stop_after_partition(*args: Any, **kwargs: Any) -> Any:
        raise _Traced(*min_cut(*args, **kwargs, compiler="inductor"))

    def stop(forward: fx.GraphModule, inputs: Any) -> Any:
        raise _Traced(forward)

    trace = _find("_functorch.aot_autograd", "aot_module_simplified")
    decompositions = _find("_inductor.decomposition", "select_decomp_table")()
    try:
        with own_compilation(), _find("_functorch", "config").patch(enable_autograd_cache=False):
            trace(graph, inputs, stop, partition_fn=stop_after_partition, decompositions=decompositions)
    except _Traced as traced:
        return [each.graph for each in traced.args]
    except Exception:  # the program's own back end may not need this trace, and otherwise reports the cause
        return []
    return []


def kinds_of_ops() -> tuple[Callable[[fx.Node], bool], Callable[[fx.Node], bool]]:
    """Whether a node is a view, and whether Inductor can fuse it with its neighbours."""
    kinds = _find("_functorch.partitioners", "get_default_op_list")()
    return kinds.is_view, kinds.is_fusible


def size_now(size: Any) -> int:
    """A symbolic size's value in this call, without a guard on it. 0 if it depends on the data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)
