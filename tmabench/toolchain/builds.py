"""One build, whichever back end wrote the kernel."""

from dataclasses import dataclass

from tmabench.hopper import Kernel, RuleError
from tmabench.toolchain.ptxas import Binary, BuildError, assemble
from tmabench.toolchain.triton_adapter import TritonProgram


@dataclass(frozen=True)
class Build:
    kernel: Kernel
    binary: Binary


def build(program: Kernel | TritonProgram) -> Build:
    """Raises `BuildError` for a spill or a C75xx warning too: such a kernel is slower than its config should be."""
    try:
        kernel = program if isinstance(program, Kernel) else program.kernel()
    except RuleError as error:
        raise BuildError(str(error)) from None
    binary = assemble(kernel.ptx)
    if binary.flaws:
        raise BuildError("; ".join(binary.flaws))
    return Build(kernel, binary)
