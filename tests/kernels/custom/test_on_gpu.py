"""Users' workloads in real CUDA graphs, through Triton's launcher and its autotuner."""

import contextlib
import itertools
import random

import pytest

from tests.kernels.custom.test_autotuned import SUM
from tests.kernels.custom.test_checking import EXAMPLES, body
from tmabench.devices import Effort, GpuDevice
from tmabench.kernels import Space, Variant, make_case

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def device():
    with contextlib.closing(GpuDevice(effort=Effort(warm_s=0.2, round_s=0.4))) as device:
        yield device


def tune(device, case):
    configs = list(itertools.islice(Space(case).samples(random.Random(0)), 4))
    device.prepare(Variant(case, config) for config in configs)
    searched = [device.attempt(Variant(case, config)) for config in configs]
    finals = device.final_round(case, configs)
    assert {(trial.status, trial.reason, trial.checked) for trial in searched + finals} == {("ok", "", "gpu")}
    assert all(trial.time_ms and trial.baseline_ms and trial.hazard_checked for trial in finals)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("triton_kernels.py:softmax", {"rows": 4096, "columns": 8192}),
        ("triton_kernels.py:matmul", {"m": 2048, "n": 4096, "k": 1024}),
        ("builder_kernel.py:scale", {"rows": 4099, "columns": 4100}),
    ],
)
def test_the_examples_are_timed_beside_their_baselines(device, name, keys):
    tune(device, make_case(name, keys, EXAMPLES))


@pytest.mark.parametrize(
    "text",
    [SUM, body("return run_add(x, y, x)"), body("x.max().item()", "return run_add(x, y, out)")],
    ids=["zeroed and restored", "in place", "waiting"],
)
def test_functions_that_change_their_inputs_or_wait_are_timed(device, case_of, text):
    tune(device, case_of(text, n=65536))


@pytest.mark.parametrize(
    ("line", "reason"),
    [("n=len(x) - 1", "1 of 65536 values are wrong"), ("n=len(x) + 1", "it wrote outside the float32 tensor")],
)
def test_a_missed_or_stray_write_is_caught(device, case_of, line, reason):
    case = case_of(body(f"return run_add(x, y, out, {line})"), n=65536)
    trial = device.attempt(Variant(case, Space(case).default))
    assert trial.status == "wrong" and reason in trial.reason
