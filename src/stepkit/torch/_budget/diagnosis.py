"""Puts a step's memory into words, for a report or for the end of a BudgetError's message."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._core import size_text
from ...swap._breakdown import Change, best_changes, with_blocks_folded
from ...swap._report import Report
from . import advice
from .accounting import MemoryAccounting, StepFigures
from .recomputer import Recomputer
from .weights import WeightHooks

_Kind, _Role = _core.Kind, _core.TemporaryRole
_MOST_LISTED = 4
_MOST_TIED = 2  # weights that a single call of a model may well use twice, such as its embeddings
_EARLIER = "tensors from before the step"
_OTHER_MODELS = "weights and gradients of models that are not in model="
_OTHER_OPTIMIZERS = "state of optimizers that are not in optimizer="
_NEW_STATE = "optimizer state that was made outside `step`, and cannot be swapped until the next one"

# The role, the name of the call or node that made it, its layer, its type and shape, and its bytes.
Temporary = tuple[_core.TemporaryRole, str, int, str, int]


class Given(NamedTuple):
    """The arguments that the program has already passed, which the advice must not suggest."""

    model: bool
    optimizer: bool
    exact: bool | None
    all_state: bool  # the budget finds every model and optimizer by itself
    by_callback: bool  # a framework's callback made the budget, so the program cannot pass it more


def _label(temporary: Temporary, names: dict[int, str]) -> str:
    role, maker, layer, tensor, _ = temporary
    maker = "the compiled graph" if maker in ("OptimizedModule", "CompiledFunctionBackward") else maker
    what = {
        _Role.RESULT: f"result of {maker}" if maker else "an input",
        _Role.INSIDE: f"temporaries of {maker}",
        _Role.GRADIENT: f"gradients waiting for {maker}",
        _Role.EARLIER: _EARLIER,
    }[role]
    place = with_blocks_folded(names.get(layer, ""))
    return what + f", at {place}" * bool(place) + f": {tensor}" * bool(tensor)


class Diagnosis:
    def __init__(
        self,
        accounting: MemoryAccounting,
        recomputer: Recomputer | None,
        weights: WeightHooks | None,
        given: Given,
        optimizers: Callable[[], list[Any]],
    ) -> None:
        self._accounting, self._recomputer, self._weights = accounting, recomputer, weights
        self._given, self._optimizers = given, optimizers
        self._state = accounting.state
        self._lasting: list[advice.LastingTensor] = []
        self._searched_for = 0  # the unexplained bytes at the last search for lasting tensors

    def _lasting_tensors(self, unexplained: int) -> list[advice.LastingTensor]:
        """Lasting tensors that could explain the bytes. The slow search reruns if those change by 6%."""
        if abs(unexplained - self._searched_for) > unexplained // 16:
            self._searched_for = unexplained
            self._lasting = advice.largest_lasting(self._accounting.lasting_bytes)
        return [
            each._replace(nbytes=min(each.nbytes, unexplained))  # a collection may have this step's result
            for each in self._lasting
            if unexplained // 16 < each.nbytes and (each.is_collection or each.nbytes <= 1.01 * unexplained)
        ]

    def _named(
        self, temporaries: Iterable[Temporary], names: dict[int, str], total: int
    ) -> tuple[Counter[str], list[advice.LastingTensor]]:
        """Returns bytes by label, and those of the labelled tensors that outlast the step."""
        sizes, older = Counter[str](), Counter[str]()
        for each in temporaries:
            is_older = each[0] == _Role.EARLIER or (each[0] == _Role.RESULT and not each[1])
            (older if is_older else sizes)[_label(each, names)] += each[-1]
        lasting = self._lasting_tensors(older.total()) if older.total() > total / 16 else []
        if lasting:
            rest = older.total() - sum(each.nbytes for each in lasting)
            older = Counter({each.label: each.nbytes for each in lasting}) + Counter({_EARLIER: rest})
        return sizes + older, lasting

    def _changes_to_state(self, weights_and_gradients: int, optimizer: int) -> list[Change]:
        return advice.pass_state(
            weights_and_gradients * (not self._given.model), optimizer * (not self._given.optimizer)
        )

    def _changes_to_calls(
        self, activations: int, at_peak: list[Temporary], batch: int | None
    ) -> list[Change]:
        """Autograd holds a reused weight's gradient until its last part has come, whatever the batch is."""
        reused = self._weights.reused if self._weights else {}
        waiting = min(sum(each[-1] for each in at_peak if each[0] == _Role.GRADIENT), sum(reused.values()))
        return [
            advice.use_weights_once(waiting * (len(reused) > _MOST_TIED)),
            advice.smaller_batch(activations - waiting, batch),
        ]

    def _remark(self, needed: int) -> str:
        return advice.about_own_loss(needed, *self._recomputer.largest_product) if self._recomputer else ""

    def _free(self, lasting: list[advice.LastingTensor]) -> list[Change]:
        return [advice.free_lasting(each, self._state.memory.device.type == "cuda") for each in lasting[:1]]

    def completed(self, report: Report, step: _core.EndedStep, figures: StepFigures) -> Report:
        kinds = report.peak_by_kind
        temporaries, is_replay = step.temporaries_at_peak()
        if is_replay:
            temporaries = [each for each in temporaries if each[0] != _Role.INSIDE]
        named, lasting = self._named(temporaries, figures.names, report.peak_bytes)
        left, parts = kinds["other"], {}
        for label, size in named.most_common():
            parts[label] = min(size, left)
            left -= parts[label]
        parts["temporaries of recomputation"] = left * is_replay
        earlier = parts.get(_EARLIER, 0)
        lasting_bytes = earlier + sum(each.nbytes for each in lasting)
        state = max(figures.state_bytes, kinds["weights"] + kinds["gradients"] + kinds["optimizer"])
        # The second bound holds where the state was freed before the step ended.
        most = sum(figures.saved_by_layer.values()) + max(kinds["other"], report.min_budget - state)
        activations = min(report.unswapped_peak_bytes - state, most)
        changes = [
            *self._changes_to_state(kinds["weights"] + kinds["gradients"], kinds["optimizer"]),
            *self._free(lasting),
            advice.free_unneeded(earlier),
            advice.narrower_state(self._optimizers()),
            *self._changes_to_calls(activations - lasting_bytes, temporaries, figures.batch),
        ]
        return dataclasses.replace(
            report,
            _is_whole_step=True,
            peak_by_layer=figures.peak_by_name(),
            peak_by_temporary=dict((+Counter(parts)).most_common()),
            reserved_bytes=figures.reserved_bytes,
            approximations=list(figures.approximations),
            _remark=self._remark(report.min_budget),
            _changes=changes,
        )

    def explanation(self, needed: int, op_has_ended: bool) -> str:
        accounting, total = self._accounting, self._state.swapper.unmanaged.total
        names, (phase, layer, after) = accounting.names, accounting.step.place(op_has_ended)

        def name_of(layer: int) -> str:
            return f"layer {names[layer]}" if names.get(layer) else "the model"

        notes = accounting.largest.at(layer)
        sliced = advice.labelled(
            [(each.size, whole) for each in notes if each.whole and (whole := each.whole()) is not None]
        )
        notes = [each for each in notes if not each.whole or each.whole() is None]
        rows = {f"{each.tensor}: {each.role.replace('{}', name_of(each.layer))}": each.size for each in notes}
        temporaries = self._state.swapper.latest_temporaries()
        if phase == "before forward" and not temporaries:
            known = sum(map(total, (_Kind.WEIGHTS, _Kind.GRADIENTS, _Kind.OPTIMIZER)))
            temporaries = [(_Role.EARLIER, "", 0, "", needed - known)]
        # Leave out the temporaries that are also in `notes`, which describes them better.
        listed = {(each.tensor, each.size) for each in notes}
        named, lasting = self._named((each for each in temporaries if each[3:] not in listed), names, needed)
        lasting = sorted({*lasting, *sliced}, reverse=True)
        rows |= {each.label: each.nbytes for each in sliced}
        may_list_more = not self._given.all_state
        other_models = accounting.other_models_bytes() if self._given.model and may_list_more else 0
        other_optimizers = total(_Kind.OPTIMIZER) if self._given.optimizer and may_list_more else 0
        new_state = accounting.unseen_state_bytes(self._optimizers())
        rows |= +Counter(
            {_OTHER_MODELS: other_models, _OTHER_OPTIMIZERS: other_optimizers, _NEW_STATE: new_state}
        )
        rows = dict(Counter(rows | named).most_common(_MOST_LISTED))
        place = phase + f", at {name_of(layer)}" * bool(layer) + f", after {name_of(after)}" * bool(after)
        lines = [".", f"That was {place}." + " The largest tensors there:" * bool(rows)]
        lines += [
            f"  {size_text(size)}, {text}" for text, size in rows.items() if size >= max(rows.values()) / 50
        ]

        state = total(_Kind.WEIGHTS) + total(_Kind.GRADIENTS), total(_Kind.OPTIMIZER)
        weight = next((each for each in notes if not each.storage), None)
        fixed = (
            sum(state) + new_state + sum(each.nbytes for each in lasting) + (2 * weight.size if weight else 0)
        )
        earlier = named[_EARLIER] if self._state.memory.usage else 0
        hint, how = "", advice.RUN_INSTEAD if self._given.by_callback else "pass model= a list"
        if not self._given.model:
            hint = "; to swap weights and their state, pass model=" + " and optimizer=" * (
                not self._given.optimizer
            )
        elif may_list_more:
            hint = f"; to swap another model's weights too, {how}"
        changes = [
            *self._changes_to_state(*state),
            *advice.pass_other_state(other_models, other_optimizers, self._given.by_callback),
            advice.reuse_state(new_state),
            *self._free(lasting),
            advice.free_unneeded(earlier, hint),
        ]
        if not (self._recomputer and self._recomputer.is_updating):  # no batch changes what an update needs
            changes += self._changes_to_calls(needed - fixed - earlier, temporaries, accounting.batch)
        if self._given.exact:
            changes.append(advice.chunk_logits(sum(each.size for each in notes if each.is_logits)))
            changes.append(advice.cut_graph(self._recomputer.cutter.uncut_bytes if self._recomputer else 0))
        if weight and weight.dtype is torch.float32:
            changes.append(advice.narrower_weight(weight.size))
        return "\n".join([*lines, *filter(None, [self._remark(needed)]), *best_changes(changes, needed)])
