"""Makes operators that update a list of tensors ask for writable addresses, for csrc/torch/write_watch.h.

On a GPU the `_foreach_*_` and `_fused_*_` kernels write through addresses that they have asked to read.
"""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from ... import _core
from ..._interrupts import uninterrupted
from . import patches, private

# This dispatch key comes after autograd, modes and subclasses, just before the device's own kernel.
_KEY = "BackendSelect"


def _written_lists(schema: Any) -> list[int]:
    return [
        place
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and str(argument.type) == "List[Tensor]"
    ]


def _announcing(operator: Any, places: list[int]) -> Callable[..., Any]:
    key = getattr(private.find("_C.DispatchKey"), _KEY)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in chain.from_iterable(args[place] for place in places):
            if private.has_storage(tensor) and (tensor.is_cuda or tensor.is_cpu):
                tensor.data_ptr()
        return operator.redispatch(keys.remove(key), *args, **kwargs)

    return kernel


@functools.cache
@uninterrupted
def announce_list_writes() -> object:
    """Registers the kernels for good, since a kernel cannot be removed while another thread may be in it."""
    patches.load_api()
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for schema in private.find("_C._jit_get_all_schemas")():
        space, _, name = schema.name.partition("::")
        if space == "aten" and name.endswith("_") and (places := _written_lists(schema)):
            operator = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            kernel = _core.outside_compiler(_announcing(operator, places))
            library.impl(operator, kernel, _KEY, with_keyset=True)
    return library
