"""The commands on the real GPU device, against the test double of the driver."""

import dataclasses
import functools

import pytest

import tmabench
from tests.doubles.double import QUICK
from tmabench.devices import gpu
from tmabench.kernels import Space, Variant, make_case

CASE = "copy shape=64x256"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(gpu, "Effort", functools.partial(dataclasses.replace, QUICK))


def by_stages(*stages):
    """Variants that differ only in their stages, and the `--set` that leaves just those."""
    case = make_case("copy", {"shape": "64x256"})
    default = Space(case, {"stages": (max(stages),)}).default
    allowed = default.replace(stages=",".join(map(str, stages)))
    return [Variant(case, default.replace(stages=count)) for count in stages], str(allowed)


def test_a_fast_wrong_variant_and_a_crash_are_recorded_and_the_fastest_right_one_wins(cli, double):
    (skipping, crashing, fast, slow), allowed = by_stages(2, 3, 4, 5)
    for variant, time_ms in [(skipping, 0.1), (fast, 1.0), (slow, 1.1)]:
        double.time(variant, time_ms)
    double.fail(skipping, "skip")
    double.fail(crashing, "crash")
    ran = cli(f"tune {CASE} --json --set", allowed)
    (case,) = ran.json["cases"]
    assert (ran.status, ran.json["device"], case["checked"], case["config"]) == (0, "gpu", "gpu", fast.config)
    assert (case["time_ms"], case["baseline_ms"]) == pytest.approx((1.0, 1.25))
    assert case["estimate_ms"] is None
    trials = tmabench.load_results("results/local").query("phase == 'search'")
    assert dict(zip(trials.stages, trials.status, strict=True)) == {2: "wrong", 3: "fault", 4: "ok", 5: "ok"}
    assert min(ran.json["spent"][part] for part in ("checking_s", "timing_s", "waiting_s")) > 0

    again = cli(f"tune {CASE} --set", allowed)
    assert "Measured on test double." in again.out
    assert "1.250x" in again.out
    assert "best of 4 trials (" in again.out


def test_a_sweep_gives_each_knobs_effect_in_bandwidth_beside_the_noise(cli, double):
    (shallow, deep), allowed = by_stages(2, 4)
    double.time(shallow, 0.002)
    double.time(deep, 0.001)
    ran = cli(f"sweep {CASE} --set", allowed)
    assert ran.status == 0
    # 64 x 256 values of 2 bytes, read and written, are 65,536 bytes.
    assert "stages  32.8 GB/s  0.00 GB/s  2=32.8, 4=65.5" in ran.out


def test_verify_on_a_gpu_lists_a_variant_that_only_the_gpu_finds_wrong(cli, double):
    (_, skipping), allowed = by_stages(2, 3)
    double.fail(skipping, "skip")
    ran = cli(f"verify {CASE} --json --set", allowed)
    assert (ran.status, ran.json["checked"]) == (4, 2)
    assert [(failure["config"], failure["status"]) for failure in ran.json["failed"]] == [(skipping.config, "wrong")]


def test_gpus_all_tunes_on_each_gpu(cli, double):
    double.set(gpus=2)
    ran = cli(f"tune {CASE} --gpus all --trials 4 --json")
    assert (ran.status, ran.json["spent"]["devices"], ran.json["cases"][0]["trials"]) == (0, 2, 4)
    assert "GPU 1: Running on test double" in ran.err


def test_a_gpu_that_is_not_there_is_bad_input(cli, double):
    double.set(gpus=2)
    ran = cli(f"tune {CASE} --gpus 0,2")
    assert ran.status == 2
    assert "--gpus 0,2" in ran.err


def test_a_broken_driver_is_never_replaced_by_the_model(cli, double):
    double.set(init_error=803)
    ran = cli(f"tune {CASE}")
    assert (ran.status, ran.out) == (3, "")
    assert "driver is broken" in ran.err
