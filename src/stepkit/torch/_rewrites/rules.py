"""Which rule each kind of call on a deferred tensor follows. No model is known here.

A rule returns the call's result, or raises `Undeferrable`.
"""

from collections.abc import Callable
from typing import Any

from . import pointwise, products, reductions, views
from .calls import Call

Rule = Callable[[Call], Any]
_RULES: dict[str, Rule] = {
    **dict.fromkeys(views.VIEWS, views.view),
    "getitem": views.index,
    **dict.fromkeys(reductions.ALONG_AN_AXIS, reductions.along_an_axis),
    **dict.fromkeys(reductions.POINTWISE_LOSSES, reductions.pointwise_loss),
    **dict.fromkeys(("cross_entropy", "nll_loss"), reductions.class_loss),
    **dict.fromkeys(("linear", "matmul", "mm", "addmm"), products.product),
    "dropout": pointwise.dropout,
}


def rule_for(call: Call) -> Rule | None:
    is_of_two = call.operation in ("max", "min") and len(call.tensors) > 1
    if call.operation in _RULES and not is_of_two:
        return _RULES[call.operation]
    return pointwise.pointwise if pointwise.is_pointwise(call.operation) else None
