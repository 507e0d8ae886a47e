"""Corners of single instructions. Each expected value is worked out from the PTX manual's definition."""

import pytest

from tests.emulator.handwritten import Program


def lanes(text):
    """%r1 in each lane, unsigned."""
    program = Program(f"{text};\nst.global.b32 [%out], %r1;\n", threads=32)
    return [value % 2**32 for value in program.run().out[0, :, 0].tolist()]


HIGH = "; mov.b64 {%r2, %r1}, %d0"
LOW = "; mov.b64 {%r1, %r2}, %d0"
HALF = "; cvt.u32.u16 %r1, %h0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("div.s32 %r1, -7, 2", -3),
        ("rem.s32 %r1, -7, 2", -1),
        ("mul.hi.s32 %r1, -2, 3", -1),
        ("mul.hi.u32 %r1, -2, 3", 2),
        ("mul.hi.u64 %d0, -1, 0x100000000" + LOW, 0xFFFFFFFF),
        ("mad.wide.s32 %d0, -2, 3, 0" + HIGH, -1),
        ("mul24.lo.s32 %r1, 0x7ffffffe, 3", -6),
        ("add.cc.u32 %r2, -1, 1; addc.u32 %r1, 5, 0", 6),
        ("sub.cc.u32 %r2, 0, 1; subc.u32 %r1, 5, 0", 4),
        ("shr.s32 %r1, -8, 40", -1),
        ("shl.b32 %r1, 1, 32", 0),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33", 3),
        ("bfe.s32 %r1, 0x80, 4, 4", -8),
        ("bfe.u32 %r1, 0xf0000000, 30, 8", 3),
        ("bfi.b32 %r1, 0xff, 0, 4, 4", 0xF0),
        ("szext.clamp.s32 %r1, 0x1f0, 8", -16),
        ("bmsk.clamp.b32 %r1, 30, 4", 0xC0000000),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x8741", 0xFF774411),
        ("lop3.b32 %r1, 0xf0, 0xcc, 0xaa, 0x96", 0x96),
        ("bfind.s32 %r1, -1", -1),
        ("clz.b32 %r1, 0", 32),
        ("sad.s32 %r1, -2, 5, 1", 8),
        ("dp4a.s32.u32 %r1, 0x01ff0203, 0xff020304, 1", 255 - 2 + 6 + 12 + 1),
        ("mov.b32 %r2, 0xffff0002; mov.b32 %r3, 0x10001; min.s16x2 %r1, %r2, %r3", 0xFFFF0001),
        ("cvt.sat.s8.s32 %r1, -300", -128),
        ("cvt.rni.s32.f32 %r1, 2.5", 2),
        ("cvt.rzi.s32.f32 %r1, 0f7F800000", 2**31 - 1),
        ("cvt.rzi.u32.f32 %r1, -5.0", 0),
        ("cvt.rn.bf16x2.f32 %r1, 0f3F818000, 0f3F808000", 0x3F823F80),
        ("cvt.rz.f16.f32 %h0, 70000.0" + HALF, 0x7BFF),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1000.0, -1.0" + HALF, 0x7EB8),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000", 0x3F802000),
        ("add.rp.f32 %r1, 1.0, 0f00000001", 0x3F800001),
        ("add.ftz.f32 %r1, 0f00000001, 0f00000001", 0),
        ("fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),
        (
            "mov.b32 %r2, 0xbc003c00; mov.b32 %r3, 0x3c003c00; mov.b32 %r4, 0; fma.rn.relu.f16x2 %r1, %r2, %r3, %r4",
            0x3C00,
        ),
        ("div.rp.f64 %d0, 1.0, 3.0" + LOW, 0x55555556),
        ("div.rz.f64 %d0, -1.0, 10.0" + LOW, 0x99999999),
        ("min.xorsign.abs.f32 %r1, -3.0, 1.0", 0xBF800000),
        ("max.f32 %r1, 0f7FC00000, 1.0", 0x3F800000),
        ("setp.ltu.f32 %p0, 0f7FC00000, 1.0; selp.u32 %r1, 1, 0, %p0", 1),
    ],
)
def test_a_value(text, expected):
    assert lanes(text) == [expected % 2**32] * 32


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.up.b32 %r1, %thread, 2, 0, -1", lambda lane: lane - 2 if lane >= 2 else lane),
        ("shfl.sync.down.b32 %r1, %thread, 2, 0x181f, -1", lambda lane: lane + 2 if lane % 8 < 6 else lane),
        ("shfl.sync.idx.b32 %r1, %thread, 3, 0x101f, -1", lambda lane: lane // 16 * 16 + 3),
        ("setp.lt.u32 %p0, %thread, 3; vote.sync.ballot.b32 %r1, !%p0, -1", lambda lane: 0xFFFFFFF8),
        ("redux.sync.add.u32 %r1, %thread, -1", lambda lane: 496),
        ("shr.u32 %r2, %thread, 2; match.any.sync.b32 %r1, %r2, -1", lambda lane: 15 << lane // 4 * 4),
        ("st.shared.u32 [%smem], 0; atom.shared.inc.u32 %r1, [%smem], 4", lambda lane: lane % 5),
        (
            "mad.lo.u32 %r2, %thread, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r2",
            lambda lane: (lane % 4 * 16 + lane // 4) * 0x10001 + 0x80000,
        ),
    ],
)
def test_an_exchange_among_lanes(text, expected):
    assert lanes(text) == list(map(expected, range(32)))
