"""The element types that users name in a case."""

from enum import StrEnum
from typing import TYPE_CHECKING

from tmabench.hopper import Element

if TYPE_CHECKING:
    import torch


class DType(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"
    FP8 = "fp8"
    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"

    @property
    def element(self) -> Element:
        """The type that a tensor map gives it."""
        return _TYPES[self][0]

    @property
    def size_bytes(self) -> int:
        return self.element.size_bytes

    @property
    def torch_name(self) -> str:
        return _TYPES[self][1]

    @property
    def triton(self) -> str:
        return {DType.FP8: "fp8e4nv"}.get(self, self.value.replace("uint", "u").replace("int", "i"))

    @property
    def torch(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.torch_name)
        return dtype

    @staticmethod
    def named(name: str) -> "DType | None":
        """From our name or Torch's: `bf16`, `bfloat16` or `torch.bfloat16`."""
        name = name.strip().lower().removeprefix("torch.")
        return next((dtype for dtype in DType if name in (dtype.value, dtype.torch_name)), None)


_TYPES = {
    DType.BF16: (Element.BFLOAT16, "bfloat16"),
    DType.FP16: (Element.FLOAT16, "float16"),
    DType.FP32: (Element.FLOAT32, "float32"),
    DType.FP8: (Element.UINT8, "float8_e4m3fn"),
    DType.INT8: (Element.UINT8, "int8"),
    DType.UINT8: (Element.UINT8, "uint8"),
    DType.INT16: (Element.UINT16, "int16"),
    DType.INT32: (Element.INT32, "int32"),
    DType.INT64: (Element.INT64, "int64"),
}
