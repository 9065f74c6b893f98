"""An optimizer that averages gradients over the ranks at every step."""

import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._arguments import at_least_zero, real_number
from ...distributed._arrays import DTYPES_BY_NAME
from ...distributed._quantized import WIDTHS, checked_bits, checked_damping
from ...distributed._residuals import Residuals
from .._gradients.guard import GradientChecks
from .distributed_optimizer import FULL_PRECISION, DistributedOptimizer

_HALF_PRECISION = dict.fromkeys(("float16", "float32", "float64"), DTYPES_BY_NAME["bfloat16"])
_LONGEST_SETTING = 4
# A residual of 1 or 2 bits delays the gradient by a few steps. Above this momentum the two delays add up to
# slower training, unless half of the residual is dropped. docs/performance.md has the losses.
_MOST_UNDAMPED_MOMENTUM, _DAMPING = 0.5, 0.5


class DataParallelOptimizer(DistributedOptimizer):
    """Steps `optimizer` with the mean of the ranks' gradients, weighted by their samples.

    The weights start as rank 0's, and stay the same on every rank, bit for bit. `bits` is 32, 16 (bfloat16),
    or 8, 4, 2 or 1 with error feedback, of which `damping` drops a share: by default one that suits the
    optimizer's momentum, or a loaded run's. Until `distributed_after` samples have been seen `bits` is 32.
    The mean is limited to `clip_value` and then to `max_norm`. If it is not finite, every rank skips the
    step.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        bits: int = 32,
        damping: float | None = None,
        distributed_after: float = 0,
        max_norm: float | None = None,
        clip_value: float | None = None,
        group: Any = None,
    ) -> None:
        with self._wrapping(optimizer, distributed_after, group) as settings:
            self._bits = checked_bits(self._name, bits, (*WIDTHS, 16, 32))
            self._max_norm, self._clip_value = (
                None if limit is None else at_least_zero(self._name, argument, limit)
                for argument, limit in (("max_norm", max_norm), ("clip_value", clip_value))
            )
            settings.update(bits=self._bits, max_norm=self._max_norm, clip_value=self._clip_value)
            self._given_damping = None if damping is None else checked_damping(self._name, damping)
            settings["damping"] = self._given_damping
            settings["the optimizer"] = type(optimizer).__name__
        self._residuals = Residuals(self._bits, self._first_damping()) if self._bits in WIDTHS else None

    @property
    def damping(self) -> float:
        """The share of each residual that is dropped. It is 0 at 16 and 32 bits, which keep none."""
        return self._residuals.damping if self._residuals else 0.0

    def _first_damping(self) -> float:
        if self._given_damping is not None:
            return self._given_damping
        is_delayed = self._bits <= 2 and max(map(_momentum, self.param_groups)) > _MOST_UNDAMPED_MOMENTUM
        return _DAMPING if is_delayed else 0.0

    def _step(self, parameters: list[Tensor], samples: Any, guard: GradientChecks) -> None:
        wires = _HALF_PRECISION if self._bits == 16 and not self._warms_up else FULL_PRECISION
        residuals = None if self._warms_up else self._sized_residuals(parameters)
        settings = {**self._hyperparameters(), "damping": self.damping}
        if agreed := self._average(parameters, samples, guard, settings, wires, residuals):
            limits = [limit for limit in (self._max_norm, agreed.max_norm) if limit is not None]
            self._update(parameters, min(limits, default=None), self._clip_value)

    def _hyperparameters(self) -> dict[str, object]:
        return {
            f"{'the learning rate (lr)' if name == 'lr' else name} of group {index}": found
            for index, group in enumerate(self.param_groups)
            for name in sorted(group)
            if name != "params" and (found := _as_numbers(group[name])) is not None
        }

    def _sized_residuals(self, parameters: list[Tensor]) -> Residuals | None:
        if self._residuals:
            self._residuals.extend([p.numel() for p in parameters[len(self._residuals.entries) :]])
        return self._residuals

    def _own_state(self) -> dict[str, Any]:
        quantizer = self._residuals and self._residuals.state(self._transport.position)
        return {"quantizer": quantizer, "damping": self.damping}

    def _restored(self, caller: str, own: Mapping[str, Any], weights: Mapping[int, Tensor]) -> dict[str, Any]:
        saved, residuals = own.get("quantizer"), self._sized_residuals(self._parameters())
        if "block" in own or (saved and not residuals):
            warnings.warn(
                f"{caller}: the state is from another kind of exchange, so its "
                f"{'residuals are' if saved else 'block momentum is'} left out",
                stacklevel=3,
            )
        if not residuals:
            return {}
        if not saved:
            return {"_residuals": Residuals(self._bits, residuals.damping)}
        restored = residuals.restored(caller, saved, self._transport.position)
        if self._given_damping is None and saved["bits"] == self._bits:
            # A state without the key is from a release whose default was 0.
            restored.damping = checked_damping(caller, own.get("damping", 0.0))
        return {"_residuals": restored}


def _momentum(group: Mapping[str, Any]) -> float:
    """Under any of the names that optimizers have for it."""
    found = (_as_numbers(group.get(name)) for name in ("betas", "beta1", "momentum"))
    firsts = (each[0] if isinstance(each, list) and each else each for each in found)
    return max((each for each in firsts if isinstance(each, float)), default=0.0)


def _as_numbers(value: Any) -> object:
    """A number of any type as a float, and a pair of them, such as `betas`, as a list. Otherwise None."""
    if isinstance(value, tuple | list):
        return [_as_numbers(item) for item in value] if len(value) <= _LONGEST_SETTING else None
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return real_number("DataParallelOptimizer", "a setting", value) if is_number else None
