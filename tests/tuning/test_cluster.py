"""`--cluster`, on a real local Dask cluster whose workers have simulated GPUs."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.doubles.processes import eventually
from tests.tuning.simulated import gemms, local_cluster, outcomes_of, simulate_gpu
from tmabench.devices import DeviceError
from tmabench.jobs.tune import tune_on
from tmabench.kernels import InputError
from tmabench.results import read_records
from tmabench.tuning import cluster as remote
from tmabench.tuning.budget import Budget
from tmabench.tuning.journal import Journal
from tmabench.tuning.loop import Strategy
from tmabench.tuning.progress import Progress

pytest.importorskip("distributed")

STUDY = gemms(16, 64, 256, 1024)
NAMES = [entry.case.name for entry in STUDY.entries]


@pytest.fixture(scope="module")
def shared_client():
    with local_cluster(2) as client:
        client.register_worker_callbacks(simulate_gpu)
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.wait_for_workers(2, timeout=120)
    assert eventually(lambda: not any(shared_client.run(_runs_hosted).values()))
    shared_client.run(simulate_gpu, trial_s=0.02)
    return shared_client


def _runs_hosted():
    return len(remote._hosts)


def tune_there(client, folder, progress=None, study=STUDY, trials=8):
    with Journal(folder, study) as journal, remote.cluster_fleet(client.scheduler.address, "gpu", print) as fleet:
        return tune_on(study, fleet, journal, Strategy(trials), Budget(), progress or Progress())


def searched(folder):
    return [(r.case, r.config) for r in read_records(folder, NAMES) if r.phase == "search"] if folder.is_dir() else []


def test_workers_share_a_study_and_are_free_afterwards(client, tmp_path):
    tuning = tune_there(client, tmp_path)
    assert len(tuning.spent) == 2
    assert [(outcome.trials, outcome.winner.gpu) for outcome in outcomes_of(tuning)] == [(8, "simulated")] * 4
    assert eventually(lambda: not any(client.run(_runs_hosted).values()))


def test_a_second_run_leaves_the_firsts_workers_alone(client, tmp_path, monkeypatch):
    with remote.cluster_fleet(client.scheduler.address, "gpu", print) as first:
        held = [opener() for opener in first.arrivals().values()]
        monkeypatch.setattr(remote, "_PATIENCE_S", 0.0)
        with pytest.raises(DeviceError, match="another tmabench run is using it"):
            tune_there(client, tmp_path)
        assert [device.first_built(["still here"]) for device in held] == ["still here"] * 2


def test_a_worker_with_other_software_is_refused(client, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_software", lambda: "tmabench 0.0")
    monkeypatch.setattr(remote, "_PATIENCE_S", 0.0)
    with pytest.raises(DeviceError, match=r"this machine has tmabench 0\.0: install the same"):
        tune_there(client, tmp_path)


def test_a_killed_driver_frees_the_workers_and_the_resumed_study_is_whole(client, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text('trials = 8\n[[case]]\nworkload = "gemm"\nm = [16, 64, 256, 1024]\nn = 4096\nk = 4096\n')
    folder, address = tmp_path / "results", client.scheduler.address
    command = [sys.executable, "-m", "tmabench", "tune", study, "--cluster", address, "--results", folder, "--json"]
    client.run(simulate_gpu, trial_s=0.3)
    with subprocess.Popen(command) as driver:
        assert eventually(lambda: len(searched(folder)) >= 3)
        driver.kill()
    before = searched(folder)
    assert len(before) < 32
    assert eventually(lambda: not any(client.run(_runs_hosted).values()))
    client.run(simulate_gpu)
    cases = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["cases"]
    assert all(case["time_ms"] for case in cases)
    after = searched(folder)
    assert (after[: len(before)], len(after), len(set(after))) == (before, 32, 32)


def test_a_worker_killed_in_mid_study_loses_no_trial_and_duplicates_none(client, tmp_path):
    victim = next(iter(client.run(os.getpid).values()))

    notes, trials = [], []

    class Killer(Progress):
        def note(self, text):
            notes.append(text)

        def advance(self, trial):
            trials.append(trial)
            if len(trials) == 10:
                os.kill(victim, signal.SIGKILL)

    outcomes = outcomes_of(tune_there(client, tmp_path, Killer()))
    assert all(outcome.winner and not outcome.failures for outcome in outcomes)
    assert len(set(searched(tmp_path))) == len(searched(tmp_path)) == 32
    assert any("it was lost" in note for note in notes)


def test_an_unreachable_scheduler_is_an_error_that_names_it(monkeypatch):
    monkeypatch.setattr(remote, "_CONNECT_S", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with (
            pytest.raises(DeviceError, match=f"{address}: no Dask scheduler"),
            remote.cluster_fleet(address, "gpu", print),
        ):
            pass


@pytest.mark.parametrize("address", ["", " ", "ftp://127.0.0.1:1", "127.0.0.1:port"])
def test_a_malformed_address_is_bad_input(address):
    with pytest.raises(InputError, match="as in tcp://HOST:8786"), remote.cluster_fleet(address, "gpu", print):
        pass
