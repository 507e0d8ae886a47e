"""Decides who serves each call, and launches the winners."""

import bisect
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tmabench.deploy.manifest import Entry, ExportError, Program
from tmabench.deploy.products import Family, Product, as_product, by_torch
from tmabench.deploy.streams import Streams
from tmabench.driver import DriverError, Gpu, Module, OnGpu, relaxed_capture
from tmabench.hopper import MapPlan, RuleError, ScalarPlan
from tmabench.hopper.limits import TMA_UNIT_BYTES
from tmabench.hopper.sizes import Expression

Served = Literal["winner", "baseline_won", "untuned", "unsuitable"]

_INPUTS = ("a", "b", "bias", "scale_a", "scale_b")
_OUTPUT = "out"
_MOST_ROUTES = 16384  # About 4 KiB each.
_DECODE_ROWS = 64  # A winner for at most this m is limited by reading B, and so suits any smaller m too.


class _Launcher:
    """One kernel on tensors of one layout. Its maps are encoded once, and each call only gives them addresses."""

    def __init__(self, module: Module, gpu: OnGpu, product: Product, shape: tuple[int, ...]) -> None:
        a = product.tensors["a"]
        tensors = product.tensors | {_OUTPUT: a.new_empty((*a.shape[:-1], product.family.n), dtype=product.dtype)}
        with gpu:
            self._launch = module.bind(tensors)
        self._gpu, self._lock = gpu, threading.Lock()
        self._shape, self._dtype = shape, product.dtype
        self._addresses = [tensor.data_ptr() for tensor in tensors.values()]
        pointed = enumerate(map(_tensor_of, module.kernel.plan.arguments))
        self._pointers = [(index, list(tensors).index(name)) for index, name in pointed if name]

    def __call__(self, a: Tensor, addresses: list[int], stream: int) -> Tensor:
        out = a.new_empty(self._shape, dtype=self._dtype)
        addresses.append(out.data_ptr())
        with self._lock, self._gpu:
            before, self._addresses = self._addresses, [0] * len(addresses)  # Unknown, should a move be interrupted.
            for index, place in self._pointers:
                if addresses[place] != before[place]:
                    self._launch.move(index, addresses[place])
            self._addresses = addresses
            self._launch(stream)
        return out


@dataclass(frozen=True)
class _Route:
    counter: tuple[Served, str]  # With the call's case, if it is one.
    launcher: _Launcher | None = None
    ordinal: int = 0


class Server:
    """`calls` counts by who served, and by case. Modules are never unloaded, since a graph may hold their launches."""

    def __init__(self, entries: Sequence[Entry], gpus: Sequence[Gpu], streams: Streams) -> None:
        self.calls: Counter[tuple[Served, str]] = Counter()
        self._tuned: dict[Family, list[Entry]] = defaultdict(list)
        for entry in sorted((entry for entry in entries if entry.workload == "gemm"), key=_m_of):
            self._tuned[Family(*(entry.problem[key] for key in Family._fields))].append(entry)
        self._gpus = {gpu.ordinal: gpu for gpu in gpus if gpu.is_hopper}
        self._streams = streams
        self._routes: dict[tuple[object, ...], _Route] = {}
        self._modules: dict[tuple[Program, int], Module] = {}
        self._routing = threading.Lock()

    def serve(
        self,
        linear: bool,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        scale_a: Tensor | None = None,
        scale_b: Tensor | None = None,
    ) -> Tensor:
        inputs = (a, b, bias, scale_a, scale_b)
        # The key holds all that a route depends on. Of an address, that is only its alignment.
        key: tuple[object, ...] = (linear,)
        addresses = []
        for tensor in inputs:
            if tensor is None:
                key += (None,)
            else:
                addresses.append(address := tensor.data_ptr())
                key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % TMA_UNIT_BYTES)
        route = self._routes.get(key) or self._add_route(key, linear, inputs)
        self.calls[route.counter] += 1
        if route.launcher:
            return route.launcher(a, addresses, self._streams.current(route.ordinal))
        return by_torch(linear, *inputs)

    def _add_route(self, key: tuple[object, ...], linear: bool, inputs: Sequence[Tensor | None]) -> _Route:
        given = {name: tensor for name, tensor in zip(_INPUTS, inputs, strict=True) if tensor is not None}
        with self._routing:
            if len(self._routes) >= _MOST_ROUTES:
                del self._routes[next(iter(self._routes))]
            route = self._routes[key] = self._route(linear, given)
        return route

    def _route(self, linear: bool, given: dict[str, Tensor]) -> _Route:
        product = as_product(linear, given)
        if not product:
            return _Route(("unsuitable", ""))
        case = product.family.case(product.m)
        if not (gpu := self._gpu_of({tensor.device for tensor in given.values()})):
            return _Route(("unsuitable", case))
        if not (entry := _next_up(self._tuned.get(product.family, []), product.m)):
            return _Route(("untuned", case))
        if not entry.program:
            return _Route(("baseline_won", case))
        context, shape = OnGpu(gpu.ordinal), (*given["a"].shape[:-1], product.family.n)
        try:
            launcher = _Launcher(self._module(entry, entry.program, gpu), context, product, shape)
        except RuleError:  # TMA can't address a tensor.
            return _Route(("unsuitable", case))
        return _Route(("winner", case), launcher, gpu.ordinal)

    def _gpu_of(self, devices: set[torch.device]) -> Gpu | None:
        device, *others = devices
        return self._gpus.get(device.index or 0) if device.type == self._streams.device_type and not others else None

    def _module(self, entry: Entry, program: Program, gpu: Gpu) -> Module:
        if (program, gpu.ordinal) not in self._modules:
            if entry.gpu not in (None, gpu.chip.name):
                message = f"the export was tuned on {entry.gpu}, and its speed on {gpu.chip.name} is unknown"
                warnings.warn(message, stacklevel=1)
            try:
                with OnGpu(gpu.ordinal), relaxed_capture():
                    self._modules[program, gpu.ordinal] = Module(program.kernel, program.cubin)
            except DriverError as error:
                raise ExportError(f"the winner of {entry.case} can't be loaded on {gpu.chip.name}: {error}") from None
        return self._modules[program, gpu.ordinal]


def _next_up(entries: Sequence[Entry], m: int) -> Entry | None:
    """Of entries sorted by m. Far below every tuned m, a large problem's winner would be slow."""
    place = bisect.bisect_left(entries, m, key=_m_of)
    if place == len(entries) or (place == 0 and _m_of(entries[0]) > max(2 * m, _DECODE_ROWS)):
        return None
    return entries[place]


def _m_of(entry: Entry) -> int:
    return int(entry.problem["m"])


def _tensor_of(argument: MapPlan | ScalarPlan) -> str | None:
    """The tensor whose address an argument holds. A gemm's plan does no arithmetic on addresses."""
    if isinstance(argument, MapPlan):
        return argument.tensor
    return (
        argument.value.tensor if isinstance(argument.value, Expression) and argument.value.kind == "address" else None
    )
