"""A run that is stopped keeps every finished trial, leaves no process, and carries on when started again."""

import json
import signal
import subprocess
import sys

from tests.doubles.processes import children_of, eventually, is_running
from tmabench.results import read_records

CASE = "gemm m=64 n=256 k=256 dtype=bf16"


def test_a_run_survives_ctrl_c_a_schedulers_stop_and_kill_9(tmp_path):
    def searched():
        return [(record.id, record.config) for record in read_records(tmp_path, [CASE]) if record.phase == "search"]

    def command(trials):
        options = f"--device model --json --patience 0 --sampler random --trials {trials} --results"
        return [sys.executable, "-m", "tmabench", "tune", CASE, *options.split(), tmp_path]

    for stop, status in [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        wanted = len(searched()) + 2
        with subprocess.Popen(command(5000), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
            assert eventually(lambda wanted=wanted: len(searched()) >= wanted)
            finished, workers = searched(), children_of(run.pid)
            run.send_signal(stop)
            out, err = run.communicate(timeout=60)
        assert (run.returncode, out, "Traceback" in err) == (status, "", False)
        assert workers
        assert eventually(lambda workers=workers: not any(map(is_running, workers)))
        assert searched()[: len(finished)] == finished
    assert not any("process died" in record.reason for record in read_records(tmp_path, [CASE]))

    kept = searched()
    (case,) = json.loads(subprocess.run(command(len(kept) + 1), capture_output=True, check=True).stdout)["cases"]
    assert (case["trials"], case["checked"]) == (len(kept) + 1, "emulator")
    assert (searched()[:-1], len({config for _, config in searched()})) == (kept, len(kept) + 1)
