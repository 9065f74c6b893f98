"""Builds for this machine's GPU, then tests, sanitizes and benchmarks on it, offline and within 8 minutes.

It uses the packages of the Python that runs it, and installs nothing into that Python. The swap benchmarks
take a run of their own.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 470
GRACE_SECONDS = 5  # between Ctrl-C, after which pytest still prints its summary, and the kill
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "-p",
    "no:benchmark",  # where that plugin is installed, it warns of parallel runs, and warnings are errors
    "-p",
    "report_at_once",
    "--tb=short",
]
QUANTIZER_TESTS = "tests/parallel/test_quantizer.py"
KERNEL_TESTS = [
    f"tests/kernels/test_{name}.py" for name in ("norms", "updates", "packing", "cuda", "checksums")
]
ADAMW_TESTS = "tests/optimizer/test_adamw.py"
KERNEL_TESTS += [QUANTIZER_TESTS, ADAMW_TESTS]
# Each CUDA file with shared memory, a barrier or a shuffle, and the tests that run its kernels.
COOPERATING = {
    "reduce": "tests/kernels/test_norms.py",
    "checksum": "tests/kernels/test_checksums.py",
    "exchange": QUANTIZER_TESTS,
    "adamw": ADAMW_TESTS,
}
COOPERATING_TESTS = [
    *COOPERATING.values(),
    "-k",
    "any_layout or long_lists or gives_the_reference_codes or the_same_bits_and_the_reference_sum",
]


@dataclass
class Stage:
    """Commands that run side by side, each with a name."""

    commands: dict[str, list[str]]
    share: float  # of the time, against the other stages'
    environment: dict[str, str] = field(default_factory=dict)
    is_needed: bool = False  # by the stages after it


@dataclass
class Outcome:
    name: str
    verdict: str
    seconds: float
    output: str


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for number in (signal.SIGINT, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())


def run_stage(stage: Stage, seconds: float, work: Path) -> list[Outcome]:
    print(f"{', '.join(stage.commands)}: at most {seconds:.0f} s", flush=True)
    start = time.monotonic()
    environment = os.environ | {
        "PYTHONPATH": f"{work / 'site'}{os.pathsep}{ROOT / 'scripts'}",
        "PYTHONUNBUFFERED": "1",
        "STEPKIT_CUDA": "ON",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        **stage.environment,
    }
    processes = {}
    for name, command in stage.commands.items():
        with (work / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
    verdicts = dict.fromkeys(processes, "TIMED OUT")
    try:
        for name, process in processes.items():
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(start + seconds - GRACE_SECONDS - time.monotonic())
                verdicts[name] = "FAILED" if status else "ok"
    finally:
        _stop([process for process in processes.values() if process.poll() is None])
    return [
        Outcome(name, verdict, time.monotonic() - start, (work / f"{name}.log").read_text(errors="replace"))
        for name, verdict in verdicts.items()
    ]


def run_stages(stages: Sequence[Stage], seconds: float, work: Path) -> Iterator[Outcome]:
    """Each stage gets its share of the time that is left, so the last is never starved."""
    deadline = time.monotonic() + seconds
    for index, stage in enumerate(stages):
        share = stage.share / sum(later.share for later in stages[index:])
        outcomes = run_stage(stage, share * (deadline - time.monotonic()), work)
        yield from outcomes
        if stage.is_needed and outcomes[0].verdict != "ok":
            return


def build(work: Path) -> list[Stage]:
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    places = ["--upgrade", f"--target={work / 'site'}", f"--config-settings=build-dir={work / 'tree'}"]
    script = "import stepkit; print(stepkit.info()); raise SystemExit(not stepkit.cuda_available())"
    return [
        Stage({"build": [sys.executable, "-m", "pip", "install", *offline, *places, "."]}, 9, is_needed=True),
        Stage({"card": [sys.executable, "-c", script]}, 1.5, is_needed=True),
    ]


def tests() -> Stage:
    """The tests are bound by the host, and too slow for one process. So several share the card."""
    processes = ["--numprocesses=auto", "--maxprocesses=14", "--dist=worksteal"]
    command = [*PYTEST, *processes, "--require-cuda", "-m", "(cuda or gpu) and not hub"]
    # Containers run as root, which Open MPI refuses unless it is told twice.
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return Stage({"tests": command}, 8, {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", **as_root})


def sanitizers() -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        return Stage({"sanitizer": [sys.executable, "-c", "exit('compute-sanitizer was not found')"]}, 1)
    options = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=stepkit"]
    pytest = [*PYTEST, "--require-cuda", "-m", "cuda and not large"]
    selections = {"memcheck": KERNEL_TESTS, "racecheck": COOPERATING_TESTS, "synccheck": COOPERATING_TESTS}
    commands = {
        tool: [program, f"--tool={tool}", *options, *pytest, *chosen] for tool, chosen in selections.items()
    }
    # With PyTorch's cache, a stray access would land in memory that is allocated.
    return Stage(commands, 3.5, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def benchmarks() -> Stage:
    return Stage({"benchmarks": [*PYTEST, "bench", "--device=cuda", "-k", "not (swap or losses)"]}, 4)


def swap_benchmarks() -> Stage:
    files = ["bench/test_recompute_gpu.py", "bench/test_swap_gpu.py", "bench/test_swap_large_model.py"]
    files.insert(1, "bench/test_any_model.py")
    return Stage(
        {"benchmarks": [*PYTEST, *files, "bench/test_optimizer.py::test_swapped_state", "--device=cuda"]}, 14
    )


def main() -> int:
    named: dict[str, Callable[[], Stage]] = {each.__name__: each for each in (tests, sanitizers, benchmarks)}
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--swap", action="store_true", help="run only the swap benchmarks")
    choice.add_argument("--only", choices=named, help="give all the time after the build to one stage")
    options = parser.parse_args()
    chosen = [swap_benchmarks] if options.swap else [named[options.only]] if options.only else named.values()
    work = ROOT / "build" / "gpu-check"
    work.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for outcome in run_stages([*build(work), *(stage() for stage in chosen)], SECONDS, work):
        outcomes.append(outcome)
        if outcome.verdict != "ok" or outcome.name in ("card", "benchmarks"):
            print(f"\n--- {outcome.name}", *outcome.output.splitlines()[-150:], "", sep="\n", flush=True)

    print(f"\nFull logs are in {work.relative_to(ROOT)}.\n")
    for outcome in outcomes:
        lines = outcome.output.strip().splitlines() or [""]
        summary = next((line for line in lines if line.startswith("Targets missed")), lines[-1])
        print(
            f"{outcome.name:<11} {outcome.verdict:<9} {outcome.seconds:>4.0f} s  {summary.strip('= ')[:80]}"
        )
    return any(outcome.verdict != "ok" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
