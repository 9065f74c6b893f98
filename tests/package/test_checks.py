"""The checks that stand in for a GPU. Each passes what is right, and fails on a planted bug."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import check_kernels
import gpu_check
import pytest
import torch
from native_programs import CSRC, ROOT, SUPPORT, built, compile_cpp

pytestmark = pytest.mark.subprocess


def output_of(program, *arguments):
    return subprocess.check_output([built(program, program), *map(str, arguments)], text=True)


@pytest.mark.parametrize(
    ("right", "planted", "named"),
    [
        ("", "", None),
        ("void* unused[3]", "void* unused[2]", "Exchange::borrow"),
        ("uint16_t type_lanes", "uint8_t type_lanes", "Tensor::type_lanes"),
        ("kCudaManaged = 13", "kCudaManaged = 12", "kCudaManaged"),
    ],
)
def test_our_dlpack_declarations_match_the_header_that_pytorch_ships(tmp_path, right, planted, named):
    (tmp_path / "python").mkdir()
    (tmp_path / "python/dlpack.h").write_text((CSRC / "python/dlpack.h").read_text().replace(right, planted))
    include = Path(torch.__file__).parent / "include"
    done = compile_cpp("-fsyntax-only", f"-I{tmp_path}", f"-I{include}", SUPPORT / "native/dlpack_layout.cpp")
    assert f"static assertion failed: {named}" in done.stderr if named else done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_emulator_tells_right_programs_from_wrong_ones():
    lines = output_of("emulator_rules").splitlines()
    expected = {
        "barrier": "right",
        "no barrier": "wrong",
        "two barriers": "different barriers",
        "whole warps": "right",
        "half warps": "right",
        "a source outside the mask": "wrong",
        "a source that has exited": "wrong",
        "a lane outside its own mask": "is not in its shuffle's mask",
        "masks that differ": "a lane that never comes",
        "blocks that count on their order": "wrong",
        "one stream": "right",
        "an event between streams": "right",
        "no event between streams": "wrong",
        "the legacy and a per-thread stream": "right",
        "the host does not wait": "wrong",
        "a fork that is joined": "right",
        "a fork that is not": "Unjoined",
        "waiting for the stream": "Invalidated",
        "waiting for the device": "Invalidated",
        "allocating": "Invalidated",
        "pinning": "Invalidated",
        "querying an event": "Invalidated",
        "following an event from outside": "Invalidated",
    }
    verdicts = dict(line.split(": ", 1) for line in lines)
    assert {
        name: text if text in verdicts[name] else verdicts[name] for name, text in expected.items()
    } == expected


def test_which_cards_a_build_supports():
    none, by_ptx, by_code = range(3)
    cases = [
        ("75", 70, none),
        ("75", 75, by_code),
        ("75", 90, by_ptx),
        ("80-real", 89, by_code),
        ("86-real", 80, none),
        ("80-real", 90, none),
        ("90-virtual", 90, by_ptx),
        ("90a", 90, by_code),
        ("90a", 100, none),
        ("100f", 103, by_code),
        ("100f", 120, none),
        ("75-real, 80-real, 90-real, 100-real, 120", 110, none),
        ("75, 120", 121, by_code),
    ]
    verdicts = output_of("supported_cards", *(each for build, card, _ in cases for each in (build, card)))
    assert list(map(int, verdicts)) == [case[2] for case in cases]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_machine_code_check_finds_each_planted_fault():
    kernels = check_kernels.kernels_in(SUPPORT / "native/slow_kernels.cu")
    found = {kernel.name: " ".join(check_kernels.faults_of(kernel)) for kernel in kernels}
    assert found.pop("good_dense") == ""
    cooperating = {kernel.name for kernel in kernels if kernel.cooperates}
    assert ("has_a_variable_mask" in cooperating, "good_dense" in cooperating) == (True, False)
    expected = {
        "narrow_dense": "has 0 16-byte loads",
        "serial_dense": "has 1 16-byte loads",
        "copies_its_table": "local memory",
        "hoards_registers": "registers",
        "spills": "spills",
        "has_a_variable_mask": "divergence",
    }
    assert {name: text if text in found[name] else found[name] for name, text in expected.items()} == expected


STUCK = """
import ctypes

def test_fails():
    assert "a planted bug" == "the right answer"

def test_measures(record_property):
    record_property("figures", "norm 6.1x")

def test_hangs_where_ctrl_c_cannot_reach():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""


@pytest.mark.slow
def test_gpu_check_keeps_what_a_killed_stage_found_and_leaves_time_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 1)
    (tmp_path / "test_stuck.py").write_text(STUCK)
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    stages = [
        gpu_check.Stage({"tests": [*gpu_check.PYTEST, str(tmp_path / "test_stuck.py")]}, 1, environment),
        gpu_check.Stage({"next": [sys.executable, "-c", "print('ran')"]}, 1),
    ]
    start = time.monotonic()
    stuck, following = gpu_check.run_stages(stages, 20, tmp_path)
    assert time.monotonic() - start < 20
    assert (stuck.verdict, following.verdict, following.output) == ("TIMED OUT", "ok", "ran\n")
    for text in (
        "assert 'a planted bug' ==",
        "figures: norm 6.1x",
        "in test_hangs_where_ctrl_c_cannot_reach",
    ):
        assert text in stuck.output


def test_synccheck_is_given_tests_of_each_file_whose_threads_cooperate():
    """`make test-machine-code` checks that list of files against the kernels' instructions."""
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "cuda and not large"]
    chosen = subprocess.check_output([*command, *gpu_check.COOPERATING_TESTS], cwd=ROOT, text=True)
    assert all(f"{file}::" in chosen for file in gpu_check.COOPERATING.values())
    assert "test_adamw.py::test_any_layout_of_weight_and_gradient[cuda-dtype0-8]" in chosen
    assert all(f"reference_sum[cuda-2-{bits}]" in chosen for bits in (1, 2, 4, 8))
