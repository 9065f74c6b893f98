import sys
from typing import Any

import numpy as np

from .. import _core
from .base import Framework, Traits, numpy_dtype


class NumPy(Framework):
    name = "NumPy"
    _TRAITS = Traits(is_numpy=True)

    def traits(self, kind: type) -> Traits:
        if kind is not np.ndarray and issubclass(
            kind, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
        ):
            return Traits(refusal="is a masked array, whose mask would be ignored; use its filled() or data")
        return self._TRAITS

    def use_cpu_allocator(self) -> str:
        # Every compiled extension finds NumPy's C API here. NumPy 2 renamed the package.
        modules = (sys.modules.get(f"numpy.{package}._multiarray_umath") for package in ("_core", "core"))
        if (api := getattr(next(filter(None, modules), None), "_ARRAY_API", None)) is None:
            return f"version {np.__version__} has its C API in an unknown place"
        return _core.serve_numpy(api)

    def scalar(self, like: Any, value: float) -> Any:
        return np.array(value)

    def empty(self, like: Any, count: int, dtype: str) -> Any:
        return np.empty(count, numpy_dtype(dtype))

    def view(self, flat: Any, start: int, stop: int, shape: tuple[int, ...]) -> Any:
        return flat[start:stop].reshape(shape)

    def as_bytes(self, array: Any) -> Any:
        return np.asarray(array).reshape(-1).view(np.uint8) if array.flags.writeable else None


FRAMEWORK = NumPy()
