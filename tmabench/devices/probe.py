"""Looks for a Hopper GPU from a child process, so that the caller never initialises CUDA."""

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


def probe_gpu() -> GpuProbe:
    """The first Hopper GPU that `CUDA_VISIBLE_DEVICES` leaves."""
    child = Child()
    try:
        return child.call(find_gpu, deadline_s=_DEADLINE_S)
    except ChildLost as error:
        return GpuProbe(reason=f"the NVIDIA driver doesn't answer: {error}", broken=True)
    finally:
        child.close()


def find_gpu() -> GpuProbe:
    """As `probe_gpu`, but in this process."""
    try:
        gpus = list_gpus()
    except NoDriver as error:
        return GpuProbe(reason=str(error))
    except RuntimeError as error:  # The bindings raise one of their own for a driver that lacks a function.
        return GpuProbe(reason=f"the NVIDIA driver is broken: {error}; see what nvidia-smi says", broken=True)
    if gpu := next((gpu for gpu in gpus if gpu.is_hopper), None):
        return GpuProbe(gpu, nvml.driver_version() or f"CUDA {gpu.cuda_version}")
    others = ", ".join(f"{gpu.chip.name} is sm_{gpu.capability[0]}{gpu.capability[1]}" for gpu in gpus)
    return GpuProbe(reason=f"no GPU here is a Hopper (sm_90): {others}" if gpus else "the NVIDIA driver sees no GPU")
