import json

import pytest

from tmabench.cli import main
from tmabench.jobs import qualified


@pytest.fixture
def doctor(double, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["doctor", *arguments])
        return ending.value.code, capsys.readouterr().out

    return run


def test_it_describes_the_gpu_and_the_toolchain(doctor):
    found = json.loads(doctor("--json")[1])["found"]
    assert found["gpu"].startswith("test double, 4 SMs")
    assert {"tmabench", "torch", "triton", "ptxas", "nvdisasm", "cache", "driver", "qualified on"} <= set(found)


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        ({"init_error": 100}, 0, "only estimates"),
        ({"capability": (8, 0)}, 0, "sm_80"),
        ({"init_error": 803}, 3, "driver is broken"),
    ],
)
def test_only_a_broken_driver_makes_a_missing_gpu_an_error(doctor, double, script, status, words):
    double.set(**script)
    found, text = doctor()
    assert found == status and words in text


def test_a_cache_that_cant_be_written_is_named(doctor, double, monkeypatch):
    double.set(init_error=100)
    monkeypatch.setenv("TMABENCH_CACHE", "/dev/null/cache")
    status, text = doctor("--json")
    assert (status, json.loads(text)["broken"]) == (3, ["cache"])


def test_it_says_plainly_when_no_gpu_is_qualified(doctor, tmp_path, monkeypatch):
    (tmp_path / "index.json").write_text("[]")
    monkeypatch.setattr(qualified, "INDEX", tmp_path / "index.json")
    assert json.loads(doctor("--json")[1])["found"]["qualified on"].startswith("None. ")
