"""The base of DataParallelOptimizer and BlockMomentumOptimizer."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _core
from ..._arguments import finite_amount, whole_if_possible
from ..._states import require_state
from ...distributed._agreement import Agreement
from ...distributed._arrays import DTYPES_BY_NAME, DType, Listed
from ...distributed._buckets import broadcast_in_buckets
from ...distributed._groups import transport_for
from ...distributed._quantized import require_floats
from ...distributed._residuals import Residuals
from .._compat import private, sharding
from .._gradients.clipping import clip_grad_value_, measure
from .._gradients.guard import GradientChecks, SelfGuarding, dropping_scale_on_error, only_creates_state
from .._gradients.parameters import distinct, parameters_of
from .adamw_parts import share_averages
from .gradient_sums import Gradients
from .states import OWN_KEY, in_file_layout, keyed_by_rank

FULL_PRECISION = dict.fromkeys(("float16", "bfloat16"), DTYPES_BY_NAME["float32"])
_STATE_VERSION = 2


def _shared(name: str) -> Any:
    """Forwards to the inner optimizer, whose `load_state_dict` replaces the attribute."""
    return property(
        lambda self: getattr(self.optimizer, name), lambda self, value: setattr(self.optimizer, name, value)
    )


class DistributedOptimizer(SelfGuarding):
    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    samples: float | None = None
    """This rank's batch size, for a `step` called without `samples`."""
    samples_seen: float = 0
    """Over all ranks, as of the last exchange."""
    skipped = False
    """Whether the last step was skipped as non-finite."""
    finished = False
    """Whether the ranks found, at the last step, that none of them had data."""
    _ranks_differ = False  # in their inner optimizers' states

    @contextmanager
    def _wrapping(
        self, optimizer: Optimizer, distributed_after: float, group: Any
    ) -> Iterator[dict[str, object]]:
        """In the block a subclass checks its arguments, and adds those that must match across ranks."""
        caller = self._name = type(self).__name__
        self._transport = transport_for(caller, group)
        if group is None and self._transport.size == 1 and os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn(
                f"{caller}: WORLD_SIZE is set, but there is no process group, so this process trains alone. "
                "Call torch.distributed.init_process_group() first",
                stacklevel=4,
            )
        with Agreement(caller, self._transport) as terms:
            self.optimizer = _checked(caller, optimizer)
            # GradScaler must call `step` even after an overflow, so that the other ranks learn of it.
            private.enable_amp_hooks(DistributedOptimizer)
            self._distributed_after = finite_amount(caller, "distributed_after", distributed_after)
            terms.settings["distributed_after"] = whole_if_possible(self._distributed_after)
            yield terms.settings
            terms.arrays = listed = Listed(caller, "parameters", self._parameters())
        self._take_rank_0s(listed)
        self._known = len(listed.arrays)
        self.grad_norm = torch.zeros((), device="cpu")
        # Sets up the step hooks. Optimizer.__init__ would also replace the groups and the state.
        Optimizer.__setstate__(self, {})
        for action in ("state_dict", "load_state_dict"):
            for name in (f"register_{action}_pre_hook", f"register_{action}_post_hook"):
                setattr(self, name, getattr(optimizer, name))

    def _take_rank_0s(self, parameters: Listed) -> None:
        broadcast_in_buckets(parameters, self._transport, 0)
        sharding.drop_cached_copies(parameters.arrays)
        share_averages(self._name, self.optimizer, parameters.arrays, self._transport)

    def _parameters(self) -> list[Tensor]:
        return distinct(self._name, parameters_of(self))

    def _synchronized_parameters(self) -> list[Tensor]:
        """Broadcasts newly added parameters from rank 0."""
        parameters = self._parameters()
        if len(parameters) > self._known:
            with Agreement(self._name, self._transport) as terms:
                terms.arrays = added = Listed(self._name, "added parameters", parameters[self._known :])
            self._take_rank_0s(added)
            self._known = len(parameters)
        return parameters

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Every rank must call this. The new parameters are set to rank 0's."""
        self.optimizer.add_param_group(param_group)
        self._synchronized_parameters()

    def __getattr__(self, name: str) -> Any:
        """A schedule-free optimizer has `train` and `eval`, and frameworks call them if they are there."""
        if name in ("train", "eval"):
            return getattr(self.optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, samples: float | None = None) -> Any:
        """Take a step with gradients that are this rank's mean over `samples`.

        Every rank calls this equally often, and one that has no data passes `samples=0`. A `closure` is
        called once, and its result is returned.
        """
        if closure is None and samples is None and only_creates_state(self):
            return self.optimizer.step()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler.step sets these two. A wrapper, such as Accelerate's, may call it inside guarded_step.
        scale, overflowed = getattr(self, "grad_scale", None), bool(getattr(self, "found_inf", 0))
        given = self._guard or GradientChecks()
        guard = GradientChecks(
            1.0 if scale is None else float(scale), given.overflowed or overflowed, given.max_norm
        )
        self.skipped = self.finished = False
        with dropping_scale_on_error(self):
            self._step(self._synchronized_parameters(), self.samples if samples is None else samples, guard)
        return loss

    def _step(self, parameters: list[Tensor], samples: Any, guard: GradientChecks) -> None:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Make the weights the same on every rank, before validating or saving. Every rank must call this."""

    def _count(self, samples: Any, needed_by: str) -> float | None:
        if samples is None and needed_by:
            raise ValueError(
                f"{self._name}.step: {needed_by} counts samples; pass samples=, or set that attribute"
            )
        return None if samples is None else finite_amount(f"{self._name}.step", "samples", samples)

    @property
    def _warms_up(self) -> bool:
        return self.samples_seen < self._distributed_after

    def _average(
        self,
        parameters: list[Tensor],
        samples: Any,
        guard: GradientChecks,
        settings: Mapping[str, object],
        wires: Mapping[str, DType],
        residuals: Residuals | None = None,
    ) -> GradientChecks | None:
        """Replaces the gradients with their weighted mean over the ranks, and returns the agreed `max_norm`.

        Returns None if no rank has data, or any overflowed.
        """
        caller = f"{self._name}.step"
        with _core.ExchangeRow():
            with Agreement(caller, self._transport) as terms:
                count = self._count(samples, "distributed_after" if self._warms_up else "")
                terms.settings.update(settings, samples_seen=self.samples_seen)
                terms.arrays = listed = Listed(caller, "parameters", parameters, writes=False)
                gradients = Gradients(listed, self._transport, ignored=count == 0)
                if residuals:
                    require_floats(gradients.dense)
                limit = -1 if guard.max_norm is None else guard.max_norm
                overflowed = guard.overflowed and count != 0
                terms.notes = -1 if count is None else count, overflowed, gradients.fingerprint, limit
            counts, overflows, fingerprints, limits = terms.all_notes
            in_use = {limit for limit, count in zip(limits, counts, strict=True) if count}
            if len(in_use) > 1:
                found = ", ".join(str(limit) if limit >= 0 else "None" for limit in limits)
                raise ValueError(f"{caller}: the ranks' max_norm is {found}; expected the same on every rank")
            if min(counts) < 0 < max(counts):
                raise ValueError(
                    f"{caller}: rank {counts.index(max(counts))} has a count of samples, but rank "
                    f"{counts.index(-1)} has none; expected one on every rank that has data, or on none"
                )
            self.samples_seen = whole_if_possible(self.samples_seen + sum(max(each, 0) for each in counts))
            total = sum(map(abs, counts))  # with no counts, ranks weigh the same
            self.finished, self.skipped = total == 0, any(overflows)
            if self.finished or self.skipped:
                self.grad_norm = torch.tensor(math.inf if self.skipped else 0.0, device="cpu")
                return None
            gradients.match(fingerprints)
            weight = abs(counts[self._transport.rank]) / total
            gradients.sum_(weight and weight / guard.scale, wires, residuals)
        return GradientChecks(max_norm=None if min(in_use) < 0 else min(in_use))

    def _update(
        self, parameters: list[Tensor], max_norm: float | None, clip_value: float | None = None
    ) -> None:
        """The inner optimizer's step, unless the gradients are not finite."""
        norm, self.grad_norm = measure(self._name, parameters, 2.0, max_norm if clip_value is None else None)
        self.skipped = not norm.isfinite()
        if self.skipped:
            return
        if clip_value is not None:
            clip_grad_value_(parameters, clip_value)
            if max_norm is not None:
                measure(self._name, parameters, 2.0, max_norm)
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, plus this rank's under "stepkit". It does not communicate."""
        rank, world_size = self._transport.position
        own = {
            "version": _STATE_VERSION,
            "rank": rank,
            "world_size": world_size,
            "samples_seen": self.samples_seen,
            "skipped": self.skipped,
            "finished": self.finished,
            **self._own_state(),
        }
        return keyed_by_rank(self.optimizer.state_dict(), own, rank, self._ranks_differ, self._own_weights())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """A plain optimizer's state resets stepkit's part. A refused state changes nothing."""
        caller = f"{self._name}.load_state_dict"
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"{caller}: state is of type {type(state_dict).__name__}; expected a dict")
        try:
            inner, weights = in_file_layout(state_dict, self._transport.rank)
            is_plain, own = OWN_KEY not in inner, inner.pop(OWN_KEY, {})
            attributes = {} if is_plain else self._restored_counts(caller, own)
            attributes.update(self._restored(caller, own, weights))
            is_by_name = any(isinstance(p, str) for group in inner["param_groups"] for p in group["params"])
        except (AttributeError, IndexError, KeyError, OverflowError, TypeError) as error:
            if str(error).startswith(caller):
                raise
            raise ValueError(f"{caller}: the state is damaged, or not from state_dict(): {error!r}") from None
        if is_plain and is_by_name:
            warnings.warn(
                f"{caller}: the checkpoint has no part of stepkit's, so residuals and block momentum start "
                "again. flatten_optimizer_state_dict=True leaves that part out",
                stacklevel=2,
            )
        self.optimizer.load_state_dict(inner)
        vars(self).update(attributes)

    def _restored_counts(self, caller: str, own: Any) -> dict[str, Any]:
        require_state(caller, own, _STATE_VERSION, ("samples_seen", "skipped", "finished"), self._name)
        flags = {name: own[name] for name in ("skipped", "finished")}
        if any(flag not in (True, False) for flag in flags.values()):
            raise ValueError(f"{caller}: the state is damaged: it has {flags}; expected True or False")
        if "quantizer" not in own and "block" not in own:
            raise ValueError(f"{caller}: the state is damaged: it has neither 'quantizer' nor 'block'")
        seen = whole_if_possible(finite_amount(caller, "samples_seen", own["samples_seen"]))
        return {"samples_seen": seen, **{name: bool(flag) for name, flag in flags.items()}}

    def _own_weights(self) -> dict[int, Tensor]:
        """By parameter index, those that differ between the ranks now."""
        return {}

    def _own_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restored(self, caller: str, own: Mapping[str, Any], weights: Mapping[int, Tensor]) -> dict[str, Any]:
        """The attributes to set. `own` is empty for a plain optimizer's state."""
        raise NotImplementedError

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{self._name} belongs to its process, and cannot be pickled; save its state_dict()")


def _checked(caller: str, optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
        raise TypeError(
            f"{caller}: optimizer is of type {type(optimizer).__name__}; expected a torch.optim.Optimizer "
            "for one process"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise TypeError(
            f"{caller}: {type(optimizer).__name__} evaluates the loss several times in a step, which is not "
            "supported. Call all_reduce_grads and mean_metrics in its closure instead"
        )
    return optimizer
