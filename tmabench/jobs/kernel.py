"""`tmabench.kernel`: one variant of a workload, as a function of tensors."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tmabench.driver import OnGpu
from tmabench.hopper import Kernel
from tmabench.hopper.limits import require
from tmabench.kernels import OUTPUT, Case, InputError, Space, Value, Variant, workload_named
from tmabench.kernels.custom.launches import launch, module_of
from tmabench.toolchain import BuildError, TritonProgram, build

_Settings = tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class _Ready:
    program: Kernel | TritonProgram
    kernel: Kernel


def kernel(workload: str, **knobs_and_keys: Any) -> Callable[..., Tensor]:
    """CUDA tensors run on the GPU, on the current stream. CPU tensors run in the emulator, with every hazard check.

    Keywords are knobs, or keys of the problem that the tensors don't give. Knobs left unset take sensible values for
    the tensors of each call. A config or a tensor that breaks a rule raises `ValueError`. It has no gradient.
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
        if place.type == "cuda" and isinstance(ready.program, TritonProgram):
            _launch_with_triton(ready.program, ready.kernel, tensors, place.index)
        else:
            launch(ready.kernel, **tensors)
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
        return _Ready(program, build(program).kernel)
    except BuildError as error:
        raise InputError(f"{config} doesn't build: {error}") from None


def _launch_with_triton(program: TritonProgram, kernel: Kernel, tensors: Mapping[str, Tensor], ordinal: int) -> None:
    with torch.cuda.device(ordinal), OnGpu(ordinal):
        capacity = module_of(kernel, ordinal).capacity
        kernel.plan.bind(tensors, capacity)  # Our errors name the rule; Triton's assert.
        program.launch(tensors, capacity)
