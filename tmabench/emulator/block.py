"""A block and its cluster: what their warps share, and the checks on a block's lifetime."""

import math
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.barriers import ClusterBarrier, NamedBarrier, RegisterPool
from tmabench.emulator.clocks import EXECUTED, PREVIOUS_GRID, Access, Clock, Route
from tmabench.emulator.faults import KernelFault
from tmabench.emulator.lanes import EVERY_LANE, LANE_IDS, Array
from tmabench.emulator.layout import RANK_SHIFT, typed
from tmabench.emulator.mbarrier import Mbarrier
from tmabench.emulator.shared_memory import SharedMemory
from tmabench.emulator.warp import Warp
from tmabench.emulator.warpgroup import Warpgroup
from tmabench.hopper.limits import WARP, ceil_div

if TYPE_CHECKING:
    from tmabench.emulator.machine import Machine

Triple = tuple[int, ...]


def unflatten(index: int, extents: Triple) -> Triple:
    return index % extents[0], index // extents[0] % extents[1], index // (extents[0] * extents[1])


class Cluster:
    """Clocks are kept for each cluster: only its own blocks can reach a block's shared memory."""

    def __init__(self, machine: "Machine", index: int) -> None:
        self.machine = machine
        self.index = index
        self.position = unflatten(index, machine.clusters)
        self._actors = PREVIOUS_GRID + 1
        self.blocks = [Block(self, rank) for rank in range(machine.kernel.cluster_size)]
        self.warps = [warp for block in self.blocks for warp in block.warps]
        self.barrier = ClusterBarrier(self.warps)

    def new_actor(self) -> int:
        self._actors += 1
        return self._actors - 1


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster = cluster
        self.machine = machine = cluster.machine
        self.rank = rank
        shape, threads = machine.kernel.cluster, machine.kernel.threads
        inside = unflatten(rank, shape)
        self.position = tuple(at * size + step for at, size, step in zip(cluster.position, shape, inside, strict=True))
        self.shared = SharedMemory(self)
        self.mbarriers: dict[int, Mbarrier] = {}  # By offset.
        # For each tensor map in global memory and each warp: the write that it last acquired, and its fence.
        self.map_acquires: dict[int, dict[int, tuple[Access, Access]]] = {}
        self.exited = Clock()  # What the lanes that have left knew.
        self.finished = False
        self._visitors: dict[int, Access] = {}  # Each actor's last access that the block must outlive.
        self.first_undefined_read = ""

        count = ceil_div(threads, WARP)
        self.file = np.repeat(machine.program.registers[None], count, axis=0)
        self._fill_specials(count)
        self.warps = [
            Warp(self, index, self.file[index], EVERY_LANE >> max(0, WARP * (index + 1) - threads))
            for index in range(count)
        ]
        self.warpgroups = [Warpgroup(self, first) for first in range(0, count - 3, 4)]
        self.barriers = [NamedBarrier(self.warps, id) for id in range(16)]
        self.register_pool = RegisterPool(machine.entry_registers, count)

    def __str__(self) -> str:
        return f"block {self.position[0]}" if self.machine.launch.grid[1:] == (1, 1) else f"block {self.position}"

    def _fill_specials(self, warps: int) -> None:
        machine, kernel = self.machine, self.machine.kernel
        threads = np.arange(warps * WARP).reshape(warps, WARP)
        width, height, _ = machine.block_shape
        vectors: dict[str, tuple[Array | int, ...]] = {
            "tid": (threads % width, threads // width % height, threads // (width * height)),
            "ntid": machine.block_shape,
            "ctaid": self.position,
            "nctaid": machine.launch.grid,
            "clusterid": self.cluster.position,
            "nclusterid": machine.clusters,
            "cluster_ctaid": unflatten(self.rank, kernel.cluster),
            "cluster_nctaid": kernel.cluster,
        }
        values: dict[str, Array | int] = {
            **{f"%{name}.{axis}": vector[i] for name, vector in vectors.items() for i, axis in enumerate("xyz")},
            "%cluster_ctarank": self.rank,
            "%cluster_nctarank": math.prod(kernel.cluster),
            "%carry": 0,  # The flag of `add.cc`, which PTX gives no name.
            "%laneid": LANE_IDS,
            "%warpid": threads // WARP,
            "%smid": (self.cluster.index * kernel.cluster_size + self.rank) % machine.capacity.sms,
            "%nsmid": machine.capacity.sms,
            "%dynamic_smem_size": kernel.shared_bytes,
            "%lanemask_eq": 1 << LANE_IDS,
            "%lanemask_lt": (1 << LANE_IDS) - 1,
            "%lanemask_le": (2 << LANE_IDS) - 1,
            "%lanemask_ge": -(1 << LANE_IDS),
            "%lanemask_gt": -(2 << LANE_IDS),
        }
        layout = machine.program.layout
        for (name, size), row in layout.specials.items():
            value = values[name] if name in values else (self.rank << RANK_SHIFT) + layout.addresses[name][1]
            typed(self.file, np.dtype(f"u{size}"), size)[:, row] = np.asarray(value)

    def owner(self, warp: Warp, rank: int, *, remote: bool) -> "Block":
        """The block whose shared memory an address with this rank lies in."""
        if rank == self.rank:
            return self
        if not 0 <= rank < len(self.cluster.blocks):
            raise warp.fault("out-of-bounds", f"addresses block {rank} of a cluster of {len(self.cluster.blocks)}")
        if not remote:
            raise warp.fault(
                "out-of-bounds",
                f"has an address in the cluster's block {rank}, and can reach only its own block, {self.rank}",
            )
        return self.cluster.blocks[rank]

    def visit(self, access: Access, clock: Clock) -> None:
        """Notes an access that doesn't end with this block's own threads: a peer's, or an asynchronous one."""
        if not self.machine.hazards:
            return
        if self.finished:
            raise self._outlived(access)
        if access.warp.block is not self and not any(clock.knows(w.order.actor, 1, EXECUTED) for w in self.warps):
            raise KernelFault(
                "race",
                access.line,
                f"{access} reaches the shared memory of {self}, which may not have started. "
                "Begin with a cluster barrier",
            )
        self._visitors[access.actor] = access

    def lanes_left(self, warp: Warp) -> None:
        self.machine.progress += 1
        for barrier in self.barriers:
            barrier.lanes_left(warp)
        self.cluster.barrier.lanes_left()
        if not any(warp.order.alive for warp in self.warps):
            self._finish()

    def _finish(self) -> None:
        self.finished = True
        for access in self._visitors.values():
            if not self.exited.knows(access.actor, access.time, EXECUTED):
                raise self._outlived(access)
        for warp in self.warps:
            warp.wgmmas.check_finished()
            for groups in warp.bulk_groups.values():
                groups.drain()
            warp.discard_registers()
        self.file = self.file[:0].copy()

    def _outlived(self, access: Access) -> KernelFault:
        remedy = "a cluster barrier at the end" if access.route is Route.THREAD else access.route.value
        return KernelFault(
            "race",
            access.line,
            f"{self} may exit while {access} still needs its shared memory. "
            f"The exit must follow {remedy.removesuffix(', and then a barrier')}",
        )

    def poison_source(self) -> str:
        if read := self.first_undefined_read:
            return f". The block's first read of unwritten shared memory was {read}"
        return ". It comes from a register that was never written"
