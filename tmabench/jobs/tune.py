"""Tunes a study on a fleet of devices: for each case, a search and then a final round."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass

from tmabench.devices import Device, DeviceError, Identity, Spent
from tmabench.results import Record
from tmabench.toolchain import versions
from tmabench.tuning.board import Board, Outcome
from tmabench.tuning.budget import Budget
from tmabench.tuning.final import start_final
from tmabench.tuning.fleet import LONE, Fleet
from tmabench.tuning.journal import Journal
from tmabench.tuning.loop import CaseFailed, Lane, Strategy, Tester
from tmabench.tuning.progress import Progress
from tmabench.tuning.study import Study
from tmabench.tuning.turn import Turn

__all__ = ["Outcome", "Tuning", "tune", "tune_on"]

_LOOK_EVERY_S = 0.5  # For new devices.


@dataclass(frozen=True)
class Tuning:
    """Timings from two GPU models are never ranked together, so each model gets the whole study."""

    outcomes: dict[Identity, list[Outcome]]  # For each entry, in order.
    spent: list[Spent]  # By each device.
    wall_s: float


def tune(
    study: Study, device: Device, journal: Journal, strategy: Strategy, budget: Budget, progress: Progress
) -> list[Outcome]:
    """On one device, which stays open."""
    fleet = Fleet(lambda: {LONE: lambda: device})
    return tune_on(study, fleet, journal, strategy, budget, progress).outcomes[device.identity]


def tune_on(
    study: Study, fleet: Fleet, journal: Journal, strategy: Strategy, budget: Budget, progress: Progress
) -> Tuning:
    """The study must have passed `check_study`. Raises `DeviceError` if every device is lost before its end."""
    run = _Run(study, journal, strategy, budget, progress)
    try:
        run.oversee(fleet)
    finally:
        run.close()
    outcomes = {board.identity: board.outcomes() for _, board in sorted(run.boards.items())}
    return Tuning(outcomes, [lane.tester.device.spent for lane in run.lanes], budget.now() - budget.started)


class _Run:
    """A thread drives each device, and another waits for each final round. The caller's own stays free for Ctrl-C."""

    def __init__(self, study: Study, journal: Journal, strategy: Strategy, budget: Budget, progress: Progress) -> None:
        self.boards: dict[str, Board] = {}
        self.lanes: list[Lane] = []
        self._study, self._strategy, self._progress = study, strategy, progress
        self._shared = (journal, budget, progress)
        self._ended: queue.SimpleQueue[tuple[str, BaseException | None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False

    def oversee(self, fleet: Fleet) -> None:
        working: set[str] = set()
        loss, give_up = DeviceError("there is no device"), time.monotonic() + fleet.patience_s
        while True:
            for name, opener in fleet.arrivals().items():
                working.add(name)
                self._start(name, self._drive, name, opener)
            versions()  # With no toolchain, fail now rather than at each build.
            if not working and time.monotonic() >= give_up:
                if any(board.done for board in self.boards.values()):
                    return
                raise loss
            try:
                name, error = self._ended.get(timeout=_LOOK_EVERY_S)
            except queue.Empty:
                continue
            if name in working:
                working.remove(name)
                give_up = time.monotonic() + fleet.patience_s
            if isinstance(error, DeviceError):
                loss = error
                if working or fleet.patience_s:
                    self._progress.note(f"Going on without {name}: {error}")
            elif error:
                raise error
            if not working and self.boards and all(board.done for board in self.boards.values()):
                return

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for lane in self.lanes:
            lane.close()
        for board in self.boards.values():
            board.close()

    def _start(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        def report() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self._ended.put((name, error))
            else:
                self._ended.put((name, None))

        threading.Thread(target=report, name=f"tmabench {name}", daemon=True).start()

    def _drive(self, name: str, opener: Callable[[], Device]) -> None:
        lane = Lane(Tester(opener(), *self._shared))
        identity = lane.tester.device.identity
        with self._lock:
            if self._closed:
                raise CancelledError
            self._progress.opened(name, identity)
            self.lanes.append(lane)
            if (kind := f"{identity.gpu} {identity.protocol}") not in self.boards:
                self.boards[kind] = Board(self._study.entries, lane.tester, self._strategy)
        board = self.boards[kind]
        while turn := board.take(lane):
            try:
                turn.search(lane)
                if board.leave(turn):  # The device goes on to its next case while this one's finalists are checked.
                    self._start("a final round", _conclude, board, lane, turn, start_final(lane, turn.space))
            except CaseFailed as failure:
                board.finish(turn, Outcome(turn.space.case, reason=str(failure)))
            except DeviceError as error:
                board.lose(lane, turn, str(error))
                raise


def _conclude(board: Board, lane: Lane, turn: Turn, decide: Callable[[], Record | None]) -> None:
    space = turn.space
    try:
        winner = decide()
    except CaseFailed as failure:
        return board.finish(turn, Outcome(space.case, reason=str(failure)))
    except DeviceError as error:
        return board.lose(lane, turn, str(error))
    tried = lane.tester.tried(space)
    failures = tuple(record for record in tried.values() if record.status != "ok")
    passed = tuple(record for record in tried.values() if record.status == "ok" and math.isinf(record.cost_ms))
    reason = "" if winner or passed else "the time ran out: run again to carry on"
    if failures and reason:
        reason = f"{len(failures)} of {len(tried)} variants failed, as in {failures[-1].status}: {failures[-1].reason}"
    config = space.complete(winner.knobs) if winner else None
    outcome = Outcome(space.case, winner, config, reason, len(tried), turn.stopped, failures, turn.held, passed)
    board.finish(turn, outcome)
