"""Runs a program within a budget, and says where its memory went."""

import atexit
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from .._imports import hide_standard_modules
from .._script import Program, output_folder, print_problem
from ..swap._sizes import UNLIMITED, parse_size
from .outcome import Mailbox, labelled, present
from .process import Process, Settings


def _why_no_report(process: Process) -> str | None:
    if not process.budget:
        return "the script did not import PyTorch, so there is no report"
    if process.budget.has_yielded or process.budget.has_seen_a_model:
        return None  # a message or a traceback has said why
    return "no call of a module with parameters was seen, so there is no report and no budget was kept"


def _report(process: Process, mailbox: Mailbox, folder: Path | None, status: int) -> int:
    own = process.finish(failed=status != 0)
    others = mailbox.collect(waits=status == 0)
    if not (outcomes := labelled([*filter(None, [own]), *others])):
        if reason := _why_no_report(process):
            print_problem(reason)
        return status
    present(outcomes, folder, None if others else process.rank)
    for label, outcome in outcomes.items():
        for problem in outcome.problems:
            print_problem(f"in {label}, {problem}" if len(outcomes) > 1 else problem)
    return status or int(any(each.did_not_fit for each in outcomes.values()))


def _finish(process: Process, settings: Settings, status: int) -> int:
    """A forked child that returns here has nothing to report."""
    if os.getpid() != settings.first_pid:
        return status
    try:
        return _report(
            process, Mailbox(settings.mailbox), Path(settings.folder) if settings.folder else None, status
        )
    except (OSError, RuntimeError, MemoryError) as error:
        print_problem(f"the report could not be made: {error}")
        return status or 1
    finally:
        shutil.rmtree(settings.mailbox, ignore_errors=True)


def run(program: Program, budget: str | None, output: str | None, exact: bool | None) -> int:
    parse_size("run", "--budget", UNLIMITED if budget is None else budget)
    folder = None if output is None else str(output_folder(output))
    settings = Settings(budget, exact, tempfile.mkdtemp(prefix="stepkit-"), folder, os.getpid())
    process, status = Process(settings, is_first=True), 1
    try:
        status = program.run()
    finally:
        status = _finish(process, settings, status)
    return status


def begin_in_child(text: str, loaded_before: Collection[str]) -> None:
    """A script that replaces itself, by `os.exec*`, is still the first process, and so makes the report."""
    settings = Settings(*json.loads(text))
    process = Process(settings, is_first := os.getpid() == settings.first_pid)
    if is_first:
        atexit.register(lambda: _finish(process, settings, int(hasattr(sys, "last_value"))))
    hide_standard_modules(loaded_before)
