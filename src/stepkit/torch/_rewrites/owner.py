"""What deferred tensors need from the budget that they belong to. `Chunker` implements it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from ...swap._planning import BudgetError
from .policy import Policy


class Owner(Protocol):
    """A `group` and a `deferral` have their classes in deferred.py. A `call` is the name of a call."""

    device: torch.device
    policy: Policy

    def next_serial(self) -> int: ...

    def may_defer(self, deferrals: list[Any]) -> bool:
        """Whether a call on these tensors may use a rule of rules.py, given the hooks and modes now on."""

    def settle(self, group: Any, is_cheap: bool) -> bool:
        """Makes the group whole and returns True, or commits it. `is_cheap` if chunks need no replay."""

    def outside_other_hooks(self, group: Any) -> AbstractContextManager[object]:
        """A block whose saved tensors are hidden from any checkpoint that the group did not begin in."""

    def note_chunks(self, group: Any) -> None: ...

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one of the program's calls on ordinary tensors."""

    def fetch(self, operands: Sequence[Tensor]) -> None:
        """Brings the operands that are weights to the device."""

    def room_for(self, operands: Sequence[Tensor], coming: int) -> AbstractContextManager[None]:
        """A block in which the operands are on the device, with room for `coming` more bytes."""

    def require_room(self, call: str, nbytes: int) -> None: ...

    def refusal(self, call: str, why: str, nbytes: int) -> BudgetError: ...

    def is_ordinary(self, value: Any) -> bool:
        """Whether the value is a tensor that can be an operand."""

    def wants_copy(self, operand: Tensor) -> bool: ...

    def source(self, operand: Tensor, is_own: bool) -> Any:
        """Returns a `deferred.Source`."""

    def epoch(self) -> object:
        """A value that changes with each backward pass, update and step."""

    def checksum(self, operand: Tensor) -> Tensor: ...

    def new_tensor(self, deferral: Any) -> Tensor: ...
