"""Looks for a Hopper GPU from a child process, so that the caller never initialises CUDA."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tmabench.devices import nvml
from tmabench.devices.child import Child, ChildLost
from tmabench.driver import Gpu, NoDriver, list_gpus

_DEADLINE_S = 120.0


@dataclass(frozen=True)
class GpuProbe:
    """Either `gpu`, `name` and `driver` are set, or `reason` says why not."""

    gpu: Gpu | None = None
    driver: str | None = None
    reason: str = ""
    broken: bool = False  # There is a driver, and it doesn't work.

    @property
    def name(self) -> str | None:
        return self.gpu.chip.name if self.gpu else None


def probe_gpus() -> list[GpuProbe]:
    """A probe for each Hopper GPU that `CUDA_VISIBLE_DEVICES` leaves or, if there is none, one that says why."""
    child = Child()
    try:
        return child.call(_find_gpus, deadline_s=_DEADLINE_S)
    except ChildLost as error:
        return [GpuProbe(reason=f"the NVIDIA driver doesn't answer: {error}", broken=True)]
    finally:
        child.close()


def probe_gpu(ordinal: int | None = None) -> GpuProbe:
    """The first Hopper GPU, or the one with this ordinal. Ordinals count as Torch's, after `CUDA_VISIBLE_DEVICES`."""
    return choose_gpu(probe_gpus(), ordinal)


def choose_gpu(probes: Sequence[GpuProbe], ordinal: int | None) -> GpuProbe:
    hoppers = {probe.gpu.ordinal: probe for probe in probes if probe.gpu}
    if ordinal is None or not hoppers:
        return probes[0]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    counted = f", as counted within CUDA_VISIBLE_DEVICES={visible}" if visible else ""
    reason = f"there is no Hopper GPU {ordinal}: choose from {', '.join(map(str, hoppers))}{counted}"
    return hoppers.get(ordinal, GpuProbe(reason=reason))


def _find_gpus() -> list[GpuProbe]:
    try:
        gpus = list_gpus()
    except NoDriver as error:
        return [GpuProbe(reason=str(error))]
    except RuntimeError as error:  # The bindings raise one of their own for a driver that lacks a function.
        return [GpuProbe(reason=f"the NVIDIA driver is broken: {error}; see what nvidia-smi says", broken=True)]
    if hoppers := [gpu for gpu in gpus if gpu.is_hopper]:
        return [GpuProbe(gpu, nvml.driver_version() or f"CUDA {gpu.cuda_version}") for gpu in hoppers]
    others = ", ".join(f"{gpu.chip.name} is sm_{gpu.capability[0]}{gpu.capability[1]}" for gpu in gpus)
    return [GpuProbe(reason=f"no GPU here is a Hopper (sm_90): {others}" if gpus else "the NVIDIA driver sees no GPU")]
