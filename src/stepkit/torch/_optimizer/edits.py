"""A state that a program has read or edited by PyTorch's names, made ready for the kernel again.

At 8 bits, asking for "exp_avg" or "exp_avg_sq" *opens* the state: both take the place of the codes, as
floats. If they are unchanged at the next step, the codes come back, so reading changes no result. If not,
that step is taken at 32 bits and encoded afterwards, since an edit may leave values that no block can hold.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._frameworks.torch import inference_mode
from .._compat import private, sharding
from . import state

_WHERE = "AdamW: a parameter's state"


class CodedState(dict[str, Any]):
    """One parameter's state at 8 bits. It lists the codes, but also answers to PyTorch's names."""

    _codes: dict[str, Any] | None = None  # while it is open
    # Floats that the program still refers to after the codes have come back, each with the values that it was
    # last given. They are kept up to date, and a write to one counts as an edit.
    held: Mapping[str, tuple[Tensor, Tensor]] = {}

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (name in state.FLOATS and state.has_codes(self))

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        self.open()
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def setdefault(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else super().setdefault(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        if name in state.FLOATS:
            self.open()
        return super().pop(name, *default)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def copy(self) -> "CodedState":
        self.close_if_unchanged()
        return CodedState(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CodedState":
        return CodedState(copy.deepcopy(dict(self.copy()), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """`torch.load(weights_only=True)` can build an OrderedDict from items, but no dict."""
        return OrderedDict, (), None, None, iter(self.copy().items())

    def open(self) -> None:
        if not state.has_codes(self):
            return
        with inference_mode(False), torch.no_grad():
            floats = state.decoded(_WHERE, self)
            for name, (tensor, given) in self.held.items():
                is_stale = _is_same(tensor, given) and tensor.shape == floats[name].shape
                floats[name] = tensor.copy_(floats[name]) if is_stale else tensor
        self._codes, self.held = {name: self.pop(name) for name in state.CODED}, {}
        self.update({name: tensor for name, tensor in floats.items() if name not in self})

    def close_if_unchanged(self) -> None:
        if self.held or state.has_floats(self):
            self.open()
        codes, self._codes, self.held = self._codes, None, {}
        if codes and not state.has_codes(self):
            with inference_mode(False):
                floats = state.decoded(_WHERE, codes)
            if all(_is_same(self.get(name), tensor) for name, tensor in floats.items()):
                self.close(codes, floats)

    def close(self, codes: dict[str, Any], floats: Mapping[str, Tensor]) -> None:
        """`floats` are the values that the open moments have now."""
        self.held = {name: (self.pop(name), floats[name]) for name in state.FLOATS}
        self.update(codes)

    def update_held(self) -> None:
        """Lets go of the floats that nothing else refers to, and gives the others the codes' values."""
        aliases = {name: (weakref.ref(tensor), tensor.detach()) for name, (tensor, _) in self.held.items()}
        self.held = {}
        kept = {
            name: alias if (alive := private.referent(ref)) is None else alive
            for name, (ref, alias) in aliases.items()
        }
        if kept := {name: tensor for name, tensor in kept.items() if _is_shared(aliases[name][1])}:
            floats = state.decoded(_WHERE, self)
            self.held = {name: (tensor.copy_(floats[name]), floats[name]) for name, tensor in kept.items()}


def _is_same(found: object, expected: Tensor) -> bool:
    found, expected = sharding.local(found), sharding.local(expected)
    return isinstance(found, Tensor) and found.dtype is expected.dtype and found.to(expected).equal(expected)


def _is_shared(tensor: Tensor) -> bool:
    """Whether its memory has any user but the tensor itself, and the storage object that is asked."""
    storage = sharding.local(tensor).untyped_storage()
    return bool(private.storage_use_count(private.storage_impl_of(storage)) > 2)


def editable(own: Any) -> Any:
    return CodedState(own) if type(own) is not CodedState and state.has_codes(own) else own


def as_plain_dicts(saved: dict[str, Any]) -> dict[str, Any]:
    states = {key: dict(own) if type(own) is CodedState else own for key, own in saved["state"].items()}
    return {**saved, "state": states}


def is_edited(own: dict[str, Any], bits: int) -> bool:
    """Quick enough for every step. The kernel itself finds a wrong type, shape or device."""
    if bits == 32:
        return "block_scales" in own
    return type(own) is not CodedState or bool(own.held) or not own.keys().isdisjoint(state.FLOATS)


def is_whole(p: Tensor, own: dict[str, Any], bits: int) -> bool:
    """Whether it can be saved as it is."""
    needed = {"step", *(state.CODED if bits == 8 else state.FLOATS)}
    return not is_edited(own, bits) and own.keys() >= needed and own.get("correction", p).shape == p.shape


def prepared(where: str, p: Tensor, own: Any, bits: int, *, amsgrad: bool) -> dict[str, Any]:
    """The state as the kernel takes it, in the same dict wherever that can be. `finish` has to follow."""
    if bits == 8 or (own and state.has_codes(own)):
        own = own if type(own) is CodedState else CodedState(own or {})
        own.close_if_unchanged() if bits == 8 else own.open()
    if not own:
        made = state.new(p, bits, amsgrad=amsgrad)
        return CodedState(made) if bits == 8 else made
    if not (state.has_codes(own) or state.has_floats(own)):
        made = state.new(p, bits, amsgrad=amsgrad)
        own.update({name: made[name] for name in made if name in state.CODED or name not in own})
    own.update(state.conformed(where, p, own, amsgrad=amsgrad))
    for name in () if state.has_codes(own) else state.CODED:
        own.pop(name, None)
    return own  # type: ignore[no-any-return]


def finish(p: Tensor, own: dict[str, Any], bits: int) -> None:
    if bits == 8 and isinstance(own, CodedState):
        if not state.has_codes(own):
            own.close(state.encoded(p, *(sharding.local(own[name]) for name in state.FLOATS)), dict(own))
        own.update_held()
