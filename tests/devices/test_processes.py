import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.doubles.processes import children_of, eventually, is_running
from tmabench.devices.child import Child, ChildLost
from tmabench.kernels import Space, Variant, make_case

# No `if __name__ == "__main__"`, as in a notebook or a hasty script.
SCRIPT = """
import signal
from tmabench.devices import open_device
from tmabench.kernels import Space, Variant, make_case

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
print("started", flush=True)
case = make_case("copy", {"shape": "40x136"})
device = open_device("gpu")
try:
    device.attempt(Variant(case, Space(case).default))
except KeyboardInterrupt:
    device.close()
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_no_child_outlives_its_parent_even_while_hung(double, tmp_path, stop):
    case = make_case("copy", {"shape": "40x136"})
    double.fail(Variant(case, Space(case).default), "hang")
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], start_new_session=True, **pipes) as parent:
        try:
            assert eventually(lambda: any(event == "hang" for _, event in double.events()))
            children = children_of(parent.pid)
        finally:
            os.killpg(parent.pid, stop)  # As a terminal sends it.
        assert parent.communicate(timeout=120) == ("started\n", "")
    assert len(children) == 2  # The worker, and one of the pool.
    assert eventually(lambda: not any(map(is_running, children)))
    assert parent.pid not in {process for process, _ in double.events()}  # It never initialised CUDA.


def test_a_child_returns_results_passes_errors_on_and_reports_its_death():
    with contextlib.closing(Child()) as child:
        assert child.call(os.getppid, deadline_s=120) == os.getpid()
        with pytest.raises(ZeroDivisionError):
            child.call(divmod, 1, 0, deadline_s=120)
        with pytest.raises(ChildLost, match="exit status 3"):
            child.call(os._exit, 3, deadline_s=120)
        assert not child.alive


def test_importing_devices_loads_nothing_heavy():
    code = "import sys, tmabench.devices; print([name for name in ('torch', 'triton', 'cuda') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
