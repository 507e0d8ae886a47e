"""Turns PTX and Triton kernels into cubins for sm_90a, with the tools in Triton's wheel. It needs no GPU."""

from tmabench.toolchain.builds import Build, build
from tmabench.toolchain.cache import cache_folder, cached, content_hash
from tmabench.toolchain.ptxas import Binary, BuildError, assemble
from tmabench.toolchain.sass import check_sass, disassemble
from tmabench.toolchain.tools import ToolchainError, Versions, versions
from tmabench.toolchain.triton_adapter import Descriptor, TritonProgram

__all__ = [
    "Binary",
    "Build",
    "BuildError",
    "Descriptor",
    "ToolchainError",
    "TritonProgram",
    "Versions",
    "assemble",
    "build",
    "cache_folder",
    "cached",
    "check_sass",
    "content_hash",
    "disassemble",
    "versions",
]
