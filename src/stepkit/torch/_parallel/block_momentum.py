"""Blockwise model-update filtering (Chen and Huo, 2016): ranks train alone, and merge now and then."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _core, _kernels
from ..._arguments import finite_amount, real_number, whole_if_possible
from ...distributed._agreement import Agreement
from ...distributed._arrays import Listed
from ...distributed._buckets import broadcast_in_buckets, sum_in_buckets
from .._gradients.ema import offer_shared_weights
from .._gradients.guard import GradientChecks
from .._gradients.parameters import WIDER, gradient_values, without_overlap
from .._gradients.weights import write_weights
from .adamw_parts import (
    average_after,
    exact_weight,
    is_corrected,
    round_and_correct,
    share_averages,
    without_averaging,
)
from .block_state import Block, OwnWeights, read_block, read_tensors
from .distributed_optimizer import FULL_PRECISION, DistributedOptimizer

_MOMENTUM_NAMES = ("momentum_buffer", "exp_avg", "exp_avg_codes")


class BlockMomentumOptimizer(DistributedOptimizer):
    """Each rank steps `optimizer` alone for a block of about `block_size` samples, counted over all ranks.

    The ranks then sum their weight changes, and all take one step along that sum from where the block
    began, with momentum `block_momentum` (by default 1 - 1 / ranks) and rate `block_lr`. `reset_momentum`
    then zeroes the inner optimizer's. For `distributed_after` samples, gradients are averaged at every step.
    """

    _ranks_differ = True
    _loaded_weights: OwnWeights | None = None

    def __init__(
        self,
        optimizer: Optimizer,
        block_size: float,
        *,
        block_momentum: float | None = None,
        block_lr: float = 1.0,
        nesterov: bool = True,
        reset_momentum: bool = True,
        distributed_after: float = 0,
        group: Any = None,
    ) -> None:
        with self._wrapping(optimizer, distributed_after, group) as settings:
            caller = self._name
            momentum = 1 - 1 / self._transport.size if block_momentum is None else block_momentum
            self._momentum = real_number(caller, "block_momentum", momentum)
            if not 0 <= self._momentum < 1:
                raise ValueError(f"{caller}: block_momentum is {momentum}; expected at least 0, and below 1")
            self._size = whole_if_possible(finite_amount(caller, "block_size", block_size, above_zero=True))
            self._rate = finite_amount(caller, "block_lr", block_lr, above_zero=True)
            self._nesterov, self._resets = bool(nesterov), bool(reset_momentum)
            settings.update(block_size=self._size, block_momentum=self._momentum, block_lr=self._rate)
            settings.update(nesterov=self._nesterov, reset_momentum=self._resets)
        self._block = Block()
        # By parameter index: the weights at the block's start, and the block momentum.
        self._starts: dict[int, Tensor] = {}
        self._velocities: dict[int, Tensor] = {}
        self._track(parameters := self._parameters(), _trainable(parameters))

    def _track(self, parameters: list[Tensor], keys: list[int]) -> None:
        for key in keys:
            if key not in self._starts:
                parameter = parameters[key]
                self._starts[key] = exact_weight(self.optimizer, parameter).clone()
                self._velocities[key] = torch.zeros_like(parameter, dtype=WIDER.get(parameter.dtype))

    def _step(self, parameters: list[Tensor], samples: Any, guard: GradientChecks) -> None:
        self._settle_weights()
        if self._warms_up:
            if agreed := self._average(parameters, samples, guard, {}, FULL_PRECISION):
                self._update(parameters, agreed.max_norm)
            return
        block = self._block
        if block.is_first:
            self._begin(parameters, samples)
            block.is_first = False
        count = self._count(samples, "block_size")
        block.steps += 1
        if count:
            self._track(parameters, keys := _trainable(parameters))
            if keys != block.trained:
                block.trained = sorted({*block.trained, *keys})
            block.samples += count
            block.last_step_with_data = block.steps
            self._local_step(parameters, guard)
        else:
            self.grad_norm = torch.zeros((), device="cpu")
        if block.steps >= block.length:
            self._merge(parameters)
        else:
            offer_shared_weights(parameters, self._starts)

    def _begin(self, parameters: list[Tensor], samples: Any) -> None:
        """Starts the first block. Weights that all ranks loaded after wrapping do not count as an update."""
        with Agreement(f"{self._name}.step", self._transport) as terms:
            self._count(samples, "block_size")
            terms.settings["samples_seen"] = self.samples_seen
            terms.arrays = Listed(self._name, "parameters", parameters)
        keys = self._on_any_rank(parameters, [*self._starts, *_trainable(parameters)])
        self._track(parameters, keys)
        weights = [exact_weight(self.optimizer, parameters[key]) for key in keys]
        copies = Listed(self._name, "trainable parameters", [weight.clone() for weight in weights])
        broadcast_in_buckets(copies, self._transport, 0)
        are_same = self._transport.gather_bytes(bytes([all(map(torch.equal, copies.arrays, weights))]))
        # With per-rank learning rates, the ranks' weights diverge during warm-up.
        if self._distributed_after or all(same == b"\1" for same in are_same):
            self._starts = dict(zip(keys, copies.arrays, strict=True))
            self._write_starts(parameters, keys)
        share_averages(self._name, self.optimizer, parameters, self._transport)

    def _write_starts(self, parameters: list[Tensor], keys: list[int]) -> None:
        values = [round_and_correct(self.optimizer, parameters[key], self._starts[key]) for key in keys]
        write_weights(self._name, [parameters[key].detach() for key in keys], values)

    def _on_any_rank(self, parameters: list[Tensor], keys: list[int]) -> list[int]:
        own = set(keys)
        flags = self._transport.gather_bytes(bytes(key in own for key in range(len(parameters))))
        return [key for key, by_rank in enumerate(zip(*flags, strict=True)) if any(by_rank)]

    def _local_step(self, parameters: list[Tensor], guard: GradientChecks) -> None:
        if guard.overflowed:
            self.skipped, self.grad_norm = True, torch.tensor(math.inf, device="cpu")
            return
        if guard.scale != 1:
            without_overlap(
                lambda: _kernels.scale_(gradient_values(parameters, writable=True), 1 / guard.scale),
                parameters,
            )
        with without_averaging(f"{self._name}.step", self.optimizer):
            self._update(parameters, guard.max_norm)

    def synchronize(self) -> None:
        """End the block now, if it has begun, before validating or saving. Every rank must call this."""
        self._settle_weights()
        if self._block.steps:
            self._merge(self._parameters())
        elif self._block.is_first and self._distributed_after:
            self._begin(self._parameters(), samples=0)

    def _merge(self, parameters: list[Tensor]) -> None:
        block = self._block
        with _core.ExchangeRow():
            with Agreement(f"{self._name}, at the end of a block", self._transport) as terms:
                terms.settings.update({"the number of steps": block.steps, "samples_seen": self.samples_seen})
                terms.arrays = Listed(self._name, "parameters", parameters)
                terms.notes = block.samples, block.last_step_with_data
            total, steps_with_data = sum(terms.all_notes[0]), max(terms.all_notes[1])
            if total:
                self._track(parameters, keys := self._on_any_rank(parameters, block.trained))
                deltas = [self._delta(key, exact_weight(self.optimizer, parameters[key])) for key in keys]
                scale = self._rate * self._transport.size * block.samples / total
                sum_in_buckets(Listed(self._name, "moves", deltas), self._transport, scale, {})
        offer_shared_weights(parameters, {})
        self.finished = steps_with_data < block.steps
        # Steps in which no rank had data say nothing about how many samples a step brings.
        length = max(1, round(self._size * steps_with_data / total)) if total else block.length
        self._block = Block(length, is_first=False)
        if total:
            self.samples_seen = whole_if_possible(self.samples_seen + total)
            self._take_block_step(parameters, keys, deltas, int(steps_with_data))
            for key in self._starts.keys() - keys:  # frozen throughout the block
                del self._starts[key], self._velocities[key]

    def _delta(self, key: int, weight: Tensor) -> Tensor:
        delta = torch.empty_like(self._velocities[key])
        return delta.copy_(self._starts[key]).sub_(weight) if self._block.samples else delta.zero_()

    def _take_block_step(
        self, parameters: list[Tensor], keys: list[int], deltas: list[Tensor], steps: int
    ) -> None:
        starts, velocities = ([tensors[key] for key in keys] for tensors in (self._starts, self._velocities))
        if math.isfinite(largest_move := _kernels.norm(deltas, math.inf)):
            _kernels.lerp_(velocities, deltas, 1 - self._momentum)
            if self._nesterov:
                _kernels.lerp_(deltas, velocities, self._momentum)
            for start, step in zip(starts, deltas if self._nesterov else velocities, strict=True):
                start.sub_(step)
        else:
            self.skipped = True
        self._write_starts(parameters, keys)
        if 0 < largest_move < math.inf:  # or else every step was skipped, or the block is
            average_after(self._name, self.optimizer, steps)
        for own in self.state.values() if self._resets else ():
            for name, value in own.items() if isinstance(own, Mapping) else ():
                if name in _MOMENTUM_NAMES and isinstance(value, Tensor):
                    value.zero_()

    def _settle_weights(self) -> None:
        if self._loaded_weights:
            self._loaded_weights.settle()
            self._loaded_weights = None

    def _own_weights(self) -> dict[int, Tensor]:
        self._settle_weights()
        parameters = self._parameters()
        return {key: parameters[key].detach() for key in self._starts} if self._block.steps else {}

    def _own_state(self) -> dict[str, Any]:
        return {
            "block": dataclasses.asdict(self._block),
            "starts": dict(self._starts),
            "velocities": dict(self._velocities),
        }

    def _restored(self, caller: str, own: Mapping[str, Any], weights: Mapping[int, Tensor]) -> dict[str, Any]:
        parameters = self._parameters()
        if "block" not in own:  # another optimizer's state: proceed as after a warm-up
            if own.get("quantizer"):
                warnings.warn(
                    f"{caller}: the state's residuals are left out, as nothing is quantised", stacklevel=3
                )
            velocities = {key: torch.zeros_like(velocity) for key, velocity in self._velocities.items()}
            return {"_block": Block(), "_velocities": velocities, "_loaded_weights": None}
        starts = read_tensors(
            caller, "starts", own["starts"], parameters, lambda p: is_corrected(self.optimizer, p)
        )
        velocities = read_tensors(caller, "velocities", own["velocities"], parameters, lambda _: True)
        if starts.keys() != velocities.keys():
            raise ValueError(f"{caller}: the state is damaged: its starts and velocities do not pair up")
        block = read_block(caller, own["block"], starts)
        if block.steps and (own["rank"], own["world_size"]) != self._transport.position:
            warnings.warn(
                f"{caller}: the state is that of rank {own['rank']} of {own['world_size']} inside a "
                "block, so the other ranks' part of that block is lost. Call synchronize() before saving",
                stacklevel=3,
            )
        loaded = OwnWeights.unless_live(caller, weights, parameters)
        return {"_block": block, "_starts": starts, "_velocities": velocities, "_loaded_weights": loaded}


def _trainable(parameters: list[Tensor]) -> list[int]:
    return [key for key, p in enumerate(parameters) if p.requires_grad or p.grad is not None]
