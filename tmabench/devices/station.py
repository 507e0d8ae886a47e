"""What the GPU's worker process does: it checks variants, and times them."""

import contextlib
import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tmabench.devices import nvml, sampling
from tmabench.devices.child import report_progress
from tmabench.devices.offline import Built
from tmabench.devices.runtime import Graph, Runtime
from tmabench.devices.sampling import Effort
from tmabench.devices.trial import Conditions, Status, Trial
from tmabench.driver import DriverError, Gpu, Module, reset_persisting_l2
from tmabench.hopper import RuleError
from tmabench.kernels import Case
from tmabench.toolchain import TritonProgram

if TYPE_CHECKING:
    from torch import Tensor

Launcher = Callable[[Mapping[str, "Tensor"]], None]

_IDLE_S = 5.0  # After a pause this long, the GPU is warmed again.
_CONDITIONS_S = 0.5  # NVML is slow, so a search's trials share a reading for this long.


class _Rejected(Exception):
    """A variant has failed, and left the GPU usable."""

    def __init__(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass
class _Entrant:
    place: int | None  # Among the variants asked for. None for the baseline.
    graph: Graph
    samples_ms: list[float] = dataclasses.field(default_factory=list)


class _Workspace:
    """A case's buffers and references, kept from one trial to the next."""

    def __init__(self, case: Case, device: str, launches: int) -> None:
        from tmabench.devices.operands import Operands

        self.case = case
        self.launches = launches
        self.exact = Operands(case, "integers", device)
        self.timed = Operands(case, "uniform", device, launches)
        self.baseline: Graph | None = None


class Station:
    """Call `load` first. Before anything that may hang or fault, the parent is told which variant it belongs to."""

    def __init__(self, gpu: Gpu, runtime: Runtime, effort: Effort) -> None:
        self.gpu, self.runtime, self.effort = gpu, runtime, effort
        self._space: _Workspace | None = None
        self._warm_until_s = self._conditions_until_s = float("-inf")
        self._conditions: Conditions | None = None

    def load(self, case: Case, with_baseline: bool) -> None:
        if not self._space or self._space.case != case:
            self._space = None
            self.runtime.release_memory()
            launches = sampling.launches_per_sample(case, self.gpu.chip, self.effort)
            self._space = _Workspace(case, self.runtime.device, launches)
        # Torch frees cuBLAS's workspace whenever any graph of the stream is reset, even if another still uses it.
        # So a baseline's graph serves only the one round that follows.
        self._space.baseline = None
        if with_baseline:
            self._space.baseline = self._capture_baseline()
        self.runtime.synchronize()

    def verify(self, built: Built, replays: int = 0) -> Trial:
        """The checks alone. Further `replays` are checked too, on a cold L2 and a warm one in turn."""
        with contextlib.ExitStack() as loaded:
            try:
                entrant = self._admit(0, built, loaded)
                for replay in range(replays):
                    if replay % 2:
                        self.runtime.flush_l2()
                    self._check_replay(entrant, "when run again")
            except _Rejected as rejection:
                return _failed(built, rejection)
        return self._checked(built.trial)

    def attempt(self, built: Built, best_ms: float | None) -> Trial:
        with contextlib.ExitStack() as loaded:
            try:
                entrant = self._admit(0, built, loaded)
                while not sampling.search_is_done(entrant.samples_ms, best_ms, self._loaded.launches, self.effort):
                    entrant.samples_ms.append(self._sample_ms(entrant))
                conditions = self._read_conditions(fresh=False)
                self._check_outputs("after timing")
                return self._timed(built.trial, entrant, conditions)
            except _Rejected as rejection:
                return _failed(built, rejection)

    def compare(self, builts: Sequence[Built]) -> list[Trial]:
        """Checks each variant, times them in turns with the baseline, and checks each again."""
        trials: dict[int, Trial] = {}
        entrants: dict[int, _Entrant] = {}
        with contextlib.ExitStack() as loaded:
            for place, built in enumerate(builts):
                try:
                    entrants[place] = self._admit(place, built, loaded)
                except _Rejected as rejection:
                    trials[place] = _failed(built, rejection)
            baseline = [_Entrant(None, graph)] if (graph := self._loaded.baseline) else []
            conditions = self._alternate([*entrants.values(), *baseline]) if entrants else None
            baseline_ms = statistics.median(baseline[0].samples_ms) if baseline and entrants else None
            for place, entrant in entrants.items():
                try:
                    self._check_replay(entrant, "after timing")
                    trial = self._timed(builts[place].trial, entrant, conditions)
                    trials[place] = dataclasses.replace(trial, baseline_ms=baseline_ms)
                except _Rejected as rejection:
                    trials[place] = _failed(builts[place], rejection)
        return [trials[place] for place in range(len(builts))]

    def empty_l2(self) -> None:
        reset_persisting_l2()
        self.runtime.flush_l2()

    @property
    def _loaded(self) -> _Workspace:
        assert self._space, "no case is loaded"
        return self._space

    def _admit(self, place: int, built: Built, loaded: contextlib.ExitStack) -> _Entrant:
        """Loads a variant, checks it on both kinds of data, and captures its graph."""
        report_progress(place)
        space = self._loaded
        try:
            launch = self._launcher(built, loaded)
            launch(space.exact.sets[0])  # This is also Triton's first launch, which can't be captured.
        except (DriverError, RuleError) as error:
            if isinstance(error, DriverError) and error.sticky:
                raise
            raise _Rejected("fault", f"it can't be launched: {error}") from None
        if flaw := space.exact.check():
            raise _Rejected("wrong", flaw)
        entrant = _Entrant(place, self._capture(launch))
        loaded.callback(entrant.graph.reset)
        self._check_replay(entrant, "before timing")
        return entrant

    def _launcher(self, built: Built, loaded: contextlib.ExitStack) -> Launcher:
        assert built.build
        module = loaded.enter_context(Module(built.build.kernel, built.build.binary.cubin))
        if built.by_triton:
            program = built.trial.variant.program()
            assert isinstance(program, TritonProgram)
            return functools.partial(self.runtime.launch_with_triton, program, module)
        return lambda tensors: module.bind(tensors)(self.runtime.stream)

    def _capture(self, launch: Launcher) -> Graph:
        def enqueue() -> None:
            for tensors in self._loaded.timed.sets:
                launch(tensors)

        return self.runtime.capture(enqueue)

    def _capture_baseline(self) -> Graph | None:
        case = self._loaded.case
        launch = functools.partial(case.workload.baseline, case.problem)
        try:
            launch(self._loaded.timed.sets[0])  # The vendor's library picks its kernel and takes its workspace.
        except RuntimeError as error:
            warnings.warn(f"{case.workload.baseline_name} can't run {case.name}: {error}", stacklevel=1)
            return None
        return self._capture(launch)

    def _alternate(self, entrants: Sequence[_Entrant]) -> Conditions | None:
        now_s = self.runtime.now_s
        warm_at_s = now_s() + (self.effort.warm_s if now_s() > self._warm_until_s else 0.0)
        while True:  # At least one turn is thrown away: a graph's first replay uploads it.
            for entrant in entrants:
                self._sample_ms(entrant)
            if now_s() >= warm_at_s:
                break
        started_s, turns = now_s(), 0
        while not sampling.round_is_done(turns, now_s() - started_s, self.effort):
            for index in sampling.turn_order(len(entrants), turns):
                entrants[index].samples_ms.append(self._sample_ms(entrants[index]))
            turns += 1
        self._warm_until_s = now_s() + _IDLE_S
        return self._read_conditions(fresh=True)

    def _sample_ms(self, entrant: _Entrant) -> float:
        """The time of one launch, from one replay on a cold L2."""
        report_progress(entrant.place)
        time_ms = self.runtime.time_ms(entrant.graph, self.empty_l2) / self._loaded.launches
        if (now_s := self.runtime.now_s()) <= self._warm_until_s:
            self._warm_until_s = now_s + _IDLE_S
        return time_ms

    def _check_replay(self, entrant: _Entrant, when: str) -> None:
        report_progress(entrant.place)
        self._loaded.timed.poison()
        entrant.graph.replay()
        self._check_outputs(when)

    def _check_outputs(self, when: str) -> None:
        if flaw := self._loaded.timed.check():
            raise _Rejected("wrong", f"{when}, {flaw}")

    def _read_conditions(self, fresh: bool) -> Conditions | None:
        if fresh or self.runtime.now_s() > self._conditions_until_s:
            self._conditions = nvml.read_conditions(self.gpu.uuid)
            self._conditions_until_s = self.runtime.now_s() + _CONDITIONS_S
        return self._conditions

    def _checked(self, trial: Trial) -> Trial:
        return dataclasses.replace(trial, checked="gpu", checked_problem=self._loaded.case.name)

    def _timed(self, trial: Trial, entrant: _Entrant, conditions: Conditions | None) -> Trial:
        time_ms = statistics.median(entrant.samples_ms)
        if reason := sampling.above_peak(time_ms, self._loaded.case, self.gpu.chip):
            raise _Rejected("wrong", reason)
        samples_ms = tuple(entrant.samples_ms)
        return dataclasses.replace(self._checked(trial), time_ms=time_ms, samples_ms=samples_ms, conditions=conditions)


def _failed(built: Built, rejection: _Rejected) -> Trial:
    return dataclasses.replace(built.trial, status=rejection.status, reason=rejection.reason)
