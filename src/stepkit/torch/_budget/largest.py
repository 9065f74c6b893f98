"""The largest saved tensors, outputs and weight of a step, for a BudgetError to name."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from .._compat import private
from .modules import StepParts

_MOST_KEPT = 12
# A linear layer is taken to make logits if it widens its input this many times, to this many classes or more.
_LOGIT_WIDENING, _FEWEST_LOGITS = 8, 1000


class Note(NamedTuple):
    size: int
    tensor: str  # its type and shape
    dtype: torch.dtype
    role: str  # with {} for the layer's name
    layer: int
    storage: "weakref.ref[UntypedStorage] | None"  # None for a weight
    is_logits: bool = False
    whole: "weakref.ref[Tensor] | None" = None  # the base of a slice, such as a batch's data set


class LargestTensors:
    """The few largest tensors seen in a step, with ties going to the latest. It keeps none of them alive."""

    def __init__(self, least: int) -> None:
        """Tensors under `least` bytes could not explain a refusal, and are not worth the time."""
        self._least = max(least, 1)
        self.weight: Note | None = None
        self.forget_activations()

    def forget_activations(self) -> None:
        self.notes: list[Note] = []
        self.smallest = self._least

    def _is_new(self, storage: UntypedStorage) -> bool:
        return storage.nbytes() >= self.smallest and not any(
            note.storage and note.storage() is storage for note in self.notes
        )

    def _add(self, tensor: Tensor, storage: UntypedStorage, role: str, layer: int, is_logits: bool) -> None:
        base = getattr(tensor, private.base_name)
        is_slice = base is not None and not base.requires_grad and 2 * tensor.numel() <= base.numel()
        note = Note(
            storage.nbytes(),
            StepParts.describe_tensor(tensor),
            tensor.dtype,
            role,
            layer,
            weakref.ref(storage),
            is_logits,
            weakref.ref(base) if is_slice else None,
        )
        self.notes = sorted([note, *self.notes], key=lambda each: -each.size)[:_MOST_KEPT]
        if len(self.notes) == _MOST_KEPT:
            self.smallest = self.notes[-1].size

    def note_output(self, tensor: Tensor, storage: UntypedStorage, module: nn.Module) -> None:
        if self._is_new(storage):
            is_logits = isinstance(module, nn.Linear) and module.out_features >= max(
                _LOGIT_WIDENING * module.in_features, _FEWEST_LOGITS
            )
            self._add(
                tensor,
                storage,
                "the logits, from {}" if is_logits else "the output of {}",
                id(module),
                is_logits,
            )

    def note_saved(self, tensor: Tensor, storage: UntypedStorage, layer: int) -> None:
        if self._is_new(storage):
            is_logits = tensor.grad_fn is not None and "LogSoftmax" in tensor.grad_fn.name()
            role = "the log-softmax of the logits" if is_logits else "saved by {}" if layer else "saved"
            self._add(tensor, storage, role, layer, is_logits)

    def note_weight(self, weight: Tensor, name: str) -> None:
        if not self.weight or weight.nbytes > self.weight.size:
            role = f"the weight {name}".replace("{}", "{ }")
            self.weight = Note(weight.nbytes, StepParts.describe_tensor(weight), weight.dtype, role, 0, None)

    def at(self, layer: int) -> list[Note]:
        """The notes of live tensors, of the largest weight, and of all of `layer`'s tensors. Those last count
        even when freed, because backward makes a gradient for each.
        """
        notes = [n for n in self.notes if (n.storage and n.storage() is not None) or n.layer == layer]
        return [*notes, *filter(None, [self.weight])]
