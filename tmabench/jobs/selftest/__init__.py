"""Qualifies this release on this GPU, in stages that each rest on the ones before."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tmabench.devices import DeviceError, GpuDevice
from tmabench.jobs.selftest import exported, machine, probes, workloads
from tmabench.jobs.selftest.checks import Check, Outcome, Scope, Stage
from tmabench.jobs.selftest.record import Finding, Record, claim_folder
from tmabench.jobs.selftest.vetted import VettedDevice
from tmabench.kernels import InputError, nearest

__all__ = ["STAGES", "Finding", "Record", "Scope", "selftest"]

STAGES: dict[str, Stage] = {
    "driver": machine.driver,
    "probes": probes.probes,
    "workloads": workloads.workloads,
    "baselines": workloads.baselines,
    "timer": machine.timer,
    "recovery": machine.recovery,
    "export": exported.exported,
    "tune": workloads.tune,
}


def selftest(
    folder: Path,
    stages: Sequence[str] = (),
    scope: Scope | None = None,
    report: Callable[[Finding], None] = lambda finding: None,
) -> Record:
    """Runs these stages, or all. Raises `InputError` for a bad stage or folder, and `DeviceError` with no GPU."""
    for name in stages:
        if name not in STAGES:
            raise InputError(f"--stage {name}: there is no such stage; {nearest(name, STAGES)}")
    chosen = [name for name in STAGES if name in stages or not stages]
    scope = scope or Scope()
    stop_s = time.monotonic() + scope.time_s
    with contextlib.closing(VettedDevice(scope.effort)) as device:
        claim_folder(folder)
        record = Record(folder, device.identity, chosen, every_stage=len(chosen) == len(STAGES))
        # All are listed before any runs, so that the cores work ahead of the GPU.
        checks = [(name, check) for name in chosen for check in _checks(STAGES[name], device, scope)]
        for stage, check in checks:
            started_s = time.monotonic()
            outcome = _run(check) if started_s < stop_s else Outcome(None, "the time ran out")
            report(record.add(stage, check.name, outcome, time.monotonic() - started_s))
        record.finish()
    return record


def _checks(stage: Stage, device: GpuDevice, scope: Scope) -> Iterator[Check]:
    """An error in listing a stage's checks is one more failure, and the next stage still runs."""
    try:
        yield from stage(device, scope)
    except Exception as error:
        outcome = _crashed(error)
        yield Check("listing its checks", lambda: outcome)


def _run(check: Check) -> Outcome:
    try:
        return check.run()
    except DeviceError:  # No worker starts any more, so nothing else can be learnt.
        raise
    except Exception as error:
        return _crashed(error)


def _crashed(error: Exception) -> Outcome:
    trace = "".join(traceback.format_exception(error))
    return Outcome(False, f"{type(error).__name__}: {error}", evidence={"traceback.txt": trace})
