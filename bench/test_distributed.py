"""Exchanges between two Gloo ranks on the CPU, and the quantiser's kernel on either device."""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from costs import repeated, waited
from plots import save_plot

import stepkit
from stepkit import _core
from stepkit._bench.turns import Turns
from stepkit._bench.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "bench" / "exchange_jobs.py"
SHAPE_THE_LINK = (
    'ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 200ms && exec "$@"'
)


@pytest.fixture
def torchrun(device):
    if device != "cpu":
        pytest.skip("these ranks are on the CPU")

    def run(*arguments, before=()):
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        place = ["--master-addr=127.0.0.1", "--master-port=29500"] if before else ["--standalone"]
        threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": threads}
        command = [*before, *launch, *place, *map(str, arguments)]
        return subprocess.check_output(command, text=True, env=environment, timeout=1800)

    return run


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_quantize_kernel(show, device, rounds, bits):
    arrays = [torch.randn(shape, device=device) for shape in WORKLOADS["resnet50"].shapes]
    residuals = [torch.randn(array.numel(), device=device) for array in arrays]
    values, record = _core.block_format(bits)
    *slots, blocks = stepkit.offsets(arrays, align=values)
    slots, blocks = [slot // values for slot in slots], -(-blocks // values)
    wires = [torch.zeros(size, dtype=torch.uint8, device=device) for size in (*[blocks * record] * 3, 4)]
    source = stepkit.gather(arrays)
    target = torch.empty_like(source)

    def stage(name):
        return lambda: _core.exchange(
            "bench", getattr(_core.Stage, name), bits, 1, 1, 1, arrays, residuals, slots, wires
        )

    # Encoding reads values and residuals, and writes records. Decoding reads two records, and rewrites both.
    ways = {
        "copy": (lambda: target.copy_(source), 2 * source.nbytes),
        "encode": (stage("ENCODE"), 2 * source.nbytes + blocks * record),
        "decode": (stage("DECODE"), 4 * source.nbytes + 2 * blocks * record),
    }

    @contextlib.contextmanager
    def refilled(name):
        """Decoding changes the values, so each timed run starts from the same ones."""
        stepkit.scatter(source, arrays)
        stepkit.scatter(source, residuals)
        stepkit.synchronize(device)
        yield

    calls = 1 if device == "cpu" else 10  # A GPU works on one call while the next is launched.
    timed = {name: waited(device, repeated(way, calls)) for name, (way, _) in ways.items()}
    turns = Turns(timed, refilled).run(max(3, rounds // 3))
    copy, encode, decode = (calls * nbytes / turns.median(name) / 1e6 for name, (_, nbytes) in ways.items())
    target_share = 0.5 if device == "cpu" else 0.8
    show(
        f"quantise to {bits} bits: {encode:.0f} GB/s, {encode / copy:.0%} of a flat copy; "
        f"decode and keep the residual: {decode:.0f} GB/s, {decode / copy:.0%}",
        {f"{target_share:.0%}": encode >= target_share * copy},
    )


@pytest.mark.parametrize("workload", ["resnet50", "gpt2", "lora7b", "small2000"])
def test_all_reduce(torchrun, show, rounds, workload):
    figures = json.loads(torchrun(JOBS, "flat_sums", workload, rounds // 3 if workload == "gpt2" else rounds))
    ours, cat, foreach, each = (ms for ms, _ in figures.values())
    flattened = min(cat, foreach)
    show(
        f"all_reduce_ of {workload}: {ours:.1f} ms; flattening with PyTorch takes {flattened / ours:.2f}x as "
        f"long, and one call each {each / ours:.1f}x",
        {"1x": flattened >= ours, **({"10x": each >= 10 * ours} if workload == "small2000" else {})},
    )


def test_clipping_dtensors(torchrun, show, rounds):
    figures = json.loads(torchrun(ROOT / "bench" / "sharded_jobs.py", rounds))
    (first, ms, error), (their_first, their_ms, their_error) = figures.values()
    show(
        f"clipping 1,000 DTensors: {ms:.2f} ms, {their_ms / ms:.1f}x faster than PyTorch; the first call "
        f"{first:.1f} ms against {their_first:.0f}; error {error:.0e} against {their_error:.0e}",
        {"5x": their_ms >= 5 * ms, "first call": first <= their_ms, "1e-6": error <= 1e-6},
    )


def plot_times(times):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if "bit" in name else "C7" for name in times]
    axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt="%.0f", padding=3)
    axes.set(title="ResNet-50's gradients at 1 Gbit/s (stepkit in blue)", xlabel="one exchange (ms)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    save_plot(figure, "slow_link")


def test_slow_link(torchrun, show):
    namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", SHAPE_THE_LINK, "sh"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("needs unshare, iproute2, and leave to make a network namespace")
    figures = json.loads(torchrun(JOBS, "slow_link", 5, before=namespace))
    full_ms, full_bytes = figures["float32"]
    plot_times({name: ms for name, (ms, _) in figures.items()})
    for name, (ms, nbytes) in figures.items():
        targets = {"8x": full_ms >= 8 * ms, "25x": full_bytes >= 25 * nbytes} if name == "1 bit" else {}
        show(
            f"ResNet-50 at 1 Gbit/s, {name}: {ms:.0f} ms ({full_ms / ms:.1f}x faster), "
            f"{nbytes / 1e6:.1f} MB ({full_bytes / nbytes:.1f}x fewer)",
            targets,
        )


def test_convergence(torchrun, show):
    """640 steps with AdamW's default betas. Full precision also runs with its best first beta."""

    def losses(*arguments):
        script = ROOT / "examples" / "train_parallel.py"
        outputs = [torchrun(script, "--steps", 640, "--seed", seed, *arguments) for seed in range(3)]
        return [float(re.findall(r"validation loss ([\d.]+)", output)[-1]) for output in outputs]

    references = {"full precision": losses("--mode", 32), "its best": losses("--mode", 32, "--beta1", 0.5)}
    for name, found in references.items():
        show(f"validation loss with {name}: {statistics.mean(found):.4f}, from {found}", {})
    for name, mode in ("1 bit", 1), ("blocks", "block"):
        mean = statistics.mean(found := losses("--mode", mode))
        excess = {other: mean / statistics.mean(each) - 1 for other, each in references.items()}
        show(
            f"validation loss with {name}: {mean:.4f}, from {found}",
            {f"{share:+.1%} over {other}, 5%": share <= 0.05 for other, share in excess.items()},
        )
