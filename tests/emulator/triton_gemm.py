"""A tensor-descriptor GEMM in Triton. Its PTX is known to work on hardware, which makes it the emulator's oracle."""

import torch
import triton
import triton.language as tl

from tmabench import emulator
from tmabench.hopper import Element, ScalarPlan, sizes
from tmabench.toolchain.triton_adapter import Descriptor, TritonProgram

TYPES = {
    torch.float16: (Element.FLOAT16, ""),
    torch.bfloat16: (Element.BFLOAT16, ""),
    torch.float32: (Element.FLOAT32, ""),
    torch.float8_e4m3fn: (Element.UINT8, "fp8e4nv"),
    torch.float8_e5m2: (Element.UINT8, "fp8e5"),
    torch.int8: (Element.UINT8, "i8"),
    torch.int32: (Element.INT32, ""),
}


@triton.jit
def gemm(
    a, b, c, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, A_KM: tl.constexpr, B_KN: tl.constexpr
):  # fmt: skip
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.int32 if c.dtype == tl.int32 else tl.float32)
    for at in range(0, k, BK):
        left = a.load([at, m]).T if A_KM else a.load([m, at])
        right = b.load([at, n]) if B_KN else b.load([n, at]).T
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    c.store([m, n], total.to(c.dtype))


def compile_gemm(tile, order=("mk", "nk"), dtype=torch.bfloat16, result=torch.float32, warps=4, stages=3):
    (bm, bn, bk), a_km, b_kn = tile, order[0] == "km", order[1] == "kn"

    def descriptor(name, block, type):
        return Descriptor(name, (0, 1), block, TYPES[type][0], dtype=TYPES[type][1])

    arguments = (
        descriptor("a", (bk, bm) if a_km else (bm, bk), dtype),
        descriptor("b", (bk, bn) if b_kn else (bn, bk), dtype),
        descriptor("c", (bm, bn), result),
        ScalarPlan("s32", sizes.size("a", 0 if a_km else 1)),
    )
    grid = (sizes.ceil_div(sizes.size("c", 0), bm), sizes.ceil_div(sizes.size("c", 1), bn), 1)
    constants = {"BM": bm, "BN": bn, "BK": bk, "A_KM": a_km, "B_KN": b_kn}
    return TritonProgram(gemm, arguments, constants, grid, warps, stages).kernel()


def run_gemm(kernel, shape, order=("mk", "nk"), dtype=torch.bfloat16, result=torch.float32, **options):
    """The kernel's result on small integers, Torch's, and the report."""
    (m, n, k), generator = shape, torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, size, generator=generator).float() for size in ((m, k), (k, n)))
    tensors = {
        "a": (a.T if order[0] == "km" else a).contiguous().to(dtype),
        "b": (b if order[1] == "kn" else b.T).contiguous().to(dtype),
        "c": torch.full((m, n), 77, dtype=result),
    }
    report = emulator.run(kernel, kernel.plan.bind(tensors, emulator.capacity(kernel)), **options)
    return tensors["c"], (a @ b).to(result), report
