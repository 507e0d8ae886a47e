"""A call of `gemm` or `linear`: what Torch makes of it, its gradients, and the case that it is."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tmabench.hopper.limits import TMA_UNIT_BYTES

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "fp8"}


class Family(NamedTuple):
    """A gemm problem's keys, but for m."""

    n: int
    k: int
    batch: int
    dtype: str
    a: str
    b: str
    bias: bool

    def case(self, m: int) -> str:
        """As `tmabench tune` takes it."""
        keys = (
            f"m={m} n={self.n} k={self.k} batch={self.batch} dtype={self.dtype} a={self.a} b={self.b} bias={self.bias}"
        )
        defaults = ("batch=1", "a=mk", "b=nk", "bias=false")
        return " ".join(["gemm", *(key for key in keys.lower().split() if key not in defaults)])


class Product(NamedTuple):
    """A call in the terms of a kernel. `tensors` are views of the caller's, by the names that plans use."""

    m: int
    family: Family
    tensors: dict[str, Tensor]
    dtype: torch.dtype  # Of the result.


def is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def by_torch(
    linear: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
) -> Tensor:
    """Contiguous, as a kernel's result is: a compiled graph relies on the strides, whichever serves the call."""
    if is_fp8(a):
        if scale_a is None or scale_b is None or b.ndim != 2:
            raise ValueError("fp8 operands need scale_a and scale_b, and a second operand with two axes")
        rows, columns = a.reshape(-1, a.shape[-1]).contiguous(), (b if linear else b.t()).contiguous().t()
        product = torch._scaled_mm(rows, columns, scale_a, scale_b, bias, out_dtype=torch.bfloat16)
        return product.view(*a.shape[:-1], columns.shape[1])
    if scale_a is not None or scale_b is not None:
        raise ValueError(f"scale_a and scale_b are for fp8 operands, not {a.dtype}")
    if linear or (bias is not None and b.ndim == 2):
        return torch.nn.functional.linear(a, b if linear else b.t(), bias).contiguous()
    if bias is not None and a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0]:
        return torch.baddbmm(bias, a, b).contiguous()
    product = torch.matmul(a, b)
    return (product if bias is None else product + bias).contiguous()


def keep_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, *_ = inputs
    ctx.save_for_backward(a, b)
    ctx.bias_shape = bias.shape if bias is not None and bias.requires_grad else None


def gradients(linear: bool, ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    """Torch computes them."""
    a, b = ctx.saved_tensors
    if is_fp8(a):
        raise NotImplementedError("an fp8 product has no gradient: call it under torch.no_grad()")
    left = a[None] if a.ndim == 1 else a
    right = b[:, None] if b.ndim == 1 else b.mT if linear else b
    left = (
        left.flatten(0, -2) if right.ndim == 2 else left
    )  # Or there would be a gradient of b for each row of a batch.
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    product = outer.reshape(*batch, left.shape[-2], right.shape[-1])
    for_a = for_b = for_bias = None
    if ctx.needs_input_grad[0]:
        for_a = (product @ right.mT).sum_to_size(left.shape).reshape(a.shape)
    if ctx.needs_input_grad[1]:
        for_b = product.mT @ left if linear else (left.mT @ product).sum_to_size(right.shape)
        for_b = for_b.reshape(b.shape)
    if ctx.bias_shape is not None:
        for_bias = outer.sum_to_size(ctx.bias_shape)
    return for_a, for_b, for_bias, None, None


def as_product(linear: bool, given: dict[str, Tensor]) -> Product | None:
    """None if no kernel takes tensors of these types, shapes or strides."""
    a, b = given["a"], given["b"]
    if a.dtype not in _DTYPES or b.dtype != a.dtype or not (a.ndim and a.numel() and b.numel()):
        return None
    if b.ndim == 2:
        b = b.t() if linear else b
        try:
            a = a.view(-1, a.shape[-1])
        except RuntimeError:  # Its rows are not evenly spaced.
            return None
    elif linear or a.ndim != 3 or b.ndim != 3 or len(a) != len(b):
        return None
    *batch, m, k = a.shape
    n = b.shape[-1]
    if m == 1 and a.stride(-1) == 1:  # Torch gives a lone row any stride.
        a = a.as_strided(a.shape, (*a.stride()[:-2], k, 1))
    orders = _order(a, "mk"), _order(b, "kn")
    dtype = torch.bfloat16 if is_fp8(a) else a.dtype
    if b.shape[-2] != k or not all(orders) or not _extras_fit(given, n, dtype):
        return None
    family = Family(n, k, math.prod(batch), _DTYPES[a.dtype], *orders, "bias" in given)
    return Product(m, family, given | {"a": a, "b": b}, dtype)


def _order(matrix: Tensor, axes: str) -> str:
    """Its two axes in storage order. Empty if neither is contiguous, or if it repeats elements as `expand` does."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    if matrix.ndim == 3 and len(matrix) > 1 and not matrix.stride(0):
        return ""
    return axes if across == 1 and down >= columns else axes[::-1] if down == 1 and across >= rows else ""


def _extras_fit(given: dict[str, Tensor], n: int, dtype: torch.dtype) -> bool:
    scales = [given[name] for name in ("scale_a", "scale_b") if name in given]
    if len(scales) != (2 if is_fp8(given["a"]) else 0):
        return False
    if not all(scale.numel() == 1 and scale.dtype == torch.float32 for scale in scales):
        return False
    bias = given.get("bias")
    return bias is None or (
        (bias.shape, bias.stride(), bias.dtype) == ((n,), (1,), dtype) and bias.data_ptr() % TMA_UNIT_BYTES == 0
    )
