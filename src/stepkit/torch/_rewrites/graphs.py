"""Estimates the memory that a `torch.compile` graph needs, and cuts it into parts at its repeated blocks.

A compiled graph is one call to autograd: it saves all its tensors at once, and wants them all back at once.
Between two parts a budget can move tensors.
"""

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module

from .._compat import compiler, private

_ENDS_IN_NUMBER = re.compile(r"(.*?)\d+\W*")


def _bytes_of(value: Any) -> int:
    tensors = [each for each in private.leaves_of(value) if isinstance(each, Tensor)]
    return sum(math.prod(map(compiler.size_now, each.shape)) * each.element_size() for each in tensors)


def _bytes_made(node: fx.Node) -> int:
    return _bytes_of(node.meta.get("example_value", node.meta.get("val")))


def most_needed(graph: fx.GraphModule) -> int:
    """A quick upper bound: every input and result, each with its gradient."""
    graphs = (each.graph for each in graph.modules() if isinstance(each, fx.GraphModule))
    return 2 * sum(_bytes_made(node) for each in graphs for node in each.nodes)


def needed(graph: fx.GraphModule, inputs: Sequence[Any]) -> int:
    """An estimate for the graph compiled whole. It traces the graph, which takes seconds."""
    return max(map(_peak_of, compiler.passes_of(graph, inputs)), default=0)


def _peak_of(graph: fx.Graph) -> int:
    """Peak bytes. A result that only fusible ops read is never stored, and inputs are never freed."""
    is_view, is_fusible = compiler.kinds_of_ops()
    owner: dict[fx.Node, fx.Node] = {}  # the node whose memory each node's result uses
    last_read: dict[fx.Node, int] = {}
    stored = set()
    for place, node in enumerate(graph.nodes):
        is_call = node.op == "call_function"
        shares = is_call and (is_view(node) or node.target is operator.getitem) and node.all_input_nodes
        owner[node] = owner[node.all_input_nodes[0]] if shares else node
        if not shares and not (is_call and is_fusible(node)):
            stored |= {node, *map(owner.__getitem__, node.all_input_nodes)}
        last_read |= dict.fromkeys([owner[node], *map(owner.__getitem__, node.all_input_nodes)], place)
    changes = Counter[int]()
    for place, node in enumerate(graph.nodes):
        if node in stored and node.op != "output":
            changes[place] += _bytes_made(node)
            changes[last_read[node] + 1] -= (
                0 if node.name.startswith(("primals", "arg")) else _bytes_made(node)
            )
    return max(itertools.accumulate(changes[place] for place in sorted(changes)), default=0)


def has_backward(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)


def weight_bytes(inputs: Sequence[Any]) -> int:
    return _bytes_of([each for each in inputs if isinstance(each, nn.Parameter)])


def _blocks_of(node: fx.Node) -> list[tuple[str, str]]:
    """The numbered modules around the node, outermost first, as (path without the number, call key)."""
    stack = node.meta.get("nn_module_stack", {})
    return [
        (found[1], call) for call, (path, _) in stack.items() if (found := _ENDS_IN_NUMBER.fullmatch(path))
    ]


def _is_switch(node: fx.Node) -> bool:
    """Whether the node enters or leaves a mode, such as `no_grad` or `sdpa_kernel`. It is in no module."""
    has_value = any("example_value" in each.meta for each in (node, *node.all_input_nodes))
    return node.op == "call_function" and not has_value


def _runs_of(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """Groups consecutive nodes by the outermost repeated block that they are in.

    Only grad mode and autocast carry over from part to part. So if any other mode is switched outside the
    blocks, everything from the first such switch to the last is one run.
    """
    calls = Counter(siblings for siblings, _ in {block for node in nodes for block in _blocks_of(node)})

    def block_of(node: fx.Node) -> str | None:
        return next((call for siblings, call in _blocks_of(node) if calls[siblings] > 1), None)

    labels: list[object] = [*map(block_of, nodes)]
    ops = [place for place, node in enumerate(nodes) if not _is_switch(node)]
    for before, after in itertools.pairwise(ops):
        if labels[before] == labels[after]:
            labels[before:after] = [labels[before]] * (after - before)
    bound = [place for place, node in enumerate(nodes) if _is_switch(node) and not compiler.carries(node)]
    if any(labels[place] is None for place in bound):
        labels[bound[0] : bound[-1] + 1] = [object()] * (bound[-1] + 1 - bound[0])
    runs = itertools.groupby(zip(nodes, labels, strict=True), operator.itemgetter(1))
    return [[node for node, _ in run] for _, run in runs]


def cut(graph: fx.GraphModule, most_merged: int) -> fx.GraphModule | None:
    """Returns a graph that calls one module for each part, or None if there are no repeated blocks.

    Neighbouring blocks share a part while their total `most_needed` is at most `most_merged` bytes.
    """
    runs = _runs_of([node for node in graph.graph.nodes if node.op not in ("placeholder", "output")])
    parts: dict[fx.Node, int] = {}
    number = size = 0
    for run in runs:
        weights = {each for node in run for each in node.all_input_nodes if each.op == "placeholder"}
        own = 2 * sum(map(_bytes_made, [*run, *weights]))
        if size and own and size + own > most_merged:
            number, size = number + 1, 0
        parts |= dict.fromkeys(run, number)
        size += own
    return split_module(graph, None, parts.__getitem__, keep_original_order=True) if number else None  # type: ignore[arg-type]


class Part(nn.Module):
    def __init__(self, run: Callable[..., Any], gives_one: bool, leaves_grad_enabled: bool) -> None:
        super().__init__()
        self.run, self.gives_one, self.leaves_grad_enabled = [run], gives_one, leaves_grad_enabled

    def __call__(self, *inputs: Any) -> Any:
        """Bypasses module hooks and step events, since a part is not one of the model's layers."""
        outputs = self.run[0](*inputs)
        # PyTorch 2.11's back ends can forget that a part ends with gradients switched on again.
        torch.set_grad_enabled(self.leaves_grad_enabled)
        return outputs[0] if self.gives_one else outputs


class _PartBuilder(fx.Interpreter):
    def __init__(self, parts: fx.GraphModule, whole: fx.GraphModule, build: compiler.Backend) -> None:
        super().__init__(parts)
        self.extra_traceback = False
        self._whole, self._build = whole, build

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        part = self.fetch_attr(target)
        (output,) = part.graph.find_nodes(op="output")
        # A back end expects a tuple.
        if gives_one := isinstance(output.args[0], fx.Node):
            output.args = (output.args,)
        elif output.args[0] is None:
            output.args = ((),)
        part.recompile()
        compiler.forget_sources(part, self._whole)
        # A part may switch gradients on or off. It is built in the mode that it is called in.
        with compiler.keeping_grad_mode():
            outputs = compiler.fake_outputs(part, args)
            leaves_enabled = torch.is_grad_enabled()
        setattr(self.module, target, Part(self._build(part, args), gives_one, leaves_enabled))
        torch.set_grad_enabled(leaves_enabled)
        return outputs[0] if gives_one else outputs


def with_built_parts(
    parts: fx.GraphModule, whole: fx.GraphModule, inputs: Sequence[Any], build: compiler.Backend
) -> Callable[..., Any]:
    """`build` is given each part with fake inputs, and returns what is to run in its place."""
    with compiler.keeping_grad_mode():
        _PartBuilder(parts, whole, build).run(*inputs)
    return parts.forward
