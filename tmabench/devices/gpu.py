"""The device that measures: builds in a pool, ahead of one worker that checks and times on the GPU."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from tmabench.devices.offline import Built
from tmabench.devices.pool import BuildPool, cores
from tmabench.devices.probe import GpuProbe, probe_gpu
from tmabench.devices.sampling import PROTOCOL, Effort
from tmabench.devices.station import Station
from tmabench.devices.trial import DeviceError, Identity, Trial
from tmabench.devices.worker import RuntimeFactory, Worker, WorkerFailed
from tmabench.kernels import Case, Config, Variant

_LOAD_S = 300.0  # For a case's references, and the vendor's own search for a baseline.
_SLOWEST = 1000  # A step of a trial may take this many times the case's roofline, beyond the fixed deadline.


class GpuDevice:
    """Raises `DeviceError` if there is no Hopper GPU, or Torch can't use it."""

    def __init__(
        self,
        probe: GpuProbe | None = None,
        effort: Effort | None = None,
        runtime: RuntimeFactory | None = None,
        processes: int | None = None,
    ) -> None:
        probe = probe or probe_gpu()
        if not probe.gpu:
            raise DeviceError(probe.reason)
        self.identity = Identity("gpu", probe.name, probe.driver, PROTOCOL, probe.gpu.chip)
        self.effort = effort or Effort()
        self._best_ms: dict[Case, float] = {}
        self._unloadable: dict[Case, WorkerFailed] = {}
        self.worker = Worker(probe.gpu, self.effort, runtime)
        self.worker.start()
        # The worker and the search each keep a core, and come first.
        self.pool = BuildPool(processes or max(2, cores() - 2), niceness=5)
        self.lookahead = min(self.pool.size, 8)

    def prepare(self, variants: Iterable[Variant]) -> None:
        self.pool.prepare(variants)

    def attempt(self, variant: Variant) -> Trial:
        built, case = self.pool.build(variant), variant.case
        if not built.build:
            return built.trial
        try:
            self._load(case)
            trial = self.worker.call(self._deadline_s(case), Station.attempt, built, self._best_ms.get(case))
        except WorkerFailed as failure:
            return _failed(built, failure)
        if trial.time_ms is not None:
            self._best_ms[case] = min(trial.time_ms, self._best_ms.get(case, trial.time_ms))
        return trial

    def compare(self, case: Case, configs: Sequence[Config]) -> list[Trial]:
        """A trial a config, in order: each checked on the GPU, and timed in turns with the others and the baseline."""
        return self._compare(case, self._build_all(case, configs))

    def final_round(self, case: Case, configs: Sequence[Config]) -> list[Trial]:
        self.pool.forget(case)
        builts = self._build_all(case, configs)
        inspections = [self.pool.start_inspecting(built.trial.variant) for built in builts]
        trials = self._compare(case, builts)  # Meanwhile, so that the GPU doesn't cool.
        return [_merged(trial, each.result().trial) for trial, each in zip(trials, inspections, strict=True)]

    def verify_all(self, variants: Iterable[Variant]) -> Iterator[Trial]:
        return (self.check(built, built.trial.variant.case) for built in self.pool.inspect(variants))

    def check(self, built: Built, case: Case, replays: int = 0) -> Trial:
        """Checks a build's result on any case that it serves, and then `replays` more times to shake out races."""
        if not built.build:
            return built.trial
        try:
            self._load(case)
            return self.worker.call(self._deadline_s(case), Station.verify, built, replays)
        except WorkerFailed as failure:
            return _failed(built, failure)

    def close(self) -> None:
        self.worker.close()
        self.pool.close()

    def _build_all(self, case: Case, configs: Sequence[Config]) -> list[Built]:
        variants = [Variant(case, config) for config in configs]
        self.pool.prepare(variants)
        return [self.pool.build(variant) for variant in variants]

    def _load(self, case: Case) -> None:
        """A case that doesn't fit in memory costs one worker, and not one a trial."""
        if case not in self._unloadable:
            try:
                return self.worker.call(_LOAD_S, Station.load, case, with_baseline=False)
            except WorkerFailed as failure:
                self._unloadable[case] = failure
        raise self._unloadable[case].with_traceback(None)

    def _compare(self, case: Case, builts: Sequence[Built]) -> list[Trial]:
        """If a variant or the baseline takes the worker down, the round starts again without it."""
        trials = [built.trial for built in builts]
        places = [place for place, built in enumerate(builts) if built.build]
        with_baseline = True
        while places:
            try:
                self.worker.call(_LOAD_S, Station.load, case, with_baseline)
                timed = self.worker.call(self._deadline_s(case), Station.compare, [builts[place] for place in places])
            except WorkerFailed as failure:
                if failure.note is None and with_baseline:
                    with_baseline = False
                    continue
                for place in [places[failure.note]] if isinstance(failure.note, int) else places.copy():
                    trials[place] = _failed(builts[place], failure)
                    places.remove(place)
            else:
                for place, trial in zip(places, timed, strict=True):
                    trials[place] = trial
                break
        return trials

    def _deadline_s(self, case: Case) -> float:
        return self.effort.deadline_s + _SLOWEST * self.identity.chip.floor_ms(case.work) / 1e3


def _failed(built: Built, failure: WorkerFailed) -> Trial:
    where = "" if isinstance(failure.note, int) else "in making the case's tensors: "
    return dataclasses.replace(built.trial, status=failure.status, reason=where + failure.reason)


def _merged(timed: Trial, inspected: Trial) -> Trial:
    """A racy kernel usually passes on hardware, so the emulator's word overrules a good time."""
    if timed.status != "ok":
        return timed
    if inspected.status != "ok":
        return inspected
    return dataclasses.replace(timed, bank_conflicts=inspected.bank_conflicts)
