"""The patches that show a budget how a script loads, moves and saves its weights."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._imports import after_import
from .patches import Patch


class Announcement:
    """A patch that calls each listener with a function's result and first argument. If it `is_early`,
    listeners run before the function, with None for the result.
    """

    def __init__(self, path: str, is_static: bool = False, is_early: bool = False) -> None:
        self.listeners: list[Callable[[Any, Any], None]] = []

        def wrap(_: None, found: Any) -> Any:
            function = found.__func__ if isinstance(found, staticmethod) else found

            @functools.wraps(function)
            def announce(*args: Any, **kwargs: Any) -> Any:
                result = None if is_early else function(*args, **kwargs)
                for listener in list(self.listeners):
                    listener(result, args[0] if args else None)
                return function(*args, **kwargs) if is_early else result

            return staticmethod(announce) if is_static else announce

        self.patch = Patch(None, path, wrap)


# safetensors and `torch.load(mmap=True)` map checkpoints with `from_file`.
MAPPED_FILE = Announcement("UntypedStorage.from_file", is_static=True)
# Both then slice each tensor's storage out of the mapping.
STORAGE_SLICE = Announcement("UntypedStorage.__getitem__")
# `to`, `cuda` and `half` call `_apply` for each module, and it returns that module.
CONVERSION = Announcement("nn.Module._apply")
# `load_state_dict` calls this method for each module, to overwrite that module's own tensors.
OVERWRITING = Announcement("nn.Module._load_from_state_dict", is_early=True)
# The module and name of each function that allocates a model's size on the GPU before loading it.
ALLOCATOR_WARM_UPS = (
    ("transformers.modeling_utils", "caching_allocator_warmup"),
    ("diffusers.models.modeling_utils", "_caching_allocator_warmup"),
)


@functools.cache
def hold_while_safetensors_saves() -> None:
    """safetensors keeps only a tensor's address, so a step in another thread could move it meanwhile.

    For the rest of the process it is given a view, which keeps the memory in place.
    """

    def with_view(found: Any) -> Any:
        return functools.wraps(found)(lambda tensor, *args: found(tensor.detach(), *args))

    def patch() -> None:
        members = vars(sys.modules["safetensors.torch"])
        for name in members.keys() & {"_to_ndarray", "_tobytes"}:  # the second is older versions'
            members[name] = with_view(members[name])

    after_import("safetensors.torch", patch)


def restore_first(restore: Callable[[Any, str], Any]) -> None:
    """Makes `torch.load` try `restore` first for each storage, for the rest of the process."""
    taken = [priority for priority, *_ in torch.serialization._package_registry]
    torch.serialization.register_package(min(taken) - 1, lambda storage: None, restore)
