"""With this folder on PYTHONPATH, every Python process finds the test double where the GPU would be."""

import functools
import os

from tests.doubles import libcuda
from tests.doubles.runtime import DoubleRuntime
from tests.doubles.script import FOLDER_VARIABLE
from tmabench.deploy import streams
from tmabench.devices import gpu, nvml, worker

libcuda.install(os.environ[FOLDER_VARIABLE])
worker.TorchRuntime = DoubleRuntime
streams.torch_streams = lambda: streams.Streams("cpu", lambda ordinal: libcuda.current.current_stream)
nvml._library = lambda: None  # A real driver's version and clocks are not the double's.
gpu.Effort = functools.partial(gpu.Effort, most_launches=2, warm_s=0.05, round_s=0.05)
