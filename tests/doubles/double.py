"""A test's handle on the double: see the `double` fixture."""

import dataclasses
import os
import subprocess
from pathlib import Path

from tests.doubles.runtime import DoubleRuntime
from tests.doubles.script import FOLDER_VARIABLE, Script, ptx_key
from tmabench.devices import Effort, GpuDevice

ROOT = Path(__file__).parents[2]
QUICK = Effort(most_launches=2, warm_s=0.05, round_s=0.05, deadline_s=120.0)


def build_library(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    return library


class Double:
    def __init__(self, folder, library):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "libcuda.so.1").symlink_to(library)
        self._devices = []
        self.reset()

    @property
    def environment(self):
        """With these variables, a Python process and its children use the double."""
        paths = [ROOT / "tests" / "doubles" / "site", ROOT, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        return {FOLDER_VARIABLE: str(self.folder), "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}

    def device(self, **effort):
        """A `GpuDevice` on the double, closed with it. Keywords replace those of its `Effort`."""
        self._devices.append(GpuDevice(effort=dataclasses.replace(QUICK, **effort), runtime=DoubleRuntime, processes=1))
        return self._devices[-1]

    def reset(self):
        Script().write(self.folder)
        (self.folder / "events").write_text("")

    def set(self, **fields):
        """Changes fields of the `Script`."""
        dataclasses.replace(Script.read(self.folder), **fields).write(self.folder)

    def fail(self, variant, fault):
        self.set(faults=Script.read(self.folder).faults | {key_of(variant): fault})

    def time(self, variant, time_ms):
        self.set(times_ms=Script.read(self.folder).times_ms | {key_of(variant): time_ms})

    def events(self):
        """What the driver and the runtime saw, as (process id, event)."""
        lines = (self.folder / "events").read_text().splitlines()
        return [(int(process), event) for process, _, event in (line.partition(" ") for line in lines)]

    def close(self):
        for device in self._devices:
            device.close()


def key_of(variant):
    return ptx_key(variant.build().kernel.ptx)
