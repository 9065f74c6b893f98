"""What each process of a job hands in at its end, and the one report that is made of all of them."""

import contextlib
import dataclasses
import os
import pickle
import time
from pathlib import Path
from typing import NamedTuple

from .._core import size_text
from .._script import print_result
from .._timing.ranks import with_rank
from ..swap import Report, Trace
from ..swap._breakdown import Row, Section

_SECONDS_FOR_RANKS = 60


class Outcome(NamedTuple):
    rank: int | None
    steps: int
    calls: dict[str, int]  # of models without gradients, by activity
    peak_bytes: int
    process_peak_bytes: int
    heading: str  # says which step the report is of
    report: Report
    trace: Trace
    problems: list[str]
    did_not_fit: bool  # its last step, for which no later step could raise

    @property
    def work(self) -> str:
        parts = [_counted(self.steps, "step")] if self.steps or not self.calls else []
        parts += [_counted(count, f"{activity} call") for activity, count in sorted(self.calls.items())]
        return ", ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Mailbox:
    """A private folder, through which the job's other processes reach the first."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def promise(self) -> None:
        """Says that this process is a rank, and so ends at about the same time as the first process."""
        with contextlib.suppress(OSError):
            (self._folder / f"{os.getpid()}.rank").touch()

    def post(self, outcome: Outcome) -> None:
        """A process that outlives the first finds no folder."""
        with contextlib.suppress(OSError):
            (unfinished := self._folder / f"{os.getpid()}.part").write_bytes(pickle.dumps(outcome))
            unfinished.rename(unfinished.with_suffix(".outcome"))

    def _is_awaited(self, promise: Path) -> bool:
        with contextlib.suppress(OSError):
            state = Path(f"/proc/{promise.stem}/stat").read_bytes().rpartition(b")")[2].split()[0]
            return state != b"Z" and not promise.with_suffix(".outcome").exists()
        return False

    def collect(self, waits: bool) -> list[Outcome]:
        end = time.monotonic() + _SECONDS_FOR_RANKS * waits
        while time.monotonic() < end and any(map(self._is_awaited, self._folder.glob("*.rank"))):
            time.sleep(0.02)
        return [pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob("*.outcome"))]


def labelled(outcomes: list[Outcome]) -> dict[str, Outcome]:
    """A launcher may restart its ranks, and a script may start several jobs, so a rank can come twice."""
    found: dict[str, Outcome] = {}
    for number, each in enumerate(sorted(outcomes, key=lambda each: (each.rank is None, each.rank)), 1):
        label = f"process {number}" if each.rank is None else f"rank {each.rank}"
        found[f"{label} (process {number})" if label in found else label] = each
    return found


def present(outcomes: dict[str, Outcome], folder: Path | None, own_rank: int | None) -> None:
    """`own_rank` is set if a launcher has started `stepkit run` once for each rank. Only the first prints."""

    def badness(label: str) -> tuple[bool, int, int]:
        report = outcomes[label].report
        return report.min_budget > report.budget, report.overshoot_bytes, report.unswapped_peak_bytes

    worst = outcomes[label := max(outcomes, key=badness)]
    report, is_alone = worst.report, len(outcomes) == 1
    if not is_alone:
        report = dataclasses.replace(report, _first_sections=(_by_process(outcomes),))
    if not own_rank:
        peak = max(each.peak_bytes for each in outcomes.values())
        resident = max(each.process_peak_bytes for each in outcomes.values())
        place = "" if is_alone else f" in {label}"
        work = worst.work + (f" in each of {len(outcomes)} processes" if _are_alike(outcomes) else place)
        print_result(
            f"\nstepkit: {work}. Tensors peaked at {size_text(peak)}, and {'the' if is_alone else 'a'} "
            f"process at {size_text(resident)} resident. {worst.heading}{place}:\n\n{report}"
        )
    if not folder:
        return
    pages = {own_rank if is_alone else None: (report, worst.trace)}
    pages |= {each.rank: (each.report, each.trace) for each in outcomes.values() if each.rank is not None}
    names = []
    for rank, (page, trace) in pages.items():
        page.save(page_file := with_rank(folder / "memory.html", rank))
        trace.save(trace_file := with_rank(folder / "memory_trace.json", rank))
        names += [page_file.name, trace_file.name]
    print_result(f"\nWrote {', '.join(names)} in {folder}")


def _are_alike(outcomes: dict[str, Outcome]) -> bool:
    return len(outcomes) > 1 and len({each.work for each in outcomes.values()}) == 1


def _by_process(outcomes: dict[str, Outcome]) -> Section:
    rows = [
        Row(f"{label}: {each.work}", each.peak_bytes, size_text(each.peak_bytes), "", "saved")
        for label, each in outcomes.items()
    ]
    return Section("Peak of the tensors, by process", rows)
