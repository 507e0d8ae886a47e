import itertools

import pytest
import torch

from tests.emulator.triton_gemm import compile_gemm, run_gemm

ORDERS = list(itertools.product(("mk", "km"), ("nk", "kn")))
RAGGED = (144, 80, 400)


def swizzles(kernel):
    return [plan.format.swizzle_bytes for plan in kernel.plan.arguments if hasattr(plan, "format")]


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("width", [16, 32, 64])
def test_every_swizzle_and_storage_order_gives_torchs_bits(width, order):
    kernel = compile_gemm((64, width, width), order)
    result, expected, _ = run_gemm(kernel, RAGGED, order)
    assert "wgmma" in kernel.ptx
    assert swizzles(kernel)[1] == 2 * width
    assert torch.equal(result, expected)


def test_a_tile_too_narrow_to_swizzle():
    kernel = compile_gemm((64, 8, 32), ("mk", "kn"))
    result, expected, _ = run_gemm(kernel, (72, 24, 104), ("mk", "kn"))
    assert swizzles(kernel)[1] == 0
    assert torch.equal(result, expected)


@pytest.mark.parametrize("order", [ORDERS[0], ORDERS[3]], ids="-".join)
def test_two_warpgroups_on_tiles_of_several_boxes(order):
    kernel = compile_gemm((128, 128, 128), order, torch.float16, torch.float16, warps=8, stages=2)
    result, expected, _ = run_gemm(kernel, (136, 264, 520), order, torch.float16, torch.float16)
    assert torch.equal(result, expected)


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (torch.float32, torch.float32),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.float8_e5m2, torch.float32),
        (torch.int8, torch.int32),
    ],
)
def test_each_input_type(dtype, result):
    kernel = compile_gemm((64, 32, 64), dtype=dtype, result=result)
    actual, expected, _ = run_gemm(kernel, RAGGED, dtype=dtype, result=result)
    assert "wgmma" in kernel.ptx
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("schedule", range(1, 6))
def test_other_schedules_give_the_same_result(schedule):
    result, expected, _ = run_gemm(compile_gemm((64, 64, 64)), RAGGED, schedule=schedule)
    assert torch.equal(result, expected)
