"""What AdamW keeps for one parameter, and reading it from a checkpoint.

- "step": a float32 on the parameter's device.
- At 32 bits, "exp_avg" and "exp_avg_sq", as in PyTorch.
- At 8 bits, "exp_avg_codes", "exp_avg_sq_codes" and "block_scales". Blocks follow the memory of this rank's
  shard, so "block_order" has its axes from the outermost, a byte each, and "block_sharding" how it was cut.
- For a 16-bit weight, "correction". With `amsgrad`, "max_exp_avg_sq".
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._arguments import finite_amount, real_number
from .._compat import sharding
from .._gradients.weights import shard_place
from . import moments

CODES = {"exp_avg_codes": torch.int8, "exp_avg_sq_codes": torch.uint8}
CODED = *CODES, "block_scales", "block_order", "block_sharding"  # all that stands for the moments at 8 bits
FLOATS = "exp_avg", "exp_avg_sq"
MAXIMUM = "max_exp_avg_sq"
_KNOWN = {"step", "correction", MAXIMUM, *CODED, *FLOATS}


def _order_of(p: Tensor) -> list[int]:
    axes, strides = range(p.ndim), p.stride()
    return list(axes) if sharding.is_dtensor(p) else sorted(axes, key=lambda axis: -strides[axis])


def _cuts(p: Any) -> list[tuple[int, int]]:
    """For each dimension of the mesh that cuts the parameter: into how many shards, and along which axis."""
    on_mesh = zip(p.device_mesh.shape, p.placements, strict=True) if sharding.is_dtensor(p) else ()
    return [(size, place.dim % p.ndim) for size, place in on_mesh if size > 1 and hasattr(place, "dim")]


def _sharding_number(p: Tensor) -> int:
    return sum((size << 8 | axis) << 24 * index for index, (size, axis) in enumerate(_cuts(p)))


def _most_blocks(p: Tensor) -> int:
    """Of any rank's shard."""
    shape = list(p.shape)
    for size, axis in _cuts(p):
        shape[axis] = -(-shape[axis] // size)
    return -(-math.prod(shape) // moments.BLOCK)


def _as_dtensor(shard: Tensor, p: Any, placements: Sequence[Any], shape: Sequence[int]) -> Tensor:
    whole = torch.empty(shape, device="meta")
    made = type(p).from_local(shard, p.device_mesh, placements, shape=whole.shape, stride=whole.stride())
    return sharding.with_shard(made, shard)  # not a view of it, which a budget could not move


def _placed_like(shard: Tensor, p: Any) -> Tensor:
    return _as_dtensor(shard, p, p.placements, p.shape) if sharding.is_dtensor(p) else shard


def _placed_scales(scales: Tensor, p: Any) -> Tensor:
    """The ranks' scales are stacked, so that torch.distributed.checkpoint saves them all."""
    if not (cuts := _cuts(p)):
        return scales
    kinds = torch.distributed.tensor
    placements = [kinds.Shard(0) if hasattr(place, "dim") else kinds.Replicate() for place in p.placements]
    return _as_dtensor(scales, p, placements, (len(scales) * math.prod(size for size, _ in cuts), 2))


def _empty(p: Tensor, order: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(sharding.local(p).shape, order, dtype=dtype, device=p.device)


def _zeros(p: Tensor, order: list[int], dtype: torch.dtype) -> Tensor:
    return _placed_like(_empty(p, order, dtype).zero_(), p)


def _block_entries(p: Tensor, order: list[int], scales: Tensor) -> dict[str, Any]:
    return {
        "block_scales": _placed_scales(scales, p),
        "block_order": int.from_bytes(bytes(order), "big"),
        "block_sharding": _sharding_number(p),
    }


def _zero_scales(p: Tensor) -> Tensor:
    return torch.zeros(_most_blocks(p), 2, dtype=torch.int32, device=p.device)


def new(p: Tensor, bits: int, *, amsgrad: bool = False) -> dict[str, Any]:
    order = _order_of(p)
    types = CODES if bits == 8 else dict.fromkeys((*FLOATS, MAXIMUM) if amsgrad else FLOATS, torch.float32)
    return {
        "step": torch.zeros((), dtype=torch.float32, device=p.device),
        **{name: _zeros(p, order, dtype) for name, dtype in types.items()},
        **(_block_entries(p, order, _zero_scales(p)) if bits == 8 else {}),
        **({} if p.dtype is torch.float32 else {"correction": _zeros(p, order, torch.int8)}),
    }


def has_codes(own: Mapping[str, Any]) -> bool:
    return not own.keys().isdisjoint(CODES)


def has_floats(own: Mapping[str, Any]) -> bool:
    return not own.keys().isdisjoint(FLOATS)


def _block_order(where: str, own: Mapping[str, Any], ndim: int) -> list[int]:
    """It also checks that an 8-bit state has all of its entries."""
    if absent := [name for name in CODED if name not in own]:
        raise ValueError(f"{where} is damaged: it has 8-bit moments, but no {absent[0]}")
    order = list(number.to_bytes(ndim, "big")) if 0 <= (number := own["block_order"]) < 256**ndim else [-1]
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"{where} has blocks that do not fit the shape of its weight")
    return order


def _decoded(codes: list[Tensor], scales: Tensor, order: list[int]) -> list[Tensor]:
    first, second = (_flat(each, order) for each in codes)
    both = moments.decode(first, second, scales.to(first.device))
    return [_shaped(each, codes[0], order) for each in both]


def decoded(where: str, own: Mapping[str, Any]) -> dict[str, Tensor]:
    """The moments of an 8-bit state, as PyTorch would have them."""
    like = next(own[name] for name in CODES if name in own)
    order, scales = _block_order(where, own, like.ndim), sharding.local(own["block_scales"]).int()
    codes = [sharding.local(own[name]).to(dtype) for name, dtype in CODES.items()]
    both = _decoded(codes, scales, order)
    return {name: _placed_like(each, like) for name, each in zip(FLOATS, both, strict=True)}


def encoded(p: Tensor, first: Tensor, second: Tensor) -> dict[str, Any]:
    """The 8-bit entries for this rank's shards of the moments."""
    order, scales = _order_of(p), _zero_scales(p)
    mean, square = (_flat(each, order).float() for each in (first, second))
    # Pruning can leave a first moment without a second. Their ratio would take up all of its block's codes,
    # so the second becomes about the least that Adam's default betas give.
    square = square.where(square != 0, mean.square() / 64).clamp(max=moments.LARGEST_SECOND_MOMENT)
    *codes, found = moments.encode(mean, square)
    scales[: len(found)] = found
    shards = (_shaped(each, first, order).to(p.device) for each in codes)
    return {
        **{name: _placed_like(shard, p) for name, shard in zip(CODES, shards, strict=True)},
        **_block_entries(p, order, scales),
    }


def conformed(where: str, p: Tensor, own: Mapping[str, Any], *, amsgrad: bool) -> dict[str, Any]:
    """New entries for those that are missing, or not in the type, layout and place that the kernel takes."""
    saved, order, step = _Saved(where, own, p), _order_of(p), own.get("step", 0)
    if type(step) is not Tensor or (step.dtype, step.device, step.numel()) != (torch.float32, p.device, 1):
        count = real_number(where, "step", sharding.local(step))
        step = torch.tensor(count, dtype=torch.float32, device=p.device)
    entries = {"step": step.clone() if step.is_inference() else step}
    types = CODES if has_codes(own) else dict.fromkeys((*FLOATS, MAXIMUM)[: 2 + amsgrad], torch.float32)
    for name in types:
        if (shape := getattr(own.get(name), "shape", p.shape)) != p.shape:
            raise ValueError(f"{where}: {name} has shape {tuple(shape)}, but its weight has {tuple(p.shape)}")
    if types is CODES:
        order, scales = _block_order(where, own, p.ndim), sharding.local(own["block_scales"])
        if len(scales) != _most_blocks(p) or not (scales.dtype is torch.int32 or moments.are_sound(scales)):
            raise saved.refuse("has block_scales that were changed. Edit exp_avg and exp_avg_sq instead")
        if (fitting := scales.to(p.device, torch.int32).contiguous()) is not scales or scales.is_inference():
            entries["block_scales"] = _placed_scales(fitting.clone(), p)
    if p.dtype is not torch.float32:
        types = {**types, "correction": torch.int8}
    for name, dtype in types.items():
        # Code that resizes a weight together with its moments does not know of the correction.
        if (given := own.get(name)) is None or getattr(given, "shape", p.shape) != p.shape:
            entries[name] = _zeros(p, order, dtype)
        elif not _fits(shard := saved.shard(saved.tensor(name, p.shape)), p, order, dtype) or (
            sharding.local(given) is not shard
        ):
            entries[name] = _arranged(shard, p, order, dtype)
    return entries


class _Saved:
    """One parameter's entries in a checkpoint. `where` starts each error."""

    def __init__(self, where: str, entries: Mapping[str, Any], p: Tensor) -> None:
        self._where, self._entries, self._p = where, entries, p

    def refuse(self, fault: str) -> ValueError:
        return ValueError(f"{self._where} {fault}")

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        tensor = self._entries[name]
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout is not torch.strided:
            raise self.refuse(f"has {name}, but it is not a dense tensor with values")
        if tensor.shape != tuple(shape):
            raise self.refuse(f"has {name} of shape {tuple(tensor.shape)}; expected {tuple(shape)}")
        if tensor.is_complex() or (dtype and tensor.dtype is not dtype):
            raise self.refuse(f"has {name} of {tensor.dtype}; expected {dtype or 'a real type'}")
        return tensor.detach() if tensor.requires_grad else tensor

    def shard(self, tensor: Tensor) -> Tensor:
        """This rank's part. A loaded DTensor has the process groups of the run that saved it."""
        if sharding.is_dtensor(tensor) and shard_place(tensor) != shard_place(self._p):
            raise self.refuse(
                "is the shard of another rank or another sharding. Load each rank's own state, or use "
                "torch.distributed.checkpoint"
            )
        whole = tensor if sharding.is_dtensor(tensor) else sharding.laid_out_like(tensor, self._p)
        return sharding.shard_of(whole) if sharding.is_dtensor(whole) else whole

    def floats(self) -> list[Tensor]:
        first, second = (self.shard(self.tensor(name, self._p.shape)) for name in FLOATS)
        if second.numel():
            least, most = map(float, second.aminmax())
            if not (least >= 0 and all(map(math.isfinite, map(float, first.aminmax())))):
                raise self.refuse("is damaged: a moment is not a number, or the second is negative")
            if most > moments.LARGEST_SECOND_MOMENT:  # PyTorch's can overflow
                second = second.float().clamp(max=moments.LARGEST_SECOND_MOMENT)
        return [first, second]

    def codes(self) -> tuple[list[Tensor], Tensor, list[int]]:
        """Both moments' codes, their scales and their order: this rank's, unless they were saved whole."""
        p = self._p
        order = _block_order(self._where, self._entries, p.ndim)
        codes = [self.tensor(name, p.shape, dtype) for name, dtype in CODES.items()]
        is_sharded = sharding.is_dtensor(codes[0])
        if self._entries["block_sharding"] != _sharding_number(codes[0]):
            raise self.refuse(
                "has 8-bit blocks that were cut for another sharding. To change the sharding, first load the "
                "state into an AdamW with state_bits=32 under the old one, and save that"
            )
        blocks = _most_blocks(codes[0]) * math.prod(size for size, _ in _cuts(codes[0]))
        scales = sharding.local(self.tensor("block_scales", (blocks, 2), torch.int32))
        if len(scales) != _most_blocks(codes[0]) or not moments.are_sound(scales):
            raise self.refuse("is damaged: its block_scales are not any that stepkit writes")
        return list(map(self.shard, codes)) if is_sharded else codes, scales, order


def _fits(shard: Tensor, p: Tensor, order: list[int], dtype: torch.dtype) -> bool:
    is_alike = shard.dtype is dtype and shard.device == p.device and not shard.is_inference()
    return is_alike and shard.permute(order).is_contiguous() and shard.data_ptr() % dtype.itemsize == 0


def _arranged(shard: Tensor, p: Tensor, order: list[int], dtype: torch.dtype) -> Tensor:
    """As in PyTorch, a loaded tensor that needs no change is not copied."""
    if not _fits(shard, p, order, dtype):
        shard = _empty(p, order, dtype).copy_(shard)
    return _placed_like(shard, p)


def _flat(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute(order).flatten()


def _shaped(flat: Tensor, like: Tensor, order: list[int]) -> Tensor:
    shaped = torch.empty_permuted(like.shape, order, dtype=flat.dtype, device=flat.device)
    _flat(shaped, order).copy_(flat)
    return shaped


def restored(where: str, entries: Mapping[str, Any], p: Tensor, bits: int) -> dict[str, Any]:
    """Entries that a program has added are kept. A moment that it has put beside the codes replaces them."""
    if has_codes(entries) and has_floats(entries):
        entries = {**decoded(where, entries), **{name: entries[name] for name in entries.keys() - CODED}}
    saved, order = _Saved(where, entries, p), _order_of(p)
    step = finite_amount(where, "step", sharding.local(entries["step"]))
    own: dict[str, Any] = {"step": torch.tensor(step, dtype=torch.float32, device=p.device)}
    if not has_codes(entries):
        both = saved.floats()
    else:
        both, scales, saved_order = saved.codes()
        if bits == 8 and entries["block_sharding"] == _sharding_number(p):
            order = saved_order
            for (name, dtype), shard in zip(CODES.items(), both, strict=True):
                own[name] = _arranged(shard, p, order, dtype)
            own.update(_block_entries(p, order, scales.to(p.device).contiguous()))
        else:
            both = _decoded(both, scales, saved_order)
            both = both if entries["block_sharding"] else list(map(saved.shard, both))
    if bits == 32:
        floats = dict(zip(FLOATS, both, strict=True))
        if MAXIMUM in entries:
            floats[MAXIMUM] = saved.shard(saved.tensor(MAXIMUM, p.shape))
        own.update({name: _arranged(shard, p, order, torch.float32) for name, shard in floats.items()})
    elif not has_codes(own):
        own.update(encoded(p, *both))
    for name, value in entries.items():
        if name not in _KNOWN:
            own[name] = value.to(p.device) if isinstance(value, Tensor) else value
    if p.dtype is not torch.float32:
        # torch.optim.AdamW hands a correction back in the weight's type.
        kept = saved.shard(saved.tensor("correction", p.shape)) if "correction" in entries else None
        own["correction"] = (
            _zeros(p, order, torch.int8) if kept is None else _arranged(kept, p, order, torch.int8)
        )
    return own
