"""Anchors for im2col that owe nothing to our generator: worked examples, and kernels that Triton compiles."""

import pytest
import torch
import torch.nn.functional as F
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia import hopper

import tmabench
from tests.emulator.handwritten import SYNC, Program, counting, expect, first, init, show, wait, when
from tmabench.hopper import Element, Im2col, MapFormat


def pixels(images, lower, upper, start, offsets=(0, 0), *, count, stride=1, channels=8):
    """The value in each row of shared memory after one load. Every channel of a pixel holds the pixel's value."""
    copy = (
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        f"[%smem], [%source, {{0, {', '.join(map(str, start))}}}], [%full], {{{offsets[0]}, {offsets[1]}}};\n"
    )
    read = f"mad.lo.u32 %r1, %thread, {2 * channels}, %smem;\n" + show("%r1")
    body = init("%full", 1) + SYNC + first(expect("%full", 2 * channels * count) + copy) + wait("%full")
    program = Program(
        body + when(f"lt %thread, {count}", read),
        source=images[..., None].repeat(1, 1, 1, channels).short(),
        format=MapFormat(
            Element.UINT16, (channels, count), element_strides=(1, stride, stride, 1), im2col=Im2col(lower, upper)
        ),
    )
    return (program.run().out[0, :count, 0] & 0xFFFF).tolist()


@pytest.mark.parametrize(
    ("start", "offsets", "rows"),
    [
        ((-1, -1, 0), (0, 0), "0 0 0 0 7 9 0 17 19 0 0 0"),
        ((-1, -1, 0), (1, 1), "1 3 5 11 13 15 21 23 25 26 28 30"),
        ((-1, -1, 0), (2, 0), "0 0 0 7 9 0 17 19 0 0 0 0"),
        ((1, 3, 1), (1, 1), "48 50 0 0 0 0 0 0 0 0 0 0"),
    ],
)
def test_a_3x3_window_with_padding_1_and_stride_2(start, offsets, rows):
    found = pixels(counting(2, 5, 5), (-1, -1), (-1, -1), start, offsets, count=12, stride=2)
    assert found == list(map(int, rows.split()))


def test_the_vector_that_tritons_tutorial_checks_on_a_gpu():
    found = pixels(counting(2, 4, 4), (-1, -1), (-1, -1), (2, 1, 0), count=16)
    assert found == [7, 0, 9, 10, 11, 0, 0, 0, 0, 0, 17, 18, 19, 0, 21, 22]


def test_a_start_outside_the_corners_is_a_fault():
    with pytest.raises(tmabench.KernelFault, match="outside its map's range of -1 to 2"):
        pixels(counting(2, 4, 4), (-1, -1), (-1, -1), (3, 0, 0), count=16)


@gluon.jit(do_not_specialize=["n", "h", "w", "tap_h", "tap_w"])
def gather_tap(images, columns, n, h, w, tap_h, tap_w):
    tile = gl.allocate_shared_memory(images.dtype, images.block_shape, images.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, images.block_type.nbytes)
    tma.async_load_im2col(images, [n, h, w, 0], [tap_h.to(gl.int16), tap_w.to(gl.int16)], full, tile)
    mbarrier.wait(full, 0)
    tma.async_store(columns, [0, 0], tile)
    tma.store_wait(0)


@pytest.mark.skipif(not hasattr(hopper, "TensorDescriptorIm2Col"), reason="this Triton has no im2col")
@pytest.mark.parametrize(
    ("pad", "stride", "dilation"), [((0, 0), (1, 1), (1, 1)), ((2, 0), (1, 2), (1, 1)), ((1, 3), (3, 1), (1, 2))]
)
def test_tritons_im2col_loads_give_torchs_unfold(pad, stride, dilation):
    x, window = counting(3, 7, 9, 32, dtype=torch.float32), (3, 2)
    unfolded = F.unfold(x.permute(0, 3, 1, 2), window, dilation, pad, stride).view(3, 32, *window, -1)
    layout = gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32)
    images = hopper.TensorDescriptorIm2Col.from_tensor(
        x,
        [32, 32],
        layout,
        element_strides=[1, *stride, 1],
        pixel_box_lower_corner=[-each for each in pad],
        pixel_box_upper_corner=[p - (size - 1) * d for p, size, d in zip(pad, window, dilation, strict=True)],
    )
    across = (9 + 2 * pad[1] - dilation[1] - 1) // stride[1] + 1
    for row, column in ((0, 0), (2, 0), (2, 1)):
        out = torch.empty(32, 32)
        corner = 2 * stride[0] - pad[0], 3 * stride[1] - pad[1]  # That of output pixel (2, 3).
        taps = row * dilation[0], column * dilation[1]
        tmabench.emulate(gather_tap)[(1,)](
            images, hopper.TensorDescriptor.from_tensor(out, [32, 32], layout), 0, *corner, *taps
        )
        assert torch.equal(out, unfolded[:, :, row, column].mT.reshape(-1, 32)[2 * across + 3 :][:32])
