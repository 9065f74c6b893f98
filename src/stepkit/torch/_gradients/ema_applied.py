"""Keeps the trained weights safe while a model holds its averages, inside `EMA.applied`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import private, sharding
from .._compat.members import all_modules, all_parameters
from . import weights


class Shown(NamedTuple):
    """A weight that holds its average."""

    name: str
    weight: Tensor
    backup: Tensor
    average: Tensor
    version: int  # of the average, which a callback starts again at a loaded weight


def put_back(caller: str, model: nn.Module | None, shown: list[Shown], loaded: set[int]) -> list[str]:
    """Restores the weights, except those that a load has changed. Returns the names of other changed ones."""
    restored, written = {name: (weight, backup) for name, weight, backup, _, _ in shown}, []
    try:
        model = nn.Module() if model is None else model
        named = weights.named_weights(model)
        present = set(map(id, named.values()))
        # With max_norm, each forward pass rescales the rows that it reads.
        layers = [m for m in all_modules(model) if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        rescaled = {id(p) for layer in layers if layer.max_norm is not None for p in all_parameters(layer)}
        for name, weight, backup, average, version in shown:
            now = weight if id(weight) in present else named.get(name, weight)
            if now.shape == backup.shape:
                restored[name] = now, backup
            if private.version_of(average) == version and weights.holds(now, average, backup.dtype):
                continue
            if id(now) in loaded:
                del restored[name]
            elif id(now) not in rescaled:
                written.append(name)
    finally:
        weights.write_weights(caller, [w for w, _ in restored.values()], [b for _, b in restored.values()])
    return written


def replace_views(state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
    """Gives the state copies in place of views of the parameters. Tied weights stay tied."""

    def storage_of(value: Any) -> object:
        shard = sharding.local(value)
        is_dense = type(shard) in (Tensor, nn.Parameter) and private.has_storage(shard)
        return shard.untyped_storage() if is_dense else None

    storages = {id(storage): storage for p in parameters if (storage := storage_of(p)) is not None}
    copies: dict[object, Tensor] = {}
    for key, value in state.items():
        if not isinstance(value, nn.Parameter) and id(storage := storage_of(value)) in storages:
            view = (
                id(storage),
                sharding.local(value).storage_offset(),
                value.shape,
                value.stride(),
                value.dtype,
            )
            if view not in copies:
                copies[view] = value.clone()
            state[key] = copies[view]
