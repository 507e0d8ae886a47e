"""The one process that uses a GPU. A fault poisons a process and a bad barrier hangs it, so it is replaceable."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tmabench.devices.child import Child, ChildLost
from tmabench.devices.runtime import Runtime, TorchRuntime
from tmabench.devices.sampling import Effort
from tmabench.devices.station import Station
from tmabench.devices.trial import DeviceError, Status
from tmabench.driver import Gpu, use_gpu

P = ParamSpec("P")
T = TypeVar("T")

RuntimeFactory = Callable[[Gpu], Runtime]

_START_S = 300.0  # Torch can take minutes to import from a network file system.

_station: Station | None = None  # Set in the worker.


class WorkerFailed(RuntimeError):
    """A call failed, and its process is gone. `note` is the last that it gave to `report_progress`."""

    def __init__(self, status: Status, reason: str, note: object) -> None:
        super().__init__(reason)
        self.status, self.reason, self.note = status, reason, note


class Worker:
    """`runtime` is called in the worker, so it must pickle."""

    def __init__(self, gpu: Gpu, effort: Effort, runtime: RuntimeFactory | None = None) -> None:
        self._setup = (gpu, effort, runtime)
        self._child: Child | None = None

    def start(self) -> Child:
        """Raises `DeviceError`."""
        if self._child and self._child.alive:
            return self._child
        self.close()
        self._child = Child()
        try:
            self._child.call(_open_station, *self._setup, deadline_s=_START_S)
        except Exception as error:
            self.close()
            if isinstance(error, DeviceError):
                raise
            raise DeviceError(f"the GPU's worker can't start: {_describe(error)}") from error
        return self._child

    def call(
        self, deadline_s: float, function: Callable[Concatenate[Station, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs `function` on the worker's station. Raises `WorkerFailed`; the next call then gets a new worker."""
        child = self.start()
        try:
            result: T = child.call(_on_station, function, args, kwargs, deadline_s=deadline_s)
        except Exception as error:  # Torch doesn't say which of its errors are sticky, so none is trusted.
            self.close()
            timed_out = isinstance(error, ChildLost) and error.timed_out
            raise WorkerFailed("timeout" if timed_out else "fault", _describe(error), child.note) from error
        return result

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def _open_station(gpu: Gpu, effort: Effort, runtime: RuntimeFactory | None) -> None:
    global _station
    _station = Station(gpu, (runtime or TorchRuntime)(gpu), effort)
    use_gpu(gpu.ordinal)


def _on_station(function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    return function(_station, *args, **kwargs)


def _describe(error: Exception) -> str:
    """One line. Torch follows a CUDA error with a paragraph of general advice."""
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, RuntimeError) and line else f"{type(error).__name__}: {line}"
