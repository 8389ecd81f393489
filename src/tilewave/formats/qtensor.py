"""`QTensor`: a tensor whose last axis is stored in blocks."""

from collections.abc import Callable, Sequence
from math import prod
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.formats import codec, lattice
from tilewave.formats.codec import Planes
from tilewave.formats.table import CACHE_FORMATS, Format, named

_AT_ONCE = 2**24  # values in one step of a conversion, which bounds its temporaries; a GPU takes four times as many


class QTensor:
    """Made by `tw.quantize`, `QTensor.from_ggml` or `QTensor.zeros`. Its layout in memory is private."""

    def __init__(self, format: Format, planes: Planes) -> None:
        self._format, self._planes = format, planes
        name, first = next(iter(planes.items()))
        self._geometry = codec.geometry(format, name == "raw")
        self.shape = torch.Size([*first.shape[:-1], first.shape[-1] // self._geometry[name][0] * format.block])
        self.format, self.device = format.name, first.device
        if format.lattice:  # now, since a call under capture could not copy it to the device
            lattice.grid(format.lattice, self.device)

    @classmethod
    def from_ggml(cls, raw: Any, format: str, shape: Sequence[int]) -> Self:
        """Repack bytes in ggml's layout: a uint8 tensor or array of any shape. The result is on the same device."""
        kind = named(format)
        *leading, blocks = _in_blocks(shape, kind)
        if isinstance(raw, bytes | bytearray | memoryview):
            raw = np.frombuffer(raw, np.uint8)
        if isinstance(raw, np.ndarray) and raw.dtype == np.uint8:
            raw = torch.from_numpy(np.require(raw, requirements=["C", "W"]))
        if not isinstance(raw, Tensor) or raw.dtype != torch.uint8:
            raise InvalidTypeError(f"raw is {getattr(raw, 'dtype', type(raw).__name__)}; it must be a uint8 tensor")
        if raw.numel() != (size := prod(leading) * blocks * kind.size):
            raise InvalidValueError(f"raw has {raw.numel()} bytes; {kind.name} of shape {list(shape)} takes {size}")
        given = cls(kind, {"raw": raw.reshape(*leading, blocks * kind.size)})
        return given._repacked(is_raw=_stays_raw(given))

    @classmethod
    def zeros(cls, shape: Sequence[int], format: str, *, device: Any = None) -> Self:
        kind = named(format)
        *leading, blocks = _in_blocks(shape, kind)
        planes = codec.geometry(kind).items()
        return cls(kind, {n: torch.zeros(*leading, blocks * each, dtype=t, device=device) for n, (each, t) in planes})

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self._planes.values())

    def to(self, device: Any) -> Self:
        if isinstance(device, torch.dtype):
            raise InvalidTypeError(f"device is {device}; to get values of that type, call dequantize")
        moved = self._each(lambda plane: plane.to(device))
        return moved if moved.device == self.device else laid_out(moved, is_raw=_stays_raw(moved))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise InvalidTypeError(f"dtype is {dtype!r}; it must be a floating-point torch.dtype")
        return self._as(self._format.block, dtype, codec.decode)

    def to_ggml(self) -> Tensor:
        """uint8 [..., bytes of a row], in ggml's layout."""
        return self._as(self._format.size, torch.uint8, codec.to_ggml)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"QTensor({list(self.shape)}, {self.format}, {self.device})"

    def __getitem__(self, index: Any) -> Self:
        """As for a tensor, but the last axis takes only a slice of whole blocks."""
        return type(self)(
            self._format, {name: self._planes[name][plane_index] for name, plane_index in self._indices(index).items()}
        )

    def __setitem__(self, index: Any, other: "QTensor") -> None:
        if not isinstance(other, QTensor) or other.format != self.format:
            raise InvalidTypeError(f"the value is {other!r:.60}; it must be a QTensor of format {self.format}")
        indices, other = self._indices(index), laid_out(other, is_raw="raw" in self._planes)
        try:
            for name, plane_index in indices.items():
                self._planes[name][plane_index] = other._planes[name].to(
                    self.device, copy=True
                )  # it may overlap this one
        except RuntimeError as error:
            raise InvalidValueError(f"the value, {other!r}, does not fit that part of {self!r}: {error}") from None

    def _indices(self, index: Any) -> dict[str, tuple[Any, ...]]:
        """The index for each plane."""
        parts, block = list(index) if isinstance(index, tuple) else [index], self._format.block
        parts = [torch.as_tensor(part, device="cpu") if isinstance(part, np.ndarray) else part for part in parts]
        masks = [part.ndim - 1 for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
        axes, channels = sum(part is not None and part is not ... for part in parts) + sum(masks), slice(None)
        has_ellipsis = any(part is ... for part in parts)
        if parts and (axes == len(self.shape) or (has_ellipsis and parts[-1] is not ...)):
            channels = parts.pop()
        first, end, step = channels.indices(self.shape[-1]) if isinstance(channels, slice) else (0, 0, 0)
        if step != 1 or first % block or end % block:
            raise InvalidValueError(f"the last index is {channels!r}; it must be a slice of whole blocks of {block}")
        leading = parts if any(part is ... for part in parts) else [*parts, ...]
        planes = self._geometry.items()
        return {name: (*leading, slice(first // block * each, end // block * each)) for name, (each, _) in planes}

    def _each(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(self._format, {name: change(plane) for name, plane in self._planes.items()})

    def _repacked(self, *, is_raw: bool) -> Self:
        """A copy."""
        kind = self._format

        def change(part: Planes) -> Planes:
            raw = codec.to_ggml(part, kind)
            return {"raw": raw} if is_raw else codec.from_ggml(raw, kind)

        blocks = self.shape[-1] // kind.block
        return type(self)(kind, _convert(self._planes, blocks, kind, codec.geometry(kind, is_raw), change))

    def _as(self, each: int, dtype: torch.dtype, change: Callable[[Planes, Format], Tensor]) -> Tensor:
        kind = self._format
        blocks = self.shape[-1] // kind.block
        return _convert(self._planes, blocks, kind, {"": (each, dtype)}, lambda part: {"": change(part, kind)})[""]


def quantize(x: Tensor, format: str) -> QTensor:
    """Encode the last axis as ggml does, bit for bit: q8_0, q4_0, q4_1, q5_0, q5_1 or f8_e4m3."""
    kind = named(format, CACHE_FORMATS)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InvalidTypeError(f"x is {getattr(x, 'dtype', type(x).__name__)}; it must be a floating-point tensor")
    planes = encoded(x.detach(), kind)
    return laid_out(planes, is_raw=_stays_raw(planes))


def _stays_raw(tensor: QTensor) -> bool:
    """Weights on a CPU do. A tensor of four axes is a KV cache, which is in planes everywhere."""
    return tensor.device.type == "cpu" and len(tensor.shape) < 4


def _in_blocks(shape: Any, format: Format, name: str = "shape") -> list[int]:
    if not isinstance(shape, Sequence) or not all(isinstance(size, Integral) and int(size) >= 0 for size in shape):
        raise InvalidTypeError(f"{name} is {shape!r}; it must be a list of sizes")
    if not shape or shape[-1] % format.block:
        raise InvalidValueError(
            f"{name} is {list(shape)}; for {format.name} it must end in a multiple of {format.block}"
        )
    return [*map(int, shape[:-1]), int(shape[-1]) // format.block]


def _convert(
    source: Planes,
    blocks: int,
    format: Format,
    geometry: dict[str, tuple[int, torch.dtype]],
    change: Callable[[Planes], Planes],
) -> Planes:
    """New planes of `geometry`, filled a part at a time by a function that takes and gives one block a row."""
    first = next(iter(source.values()))
    leading, count = first.shape[:-1], first.shape[:-1].numel() * blocks
    results = {name: first.new_empty((count, each), dtype=dtype) for name, (each, dtype) in geometry.items()}
    if count and not first.is_meta:
        rows = {name: plane.reshape(count, -1) for name, plane in source.items()}
        step = _AT_ONCE * (4 if first.is_cuda else 1) // format.block
        for start in range(0, count, step):
            for name, part in change({name: plane[start : start + step] for name, plane in rows.items()}).items():
                results[name][start : start + step] = part
    return {name: plane.view(*leading, blocks * plane.shape[1]) for name, plane in results.items()}


# The rest is for tilewave's own modules.

Stored = Tensor | QTensor


def encoded(x: Tensor, format: Format) -> QTensor:
    """In planes."""
    blocks, geometry = _in_blocks(x.shape, format, "x's shape")[-1], codec.geometry(format)
    return QTensor(format, _convert({"": x}, blocks, format, geometry, lambda p: codec.encode(p[""].float(), format)))


def over_blocks(raw: Tensor, format: Format, shape: Sequence[int]) -> QTensor:
    """A view of contiguous bytes in ggml's layout."""
    return QTensor(format, {"raw": raw.view(*shape[:-1], format.nbytes(shape[-1]))})


def from_codes(codes: Tensor, scales: Tensor, format: Format) -> QTensor:
    """From a uint8 code for each value, and the bytes that begin each block, as a tensor of any type."""
    by_block = codes.reshape(-1, format.block)
    raw, leading = by_block.new_empty(len(by_block), format.size), scales.contiguous().view(torch.uint8)
    raw[:, : leading.numel() // len(raw)] = leading.view(len(raw), -1)
    assert format.low
    format.low.write(raw, by_block)
    if format.high:
        format.high.write(raw, by_block >> format.low.width)
    return QTensor.from_ggml(raw, format.name, codes.shape)


def laid_out(tensor: Any, *, is_raw: bool) -> Any:
    """A QTensor in ggml's blocks or in planes, which is copied if it is not. Anything else is left as it is."""
    if type(tensor) is not QTensor or not tensor._format.fused or ("raw" in tensor._planes) == is_raw:
        return tensor
    return tensor._repacked(is_raw=is_raw)


def format_of(tensor: QTensor) -> Format:
    return tensor._format


def planes_of(tensor: Stored) -> Planes:
    """A plain tensor is its own one plane."""
    return tensor._planes if isinstance(tensor, QTensor) else {"": tensor}


def each_plane(tensor: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply a change of the leading axes to a tensor of either kind."""
    return tensor._each(change) if isinstance(tensor, QTensor) else change(tensor)


def unwrapped(tensor: Any) -> Any:
    """An FP8 QTensor as the plain tensor that it holds, and anything else as it is."""
    if type(tensor) is QTensor and tensor.format == "f8_e4m3":
        return tensor._planes["raw"].view(torch.float8_e4m3fn)
    return tensor


def values_of(tensor: Stored, dtype: torch.dtype) -> Tensor:
    return tensor.dequantize(dtype) if isinstance(tensor, QTensor) else tensor.to(dtype)
