"""The `stepkit` command."""

import argparse
import sys
from collections.abc import Sequence

from ._bench import report
from ._bench.workloads import WORKLOADS
from ._devices import info
from ._version import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stepkit", description="Native kernels for the training step.")
    parser.add_argument("--version", action="version", version=f"stepkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the code path in use, and the GPUs or why there are none")

    bench = commands.add_parser("bench", help="time the kernels beside PyTorch and NumPy")
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    bench.add_argument("--workload", action="append", choices=WORKLOADS, default=[], help="may be repeated")
    bench.add_argument("--rounds", type=int, default=7, help="timed calls of each way (default: 7)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "bench" and options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; expected at least 1")
    try:
        if options.command == "info":
            print(info())
        else:
            report.run(options.device, options.workload, options.rounds)
    except (ValueError, RuntimeError) as error:
        print(f"stepkit: {error}", file=sys.stderr)
        return 1
    return 0
