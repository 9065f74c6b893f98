"""Finds which rows and columns of a matrix a view has, from the view's strides alone."""

import torch
from torch import Tensor

from .formulas import Applied, Formula, Picked


def formula_of_view(
    base: Formula, base_shape: tuple[int, int], view: Tensor, device: torch.device
) -> tuple[Formula, int] | None:
    """Returns the view's formula and column axis, or None unless exactly one axis moves within a row."""
    count, width = base_shape
    first_row, first_column = divmod(int(view.storage_offset()), width)
    steps = list(zip(view.shape, view.stride(), strict=True))
    within = [axis for axis, (size, stride) in enumerate(steps) if size > 1 and stride % width]
    if len(within) != 1:
        return None
    columns, column_step = steps.pop(within[0])
    if first_column + (columns - 1) * column_step >= width:
        return None
    formula, lead = base, [size for size, _ in steps]
    row_steps = [stride // width for _, stride in steps]
    numbers = torch.empty(count, device="meta").as_strided(lead, row_steps, first_row)
    if numbers.numel() != count or not numbers.is_contiguous():
        numbers = torch.arange(count, device=device).as_strided(lead, row_steps, first_row)
        formula = Picked(formula, numbers.flatten())
    if columns != width:
        part = slice(first_column, first_column + (columns - 1) * column_step + 1, column_step)
        formula = Applied(lambda rows: rows[:, part], (formula,))
    return formula, within[0] - view.ndim


def broadcast(formula: Formula, own: tuple[int, ...], lead: tuple[int, ...], device: torch.device) -> Formula:
    """Broadcasts a formula whose rows are arranged in the shape `own` to the shape `lead`."""
    count = torch.Size(own).numel()
    if count == torch.Size(lead).numel():
        return formula
    return Picked(formula, torch.arange(count, device=device).view(own).expand(lead).flatten())


def in_memory_order(
    formula: Formula, lead: tuple[int, ...], axis: int, like: Tensor | None, device: torch.device
) -> tuple[Formula, list[int]]:
    """Puts the rows in the order that `like` has them in memory. Also returns the order of `lead`'s axes."""
    order = list(range(len(lead)))
    if like is not None:
        strides = list(like.stride())
        del strides[axis]
        if all(stride for size, stride in zip(lead, strides, strict=True) if size > 1):
            order.sort(key=lambda each: -strides[each])
    if not torch.empty(lead, device="meta").permute(order).is_contiguous():
        numbers = torch.arange(torch.Size(lead).numel(), device=device).view(lead)
        formula = Picked(formula, numbers.permute(order).flatten())
    return formula, order


def laid_out(
    formula: Formula,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    axis: int,
    like: Tensor | None,
    device: torch.device,
) -> tuple[Formula, Tensor]:
    """Returns a new tensor's base and layout. Columns are last in `shape`, and at `axis` in the layout."""
    formula, order = in_memory_order(formula, shape[:-1], axis, like, device)
    layout = torch.empty_permuted(shape, [*order, len(order)], dtype=dtype, device="meta")
    return formula, layout.movedim(-1, axis)
