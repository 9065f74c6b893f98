"""What the native replayer needs of PyTorch and of Python. See csrc/torch/replayer.h."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._frameworks.torch import inference_mode
from .._compat import private
from .._compat.settings import changed, kernel_settings
from .masks import KnownMask, OwnGenerator


class ReplayError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"MemoryBudget: a tensor that backward needs could not be recomputed, because {cause}. Drop this "
            "step's gradients and run it again; the calls involved will be kept or swapped. recompute=False "
            "avoids all replays"
        )

    def __reduce__(self) -> tuple[type[RuntimeError], tuple[object, ...]]:
        return RuntimeError, self.args


class Input(NamedTuple):
    """In a recipe's arguments, stands for one of its inputs."""

    place: int


class Statistic:
    """In a recipe's arguments, a snapshot of a running statistic. Each replay updates a copy of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.clone()

    def __repr__(self) -> str:
        return f"Statistic({self.tensor.dtype})"


class _Writable(torch.autograd.Function):
    """Makes a tensor require gradients as a non-leaf. A leaf that did could not be written in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


class ReplayParts:
    error_type, input_type, statistic_type = ReplayError, Input, Statistic
    known_mask, own_generator = KnownMask, OwnGenerator
    with_dispatch_modes = staticmethod(private.with_dispatch_modes)
    is_grad_enabled = torch.is_grad_enabled
    is_autocast_cache_enabled = torch.is_autocast_cache_enabled
    set_autocast_cache_enabled = torch.set_autocast_cache_enabled

    def __init__(self, device: torch.device) -> None:
        self._device, settings = device, kernel_settings(device.type)
        self.change_settings = functools.partial(changed, settings)
        self.setting_getters: tuple[Callable[[], object], ...] = tuple(each.read for each in settings)
        self.set_grad_enabled = private.set_grad_enabled
        self.push_hooks, self.pop_hooks = private.push_hooks, private.pop_hooks
        self.push_dispatch_mode, self.pop_dispatch_mode = (
            private.push_dispatch_mode,
            private.pop_dispatch_mode,
        )

    def empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(0, dtype=dtype, device=self._device)

    def generator(self) -> torch.Generator:
        is_on_cpu = self._device.type == "cpu"
        return torch.default_generator if is_on_cpu else torch.cuda.default_generators[self._device.index]

    @staticmethod
    def make_writable(tensor: Tensor) -> None:
        _Writable.apply(tensor, tensor.new_empty(0, requires_grad=True))  # type: ignore[no-untyped-call]

    @staticmethod
    def is_autograd_unusual() -> bool:
        return (
            private.is_in_transform() or torch.is_inference_mode_enabled() or not private.are_hooks_enabled()
        )

    @staticmethod
    @contextlib.contextmanager
    def usual_autograd() -> Iterator[None]:
        with private.outside_transforms(), inference_mode(False):
            yield
