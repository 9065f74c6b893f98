"""Reading and writing weights, whole or sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ... import _core
from .._compat import private, sharding
from .parameters import BEYOND_THE_KERNELS

# Errors on which PyTorch does the work instead.
_LEFT_TO_PYTORCH = (*BEYOND_THE_KERNELS, _core.MixedDevicesError, _core.OverlapError)


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """By the names that they have without DDP, compiling and checkpointing."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    named = {private.without_wrappers(name): p for name, p in model.named_parameters() if not is_lazy(p)}
    return dict(zip(named, sharding.originals(list(named.values())), strict=True))


def shard_place(tensor: Any) -> object:
    """Equal for two tensors if this rank has the same part of each."""
    if not sharding.is_dtensor(tensor):
        return None
    mesh = tensor.device_mesh
    at = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
    return mesh.shape, tensor.placements, [place for place, placement in at if not placement.is_replicate()]


def holds(weight: Tensor, average: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether this rank's part of the weight is the average, rounded to `dtype` and to the weight's type."""
    if weight.is_meta or weight.shape != average.shape:
        return weight.is_meta
    ours = sharding.local(weight).detach().to_dense()
    theirs = (
        sharding.local(sharding.laid_out_like(average, weight)).to(dtype or ours.dtype).to(ours).to_dense()
    )
    return torch.equal(ours, theirs) or torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)


def _pairwise(
    kernel: Callable[[Sequence[Tensor], Sequence[Tensor]], None],
    in_pytorch: Callable[[Tensor, Tensor], object],
    targets: Sequence[Tensor],
    sources: Sequence[Tensor],
) -> None:
    """The kernel takes them all at once, or else this rank's shards. A refused call writes nothing."""
    try:
        return kernel(targets, sources)
    except _LEFT_TO_PYTORCH:
        pass
    sharded = [target for target in targets if sharding.is_dtensor(target)]
    sources = [sharding.local(sharding.laid_out_like(s, t)) for s, t in zip(sources, targets, strict=True)]
    targets = list(map(sharding.local, targets))
    try:
        kernel(targets, sources)
    except _LEFT_TO_PYTORCH:
        for index, (target, source) in enumerate(zip(targets, sources, strict=True)):
            if target.shape != source.shape:
                raise ValueError(
                    f"parameters[{index}] has changed its shape: {tuple(source.shape)} cannot be combined "
                    f"with {tuple(target.shape)}"
                ) from None
        for target, source in zip(targets, sources, strict=True):
            in_pytorch(target.detach(), source.detach())
    torch.autograd.graph.increment_version(sharded)


def copy(caller: str, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    _pairwise(lambda *both: _core.copy(caller, *both), Tensor.copy_, targets, sources)


def lerp(caller: str, targets: Sequence[Tensor], sources: Sequence[Tensor], weight: float) -> None:
    """No target may share memory with another tensor."""
    _pairwise(
        lambda into, out_of: _core.lerp(caller, into, out_of, weight, own_targets=True),
        lambda target, source: target.lerp_(source.to(target), weight),
        targets,
        sources,
    )


def write_weights(caller: str, weights: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """The next forward pass sees the values, whatever copies of the weights PyTorch had made."""
    sharding.drop_cached_copies(weights)
    copy(caller, weights, values)
