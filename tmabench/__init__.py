"""An autotuner and benchmark harness for TMA pipelines on NVIDIA Hopper."""

__version__ = "0.1.0"
