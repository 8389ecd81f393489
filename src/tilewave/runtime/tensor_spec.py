"""What checking and planning may know of a tensor: everything but its address and contents."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

import torch

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.formats.qtensor import QTensor, format_of, planes_of
from tilewave.formats.table import CACHE_FORMATS, Format

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
FP8 = torch.float8_e4m3fn

Tensors = dict[str, Any]  # tensors and QTensors, by the names of their specs
Reader = Callable[[Sequence[int]], tuple[int, ...]]  # of a shape or of strides; a trace puts its own sizes for them

VECTOR_BYTES = 16  # the widest load, and the alignment that Triton asks about


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, read: Reader = tuple) -> Self:
        shape = read(tensor.shape)
        # The stride of an axis of length 1 is never used, and must not spoil the alignment of the others.
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, read(tensor.stride()), strict=True))
        return cls(name, shape, strides, tensor.dtype, tensor.data_ptr() % VECTOR_BYTES == 0)

    @classmethod
    def new(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """A contiguous buffer that the call allocates: a result, or scratch."""
        return cls(name, tuple(shape), tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def vector(self) -> int:
        """A count of elements that divides the start of every row: a whole 16-byte load, if the layout allows."""
        width = VECTOR_BYTES // self.dtype.itemsize
        while width > 1 and any(stride % width for stride in self.strides[:-1]):
            width //= 2
        return width

    @property
    def value_bytes(self) -> float:
        return self.dtype.itemsize

    def unsqueeze(self, axis: int) -> Self:
        shape, strides = self.shape, self.strides
        return replace(self, shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:]))

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        sizes = zip(reversed(self.shape), reversed(shape), strict=False)
        if self.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise InvalidValueError(f"{self.name} has shape {list(self.shape)}; it must broadcast to {list(shape)}")
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - self.ndim) + self.strides)

    def expect(self, dtypes: Collection[torch.dtype], *shape: int | str) -> Self:
        """Check the type and, if one is given, the shape, where a word stands for any size."""
        if self.dtype not in dtypes:
            wanted = " or ".join(dict.fromkeys(map(type_name, dtypes)))
            raise InvalidTypeError(f"{self.name} has type {type_name(self.dtype)}; it must be {wanted}")
        return self._expect_shape(shape)

    def expect_cache(self, dtypes: Collection[torch.dtype], *shape: int | str) -> Self:
        """As `expect`, where a QTensor of a cache format will do too."""
        return self.expect(dtypes, *shape)

    def _expect_shape(self, shape: Sequence[int | str]) -> Self:
        sizes = zip(self.shape, shape, strict=False)
        if shape and (self.ndim != len(shape) or any(isinstance(want, int) and want != got for got, want in sizes)):
            wanted = ", ".join(map(str, shape))
            raise InvalidValueError(f"{self.name} has shape {list(self.shape)}; it must be [{wanted}]")
        return self

    def one_element(self) -> Self:
        if self.expect(FLOATS).numel != 1:
            raise InvalidValueError(
                f"{self.name} has shape {list(self.shape)}; it must be a number or hold one element"
            )
        return self

    def for_each_head(self, heads: int) -> Self:
        """A factor as [heads]. One element serves them all."""
        if self.expect(FLOATS).numel == 1:
            return replace(self, shape=(heads,), strides=(0,))
        if self.shape != (heads,):
            raise InvalidValueError(
                f"{self.name} has shape {list(self.shape)}; it must be a number, hold one element, or be [{heads}]"
            )
        return self

    def writable(self) -> Self:
        if self.numel and any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True)):
            raise InvalidValueError(f"{self.name} is an expanded view; it is written to, so it needs its own elements")
        return self

    # With the two methods below, Triton's binder takes a TensorSpec for the tensor that it describes.

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0


@dataclass(frozen=True)
class QTensorSpec(TensorSpec):
    """A QTensor: its shape, and its first plane's strides. Plane p of tensor t is the buffer named "t.p"."""

    format: Format = field(kw_only=True)
    planes: dict[str, TensorSpec] = field(kw_only=True)

    @property
    def value_bytes(self) -> float:
        return self.format.size / self.format.block

    def unsqueeze(self, axis: int) -> Self:
        planes = {name: plane.unsqueeze(axis) for name, plane in self.planes.items()}
        return replace(super().unsqueeze(axis), planes=planes)

    def expect(self, dtypes: Collection[torch.dtype], *shape: int | str) -> Self:
        raise InvalidTypeError(f"{self.name} is a QTensor; it must be a torch.Tensor")

    def expect_cache(self, dtypes: Collection[torch.dtype], *shape: int | str) -> Self:
        if self.format.name not in CACHE_FORMATS:
            raise InvalidTypeError(f"{self.name} has format {self.format.name}; it must be {', '.join(CACHE_FORMATS)}")
        return self._expect_shape(shape)


@dataclass(frozen=True)
class ConstantSpec(TensorSpec):
    """A table that is no argument of the call, and lives as long as the process."""

    on_device: Callable[[torch.device], torch.Tensor] = field(kw_only=True)


def describe(name: str, tensor: torch.Tensor | QTensor, read: Reader = tuple) -> TensorSpec:
    if not isinstance(tensor, QTensor):
        return TensorSpec.of(name, tensor, read)
    planes = {
        plane_name: TensorSpec.of(f"{name}.{plane_name}", plane, read)
        for plane_name, plane in planes_of(tensor).items()
    }
    strides = next(iter(planes.values())).strides
    return QTensorSpec(name, read(tensor.shape), strides, torch.uint8, format=format_of(tensor), planes=planes)


def format_name(buffer: TensorSpec) -> str:
    return buffer.format.name if isinstance(buffer, QTensorSpec) else type_name(buffer.dtype)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
