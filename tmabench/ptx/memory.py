"""Ordinary loads and stores, ldmatrix and stmatrix, and conversions to and from 16-bit floats."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from tmabench.hopper.limits import require
from tmabench.ptx.barriers import BARRIER_BYTES
from tmabench.ptx.code import Code
from tmabench.ptx.values import (
    Float,
    GlobalPointer,
    Half,
    Int,
    IntLike,
    PeerPointer,
    Predicate,
    Register,
    SharedPointer,
    require_shared,
)

HalfType = Literal["bf16", "f16"]
R = TypeVar("R", bound=Register)


class Memory(Code):
    def ldmatrix(self, results: Sequence[Int], rows: SharedPointer, count: int = 4, transpose: bool = False) -> None:
        """Loads `count` 8x8 matrices of 16-bit values. Lane 8j + r points at row r of matrix j."""
        self.emit(_matrix_instruction("ldmatrix", rows, count, len(results), transpose), list(results), rows)

    def stmatrix(self, rows: SharedPointer, values: Sequence[Int], count: int = 4, transpose: bool = False) -> None:
        self.emit(_matrix_instruction("stmatrix", rows, count, len(values), transpose), rows, list(values))

    def load_global(self, kind: type[R], pointer: GlobalPointer) -> R:
        require(
            isinstance(pointer, GlobalPointer), f"a global load takes a global pointer, not {type(pointer).__name__}"
        )
        return kind.result(self, f"ld.global.{kind.type}", f"[{pointer}]")

    def store_global(self, pointer: GlobalPointer, value: Int | Float, when: Predicate | None = None) -> None:
        require(
            isinstance(pointer, GlobalPointer), f"a global store takes a global pointer, not {type(pointer).__name__}"
        )
        self.emit(f"st.global.{value.type}", f"[{pointer}]", value, when=when)

    def load_shared(
        self, results: Sequence[Int | Float], pointer: SharedPointer, when: Predicate | None = None
    ) -> None:
        require_shared(pointer, 4 * len(results), "the source of a load")
        self.emit(f"ld.shared{_vector(results)}", list(results), pointer, when=when)

    def store_shared(self, pointer: SharedPointer, values: Sequence[Int | Float]) -> None:
        require_shared(pointer, 4 * len(values), "the destination of a store")
        self.emit(f"st.shared{_vector(values)}", pointer, list(values))

    def peer(self, pointer: SharedPointer, rank: IntLike) -> PeerPointer:
        """The same place in the block of that rank."""
        require_shared(pointer, 1, "an address to find in a peer")
        address = Int.result(self, "mapa.shared::cluster.u32", pointer.base + pointer.offset_bytes, rank, name="peer")
        return PeerPointer(SharedPointer(address, 0, pointer.alignment))

    def send(self, destination: PeerPointer, values: Sequence[Int | Float], barrier: PeerPointer) -> None:
        """Stores to a peer, and counts the bytes on its mbarrier."""
        require_shared(destination, 4 * len(values), "the destination of a send", PeerPointer)
        require_shared(barrier, BARRIER_BYTES, "the mbarrier of a send", PeerPointer)
        instruction = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{_vector(values)}"
        self.emit(instruction, destination, list(values), barrier)

    def pack(self, result: Int, low: Float, high: Float, type: HalfType) -> None:
        """Rounds two values to nearest."""
        self.emit(f"cvt.rn.{type}x2.f32", result, high, low)

    def unpack(self, pair: Int, type: HalfType) -> tuple[Float, Float]:
        low, high = Half(self), Half(self)
        self.emit("mov.b32", [low, high], pair)
        return self.widen(low, type), self.widen(high, type)

    def widen(self, value: Half, type: HalfType) -> Float:
        return Float.result(self, f"cvt.f32.{type}", value)


def _matrix_instruction(name: str, rows: SharedPointer, count: int, registers: int, transpose: bool) -> str:
    require_shared(rows, 16, f"a row of {name}")
    require(count in (1, 2, 4), f"{name} moves 1, 2 or 4 matrices, not {count}")
    require(registers == count, f"{name} of {count} matrices takes {count} registers, not {registers}")
    return f"{name}.sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16"


def _vector(registers: Sequence[Int | Float]) -> str:
    require(len(registers) in (2, 4), f"a vector is 2 or 4 registers, not {len(registers)}")
    return f".v{len(registers)}.{registers[0].type}"
