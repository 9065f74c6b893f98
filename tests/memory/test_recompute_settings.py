"""A replay runs under the kernel settings of its call, and leaves every setting as it found it."""

import contextlib
import operator

import pytest
import torch
from programs import run
from same_bits import layers
from torch import nn

from stepkit.torch._budget import recomputer, replays
from stepkit.torch._compat import settings

on_both_tiers = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
needs_fp32_precision = pytest.mark.skipif(
    not hasattr(torch.backends, "fp32_precision"), reason="from PyTorch 2.9"
)


@contextlib.contextmanager
def set_to(path, value):
    owner, _, name = f"backends.{path}".rpartition(".")
    owner = operator.attrgetter(owner)(torch)
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@needs_fp32_precision
@on_both_tiers
def test_an_inherited_precision_stays_inherited(on):
    def middle(x, layer):
        with torch.backends.flags(fp32_precision="tf32"):
            return x.cos().exp()

    operators = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.cuda.matmul
    with torch.backends.flags(fp32_precision="ieee"):
        (result,) = on.compare(layers(middle, depth=4, rows=256), steps=3)
        with torch.backends.flags(fp32_precision="tf32"):
            assert [each.fp32_precision for each in operators] == ["tf32"] * 3
    assert result.recomputed[-1] > 0


@needs_fp32_precision
@pytest.mark.subprocess
def test_every_mix_of_own_and_inherited_precisions_is_restored():
    """In a process of its own, since nothing restores the default of cuDNN's convolutions."""
    run("""
        import itertools, torch
        from stepkit.torch._compat.settings import _precision
        get, put = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        VALUES = ("none", "ieee", "tf32")

        def behaviour(backend, parents):
            \"""What the levels read as now, and after each change that a program could make to a parent.\"""
            def read():
                return [get("generic", "all"), *(get(backend, op) for op in ("all", "matmul", "conv", "rnn"))]
            seen = [read()]
            for level, own in zip(("generic", backend), parents):
                for value in (*VALUES, own):
                    put(level, "all", value)
                    seen.append(read())
            return seen

        for backend, conv in itertools.product(("cuda", "mkldnn"), (None, *VALUES)):
            setting = _precision(backend)
            for *parents, matmul in itertools.product(VALUES, repeat=3):
                put("generic", "all", parents[0]), put(backend, "all", parents[1])
                put(backend, "matmul", matmul)
                if conv:
                    put(backend, "conv", conv)
                before = behaviour(backend, parents)
                for wanted in itertools.product(VALUES, repeat=2):
                    with setting.change(wanted):
                        assert [value == "tf32" for value in setting.read()] == [v == "tf32" for v in wanted]
                    assert behaviour(backend, parents) == before, (backend, parents, matmul, conv, wanted)
    """)


@contextlib.contextmanager
def switched(function, *values, **options):
    function(*values, **options)
    try:
        yield
    finally:
        function(False)


CHANGES = {
    "cuda": [
        lambda: set_to("cuda.matmul.allow_fp16_reduced_precision_reduction", False),
        lambda: set_to("cuda.matmul.allow_bf16_reduced_precision_reduction", False),
        lambda: set_to("cudnn.deterministic", True),
        lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        lambda: switched(torch.use_deterministic_algorithms, True, warn_only=True),
    ],
    "cpu": [
        lambda: set_to("mkldnn.deterministic", True),
        lambda: switched(torch.set_flush_denormal, True),
        lambda: switched(torch.use_deterministic_algorithms, True),
    ],
}
if hasattr(torch._C, "_get_cublas_allow_fp16_accumulation"):
    CHANGES["cuda"].append(lambda: set_to("cuda.matmul.allow_fp16_accumulation", True))
if torch.backends.opt_einsum.is_available():
    CHANGES["cpu"].append(lambda: torch.backends.opt_einsum.flags(strategy="greedy"))


@pytest.mark.parametrize("device", CHANGES)
def test_a_replay_takes_its_call_s_settings_and_gives_them_back(device):
    """PyTorch keeps a GPU's settings in every build, so this needs no GPU."""

    def read():
        return tuple(setting.read() for setting in settings.kernel_settings(device))

    usual, recorded = read(), []
    for change in CHANGES[device]:
        with change():
            recorded.append(read())
    assert usual not in recorded
    for wanted in [*recorded, usual]:
        with replays.ReplayParts(torch.device(device)).change_settings(usual, wanted):
            assert read() == wanted
    assert read() == usual
    for change, expected in zip(CHANGES[device], recorded, strict=True):
        with change():
            assert read() == expected


@on_both_tiers
def test_a_gpu_s_convolutions_are_not_replayed_once_cudnn_has_timed_engines(on, monkeypatch):
    if on.tier.name == "cpu":
        monkeypatch.setattr(recomputer, "tuning_check", lambda is_gpu: settings.tuning_check(True))

    def step(model, batch, block, number):
        with torch.autograd.profiler.profile() as seen, set_to("cudnn.benchmark", number in (3, 4)), block:
            model(batch).backward()
        replayed.append(sum(event.name == "aten::conv1d" for event in seen.function_events) - 4)
        return []

    replayed = []
    build = layers(lambda x, layer: layer.extra(x.T).T, depth=4, rows=256, extra=lambda: nn.Conv1d(64, 64, 1))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    (result,) = on.compare(build, step, steps=7)
    assert replayed[:7] == [0] * 7  # the plain run
    assert replayed[7 + 2] > 0
    assert replayed[7 + 3 :] == [0] * 4
    assert result.recomputed[-1] > 0
