"""The gradient kernels.

`arrays` is one array or an iterable of them: PyTorch, NumPy, CuPy, JAX or any other DLPack producer, on the
CPU or CUDA, with any strides. Every call is checked in full before anything is written.
"""

import numbers
from typing import Any, SupportsFloat

from . import _core, _frameworks

Array = Any
Arrays = Any


def _result(outcome: tuple[Array, bool]) -> Array:
    return _frameworks.named("numpy").scalar(None, 0.0) if outcome[0] is None else outcome[0]


def sqnorm(arrays: Arrays) -> Array:
    """The sum of squares of all elements, as a 0-d float64 array. None entries are skipped."""
    return _result(_core.sqnorm(arrays))


def norm(arrays: Arrays, ord: SupportsFloat = 2.0) -> Array:
    """The norm of all elements taken as one vector, as a 0-d float64 array. `ord` is above 0, or inf."""
    return _result(_core.norm("norm", "arrays", arrays, ord))


def scale_(arrays: Arrays, factor: SupportsFloat | Array) -> None:
    """Multiply in place by a number, or by a 0-d array, which is read on its device."""
    # The latest NumPy's scalars look like arrays, and may be integers.
    _core.scale(arrays, float(factor) if isinstance(factor, numbers.Real) else factor)


def clip_(arrays: Arrays, max_norm: SupportsFloat, ord: SupportsFloat = 2.0) -> Array:
    """Scale in place so that the norm is at most `max_norm`, and return the norm from before.

    Nothing changes if the norm is NaN or infinite.
    """
    return _result(_core.clip("clip_", "arrays", arrays, max_norm, ord))


def clamp_(arrays: Arrays, limit: SupportsFloat) -> None:
    """Limit each element in place to [-limit, limit]. NaN stays NaN."""
    _core.clamp("clamp_", "arrays", arrays, limit)


def lerp_(targets: Arrays, sources: Arrays, weight: SupportsFloat) -> None:
    """`targets += weight * (sources - targets)`, pair by pair. Shapes must match; dtypes may differ."""
    _core.lerp("lerp_", targets, sources, weight, own_targets=False)


def gather(
    arrays: Arrays, out: Array = None, *, dtype: Any = None, scale: SupportsFloat = 1.0, align: int = 1
) -> Array:
    """Concatenate the arrays' elements in logical order, times `scale`, into one flat array, and return it.

    `dtype` defaults to `out`'s, else to the promoted type. Each array starts at a multiple of `align`
    elements, with zeros in between.
    """
    name = _frameworks.dtype_name("gather", dtype)
    flat = _core.gather("gather", "arrays", arrays, out, name, scale, align, None)
    return _frameworks.named("numpy").empty(None, 0, name or "float64") if flat is None else flat


def scatter(flat: Array, arrays: Arrays, *, scale: SupportsFloat = 1.0, align: int = 1) -> None:
    """Copy `flat`, times `scale`, back into the arrays: the inverse of `gather`."""
    _core.scatter("scatter", "arrays", flat, arrays, scale, align, None)


def offsets(arrays: Arrays, *, align: int = 1) -> list[int]:
    """Where each array starts in the flat array, followed by the flat array's length."""
    return _core.offsets(arrays, align)


def views(flat: Array, arrays: Arrays, *, align: int = 1) -> list[Array]:
    """Contiguous views of `flat` with the arrays' shapes. JAX has no views, and gives copies."""
    return _core.views(flat, arrays, align)
