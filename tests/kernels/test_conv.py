import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tmabench
from tests.kernels.variants import random_config, random_view, run_between_guards
from tmabench.devices import check_in_emulator
from tmabench.kernels import WORKLOADS, InputError, Space, Variant, make_case
from tmabench.tuning.study import read_study

TORCH = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def integers(*stored, dtype=torch.bfloat16):
    """Channels last in memory, and second in the shape, as Torch has them."""
    generator = torch.Generator().manual_seed(sum(stored))
    return torch.randint(-2, 3, stored, generator=generator).to(dtype).movedim(-1, 1)


def torch_conv(x, w, **options):
    return TORCH[x.ndim](x.double(), w.double(), **{name.replace("pad", "padding"): v for name, v in options.items()})


def random_problem(rng, axes):
    window = [rng.randint(1, 5 - axes) for _ in range(axes)]
    options = {
        "stride": tuple(rng.choice((1, 1, 2, 3, 8)) for _ in window),
        "pad": tuple(rng.choice((0, 1, 2, 4)) for _ in window),
        "dilation": tuple(rng.randint(1, 3) for _ in window),
    }
    least = [
        max(1, (w - 1) * d + 1 - 2 * p) for w, p, d in zip(window, options["pad"], options["dilation"], strict=True)
    ]
    input = (rng.randint(1, 3), *(size + rng.randint(0, 60 // axes**2) for size in least), 8 * rng.randint(1, 10))
    return input, (8 * rng.randint(1, 12), *window), options


@pytest.mark.parametrize("seed", range(24))
def test_any_window_stride_padding_and_dilation_gives_exactly_torchs_result(seed):
    rng = random.Random(seed)
    (input, filter, options), dtype = random_problem(rng, 1 + seed % 3), (torch.bfloat16, torch.float16)[seed % 2]
    case = make_case("conv", {"input": input, "filter": filter, "dtype": dtype} | options)
    x, w = integers(*input, dtype=dtype), integers(*filter, input[-1], dtype=dtype)
    x = random_view(rng, input, dtype).movedim(-1, 1).copy_(x)
    expected = torch_conv(x, w, **options)
    stored = expected.movedim(1, -1).shape
    out = random_view(rng, (stored.numel(),), dtype).view(stored).movedim(-1, 1)
    run_between_guards(Variant(case, random_config(rng, case)), a=x, b=w, out=out)
    assert torch.equal(out, expected.to(dtype))


@pytest.mark.parametrize("seed", range(30))
def test_the_reference_the_baseline_and_the_bytes_counted_agree_with_torch(seed):
    input, filter, options = random_problem(random.Random(seed), 1 + seed % 3)
    case = make_case("conv", {"input": input, "filter": filter} | options)
    tensors = {"a": integers(*input).float(), "b": integers(*filter, input[-1]).float()}
    expected = torch_conv(*tensors.values(), **options)
    assert torch.equal(case.workload.reference(case.problem, tensors), expected)
    case.workload.baseline(case.problem, tensors | {"out": (out := torch.empty_like(expected))})
    assert torch.equal(out, expected)

    x = tensors["a"].requires_grad_()
    torch_conv(x, torch.ones_like(tensors["b"]), **options).sum().backward()
    assert case.work.bytes == 2 * (int(x.grad.count_nonzero()) + tensors["b"].numel() + expected.numel())


def test_a_call_is_torchs_on_channels_last_tensors():
    x, w = integers(2, 9, 11, 24), integers(40, 3, 2, 24)
    y = tmabench.kernel("conv", stride=2, pad=(1, 0))(x, w)
    assert torch.equal(y, torch_conv(x, w, stride=2, pad=(1, 0)).bfloat16())
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_a_window_with_no_padding_stops_short_of_the_edge():
    """An upper corner of 0, where -2 is right, would go unseen with a pad of 1."""
    x, w = integers(1, 8, 8, 64), integers(8, 3, 3, 64)
    assert torch.equal(tmabench.kernel("conv")(x, w), torch_conv(x, w).bfloat16())


@pytest.mark.parametrize(
    ("size", "window", "options"),
    [
        ((3, 2, 4), (2, 1, 1), {"pad": (16, 0, 15), "dilation": (31, 1, 1), "stride": (1, 1, 8)}),
        ((2, 130), (2, 2), {"pad": (128, 0), "dilation": (255, 128)}),
        ((600,), (2,), {"pad": 300, "dilation": 1100}),
    ],
)
def test_the_farthest_corners_and_offsets_that_the_hardware_has_work(size, window, options):
    x, w = integers(1, *size, 8), integers(8, *window, 8)
    assert torch.equal(tmabench.kernel("conv", **options)(x, w), torch_conv(x, w, **options).bfloat16())


@pytest.mark.parametrize("keys", WORKLOADS["conv"].examples)
def test_the_default_passes_every_hazard_check_on_a_ring_that_wraps(keys):
    case = make_case("conv", keys)
    trial = check_in_emulator(Variant(case, Space(case).default))
    assert (trial.status, trial.reason) == ("ok", "")


def test_prefetch_gathers_by_im2col_too():
    case = make_case("conv", {"input": "8x14x14x256", "filter": "64x3x3"})
    ptx = Variant(case, Space(case, {"prefetch": [2]}).default).program().ptx
    assert "cp.async.bulk.prefetch.tensor.4d.L2.global.im2col" in ptx


@pytest.mark.parametrize(
    ("keys", "rule", "fix"),
    [
        ({"input": "8x224x224x3"}, "multiple of 16", "input=8x224x224x8"),
        ({"filter": "10x3x3"}, "multiple of 16", "filter=16x3x3"),
        ({"stride": "9x2"}, "at most 8", "stride=8x2"),
        ({"pad": "1x129"}, "-128 to 127", "pad=1x128"),
        ({"filter": "64x1x1", "pad": "128"}, "-128 to 127", "pad=127x127"),
        ({"input": "2x9x9x9x8", "filter": "8x3x3x3", "pad": "17"}, "-16 to 15", "pad=16x16x16"),
        ({"dilation": "65"}, "corners and offsets allow 129", "dilation=64"),
    ],
)
def test_a_shape_that_tma_cannot_address_is_refused_with_the_rule_and_the_nearest_that_works(keys, rule, fix):
    keys = {"input": "8x224x224x64", "filter": "64x3x3"} | keys
    assert re.search(f"{rule}.*{fix}", make_case("conv", keys).unaddressable)
    fixed = make_case("conv", keys | dict([fix.split("=")]))
    assert fixed.unaddressable is None
    Variant(fixed, Space(fixed).default).program()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"input": "56x64"}, "input=56x64: give N"),
        ({"filter": "64x3"}, "as in filter=64x3x3"),
        ({"pad": "1x1x1"}, "pad=1x1x1: give one number"),
        ({"stride": "0"}, "stride=0"),
        ({"filter": "64x9x9"}, "spans 9 pixels doesn't fit the 7"),
    ],
)
def test_a_case_that_is_no_convolution_is_bad_input(keys, message):
    with pytest.raises(InputError, match=message):
        make_case("conv", {"input": "8x7x7x64", "filter": "64x3x3"} | keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: (x.contiguous(), w), "input has strides.*channels-last"),
        (lambda x, w: (x, w.contiguous()), "filter has strides.*channels-last"),
        (lambda x, w: (x[:, :8], w), r"takes \(N, C"),
        (lambda x, w: (x, w.half()), "one type"),
        (lambda x, w: (x[:, 4:12], w[:, :8]), "8 bytes past a multiple of 16"),
        (lambda x, w: (x[:, :3], w[:, :3]), "pad to input=1x5x5x8"),
    ],
)
def test_tensors_that_tma_cannot_address_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        tmabench.kernel("conv")(*change(integers(1, 5, 5, 16), integers(8, 3, 3, 16)))


def test_the_resnet_study_has_every_layer_but_the_stem_each_with_a_start():
    layers, channels, size = set(), 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        out = size // stride
        layers |= {
            (size, channels, width, 1, 1),
            (size, width, width, 3, stride),
            (size, channels, 4 * width, 1, stride),
        }
        layers |= {(out, width, 4 * width, 1, 1), (out, 4 * width, width, 1, 1), (out, width, width, 3, 1)}
        channels, size = 4 * width, out
    cases = [entry.case for entry in read_study(Path(__file__).parents[2] / "configs/resnet-50.toml").entries]
    found = [(p.input[1], p.channels, p.filters, p.filter[1], p.stride[0]) for p in (case.problem for case in cases)]
    assert sorted(found) == sorted(layers)
    assert all(case.unaddressable is None and Space(case).starts for case in cases)
