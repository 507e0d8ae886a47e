import textwrap

import pytest

from tmabench.kernels import make_case

HEADER = """\
import torch
import triton
import triton.language as tl

import tmabench


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def run_add(x, y, out, BLOCK=64, n=None):
    n = n or x.numel()
    add_kernel[(triton.cdiv(n, BLOCK),)](x, y, out, n, BLOCK)
    return out


def adder(**options):
    usual = {"inputs": lambda n: (torch.randn(n), torch.randn(n)), "reference": torch.add, "small": {"n": 208}}
    return tmabench.workload(**usual | options)
"""


@pytest.fixture
def write(tmp_path):
    """Writes a user's file, after a header with a kernel that adds."""

    def write(text, name="mine.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def case_of(write):
    """The case of the workload `add` in such a file."""
    return lambda text, **keys: make_case(f"{write(text)}:add", keys or {"n": 4096})
