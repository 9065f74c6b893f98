"""Calls that leave a part of their result unwritten. A replay could not repeat what that memory held."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import private


def _is_filled_by_pytorch() -> bool:
    """Whether PyTorch fills new memory with NaN or the largest integer, which the program may rely on."""
    is_on: bool = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    return is_on and torch.are_deterministic_algorithms_enabled()


@functools.cache
def zeroing_unwritten(function: Any, *, is_on_gpu: bool) -> Callable[..., Tensor]:
    """Returns the function with zeros for what it leaves unwritten, so that a replay repeats every byte."""

    def empty(*args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = function(*args, **kwargs)
        if private.has_storage(result) and not result.is_meta and not _is_filled_by_pytorch():
            result.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return result

    def grouped_product(*args: Any, **kwargs: Any) -> Tensor:
        """Zeroes the rows or columns after the last group, which the product skips."""
        result: Tensor = function(*args, **kwargs)
        ends = args[2] if len(args) > 2 else kwargs.get("offs")
        if result.ndim == 2 and ends is not None and len(ends) and not _is_filled_by_pytorch():
            left: Any = args[0] if args else kwargs.get("input", kwargs.get("self"))
            rows = result.data if left.ndim == 2 else result.data.t()
            if is_on_gpu:  # reading the greatest end would wait for the GPU
                rows.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= ends.max(), 0)
            else:
                rows[int(ends.max()) :].zero_()
        return result

    return functools.wraps(function)(empty if "empty" in function.__name__ else grouped_product)
