"""What only a real GPU can show. `tmabench selftest` goes further."""

import contextlib

import pytest

from tmabench.devices import GpuDevice
from tmabench.kernels import Space, Variant, make_case

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def device():
    with contextlib.closing(GpuDevice()) as device:
        yield device


@pytest.mark.parametrize(
    ("workload", "keys"), [("gemm", {"m": 1000, "n": 2056, "k": 1032}), ("copy", {"shape": "2049x4104"})]
)
def test_both_back_ends_are_checked_and_timed_beside_the_baseline(device, workload, keys):
    case = make_case(workload, keys)
    configs = [Space(case, {"backend": [backend]}).default for backend in ("ptx", "triton")]
    searched = [device.attempt(Variant(case, config)) for config in configs]
    finals = device.final_round(case, configs)
    assert [(trial.status, trial.reason, trial.checked) for trial in searched + finals] == [("ok", "", "gpu")] * 4
    assert all(trial.time_ms and trial.baseline_ms for trial in finals)
