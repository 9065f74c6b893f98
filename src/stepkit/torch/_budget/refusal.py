"""The end of a BudgetError's message: where the step was, its largest tensors there, and what would help."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ... import _core
from ..._core import size_text

_MOST_KEPT, _MOST_LISTED = 12, 4
# An output layer is this many times wider than its input, and has this many classes. No hidden layer is.
_LOGIT_WIDENING, _FEWEST_LOGITS = 8, 1000


class Place(NamedTuple):
    phase: str
    layer: int  # the innermost, or 0
    after: int  # the layer that has just returned to it, or 0


class _Note(NamedTuple):
    size: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: str  # with {} for the layer's name
    layer: int
    storage: "weakref.ref[UntypedStorage] | None"  # None for a weight
    is_logits: bool = False


class LargestTensors:
    """The largest few that a step has been seen to make; of equal ones, the latest. It keeps none alive."""

    def __init__(self, least: int) -> None:
        """Tensors under `least` bytes could not explain a refusal, and are not worth the time."""
        self._least = max(least, 1)
        self.weight: _Note | None = None
        self.forget_activations()

    def forget_activations(self) -> None:
        self.notes: list[_Note] = []
        self.smallest = self._least

    def _is_new(self, storage: UntypedStorage) -> bool:
        return storage.nbytes() >= self.smallest and not any(
            note.storage and note.storage() is storage for note in self.notes
        )

    def _add(self, tensor: Tensor, storage: UntypedStorage, role: str, layer: int, is_logits: bool) -> None:
        note = _Note(
            storage.nbytes(), tuple(tensor.shape), tensor.dtype, role, layer, weakref.ref(storage), is_logits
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
            self.weight = _Note(weight.nbytes, tuple(weight.shape), weight.dtype, role, 0, None)


def explanation(
    needed: int,
    place: Place,
    largest: LargestTensors,
    names: dict[int, str],
    unmovable: dict[_core.Kind, int] | None,
    exact: bool | None,
) -> str:
    """`unmovable` is the state that the program could pass, and has not."""

    def name_of(layer: int) -> str:
        return f"layer {names[layer]}" if names.get(layer) else "the model"

    # Backward makes a gradient for each of a layer's tensors, even if the tensor itself has gone.
    notes = [n for n in largest.notes if (n.storage and n.storage() is not None) or n.layer == place.layer]
    notes = sorted([*notes, *filter(None, [largest.weight])], key=lambda note: -note.size)[:_MOST_LISTED]
    notes = [note for note in notes if note.size >= notes[0].size / 50]
    where = place.phase + (f", at {name_of(place.layer)}" if place.layer else "")
    lines = [".", f"That was {where}{f', after {name_of(place.after)}' if place.after else ''}."]
    lines[-1] += " The largest tensors there:" if notes else ""
    for note in notes:
        kind = f"{str(note.dtype).removeprefix('torch.')} {list(note.shape)}"
        lines.append(f"  {size_text(note.size)}, {kind}: {note.role.replace('{}', name_of(note.layer))}")
    return "\n".join([*lines, *_advice(needed, notes, unmovable, exact)])


def about_own_loss(needed: int, product_bytes: int, module: str) -> str:
    """A line, if TRL's fused loss sets the least budget. It makes tiles of the logits itself."""
    if not module.startswith("trl.") or product_bytes <= needed / 8:
        return ""
    return (
        f"TRL's own fused loss ({module}) sets this minimum, and a budget cannot cut it up. Its memory falls "
        "with the tokens in a batch, so lower per_device_train_batch_size. SFTTrainer(compute_loss_func=...) "
        "hands the loss to the budget, and then TRL runs its own only for the metrics, which takes less."
    )


def _advice(
    needed: int, notes: list[_Note], unmovable: dict[_core.Kind, int] | None, exact: bool | None
) -> list[str]:
    def matters(size: int) -> bool:
        return size > needed / 8

    advice = []
    if exact is not False and any(note.is_logits and matters(note.size) for note in notes):
        advice.append(
            "With exact=False (--no-exact), a MemoryBudget runs the output layer and the loss in chunks, so "
            "that the logits are never whole. That changes the last bits."
        )
    if unmovable and matters(size := unmovable[_core.Kind.WEIGHTS] + unmovable[_core.Kind.GRADIENTS]):
        advice.append(f"Pass model=, so that {size_text(size)} of weights and gradients can be swapped too.")
    if unmovable and matters(size := unmovable[_core.Kind.OPTIMIZER]):
        advice.append(f"Pass optimizer=, so that its {size_text(size)} of state can be swapped too.")
    if any(note.storage and matters(note.size) for note in notes):
        advice.append("A smaller batch, with gradient accumulation, makes the activations smaller.")
    elif notes and not notes[0].storage and matters(notes[0].size):
        advice.append("A weight has to fit whole, with its gradient; a narrower type makes both smaller.")
    if not advice:
        advice.append("Every tensor on the device counts, so free those that the step does not need.")
        if unmovable:
            advice.append("Weights and state can be swapped only if you pass model= and optimizer=.")
    return advice
