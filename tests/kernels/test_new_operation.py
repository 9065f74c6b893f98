"""An operation that is added as docs/internals.md says runs on both back ends."""

import re
import subprocess

import pytest
from native_programs import CSRC, SUPPORT, compile_cpp

pytestmark = pytest.mark.subprocess
MOMENTUM = """
struct Momentum {
  static constexpr Role kOperands[] = {kUpdated, kUpdated, kOutput, kInput};
  using Types = List<List<float, float, float, float>, List<float, float, float, double>>;
  static constexpr bool kComplex = true;
  double decay, rate;

  template <class A>
  STEPKIT_INLINE auto formula() const {
    return [keep = A(decay), step = A(rate)](auto& weight, auto& velocity, auto& change, auto gradient) {
      velocity = keep * velocity + gradient;
      weight -= change = step * velocity;
    };
  }
};
"""
PROGRAM = SUPPORT / "native/new_operation.cpp"


def add_operation(folder, registered):
    text = (CSRC / "core/operations.h").read_text().replace("struct Lerp {", MOMENTUM + "struct Lerp {")
    (folder / "core").mkdir()
    (folder / "core/operations.h").write_text(text.replace("Lerp>;", "Momentum>;") if registered else text)
    return f"-I{folder}", f"-I{CSRC}"


@pytest.mark.slow
def test_four_operands_with_parameters_of_their_own(tmp_path):
    emulator = SUPPORT / "emulator"
    sources = [*CSRC.glob("core/*.cpp"), *CSRC.glob("cpu/*.cpp"), CSRC / "ops/call.cpp", PROGRAM]
    sources = [path for path in sources if "loops" not in path.name]
    (tmp_path / "host.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    gpu = ["cuda_runtime.h", CSRC / "cuda/device.cpp", CSRC / "cuda/elementwise.cu"]
    shared = "int* shared() { __shared__ int some; return &some; }"  # the emulator expects some
    (tmp_path / "gpu.cpp").write_text("".join(f'#include "{path}"\n' for path in gpu) + shared)
    # One set of loops stands for all three.
    names = "avx2_loops avx512_loops STEPKIT_ISA_LOOPS"
    loops = [f"-D{name}=baseline_loops" for name in names.split()]
    loops += ["-DSTEPKIT_ISA_EXCHANGE=baseline_exchange", "-DSTEPKIT_ISA_ADAMW=baseline_adamw"]
    built = compile_cpp(
        *add_operation(tmp_path, registered=True),
        *(*loops, '-DSTEPKIT_ISA_NAME="baseline"'),
        *(tmp_path / "host.cpp", tmp_path / "gpu.cpp", CSRC / "cpu/loops.cpp", *emulator.glob("*.cpp")),
        *(f"-I{emulator}/include", "-o", tmp_path / "program"),
    )
    assert built.returncode == 0, built.stderr
    output = subprocess.check_output(tmp_path / "program", text=True)
    assert re.sub(r"\[\d]", "[0]", output).splitlines() == [
        "cpu: 0 0 0 0",
        "cuda:0: 0 0 0 0",
        "momentum: c[0] shares memory with a[0]; expected targets that do not overlap",
        "momentum: no kernel takes float32 float64 float32 float32, at a[0]",
    ]


def test_one_that_is_not_registered_does_not_compile(tmp_path):
    errors = compile_cpp(*add_operation(tmp_path, registered=False), "-fsyntax-only", PROGRAM).stderr
    assert "Work<stepkit::Momentum>" in next(line for line in errors.splitlines() if "error:" in line)
