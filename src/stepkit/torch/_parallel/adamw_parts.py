"""What the data-parallel optimizers do for the corrections and the EMA of a stepkit AdamW."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._frameworks.torch import inference_mode
from ...distributed._agreement import Agreement
from ...distributed._arrays import Listed
from ...distributed._buckets import broadcast_in_buckets
from ...distributed._transport import Transport
from .._gradients import weights
from .._gradients.ema import restart_new_averages
from .._gradients.parameters import parameters_of, unwrapped
from .._optimizer import corrections
from .._optimizer.adamw import AdamW


def _adamw_in(optimizer: Optimizer) -> AdamW | None:
    return inner if isinstance(inner := unwrapped(optimizer), AdamW) else None


def is_corrected(optimizer: Optimizer, p: Tensor) -> bool:
    return p.dtype in (torch.bfloat16, torch.float16) and _adamw_in(optimizer) is not None


def exact_weight(optimizer: Optimizer, p: Tensor) -> Tensor:
    """A weight that takes no correction is returned itself, detached."""
    if not is_corrected(optimizer, p):
        return p.detach()
    correction = optimizer.state.get(p, {}).get("correction")
    return p.detach().float() if correction is None else corrections.joined(p, correction)


def round_and_correct(optimizer: Optimizer, p: Tensor, exact: Tensor) -> Tensor:
    """Returns the weight to write for `exact`, and sets its correction. `exact` is rounded to their sum."""
    if not is_corrected(optimizer, p):
        return exact
    if "correction" not in (own := optimizer.state.setdefault(p, {})):
        own["correction"] = torch.zeros_like(p, dtype=torch.int8)  # the next step adds any missing moments
    return corrections.split(exact, p.dtype, own["correction"])


def share_averages(caller: str, optimizer: Optimizer, parameters: list[Tensor], transport: Transport) -> None:
    """Gives all ranks rank 0's averages of these weights. Every rank calls it, with an EMA or without."""
    if transport.size == 1 or not parameters:
        return
    restart_new_averages(parameters)
    adamw, own = _adamw_in(optimizer), {}
    if ema := adamw and adamw.ema:
        ema._follow()
        own = ema._by_id()
    by_parameter = zip(*transport.gather_bytes(bytes(id(p) in own for p in parameters)), strict=True)
    on_all_ranks = [p for p, flags in zip(parameters, by_parameter, strict=True) if all(flags)]
    if not (ema and on_all_ranks):
        return
    with Agreement(caller, transport) as terms:
        terms.arrays = sent = Listed(caller, "averages", [own[id(p)].to(p.device) for p in on_all_ranks])
        terms.notes = (int(ema._updates),)
    broadcast_in_buckets(sent, transport, 0)
    weights.copy(caller, averages := [own[id(p)] for p in on_all_ranks], sent.arrays)
    torch.autograd.graph.increment_version(averages)  # so that none starts again, on rank 0 either
    ema._updates = int(terms.all_notes[0][0])


@contextlib.contextmanager
def without_averaging(caller: str, optimizer: Optimizer) -> Iterator[None]:
    """For a step that this rank takes alone. `average_after` makes up for it."""
    with contextlib.ExitStack() as undo:
        if (adamw := _adamw_in(optimizer)) and adamw.ema:
            adamw.ema._prepare_update(caller, None)  # which refuses a model that holds the averages
            undo.callback(setattr, adamw, "ema", adamw.ema)
            adamw.ema = None
        yield


def average_after(caller: str, optimizer: Optimizer, steps: int) -> None:
    """Moves the averages as far towards the weights as that many steps would."""
    if adamw := _adamw_in(optimizer):
        goes_ahead = torch.ones((), dtype=torch.bool, device=parameters_of(adamw)[0].device)
        with inference_mode(False), torch.no_grad(), adamw._averaging(caller, goes_ahead, steps):
            pass
