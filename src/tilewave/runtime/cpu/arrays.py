"""A tensor as a kernel sees it. Whatever its type, reading gives float32 or integers, and writing converts back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch

from tilewave.formats.table import Format
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.ir import Integer, Value, where

ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits


@dataclass(frozen=True)
class Lanes:
    """An index for a vector of consecutive elements, of which only the first `count` may exist."""

    start: Integer
    width: int
    count: Value | None = None

    def __add__(self, offset: Integer) -> "Lanes":
        return replace(self, start=self.start + offset)

    @property
    def indices(self) -> Value:
        """int32"""
        start = self.start.to("i32") if isinstance(self.start, Value) else self.start
        return ir.constant(range(self.width), "i32") + start

    @property
    def mask(self) -> Value | None:
        return None if self.count is None else ir.constant(range(self.width), "i32") < self.count.to("i32")

    def padded(self, vector: Value, filling: float) -> Value:
        """With `filling` in the lanes that do not exist."""
        return vector if (mask := self.mask) is None else where(mask, vector, filling)


def vectors(size: Integer, width: int = 0) -> Iterator[Lanes]:
    """A loop over `size` elements, a register at a time. Its body is traced a second time for what is left over."""
    width = width or ir.isa().lanes
    whole = size - size % width
    for start in ir.each(0, whole, width):
        yield Lanes(start, width)
    if isinstance(size, Value):
        with ir.when(size > whole):
            yield Lanes(whole, width, size - whole)
    elif size % width:
        yield Lanes(whole, width, ir.constant(size % width, "i64"))


@dataclass(frozen=True)
class Array:
    """Fewer indices than axes give an `Array`. The last index may be `Lanes`."""

    address: Value
    dtype: torch.dtype
    shape: tuple[Any, ...]  # of `Integer`s
    strides: tuple[Integer, ...]  # in bytes. The last is a Python number if the elements are consecutive

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) < len(self.shape):
            return Array(self.at(*indices), self.dtype, self.shape[len(indices) :], self.strides[len(indices) :])
        address, lanes, mask = self._place(indices)
        stored = address.load(self._kind, lanes, mask)
        if self.dtype.is_floating_point:
            return as_float(stored, self.dtype)
        return stored if lanes else stored.to("i64", signed=self.dtype.is_signed)

    def __setitem__(self, index: Any, value: Value | float) -> None:
        address, lanes, mask = self._place(index if isinstance(index, tuple) else (index,))
        is_float = self.dtype.is_floating_point
        value = value if isinstance(value, Value) else ir.constant(value, "float" if is_float else "i64")
        value = value.spread(lanes)
        address.store(from_float(value, self.dtype) if is_float else value.to(self._kind), mask)

    def at(self, *indices: Integer) -> Value:
        """The address of an element, or of the first one with these leading indices."""
        address = self.address
        for index, stride in zip(indices, self.strides, strict=False):
            address += index * stride
        return address

    @property
    def _kind(self) -> str:
        return "float" if self.dtype == torch.float32 else f"i{8 * self.dtype.itemsize}"

    def _place(self, indices: Sequence[Any]) -> tuple[Value, int, Value | None]:
        *leading, last = indices
        if not isinstance(last, Lanes):
            return self.at(*indices), 0, None
        address = self.at(*leading, last.start)
        if isinstance(self.strides[-1], Value):
            address += ir.constant(range(last.width), "i64") * self.strides[-1]
        return address, last.width, last.mask


class QuantizedArray(NamedTuple):
    """A QTensor."""

    format: Format
    shape: tuple[Any, ...]
    planes: dict[str, Array]


def local(*shape: int, dtype: torch.dtype = torch.float32) -> Array:
    """An array on the thread's stack."""
    return array_at(ir.stack(prod(shape) * dtype.itemsize), *shape, dtype=dtype)


def array_at(address: Value, *shape: int, dtype: torch.dtype = torch.float32) -> Array:
    strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return Array(address, dtype, shape, strides)


def unravel(index: Value, shape: Sequence[Integer]) -> tuple[Value, ...]:
    inner: list[Value] = []
    for size in reversed(shape[1:]):
        inner.insert(0, index % size)
        index //= size
    return index, *inner


def as_float(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return stored
    if dtype == torch.float16:
        return stored.view("half").to("float")
    if dtype == torch.bfloat16:
        return (stored.to("i32", signed=False) << 16).view("float")
    # FP8's fields are those of a float16 that is 256 times smaller.
    half = stored.to("i16") << 7 & 0xBF80
    return where((stored & 0x7F).equals(0x7F), float("nan"), half.view("half").to("float") * 256)


def from_float(value: Value, dtype: torch.dtype) -> Value:
    """Ties go to the even neighbour. FP8 saturates."""
    if dtype == torch.float32:
        return value
    if dtype == torch.float16:
        return value.to("half").view("i16")
    is_nan, bits = value.differs(value), value.view("i32")
    if dtype == torch.bfloat16:
        return where(is_nan, 0x7FC0, bits + (bits >> 16 & 1) + 0x7FFF >> 16).to("i16")
    size = ir.minimum(448.0, abs(value))
    normal = (size.view("i32") + (size.view("i32") >> 20 & 1) + 0x7FFFF >> 20) - (120 << 3)
    code = where(size < 2**-6, ir.fma(size, 512.0, ROUNDER).view("i32") & 0xFF, normal)
    return (where(is_nan, 0x7F, code) | bits >> 24 & 0x80).to("i8")
