import itertools
import random

import pytest

from tmabench.kernels import Config, InputError, Space, make_case

GEMM = make_case("gemm", {"m": 256, "n": 4096, "k": 4096})


def test_settings_are_read_as_typed_in_any_letter_case():
    space = Space(GEMM, {"Swizzle": ["NONE", " 64"], "swap_ab": ["True"], "stages": [3, "3"]})
    assert space.settings == {"swizzle": ("none", 64), "swap_ab": (True,), "stages": (3,)}


def test_setting_a_knob_that_triton_lacks_selects_ptx():
    assert list(Space(GEMM, {"stages": [3]}).backends) == ["ptx", "triton"]
    assert list(Space(GEMM, {"swizzle": [128]}).backends) == ["ptx"]


def test_a_back_end_that_cannot_run_the_case_is_named():
    case = make_case("copy", {"shape": "8x16x56x896", "interleave": "32"})
    with pytest.raises(InputError, match="backend=triton can't run this case"):
        Space(case, {"backend": ["triton"]})


def test_only_a_whole_allowed_valid_config_is_inside():
    space = Space(GEMM, {"stages": [2, 16]})
    default = space.default
    outside = [
        Config({}),
        Config({"backend": "ptx"}),
        default.replace(stages=3),
        default.replace(backend="triton"),
        default.replace(stages=16, block_k=256),
    ]
    assert default in space
    assert [config for config in outside if config in space] == []


def test_samples_are_distinct_valid_seeded_and_from_every_back_end():
    space = Space(GEMM)
    first, again = (list(itertools.islice(space.samples(random.Random(3)), 60)) for _ in range(2))
    assert first == again
    assert len({config for config in first if config in space}) == 60
    assert {config["backend"] for config in first} == {"ptx", "triton"}
