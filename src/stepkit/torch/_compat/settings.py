"""The settings that choose PyTorch's kernels. A replay runs under those of the call that it repeats."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.backends.opt_einsum

from . import private


class Setting(NamedTuple):
    read: Callable[[], Any]
    change: Callable[[Any], contextlib.AbstractContextManager[None]]
    """Gives it a value for a block, and then leaves it exactly as it was."""


# Getters and setters in torch._C. Their public forms are several times slower, and each call reads them all.
_EVERYWHERE = {
    "_get_flash_sdp_enabled": "_set_sdp_use_flash",
    "_get_math_sdp_enabled": "_set_sdp_use_math",
    "_get_math_sdp_allow_fp16_bf16_reduction": "_set_math_sdp_allow_fp16_bf16_reduction",
}
_BY_DEVICE = {
    "cpu": {
        "_get_mkldnn_enabled": "_set_mkldnn_enabled",
        "_get_mkldnn_deterministic": "_set_mkldnn_deterministic",
        "_get_nnpack_enabled": "_set_nnpack_enabled",
        "_get_cpu_allow_fp16_reduced_precision_reduction": "_set_cpu_allow_fp16_reduced_precision_reduction",
    },
    "cuda": {
        "_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient",
        "_get_cudnn_sdp_enabled": "_set_sdp_use_cudnn",
        "_get_fa3_sdp_enabled": "_set_sdp_use_fa3",
        "_get_overrideable_sdp_enabled": "_set_sdp_use_overrideable",
        "_get_sdp_priority_order": "_set_sdp_priority_order",
        "_get_cudnn_enabled": "_set_cudnn_enabled",
        "_get_cudnn_benchmark": "_set_cudnn_benchmark",
        "_get_cudnn_deterministic": "_set_cudnn_deterministic",
        "_get_cudnn_depthwise_kernel": "_set_cudnn_depthwise_kernel",
        **{
            f"_get_{name}": f"_set_{name}"
            for name in (
                "cublas_allow_fp16_reduced_precision_reduction",
                "cublas_allow_bf16_reduced_precision_reduction",
                "cublas_allow_fp16_accumulation",
                "sm_carveout_experimental",
                "blas_preferred_backend",
                "linalg_preferred_backend",
            )
        },
        "_cuda_tunableop_is_enabled": "_cuda_tunableop_enable",
    },
}
_OLD_PRECISION = {
    "_get_float32_matmul_precision": "_set_float32_matmul_precision",
    "_get_cudnn_allow_tf32": "_set_cudnn_allow_tf32",
}


def _plain(read: Callable[[], Any], write: Callable[..., object]) -> Setting:
    """A setting that reads as it was written. A getter gives a tuple if its setter takes several values."""

    def put(value: Any) -> None:
        write(*value if isinstance(value, tuple) else [value])

    @contextlib.contextmanager
    def change(value: Any) -> Iterator[None]:
        before = read()
        try:
            put(value)
            yield
        finally:
            put(before)

    return Setting(read, change)


def _precision(backend: str) -> Setting:
    """`fp32_precision`, from PyTorch 2.9. An operator with no value of its own inherits its backend's, and a
    backend the generic one. The getter does not say whether a value is inherited, so `change` finds that out.
    """
    get, put = private.find("_C._get_fp32_precision_getter"), private.find("_C._set_fp32_precision_setter")

    def read() -> tuple[str, str]:
        return get(backend, "matmul"), get(backend, "conv")

    @contextlib.contextmanager
    def change(values: tuple[str, str]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # With its parents cleared, each level reads as its own value.
            for parent in ("generic", backend):
                undo.callback(put, parent, "all", get(parent, "all"))
                put(parent, "all", "none")
            owns = read()
            put(backend, "all", "ieee")
            for op, own, inherited, value in zip(("matmul", "conv"), owns, read(), values, strict=True):
                explicit = "ieee" if value == "none" else value
                if own == "tf32" != inherited:
                    # cuDNN's convolutions start at a default that yields to a parent. No setter restores it.
                    put(backend, "all", explicit)
                else:
                    undo.callback(put, backend, op, own)
                    put(backend, op, explicit)
            yield

    return Setting(read, change)


def _attribute(module: Any, name: str) -> Setting:
    """A setting of a `torch.backends` module, whose attributes fall back on the real module that it wraps."""
    own, is_of_class = vars(module), hasattr(type(module), name)

    def read() -> Any:
        # Before `getattr` falls back it builds an AttributeError, which takes longer than all other settings.
        return getattr(module, name) if is_of_class or name in own else module.__getattr__(name)

    @contextlib.contextmanager
    def change(value: Any) -> Iterator[None]:
        before = {name: own[name]} if name in own else {}
        try:
            own[name] = value
            yield
        finally:
            own.pop(name, None)
            own.update(before)

    return Setting(read, change)


@functools.cache
def kernel_settings(device_type: str) -> tuple[Setting, ...]:
    """The settings that a program may change around a call, and that affect the call's result."""
    bind, find = functools.partial, private.find
    is_on, only_warns = (
        find("_C._get_deterministic_algorithms"),
        find("_C._get_deterministic_algorithms_warn_only"),
    )
    set_deterministic = find("_C._set_deterministic_algorithms")
    settings = [
        _plain(bind(torch.is_autocast_enabled, device_type), bind(torch.set_autocast_enabled, device_type)),
        _plain(bind(torch.get_autocast_dtype, device_type), bind(torch.set_autocast_dtype, device_type)),
        _plain(torch.get_default_dtype, torch.set_default_dtype),
        _plain(lambda: (is_on(), only_warns()), lambda on, warns: set_deterministic(on, warn_only=warns)),
    ]
    if torch.backends.opt_einsum.is_available():  # its settings choose the order of an einsum's products
        settings += [_attribute(torch.backends.opt_einsum, name) for name in ("enabled", "strategy")]
    if device_type == "cpu":
        settings.append(_plain(torch.get_num_threads, torch.set_num_threads))
        # Flushing denormals has no getter. While it is on, half of the smallest normal number is zero.
        settings.append(_plain(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal))
    names = _EVERYWHERE | _BY_DEVICE[device_type]
    if hasattr(torch._C, "_get_fp32_precision_getter"):
        settings.append(_precision("mkldnn" if device_type == "cpu" else "cuda"))
    else:
        names |= _OLD_PRECISION
    # A setting that this release of PyTorch lacks cannot change, so it is left out.
    found = ((getattr(torch._C, read, None), getattr(torch._C, write, None)) for read, write in names.items())
    return (*settings, *(_plain(read, write) for read, write in found if read and write))


class Settings:
    """A snapshot of the kernel settings, which `applied` puts back in force for a block."""

    def __init__(self, device_type: str) -> None:
        self._all = kernel_settings(device_type)
        self._values = [each.read() for each in self._all]

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return changed(self._all, [each.read() for each in self._all], self._values)


@contextlib.contextmanager
def changed(settings: Sequence[Setting], found: Sequence[object], wanted: Sequence[object]) -> Iterator[None]:
    with contextlib.ExitStack() as changes:
        for setting, old, new in zip(settings, found, wanted, strict=True):
            if new != old:
                changes.enter_context(setting.change(new))
        yield


def tuning_check(is_gpu: bool) -> Callable[[], bool]:
    """Returns a function that says whether cuDNN may have chosen its convolution engines by timing them.

    Each thread keeps its own choices, and a GPU's replays run in autograd's thread. A replay could thus get
    an engine with other rounding. The choices outlast `cudnn.benchmark`, so the answer stays true.
    """
    is_on, was_on = private.find("_C._get_cudnn_benchmark"), False

    def has_tuned() -> bool:
        nonlocal was_on
        was_on = was_on or (is_gpu and is_on())
        return was_on

    return has_tuned
