"""Patches of GradScaler, which has no hook for a change of scale. They last while any `Follower` lives."""

import functools
import weakref
from typing import Any, Protocol

import torch

from .patches import Patch


class Follower(Protocol):
    """An object that keeps values in the units of some parameters' scaled gradients."""

    def is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool: ...

    def rescale(self, factor: torch.Tensor) -> None: ...


# For each follower: the scaler that has handled its gradients since that scaler's last update, or None.
_followers: "weakref.WeakKeyDictionary[Follower, Any]" = weakref.WeakKeyDictionary()


def note(scaler: Any, optimizer: torch.optim.Optimizer) -> None:
    """Records that this scaler has scaled the optimizer's gradients."""
    for follower in list(_followers) if _followers and scaler.is_enabled() else ():
        if follower.is_trained_by(optimizer):
            _followers[follower] = scaler


def _noting_scaler(_: None, found: Any) -> Any:
    @functools.wraps(found)
    def method(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        note(scaler, optimizer)
        return found(scaler, optimizer, *args, **kwargs)

    return method


def _announcing_change(_: None, found: Any) -> Any:
    @functools.wraps(found)
    def update(scaler: Any, *args: Any, **kwargs: Any) -> None:
        followers = [follower for follower, own in list(_followers.items()) if own is scaler]
        # `get_scale` would wait for the GPU.
        before = scaler._scale.clone() if followers and scaler._scale is not None else None
        found(scaler, *args, **kwargs)
        for follower in followers if before is not None else ():
            _followers[follower] = None
            # A scale that has shrunk to 0 leaves nothing to convert.
            follower.rescale((scaler._scale / before).nan_to_num(0.0, 0.0))

    return update


_PATCHES = (
    Patch(None, "amp.GradScaler.unscale_", _noting_scaler),
    Patch(None, "amp.GradScaler.step", _noting_scaler),
    Patch(None, "amp.GradScaler.update", _announcing_change),
)


def follow(follower: Follower) -> None:
    """While the follower lives, each update of its parameters' scaler calls `rescale(new / old scale)`."""
    if follower not in _followers:
        _followers[follower] = None
        for patch in _PATCHES:
            patch.acquire()
            weakref.finalize(follower, patch.release)
