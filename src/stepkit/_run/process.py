"""One process under `stepkit run`: the first, or one that the script has started."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._core import size_text
from .._imports import after_import
from .._memory import use_cpu_allocator, use_virtual_memory
from .._script import print_problem
from .._timing.ranks import rank_in_job
from ..swap._sizes import UNLIMITED
from .children import Children
from .outcome import Mailbox, Outcome

if TYPE_CHECKING:
    from ..torch._budget.script import ScriptBudget


class Settings(NamedTuple):
    budget: str | None
    exact: bool | None
    mailbox: str
    folder: str | None  # for the report's files
    first_pid: int


def _resident_peak() -> int:
    found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return 1024 * int(found[1]) if found else 0


class Process:
    """There is at most one. `stepkit run` inside another takes it over, with its own settings."""

    _only: "Process | None" = None

    def __init__(self, settings: Settings, is_first: bool) -> None:
        self.budget: ScriptBudget | None = None  # made once the script has imported PyTorch
        self.rank: int | None = None
        self._settings, self._is_first = settings, is_first
        self._is_worker = self._will_post = False
        outer = Process._only
        self._children: Children = outer._children if outer else Children()
        self._children.pass_on(json.dumps(settings), self._on_start)
        Process._only = self
        # Without a budget, the report needs the CPU allocator's count. A GPU's allocator has its own.
        use_cpu_allocator() if settings.budget is None else use_virtual_memory()
        after_import("torch", self._attach)

    def _attach(self) -> None:
        if Process._only is self and not self._is_worker:
            from ..torch._budget.script import ScriptBudget

            self.budget = ScriptBudget(
                self._settings.budget or UNLIMITED, self._settings.exact, self._on_step
            )
            self.budget.attach()

    def _on_start(self, is_worker: bool) -> None:
        self._is_worker = is_worker
        if self.budget:
            self.budget.leave_alone() if is_worker else self.budget.limit_loading()

    def _on_step(self, is_new_fork: bool) -> None:
        """The rank is read during training, since the process group may be gone by the end."""
        if is_new_fork:
            self._is_first, self._will_post, self.rank = False, False, None
        if self.rank is None and (rank := rank_in_job()) is not None:
            self.rank = rank
            if not self._is_first:
                Mailbox(self._settings.mailbox).promise()
        if not (self._is_first or self._will_post):
            from multiprocessing.util import Finalize

            # Unlike `atexit`, this also runs at the end of a forked child of `multiprocessing`.
            Finalize(None, self._post, exitpriority=0)
            self._will_post = True

    def _post(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        try:
            if outcome := self.finish(failed=bool(getattr(error, "code", error))):
                Mailbox(self._settings.mailbox).post(outcome)
        except (OSError, RuntimeError, MemoryError) as failure:
            print_problem(f"the report could not be made: {failure}")

    def finish(self, failed: bool) -> Outcome | None:
        """Ends the last step. None if there was no step."""
        if not self.budget or not (worst := self.budget.finish(failed)):
            return None
        tally, problems = self.budget.tally, []
        if excused := self.budget.most_excused_bytes:
            problems.append(
                f"after an evaluation the script needed {size_text(excused)}, which is over the budget"
            )
        if overrun := self.budget.overrun:
            problems.append(f"the last step did not fit: {overrun}")
        peak = max(tally.highest_peak, worst[1].peak_bytes)
        return Outcome(
            self.rank, tally.steps, dict(tally.calls), peak, _resident_peak(), *worst, problems, bool(overrun)
        )
