"""Users' own workloads: a function that launches Triton, Gluon or builder kernels, with its inputs and reference."""

from tmabench.kernels.custom.definition import workload
from tmabench.kernels.custom.launches import launch

__all__ = ["launch", "workload"]
