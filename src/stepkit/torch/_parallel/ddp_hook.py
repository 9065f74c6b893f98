"""A quantised exchange for DistributedDataParallel."""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ...distributed._agreement import Agreement
from ...distributed._arrays import Listed
from ...distributed._exchange import Exchange
from ...distributed._groups import transport_for
from ...distributed._quantized import QuantizedAllReduce, require_floats
from .._compat import private, scalers
from .._gradients.parameters import parameters_of
from .gradient_sums import sparse_sum

_CALLER = "quantized_hook"


# DDP accepts only its own class as the annotation, and a build without torch.distributed has none.
GradBucket: Any = getattr(torch.distributed, "GradBucket", Any)


def quantized_hook(state: QuantizedAllReduce, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Averages gradients in a few bits: `ddp.register_comm_hook(QuantizedAllReduce(bits=1), quantized_hook)`.

    Buckets are sent during backward. All are decoded together after the last, so that a non-finite
    gradient in any of them leaves every residual as it was.
    """
    if not isinstance(state, QuantizedAllReduce):
        raise TypeError(f"{_CALLER}: state is of type {type(state).__name__}; expected a QuantizedAllReduce")
    if state._hook_state is None:
        state._hook_state = _Passes(state)
    return state._hook_state.add(bucket)  # type: ignore[no-any-return]


class _Passes:
    """The hook's state. Residuals are keyed by order of first appearance, since DDP rebuilds its buckets."""

    def __init__(self, state: QuantizedAllReduce) -> None:
        self._state = state
        self._transport = transport_for(_CALLER, state._group)
        self._keys: dict[Tensor, int] = {}
        self._exchange: Exchange | None = None
        self._promised: list[tuple[torch.futures.Future[Tensor], Tensor]] = []
        self._will_finish = False
        self._sent: list[tuple[Tensor, Tensor]] = []  # each parameter, and its part of a bucket

    def add(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        buffer, scale = bucket.buffer(), 1 / self._transport.size
        if bucket.is_last():
            _core.begin_backward_exchange()
        if self._exchange is None:
            scalers.follow(self)
            self._exchange = Exchange(_CALLER, self._transport, self._state._residuals)
        if buffer.is_sparse:
            buffer = sparse_sum(buffer, scale, self._transport)
        else:
            self._exchange.add(*self._sorted(bucket), scale)
        future: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=[buffer.device] if buffer.is_cuda else None
        )
        self._promised.append((future, buffer))
        if bucket.is_last():
            self._finish()
        elif not self._will_finish:
            # With skip_all_reduce_unused_params, the last bucket may never come.
            self._will_finish = private.call_after_backward(self._finish)
        return future

    def is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(p in self._keys for p in parameters_of(optimizer))

    def rescale(self, factor: Tensor) -> None:
        """The residuals are parts of scaled gradients, so they change with the loss scale."""
        if factor.is_cpu and factor == 1:
            return
        for entry in self._state._residuals.entries:
            for residual in (entry.residual, entry.stripe_residual):
                if residual is not None:
                    residual.mul_(factor.to(residual.device))

    def _sorted(self, bucket: GradBucket) -> tuple[Listed, list[int]]:
        parameters, gradients = bucket.parameters(), bucket.gradients()
        if any(parameter not in self._keys for parameter in parameters):
            self._register(parameters, gradients)
        self._sent += zip(parameters, gradients, strict=True)
        keyed = {self._keys[p]: gradient for p, gradient in zip(parameters, gradients, strict=True)}
        keys = sorted(keyed)
        return Listed(_CALLER, "gradients", [keyed[key] for key in keys]), keys

    def _register(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        residuals = self._state._residuals
        new = {p: g.numel() for p, g in zip(parameters, gradients, strict=True) if p not in self._keys}
        with Agreement(_CALLER, self._transport) as terms:
            terms.settings.update(bits=residuals.bits, damping=residuals.damping)
            terms.arrays = Listed(_CALLER, "gradients", gradients)
            require_floats(terms.arrays)
            loaded = [entry.size for entry in residuals.entries[len(self._keys) :]][: len(new)]
            if loaded != list(new.values())[: len(loaded)]:
                raise ValueError(
                    f"{_CALLER}: the residuals are for other parameters than this model's. Load a state only "
                    "into the hook of the same model, wrapped with the same DDP options"
                )
        residuals.extend(list(new.values())[len(loaded) :])
        for parameter in new:
            self._keys[parameter] = len(self._keys)

    def _finish(self) -> None:
        exchange, promised, sent = self._exchange, self._promised, self._sent
        self._exchange, self._promised, self._sent, self._will_finish = None, [], [], False
        if exchange:
            exchange.finish([buffer.values() for _, buffer in promised if buffer.is_sparse])
            versions = [None if p.grad is None else private.version_of(p.grad) for p, _ in sent]
            keep = functools.partial(self._keep_unused, exchange, sent, versions)
            # DDP writes the gradients in a callback that it has yet to queue, so ours is queued from another.
            private.call_after_backward(lambda: private.call_after_backward(keep))
        for future, buffer in promised:
            future.set_result(buffer)

    def _keep_unused(
        self, exchange: Exchange, sent: list[tuple[Tensor, Tensor]], versions: list[int | None]
    ) -> None:
        """DDP drops the sum of a parameter that no rank used. Its residual would be lost with it."""
        unused = [
            (p, total)
            for (p, total), version in zip(sent, versions, strict=True)
            if (grad := p.grad) is None
            or (private.version_of(grad) == version and grad.data_ptr() != total.data_ptr())
        ]
        if unused and exchange.non_finite is not None and not exchange.non_finite.any():
            for p, total in unused:
                if (residual := exchange.residuals.entries[self._keys[p]].residual) is not None:
                    # A gradient from an earlier pass was sent too. A bucket is in the order of its memory.
                    earlier = torch.zeros_like(p) if p.grad is None else torch.empty_like(p).copy_(p.grad)
                    dropped = total.flatten() - earlier.detach().as_strided([p.numel()], [1])
                    residual.add_(dropped, alpha=1 / self._transport.size)
