"""Device functions that address a tensor of any strides.

Integer arguments are never specialised (see `compiler`), so alignment reaches the compiler through `Rows.vector`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.numbers import decode, encode
from tilewave.runtime.tensor_spec import FP8, TensorSpec


class Rows(NamedTuple):
    """A tensor of any strides, seen as rows of channels."""

    base: tl.tensor
    strides: tl.tuple  # of all axes but the last, in vectors
    vector: tl.constexpr  # elements in a vector
    channel_stride: tl.tensor  # a constexpr 1 where channels are contiguous


def rows(buffer: TensorSpec, vector: int | None = None) -> Rows:
    """Describe a buffer to a kernel. FP8 and booleans travel as bytes, which every chip can load."""
    vector, last = vector or buffer.vector, buffer.strides[-1]
    contiguous = last == 1 or buffer.shape[-1] == 1
    base = replace(buffer, dtype=torch.uint8) if buffer.dtype in (FP8, torch.bool) else buffer
    strides = tuple(stride // vector for stride in buffer.strides[:-1])
    return Rows(base, strides, tl.constexpr(vector), tl.constexpr(1) if contiguous else last)


def entries(buffer: TensorSpec | None) -> Any:
    """Describe a buffer whose elements are read one at a time: each is a row of its own. None stays None."""
    return buffer and Rows(buffer, buffer.strides, tl.constexpr(1), tl.constexpr(1))


@triton.jit
def unravel(index: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """A flat index as one index for each axis."""
    place = ()
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        place = (index % shape[axis],) + place  # type: ignore[assignment]
        index //= shape[axis]
    return (index,) + place


@triton.jit
def _widen(count: tl.tensor) -> tl.tensor:
    """A count as 64 bits. It is not negative, and saying so saves the register that would hold its sign."""
    typed = count
    return typed if typed.dtype == tl.int64 else typed.to(tl.uint32).to(tl.int64)


@triton.jit
def row_start(tensor: Rows, indices: tl.tuple) -> tl.tensor:
    """Pointers to the rows at `indices`, one for each axis but the last. Offsets are 64-bit."""
    vectors = 0
    for axis in tl.static_range(len(indices)):
        vectors += _widen(indices[axis]) * _widen(tensor.strides[axis])
    return tensor.base + vectors * tensor.vector


@triton.jit
def unhoisted(index: tl.tensor, counter: tl.tensor, IS_CROWDED: tl.constexpr) -> tl.tensor:
    """The same index. If registers are short it seems to depend on a loop's counter, so nothing made of it is kept."""
    return index + (counter >> 30) if IS_CROWDED else index


@triton.jit
def elements(tensor: Rows, starts: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Pointers to [rows, channels]."""
    return starts[:, None] + channels.to(tl.int64)[None, :] * tensor.channel_stride


@triton.jit
def load_rows(
    tensor: Rows,
    starts: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    END: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """[rows, channels] as stored, with zeros in rows that are not `valid` (None: all are) and in channels from END.

    Data that is read ONCE leaves the cache first, and so displaces nothing that is still wanted.
    """
    mask = (channels < END)[None, :]
    if valid is not None:
        mask &= valid[:, None]
    return tl.load(elements(tensor, starts, channels), mask, 0.0, eviction_policy="evict_first" if ONCE else "")


@triton.jit
def load_columns(
    tensor: Rows, starts: tl.tensor, valid: tl.tensor, channels: tl.tensor, END: tl.constexpr
) -> tl.tensor:
    """`load_rows`, transposed. With a `trans` before its matmul, Triton would not swizzle it in LDS."""
    pointers = starts[None, :] + channels.to(tl.int64)[:, None] * tensor.channel_stride
    return tl.load(pointers, (channels < END)[:, None] & valid[None, :], 0.0)


@triton.jit
def load_floats(tensor: Rows, place: tl.tuple, valid: tl.tensor, channels: tl.tensor, END: tl.constexpr) -> tl.tensor:
    """`load_rows` for the rows at `place`, as float32."""
    return decode(load_rows(tensor, row_start(tensor, place), valid, channels, END), tl.float32)


@triton.jit
def store_rows(
    tensor: Rows, starts: tl.tensor, valid: tl.tensor, channels: tl.tensor, END: tl.constexpr, values: tl.tensor
) -> None:
    """Round float32 [rows, channels] to the tensor's type, and store the part that `load_rows` would read."""
    stored = encode(values, tensor.base.dtype.element_ty)
    tl.store(elements(tensor, starts, channels), stored, valid[:, None] & (channels < END)[None, :])


@triton.jit
def scaled_for_head(factor: tl.tensor, scales: Rows, head: tl.tensor) -> tl.tensor:
    """A factor times the head's entry in the `scales` that may come with it."""
    if scales is None:
        return factor
    else:
        return factor * decode(tl.load(row_start(scales, (head,))), tl.float32)


@triton.jit
def clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """An index read from the device, forced into range so that no access can leave its tensor."""
    return tl.maximum(tl.minimum(value, most), least).to(tl.int32)
