"""A case's buffers and references on the GPU, kept from one trial to the next, and the variants loaded on them."""

import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tmabench.devices.offline import Built
from tmabench.devices.runtime import Graph, Runtime
from tmabench.devices.trial import Status
from tmabench.driver import DriverError, Module
from tmabench.hopper import RuleError
from tmabench.kernels import Case
from tmabench.toolchain import TritonProgram

if TYPE_CHECKING:
    from torch import Tensor

Launcher = Callable[[Mapping[str, "Tensor"]], None]


class Rejected(Exception):
    """A variant has failed, and left the GPU usable."""

    def __init__(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass(frozen=True)
class Loaded:
    """A graph of a variant's launches, or of the baseline's."""

    graph: Graph
    poison: Callable[[], None]  # Spoils the outputs, so that only another replay can make them right.
    check: Callable[[], str | None]  # What is wrong after a replay, if anything.
    restore: Callable[[], None] = lambda: None  # Undoes what a replay may do to the inputs.


class Workspace(Protocol):
    """What its methods load stays loaded until `held` is closed."""

    case: Case
    launches: int  # In each graph.

    def admit(self, built: Built, held: ExitStack) -> Loaded:
        """Launches a variant once, checks that, and captures its graph. Raises `Rejected`."""

    def baseline(self, held: ExitStack) -> Loaded | None: ...


class BuiltInWorkspace:
    def __init__(self, case: Case, runtime: Runtime, launches: int) -> None:
        from tmabench.devices.operands import Operands

        self.case, self.launches, self._runtime = case, launches, runtime
        self._exact = Operands(case, "integers", runtime.device)
        self._timed = Operands(case, "uniform", runtime.device, launches)

    def admit(self, built: Built, held: ExitStack) -> Loaded:
        try:
            launch = self._launcher(built, held)
            launch(self._exact.sets[0])  # This is also Triton's first launch, which can't be captured.
        except (DriverError, RuleError) as error:
            if isinstance(error, DriverError) and error.sticky:
                raise
            raise Rejected("fault", f"it can't be launched: {error}") from None
        if flaw := self._exact.check():
            raise Rejected("wrong", flaw)
        return self._capture(launch, held)

    def baseline(self, held: ExitStack) -> Loaded | None:
        workload = self.case.workload
        launch = functools.partial(workload.baseline, self.case.problem)
        try:
            launch(self._timed.sets[0])  # The vendor's library picks its kernel and takes its workspace.
        except RuntimeError as error:
            warnings.warn(f"{workload.baseline_name} can't run {self.case.name}: {error}", stacklevel=1)
            return None
        return self._capture(launch, held)

    def _launcher(self, built: Built, held: ExitStack) -> Launcher:
        assert built.build
        module = held.enter_context(Module(built.build.kernel, built.build.binary.cubin))
        if built.by_triton:
            program = built.trial.variant.program()
            assert isinstance(program, TritonProgram)
            return functools.partial(self._runtime.launch_with_triton, program, module)
        return lambda tensors: module.bind(tensors)(self._runtime.stream)

    def _capture(self, launch: Launcher, held: ExitStack) -> Loaded:
        def enqueue() -> None:
            for tensors in self._timed.sets:
                launch(tensors)

        graph = self._runtime.capture(enqueue)
        held.callback(graph.reset)
        return Loaded(graph, self._timed.poison, self._timed.check)
