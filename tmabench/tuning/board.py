"""Hands a study's cases to the devices of one GPU model, and collects what became of each."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tmabench.devices import Trial
from tmabench.kernels import Case, Config, Value, Variant
from tmabench.results import Record
from tmabench.tuning.loop import Lane, Strategy, Tester
from tmabench.tuning.stopping import Stop
from tmabench.tuning.study import Entry
from tmabench.tuning.turn import Turn

_MOST_BEGINNINGS = 5  # Of a case that keeps losing its device.


@dataclass(frozen=True)
class Outcome:
    """What became of one case. It has a `winner`, or `passed` variants, or else `reason` says why not."""

    case: Case
    winner: Record | None = None
    config: Config | None = None
    reason: str = ""
    trials: int = 0  # Distinct configs that count, stored ones included.
    stopped: Stop | None = None  # Why the search ended.
    failures: tuple[Record, ...] = ()
    held: dict[str, Value] = field(default_factory=dict)  # Knobs that the model can't see, and so never ranked.
    passed: tuple[Record, ...] = ()  # Of a user's workload with no GPU: checked, and left unranked.


class Board:
    """A device takes a case of its own while there are any, and then helps with another's search.

    The last to leave a search holds its final round. Threads may share it.
    """

    def __init__(self, entries: Sequence[Entry], tester: Tester, strategy: Strategy) -> None:
        self.identity = identity = tester.device.identity
        self._entries, self._tester, self._strategy = entries, tester, strategy
        self._outcomes = {
            place: Outcome(entry.case, reason=f"TMA can't address it: {why}")
            for place, entry in enumerate(entries)
            if (why := entry.case.unaddressable)
        }
        self._won = {e.case for e in entries if any(r.winner for r in tester.journal.comparable(e.case, identity))}
        # Cases with no result go first, so that a run which ran out of time is completed by the next.
        # Small ones go before large, which so get the time that the small ones leave.
        order = {p: (e.case in self._won, identity.chip.floor_ms(e.case.work)) for p, e in enumerate(entries)}
        self._queue = deque(sorted(order.keys() - self._outcomes.keys(), key=lambda place: (order[place], place)))
        self._turns: dict[Turn, int] = {}
        self._beginnings: Counter[int] = Counter()
        self._losses: Counter[Variant] = Counter()
        self._lanes: set[Lane] = set()
        self._changed = threading.Condition()
        self._closed = False

    @property
    def done(self) -> bool:
        return len(self._outcomes) == len(self._entries)

    def outcomes(self) -> list[Outcome]:
        """One for each entry, in order."""
        unfinished = "every device of this kind was lost: run again to carry on"
        return [self._outcomes.get(p) or Outcome(e.case, reason=unfinished) for p, e in enumerate(self._entries)]

    def take(self, lane: Lane) -> Turn | None:
        """Waits for a search that the lane can work on. None when the study is done."""
        with self._changed:
            self._lanes.add(lane)
            while not (self.done or self._closed):
                if turn := self._begin() or self._neediest():
                    turn.lanes += 1
                    return turn
                if not self.done:
                    self._changed.wait()
            return None

    def leave(self, turn: Turn) -> bool:
        """Whether the caller is to hold the final round. It then stays counted, so that nobody else holds one."""
        with self._changed:
            if turn.lanes == 1 and not turn.abandoned:
                turn.decided = True
                return True
            turn.lanes -= 1
            if not turn.lanes and turn in self._turns:
                self._queue.appendleft(self._turns.pop(turn))
                self._changed.notify_all()
            return False

    def finish(self, turn: Turn, outcome: Outcome) -> None:
        with self._changed:
            turn.abandoned = True
            if turn in self._turns:
                self._outcomes[self._turns.pop(turn)] = outcome
                self._tester.progress.end(outcome.case)
                self._changed.notify_all()

    def lose(self, lane: Lane, turn: Turn, why: str) -> None:
        """The lane's device is gone, so its case begins again. A variant that was on it twice is to blame."""
        with self._changed:
            self._lanes.discard(lane)
            variant, lane.trying = lane.trying, None
            if variant:
                self._losses[variant] += 1
                if self._losses[variant] == 2:
                    trial = Trial(variant, "fault", f"two devices were lost while trying it: {why}")
                    lane.store([self._tester.journal.record_of(trial, lane.tester.device.identity, "search")])
                    self._tester.progress.advance(trial)
            turn.abandoned = True
            self.leave(turn)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _begin(self) -> Turn | None:
        budget, running = self._tester.budget, {turn.space.case for turn in self._turns}
        # Two entries may be one case with different settings. They share its trials, so they run in turn.
        while (place := next((p for p in self._queue if self._entries[p].case not in running), None)) is not None:
            deadline = self._deadline()
            self._queue.remove(place)
            entry = self._entries[place]
            if self._beginnings[place] == _MOST_BEGINNINGS:
                reason = f"a device was lost in each of {_MOST_BEGINNINGS} tries"
            elif self._beginnings and budget.searching_s <= 0 and entry.case not in self._won:
                reason = "the time ran out before its turn: run again to carry on"
            else:
                self._beginnings[place] += 1
                turn = Turn(self._tester, entry, self._strategy, deadline)
                self._turns[turn] = place
                return turn
            self._outcomes[place] = Outcome(entry.case, reason=reason)
            self._changed.notify_all()
        return None

    def _deadline(self) -> Callable[[], float]:
        by_devices = self._tester.budget.deadline(len(self._queue))
        return lambda: by_devices(len(self._lanes))

    def _neediest(self) -> Turn | None:
        needy = [turn for turn in self._turns if not turn.decided and turn.unasked > 0]
        return max(needy, key=lambda turn: turn.unasked / (turn.lanes + 1), default=None)
