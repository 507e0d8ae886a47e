import dataclasses
import re

import pytest

from tmabench.kernels import Space, Variant, make_case
from tmabench.toolchain import BuildError, assemble, build, check_sass


def gemm(**knobs):
    case = make_case("gemm", {"m": 4096, "n": 4096, "k": 4096})
    return Variant(case, Space(case).complete({"block_m": 128, "block_n": 128, "stages": 3} | knobs))


def edited(pattern, replacement):
    kernel = gemm().program()
    ptx, count = re.subn(pattern, replacement, kernel.ptx)
    assert count
    return dataclasses.replace(kernel, ptx=ptx)


def serialised():
    """Reading an accumulator between two wgmmas of a group makes ptxas wait for each."""
    return edited(r"(wgmma\.mma_async\S+\s+\{(%\w+),[^;]*;)", r"\1 add.f32 \2, \2, 0f3F800000;")


def test_a_build_is_an_elf_that_passes_the_sass_check():
    made = gemm().build()
    assert made.binary.cubin.startswith(b"\x7fELF")
    assert 64 < made.binary.registers <= 168  # 64 of them are accumulators.
    check_sass(made.kernel.ptx, made.binary.cubin)


def test_a_spill_fails_the_build():
    values = range(64)
    body = "".join(f"ld.volatile.shared.u32 %v{i}, [s+{4 * i}];" for i in values)
    body += "".join(f"st.volatile.shared.u32 [s+{4 * i}], %v{i};" for i in values)
    header = ".version 8.7\n.target sm_90a\n.address_size 64\n.shared .align 4 .b8 s[256];\n"
    ptx = f"{header}.entry gemm() .maxnreg 24 {{ .reg .b32 %v<64>; {body} }}"
    with pytest.raises(BuildError, match="spill"):
        build(dataclasses.replace(gemm().program(), ptx=ptx))


def test_a_performance_warning_fails_the_build():
    with pytest.raises(BuildError, match=r"C75\d\d"):
        build(serialised())


def test_the_sass_check_finds_serialised_wgmmas_without_the_warning():
    ptx = serialised().ptx
    with pytest.raises(BuildError, match="serialised"):
        check_sass(ptx, assemble(ptx).cubin)


def test_the_sass_check_finds_a_tma_instruction_that_went_missing():
    without_stores = edited(r"cp\.async\.bulk\.tensor\.2d\.global[^;]*;", "")
    with pytest.raises(BuildError, match="no UTMASTG"):
        check_sass(gemm().program().ptx, assemble(without_stores.ptx).cubin)


def test_ptx_that_does_not_assemble_quotes_ptxas():
    with pytest.raises(BuildError, match=r"ptxas failed.*line \d+"):
        build(edited(r"wgmma\.fence", "wgmma.hedge"))
