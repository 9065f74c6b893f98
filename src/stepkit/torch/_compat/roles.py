"""What each of PyTorch's functions means to the tape, going by its name.

A name only says what to watch for. Whether a call repeats its bits is found out by a trial.
"""

import inspect
import math
import re
import sys
import types
from typing import Any, NamedTuple

import torch

from . import private
from .modes import is_pytorchs_own


class Role(NamedTuple):
    is_ignored: bool = False
    """The call makes nothing that a replay could make, and writes nothing."""
    escapes: bool = False
    """The call's tensors may be written, now or later, where no version counter sees it."""
    is_in_place: bool = False
    is_random: bool = False
    has_statistics: bool = False
    can_replay: bool = False
    drops_arguments: bool = False
    """PyTorch leaves some of the call's arguments out when it calls a mode."""
    is_convolution: bool = False
    is_product: bool = False
    """The call is a matrix product, a convolution or attention, whose result may be very large."""
    is_attention: bool = False
    leaves_unwritten: bool = False
    """The result may have bytes that the call did not write. See unwritten.py."""
    is_last_resort: bool = False
    """While last resorts are logged, the call is logged too, and can be replayed. See engine/call_log.h."""
    is_library_layer: bool = False
    """Another library's operator that is known to have no effects. It is logged in a Function too."""
    makes_alias: bool = False
    """It gives a tensor on the same storage with a version counter of its own, as `tensor.data` does.
    A weight does not escape by that alone. An activation does, since native kernels often get its alias.
    """
    is_indexed_write: bool = False
    """The call is `x[index] = value`, which is a last resort if `may_write_twice`."""
    replaces_data: bool = False
    """The call escapes, and gives new values to its first argument, which may be a list of tensors."""
    is_factory: bool = False
    """The call can make a tensor from none. That is a last resort, since native kernels often fill it."""


_IGNORED = re.compile(
    r"view|view_as|t|transpose|permute|(un)?squeeze|expand(_as)?|split|chunk|unbind|narrow|select|unflatten"
    r"|movedim|detach_?|requires_grad_|retain_grad|register_\w*hook|backward|grad|record_stream|(new_)?empty\w*"
    r"|size|dim|stride|numel|nelement|ndimension|element_size|storage_offset|get_device|_?is_\w+|item|tolist|equal"
    r"|allclose|__(len|iter|bool|int|float|index|repr|format|hash)__"
)
_ESCAPES = re.compile(
    r"data_ptr|const_data_ptr|numpy|\w*storage|as_subclass|set_|resize\w*|share_memory_|apply_|map2?_|from_\w+|asarray"
    r"|\w*fake_quant\w*|_(?!grouped_mm|sparse_mm$)[a-z]\w*|__(array\w*|dlpack\w*|reduce_ex|deepcopy|setstate)__"
)
_ESCAPING_ATTRIBUTES = ("data", "__cuda_array_interface__", None)  # a Python property has no name
_IN_PLACE = re.compile(
    r"[a-z]\w*_|__(setitem|i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor|[lr]shift))__"
)
_LIST_WRITE = re.compile(r"_(foreach|fused)_\w+_")
_RANDOM = re.compile(
    r"\w*(dropout|bernoulli|rand|normal_?$|uniform|exponential|geometric|cauchy|multinomial|poisson|binomial"
    r"|gumbel|fractional|attention)\w*"
)
_STATISTICS = re.compile(r"\w*(batch|instance)_norm\w*")
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d|\w*convolution\w*")
_PRODUCT = re.compile(
    r"linear|(__)?matmul(__)?|(add|b|baddb)?mm|conv(_transpose)?[123]d|scaled_dot_product_attention"
)
# Operations that write in an order that varies, or save a tensor that they write only in part or later.
_UNREPEATABLE = re.compile(r"index_put_?|put_?|embedding_bag|ctc_loss|lstm|gru|rnn_\w+|rrelu\w*")
_UNREPEATABLE_ON_GPU = re.compile(r"(index|scatter)_(add|reduce)_?|scatter_?|cumsum_?|bincount|histc")
# An empty tensor may be filled by a native kernel, and an indexed write is repeatable only if no index is
# there twice. A trial can miss either.
_LAST_RESORT = re.compile(r"empty|empty_like|new_empty|index_copy_?")
_FACTORY = re.compile(r"zeros|ones|full|randn?|randint|normal")
_FEWEST_FACTORY_ELEMENTS = 1024
_LIBRARY_LAYERS = (("torch._ops.bitsandbytes", "gemm_4bit.default"),)
_BACKWARD = ("torch.autograd", "backward"), ("torch.autograd", "grad")


def role_of(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, *, is_on_gpu: bool = False
) -> Role | None:
    """None for a function of another library's, such as a custom op. Its tensors escape."""
    name, home = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", None)
        if (name, attribute) == ("__get__", "data"):
            return Role(escapes=True, makes_alias=True)
        writes_unseen = name == "__set__" and attribute in ("real", "imag")
        is_exposing = attribute in _ESCAPING_ATTRIBUTES or writes_unseen
        return Role(
            is_ignored=not is_exposing, escapes=is_exposing, replaces_data=is_exposing and name == "__set__"
        )
    drops = bool(_dropped(function, args, kwargs))
    if (home, name) in _BACKWARD:
        return Role(is_ignored=True, drops_arguments=drops)
    if (home, name) in _LIBRARY_LAYERS:
        return Role(can_replay=True, is_library_layer=True)
    if not is_pytorchs_own(function):
        unknown = Role(escapes=True, drops_arguments=drops, replaces_data=is_in_place(name))
        return unknown if home.partition(".")[0] == "torch" else None
    if _LAST_RESORT.fullmatch(name):
        is_empty = "empty" in name
        return Role(
            is_ignored=is_empty,
            is_in_place=is_in_place(name),
            leaves_unwritten=is_empty,
            is_last_resort=True,
            is_factory=is_empty,
        )
    if _IGNORED.fullmatch(name):
        return Role(is_ignored=True, drops_arguments=drops)
    is_unrepeatable = _UNREPEATABLE.fullmatch(name) or (is_on_gpu and _UNREPEATABLE_ON_GPU.fullmatch(name))
    return Role(
        escapes=escapes(name),
        is_in_place=is_in_place(name),
        is_random=bool(_RANDOM.fullmatch(name)),
        has_statistics=bool(_STATISTICS.fullmatch(name)),
        can_replay=not is_unrepeatable,
        drops_arguments=drops,
        is_convolution=bool(_CONVOLUTION.fullmatch(name)),
        is_product=bool(_PRODUCT.fullmatch(name)),
        is_attention=name in ("scaled_dot_product_attention", "multi_head_attention_forward"),
        leaves_unwritten=name == "_grouped_mm",
        is_indexed_write=name == "__setitem__",
        replaces_data=bool(_LIST_WRITE.fullmatch(name)),
        is_factory=bool(_FACTORY.fullmatch(name)),
    )


def may_write_twice(args: tuple[Any, ...]) -> bool:
    """Whether `x[index] = value` may write different values to one element, in an order that varies."""
    _, index, value = args
    return (isinstance(value, torch.Tensor) and value.numel() > 1) and any(
        isinstance(part, (list, tuple))
        or (isinstance(part, torch.Tensor) and part.ndim > 0 and part.dtype != torch.bool)
        for part in (index if isinstance(index, tuple) else (index,))
    )


def is_sparse_constant(tensor: torch.Tensor) -> bool:
    is_sparse = tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    return is_sparse and not (tensor.requires_grad or tensor.is_inference() or private.version_of(tensor))


def is_large_factory(args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> bool:
    """Small ones are not logged: if their number varied, as in rejection sampling, no step would repeat."""
    shapes = [each for each in (*args, (kwargs or {}).get("size")) if isinstance(each, (tuple, list))]
    shape = shapes[0] if shapes else args
    return all(type(size) is int for size in shape) and math.prod(shape) >= _FEWEST_FACTORY_ELEMENTS


def is_attention_without_dropout(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_attention = function.__name__ == "scaled_dot_product_attention"
    return is_attention and not (args[4] if len(args) > 4 else kwargs.get("dropout_p"))


def is_in_place(name: str) -> bool:
    return bool(_IN_PLACE.fullmatch(name))


def escapes(name: str) -> bool:
    return bool(_ESCAPES.fullmatch(name))


def _dropped(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> list[str]:
    """The names of the arguments that a Python function of PyTorch's has failed to pass on to the mode."""
    if not isinstance(function, types.FunctionType):
        return []
    named = inspect.getargs(function.__code__).args
    return [
        name for name in named[min(len(args), function.__code__.co_argcount) :] if name not in (kwargs or ())
    ]


def complete(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """`kwargs` with any dropped arguments, such as `l1_loss`'s `weight`, from the function's frame."""
    if not (dropped := _dropped(function, args, kwargs)):
        return kwargs or {}
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not function.__code__:
        frame = frame.f_back
    given = frame.f_locals if frame else {}
    return {name: given[name] for name in dropped if name in given} | (kwargs or {})
