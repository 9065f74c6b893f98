"""stepkit.distributed under mpiexec."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import TIMEOUT, mpiexec

pytestmark = pytest.mark.subprocess


def run(size, *arguments):
    return subprocess.run([*mpiexec(size), *arguments], capture_output=True, text=True, timeout=2 * TIMEOUT)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.slow(but="2")
def test_every_collective_works_without_pytorch(size):
    done = run(size, Path(__file__).parents[1] / "support/collective_cases.py")
    assert done.stdout.count("passed;") == size, done.stderr


def test_a_dead_rank_ends_the_job():
    script = """if 1:
        import os, numpy, stepkit
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank:
            os._exit(3)
        stepkit.distributed.all_reduce_(numpy.ones(3), MPI.COMM_WORLD)
        print("summed")"""
    done = run(2, "-c", script)
    assert done.returncode != 0
    assert "summed" not in done.stdout


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.slow
def test_the_optimizers_take_a_communicator():
    script = f"""if 1:
        import sys
        sys.path[:0] = {sys.path!r}
        import test_data_parallel as parallel, test_block_momentum as block, test_gradient_sums as sums
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        parallel.equals_one_process(world.rank, world.size, "adam", "cpu", world)
        parallel.replicas_stay_identical(world.rank, world.size, 1, "cpu", world)
        block.follows_the_formulas(world.rank, world.size, True, "cpu", world)
        sums.sums_whichever_gradients_exist(world.rank, world.size, "cpu", world)
        print("passed;", end="", flush=True)"""
    done = run(2, "-c", script)
    assert done.stdout.count("passed;") == 2, done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_numpy_example_equals_one_process(device):
    def losses(size, bits):
        script = Path(__file__).parents[2] / "examples" / "mpi_classifier.py"
        done = run(size, script, "--bits", bits, "--device", device)
        assert done.returncode == 0, done.stderr
        return [float(line.split()[-1]) for line in done.stdout.splitlines()]

    alone = losses(1, "32")
    assert alone[-1] < 0.2 * alone[0]
    assert losses(3, "32") == pytest.approx(alone, rel=1e-3)
    assert losses(2, "1") == pytest.approx(alone, rel=0.2)
