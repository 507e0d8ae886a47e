"""A trial is what a device found out about one variant."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal, Protocol

from tmabench.hopper import Chip
from tmabench.kernels import Case, Config, Variant

Status = Literal["ok", "build-failed", "wrong", "fault", "timeout"]


class DeviceError(RuntimeError):
    """There is no usable GPU, or its driver is broken. The message says what is missing."""


@dataclass(frozen=True)
class Resources:
    """What a build takes."""

    registers: int
    shared_bytes: int
    threads: int
    ptx_hash: str
    cubin_hash: str


@dataclass(frozen=True)
class Conditions:
    """The GPU's state while it was timed, from NVML."""

    sm_clock_mhz: int
    memory_clock_mhz: int
    power_w: float
    temperature_c: int
    throttle_reasons: tuple[str, ...]


@dataclass(frozen=True)
class Spent:
    """Where a device's wall time went. Work done ahead, in the background, costs none."""

    building_s: float = 0.0
    checking_s: float = 0.0
    timing_s: float = 0.0
    waiting_s: float = 0.0  # For a new worker, a case's tensors, or a hung kernel's deadline.

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __truediv__(self, parts: int) -> "Spent":
        return Spent(*(seconds / parts for seconds in astuple(self)))


@dataclass(frozen=True)
class Trial:
    """A figure that wasn't obtained is None. An estimate never becomes a `time_ms`."""

    variant: Variant
    status: Status
    reason: str = ""
    time_ms: float | None = None  # The median of the samples.
    samples_ms: tuple[float, ...] = ()
    baseline_ms: float | None = None  # From the same final round.
    estimate_ms: float | None = None
    checked: Literal["gpu", "emulator"] | None = None
    checked_problem: str | None = None  # The name of the case on which the result was compared.
    bank_conflicts: int | None = None  # Counted by the emulator, on the variant's small case.
    resources: Resources | None = None
    conditions: Conditions | None = None
    hazard_checked: bool = False  # The emulator ran it, and found no hazard.
    warnings: tuple[str, ...] = ()  # What a user should know of a variant that still counts.
    disturbed: str | None = None  # Why its time may be too long: the GPU was shared, or throttled.
    spent: Spent = field(default=Spent(), compare=False)  # A round's time is shared equally among its trials.


@dataclass(frozen=True)
class Identity:
    """Trials can be compared only if their devices' identities agree."""

    device: Literal["gpu", "model"]
    gpu: str | None  # The model's name, as the driver gives it. None for estimates.
    driver: str | None
    protocol: str  # Names the method of timing or estimating, and changes with it.
    chip: Chip


class Device(Protocol):
    """A variant's failure is a trial with that status, never an exception."""

    @property
    def identity(self) -> Identity: ...

    @property
    def lookahead(self) -> int:
        """How many variants to keep prepared ahead of the one being tried."""

    def prepare(self, variants: Iterable[Variant]) -> None:
        """Starts building these in the background."""

    def attempt(self, variant: Variant) -> Trial:
        """One step of a search. A GPU builds, checks, times and checks again; the model builds and estimates."""

    def final_round(self, case: Case, configs: Sequence[Config]) -> list[Trial]:
        """The figures to report, a trial a config, in order. Each gets the SASS check and the emulator's.

        A GPU then times them again, alternating with each other and with the baseline.
        """

    def verify_all(self, variants: Iterable[Variant]) -> Iterator[Trial]:
        """Every check and no timing: the build, its SASS, the emulator and, on a GPU, the result there too.

        The variants are checked in parallel, and their trials come in order.
        """

    def close(self) -> None:
        """Ends every process that the device started."""
