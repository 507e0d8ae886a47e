"""The builder: declares a kernel's arguments and shared memory, and finishes it as a `Kernel`."""

import textwrap
from dataclasses import replace

from tmabench.hopper import Kernel, MapPlan, Plan, ScalarPlan, SharedBuffer, sizes
from tmabench.hopper.limits import round_up
from tmabench.hopper.sizes import Size
from tmabench.ptx.barriers import BARRIER_BYTES, Barriers
from tmabench.ptx.control import Control
from tmabench.ptx.memory import Memory
from tmabench.ptx.tma import MapParam, Tma
from tmabench.ptx.values import GlobalPointer, Int, SharedPointer, Wide
from tmabench.ptx.wgmma import Wgmma

_SHARED_ALIGNMENT = 1024


class Builder(Tma, Wgmma, Barriers, Memory, Control):
    """Each method writes one instruction or a few, and raises `RuleError` for operands that the hardware refuses.

    Declaring an argument also records how to make it from the tensors, so the PTX and its plan can't disagree.
    """

    def __init__(self, entry: str, description: str = "") -> None:
        super().__init__()
        self._entry, self._description = entry, description
        self._parameters: list[str] = []
        self._arguments: list[MapPlan | ScalarPlan] = []
        self._buffers: list[SharedBuffer] = []
        self._shared_bytes = 0
        self._shared = Int.result(self, "mov.u32", "dynamic_shared", name="shared")

    def tensor_map(self, name: str, plan: MapPlan) -> MapParam:
        self._add_argument(f".align 64 .b8 {name}_map[128]", plan)
        address = Wide.result(self, "mov.b64", f"{name}_map")
        generic = Wide.result(self, "cvta.param.u64", address, name=f"{name}_map")
        return MapParam(generic, plan.format, len(self._arguments) - 1)

    def integer(self, name: str, value: Size) -> Int:
        self._add_argument(f".s32 {name}_param", ScalarPlan("s32", value))
        return Int.result(self, "ld.param.s32", f"[{name}_param]", name=name)

    def pointer(self, tensor: str) -> GlobalPointer:
        self._add_argument(f".u64 {tensor}_param", ScalarPlan("u64", sizes.address(tensor)))
        return GlobalPointer.result(self, "ld.param.u64", f"[{tensor}_param]", name=tensor)

    def shared(self, name: str, size_bytes: int, alignment: int = 16) -> SharedPointer:
        offset = round_up(self._shared_bytes, alignment)
        self._buffers.append(SharedBuffer(name, offset, size_bytes))
        self._shared_bytes = offset + size_bytes
        return SharedPointer(self._shared, offset, _SHARED_ALIGNMENT)

    def mbarriers(self, name: str, count: int) -> SharedPointer:
        return self.shared(name, count * BARRIER_BYTES, BARRIER_BYTES)

    def finish(
        self, threads: int, blocks: Size, *, cluster: int = 1, registers: int | None = None, early_start: bool = False
    ) -> Kernel:
        """`registers` fixes each thread's count at entry, without which ptxas drops `setmaxnreg`."""
        self.exit()
        directives = [f".reqntid {threads}"]
        if registers:
            directives.append(f".maxnreg {registers}")
        if cluster > 1:
            directives.append(f".reqnctapercluster {cluster}, 1, 1")
        lines = [
            *(f"// {line}" for line in textwrap.wrap(self._description, 110)),
            *(f"//   shared [{b.offset_bytes}, {b.offset_bytes + b.size_bytes}): {b.name}" for b in self._buffers),
            ".version 8.7",
            ".target sm_90a",
            ".address_size 64",
            "",
            f".extern .shared .align {_SHARED_ALIGNMENT} .b8 dynamic_shared[];",
            "",
            f".visible .entry {self._entry}(",
            ",\n".join(f"    .param {parameter}" for parameter in self._parameters),
            ")",
            *directives,
            "{",
            self.body(),
            "}\n",
        ]
        arguments = tuple(
            replace(plan, written=True) if isinstance(plan, MapPlan) and position in self._written_maps else plan
            for position, plan in enumerate(self._arguments)
        )
        return Kernel(
            "\n".join(lines),
            self._entry,
            threads,
            self._shared_bytes,
            Plan((blocks, 1, 1), arguments),
            (cluster, 1, 1),
            early_start,
            tuple(self._buffers),
        )

    def _add_argument(self, declaration: str, plan: MapPlan | ScalarPlan) -> None:
        self._parameters.append(declaration)
        self._arguments.append(plan)
