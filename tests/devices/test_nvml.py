import pynvml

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
