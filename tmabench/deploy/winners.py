"""A loaded export."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from tmabench.deploy import operators, streams
from tmabench.deploy.manifest import ARCHITECTURE, Export, ExportError
from tmabench.deploy.server import Served, Server
from tmabench.driver import Gpu, NoDriver, list_gpus

_loads: dict[str, Iterator[int]] = defaultdict(itertools.count)  # By an export's digest.


class Winners:
    """`gemm(a, b)` is as `torch.matmul`, and `linear(input, weight)` as `F.linear`.

    Both are Torch custom ops, and take a `bias` and, for fp8 operands, `scale_a` and `scale_b`.
    """

    def __init__(self, export: Export, digest: str) -> None:
        self.cases = tuple(entry.case for entry in export.entries if entry.program and entry.workload == "gemm")
        self._server = Server(export.entries, _usable_gpus(export), streams.torch_streams())
        # An export's first load has the same names in every process, so a saved graph finds its ops again.
        suffix = f"{digest[:12]}_{next(_loads[digest])}"
        self.gemm = operators.define(f"gemm_{suffix}", False, functools.partial(self._server.serve, False))
        self.linear = operators.define(f"linear_{suffix}", True, functools.partial(self._server.serve, True))

    @property
    def counters(self) -> dict[str, int]:
        """Calls that a `winner` served, and those that Torch did: `baseline_won`, `untuned` and `unsuitable`."""
        calls = list(self._server.calls.items())
        return {served: sum(count for (by, _), count in calls if by == served) for served in get_args(Served)}

    @property
    def untuned(self) -> dict[str, int]:
        """Calls of each case that the export lacks, the most frequent first."""
        calls = list(self._server.calls.items())
        return dict(Counter({case: count for (by, case), count in calls if by == "untuned"}).most_common())

    def __deepcopy__(self, memo: object) -> "Winners":
        """Copies of a model share its winners."""
        return self

    def __repr__(self) -> str:
        return f"Winners(cases={len(self.cases)}, counters={self.counters})"


def _usable_gpus(export: Export) -> list[Gpu]:
    """With no GPU at all there are only CPU tensors, which Torch serves."""
    try:
        gpus = list_gpus()
    except NoDriver:
        return []
    except RuntimeError as error:  # The bindings raise one of their own for a driver that lacks a function.
        raise ExportError(f"the NVIDIA driver is broken: {error}; see what nvidia-smi says") from None
    if gpus and not any(gpu.is_hopper for gpu in gpus):
        here = ", ".join(dict.fromkeys(f"{gpu.chip.name} is {gpu.architecture}" for gpu in gpus))
        raise ExportError(f"the export is for Hopper GPUs ({ARCHITECTURE}), and this machine has none: {here}")
    if gpus and _major(export.ptxas) > _major(gpus[0].cuda_version):
        raise ExportError(
            f"the export's cubins need a driver for CUDA {_major(export.ptxas)}, and this one is for "
            f"{gpus[0].cuda_version}: upgrade it, or export again with an older Triton"
        )
    return gpus


def _major(version: str) -> int:
    return int(version.partition(".")[0])
