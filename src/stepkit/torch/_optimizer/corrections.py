"""A 16-bit weight and its correction as one float32, for code that changes weights outside AdamW's kernel.

The format is that of Weights in csrc/core/adamw.h.
"""

import torch
from torch import Tensor

# Divided by the unit, a weight is a float32 with that many spare bits at its end.
_UNIT_AND_SPARE_BITS = {torch.bfloat16: (1.0, 16), torch.float16: (2.0**112, 13)}


def joined(weight: Tensor, correction: Tensor) -> Tensor:
    stored, (unit, spare) = weight.detach().float(), _UNIT_AND_SPARE_BITS[weight.dtype]
    exact: Tensor = ((stored / unit).view(torch.int32) + (correction.int() << spare - 8)).view(torch.float32)
    return (exact * unit).where(~exact.isnan(), stored)


def split(exact: Tensor, dtype: torch.dtype, correction: Tensor) -> Tensor:
    """Returns the weight to write for `exact`, and sets its correction. `exact` is rounded to their sum."""
    unit, spare = _UNIT_AND_SPARE_BITS[dtype]
    lost = spare - 8
    kept = (exact / unit).view(torch.int32) + (1 << lost - 1) >> lost
    correction.copy_((kept + 128 & 255) - 128)
    exact.copy_((kept << lost).view(torch.float32) * unit)
    return ((kept + 128 >> 8 << spare).view(torch.float32) * unit).to(dtype)
