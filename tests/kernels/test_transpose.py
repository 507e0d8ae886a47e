import random

import pytest
import torch

import tmabench
from tests.kernels.variants import random_config, random_view, run_between_guards, same_bytes
from tmabench.devices import check_in_emulator
from tmabench.hopper import H100_SXM
from tmabench.kernels import InputError, Space, Variant, make_case


@pytest.mark.parametrize("seed", range(16))
def test_any_view_is_transposed_exactly_and_nothing_else_is_written(seed):
    rng = random.Random(seed)
    shape, dtype = (8 * rng.randint(1, 40), 8 * rng.randint(1, 40)), rng.choice((torch.bfloat16, torch.int16))
    case = make_case("transpose", {"shape": shape, "dtype": dtype})
    source, out = random_view(rng, shape, dtype), random_view(rng, shape[::-1], dtype)
    config = random_config(rng, case, swizzle=("none", 32, 64, 128)[seed % 4])
    run_between_guards(Variant(case, config), a=source, out=out)
    assert same_bytes(out, source.t())


def test_a_call_gives_the_transpose_contiguous():
    x = torch.randn(136, 72, dtype=torch.float16)
    y = tmabench.kernel("transpose")(x)
    assert torch.equal(y, x.t())
    assert y.is_contiguous()


@pytest.mark.parametrize(
    ("box", "swizzle", "conflicted"),
    [
        ("64x64", "none", True),
        ("16x32", "none", True),
        ("48x128", "none", True),
        ("32x64", 32, False),
        ("64x64", 128, False),
    ],
)
def test_the_model_expects_the_bank_conflicts_that_the_emulator_counts(box, swizzle, conflicted):
    rows, columns = map(int, box.split("x"))
    case = make_case("transpose", {"shape": (2 * rows, 3 * columns)})
    config = Space(case, {"box": [box], "swizzle": [swizzle]}).default
    x = torch.zeros(case.problem.shape, dtype=torch.bfloat16)
    counted = run_between_guards(Variant(case, config), a=x, out=x.t().contiguous()).bank_conflicts
    matrices = 2 * rows * columns // 64  # Each is read once and written once, in one turn at the least.
    assert counted == 6 * (case.workload.demand(case.problem, config, H100_SXM).step_clocks - matrices)
    assert (counted > 0) == conflicted


def test_a_trial_carries_the_count_of_bank_conflicts():
    case = make_case("transpose", {"shape": "4096x1024"})
    plain, swizzled = (
        check_in_emulator(Variant(case, Space(case, {"box": ["64x64"], "swizzle": [swizzle]}).default))
        for swizzle in ("none", 128)
    )
    assert (plain.status, swizzled.status, swizzled.bank_conflicts) == ("ok", "ok", 0)
    assert plain.bank_conflicts > 0


@pytest.mark.parametrize(("shape", "whose", "nearest"), [("64x100", "input", "64x104"), ("7x64", "output", "8x64")])
def test_rows_that_end_inside_a_unit_are_refused_with_the_nearest_shape_that_works(shape, whose, nearest):
    reason = make_case("transpose", {"shape": shape}).unaddressable
    assert f"shape={shape}: an {whose} row" in reason
    assert reason.endswith(f"pad to shape={nearest}")
    assert make_case("transpose", {"shape": nearest}).unaddressable is None


@pytest.mark.parametrize(("keys", "quoted"), [({"shape": "8x8x8"}, "shape=8x8x8"), ({"dtype": "fp32"}, "dtype=fp32")])
def test_only_matrices_of_16_bit_values_are_taken(keys, quoted):
    with pytest.raises(InputError, match=quoted):
        make_case("transpose", {"shape": "8x8"} | keys)
