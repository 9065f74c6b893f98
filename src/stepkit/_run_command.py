"""`stepkit run`: runs a program on virtual memory and within a budget, and says where its memory went."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from ._core import size_text
from ._imports import after_import
from ._memory import use_cpu_allocator, use_virtual_memory
from ._script import Program, output_folder, print_problem, print_result
from ._timing.ranks import rank_in_job, with_rank
from .swap._sizes import UNLIMITED, Size, parse_size

if TYPE_CHECKING:
    from .torch._budget.script import ScriptBudget


def _process_peak() -> str:
    found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return size_text(1024 * int(found[1])) if found else "unknown"


def _report(budget: "ScriptBudget", folder: Path | None, failed: bool) -> None:
    if budget.has_yielded:
        print_problem("the script set a budget of its own, and was left alone from then on")
        return
    if not (largest := budget.finish(failed)):
        if budget.has_seen_a_model:  # its first step was refused, and the traceback says why
            return
        print_problem(
            "no call of a module with parameters was seen, so there is no report and no budget was "
            "kept. A call in another thread or process, or from inside a compiled function, cannot be seen"
        )
        return
    (report, trace), rank = largest, rank_in_job()
    if not rank:
        steps = f"{budget.steps} steps" if budget.steps > 1 else "1 step"
        print_result(
            f"\nstepkit: {steps}. Their tensors peaked at {size_text(budget.highest_peak)}, "
            f"and the process at {_process_peak()} resident. The largest step:\n\n{report}"
        )
    if folder:
        report.save(page := with_rank(folder / "memory.html", rank))
        trace.save(steps_file := with_rank(folder / "memory_trace.json", rank))
        print_result(f"\nWrote {page.name}, {steps_file.name} in {folder}")


def run(program: Program, budget: str | None, output: str | None, exact: bool | None) -> int:
    size: Size = UNLIMITED if budget is None else budget
    parse_size("run", "--budget", size)
    folder = None if output is None else output_folder(output)
    budgets: list[ScriptBudget] = []

    def begin() -> None:
        from .torch._budget.script import ScriptBudget

        budgets.append(ScriptBudget(size, exact))
        budgets[0].follow()

    if budget is None:
        use_cpu_allocator()  # the report needs its count of the tensors; a GPU's allocator has its own
    else:
        use_virtual_memory()
    after_import("torch", begin)
    status = program.run()
    if program.is_in_fork():
        return status
    if not budgets:
        print_problem("the script did not import PyTorch, so there is no report")
        return status
    try:
        _report(budgets[0], folder, failed=status != 0)
    except (OSError, RuntimeError, MemoryError) as error:
        print_problem(f"the report could not be made: {error}")
        return status or 1
    if excused := budgets[0].most_excused_bytes:
        print_problem(f"after an evaluation the script needed {size_text(excused)}, which is over the budget")
    if overrun := budgets[0].overrun:
        print_problem(f"the last step did not fit: {overrun}")
    return status or int(bool(overrun))
