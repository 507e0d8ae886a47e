import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.doubles import map_rules
from tmabench.hopper import Element, Im2col, MapFormat, RuleError, TensorMap

BF16, U8 = Element.BFLOAT16, Element.UINT8


def im2col(lower, upper, box=(64, 128)):
    return {"box": box, "im2col": Im2col(lower, upper)}


# Each row: what is refused, the nearest that isn't, and what the message says.
FORMATS = [
    ({"swizzle_bytes": 16}, {"swizzle_bytes": 32}, "swizzle of 16 bytes does not exist"),
    ({"l2_promotion_bytes": 32}, {"l2_promotion_bytes": 64}, "L2 promotion of 32 bytes does not exist"),
    ({"box": (8, 2, 2), "interleave_bytes": 8}, {"box": (8, 2, 2), "interleave_bytes": 16}, "interleave of 8"),
    ({"interleave_bytes": 16}, {"box": (8, 2, 2), "interleave_bytes": 16}, "rank 3 to 5, not 2"),
    (
        {"box": (8, 2, 2), "interleave_bytes": 32, "swizzle_bytes": 64},
        {"box": (8, 2, 2), "interleave_bytes": 32, "swizzle_bytes": 32},
        "needs the 32-byte swizzle, not 64",
    ),
    ({"element": U8, "nan_fill": True}, {"nan_fill": True}, "floating-point element, not UINT8"),
    ({"element_strides": (1, 9)}, {"element_strides": (1, 8)}, "each from 1 to 8"),
    ({"element_strides": (1, 0)}, {"element_strides": (1, 1)}, "each from 1 to 8"),
    ({"element_strides": (1, 1, 1)}, {"element_strides": (1, 1)}, "needs 2 of them"),
    ({"box": ()}, {"box": (8,)}, "rank 1 to 5, not 0"),
    ({"box": (8, 1, 1, 1, 1, 1)}, {"box": (8, 1, 1, 1, 1)}, "rank 1 to 5, not 6"),
    ({"box": (8, 257)}, {"box": (8, 256)}, "from 1 to 256"),
    ({"box": (8, 0)}, {"box": (8, 1)}, "from 1 to 256"),
    ({"box": (100, 8)}, {"box": (104, 8)}, "200 bytes.*multiple of 16: use 104"),
    ({"box": (72, 8), "swizzle_bytes": 128}, {"box": (64, 8), "swizzle_bytes": 128}, "wider than.*boxes of 64"),
    (im2col((), ()), im2col((0,), (0,)), "rank 3 to 5, not 2"),
    (im2col((0,) * 4, (0,) * 4), im2col((0,) * 3, (0,) * 3), "rank 3 to 5, not 6"),
    (im2col((0, 0), (0,)), im2col((0, 0), (0, 0)), "one value each an axis"),
    (im2col((0,), (0,), (264, 8)), im2col((0,), (0,), (256, 8)), "1 to 256 channels"),
    (im2col((0,), (0,), (8, 1025)), im2col((0,), (0,), (8, 1024)), "1 to 1024 pixels"),
    (im2col((0,), (0,), (3, 8)), im2col((0,), (0,), (8, 8)), "multiple of 16: use 8"),
    (im2col((-32769,), (0,)), im2col((-32768,), (32767,)), "-32768 to 32767"),
    (im2col((0, 0), (0, 128)), im2col((-128, 0), (0, 127)), "-128 to 127"),
    (im2col((0, -17, 0), (0, 0, 0)), im2col((0, -16, 0), (0, 0, 15)), "-16 to 15"),
]


@pytest.mark.parametrize(("bad", "good", "message"), FORMATS)
def test_a_format_one_step_past_a_rule_is_refused(bad, good, message):
    plain = {"element": BF16, "box": (16, 8)}
    MapFormat(**plain | good)
    with pytest.raises(RuleError, match=message):
        MapFormat(**plain | bad)


INTERLEAVED = {"format": MapFormat(BF16, (8, 2, 2), 32, interleave_bytes=32)}
WINDOWED = {"format": MapFormat(BF16, **im2col((0,), (-4,)))}
MAPS = [
    ({"dims": (64, 8)}, {}, "takes 3 sizes and 2 strides"),
    ({"strides_bytes": (128,)}, {}, "takes 3 sizes and 2 strides"),
    ({"address": 4104}, {"address": 4112}, "8 bytes past a multiple of 16"),
    (INTERLEAVED | {"address": 4112}, INTERLEAVED, "16 bytes past a multiple of 32"),
    ({"dims": (64, 0, 8)}, {"dims": (64, 1, 8)}, r"1 to 2\^32"),
    ({"dims": (64, 2**32 + 1, 8)}, {"dims": (64, 2**32, 8)}, r"1 to 2\^32"),
    ({"strides_bytes": (200, 1024)}, {"strides_bytes": (208, 1024)}, "pad it to 208"),
    (INTERLEAVED | {"strides_bytes": (144, 1024)}, INTERLEAVED, "pad it to 160"),
    ({"strides_bytes": (128, 2**40)}, {"strides_bytes": (128, 2**40 - 16)}, r"less than 2\^40"),
    ({"strides_bytes": (-128, 1024)}, {"strides_bytes": (0, 1024)}, r"less than 2\^40"),
    (WINDOWED | {"dims": (64, 4, 8)}, WINDOWED | {"dims": (64, 5, 8)}, "leave no pixel"),
]


@pytest.mark.parametrize(("bad", "good", "message"), MAPS)
def test_a_tensor_one_step_past_a_rule_is_refused(bad, good, message):
    plain = {"format": MapFormat(BF16, (8, 2, 2)), "address": 4096, "dims": (64, 8, 8), "strides_bytes": (128, 1024)}
    TensorMap(**plain | good)
    with pytest.raises(RuleError, match=message):
        TensorMap(**plain | bad)


@pytest.mark.parametrize(
    ("format", "size_bytes"),
    [
        (MapFormat(BF16, (64, 128)), 16384),
        (MapFormat(Element.FLOAT32, (4, 7, 3), element_strides=(1, 3, 2)), 16 * 3 * 2),
        (MapFormat(U8, **im2col((-1, -1), (-1, -1), (32, 12)), element_strides=(1, 2, 2, 1)), 384),
        (MapFormat(BF16, (5, 3, 7, 2), interleave_bytes=16), 16 * 5 * 3 * 2),
    ],
)
def test_a_box_counts_the_bytes_that_its_barrier_will_see(format, size_bytes):
    assert format.box_bytes == size_bytes


def accepted(check):
    try:
        check()
    except (RuleError, map_rules.Refused):
        return False
    return True


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    element=st.sampled_from(Element),
    rank=st.integers(1, 5),
    inner=st.sampled_from([4, 8, 16, 24, 32, 64]),
    modes=st.tuples(st.sampled_from([0, 0, 1, 2]), st.integers(0, 3), st.integers(0, 3), st.sampled_from([0, 0, 1])),
    address=st.sampled_from([4096, 4096, 4112, 4104]),
    stride=st.sampled_from([256, 256, 272, 264]),
)
def test_the_rules_agree_with_those_written_apart_from_the_drivers_header(element, rank, inner, modes, address, stride):
    interleave, swizzle, promotion, fill = modes
    dims, strides = (40,) * rank, (stride,) * (rank - 1)

    def ours():
        widths = map_rules.SWIZZLE_BYTES[swizzle], map_rules.PROMOTION_BYTES[promotion]
        box = (inner, *[2] * (rank - 1))
        TensorMap(
            MapFormat(element, box, *widths, map_rules.INTERLEAVE_BYTES[interleave], fill), address, dims, strides
        )

    def theirs():
        map_rules.check_tensor(0, element, address, dims, strides, (1,) * rank, *modes)
        map_rules.check_row(element, inner, interleave, swizzle)

    assert accepted(ours) == accepted(theirs)
