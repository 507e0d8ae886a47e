"""The processes that build variants, and check them in the emulator, in the background."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tmabench.devices.child import Child, ChildLost
from tmabench.devices.offline import Built, build_variant, inspect_variant
from tmabench.devices.trial import Trial
from tmabench.kernels import Case, Variant

T = TypeVar("T")

_DEADLINE_S = 300.0
_MOST_PROCESSES = 16


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class BuildPool:
    """Each thread waits on a process of its own, started when first needed. `niceness` lowers their priority."""

    def __init__(self, processes: int, niceness: int = 0) -> None:
        self.size = max(1, min(processes, _MOST_PROCESSES))
        self._niceness = niceness
        self._threads = ThreadPoolExecutor(self.size, "tmabench-pool")
        self._prepared: dict[Variant, Future[Built]] = {}
        self._lock = threading.Lock()
        self._children: list[Child] = []
        self._idle: list[Child] = []
        self._closed = False

    def prepare(self, variants: Iterable[Variant]) -> None:
        for variant in variants:
            if variant not in self._prepared:
                self._prepared[variant] = self._threads.submit(self._try, build_variant, variant)

    def build(self, variant: Variant) -> Built:
        self.prepare([variant])
        return self._prepared.pop(variant).result()

    def forget(self, case: Case) -> None:
        """Drops the builds that this case's search prepared and never asked for."""
        for variant in [variant for variant in self._prepared if variant.case == case]:
            self._prepared.pop(variant).cancel()

    def start_inspecting(self, variant: Variant) -> Future[Built]:
        return self._threads.submit(self._try, inspect_variant, variant)

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """Any other work that needs no GPU. Its result may raise `ChildLost`."""
        return self._threads.submit(self._run, function, *arguments)

    def inspect(self, variants: Iterable[Variant]) -> Iterator[Built]:
        """In order, with enough started ahead to keep every process busy."""
        started: deque[Future[Built]] = deque()
        for variant in variants:
            started.append(self.start_inspecting(variant))
            if len(started) >= 4 * self.size:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for child in self._children:
            child.kill()
        self._threads.shutdown()
        for child in self._children:
            child.close()

    def _try(self, function: Callable[[Variant], Built], variant: Variant) -> Built:
        try:
            return self._run(function, variant)
        except ChildLost as error:
            return Built(Trial(variant, "build-failed", f"building and checking it failed: {error}"))

    def _run(self, function: Callable[..., T], *arguments: object) -> T:
        child = self._take_child()
        try:
            return child.call(function, *arguments, deadline_s=_DEADLINE_S)
        finally:
            with self._lock:
                self._idle.append(child)

    def _take_child(self) -> Child:
        """The one used last, since it has the most modules imported."""
        with self._lock:
            if self._closed:
                raise RuntimeError("the device is closed")
            while self._idle:
                if (child := self._idle.pop()).alive:
                    return child
            child = Child({"CUDA_VISIBLE_DEVICES": ""}, self._niceness)
            self._children.append(child)
            return child
