import pytest

from tmabench.ptx import Major, MatrixDescriptor, TileLayout


def test_the_usual_descriptor_has_the_bits_that_cutlass_gives_it():
    layout = TileLayout(128, 128, 128)
    assert MatrixDescriptor.of(layout, Major.K, 0, 64, 0).bits == 0x4000004000010000
    assert MatrixDescriptor.of(layout, Major.K, 0, 64, 1).bits == 0x4000004000010002
    assert MatrixDescriptor.of(layout, Major.K, 64, 64, 0).bits == 0x4000004000010200


@pytest.mark.parametrize(
    ("swizzle", "base_offset", "top"), [(0, 0, 0), (128, 5, 0x400A), (64, 1, 0x8002), (32, 0, 0xC000)]
)
def test_each_field_lands_in_its_own_bits(swizzle, base_offset, top):
    descriptor = MatrixDescriptor(0x3FFF0, 0x12340, 0x2ABC0, swizzle, base_offset)
    assert descriptor.bits == top << 48 | 0x2ABC_1234_3FFF


# For a tile of 64 rows of 256 bytes, from the canonical layouts of the PTX ISA.
@pytest.mark.parametrize(
    ("major", "swizzle", "leading", "stride", "starts"),
    [
        (Major.K, 0, 1024, 128, [0, 2048, 4096]),
        (Major.K, 32, 16, 256, [0, 2048, 4096]),
        (Major.K, 64, 16, 512, [0, 32, 4096]),
        (Major.K, 128, 16, 1024, [0, 32, 64]),
        (Major.MN, 0, 128, 1024, [0, 256, 512]),
        (Major.MN, 32, 2048, 256, [0, 512, 1024]),
        (Major.MN, 64, 4096, 512, [0, 1024, 2048]),
        (Major.MN, 128, 8192, 1024, [0, 2048, 4096]),
    ],
)
def test_steps_of_k_move_only_the_address(major, swizzle, leading, stride, starts):
    found = [MatrixDescriptor.of(TileLayout(64, 256, swizzle), major, 0, 64, step) for step in range(3)]
    assert found == [MatrixDescriptor(start, leading, stride, swizzle) for start in starts]
