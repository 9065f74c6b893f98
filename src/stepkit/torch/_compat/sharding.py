"""The private parts of DTensor and FSDP. They are not imported here: a program with shards has done so."""

import gc
import inspect
import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import private
from .members import all_modules

# A DTensor's mesh and placements. Its public properties take several times as long.
layout_of = operator.attrgetter("_spec.mesh", "_spec.placements")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _loaded(module: str, name: str) -> tuple[type, ...]:
    """For `isinstance`: a tuple of the class, or an empty one if its module has not been imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return () if kind is None else (kind,)


def dtensor_types() -> tuple[type, ...]:
    return _loaded("torch.distributed.tensor", "DTensor")


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, dtensor_types())


def has_dtensors(tensors: Sequence[object]) -> bool:
    kinds = dtensor_types()
    return bool(kinds) and any(issubclass(kind, kinds) for kind in set(map(type, tensors)))


def shard_of(dtensor: Any) -> Tensor:
    """The local shard, after any pending collective. Unlike `to_local`, it makes no view or graph node."""
    shard: Tensor = dtensor._local_tensor
    if type(shard) is Tensor:
        return shard
    pending = _loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return shard.wait() if isinstance(shard, pending) else shard  # type: ignore[attr-defined]


def shards_of(dtensors: Sequence[Any]) -> list[Tensor]:
    shards = [each._local_tensor for each in dtensors]
    return shards if set(map(type, shards)) <= {Tensor} else list(map(shard_of, dtensors))


def local(tensor: Any) -> Any:
    """A DTensor's shard. Anything else is returned as it is."""
    return shard_of(tensor) if is_dtensor(tensor) else tensor


def with_shard(dtensor: Any, shard: Tensor) -> Tensor:
    """A DTensor with the same layout and version counter, on another shard."""
    other = dtensor.detach()
    other._local_tensor = shard
    return other  # type: ignore[no-any-return]


def laid_out_like(source: Any, target: Any) -> Tensor:
    """The source's values, whole or sharded as the target is. Only undoing a sharding communicates."""
    if is_dtensor(source):
        if is_dtensor(target) and layout_of(source) == layout_of(target):
            return source  # type: ignore[no-any-return]
        source = local(source.detach().full_tensor())
    if not is_dtensor(target):
        return source  # type: ignore[no-any-return]
    distribute = private.find("distributed.tensor.distribute_tensor")
    # Until PyTorch 2.7 it always scatters rank 0's values.
    options = {"src_data_rank": None} if "src_data_rank" in inspect.signature(distribute).parameters else {}
    return distribute(source.detach(), target.device_mesh, target.placements, **options)  # type: ignore[no-any-return]


def is_put_away(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has given the parameter a flat or empty stand-in, until its next use."""
    return getattr(parameter, "_fsdp_flattened", False) or not parameter.numel()


def has_fsdp1_shards(parameters: Sequence[Tensor]) -> bool:
    """Whether any parameter is an FSDP1 shard: a plain 1-D tensor that, unlike with NO_SHARD, is partial."""
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    flattened: list[Any] = [p for p in parameters if getattr(p, "_fsdp_flattened", False)]
    if not flattened or not is_distributed() or torch.distributed.get_world_size() == 1:
        return False
    if flat := [p for p in flattened if hasattr(p, "_sharded_size")]:
        return any(p._sharded_size != p._unpadded_unsharded_size for p in flat)
    return all(p.ndim == 1 for p in flattened)


_fsdp1_handles: "weakref.WeakSet[Any]" = weakref.WeakSet()


def fsdp1_group(parameters: Sequence[Tensor]) -> Any:
    """The process group that FSDP1 has sharded the parameters over (the largest, if several), or None."""
    if not has_fsdp1_shards(parameters):
        return None
    own = set(map(id, parameters))

    def groups() -> list[Any]:
        return [
            handle.process_group
            for handle in _fsdp1_handles
            if not own.isdisjoint(map(id, [handle.flat_param, *(handle.flat_param._params or ())]))
        ]

    # Nothing leads from a parameter to its handle, so all objects are searched, once for each model.
    if not (found := groups()):
        kinds = _loaded("torch.distributed.fsdp._flat_param", "FlatParamHandle")
        handles = [each for each in gc.get_objects() if type(each) in kinds]
        _fsdp1_handles.update(each for each in handles if hasattr(each, "flat_param"))
        found = groups()
    return max(found, key=lambda group: (group.size(), group.group_name), default=None)


def uses_fsdp2(model: nn.Module) -> bool:
    kinds = _loaded("torch.distributed.fsdp", "FSDPModule")
    return bool(kinds) and any(isinstance(module, kinds) for module in all_modules(model))


def _gathering_groups() -> Iterator[Any]:
    """FSDP2's groups of parameters that have a gathered copy, or are getting one."""
    if not (kinds := _loaded("torch.distributed.fsdp", "FSDPModule")):
        return
    for module in list(private.find("distributed._composable_state._module_state_mapping")):
        if isinstance(module, kinds):
            state = module._get_fsdp_state()  # type: ignore[attr-defined]
            # Older releases have one group at most.
            groups = getattr(state, "_fsdp_param_groups", None) or [vars(state).get("_fsdp_param_group")]
            yield from (g for g in groups if g and (not g.is_sharded or g._all_gather_result is not None))


def originals(parameters: list[Tensor]) -> list[Tensor]:
    """Replaces FSDP2's gathered copies, which a module may list after forward, with the real parameters."""
    by_copy = {
        id(copy): each.sharded_param
        for group in _gathering_groups()
        for each in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (copy := getattr(each, name, None)) is not None
    }
    return [by_copy.get(id(p), p) for p in parameters] if by_copy else parameters


def drop_cached_copies(parameters: Sequence[Tensor]) -> None:
    """Makes the next forward pass read these weights again. It does not communicate."""
    torch.clear_autocast_cache()
    private.find("nn.utils.parametrize._cache").clear()
    if groups := list(_gathering_groups()):
        written = set(map(id, parameters))
        for group in groups:
            if any(id(each.sharded_param) in written for each in group.fsdp_params):
                group.wait_for_unshard()
                group._to_sharded()
