"""`bench`, `regress` and the nightly script together, on the test double of the GPU."""

import contextlib
import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

import tmabench
from tests.doubles.double import ROOT
from tests.results.invented import store
from tmabench.cli import watch
from tmabench.kernels import Space, Variant, make_case
from tmabench.results import Record, read_records

RESULTS = Path("results/local")


def variant(rows, stages):
    case = make_case("copy", {"shape": f"{rows}x64"})
    return Variant(case, Space(case, {"box": ["16x64"], "stages": [stages]}).default)


A, B, C = variant(16, 2), variant(24, 3), variant(32, 4)


def study(*variants):
    """Each case has one config."""
    tables = [
        f'[[case]]\nworkload = "copy"\nshape = "{each.case.values["shape"]}"\n[case.knobs]\n'
        + "".join(f"{knob} = [{json.dumps(value)}]\n" for knob, value in each.config.items())
        for each in variants
    ]
    Path("study.toml").write_text("\n".join(['name = "nightly"', *tables]))
    return "study.toml"


@pytest.fixture
def one_device(double, monkeypatch):
    """Starting a worker takes seconds, so the commands of a test share one."""
    device = double.device()
    monkeypatch.setattr(watch, "opened", lambda *_, **__: contextlib.nullcontext(device))
    return device


def keep_winners(device, *variants):
    trials = [device.final_round(each.case, [each.config])[0] for each in variants]
    store(
        RESULTS, [replace(Record.of(trial, device.identity, "final", "", "nightly"), winner=True) for trial in trials]
    )


def test_forty_nights_give_each_exit_status_on_the_right_night(cli, double, one_device):
    keep_winners(one_device, A, B, C)
    rng, seen = random.Random(0), {}
    for night in range(1, 41):
        double.reset()
        double.set(baseline_ms=rng.gauss(1.25, 0.005), slowdown=1.3 if night in (20, 21) else 1.0)
        for each, factor in (A, 1.07 if 13 <= night <= 16 else 1), (B, 1.4 if night >= 33 else 1), (C, 1):
            double.time(each, factor * rng.gauss(1, 0.004))
        if night == 25:
            double.fail(C, "skip")
        benched = cli(f"bench {study(A, B) if night in (28, 29) else study(A, B, C)} --commit c{night}")
        accept = ["--accept", B.case.name, "--reason", "a fence that was missing"] if night == 36 else []
        ran = cli("regress results/local --json", *accept)
        assert benched.status == (4 if night == 25 else 0)
        seen[night] = (ran.status, *(case["verdict"] for case in sorted(ran.json["cases"], key=lambda c: c["case"])))
        if night == 33:
            (found,) = (case for case in ran.json["cases"] if case["new"])
            assert (found["reason"], found["changed"]) == ("confirmed in a fresh process", ["commit c32 -> c33"])
            assert len({process for process, event in double.events() if event.startswith("sample")}) == 2
    expected = dict.fromkeys(range(1, 41), (0, "ok", "ok", "ok"))
    expected |= {night: (6 if night == 1 else 0, *["too-few-runs"] * 3) for night in range(1, 10)}
    expected |= {13: (0, "suspect", "ok", "ok"), 25: (4, "ok", "ok", "wrong")}
    expected |= dict.fromkeys((14, 15, 16), (5, "slower", "ok", "ok"))
    expected |= dict.fromkeys((20, 21), (7, *["suspect"] * 3))
    expected |= dict.fromkeys((28, 29), (6, "ok", "ok", "missing"))
    expected |= dict.fromkeys((33, 34, 35), (5, "ok", "slower", "ok"))
    assert seen == expected
    trials = tmabench.load_results(RESULTS)
    assert trials.phase.value_counts().to_dict() == {"bench": 3 * 40 - 2 + 1, "final": 3}


def test_a_winner_that_no_longer_builds_is_a_finding_that_cannot_be_accepted(cli, one_device):
    keep_winners(one_device, A, B)
    assert cli("bench").status == 0
    winner = read_records(RESULTS)[0]
    store(RESULTS, [replace(winner, id="later", timestamp=2e9, config=winner.knobs.replace(gone=1).json)])
    ran = cli("bench --json")
    assert (ran.status, [case["time_ms"] is None for case in ran.json["cases"]]) == (6, [True, False])
    ran = cli("regress results/local")
    assert (ran.status, "no longer valid" in ran.out) == (6, True)
    assert cli("regress results/local --reason why --accept", A.case.name).status == 2


def test_bench_needs_winners(cli, one_device):
    RESULTS.mkdir(parents=True)
    ran = cli("bench")
    assert (ran.status, "run tmabench tune first" in ran.err) == (2, True)


def test_bench_without_a_hopper_gpu_exits_3(cli, double):
    double.set(capability=(8, 0))
    assert cli("bench").status == 3


def test_the_workflow_runs_a_first_night_keeps_its_reports_and_never_passes_without_a_gpu(cli, double, tmp_path):
    job = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())["jobs"]["nightly"]
    steps = {step.get("name"): step.get("run") for step in job["steps"]}
    Path("nightly").symlink_to(ROOT / "nightly")
    variables = {"STUDY": study(A), "HISTORY": str(tmp_path / "kept history"), "ACCEPT": "", "REASON": ""}
    assert variables.keys() == job["env"].keys()
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GITHUB_STEP_SUMMARY": "shown.md"}

    def run(step):
        return subprocess.run(["bash", "-e", "-c", steps[step]], env=os.environ | variables, check=False).returncode

    assert (run("Time and judge"), run("Summarise")) == (0, 0)
    assert "1 too-few-runs" in Path("shown.md").read_text()
    assert [test.get("name") for test in ElementTree.parse("out/junit.xml").iter("testcase")] == [A.case.name]
    assert "test double" in Path("out/report.html").read_text()

    double.set(capability=(8, 0))
    assert run("Time and judge") == 3
    assert [path.name for path in Path("out").iterdir()] == ["summary.md"]
    assert "nothing was judged" in Path("out/summary.md").read_text()
