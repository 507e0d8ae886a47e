from tmabench.devices import GpuProbe, choose_gpu
from tmabench.driver import Gpu
from tmabench.hopper import H100_SXM


def test_a_gpu_is_chosen_by_its_ordinal_among_those_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    hoppers = [GpuProbe(Gpu(ordinal, f"GPU-{ordinal}", (9, 0), "13.0", H100_SXM), "580") for ordinal in (1, 2)]
    assert [choose_gpu(hoppers, ordinal).gpu.uuid for ordinal in (None, 2)] == ["GPU-1", "GPU-2"]
    missing = choose_gpu(hoppers, 7)
    assert missing.gpu is None
    assert missing.reason.endswith("choose from 1, 2, as counted within CUDA_VISIBLE_DEVICES=4,5,7")
    assert choose_gpu([GpuProbe(reason="no driver")], 0).reason == "no driver"
