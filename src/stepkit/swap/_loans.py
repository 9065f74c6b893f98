"""Keeps a pool's array correct while the program still has memory from a `use` block that has ended.

Such memory may be written at any time, through a slice, a tensor or a CuPy array. So it stays the array's
true contents until the program lets go of it, and is then copied into the pool if the two may differ.
"""

import functools
import threading
import weakref
from typing import Any

from .. import _core

# An array of bytes, and its address and size. The engine neither copies nor evicts a buffer while
# something else refers to this tuple. A reference to the bytes alone only keeps them valid.
Memory = tuple[Any, tuple[int, int]]


class Lease:
    """The owner of the memory behind all views of one array, so it lives as long as any of them."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.hold: Memory | None = None  # while set, keeps the engine's buffer in `raw`, so no write is lost


class Loan:
    """The state of the memory that one pool array has lent to the program."""

    def __init__(self, handle: _core.SwapHandle, nbytes: int) -> None:
        self.handle, self.nbytes = handle, nbytes
        self.lease: weakref.ref[Lease] | None = None
        self.raw: Any = None  # the lent memory, while it may have a write that the engine has missed
        self.checksum: object = None  # of the engine's contents; reset when they are lent for writing
        self.copies = 0  # how many of the array's copies to the host had ended when the memory was lent


class Loans:
    """All the loans of one pool. Hold `lock` while calling any method.

    A Memory is never put in a local variable, since a traceback would keep it and so prevent its eviction.
    """

    def __init__(self, engine: _core.Swapper, backend: Any, budget: int) -> None:
        self._engine, self._backend, self._budget = engine, backend, budget
        self.lock = threading.RLock()
        self.open: dict[object, list[Loan]] = {}  # the loans of each `use` block that is running
        self._held: dict[weakref.ref[Loan], weakref.ref[Lease]] = {}
        self._ended: dict[weakref.ref[Loan], object] = {}

    def lend(self, loan: Loan, memories: list[Memory], index: int, writes: bool) -> Lease:
        """`memories[index]` is the engine's memory for the array. Ctrl-C is harmless after any line."""
        if writes:
            loan.checksum = None
        if not (loan.lease and (lease := loan.lease())):
            if loan.raw is None:
                if not writes and loan.checksum is None:
                    loan.checksum = self._backend.checksum(memories[index][0])
                loan.copies = self._engine.count_copies(loan.handle)[1]
                loan.raw = memories[index][0]
            # The callback runs no Python code, because a lease can die inside the engine, or during Ctrl-C.
            note_end = functools.partial(self._ended.__setitem__, weakref.ref(loan))
            loan.lease = weakref.ref(lease := Lease(loan.raw), note_end)
        if writes and lease.raw is memories[index][0]:
            self._held[weakref.ref(loan)] = loan.lease
            lease.hold, loan.raw = memories[index], None
        return lease

    def prepare(self, wanted: list[Loan]) -> None:
        """Takes back what the program has let go of, and leaves room for the `wanted` arrays."""
        in_use = {loan for loans in list(self.open.values()) for loan in loans}
        for key in list(self._ended):
            if (loan := key()) and loan.lease and loan.lease():
                continue  # it has been lent again
            if not loan or loan.raw is None or self._take_back(loan, in_use):
                del self._ended[key]
        self._make_room(in_use.union(wanted))

    def _take_back(self, loan: Loan, in_use: set[Loan]) -> bool:
        """Copies any writes to the lent memory into the pool. Returns false if `in_use` leaves no room."""
        is_same = loan.checksum is not None and loan.checksum == self._backend.checksum(loan.raw)
        # A copy that was made during the loan may have caught a write that was undone afterwards.
        if not is_same or self._engine.count_copies(loan.handle)[0] != loan.copies:
            if not self._make_room(in_use | {loan}):
                return False
            if not (is_same and self._has_checksum(loan)):
                self._copy_back(loan)
        loan.raw = None
        return True

    def _has_checksum(self, loan: Loan) -> bool:
        """Whether the array's host copy matches `loan.checksum`.

        False if the array is still resident in the lent memory, which says nothing about the host copy.
        """
        memories = self._engine.use([(loan.handle, False)])
        try:
            return memories[0][0] is not loan.raw and self._backend.checksum(memories[0][0]) == loan.checksum
        finally:
            memories.clear()

    def _copy_back(self, loan: Loan) -> None:
        loan.checksum = None
        memories = self._engine.use([(loan.handle, True)])
        try:
            self._backend.copy_back(memories[0][0], loan.raw)
        finally:
            memories.clear()

    def _make_room(self, in_use: set[Loan]) -> bool:
        """Returns whether `in_use` fits the budget.

        Other arrays that a lease keeps resident become evictable, unless they fit in the room that is left.
        """
        room = self._budget - sum(loan.nbytes for loan in in_use)
        spare = min(room, self._budget // 2)  # the other half is left for prefetching
        for key, reference in reversed(list(self._held.items())):
            if not (loan := key()) or not (lease := reference()) or loan.handle.freed:
                del self._held[key]
            elif loan not in in_use and loan.nbytes <= spare:
                spare -= loan.nbytes
            elif loan not in in_use:
                loan.raw = lease.raw
                lease.hold = None
                del self._held[key]
        return room >= 0
