"""`stepkit profile`: runs a program with a layer profiler around it."""

import contextlib
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from ._imports import after_import
from ._script import Program, output_folder, print_problem, print_result

# Loaded now, before a file of the script's could replace the `csv` or `html` that they import.
from ._timing import exports, page  # noqa: F401
from ._timing.ranks import with_rank

if TYPE_CHECKING:
    from .torch._profiling.discovery import ScriptProfiler

_FILES = ("profile.csv", "trace.json", "profile.html")
_SECONDS_FOR_RANKS = 60


class _EnoughSteps(SystemExit):
    """Is not caught by `except Exception`, but runs the script's `finally` blocks."""


def _report(profiler: "ScriptProfiler", folder: Path) -> None:
    paths = [with_rank(folder / name, profiler.rank) for name in _FILES]
    tables = profiler.write_all(paths)
    written = f"Wrote {', '.join(path.name for path in paths)} in {folder}"
    print_result(written if profiler.rank else f"\n{tables}\n\n{written}")


def profile(program: Program, output: str, steps: int | None, warmup: int, depth: int | None) -> int:
    folder = output_folder(output)
    profilers: list[ScriptProfiler] = []

    def after_step(count: int) -> None:
        if steps is not None and count >= steps and not program.is_in_fork():
            raise _EnoughSteps(0)

    def begin() -> None:
        from .torch._profiling.discovery import ScriptProfiler

        profilers.append(ScriptProfiler(warmup, depth, after_step).__enter__())

    options = {"--output": folder, "--steps": steps, "--warmup": warmup, "--depth": depth}
    given = [f"{name}={value}" for name, value in options.items() if value is not None]
    ranks = program.start_ranks_under(["-m", "stepkit", "profile", *given])
    after_import("torch", begin)
    status = program.run()
    if program.is_in_fork():
        return status
    status = _finish(profilers, folder, status)
    # They end when this rank does, and still have their files to write.
    for rank in ranks if status == 0 else ():
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.wait(_SECONDS_FOR_RANKS)
    return status


def _finish(profilers: list["ScriptProfiler"], folder: Path, status: int) -> int:
    if not profilers:
        print_problem("the script did not import PyTorch, so there is no profile")
        return status
    try:
        profilers[0].__exit__(None, None, None)
        _report(profilers[0], folder)
    except (OSError, RuntimeError) as error:
        print_problem(f"the profile could not be written: {error}")
        return status or 1
    return status
