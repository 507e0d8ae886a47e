"""With this folder on PYTHONPATH, every Python process finds the test double where the GPU would be."""

import functools
import os

from tests.doubles import libcuda
from tests.doubles.runtime import DoubleRuntime
from tests.doubles.script import FOLDER_VARIABLE
from tmabench.devices import gpu, nvml, worker

libcuda.install(os.environ[FOLDER_VARIABLE])
worker.TorchRuntime = DoubleRuntime
nvml._library = lambda: None  # A real driver's version and clocks are not the double's.
gpu.Effort = functools.partial(gpu.Effort, most_launches=2, warm_s=0.05, round_s=0.05)
