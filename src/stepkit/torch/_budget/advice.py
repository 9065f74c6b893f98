"""The changes to a program that would save most memory. Reports and errors end with the best one or two."""

import gc
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import size_text
from ...swap._breakdown import Change
from .modules import StepParts

RUN_INSTEAD = "use `stepkit run --budget` in place of the callback's budget"
_MOST_LASTING = 4  # that are listed; more tensors of one type and shape are listed as one collection


class LastingTensor(NamedTuple):
    """A tensor that the program keeps between steps, other than a weight, gradient or optimizer state."""

    nbytes: int
    label: str
    is_collection: bool = False  # it stands for many tensors of one type and shape


def largest_lasting(counts: Callable[[Tensor], int]) -> list[LastingTensor]:
    """Finds the largest lasting tensors, by a slow scan of every Python object. `counts` gives the bytes of a
    tensor's storage, or 0 to leave the tensor out.
    """
    found: dict[int, tuple[int, Tensor]] = {}
    for each in gc.get_objects():
        if type(each) is Tensor and (size := counts(each)):
            known = found.get(key := id(each.untyped_storage()))
            found[key] = known if known and known[1].numel() >= each.numel() else (size, each)
    alike: dict[str, list[tuple[int, Tensor]]] = {}
    for size, tensor in found.values():
        alike.setdefault(StepParts.describe_tensor(tensor), []).append((size, tensor))
    lasting = labelled([pair for pairs in alike.values() if len(pairs) <= _MOST_LASTING for pair in pairs])
    lasting += [
        LastingTensor(sum(size for size, _ in pairs), f"{len(pairs):,} tensors, each {description}", True)
        for description, pairs in alike.items()
        if len(pairs) > _MOST_LASTING
    ]
    return sorted(lasting, reverse=True)[:_MOST_LASTING]


def labelled(sizes_and_tensors: list[tuple[int, Tensor]]) -> list[LastingTensor]:
    # Reading a function's local variables would keep them alive, so only the script's own have names.
    variables = {id(value): f"`{name}`" for name, value in list(vars(sys.modules["__main__"]).items())}
    return [
        LastingTensor(size, f"{variables.get(id(each), 'a tensor')}, {StepParts.describe_tensor(each)}")
        for size, each in sizes_and_tensors
    ]


def pass_state(weights_and_gradients: int, optimizer_state: int) -> list[Change]:
    return [
        Change(weights_and_gradients, "Pass model=, so that weights and gradients can be swapped"),
        Change(optimizer_state, "Pass optimizer=, so that its state can be swapped"),
    ]


def pass_other_state(weights_and_gradients: int, optimizer_state: int, by_callback: bool) -> list[Change]:
    if by_callback:
        return [Change(weights_and_gradients + optimizer_state, f"To swap every model, {RUN_INSTEAD}")]
    return [
        Change(
            weights_and_gradients, "Pass model= a list of all the models, so that all weights can be swapped"
        ),
        Change(
            optimizer_state, "Pass optimizer= a list of all the optimizers, so that all state can be swapped"
        ),
    ]


def reuse_state(nbytes: int) -> Change:
    return Change(nbytes, "Make that optimizer state once, before the step, and then `copy_` into it")


def use_weights_once(waiting: int) -> Change:
    return Change(
        waiting,
        "Weights that are used twice before backward keep their gradients in memory. Join the inputs into "
        "one call of the model, or run backward after each use",
    )


def smaller_batch(activations: int, batch: int | None) -> Change:
    """`batch` is the length of the first axis of the model's input."""
    if batch == 1:
        return Change(activations // 2, "Use inputs of half the length, since a batch has only one")
    return Change(activations // 2, "Halve the batch, and accumulate gradients over twice as many")


def free_lasting(tensor: LastingTensor, is_on_gpu: bool) -> Change:
    if tensor.is_collection:
        copy = "`x.cpu()`" if is_on_gpu else "`x.numpy().copy()`"
        return Change(tensor.nbytes, f"Free the {tensor.label}, or keep copies such as {copy} instead")
    place = "on the CPU" if is_on_gpu else "in a NumPy array"
    return Change(tensor.nbytes, f"Free {tensor.label}, or keep it {place} and copy each batch from there")


def free_unneeded(nbytes: int, hint: str = "") -> Change:
    return Change(
        nbytes, f"Free the tensors that the step does not need, since all on the device count{hint}"
    )


def narrower_state(optimizers: list[Any]) -> Change:
    moments = (
        dict.get(own, name)  # an 8-bit state's own `get` would decode the moment
        for each in optimizers
        for own in each.state.values()
        if isinstance(own, dict)
        for name in ("exp_avg", "exp_avg_sq")
    )
    wide = sum(each.nbytes for each in moments if type(each) is Tensor and each.dtype is torch.float32)
    return Change(wide * 3 // 4, "Use stepkit's AdamW with state_bits=8")


def chunk_logits(logits: int) -> Change:
    return Change(
        logits * 7 // 8,
        "With exact=False (--no-exact), a MemoryBudget runs the output layer and the loss in chunks, which "
        "changes the last bits",
    )


def cut_graph(need: int) -> Change:
    return Change(
        need // 2, "With exact=False (--no-exact), the compiled graph is cut at its repeated blocks"
    )


def narrower_weight(nbytes: int) -> Change:
    return Change(
        nbytes, f"A weight of {size_text(nbytes)} has to fit whole, with its gradient; use bfloat16"
    )


def about_own_loss(needed: int, product_bytes: int, module: str) -> str:
    """A remark if TRL's fused loss, which tiles the logits itself, sets the least budget; otherwise empty."""
    if not module.startswith("trl.") or product_bytes <= needed / 8:
        return ""
    return (
        f"TRL's own fused loss ({module}) sets this minimum, and a budget cannot cut it up. Its memory falls "
        "with the tokens in a batch, which is per_device_train_batch_size. SFTTrainer(compute_loss_func=...) "
        "hands the loss to the budget, and then TRL runs its own only for the metrics, which takes less."
    )
