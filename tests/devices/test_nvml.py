from types import SimpleNamespace

import pynvml
import pytest

from tmabench.devices import Conditions, nvml


def test_conditions_are_read_from_the_gpu_with_that_uuid(monkeypatch):
    def by_uuid(uuid):
        if uuid != "GPU-ours":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "handle"

    clocks = {pynvml.NVML_CLOCK_SM: 1410, pynvml.NVML_CLOCK_MEM: 2619}
    reasons = pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwPowerCap
    monkeypatch.setattr(nvml, "_library", lambda: pynvml)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda gpu, clock: clocks[clock])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda gpu: 698_500)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda gpu, sensor: 61)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda gpu: reasons)
    assert nvml.read_conditions("GPU-ours") == Conditions(1410, 2619, 698.5, 61, ("power-cap",))
    assert nvml.read_conditions("GPU-another") is None


@pytest.mark.parametrize(
    ("processes", "reasons", "limit_w", "said"),
    [
        ([7], ("power-cap", "application-clocks"), 700, None),  # Any busy H100, and one with locked clocks.
        ([], (), 700, None),  # A container that hides them.
        ([7, 8], (), 700, "the GPU was shared with another process"),
        ([7], ("hardware-thermal",), 700, "the GPU was throttled (hardware-thermal)"),
        ([7], ("power-cap",), 400, "the GPU was throttled (its power limit is lowered to 400 W)"),
        (None, ("power-brake",), 700, "the GPU was throttled (power-brake)"),  # The list is not ours to read.
    ],
)
def test_a_shared_or_throttled_gpu_is_noticed_and_a_merely_busy_one_is_not(
    monkeypatch, processes, reasons, limit_w, said
):
    def running(gpu):
        if processes is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return [SimpleNamespace(pid=pid) for pid in processes]

    monkeypatch.setattr(nvml, "_library", lambda: pynvml)
    monkeypatch.setattr(nvml, "_handle", lambda uuid: "handle")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", running)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetEnforcedPowerLimit", lambda gpu: 1000 * limit_w)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerManagementDefaultLimit", lambda gpu: 700_000)
    assert nvml.find_disturbance("GPU-ours", Conditions(1410, 2619, 400.0, 61, reasons)) == said
