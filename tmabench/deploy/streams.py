"""All that serving needs from `torch.cuda`."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Streams:
    device_type: str  # Of the tensors that are on a GPU.
    current: Callable[[int], int]  # The handle of the calling thread's stream on a GPU.


def torch_streams() -> Streams:
    import torch

    # Inductor's and Triton's launchers use this too. The public `current_stream` costs several microseconds.
    return Streams("cuda", lambda ordinal: torch._C._cuda_getCurrentRawStream(ordinal))
