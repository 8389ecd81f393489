"""Device functions that every kernel shares: addressing, number formats and launch order.

Integer arguments are never specialised (see `compiler`), so alignment reaches the compiler through `Rows.vector`.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.runtime import compiler
from tilewave.runtime.buffer import FP8, Buffer

# The interpreter gets bfloat16 arithmetic and rounding wrong, and has no inline assembly.
INTERPRETED = tl.constexpr(compiler.INTERPRETING)

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NEG_INF = tl.constexpr(float("-inf"))


class Rows(NamedTuple):
    """A tensor of any strides, seen as rows of channels."""

    base: tl.tensor
    strides: tl.tuple  # of all axes but the last, in vectors
    vector: tl.constexpr  # elements in a vector
    channel_stride: tl.tensor  # a constexpr 1 where channels are contiguous


def rows(buffer: Buffer, vector: int | None = None) -> Rows:
    """Describe a buffer to a kernel. FP8 and booleans travel as bytes, which every chip can load."""
    vector, last = vector or buffer.vector, buffer.strides[-1]
    contiguous = last == 1 or buffer.shape[-1] == 1
    base = replace(buffer, dtype=torch.uint8) if buffer.dtype in (FP8, torch.bool) else buffer
    strides = tuple(stride // vector for stride in buffer.strides[:-1])
    return Rows(base, strides, tl.constexpr(vector), tl.constexpr(1) if contiguous else last)


def entries(buffer: Buffer | None) -> Any:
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
def store_rows(
    tensor: Rows, starts: tl.tensor, valid: tl.tensor, channels: tl.tensor, END: tl.constexpr, values: tl.tensor
) -> None:
    """Round float32 [rows, channels] to the tensor's type, and store the part that `load_rows` would read."""
    stored = encode(values, tensor.base.dtype.element_ty)
    tl.store(elements(tensor, starts, channels), stored, valid[:, None] & (channels < END)[None, :])


@triton.jit
def decode(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Stored values as `dtype`. Bytes are FP8 (e4m3fn), decoded by shifts: not every chip has that type."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        return (half * 256.0).to(dtype)  # the exponent biases differ by 8
    elif INTERPRETED and stored.dtype == tl.bfloat16:
        return (stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(dtype)
    else:
        return stored.to(dtype)


@triton.jit
def encode(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of `dtype`, ties to even. Bytes are FP8, which saturates at 448."""
    bits = values.to(tl.uint32, bitcast=True)
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(values), 448.0)
        size_bits = size.to(tl.uint32, bitcast=True)
        normal = ((size_bits + 0x7FFFF + ((size_bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.uint32, bitcast=True) & 0xF  # float32's spacing there is FP8's, 2^-9
        code = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        return (code | ((bits >> 24) & 0x80)).to(tl.uint8)
    elif INTERPRETED and dtype == tl.bfloat16:
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def operand(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values ready for a matrix product in `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        return decode(encode(decode(values, tl.float32), tl.bfloat16), tl.float32)
    else:
        return decode(values, dtype)


@triton.jit
def scaled(factor: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """A factor times the one-element tensor that may come with it."""
    if pointer is None:
        return factor
    else:
        return factor * decode(tl.load(pointer), tl.float32)


@triton.jit
def clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """An index read from the device, forced into range so that no access can leave its tensor."""
    return tl.maximum(tl.minimum(value, most), least).to(tl.int32)


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr, wait: tl.tensor = True) -> None:
    """Where launches overlap: wait for the previous kernel's results, then let the next kernel get ready."""
    if OVERLAP and not INTERPRETED:
        if wait:
            tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, False, 1)
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
