"""Sums gradients over ranks that may differ in which of them exist, and which are sparse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._arguments import real_number
from ..._frameworks.torch import inference_mode
from ...distributed._agreement import Agreement, digest
from ...distributed._arrays import DType, Listed
from ...distributed._buckets import sum_in_buckets
from ...distributed._exchange import Exchange
from ...distributed._groups import transport_for
from ...distributed._residuals import Residuals
from ...distributed._transport import Transport
from .._gradients.parameters import Parameters, trainable, without_overlap

# A gradient's form: one of these, or else its number of sparse dimensions.
_MISSING, _DENSE = 0, 255
_ALIGNMENT = 16  # bytes: the widest element's


def all_reduce_grads(parameters: Parameters, group: Any = None, *, scale: float = 1.0) -> None:
    """Replace each trainable parameter's gradient with the sum, over the ranks, of it times `scale`.

    A gradient that only some ranks have counts as zeros on the others. One that none has stays None.
    """
    caller = "all_reduce_grads"
    transport = transport_for(caller, group)
    with _core.ExchangeRow():
        with Agreement(caller, transport) as terms:
            factor = real_number(caller, "scale", scale)
            tensors = trainable(caller, parameters)
            terms.arrays = listed = Listed(caller, "parameters", tensors, writes=False)
            gradients = Gradients(listed, transport)
            terms.notes = (gradients.fingerprint,)
        gradients.match(terms.all_notes[0])
        gradients.sum_(factor, {})


class Gradients:
    """One rank's gradients. After `match`, every rank has the same ones in the same forms."""

    def __init__(self, parameters: Listed, transport: Transport, *, ignored: bool = False) -> None:
        self._parameters, self._transport, self._ignored = parameters, transport, ignored
        self._tensors: list[Tensor] = list(parameters.arrays)
        grads = [None] * len(self._tensors) if ignored else _core.gradients(self._tensors)
        self._forms = bytes(
            [_MISSING if grad is None else grad.sparse_dim() if grad.is_sparse else _DENSE for grad in grads]
        )
        self._list_dense()
        self.fingerprint = float(int.from_bytes(digest((self._forms, self.dense.fingerprint))[:6], "little"))

    def _list_dense(self) -> None:
        self._dense_keys = [key for key, form in enumerate(self._forms) if form == _DENSE]
        owners = self._parameters.take(self._dense_keys)

        def listed() -> Listed:
            return Listed(self._parameters.caller, "gradients", _core.gradients(owners))

        try:
            self.dense = without_overlap(listed, owners)
        except TypeError:  # autograd can leave a conjugation pending
            for parameter in owners:
                parameter.grad = parameter.grad.resolve_conj().resolve_neg()
            self.dense = without_overlap(listed, owners)

    def match(self, fingerprints: tuple[float, ...]) -> None:
        own, differ = self._forms, len(set(fingerprints)) > 1
        if not (differ or self._ignored):
            return
        if differ:
            found = [
                set(forms) - {_MISSING} for forms in zip(*self._transport.gather_bytes(own), strict=True)
            ]
            self._forms = bytes(_DENSE if len(each) > 1 else max(each, default=_MISSING) for each in found)
        for parameter, has, needs in zip(self._tensors, own, self._forms, strict=True):
            # Zero in place: a flat buffer or a CUDA graph may share the gradient's memory.
            if self._ignored and (grad := parameter.grad) is not None:
                parameter.grad = grad.zero_() if needs == _DENSE and not grad.is_sparse else None
            if has != needs and (parameter.grad is None or parameter.grad.is_sparse):
                parameter.grad = _converted(parameter, needs)
        if differ:
            with Agreement(self._parameters.caller, self._transport) as terms:
                self._list_dense()
                terms.arrays = self.dense

    def sum_(self, scale: float, wires: Mapping[str, DType], residuals: Residuals | None = None) -> None:
        """Dense gradients are quantised if there are `residuals`. Sparse ones are sent as they are."""
        sparse = []
        for parameter, form in zip(self._tensors, self._forms, strict=True):
            if _MISSING < form < _DENSE:
                assert parameter.grad is not None
                parameter.grad = sparse_sum(parameter.grad, scale, self._transport)
                sparse.append(parameter.grad.values())
        if residuals is None:
            return sum_in_buckets(self.dense, self._transport, scale, wires)
        exchange = Exchange(self._parameters.caller, self._transport, residuals)
        exchange.add(self.dense, self._dense_keys, scale)
        return exchange.finish(unquantized=sparse)


def _converted(parameter: Tensor, form: int) -> Tensor:
    """The gradient, or zeros, in `form`. A dense result has the parameter's strides."""
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    if form == _DENSE:
        dense = torch.zeros_like(parameter, dtype=dtype)
        return dense if parameter.grad is None else dense.add_(parameter.grad.detach())
    indices = torch.empty((form, 0), dtype=torch.int64, device=parameter.device)
    values = torch.empty((0, *parameter.shape[form:]), dtype=dtype, device=parameter.device)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def sparse_sum(grad: Tensor, scale: float, transport: Transport) -> Tensor:
    """Every rank gets every rank's entries, and adds them up in the same order."""
    grad = grad.detach().coalesce()
    own = grad.indices().t().contiguous(), (grad.values() * scale).contiguous()
    counts = transport.gather_counts(len(own[0]))
    if max(counts) == 0:
        return grad
    indices, values = (_gather_rows(rows, counts, transport) for rows in own)
    return torch.sparse_coo_tensor(indices.t(), values, grad.shape, check_invariants=False).coalesce()


def _gather_rows(rows: Tensor, counts: list[int], transport: Transport) -> Tensor:
    """All ranks' rows, in rank order."""
    row_bytes = rows.shape[1:].numel() * rows.element_size()
    stripe_bytes = (max(counts) * row_bytes // _ALIGNMENT + 1) * _ALIGNMENT
    with inference_mode(False):
        buffer = torch.zeros(transport.size * stripe_bytes, dtype=torch.uint8, device=rows.device)
    parts = [
        transport.stripe(buffer, rank)[: count * row_bytes].view(rows.dtype).view(count, *rows.shape[1:])
        for rank, count in enumerate(counts)
    ]
    parts[transport.rank].copy_(rows)
    transport.all_gather(buffer)()
    return torch.cat(parts)
