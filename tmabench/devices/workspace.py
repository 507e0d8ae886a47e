"""A case's buffers and references on the GPU, kept from one trial to the next, and the variants loaded on them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tmabench.devices.offline import Built
from tmabench.devices.runtime import Graph, Runtime
from tmabench.devices.trial import Status
from tmabench.driver import DriverError, Module
from tmabench.hopper import Argument, RuleError, TensorMap
from tmabench.kernels import Case
from tmabench.toolchain import TritonProgram

if TYPE_CHECKING:
    from torch import Tensor

Sets = Sequence[Mapping[str, "Tensor"]]
Launcher = Callable[[Sets], None]  # It launches once on each set of tensors.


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
        with rejecting(self._runtime, lambda error: f"it can't be launched: {first_line(error)}"):
            launch = self._launcher(built, held)
            launch(self._exact.sets)  # This is also Triton's first launch, which can't be captured.
        if flaw := self._exact.check():
            raise Rejected("wrong", flaw)
        return self._capture(launch, held)

    def baseline(self, held: ExitStack) -> Loaded | None:
        workload = self.case.workload
        launch = _one_by_one(functools.partial(workload.baseline, self.case.problem))
        try:
            launch(self._timed.sets[:1])  # The vendor's library picks its kernel and takes its workspace.
        except RuntimeError as error:
            warnings.warn(f"{workload.baseline_name} can't run {self.case.name}: {error}", stacklevel=1)
            return None
        return self._capture(launch, held)

    def _launcher(self, built: Built, held: ExitStack) -> Launcher:
        assert built.build
        module = held.enter_context(Module(built.build.kernel, built.build.binary.cubin))
        if built.by_triton:
            # It must outlive the graph: newer releases of Triton unload a kernel once nothing refers to it.
            program = held.enter_context(contextlib.nullcontext(built.trial.variant.program()))
            assert isinstance(program, TritonProgram)
            return _one_by_one(functools.partial(self._runtime.launch_with_triton, program, module))
        return functools.partial(_launch_moving, module, self._runtime.stream)

    def _capture(self, launch: Launcher, held: ExitStack) -> Loaded:
        graph = self._runtime.capture(lambda: launch(self._timed.sets))
        held.callback(graph.reset)
        return Loaded(graph, self._timed.poison, self._timed.check)


@contextlib.contextmanager
def rejecting(runtime: Runtime, explain: Callable[[Exception], str]) -> Iterator[None]:
    """An error that leaves the GPU usable fails only the variant, which saves the seconds that a new worker takes."""
    try:
        yield
    except Exception as error:
        if "out of memory" in str(error) or (isinstance(error, DriverError) and error.sticky):
            raise
        runtime.synchronize()  # Raises after a sticky error of Torch's or Triton's.
        raise Rejected("fault", explain(error)) from None


def first_line(error: Exception) -> str:
    """Torch follows a CUDA error with a paragraph of general advice."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, RuntimeError | RuleError) and line else f"{type(error).__name__}: {line}"


def _one_by_one(launch: Callable[[Mapping[str, "Tensor"]], None]) -> Launcher:
    def launch_each(sets: Sets) -> None:
        for tensors in sets:
            launch(tensors)

    return launch_each


def _launch_moving(module: Module, stream: int, sets: Sets) -> None:
    """The sets are evenly spaced, so one launch is moved from each to the next: binding 64 would idle the GPU."""
    launches = [module.kernel.plan.bind(tensors, module.capacity) for tensors in sets[:2]]
    pairs = enumerate(zip(launches[0].arguments, launches[-1].arguments, strict=True))
    moving = {index: (_address(first), _address(second)) for index, (first, second) in pairs if first != second}
    launch = module.encode(launches[0])
    launch(stream)
    for count in range(1, len(sets)):
        for index, (first, second) in moving.items():
            launch.move(index, first + count * (second - first))
        launch(stream)


def _address(argument: Argument) -> int:
    return argument.address if isinstance(argument, TensorMap) else int(argument.value)
