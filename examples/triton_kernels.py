"""Two workloads in Triton: one with knobs, and one whose `@triton.autotune` configs are the space.

tmabench tune examples/triton_kernels.py:softmax rows=4096 columns=8192
tmabench tune examples/triton_kernels.py:matmul M=4096 N=4096 K=4096
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tmabench


@triton.jit
def softmax_kernel(x, out, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * columns
    largest, total = -float("inf"), 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + row + at, at < columns, -float("inf"))
        raised = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - raised) + tl.sum(tl.exp(values - raised))
        largest = raised
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(out + row + at, tl.exp(tl.load(x + row + at, at < columns) - largest) / total, at < columns)


@tmabench.workload(
    inputs=lambda rows, columns: (torch.randn(rows, columns),),
    reference=lambda x: x.softmax(-1),
    knobs={"BLOCK": [512, 2048, 8192], "num_warps": [4, 8, 16]},
    small={"rows": 3, "columns": 2100},
)
def softmax(x, **config):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, x.shape[1], **config)
    return out


def set_boxes(arguments):
    m, n, k = (arguments[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K"))
    arguments["a"].block_shape, arguments["b"].block_shape, arguments["out"].block_shape = [m, k], [n, k], [m, n]


def drop_tall_tiles(configs, arguments, **_):
    return [config for config in configs if config.kwargs["BLOCK_M"] <= max(64, arguments["M"])]


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": 64}, warps, stages, pre_hook=set_boxes)
        for m, n, warps, stages in [(64, 64, 4, 4), (64, 128, 4, 4), (128, 128, 4, 3), (128, 256, 8, 3)]
    ],
    key=["M", "N", "K"],
    prune_configs_by={"early_config_prune": drop_tall_tiles},
)
@triton.jit
def matmul_kernel(a, b, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        total = tl.dot(a.load([row, start]), b.load([column, start]).T, total)
    out.store([row, column], total.to(out.dtype))


def matmul_inputs(M, N, K, dtype=torch.bfloat16):
    return torch.randn(M, K, dtype=dtype, device="cuda"), torch.randn(N, K, dtype=dtype, device="cuda")


@tmabench.workload(
    inputs=matmul_inputs,
    reference=lambda a, b: a @ b.T,
    small={"M": 144, "N": 144, "K": 400},
    flops=lambda M, N, K: 2 * M * N * K,
)
def matmul(a, b):
    (M, K), N = a.shape, len(b)
    out = a.new_empty(M, N)
    maps = [TensorDescriptor.from_tensor(tensor, [1, 8]) for tensor in (a, b, out)]  # `set_boxes` gives the real boxes.
    matmul_kernel[lambda meta: (triton.cdiv(M, meta["BLOCK_M"]), triton.cdiv(N, meta["BLOCK_N"]))](*maps, M, N, K)
    return out
