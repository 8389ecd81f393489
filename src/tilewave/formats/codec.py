"""Converts between values, ggml's bytes and planes, in PyTorch. Every function here takes one block a row.

In memory a fused format is split into planes, so that every load is aligned:

- `low` and `high` hold the codes' bits as int32 words, as many for each 32 values as the plane has bits. Each 16 values
  are dealt in the order 0, 8, 1, 9 and so on, into quads. Quad i lies in the four bytes of word i % bits, from bit
  i // bits * bits. So one shift and mask feeds a dot product of bytes, or gives two neighbours as halves of a word,
  and a quad is just what one thread holds of a matrix instruction's operand.
- `scales` holds a block's scale and offset as one integer, and `subs` the sub-scales of 32 values as one.

`lattice.py` describes the planes of the IQ1 to IQ3 formats. A plain type has the one plane `raw`. So have
weights on a CPU, which stay in ggml's blocks: its kernels read them in the mapped file.

tq1_0 keeps ggml's bytes, 48 in `low` and 4 in `high`. Each is a fraction of 256 whose digits in base 3 are codes: first
32 bytes give five runs of 32 values, a digit each, then 16 bytes five runs of 16, and the last 4 bytes four runs of 4.
"""

import torch
from torch import Tensor

from tilewave.formats import lattice
from tilewave.formats.bits import Bits
from tilewave.formats.table import Format

Planes = dict[str, Tensor]

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f8_e4m3": torch.float8_e4m3fn}
DEALT = [value + 8 * side for value in range(8) for side in (0, 1)]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def geometry(format: Format, is_raw: bool = False) -> dict[str, tuple[int, torch.dtype]]:
    """Each plane's elements for one block, and their type."""
    if is_raw or not format.fused:
        return {"raw": (format.size, torch.uint8)}
    units = format.block // 32
    words = (
        {"low": 12, "high": 1} if format.ternary else {"low": units * format.low_bits, "high": units * format.high_bits}
    )
    planes = {name: (count, torch.int32) for name, count in words.items() if count}
    if not format.float_subs:
        planes["scales"] = (1, _INTEGERS[format.scale_bytes])
    if format.sub_bytes:
        planes["subs"] = (units, _INTEGERS[format.sub_bytes])
    return planes


def _code_fields(format: Format) -> dict[str, Bits]:
    return {name: field for name, field in (("low", format.low), ("high", format.high)) if field}


def _ours(width: int) -> Bits:
    return Bits(0, width, run=4 * width)


def _retyped(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes of each row as another type, wherever they lay."""
    width = rows.shape[1] * rows.itemsize // dtype.itemsize
    return rows.clone(memory_format=torch.contiguous_format).view(-1).view(dtype).view(len(rows), width)


def _words(codes: Tensor, width: int) -> Tensor:
    packed = codes.new_empty(len(codes), codes.shape[1] * width // 8)
    _ours(width).write(packed, codes.unflatten(1, (codes.shape[1] // 16, 2, 8)).transpose(2, 3).flatten(1))
    return _retyped(packed, torch.int32)


def _codes(words: Tensor, width: int) -> Tensor:
    dealt = _ours(width).read(_retyped(words, torch.uint8), words.shape[1] * 32 // width)
    return dealt.unflatten(1, (dealt.shape[1] // 16, 8, 2)).transpose(2, 3).flatten(1)


def from_ggml(raw: Tensor, format: Format) -> Planes:
    if not format.fused:
        return {"raw": raw}
    if format.lattice:
        arranged = lattice.from_ggml(raw, format.lattice)
        return {name: _retyped(arranged[name], dtype) for name, (_, dtype) in geometry(format).items()}
    planes = {name: _words(field.read(raw, format.block), field.width) for name, field in _code_fields(format).items()}
    if format.ternary:
        planes = {"low": _retyped(raw[:, :48], torch.int32), "high": _retyped(raw[:, 48:52], torch.int32)}
    if not format.float_subs:
        scales = raw[:, format.scale_start : format.scale_start + format.scale_bytes]
        planes["scales"] = _retyped(scales, _INTEGERS[format.scale_bytes])
    if format.subs:
        subs = format.subs.read(raw, format.block // 32 * format.sub_bytes)
        planes["subs"] = _retyped(subs, _INTEGERS[format.sub_bytes])
    return planes


def to_ggml(planes: Planes, format: Format) -> Tensor:
    if "raw" in planes:
        return planes["raw"]
    if format.lattice:
        return lattice.to_ggml(_as_bytes(planes), format.lattice, format.size)
    if format.ternary:
        return torch.cat([_retyped(planes[name], torch.uint8) for name in ("low", "high", "scales")], 1)
    raw = planes["low"].new_empty((len(planes["low"]), format.size), dtype=torch.uint8)
    for name, field in _code_fields(format).items():
        field.write(raw, _codes(planes[name], field.width))
    if not format.float_subs:
        raw[:, format.scale_start : format.scale_start + format.scale_bytes] = _retyped(planes["scales"], torch.uint8)
    if format.subs:
        format.subs.write(raw, _retyped(planes["subs"], torch.uint8))
    return raw


def decode(planes: Planes, format: Format) -> Tensor:
    """Float32 values."""
    if "raw" in planes:
        planes = from_ggml(planes["raw"], format)
    if format.lattice:
        return lattice.decode(_as_bytes(planes) | {"subs": planes["subs"]}, format.lattice)
    if format.ternary:
        return _decode_ternary(_as_bytes(planes))
    if format.low is None:
        return _retyped(planes["raw"], FLOAT_TYPES[format.name]).float()
    codes = _codes(planes["low"], format.low.width)
    if format.float_codes:
        return codes.view(torch.float8_e4m3fn).float() * planes["scales"].view(torch.float32)
    if format.high:
        codes |= _codes(planes["high"], format.high.width) << format.low.width
    levels = codes.view(torch.int8) - format.zero
    if format.table:
        # Not indexed from a table on the device: copying one there cannot be captured in a graph.
        levels = sum(((codes == code) * level for code, level in enumerate(format.table)), torch.zeros_like(levels))
    if format.float_subs:
        stored = _retyped(planes["subs"], torch.uint8)
        factors = torch.where(stored == 0x7F, 0, ((stored & 0x7F).short() << 7).view(torch.float16).float() * 128)[
            :, :, None
        ]
    elif format.exponent_scale:
        exponent = planes["scales"].int()
        factors = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).view(torch.float32)[:, None]
    else:
        factors = _retyped(planes["scales"], torch.float16).float()[:, None]
    if format.subs and not format.float_subs:
        subs = _retyped(planes["subs"], torch.int8).unflatten(1, (format.block // format.group, factors.shape[2]))
        factors = factors * subs
    values = levels.unflatten(1, (format.block // format.group, format.group)) * factors[..., :1]
    if format.has_offset:
        values += -factors[..., 1:] if format.subs else factors[..., 1:]
    return values.flatten(1)


def _as_bytes(planes: Planes) -> Planes:
    return {name: _retyped(plane, torch.uint8) for name, plane in planes.items()}


def _decode_ternary(planes: Planes) -> Tensor:
    runs = ((planes["low"][:, :32], 5), (planes["low"][:, 32:], 5), (planes["high"], 4))
    fractions = torch.cat([run * 3**digit for run, digits in runs for digit in range(digits)], 1)  # which wrap at 256
    return ((fractions.short() * 3 >> 8) - 1) * planes["scales"].view(torch.float16).float()


def encode(x: Tensor, format: Format) -> Planes:
    """Float32 values in one of the cache formats. Each step rounds as ggml's reference code does."""
    if format.low is None:
        return {"raw": x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)}
    most, offsets = 2**format.bits - 1, []
    if format.has_offset:
        offsets = [x.gather(1, x.argmin(1, keepdim=True))]
        x = x - offsets[0]
        reach, steps = x.amax(1, keepdim=True).abs(), most
    elif format.zero:
        reach, steps = x.gather(1, x.abs().argmax(1, keepdim=True)) + 0.0, -format.zero  # the sum turns -0 into 0
    else:
        reach, steps = x.abs().amax(1, keepdim=True), 127
    scale = reach / torch.full_like(reach, steps)  # on a GPU, dividing by a number multiplies by its inverse
    x = x * torch.where(scale == 0, 0.0, torch.ones_like(scale) / scale)
    if format.bits == 8:
        codes = (x.trunc() + (2 * x.frac()).trunc()).to(torch.int8).view(torch.uint8)
    else:
        codes = (x + (format.zero + 0.5)).clamp(0, most).to(torch.uint8)
    planes = {"low": _words(codes, format.low.width)}
    if format.high:
        planes["high"] = _words(codes >> format.low.width, format.high.width)
    return planes | {"scales": _retyped(torch.cat([scale, *offsets], 1).half(), _INTEGERS[format.scale_bytes])}
