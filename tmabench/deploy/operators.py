"""Registers a product as a Torch custom op.

It uses `torch.library.Library`, since `custom_op` imports Dynamo, and with it Triton, at an op's first call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tmabench.deploy.products import by_torch, gradients, is_fp8, keep_for_gradients

_LIBRARY = torch.library.Library("tmabench", "FRAGMENT")
_EXTRAS = "Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None"

Operator = Callable[..., Tensor]


def define(name: str, linear: bool, serve: Operator) -> Operator:
    """The op lasts as long as the process, since compiled graphs call it by name."""
    operands = "Tensor input, Tensor weight" if linear else "Tensor a, Tensor b"
    _LIBRARY.define(f"{name}({operands}, {_EXTRAS}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    operator: Any = getattr(torch.ops.tmabench, name).default
    _LIBRARY.impl(name, serve, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, functools.partial(by_torch, linear), lib=_LIBRARY)
    backward = functools.partial(gradients, linear)
    torch.library.register_autograd(operator, backward, setup_context=keep_for_gradients, lib=_LIBRARY)
    for device_type in ("cuda", "cpu"):
        _LIBRARY.impl(name, functools.partial(_autocast, operator, device_type), f"Autocast{device_type.upper()}")
    return operator  # type: ignore[no-any-return]


def _autocast(operator: Operator, device_type: str, a: Tensor, *others: Tensor | None) -> Tensor:
    """As `F.linear` does, it casts all but float64 to autocast's type. An fp8 product is left as it is."""
    tensors = [a, *others]
    if not is_fp8(a):
        dtype = torch.get_autocast_dtype(device_type)
        tensors = [t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t for t in tensors]
    key = getattr(torch._C.DispatchKey, f"Autocast{device_type.upper()}")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return operator(*tensors)
