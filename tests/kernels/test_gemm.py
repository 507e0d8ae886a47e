import itertools
import math
import random

import pytest
import torch

import tmabench
from tmabench.devices import check_in_emulator
from tmabench.kernels import InputError, Space, Variant, make_case

E4M3 = torch.float8_e4m3fn
SMALL = {"block_m": 64, "block_n": 32, "consumers": 1, "stages": 2}


def case_of(**keys):
    return make_case("gemm", {"m": 4096, "n": 4096, "k": 4096} | keys)


def variant_of(keys, knobs):
    case = case_of(**keys)
    config = Space(case).complete(knobs)
    assert knobs.items() <= config.items()
    return Variant(case, config)


def integers(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


DESIGNS = {
    "two consumers with moved registers": ({}, {"block_m": 128, "block_n": 256, "stages": 2}),
    "two accumulators a consumer": ({"dtype": "fp16"}, {"block_m": 256, "block_n": 48, "stages": 2}),
    **{f"swizzle {width}": ({}, SMALL | {"swizzle": width}) for width in ("none", 32, 64)},
    **{f"cluster {shape}": ({}, SMALL | {"cluster": shape}) for shape in ("2x1", "1x2", "2x2")},
    "ping-pong": ({}, SMALL | {"consumers": 2, "schedule": "pingpong", "cluster": "2x1", "stages": 3}),
    "deferred stores": ({"bias": True}, SMALL | {"epilogue": "deferred", "block_n": 160}),
    "a band of one": ({}, SMALL | {"raster": 1, "prefetch": 2, "early_start": 4}),
    "decode": ({"bias": True}, SMALL | {"swap_ab": True, "block_m": 8, "block_n": 64, "split_k": 3}),
    "split and multicast": ({}, SMALL | {"split_k": 2, "cluster": "2x1"}),
    "fp8": ({"dtype": "fp8", "bias": True}, SMALL | {"block_k": 256}),
    "fp8 decode": ({"dtype": "fp8"}, SMALL | {"swap_ab": True, "block_m": 16, "block_n": 64, "block_k": 128}),
    "a batch": ({"batch": 3}, SMALL),
    **{
        f"a={a} b={b} from {source}": ({"a": a, "b": b}, SMALL | {"block_n": 64, "a_from": source})
        for a, b, source in itertools.product(("mk", "km"), ("nk", "kn"), ("shared", "registers"))
    },
    "triton": ({"bias": True}, SMALL | {"backend": "triton"}),
    "triton, batched and transposed": ({"batch": 2, "a": "km", "b": "kn"}, SMALL | {"backend": "triton"}),
    "triton in fp8": ({"dtype": "fp8"}, SMALL | {"backend": "triton", "block_k": 128}),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_is_right_and_free_of_hazards(design):
    trial = check_in_emulator(variant_of(*DESIGNS[design]))
    assert (trial.status, trial.reason, trial.checked) == ("ok", "", "emulator")


@pytest.mark.parametrize("seed", range(12))
def test_a_random_variant_agrees_exactly_with_torch_on_a_random_shape(seed):
    rng = random.Random(seed)
    m, n, k = rng.choice([1, 7, 64, 130]), 8 * rng.randint(1, 20), 8 * rng.randint(1, 30)
    config = next(Space(case_of(m=m, n=n, k=k), {"backend": ["ptx"]}).samples(rng))
    a, w = integers(m, k), integers(n, k, seed=1)
    assert torch.equal(tmabench.kernel("gemm", **config)(a, w.t()), (a.double() @ w.double().t()).bfloat16())


def test_a_cluster_whose_second_block_has_no_tile_is_right():
    a, w = integers(5, 200), integers(24, 200, seed=1)
    for cluster in ("2x1", "1x2", "2x2"):
        found = tmabench.kernel("gemm", **SMALL, swap_ab=False, split_k=1, cluster=cluster)(a, w.t())
        assert torch.equal(found, (a.float() @ w.float().t()).bfloat16())


@pytest.mark.parametrize("k", [8, 72])
def test_deferred_stores_are_all_made_when_k_has_fewer_steps_than_they_have_rounds(k):
    knobs = {"block_m": 128, "block_n": 208, "block_k": 64, "stages": 5, "epilogue": "deferred", "cluster": "1x1"}
    a, w = integers(700, k), integers(200, k, seed=1)
    found = tmabench.kernel("gemm", **knobs, swap_ab=False)(a, w.t())
    assert torch.equal(found, (a.float() @ w.float().t()).bfloat16())


def test_the_parts_of_a_split_k_are_added_in_rank_order():
    """In fp32, (2^24 + 1) - 2^24 + 3 is 3. Any other order that starts elsewhere keeps the 1."""
    a, w = torch.zeros(64, 256, dtype=torch.bfloat16), torch.ones(32, 256, dtype=torch.bfloat16)
    a[:, ::64] = torch.tensor([2.0**24, 1, -(2.0**24), 3])
    found = tmabench.kernel("gemm", **SMALL, block_k=64, swap_ab=False, cluster="1x1", split_k=4)(a, w.t())
    assert found.unique().tolist() == [3]


def test_fp8_scales_the_product_before_the_bias_and_gives_bf16():
    a, w, bias = integers(20, 272, dtype=E4M3), integers(48, 272, dtype=E4M3, seed=1), integers(48, seed=2)
    found = tmabench.kernel("gemm")(a, w.t(), bias=bias, scale_a=torch.tensor(0.5), scale_b=torch.tensor(0.25))
    assert torch.equal(found, (a.float() @ w.float().t() / 8 + bias).bfloat16())


@pytest.mark.parametrize("scale", [torch.ones(16, 1), torch.ones(1, 2)])
def test_row_and_block_scales_are_refused_by_name(scale):
    a = integers(16, 256, dtype=E4M3)
    with pytest.raises(ValueError, match="row and block scales"):
        tmabench.kernel("gemm")(a, a.t(), scale_a=scale, scale_b=torch.tensor(1.0))


@pytest.mark.parametrize(("dtype", "step"), [("bf16", 16), ("fp16", 16), ("fp8", 32)])
def test_the_tolerance_passes_rounding_and_catches_one_missing_wgmma(dtype, step):
    case = case_of(m=16, n=64, k=28672, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(shape, generator=generator).double() * 2 - 1 for shape in ((16, 28672), (28672, 64)))
    right, tolerance = a @ b, case.workload.tolerance(case.problem)
    allowed = tolerance.absolute + tolerance.relative * right.abs()
    assert ((right.to(case.problem.out_dtype.torch) - right).abs() <= allowed).all()
    assert ((a[:, step:] @ b[step:] - right).abs() > allowed).double().mean() > 0.3


@pytest.mark.parametrize("backend", ["ptx", "triton"])
def test_one_build_serves_every_shape(backend):
    shapes = [{}, {"m": 1, "n": 24, "k": 8}]
    assert len({variant_of(keys, SMALL | {"backend": backend}).build().kernel.ptx for keys in shapes}) == 1


@pytest.mark.parametrize("keys", [{"bias": True}, {"dtype": "fp8"}, {"a": "km", "b": "kn", "batch": 3}])
def test_tritons_largest_tile_fits_in_shared_memory_where_the_rules_say_that_it_does(keys):
    space = Space(case_of(**keys), {"backend": ["triton"]})
    assert Variant(space.case, space.default).build().kernel.shared_bytes > 190_000


@pytest.mark.parametrize("parts", [2, 4, 6, 8])
def test_the_widest_tile_that_a_split_k_may_have_does_not_spill(parts):
    settings = {"split_k": [parts], "block_m": [128], "block_k": [16], "swizzle": [32], "consumers": [2], "stages": [2]}
    space = Space(case_of(bias=True), settings | {"swap_ab": [False], "cluster": ["1x1"], "a_from": ["shared"]})
    widths = [space.default.replace(block_n=width) for width in space.knobs["block_n"]]
    widest = [config for config in widths if config in space][-1]
    assert widest["block_n"] >= 128
    assert Variant(space.case, widest).build().binary.flaws == ()


def test_the_emulators_problem_is_ragged_wraps_the_ring_twice_and_gives_a_block_several_tiles():
    case = case_of()
    for config in itertools.islice(Space(case).samples(random.Random(0)), 300):
        small = Variant(case, config).small_case().problem
        extents = [(small.m, config["block_m"]), (small.n, config["block_n"]), (small.k, config["block_k"])]
        assert all(size % block for size, block in extents)
        down, across, steps = (math.ceil(size / block) for size, block in extents)
        if (parts := config.get("split_k", 1)) > 1:  # Such a block only ever takes one tile.
            assert math.ceil(steps / parts) > 2 * config["stages"]
        else:
            assert down * across > 2 * 4
            assert 2 * steps > 2 * config["stages"]


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"k": 100}, "k=100: a row of 100 bf16 values is 200 bytes, and TMA needs a multiple of 16: pad k to 104"),
        ({"n": 4099}, "pad n to 4104"),
        ({"m": 3, "a": "km"}, "pad m to 8"),
        ({"k": 24, "dtype": "fp8"}, "pad k to 32"),
    ],
)
def test_a_row_that_tma_cannot_address_is_refused_with_the_size_that_works(keys, fix):
    assert fix in case_of(**keys).unaddressable


def test_sizes_that_are_not_contiguous_may_be_anything():
    assert case_of(m=3, k=1001, b="kn", a="mk").unaddressable
    assert case_of(m=8, k=1001, b="kn", a="km").unaddressable is None


def test_fp8_with_k_not_contiguous_is_refused():
    with pytest.raises(InputError, match="8-bit operands only with k contiguous"):
        case_of(dtype="fp8", b="kn")


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"schedule": "pingpong", "consumers": 1}, "needs consumers=2"),
        ({"epilogue": "deferred", "split_k": 2}, "epilogue=deferred"),
        ({"block_m": 96}, "a wgmma has 64 rows"),
        ({"block_m": 256, "block_n": 256}, "spill"),
        ({"cluster": "2x2", "split_k": 4}, "more than 8 blocks"),
        ({"swap_ab": True, "block_m": 8, "cluster": "1x2"}, "share of a tile's rows"),
        ({"stages": 16}, "shared memory"),
        ({"block_k": 32}, "narrower swizzle"),
    ],
)
def test_a_config_that_cannot_work_is_rejected_with_the_hardwares_reason(knobs, reason):
    assert reason in variant_of({}, knobs).rejection
