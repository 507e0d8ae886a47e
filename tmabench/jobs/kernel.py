"""`tmabench.kernel`: one variant of a workload, as a function of tensors."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tmabench.driver import Module, OnGpu, relaxed_capture
from tmabench.hopper import Kernel
from tmabench.hopper.limits import require
from tmabench.kernels import OUTPUT, Case, InputError, Space, Value, Variant, workload_named
from tmabench.toolchain import Build, BuildError, TritonProgram, build

_Settings = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class _Ready:
    program: Kernel | TritonProgram
    build: Build


def kernel(workload: str, **knobs_and_keys: Any) -> Callable[..., Tensor]:
    """CUDA tensors run on the GPU, on the current stream. CPU tensors run in the emulator, with every hazard check.

    Keywords are knobs, or keys of the problem that the tensors don't give. Knobs left unset take sensible values for
    the tensors of each call. A config or a tensor that breaks a rule raises `ValueError`.
    """
    chosen = workload_named(workload)
    keys = {name: value for name, value in knobs_and_keys.items() if name in chosen.keys}
    settings = tuple((name, _spelled(value)) for name, value in knobs_and_keys.items() if name not in keys)

    def run(*args: Any, **options: Any) -> Tensor:
        problem, tensors = chosen.call(*args, **keys, **options)
        places = {tensor.device for tensor in tensors.values()}
        require(len(places) == 1, f"the tensors must be on one device, not on {' and '.join(sorted(map(str, places)))}")
        (place,) = places
        require(place.type in ("cpu", "cuda"), f"the tensors must be on a GPU or the CPU, not on {place}")
        ready = _prepare(Case(chosen, problem), settings)
        if place.type == "cuda":
            _launch(ready, tensors, place.index)
        else:
            _emulate(ready.build.kernel, tensors)
        return chosen.result(tensors[OUTPUT])

    return run


def _spelled(value: object) -> Value:
    """`None` is none, and `(2, 1)` is 2x1."""
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return value if isinstance(value, int) else str(value)


@functools.lru_cache(maxsize=1024)
def _prepare(case: Case, settings: _Settings) -> _Ready:
    case.workload.check_addressable(case.problem)
    config = Space(case, {name: [value] for name, value in settings}).default
    program = Variant(case, config).program()
    try:
        return _Ready(program, build(program))
    except BuildError as error:
        raise InputError(f"{config} doesn't build: {error}") from None


def _emulate(kernel: Kernel, tensors: Mapping[str, Tensor]) -> None:
    from tmabench import emulator

    for warning in emulator.run(kernel, kernel.plan.bind(tensors, emulator.capacity(kernel))).warnings:
        warnings.warn(str(warning), stacklevel=3)


def _launch(ready: _Ready, tensors: Mapping[str, Tensor], ordinal: int) -> None:
    with torch.cuda.device(ordinal), OnGpu(ordinal):
        module = _module(ready.build, ordinal)
        if isinstance(ready.program, TritonProgram):
            ready.build.kernel.plan.bind(tensors, module.capacity)  # Our errors name the rule; Triton's assert.
            ready.program.launch(tensors, module.capacity)
        else:
            module.bind(tensors)(torch.cuda.current_stream().cuda_stream)


@functools.cache
def _module(build: Build, ordinal: int) -> Module:
    """Never unloaded, since a graph of the caller's may hold a launch of it."""
    major, minor = torch.cuda.get_device_capability(ordinal)
    require(
        (major, minor) == (9, 0),
        f"{torch.cuda.get_device_name(ordinal)} is sm_{major}{minor}, and these kernels need a Hopper GPU (sm_90): "
        "pass CPU tensors to run them in the emulator",
    )
    with relaxed_capture():
        return Module(build.kernel, build.binary.cubin)
