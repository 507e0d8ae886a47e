"""Barriers, mbarriers and fences."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator import mbarrier
from tmabench.emulator.barriers import Meeting
from tmabench.emulator.decoder import Decoder, Pointer, Step
from tmabench.emulator.instructions import spaces
from tmabench.emulator.instructions.control import no_effect
from tmabench.emulator.instructions.memory import SCOPES, by_address
from tmabench.emulator.instructions.tensormaps import tensormap_fence
from tmabench.emulator.lanes import Lanes, bits_of, lanes_of
from tmabench.emulator.layout import Register
from tmabench.emulator.mbarrier import Mbarrier
from tmabench.emulator.signals import Wait

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp


def _barrier(d: Decoder) -> Step:
    if d.flag("warp"):
        d.need("sync")
        d.converge(d.operands(1)[0])
        return lambda warp, lanes: warp.order.synchronise() if lanes.bits == warp.order.alive else None
    if d.flag("cluster"):
        return _cluster_barrier(d)
    d.take("cta")
    d.take("aligned")
    action = d.need("sync", "arrive", "red")
    operands = d.operands(3, 4)[1:-1] if action == "red" else d.operands(1 + (action == "arrive"), 2)
    id, count = d.source(operands[0], "u32"), d.source(operands[1], "u32") if operands[1:] else None
    reduce = _barrier_reduction(d) if action == "red" else None

    def step(warp: "Warp", lanes: Lanes) -> Wait | None:
        number = warp.scalar(id, lanes.ids[0])
        if number >= len(warp.block.barriers):
            raise warp.fault("barrier-misuse", f"uses barrier {number}, and ids run from 0 to 15")
        barrier = warp.block.barriers[number]
        meeting = barrier.arrive(warp, lanes.bits, warp.scalar(count, lanes.ids[0]) if count else None)
        if action == "arrive":
            return None
        wait = barrier.wait(warp, lanes.bits, meeting)
        return reduce(warp, lanes, meeting, wait) if reduce else wait

    return step


def _barrier_reduction(d: Decoder) -> Callable[["Warp", Lanes, Meeting, Wait], Wait]:
    kind, operands = d.need("popc", "and", "or"), d.operands(3, 4)
    target = d.target(operands[0], d.need("u32" if kind == "popc" else "pred"))
    condition, negated = d.condition(operands[-1])

    def reduce(warp: "Warp", lanes: Lanes, meeting: Meeting, wait: Wait) -> Wait:
        meeting.votes += (bits_of(warp.defined(condition, lanes, "its vote") ^ negated) & lanes.bits).bit_count()

        def finish() -> None:
            warp.order.acquire(warp.order.alive, meeting.clock)
            voters = sum(each.bit_count() for each in meeting.lanes.values())
            result = {"popc": meeting.votes, "and": meeting.votes == voters, "or": meeting.votes > 0}[kind]
            warp.write(target, lanes, result)

        return Wait(wait.ready, wait.describe, finish)

    return reduce


def _cluster_barrier(d: Decoder) -> Step:
    d.operands(0)
    if d.flag("aligned"):
        d.converge()
    if d.need("arrive", "wait") == "wait":
        d.take("acquire")
        return lambda warp, lanes: warp.block.cluster.barrier.wait(warp, lanes.bits)
    relaxed = d.take("release", "relaxed") == "relaxed"
    return lambda warp, lanes: warp.block.cluster.barrier.arrive(warp, lanes.bits, relaxed=relaxed)


def _fence(d: Decoder) -> Step:
    if d.flag("proxy"):
        if d.flag("tensormap::generic"):
            return tensormap_fence(d)
        d.operands(0)
        if d.need("async", "async::generic") == "async::generic":
            for options in (("release", "acquire"), ("sync_restrict::shared::cta", "sync_restrict::shared::cluster")):
                d.need(*options)
            d.need("cluster")
        if d.take("global", "shared::cta", "shared::cluster") == "global":
            return no_effect  # Only shared memory has a shadow.
        return lambda warp, lanes: warp.order.proxy_fence(lanes.bits)
    d.operands(0)
    if d.flag("mbarrier_init"):
        d.need("release")
        d.need("cluster")
        return lambda warp, lanes: warp.order.init_fence()
    d.take("sc", "acq_rel", "acquire", "release")
    d.take("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    cluster = d.need(*SCOPES, "gl") != "cta"
    return lambda warp, lanes: warp.order.memory_fence(lanes.bits, cluster=cluster)


class _Barriers:
    """An instruction's mbarrier operand."""

    def __init__(self, space: str, pointer: Pointer, *, may_be_remote: bool) -> None:
        self.space = space
        self.pointer = pointer
        self.remote = may_be_remote and space != "shared"

    def addresses(self, warp: "Warp", lanes: Lanes) -> list[tuple[int, Lanes]]:
        found = by_address(warp.addresses(self.pointer, lanes), lanes)
        return [(spaces.shared_address(self.space, address), team) for address, team in found]

    def find(self, warp: "Warp", lanes: Lanes) -> list[tuple[Mbarrier, Lanes]]:
        return [(mbarrier.find(warp, at, remote=self.remote), team) for at, team in self.addresses(warp, lanes)]


def _mbarrier(d: Decoder) -> Step:
    action = d.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    space = spaces.take_space(d)
    if space not in (*spaces.SHARED, "generic"):
        raise d.unsupported("an mbarrier lives in shared memory")
    d.need("b64")
    relaxed = d.take("release", "acquire", "relaxed") == "relaxed"
    cluster = d.take("cta", "cluster") == "cluster"
    if action == "arrive":
        return _arrive(d, space, relaxed=relaxed, cluster=cluster)
    if action.endswith("wait"):
        return _wait(d, space, relaxed=relaxed)
    operands = d.operands(1 if action == "inval" else 2)
    barriers = _Barriers(space, d.pointer(operands[0]), may_be_remote=action == "expect_tx")
    if action == "inval":
        return _invalidate(barriers)
    return (_initialise if action == "init" else _expect)(barriers, d.source(operands[1], "u32"))


def _initialise(barriers: _Barriers, count: Register) -> Step:
    def step(warp: "Warp", lanes: Lanes) -> None:
        for address, team in barriers.addresses(warp, lanes):
            block, offset = mbarrier.locate(warp, address, remote=False)
            init = warp.access(team.bits, writes=True)
            if offset not in block.mbarriers:
                block.mbarriers[offset] = Mbarrier(block, offset, init)
                block.shared.holds_barrier(offset)
            block.mbarriers[offset].initialise(init, warp.scalar(count, team.ids[0]), warp.order.view(team.bits))

    return step


def _invalidate(barriers: _Barriers) -> Step:
    def step(warp: "Warp", lanes: Lanes) -> None:
        for barrier, team in barriers.find(warp, lanes):
            barrier.end(warp.access(team.bits), warp.order.view(team.bits))

    return step


def _total(warp: "Warp", register: Register, lanes: Lanes) -> int:
    values = warp.defined(register, lanes, "a count").tolist()
    return sum(values[lane] for lane in lanes.ids)


def _expect(barriers: _Barriers, size: Register) -> Step:
    def step(warp: "Warp", lanes: Lanes) -> None:
        for barrier, team in barriers.find(warp, lanes):
            access, clock = warp.access(team.bits), warp.order.view(team.bits)
            barrier.use(access, clock)
            barrier.expect(access, clock, _total(warp, size, team), arriving=False)

    return step


def _arrive(d: Decoder, space: str, *, relaxed: bool, cluster: bool) -> Step:
    expects = d.flag("expect_tx")
    operands = d.operands(2 + expects, 3)
    state = None if operands[0] == "_" else d.target(operands[0], "b64")
    barriers = _Barriers(space, d.pointer(operands[1]), may_be_remote=state is None)
    amount = d.source(operands[2], "u32") if operands[2:] else None

    def step(warp: "Warp", lanes: Lanes) -> None:
        for barrier, team in barriers.find(warp, lanes):
            access = warp.access(team.bits)
            barrier.use(access, warp.order.view(team.bits))
            clock = warp.order.release(team.bits, relaxed=relaxed, cluster=cluster)
            if state:
                warp.write(state, team, barrier.completed)
            total = _total(warp, amount, team) if amount else len(team.ids)
            if expects:
                barrier.expect(access, clock, total, arriving=True)
            barrier.arrive(access, clock, len(team.ids) if expects else total)

    return step


def _wait(d: Decoder, space: str, *, relaxed: bool) -> Step:
    """It suspends the lanes until the phase ends, and gives false only when nothing else in the launch can run."""
    operands = d.operands(3, 4)
    target, barriers = d.target(operands[0], "pred"), _Barriers(space, d.pointer(operands[1]), may_be_remote=False)
    phase = d.source(operands[2], "u32" if d.flag("parity") else "b64")

    def step(warp: "Warp", lanes: Lanes) -> Wait | None:
        parities = bits_of(warp.defined(phase, lanes, "a parity") & 1 == 1)
        waits = [
            (barrier, bits, parity)
            for barrier, team in barriers.find(warp, lanes)
            for parity, bits in enumerate((team.bits & ~parities, team.bits & parities))
            if bits
        ]
        for barrier, bits, parity in waits:
            barrier.use(warp.access(bits), warp.order.view(bits))
            barrier.check_wait(warp, bits, parity)

        def finish() -> None:
            passed = np.zeros(32, bool)
            for barrier, bits, parity in waits:
                barrier.check_wait(warp, bits, parity)
                if barrier.passes(parity):
                    barrier.finish_wait(warp, bits, relaxed=relaxed)
                    passed |= lanes_of(bits).mask
            warp.write(target, lanes, passed)

        blocked = next(((barrier, parity) for barrier, _, parity in waits if not barrier.passes(parity)), None)
        if not blocked:
            finish()
            return None
        barrier, parity = blocked
        phases = barrier.completed
        return Wait(
            lambda: barrier.completed != phases,
            lambda: f"{barrier} with parity {parity}: {barrier.state()}",
            finish,
            give_up=finish,
            on=barrier,
        )

    return step


DECODERS: dict[str, Callable[[Decoder], Step]] = {
    "bar": _barrier,
    "barrier": _barrier,
    "mbarrier": _mbarrier,
    "fence": _fence,
    "membar": _fence,
}
