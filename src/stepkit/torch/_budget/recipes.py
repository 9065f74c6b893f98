"""Runs one recorded call again. The tape writes the recipes: see csrc/torch/recipes.h."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ... import _core
from ..._frameworks.torch import inference_mode
from .._compat import private
from .._compat.settings import kernel_settings


class Input(NamedTuple):
    """In a recipe's arguments, stands for one of its inputs."""

    place: int


class Statistic:
    """In a recipe's arguments, a copy of a running statistic. Each replay updates a copy of that."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.clone()

    def __repr__(self) -> str:
        return f"Statistic({self.tensor.dtype})"


class Pin:
    """Keeps a value that replays start from: in the engine's care if it has a handle, or else where it is."""

    __slots__ = ("__weakref__", "handle", "tensor", "version")

    def __init__(self, tensor: Tensor, handle: _core.SwapHandle | None) -> None:
        self.handle, self.tensor, self.version = handle, tensor.detach(), private.version_of(tensor)
        if handle:
            private.set_data(self.tensor, tensor.new_empty(0))  # which leaves only the version counter

    def has_changed(self) -> bool:
        return bool(private.version_of(self.tensor) != self.version)


class _Writable(torch.autograd.Function):
    """Makes a tensor require gradients without being a leaf, which could not be written in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


class _Enough(Exception):
    """Stops a call once it has saved what is wanted."""


def generator_of(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def _filled(template: Any, tensors: list[Tensor]) -> Any:
    kind = type(template)
    if kind is Input:
        return tensors[template.place]
    if kind is tuple or kind is list:
        return kind([_filled(item, tensors) for item in template])
    return template.tensor.clone() if kind is Statistic else template


def _tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, (tuple, list)):
        for item in result:
            yield from _tensors_in(item)


class Replayer:
    """A context to replay in. Calls run with gradients, as they first did, since that picks kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._settings = device, kernel_settings(device.type)

    def __enter__(self) -> "Replayer":
        with contextlib.ExitStack() as stack:
            stack.enter_context(private.without_modes())
            stack.enter_context(private.outside_transforms())
            if torch.is_inference_mode_enabled():
                stack.enter_context(inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, lambda packed: packed))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            self._found = self._now = tuple([setting.read() for setting in self._settings])
            self._changes = stack.enter_context(contextlib.ExitStack())
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def _use_settings(self, wanted: tuple[Any, ...]) -> None:
        if wanted != self._now:
            self._changes.close()
            for setting, new, old in zip(self._settings, wanted, self._found, strict=True):
                if new != old:
                    self._changes.enter_context(setting.change(new))
            self._now = wanted

    def _pack(self, tensor: Tensor) -> None:
        self._saves += 1
        self._on_save(self._saves - 1, tensor)
        if self._saves - 1 == self._last:
            raise _Enough

    def run(
        self,
        recipe: _core.Recipe,
        inputs: Sequence[tuple[UntypedStorage, Any]],
        on_save: Callable[[int, Tensor], object],
        last_save: int | None = None,
    ) -> dict[int, Tensor]:
        """Takes each input's storage and layout. Returns the results by position, none if it stops early."""
        tensors: list[Tensor] = []
        for storage, (dtype, requires_grad, *layout) in inputs:
            tensor = torch.empty(0, dtype=dtype, device=self._device).set_(storage, *layout)
            if requires_grad and recipe.is_in_place and not tensors:
                _Writable.apply(tensor, tensor.new_empty(0, requires_grad=True))  # type: ignore[no-untyped-call]
            elif requires_grad:
                tensor.requires_grad_()
            tensors.append(tensor)
        args = _filled(recipe.args, tensors)
        kwargs = {name: _filled(template, tensors) for name, template in recipe.kwargs.items()}
        self._use_settings(recipe.settings)
        self._saves, self._last, self._on_save = 0, last_save, on_save
        generator = None if recipe.generator_state is None else generator_of(self._device)
        state = generator.get_state() if generator else None
        try:
            if generator:
                generator.set_state(recipe.generator_state)
            results = dict(enumerate(_tensors_in(recipe.function(*args, **kwargs))))
        except _Enough:
            return {}
        finally:
            del self._on_save
            if generator and state is not None:
                generator.set_state(state)
        return results | {-1: tensors[0]} if recipe.is_in_place else results
