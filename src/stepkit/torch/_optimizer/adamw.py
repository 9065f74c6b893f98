"""An optimizer whose step reads the gradients once for their norm, and then does all the rest in one pass."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..._arguments import at_least_zero, finite_amount, real_number
from ..._frameworks.torch import inference_mode
from ..._interrupts import uninterrupted
from .._compat import private, sharding
from .._gradients.clipping import measure
from .._gradients.ema import EMA
from .._gradients.guard import FusedGuarding, StepChecks, dropping_scale_on_error, only_creates_state
from .._gradients.parameters import distinct, parameters_of, warn_of_gradients
from . import edits, kernel, state

Group = dict[str, Any]
_VERSION_KEY, _VERSION = "stepkit_adamw_version", 1
_WEIGHT_TYPES = torch.float32, torch.bfloat16, torch.float16
_living: "weakref.WeakSet[AdamW]" = weakref.WeakSet()  # to find those that share an EMA


@dataclass
class _LastStep:
    """An object of its own, because a budget takes the step on a shallow copy of the optimizer."""

    norm: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu"))
    was_taken: Tensor | bool = True


@dataclass
class _Checked:
    """One parameter's loaded state. In a dict, PyTorch would cast it to the parameter's type."""

    entries: dict[str, Any]


class AdamW(FusedGuarding):
    """`torch.optim.AdamW`, which also clips to `max_norm`, moves `ema`'s averages and skips non-finite steps.

    The gradients are not written. A bfloat16 or float16 weight gets an 8-bit correction, so that small
    updates add up. With `state_bits=8`, here or in a group, each moment takes a byte. On a GPU a step never
    waits, unless it has `amsgrad`. `foreach`, `capturable` and `fused` change nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_norm: float | None = None,
        ema: EMA | None = None,
        state_bits: int = 32,
    ) -> None:
        if ema is not None and not isinstance(ema, EMA):
            raise TypeError(f"AdamW: ema is of type {type(ema).__name__}; expected a stepkit.torch.EMA")
        self.max_norm = None if max_norm is None else at_least_zero("AdamW", "max_norm", max_norm)
        self.ema, self._state_bits, self._last = ema, _width("AdamW", state_bits), _LastStep()
        # torch.distributed.checkpoint refuses a stored state that lacks any of a group's keys. So a group
        # has these only if they are switched on.
        options = {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            **{name: True for name, is_on in options.items() if is_on},
            _VERSION_KEY: _VERSION,
        }
        self._check_new_group(defaults)
        super().__init__(params, defaults)
        self._introduce()

    def _introduce(self) -> None:
        private.enable_amp_hooks(AdamW, for_scaler_only=True)
        _living.add(self)

    @property
    def state_bits(self) -> int:
        """Of each moment, in the groups that have no `state_bits` of their own: 32 or 8."""
        return self._state_bits

    @property
    def grad_norm(self) -> Tensor:
        """The last step's, after unscaling and before clipping."""
        return self._last.norm

    @property
    def skipped(self) -> bool:
        """Whether the last step was skipped, because its gradients were not finite. It waits for a GPU."""
        return not self._last.was_taken

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_new_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _check_new_group(self, group: Group) -> None:
        if not _is_on_gpu(rate := _settings("AdamW", group, self._state_bits).rate):
            finite_amount("AdamW", "lr", rate)
        for name in "max_norm", "ema":
            if group.get(name) is not None:
                raise ValueError(
                    f"AdamW: a parameter group has {name}, but that is one setting for all parameters; "
                    "pass it to an AdamW that has them all"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale, clip, update and average. A `closure` is called first, and its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        _step_untraced(self) if torch.compiler.is_compiling() else self._step()
        return loss

    def _step(self) -> None:
        with dropping_scale_on_error(self):
            self._check_and_update()

    def _check_and_update(self) -> None:
        caller = "AdamW.step"
        parameters = distinct(caller, [p for p in parameters_of(self) if p.grad is not None])
        if not parameters:
            warn_of_gradients(caller, parameters_of(self), stacklevel=5)
        self._require_supported(caller, parameters)
        checked = {id(group): _settings(caller, group, self._state_bits) for group in self.param_groups}
        with inference_mode(False), torch.no_grad():
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
            if is_capturing and any(p.is_cuda and not self.state.get(p) for p in parameters):
                raise RuntimeError(
                    f"{caller}: a graph would reset the state at each replay; take one step first"
                )
            if only_creates_state(self):
                for group in self.param_groups:
                    for p in group["params"]:
                        if p.grad is not None:
                            self.state[p] = self._prepared(caller, p, group)
                return
            last, factor = self._measure(caller, parameters)
            # Where asking costs no wait, a skipped step does not even make its state.
            if not factor.is_cpu or last.was_taken or all(map(self.state.get, parameters)):
                self._update(caller, factor, last.was_taken, checked)
            self._last = last

    def _prepared(self, caller: str, p: Tensor, group: Group) -> dict[str, Any]:
        bits, amsgrad = state_bits_of(group, self._state_bits), bool(group.get("amsgrad"))
        own = edits.prepared(caller, p, self.state.get(p), bits, amsgrad=amsgrad)
        edits.finish(p, own, bits)
        return own

    def _require_supported(self, caller: str, parameters: list[Tensor]) -> None:
        for p in parameters:
            grad: Any = p.grad
            if grad.layout is not torch.strided or p.layout is not torch.strided:
                fault = (
                    "has a sparse gradient; expected a dense one. torch.optim.SparseAdam takes sparse ones"
                )
            elif (dtype := p.dtype) not in _WEIGHT_TYPES:
                fault = f"is {dtype}; expected float32, bfloat16 or float16"
            elif grad.dtype is not dtype and grad.dtype is not torch.float32:
                fault = f"is {dtype}, but its gradient is {grad.dtype}; expected the same type, or float32"
            elif not (p.is_cpu or p.is_cuda):
                fault = f"is on {p.device}; expected the CPU or a CUDA device"
            elif not p.is_contiguous() and any(
                n > 1 and not s for n, s in zip(p.shape, p.stride(), strict=True)
            ):
                fault = "is an expanded view; expected each element to have its own memory"
            else:
                continue
            raise TypeError(f"{caller}: {self._place_of(p)} {fault}")

    def _place_of(self, parameter: Tensor) -> str:
        return next(
            group["param_names"][index] if "param_names" in group else f"parameter {index} of group {number}"
            for number, group in enumerate(self.param_groups)
            for index, p in enumerate(group["params"])
            if p is parameter
        )

    def _measure(self, caller: str, parameters: list[Tensor]) -> tuple[_LastStep, Tensor]:
        """Also returns the factor that unscales and clips the gradients, which is NaN to skip the step."""
        checks = self._checks or StepChecks()
        # GradScaler.step sets these two. A wrapper, such as Accelerate's, may call it inside guarded_step.
        if checks.scale is None:
            checks = checks._replace(scale=getattr(self, "grad_scale", None))
        if isinstance(found_inf := getattr(self, "found_inf", None), Tensor):
            checks = checks._replace(overflows=[*checks.overflows, found_inf])
        own_limit = None if self.max_norm is None else at_least_zero(caller, "max_norm", self.max_norm)
        limit = min((each for each in (own_limit, checks.max_norm) if each is not None), default=math.inf)
        ranks = checks.group
        if ranks is None and limit == math.inf and sharding.is_distributed():
            ranks = sharding.fsdp1_group(parameters_of(self))  # whose ranks have to skip together
        norm = measure(caller, parameters, 2.0, None, None, ranks, checks.overflows)[0].double()
        factor = torch.ones_like(norm)
        if checks.scale is not None:
            factor /= checks.scale.to(norm.device).reshape(())
            norm = norm * factor
        if limit < math.inf:
            factor *= (limit / (norm + 1e-6)).clamp(max=1)
        is_finite = norm.isfinite()
        for flag in checks.overflows:
            is_finite &= sharding.local(flag).to(norm.device).reshape(()) == 0
        return _LastStep(norm.float(), is_finite), factor.where(is_finite, math.nan)

    def _slices(self) -> Iterable[list[Group]]:
        """The groups, in the parts that are updated at once. A budget cuts them, to make room in between."""
        in_slices = getattr(self.param_groups, "in_slices", None)
        return ([part] for part in in_slices()) if in_slices else [self.param_groups]

    def _averaging(
        self, caller: str, goes_ahead: Tensor, steps: int = 1
    ) -> contextlib.AbstractContextManager[tuple[dict[int, Tensor], Tensor]]:
        if (ema := self.ema) is None:
            return contextlib.nullcontext(({}, torch.zeros_like(goes_ahead, dtype=torch.float64)))
        sharing = [each for each in _living if each.ema is ema and each is not self]
        others = [p for each in sharing for p in parameters_of(each)]
        return ema._fused_update(caller, goes_ahead, parameters_of(self), others, steps)

    @uninterrupted
    def _update(
        self, caller: str, factor: Tensor, goes_ahead: Any, checked: dict[int, kernel.Settings]
    ) -> None:
        """`checked` has the settings of the groups, by their id."""
        with self._averaging(caller, goes_ahead) as (averages, weight):
            seen: set[int] = set()
            for groups in self._slices():
                work = kernel.Work(caller, (factor, weight), self.state, averages, self._place_of)
                for group in groups:
                    settings = checked.get(id(group)) or _settings(caller, group, self._state_bits)
                    for p in group["params"]:
                        if p.grad is not None and id(p) not in seen:
                            seen.add(id(p))
                            work.add(p, settings)
                work.run()

    def state_dict(self) -> dict[str, Any]:
        """Each state is in the format of its group's width, also after a program has read or edited it."""
        for group in self.param_groups:
            for p in group["params"]:
                own, bits = self.state.get(p), state_bits_of(group, self._state_bits)
                if own and not edits.is_whole(p, own, bits):
                    # A state that no longer fits its weight is saved as it is, and the next step reports it.
                    with contextlib.suppress(ValueError), inference_mode(False), torch.no_grad():
                        self.state[p] = self._prepared("AdamW.state_dict", p, group)
        with self.register_state_dict_post_hook(lambda _, saved: edits.as_plain_dicts(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes our state at either width, or `torch.optim.AdamW`'s. A refused one changes nothing."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"AdamW.load_state_dict: state is of type {type(state_dict).__name__}; expected a dict"
            )
        # As the last hook, it sees what the others have made of the state.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._checked(saved)):
            super().load_state_dict(dict(state_dict))

    def _checked(self, saved: dict[str, Any]) -> dict[str, Any]:
        caller = "AdamW.load_state_dict"
        try:
            groups = [{**self.defaults, **group} for group in saved["param_groups"]]
            found, needed = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
            if found != needed:
                raise ValueError(f"{caller}: the state's groups have {found} parameters; expected {needed}")
            states = {}
            for theirs, ours, given in zip(groups, self.param_groups, saved["param_groups"], strict=True):
                if theirs[_VERSION_KEY] != _VERSION:
                    raise ValueError(
                        f"{caller}: the state has format version {theirs[_VERSION_KEY]!r}, but this stepkit "
                        f"reads version {_VERSION}; upgrade stepkit"
                    )
                _settings(caller, given, self._state_bits)
                theirs.pop("state_bits", None)  # the width is this optimizer's, whatever was saved
                theirs.update({"state_bits": ours["state_bits"]} if "state_bits" in ours else {})
                bits = state_bits_of(theirs, self._state_bits)
                for key, p in zip(theirs["params"], ours["params"], strict=True):
                    if own := saved["state"].get(key):
                        where = f"{caller}: the state of parameter {key}"
                        with inference_mode(False), torch.no_grad():
                            states[key] = _Checked(state.restored(where, own, p, bits))
        except (AttributeError, KeyError, TypeError) as error:
            if str(error).startswith(caller):
                raise
            raise ValueError(f"{caller}: the state is damaged, or not from an AdamW: {error!r}") from None
        return {"state": states, "param_groups": groups}

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "max_norm": self.max_norm,
            "ema": self.ema,
            "_state_bits": self._state_bits,
        }

    def __setstate__(self, given: dict[str, Any]) -> None:
        for p, own in given["state"].items():
            given["state"][p] = edits.editable(own.entries if isinstance(own, _Checked) else own)
        super().__setstate__(given)
        vars(self).setdefault("_last", _LastStep())
        self._introduce()


_step_untraced = private.untraced(AdamW._step)


def _is_on_gpu(rate: object) -> bool:
    """Reading such a rate would wait."""
    return isinstance(rate, Tensor) and rate.is_cuda and rate.numel() == 1


def _width(caller: str, bits: object) -> int:
    if isinstance(bits, bool) or bits not in (32, 8):
        raise ValueError(f"{caller}: state_bits is {bits!r}; expected 32 or 8")
    return 8 if bits == 8 else 32


def state_bits_of(group: Mapping[str, Any], default: int) -> int:
    """PyTorch computes amsgrad's update, and takes only float moments."""
    bits = _width("AdamW", group.get("state_bits", default))
    return 32 if group.get("amsgrad") else bits


def _settings(caller: str, group: Mapping[str, Any], default_bits: int) -> kernel.Settings:
    if group.get("differentiable"):
        raise ValueError(
            f"{caller}: differentiable is set, but autograd cannot record this update; use torch.optim.AdamW"
        )
    decay = finite_amount(caller, "weight_decay", group["weight_decay"])
    if decay and group.get("decoupled_weight_decay") is False:
        raise ValueError(f"{caller}: these are settings of Adam, whose weight_decay is not AdamW's")
    rate, betas = group["lr"], group["betas"]
    # PyTorch's schedulers can end a little below zero.
    if not _is_on_gpu(rate) and not math.isfinite(real_number(caller, "lr", rate)):
        raise ValueError(f"{caller}: lr is {float(rate)}; expected a finite number")
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"{caller}: betas is {betas!r}; expected two numbers")
    first, second = (real_number(caller, "betas", beta) for beta in betas)
    if not (0 <= first < 1 and 0 <= second < 1):
        raise ValueError(f"{caller}: betas is {betas!r}; expected each to be at least 0, and below 1")
    eps, bits = finite_amount(caller, "eps", group["eps"]), state_bits_of(group, default_bits)
    amsgrad, maximize = bool(group.get("amsgrad")), bool(group.get("maximize"))
    return kernel.Settings(rate, first, second, eps, decay, bits, amsgrad, maximize)


def is_fused(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    """A fused update makes no temporaries."""
    if isinstance(optimizer, AdamW):
        return not (group.get("amsgrad") or group.get("maximize"))
    return bool(group.get("fused"))
