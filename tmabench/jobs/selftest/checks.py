"""A stage of the self-test is a series of checks. Each runs by itself, so that one failure hides nothing else."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tmabench.devices import GpuDevice
from tmabench.hopper import Kernel
from tmabench.kernels import WORKLOADS, Case, make_case


def _examples() -> tuple[Case, ...]:
    return tuple(make_case(name, keys) for name, workload in WORKLOADS.items() for keys in workload.examples)


@dataclass(frozen=True)
class Scope:
    """How much to do."""

    cases: tuple[Case, ...] = field(default_factory=_examples)  # The first of each workload is also tuned.
    samples: int = 5  # Random configs for each case, beside its default.
    replays: int = 10  # Of each variant's graph.
    trials: int = 24  # For each tune.
    copy_bytes: int = 1 << 30  # For the timer.
    time_s: float = 420.0  # No check starts after this, which leaves the last one a minute of the eight.


@dataclass(frozen=True)
class Outcome:
    passed: bool
    detail: str = ""
    figures: Mapping[str, object] = field(default_factory=dict)  # As JSON holds them.
    evidence: Mapping[str, str | bytes] = field(default_factory=dict)  # Files, by name, to keep of a failure.


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Outcome]


Stage = Callable[[GpuDevice, Scope], Iterator[Check]]


def kernel_evidence(kernel: Kernel) -> dict[str, str | bytes]:
    launch = {name: value for name, value in dataclasses.asdict(kernel).items() if name != "ptx"}
    return {"kernel.ptx": kernel.ptx, "launch.json": json.dumps(launch, indent=1)}
