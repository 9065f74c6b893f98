"""Builds the programs and libraries of native/, once for all of the tests' processes."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT, CSRC = ROOT / "tests/support", ROOT / "csrc"


@functools.cache
def built(target, file=None, **definitions):
    """The path of a target of native/CMakeLists.txt, whose `file` is `<target>.so` by default."""
    folder = ROOT / "build/test-programs" / ("torch" if definitions else "plain")
    folder.mkdir(parents=True, exist_ok=True)
    # The compiler is not to run under a preloaded sanitizer.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"LD_PRELOAD": "", "PATH": path}
    configure = [
        "-S",
        SUPPORT / "native",
        "-B",
        folder,
        *(f"-D{name}={each}" for name, each in definitions.items()),
    ]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in (configure, ["--build", folder, "--target", target]):
            done = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return str(folder / (file or f"{target}.so"))


def compile_cpp(*arguments):
    """For a test that changes the source first."""
    command = [os.environ.get("CXX", "c++"), "-std=c++17", *arguments]
    return subprocess.run(command, capture_output=True, text=True)
