"""What a pool and a PyTorch budget have in common."""

import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from .. import _core
from .._devices import CPU
from .._interrupts import uninterrupted
from ._host_memory import host_room
from ._report import Report, make_report
from ._sizes import Size, parse_limit, parse_size
from ._trace import Trace

Directory = str | os.PathLike[str]


class Backend(Protocol):
    """A framework's memory on one device, as the engine uses it. Memory is held while Python refers to it."""

    def stream(self) -> int:
        """The handle of the current stream, on a GPU."""

    @property
    def usage(self) -> Callable[[], tuple[int, int, int, int]] | None:
        """A function that returns the allocator's bytes: in use, ever allocated, at the peak, and its limit.

        With such a function the budget covers all of the device's memory, and with None only the buffers.
        """

    @property
    def counter(self) -> _core.TensorCounter | None:
        """Set if the figures of `usage` come from stepkit's own allocator."""

    @property
    def out_of_memory(self) -> type[Exception]:
        """What `allocate` raises when the device is full."""

    def allocate(self, nbytes: int) -> Any: ...


class Swapping:
    _may_recompute, _may_swap = False, True

    def __init__(
        self,
        budget: Size,
        max_prefetch_bytes: Size | None,
        host_budget: Size | None,
        spill_dir: Directory | None,
    ) -> None:
        self._name = name = type(self).__name__
        self._sizes = (
            parse_size(name, "budget", budget),
            parse_limit(name, "max_prefetch_bytes", max_prefetch_bytes),
            parse_limit(name, "host_budget", host_budget),
        )
        self._has_host_budget = host_budget is not None
        if spill_dir is not None and not isinstance(spill_dir, (str, os.PathLike)):
            raise TypeError(f"{name}: spill_dir is {spill_dir!r}; expected a path")
        self._spill_dir = None if spill_dir is None else os.fsencode(os.path.realpath(spill_dir))
        if self._spill_dir:
            _core.check_spill_dir(self._spill_dir)
        self._swapper: _core.Swapper | None = None
        self._budget = self._prefetch = 0
        self._closed = self._is_on_cpu = False

    def _open(
        self, backend: Backend, device: int, explain: Callable[[int, bool], str] | None = None
    ) -> _core.Swapper:
        """`explain` gives the end of a BudgetError's message."""
        self._is_on_cpu = device == CPU
        directory = b"" if device != CPU else self._spill_directory()
        self._budget, self._prefetch, host_budget = (
            size.on(place) for size, place in zip(self._sizes, (device, device, CPU), strict=True)
        )
        room = None if device == CPU or self._has_host_budget else host_room
        self._swapper = _core.Swapper(
            backend,
            device,
            self._budget,
            self._prefetch,
            host_budget,
            directory,
            room,
            explain,
            self._may_recompute,
            self._may_swap,
        )
        return self._swapper

    def _spill_directory(self) -> bytes:
        if self._spill_dir:
            return self._spill_dir
        usual = tempfile.gettempdirb()
        for directory in (usual, b"/var/tmp"):
            if os.access(directory, os.W_OK | os.X_OK) and not _core.is_in_memory(directory):
                return directory
        warnings.warn(
            f"{self._name}: {os.fsdecode(usual)} is held in memory, so spilling there frees none. "
            "Pass a spill_dir that is on a disk",
            stacklevel=4,
        )
        return usual

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"{self._name}: it has been closed; make a new one")

    def _last_step(self, method: str) -> tuple[_core.Swapper, _core.EndedStep]:
        if not self._swapper or not (step := self._swapper.last_step()):
            raise RuntimeError(
                f"{self._name}.{method}: no step has ended yet; run one in a `with` block first"
            )
        return self._swapper, step

    def trace(self) -> Trace:
        """The last step's buffers and ops, with their measured times. It waits for that step's work."""
        swapper, step = self._last_step("trace")
        return Trace(*swapper.trace(step))

    def report(self) -> Report:
        """The last step's memory and time. It waits for that step's work."""
        return self._report_of(*self._last_step("report"))

    def _report_of(self, swapper: _core.Swapper, step: _core.EndedStep) -> Report:
        return make_report(
            self._budget,
            self._prefetch,
            _is_on_cpu=self._is_on_cpu,
            _may_swap=self._may_swap,
            **swapper.summary(step),
        )

    @uninterrupted
    def close(self) -> None:
        """Bring everything back to the device, whatever the budget, and give up the host memory or file."""
        if self._swapper:
            if self._swapper.in_step:
                raise RuntimeError(f"{self._name}.close: a step is running; close it after the `with` block")
            self._bring_back(self._swapper)
        self._mark_closed()

    def _mark_closed(self) -> None:
        """Warns if the last step did not fit, since no later step will start and raise that error."""
        self._closed = True
        if self._swapper and (overrun := self._swapper.take_overrun()):
            warnings.warn(f"{self._name}: the last step did not fit: {overrun[0]}", stacklevel=4)

    def _bring_back(self, swapper: _core.Swapper) -> None:
        """Warns of state that stays on the host, except on the CPU, where a mapped file is no slower."""
        if (left := swapper.close()) and not self._is_on_cpu:
            warnings.warn(
                f"{self._name}: {_core.size_text(left)} of weights and state stay in host memory, where they "
                "work but are slow. The device has no room for them, or something shares their memory, as a "
                "state_dict does",
                stacklevel=4,
            )
