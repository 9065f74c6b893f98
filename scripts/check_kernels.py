"""Compiles the kernels for sm_90, and reads their machine code for what would make them slow."""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpu_check import COOPERATING

CSRC = Path(__file__).resolve().parent.parent / "csrc"
# With more, fewer than four blocks of 256 threads, or three, fit on a multiprocessor.
MOST_REGISTERS = 64
MOST_REGISTERS_FOR_FLOAT64 = 80
LOADS_IN_FLIGHT = 4  # kLoads
_DIVERGENCE = {"BRA.DIV", "MATCH.ANY", "WARPSYNC"}  # with a constant, whole mask the last is WARPSYNC.ALL
_PROPERTIES = re.compile(
    r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*Used (\d+) registers"
)


@dataclass
class Kernel:
    name: str
    stack_bytes: int
    spilled_bytes: int
    registers: int
    opcodes: list[str]

    @property
    def cooperates(self) -> bool:
        return any(
            opcode.startswith(("SHFL", "BAR", "LDS", "STS", "VOTE", "REDUX")) for opcode in self.opcodes
        )


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout + done.stderr


def kernels_in(source: Path) -> list[Kernel]:
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    nvdisasm = next(file.locate() for file in files if file.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        options = ["-std=c++17", "-O3", "-DNDEBUG", "-cubin", "-arch=sm_90", "--resource-usage", f"-I{CSRC}"]
        usage = _run("nvcc", *options, source, "-o", cubin.name)
        _, *sections = re.split(r"^\.text\.(\w+):$", _run(nvdisasm, "--print-code", cubin.name), flags=re.M)
    code = dict(zip(sections[::2], sections[1::2], strict=True))
    found = _PROPERTIES.findall(usage)
    if not found or {symbol for symbol, *_ in found} != code.keys():
        sys.exit(f"{source}: nvcc and nvdisasm do not list the same kernels; has their output changed?")
    return [
        Kernel(
            re.sub(
                r"stepkit::|cuda::|\(anonymous namespace\)::|^void ",
                "",
                _run("c++filt", "-p", symbol).strip(),
            ),
            int(stack),
            int(spilled),
            int(registers),
            re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code[symbol], re.M),
        )
        for symbol, stack, spilled, registers in found
    ]


def _load_bits(name: str) -> int:
    """A dense kernel's wider side moves in 16 bytes, so one that only reads the narrower loads less."""
    if match := re.search(r"<Copy, List<(\w+), (\w+)>", name):
        target, source = ({"double": 8, "float": 4}.get(kind, 2) for kind in match.groups())
        return 128 * source // max(target, source)
    return 128


def _most_loads_together(opcodes: list[str], bits: int) -> int:
    """Of that width, with no store to memory, shuffle or barrier between them."""
    load = re.compile(rf"LDG\.E{'' if bits == 32 else f'.{bits}'}(\.CONSTANT)?")
    most = run = 0
    for opcode in opcodes:
        run = 0 if opcode.startswith(("STG", "SHFL", "BAR")) else run + bool(load.fullmatch(opcode))
        most = max(most, run)
    return most


def faults_of(kernel: Kernel) -> Iterator[str]:
    if kernel.spilled_bytes:
        yield f"spills {kernel.spilled_bytes} bytes"
    elif kernel.stack_bytes:
        yield f"keeps {kernel.stack_bytes} bytes in local memory, perhaps a copy of its table"
    if kernel.registers > (MOST_REGISTERS_FOR_FLOAT64 if "double" in kernel.name else MOST_REGISTERS):
        yield f"takes {kernel.registers} registers"
    # A strided kernel's threads leave their loop apart, and it shuffles only once, at the end.
    if "_strided" not in kernel.name and _DIVERGENCE & set(kernel.opcodes):
        yield "guards its shuffles against divergence"
    if "_dense" in kernel.name:
        bits = _load_bits(kernel.name)
        if (loads := _most_loads_together(kernel.opcodes, bits)) < LOADS_IN_FLIGHT:
            yield f"has {loads} {bits // 8}-byte loads together; expected {LOADS_IN_FLIGHT}"
        if bits < 128 and kernel.opcodes.count("STG.E.128") < LOADS_IN_FLIGHT:
            yield "has too few 16-byte stores"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="default: all of stepkit's")
    parser.add_argument("--list", action="store_true", help="print every kernel's registers")
    options = parser.parse_args()
    sources = options.sources or sorted(CSRC.glob("cuda/*.cu"))
    with ThreadPoolExecutor() as pool:
        by_file = dict(zip((each.stem for each in sources), pool.map(kernels_in, sources), strict=True))
    kernels = [kernel for found in by_file.values() for kernel in found]
    if options.list:
        print(*(f"{kernel.registers:>4}  {kernel.name}" for kernel in kernels), sep="\n")
    faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in faults_of(kernel)]
    faults += [
        f"{file}.cu has threads that cooperate, but gpu_check.py gives racecheck no tests of it"
        for file, found in by_file.items()
        if file not in COOPERATING and any(kernel.cooperates for kernel in found)
    ]
    print(*faults, f"{len(kernels)} kernels for sm_90, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
