"""Runs PTX text on CPU tensors, and finds the races, missing fences and hangs that a GPU would only sometimes show."""

import gc

import numpy as np

from tmabench.emulator import program
from tmabench.emulator.faults import FaultKind, KernelFault, LaunchTooLarge, Unsupported
from tmabench.emulator.machine import SMS, STEP_LIMIT, Machine, Report, capacity
from tmabench.hopper import Kernel, Launch

__all__ = [
    "SMS",
    "STEP_LIMIT",
    "FaultKind",
    "KernelFault",
    "LaunchTooLarge",
    "Report",
    "Unsupported",
    "capacity",
    "run",
]


def run(
    kernel: Kernel, launch: Launch, *, hazards: bool = True, schedule: int = 0, step_limit: int = STEP_LIMIT
) -> Report:
    """Runs one launch, whose addresses are those of CPU tensors. Only `launch.regions` are ever touched.

    Raises `KernelFault` if the kernel is wrong, and `Unsupported` if the emulator can't tell. Without `hazards` it
    still reports deadlocks and bad addresses. `schedule` seeds the order of warps and copies; 0 is round-robin.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(20_000)  # Frequent collections soon become full ones, which walk all of Torch's objects.
    try:
        with np.errstate(all="ignore"):
            decoded = program.load(kernel.ptx, kernel.entry)
            return Machine(decoded, kernel, launch, hazards=hazards, schedule=schedule, step_limit=step_limit).run()
    finally:
        gc.set_threshold(*thresholds)
