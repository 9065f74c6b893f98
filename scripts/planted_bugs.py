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
    "half a mask": Bug("csrc/cuda/elements.cuh", "0xffffffffu;", "0xffffu;", "quantizer cuda and by_hand"),
    "a wait during capture": Bug(
        "csrc/cuda/elementwise.cu",
        "  const DeviceScope scope(queue.device);\n",
        "  const DeviceScope scope(queue.device);\n  synchronize_stream(queue);\n",
        "emulated_streams leave_a_capture_valid",
    ),
    "a used event in a graph": Bug(
        "csrc/cuda/event.cpp", " || capturing || captured_) {", ") {", "emulated_streams replay_in_a_graph"
    ),
    "an eviction that waits for one stream": Bug(
        "csrc/budget/engine/store.cpp",
        "if (stream != stream_) host_.order_after(stream);",
        "static_cast<void>(stream);",
        "emulated_streams an_eviction",
    ),
    "memory freed before other streams are done": Bug(
        "csrc/budget/engine/store.cpp",
        "if (stream != buffer.alloc_stream) cuda::order_after({device_, buffer.alloc_stream}, stream);",
        "static_cast<void>(stream);",
        "emulated_streams not_reused",
    ),
    "a copy that does not follow the work": Bug(
        "csrc/budget/engine/pinned_tier.cpp",
        "    cuda::order_after(queue, stream);\n",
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
        "csrc/budget/engine/engine.cpp",
        "  if (!meter_.usage()) return 0;\n  if (ran_out_)",
        "  if (op != SIZE_MAX) return 0;\n  if (ran_out_)",
        "swap_models cuda and test_models and not managed",
    ),
    "a passive step that keeps its graph alive": Bug(
        "csrc/torch/passive.cpp", "    sampled_.detach_all();\n", "", "passive is_freed"
    ),
    "a passive step whose outputs follow new data": Bug(
        "csrc/torch/saved_tensors.cpp",
        "SampledSaves::detach_in_all_steps(), ",
        "",
        "passive as_autograd_does",
    ),
    "a passive step that never gives up its gradients": Bug(
        "csrc/torch/passive.cpp",
        "backward_passes > passes_before_step_",
        "backward_passes < passes_before_step_",
        "passive departs_in_backward",
    ),
    "any driver will do": Bug(
        "csrc/cuda/inventory.cpp", "driver_version < kOldestDriver", "driver_version < 0", "driver old", False
    ),
    "any card will do": Bug(
        "csrc/cuda/inventory.cpp",
        "card.why_unusable = why_unusable(card, found.driver_version);",
        "card.why_unusable = why_unusable(card, found.driver_version).substr(0, 0);",
        "driver unsupported",
        False,
    ),
}


def build(emulated: bool) -> dict[str, str]:
    """Builds the copy as it now is, unoptimised to save time. Returns the environment that imports it."""
    folder = WORK / ("emulated" if emulated else "cuda")
    environment = os.environ | {
        "PYTHONPATH": str(folder / "site"),
        "STEPKIT_CUDA": "ON",
        "STEPKIT_WERROR": "OFF",
    }
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--no-deps", "--upgrade"]
    places = [f"--target={folder}/site", f"-Cbuild-dir={folder}/tree"]
    defines = [
        f"-Ccmake.define.{each}"
        for each in (f"STEPKIT_EMULATE_CUDA={emulated}", "CMAKE_CXX_FLAGS_RELEASE=-O0")
    ]
    subprocess.run([*install, *places, *defines, WORK / "source"], env=environment, check=True)
    return environment


def passes(tests: str, environment: dict[str, str]) -> bool:
    file, _, expression = tests.partition(" ")
    (path,) = ROOT.glob(f"tests/*/test_{file}.py")
    pytest = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", str(path)]
    done = subprocess.run(
        [*pytest, "-k", expression], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode > 1:
        sys.exit(done.stdout)
    return done.returncode == 0


def is_found(bug: Bug) -> bool:
    path = WORK / "source" / bug.file
    text = path.read_text()
    if text.count(bug.right) != 1:
        sys.exit(f"{bug.file} no longer has {bug.right!r} once; plant this bug anew")
    path.write_text(text.replace(bug.right, bug.wrong))
    try:
        return not passes(bug.tests, build(bug.emulated))
    finally:
        path.write_text(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the bugs with this in their name")
    words = parser.parse_args().words
    chosen = {name: bug for name, bug in BUGS.items() if words in name}
    # A file that kept its date could look older than what was built with a bug in it.
    for part in ("cmake", "csrc", "src", "tests/support/emulator"):
        shutil.copytree(ROOT / part, WORK / "source" / part, copy_function=shutil.copy, dirs_exist_ok=True)
    for part in ("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / part, WORK / "source")
    clean = {emulated: build(emulated) for emulated in {bug.emulated for bug in chosen.values()}}
    for tests, emulated in {(bug.tests, bug.emulated) for bug in chosen.values()}:
        if not passes(tests, clean[emulated]):
            sys.exit(f"{tests}: these tests fail with no bug planted")
    missed = 0
    for name, bug in chosen.items():
        missed += not (found := is_found(bug))
        print(f"{'found' if found else 'MISSED':<7} {name}", flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
