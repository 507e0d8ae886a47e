"""A builder with an operand of each kind to hand."""

from tmabench.hopper import Element, Im2col, MapFormat, MapPlan
from tmabench.ptx import Builder, Int, Major, OperandTile, TileLayout


class Bench(Builder):
    def __init__(self):
        super().__init__("bench")
        self.tile = self.shared("tile", 65536, 1024)
        self.full = self.mbarriers("full", 1)
        self.out = self.pointer("out")
        self._maps = 0

    def map(self, rank, im2col=False):
        corners = Im2col((0,) * (rank - 2), (0,) * (rank - 2)) if im2col else None
        format = MapFormat(Element.FLOAT16, (8, 8) if im2col else (8,) * rank, im2col=corners)
        self._maps += 1
        return self.tensor_map(f"m{self._maps}", MapPlan.over("a", tuple(reversed(range(rank))), format))

    def words(self, count):
        return [self.load_global(Int, self.out.at(self.thread_index() * 4 + i, 4)) for i in range(count)]

    def operand(self, extent=64, major=Major.K, k_step=0, first=0):
        return OperandTile.at(self.tile, TileLayout(128, 256, 128), major).part(first, extent, k_step)
