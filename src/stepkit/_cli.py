"""The `stepkit` command."""

import argparse
import sys
from collections.abc import Sequence

from ._bench import report
from ._bench.workloads import WORKLOADS
from ._devices import info
from ._profile_command import profile
from ._run.command import run
from ._script import Program
from ._version import __version__
from .swap import Link, Trace
from .swap._planning import forecast
from .swap._report import make_report
from .swap._sizes import UNLIMITED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepkit", description="Native kernels for the training step.")
    parser.add_argument("--version", action="version", version=f"stepkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the code path in use, and the GPUs or why there are none")

    bench = commands.add_parser("bench", help="time the kernels beside PyTorch and NumPy")
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    bench.add_argument("--workload", action="append", choices=WORKLOADS, default=[], help="may be repeated")
    bench.add_argument("--rounds", type=int, default=7, help="timed calls of each way (default: 7)")

    profile = commands.add_parser("profile", help="time each layer of an unmodified PyTorch script")
    profile.add_argument("-o", "--output", metavar="DIR", default=".", help="for the files (default: here)")
    profile.add_argument("--steps", metavar="N", type=int, help="stop the script after N profiled steps")
    profile.add_argument("--warmup", metavar="N", type=int, default=1, help="steps to leave out (default: 1)")
    profile.add_argument("--depth", metavar="N", type=int, help="deepest layers to time; the model is 0")

    run = commands.add_parser("run", help="run an unmodified PyTorch script within a memory budget")
    run.add_argument("--budget", metavar="SIZE", help="such as 8GiB, 500MB or 80%% (default: only measure)")
    run.add_argument(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="never run wide layers in chunks or cut a compiled graph, which changes the last bits; "
        "or do so wherever it is quicker (default: only where a step would not fit)",
    )
    run.add_argument("-o", "--output", metavar="DIR", help="also write a chart and a trace there")
    for command in (profile, run):
        command.add_argument(
            "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
        )
        command.add_argument(
            "script",
            nargs=argparse.PARSER,
            help="a Python file, folder, zip file, module or command such as torchrun, then its arguments",
        )

    plan = commands.add_parser("plan", help="plan the swapping and recomputing for a saved trace")
    plan.add_argument("trace", help="a file from Trace.save")
    plan.add_argument("--budget", required=True, help="such as 8GiB, 500MB or 80%%")
    plan.add_argument("--bandwidth", type=float, default=25, help="GB/s, each way (default: 25)")
    plan.add_argument("--no-recompute", dest="recompute", action="store_false", help="only swap")
    plan.add_argument("--no-swap", dest="swap", action="store_false", help="only recompute")
    plan.add_argument("-o", "--output", metavar="HTML", help="also draw memory over time")
    return parser


def _plan(options: argparse.Namespace) -> None:
    link = Link(options.bandwidth, options.bandwidth)
    trace = Trace.load(options.trace)
    planned, budget = forecast(
        trace, options.budget, link, None, options.recompute, options.swap, as_report=True
    )
    result = make_report(budget, UNLIMITED, trace=trace.__reduce__()[1], **planned)
    print(result)
    if options.output:
        result.save(options.output)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    for name, least in (("rounds", 1), ("steps", 1), ("warmup", 0), ("depth", 0)):
        if (count := getattr(options, name, None)) is not None and count < least:
            parser.error(f"--{name} is {count}; expected at least {least}")
    if options.command == "plan" and not 0 < options.bandwidth < float("inf"):
        parser.error(f"--bandwidth is {options.bandwidth}; expected a number above 0")
    try:
        if options.command == "info":
            print(info())
        elif options.command == "plan":
            _plan(options)
        elif options.command in ("profile", "run"):
            program = Program(options.script, options.is_module)
            if options.command == "run":
                status = run(program, options.budget, options.output, options.exact)
            else:
                status = profile(program, options.output, options.steps, options.warmup, options.depth)
            program.pass_on_interrupt()
            return status
        else:
            report.run(options.device, options.workload, options.rounds)
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        print(f"stepkit: {error}", file=sys.stderr)
        return 1
    return 0
