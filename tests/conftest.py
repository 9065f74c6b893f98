"""One suite for every back end: a test that takes `device` runs on each CPU instruction set and on CUDA."""

import gc
import math
import os
import sys
from types import SimpleNamespace

import emulated
import pytest
import swap_tiers
from capsules import edited

import stepkit
from stepkit import _core, _frameworks

EMULATED = "emulator" in _core.cuda_build()
BACKENDS = [*_core.supported_isas(), pytest.param("cuda", marks=pytest.mark.cuda)]
# Kernels are deterministic with this, and cuBLAS takes 128 KiB where its usual 32 MiB would dwarf the models.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":16:8")
os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", "128")


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="fail CUDA tests that would be skipped")
    parser.addoption("--virtual-memory", action="store_true", help="run every test on stepkit's allocator")
    parser.addoption("--quick", action="store_true", help="leave out what is marked slow, large or hub")
    parser.addoption("--not-quick", action="store_true", help="run only what --quick leaves out")


def pytest_configure(config):
    if config.getoption("--virtual-memory"):
        stepkit.use_virtual_memory()


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if (needs_gpu or item.get_closest_marker("cuda")) and not stepkit.cuda_available():
        pytest.skip(f"no GPU: {_core.why_no_gpu()}")
    if EMULATED and (needs_gpu or (item.get_closest_marker("cuda") and item.get_closest_marker("large"))):
        pytest.skip("beyond the emulator")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    on_cuda = item.get_closest_marker("cuda") or item.get_closest_marker("gpu")
    if report.skipped and on_cuda and item.config.getoption("--require-cuda"):
        report.outcome = "failed"
        report.longrepr = f"--require-cuda, but this test was skipped: {report.longrepr[-1]}"
    return report


def is_quick(item):
    """`slow(but=text)` leaves the cases with that text in their names quick."""
    is_slow = any(mark.kwargs.get("but", "\0") not in item.name for mark in item.iter_markers("slow"))
    return not (is_slow or item.get_closest_marker("large") or item.get_closest_marker("hub"))


def pytest_collection_modifyitems(config, items):
    """Leaves out, and does not skip, what is for another build or a larger machine."""
    cards = len(stepkit.devices()) - 1

    def applies(item):
        if config.getoption("--not-quick" if is_quick(item) else "--quick"):
            return False
        if item.get_closest_marker("exact") and item.callspec.params["tier"] in swap_tiers.COUNTED:
            return False
        if item.get_closest_marker("subprocess") and "backward in another thread" in item.name:
            return False
        if item.get_closest_marker("emulator"):
            return EMULATED
        return cards != 1 or not item.get_closest_marker("two_gpus")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    # The allocator cannot be switched off again, so the tests that switch it on come last.
    items[:] = sorted(
        filter(applies, items),
        key=lambda item: item.path.parent.name == "memory" or "cpu, all counted" in item.name,
    )


def pytest_collection_finish():
    """Whether a patch comes off again must not depend on how many tests have run before."""
    if patches := sys.modules.get("stepkit.torch._compat.patches"):
        patches._MOST_INSTALLS = math.inf


@pytest.fixture(autouse=True, scope="module")
def quick_collections(request):
    """Tests of budgets collect garbage often, which takes a second once the frameworks have been loaded."""
    if request.path.parent.name in ("budget", "memory"):
        gc.collect()
        gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def emulated_gpu(monkeypatch):
    if not EMULATED:  # every GPU is then out of reach, and no kernel runs
        yield SimpleNamespace(stream=0, keep=lambda array: array)
        return
    yield emulated.Gpu(monkeypatch)
    emulated.finish_all()


@pytest.fixture
def emulated_torch(emulated_gpu, monkeypatch):
    """Presents CPU tensors as being on the emulator's cuda:0, or on the GPU in their `gpu` attribute."""
    framework = _frameworks.named("torch")
    export, allocate = framework.export, framework.result_and_workspace

    def on_gpu(tensor):
        return edited(export(emulated_gpu.keep(tensor)), device_type=2, device_id=getattr(tensor, "gpu", 0))

    def poisoned(like, count):
        both = [tensor.fill_(float("nan")) for tensor in allocate(like, count)]
        for tensor in both:
            tensor.gpu = getattr(like, "gpu", 0)
        return tuple(both)

    monkeypatch.setattr(framework, "_traits", framework._traits._replace(exchange=None))
    monkeypatch.setattr(framework, "export", on_gpu)
    monkeypatch.setattr(framework, "stream", lambda device: emulated_gpu.stream + device)
    monkeypatch.setattr(framework, "result_and_workspace", poisoned)
    return framework


@pytest.fixture
def cap_isa():
    before = _core.cpu_isa()
    yield _core.cap_isa
    _core.cap_isa(before)


@pytest.fixture(params=_core.supported_isas())
def isa(request, cap_isa):
    cap_isa(request.param)


@pytest.fixture
def cuda(request):
    """The torch device that puts tensors on the CUDA back end."""
    if not EMULATED:
        return "cuda"
    request.getfixturevalue("emulated_torch")
    return "cpu"


@pytest.fixture(params=BACKENDS)
def device(request, cap_isa):
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    cap_isa(request.param)
    return "cpu"


@pytest.fixture
def threads():
    before = stepkit.get_num_threads()
    yield stepkit.set_num_threads
    stepkit.set_num_threads(before)


@pytest.fixture(params=swap_tiers.TIERS)
def tier(request, monkeypatch):
    """A device to swap from."""
    yield from swap_tiers.prepare(request.param, monkeypatch)


@pytest.fixture(params=["backward in the caller's thread", "backward in another thread"])
def backward_threads(request, monkeypatch):
    import backward_thread

    if "another" in request.param:
        backward_thread.install(monkeypatch)
    # On the emulator, what is timed is the host's work, which stands for kernels in the default stream.
    if EMULATED:
        emulated.call("set_eager", 0, True)
        request.addfinalizer(lambda: emulated.call("set_eager", 0, False))  # noqa: PT021


@pytest.fixture(scope="session")
def processes():
    """Gives the shared set of a number of Gloo ranks."""
    import ranks

    started = {}
    yield lambda size: started.setdefault(size, ranks.Processes(size))
    for each in started.values():
        each.close()


@pytest.fixture(params=[2, *(pytest.param(size, marks=pytest.mark.slow) for size in (3, 4))])
def world(request, processes):
    return processes(request.param)


@pytest.fixture
def pair(processes):
    return processes(2)
