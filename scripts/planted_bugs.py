"""Plants one bug at a time in a copy of the source, and checks that the tests without a GPU find each."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "planted"


class Bug(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str  # a file of tests, and then an expression for -k
    emulated: bool = True


BUGS = {
    "a kernel in the default stream": Bug(
        "csrc/cuda/reduce.cu",
        "launch(finish, 1, kThreads, queue.stream,",
        "launch(finish, 1, kThreads, 0,",
        "norms cuda and long_lists",
    ),
    "the host reads without waiting": Bug(
        "csrc/cuda/reduce.cu", "  synchronize_stream(queue);\n", "", "cuda span_the_cpu"
    ),
    "no barrier": Bug("csrc/cuda/reduce.cu", "  __syncthreads();\n", "", "norms cuda and long_lists"),
    "half a mask": Bug("csrc/cuda/exchange.cu", "0xffffffffu;", "0xffffu;", "quantizer cuda and by_hand"),
    "a wait during capture": Bug(
        "csrc/cuda/transform.cu",
        "  const DeviceScope scope(queue.device);\n",
        "  const DeviceScope scope(queue.device);\n  synchronize_stream(queue);\n",
        "emulated_streams leave_a_capture_valid",
    ),
    "a used event in a graph": Bug(
        "csrc/cuda/event.cpp", " || capturing || captured_) {", ") {", "emulated_streams replay_in_a_graph"
    ),
    "an eviction that follows one stream": Bug(
        "csrc/swap/engine/store.cpp",
        "if (stream != stream_) host_.follow(stream);",
        "static_cast<void>(stream);",
        "emulated_streams an_eviction",
    ),
    "memory freed before other streams are done": Bug(
        "csrc/swap/engine/store.cpp",
        "if (stream != buffer.home) cuda::follow({device_, buffer.home}, stream);",
        "static_cast<void>(stream);",
        "emulated_streams random_programs",
    ),
    "a copy that does not follow the work": Bug(
        "csrc/swap/engine/pinned_tier.cpp",
        "    cuda::follow(queue, stream);\n",
        "    static_cast<void>(stream);\n",
        "emulated_streams random_programs",
    ),
    "a profiler that looks for backward in its own thread": Bug(
        "csrc/timing/layers.cpp",
        "return passes_.empty() ? nullptr : passes_.back();",
        "return nullptr;",
        "layer_profiler another and checkpoint",
    ),
    "a scheduler that ignores the allocator's count": Bug(
        "csrc/swap/engine/moves.cpp",
        "  if (!usage_) return 0;\n",
        "  if (op != SIZE_MAX) return 0;\n",
        "swap_models cuda and test_models and not managed",
    ),
    "any driver will do": Bug(
        "csrc/cuda/census.cpp", "driver_version < kOldestDriver", "driver_version < 0", "driver old", False
    ),
    "any card will do": Bug(
        "csrc/cuda/census.cpp",
        "card.obstacle = obstacle_of(card, found.driver_version);",
        "card.obstacle = obstacle_of(card, found.driver_version).substr(0, 0);",
        "driver unsupported",
        False,
    ),
}


def passes(bug: Bug) -> bool:
    """Builds the copy as it now is, and runs the bug's tests on it."""
    kind = "emulated" if bug.emulated else "cuda"
    site, tree = WORK / kind / "site", WORK / kind / "tree"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-build-isolation",
        "--no-deps",
        "--upgrade",
    ]
    options = [
        f"--target={site}",
        f"-Cbuild-dir={tree}",
        f"-Ccmake.define.STEPKIT_EMULATE_CUDA={bug.emulated}",
    ]
    environment = os.environ | {"PYTHONPATH": str(site), "STEPKIT_CUDA": "ON", "STEPKIT_WERROR": "OFF"}
    subprocess.run([*install, *options, WORK / "source"], env=environment, check=True)
    file, _, expression = bug.tests.partition(" ")
    pytest = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", f"tests/test_{file}.py"]
    done = subprocess.run(
        [*pytest, "-k", expression], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode > 1:
        sys.exit(done.stdout)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the bugs with this in their name")
    words = parser.parse_args().words
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    # Copies that kept their dates could look older than what was built with a bug in it.
    shutil.copytree(ROOT, WORK / "source", ignore=ignored, copy_function=shutil.copy, dirs_exist_ok=True)
    missed = 0
    for name, bug in BUGS.items():
        if words not in name:
            continue
        path = WORK / "source" / bug.file
        text = path.read_text()
        if text.count(bug.right) != 1:
            sys.exit(f"{name}: {bug.file} has changed; plant this bug anew")
        if not passes(bug):
            sys.exit(f"{name}: its tests fail without it")
        path.write_text(text.replace(bug.right, bug.wrong))
        try:
            is_found = not passes(bug)
        finally:
            path.write_text(text)
        missed += not is_found
        print(f"{'found' if is_found else 'MISSED':<7} {name}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
