"""How arrays arrive: PyTorch's odd tensors, JAX, ml_dtypes and other DLPack producers."""

import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from samples import FLOATS, Sampler, reference_norm, same_bits

import stepkit
import stepkit.torch
from stepkit import _frameworks


class Producer:
    """Has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (3,))

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        return NotImplemented


def without_storage():
    x = torch.ones(10)
    x.untyped_storage().resize_(0)
    return x


def test_frameworks_mix_and_the_first_gives_the_result():
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = [torch.nn.Parameter(torch.ones(1)), np.ones(2), jnp.ones(3), Producer(np.ones(4))]
    for turn, kind in enumerate([torch.Tensor, np.ndarray, jax.Array, np.ndarray]):
        turned = arrays[turn:] + arrays[:turn]
        total, flat = stepkit.sqnorm(turned), stepkit.gather(turned, dtype="float32")
        assert isinstance(total, kind)
        assert isinstance(flat, kind)
        assert (total.item(), flat.tolist()) == (10, [1] * 10)


def test_numpy_bfloat16():
    x = np.array([3, 4], ml_dtypes.bfloat16)
    assert stepkit.clip_(x, 2.5) == 5
    flat = stepkit.gather([x, np.ones(1)], dtype="bfloat16")
    assert (flat.dtype, flat.tolist()) == (ml_dtypes.bfloat16, [1.5, 2, 1])
    with pytest.raises(TypeError, match="has dtype float8_e5m2"):
        stepkit.norm(np.ones(2, ml_dtypes.float8_e5m2))


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_other_producers_are_read_written_and_released(producer):
    x = np.arange(12.0).reshape(3, 4)
    view = x[::-1, 1::2]
    assert stepkit.gather(producer(view)).tolist() == [9, 11, 5, 7, 1, 3]
    stepkit.scale_(producer(view), -1)
    assert x[0].tolist() == [0, -1, 2, -3]
    alive = weakref.ref(view)
    del view
    gc.collect()
    assert alive() is None


def test_a_producers_read_only_and_copy_flags_are_honoured():
    class Copier(Producer):
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options, copy=True)

    frozen = np.broadcast_to(np.ones(4), 4)
    assert stepkit.norm([Producer(frozen), Copier(np.zeros(2))]) == 2
    with pytest.raises(ValueError, match="is read-only"):
        stepkit.scale_(Producer(frozen), 2)
    with pytest.raises(ValueError, match="exports only a copy"):
        stepkit.scale_(Copier(np.ones(2)), 2)


def test_a_broken_producer_is_named():
    class Broken(Producer):
        def __dlpack__(self, **options):
            return "nothing"

    with pytest.raises(TypeError, match=r"arrays\[0\] has a __dlpack__ that returns no DLPack capsule"):
        stepkit.norm(Broken(np.ones(2)))
    with pytest.raises(TypeError, match=r"arrays\[0\] is a Producer that cannot be read: DLPack"):
        stepkit.norm(Producer(np.array(["text"])))


def test_calls_keep_no_references():
    x, y = torch.ones(4), np.ones(4, np.float32)
    before = sys.getrefcount(x), sys.getrefcount(y), sys.getrefcount(y.dtype)
    for _ in range(10):
        stepkit.clip_([x, Producer(y)], 1)
        stepkit.scatter(stepkit.gather([x, y]), [x, y])
        with pytest.raises(ValueError, match="shares memory"):
            stepkit.scale_([x, y, x], 2)
    gc.collect()
    assert (sys.getrefcount(x), sys.getrefcount(y), sys.getrefcount(y.dtype)) == before


def test_pytorch_without_the_exchange_table(monkeypatch):
    framework = _frameworks.named("torch")
    monkeypatch.setattr(framework, "_traits", framework._traits._replace(exchange=None))
    tensors = [torch.nn.Parameter(t) for t in Sampler(0, "cpu").tensors(FLOATS)]
    expected = reference_norm(tensors)
    assert stepkit.clip_(tensors, 1).item() == pytest.approx(expected)
    assert reference_norm(tensors) == pytest.approx(1, rel=1e-2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(3, device="meta"), "is a meta tensor"),
        (lambda: torch.ones(3).to_sparse(), "is a torch.sparse_coo tensor"),
        (lambda: torch.ones(3, 3).to_sparse_csr(), "is a torch.sparse_csr tensor"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "is a nested tensor"),
        (lambda: torch.ones(3).to(torch.float8_e4m3fn), "has dtype torch.float8_e4m3fn"),
        (Wrapper, "is a Wrapper, a tensor subclass that wraps"),
        (without_storage, "has no memory behind it"),
    ],
)
def test_tensors_without_plain_memory_are_refused_by_cause(make, message):
    good = torch.ones(3)
    with pytest.raises(TypeError, match=rf"scale_: arrays\[1\] .*{message}"):
        stepkit.scale_([good, make()], 2)
    assert good.tolist() == [1, 1, 1]


def test_a_plain_subclass_is_accepted():
    class Tagged(torch.Tensor):
        pass

    assert stepkit.norm(torch.tensor([3.0, 4.0]).as_subclass(Tagged)).item() == 5


def test_negative_and_conjugate_bits_give_the_right_value_or_an_error(device):
    negated = torch.tensor([3.0, 4.0], device=device)._neg_view()
    conjugated = torch.tensor([3 + 4j], device=device).conj()
    assert stepkit.sqnorm([negated, conjugated]).item() == 50
    stepkit.scale_([negated, conjugated], 2)
    stepkit.clamp_(negated, 7)
    assert (negated.tolist(), conjugated.tolist()) == ([-6, -7], [6 - 8j])
    for tensor, message in [(negated, "negative bit"), (conjugated, "conjugate bit")]:
        plain = torch.ones(tensor.shape, dtype=tensor.dtype, device=device)
        for call, arguments in [
            (stepkit.gather, (plain, tensor)),
            (stepkit.scatter, (tensor, plain)),
            (stepkit.lerp_, (plain, tensor, 0.5)),
            (stepkit.lerp_, (tensor, plain, 0.5)),
        ]:
            with pytest.raises(TypeError, match=message):
                call(*arguments)
    for tensor in (conjugated, conjugated.conj()._neg_view(), torch.arange(2, device=device)._neg_view()):
        with pytest.raises(TypeError, match="bit set"):
            stepkit.gather(tensor)
        with pytest.raises(TypeError, match="bit set"):
            stepkit.scatter(tensor.clone(), tensor)
    with pytest.raises(TypeError, match="factor has the negative bit"):
        stepkit.scale_(conjugated, negated[0])


@pytest.mark.parametrize("seed", range(4))
def test_negated_views_gather_and_scatter_their_values(device, seed):
    sampler = Sampler(seed, device)
    tensors = [t._neg_view() if i % 3 else t for i, t in enumerate(sampler.tensors(FLOATS))]
    tensors.append(torch.full((70000,), 1 + 2j, device=device).conj().imag)
    values = [t.clone() for t in tensors]
    flat = sampler.tensor(torch.float64, (stepkit.offsets(tensors, align=4)[-1],))
    assert same_bits(stepkit.gather(tensors, flat, align=4), stepkit.gather(values, dtype="float64", align=4))
    stepkit.scatter(flat, tensors, scale=2, align=4)
    assert all(torch.equal(t, 2 * v) for t, v in zip(tensors, values, strict=True))
    sampler.assert_guards_intact()


def test_results_ignore_pytorchs_default_device():
    x = torch.ones(4)
    with torch.device("meta"):
        assert stepkit.norm(x).item() == 2
        assert same_bits(stepkit.gather(x), x)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def jax_device(request):
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("this JAX has no GPU support")
    with jax.default_device(device):
        yield device


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_jax_arrays(jax_device, dtype):
    tree = {
        "w": jnp.arange(6, dtype=dtype).reshape(2, 3).T,
        "b": jnp.asarray(3, dtype),
        "e": jnp.ones(0, dtype),
    }
    leaves = jax.tree.leaves(tree)
    norm = stepkit.norm(leaves)
    assert (norm.shape, norm.dtype, norm.devices(), float(norm)) == ((), jnp.float32, {jax_device}, 8)
    flat = stepkit.gather(leaves, scale=2)
    assert (flat.dtype, flat.devices(), flat.tolist()) == (dtype, {jax_device}, [6, 0, 6, 2, 8, 4, 10])
    assert all((v == 2 * leaf).all() for v, leaf in zip(stepkit.views(flat, leaves), leaves, strict=True))


def test_jax_gathers_never_share_a_buffer(jax_device):
    results = [stepkit.gather(jnp.full(size, value)) for size in (1, 64) for value in (1.0, 2.0)]
    assert [float(flat[0]) for flat in results] == [1, 2, 1, 2]
    assert float(jnp.zeros(1)[0] + jnp.zeros(64)[0]) == 0


def test_jax_work_in_flight_is_waited_for(jax_device):
    x = jnp.ones((1024, 1024))
    assert float(stepkit.norm(x @ x @ x, np.inf)) == 1024**2


def test_jax_arrays_are_never_written(jax_device):
    x = jnp.ones(3)
    with pytest.raises(TypeError, match=r"arrays\[0\] is a JAX array, which is immutable"):
        stepkit.clip_(x, 0.1)
    with pytest.raises(TypeError, match="out is a JAX array"):
        stepkit.gather(x * 2, out=x)
    assert x.tolist() == [1, 1, 1]


def test_jax_float64_follows_its_setting():
    with pytest.raises(TypeError, match="jax_enable_x64"):
        stepkit.gather(jnp.ones(2), dtype="float64")
    jax.config.update("jax_enable_x64", True)
    try:
        assert stepkit.norm(jnp.ones(2)).dtype == jnp.float64
    finally:
        jax.config.update("jax_enable_x64", False)


def test_jax_tracers_and_deleted_arrays_are_explained():
    with pytest.raises(TypeError, match=r"arrays\[0\] is a JAX tracer"):
        jax.jit(stepkit.norm)(jnp.ones(3))
    x = jnp.ones(3)
    x.delete()
    with pytest.raises(TypeError, match="has been deleted or donated"):
        stepkit.norm(x)


def test_a_distant_view_of_freed_storage_is_refused():
    view = torch.ones(100_000)[50_000:]
    view.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="has no memory behind it"):
        stepkit.norm(view)


def test_benchmark_takes_results_that_jax_cannot_walk():
    assert stepkit.benchmark(lambda: {1: 0, "a": 0}, max_runs=2, flush_cache=False, device="cpu").runs == 2


def test_a_build_without_cuda_warns_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(stepkit._devices, "_BUILT_WITH_CUDA", False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for call in (stepkit.Timer, stepkit.synchronize):
        with pytest.warns(UserWarning, match="built without CUDA"):
            call()
    stepkit.Timer("cpu")


@pytest.fixture(params=["probed", "public calls"])
def storage_check(request, monkeypatch):
    framework = stepkit._frameworks.torch.FRAMEWORK
    if request.param == "public calls":
        monkeypatch.setattr(framework, "_traits", framework._traits._replace(storage_offsets=None))


def test_a_sound_tensor_s_storage_is_checked_without_python(monkeypatch):
    monkeypatch.setattr(stepkit._frameworks.torch.FRAMEWORK, "shortfall", None)
    tensors = [torch.ones(()), torch.ones(4, 3)[1:, ::2].t(), torch.nn.Parameter(torch.ones(1).expand(5))]
    assert stepkit.sqnorm([*tensors, torch.from_numpy(np.ones(2)), torch.ones(0)]) == 14


def test_the_probe_gives_up_on_another_layout(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "nbytes", lambda _: 12345)
    assert stepkit._frameworks.torch_layout.find_storage_offsets() is None


@pytest.mark.parametrize(("nbytes", "kind"), [(0, TypeError), (8, ValueError)])
def test_a_gradient_without_enough_storage_is_not_left_to_pytorch(storage_check, nbytes, kind):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    weight.grad.untyped_storage().resize_(nbytes)
    with pytest.raises(kind, match="its storage has been"):
        stepkit.torch.clip_grad_norm_(weight, 1.0)


@pytest.mark.parametrize("shape", [(9, 3), (100, 205)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[7:].t(), lambda x: x[::2, 1:], lambda x: x[8, 2]])
def test_a_tensor_whose_storage_was_shrunk_is_refused(device, storage_check, shape, view):
    tensor = view(torch.ones(shape, device=device))
    last = tensor.storage_offset() + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    tensor.untyped_storage().resize_(4 * last + 4)
    stepkit.scale_(tensor, 2)
    tensor.untyped_storage().resize_(4 * last)
    for call in (
        lambda: stepkit.scale_(tensor, 2),
        lambda: stepkit.norm(tensor),
        lambda: stepkit.gather(tensor),
    ):
        with pytest.raises(
            ValueError, match=rf"arrays\[0\] needs {4 * last + 4} bytes, but its storage has been shrunk"
        ):
            call()
