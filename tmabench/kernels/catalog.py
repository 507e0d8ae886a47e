"""The workloads by name."""

from collections.abc import Mapping
from typing import Any

from tmabench.kernels.case import Case
from tmabench.kernels.conv import Conv
from tmabench.kernels.copy import Copy
from tmabench.kernels.gemm import Gemm
from tmabench.kernels.keys import InputError, Keys, nearest
from tmabench.kernels.stream import Stream
from tmabench.kernels.transpose import Transpose
from tmabench.kernels.workload import Workload

WORKLOADS: dict[str, Workload[Any]] = {
    workload.name: workload for workload in (Gemm(), Copy(), Stream(), Transpose(), Conv())
}


def workload_named(name: str) -> Workload[Any]:
    if name.lower() not in WORKLOADS:
        raise InputError(f"there is no workload {name}; {nearest(name, WORKLOADS)}")
    return WORKLOADS[name.lower()]


def make_case(name: str, values: Mapping[str, object]) -> Case:
    """Raises `InputError`. A case that TMA can't address is still made: see `Case.unaddressable`."""
    workload = workload_named(name)
    return Case(workload, workload.problem(Keys(workload.name, values, workload.keys)))
