"""Device functions that decode every quantized format. `formats/codec.py` describes the planes.

They count in units of 32 values, whatever the format's own block is.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.formats.lattice import grid
from tilewave.formats.table import FP4_DOUBLED
from tilewave.kernels.addressing import Rows, row_start, rows
from tilewave.kernels.numbers import INTERPRETED
from tilewave.runtime.compat.language import is_amd, is_nvidia
from tilewave.runtime.tensor_spec import ConstantSpec, QTensorSpec, TensorSpec

SIGNS = tl.constexpr(0x80808080 - 2**32)  # of four bytes


class Planes(NamedTuple):
    """A plane that the format lacks repeats `low`, and is never read."""

    low: Rows
    high: Rows
    scales: Rows
    subs: Rows
    low_bits: tl.constexpr
    high_bits: tl.constexpr
    zero: tl.constexpr
    table: tl.constexpr  # the levels of 16 codes as one integer, a byte each; or 0
    has_offset: tl.constexpr
    exponent_scale: tl.constexpr
    units: tl.constexpr  # in a block
    groups: tl.constexpr  # in a unit, each with its own sub-scale; 0 if the format has none
    float_subs: tl.constexpr
    ternary: tl.constexpr
    fp4: tl.constexpr  # whether the table is FP4's, doubled
    float_codes: tl.constexpr
    row_scale: tl.constexpr
    reach: tl.constexpr  # how far a level lies from 0 at most, or from the middle code if there is an offset
    grid: tl.tensor  # the rest is for lattices; this repeats `low` in other formats
    entry: tl.constexpr  # 0 in other formats
    own_bits: tl.constexpr
    shared_bits: tl.constexpr
    sub_bits: tl.constexpr
    gain: tl.constexpr
    odd: tl.constexpr


def stored(buffer: TensorSpec) -> Any:
    """Describe a buffer of either kind to a kernel: as Planes, or as Rows."""
    if not isinstance(buffer, QTensorSpec):
        return rows(buffer)
    format, planes, lattice = buffer.format, buffer.planes, buffer.format.lattice
    constants = {
        "low_bits": format.low_bits,
        "high_bits": format.high_bits,
        "zero": format.zero,
        "table": sum((level & 255) << 8 * code for code, level in enumerate((lattice or format).table)),
        "has_offset": format.has_offset,
        "exponent_scale": format.exponent_scale,
        "units": format.block // 32,
        "groups": 32 // format.group if format.sub_bytes else 0,
        "float_subs": format.float_subs,
        "ternary": format.ternary,
        "fp4": format.table == FP4_DOUBLED,
        "float_codes": format.float_codes,
        "reach": max(map(abs, lattice.levels if lattice else format.table), default=2 ** max(format.bits - 1, 0)),
        "row_scale": format.row_scale,
        **{name: getattr(lattice, name, 0) for name in ("entry", "own_bits", "shared_bits", "sub_bits", "gain", "odd")},
    }
    return Planes(
        **{name: rows(planes.get(name, planes["low"])) for name in ("low", "high", "scales", "subs")},
        grid=ConstantSpec("grid", (1,), (1,), torch.int32, on_device=partial(grid, lattice))
        if lattice
        else planes["low"],
        **{name: tl.constexpr(value) for name, value in constants.items()},
    )


@triton.constexpr_function
def all_ones(bits: int) -> int:
    return (1 << bits) - 1


@triton.constexpr_function
def table_word(table: int, index: int) -> int:
    """Four levels of a table, as a signed 32-bit number."""
    return (((table >> 32 * index) + 2**31) & 0xFFFFFFFF) - 2**31


@triton.jit
def _look_up(planes: Planes, codes: tl.tensor) -> tl.tensor:
    first = tl.where((codes & 4) == 0, table_word(planes.table, 0), table_word(planes.table, 1))
    second = tl.where((codes & 4) == 0, table_word(planes.table, 2), table_word(planes.table, 3))
    return (tl.where(codes < 8, first, second) << (24 - 8 * (codes & 3))) >> 24


@triton.jit
def permute_bytes(a: tl.tensor, b: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """NVIDIA only: each of the selector's four low nibbles picks one of the eight bytes of `a` and `b`."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, selector], tl.int32, True, 1)


@triton.jit
def _table_register(planes: Planes, INDEX: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    """Four levels. No launch has a third axis; adding its index keeps ptxas from loading the constant at each use."""
    return (table_word(planes.table, INDEX) ^ FLIP) + tl.program_id(2)


@triton.jit
def _look_up_nibbles(planes: Planes, low_bits: tl.tensor, choice: tl.tensor, FLIP: tl.constexpr) -> tl.tensor:
    first = permute_bytes(_table_register(planes, 0, FLIP), _table_register(planes, 1, FLIP), low_bits)
    second = permute_bytes(_table_register(planes, 2, FLIP), _table_register(planes, 3, FLIP), low_bits)
    return permute_bytes(first, second, choice)


@triton.jit
def look_up_word(planes: Planes, word: tl.tensor, FLIP: tl.constexpr) -> tl.tuple:
    """NVIDIA only: the levels of a word's two quads of 4-bit codes, as signed bytes with the bits of FLIP flipped."""
    low_bits, choice = word & 0x77777777, ((word >> 1) & 0x44444444) | 0x32103210
    lower = _look_up_nibbles(planes, low_bits, choice, FLIP)
    upper = _look_up_nibbles(planes, low_bits >> 16, choice >> 16, FLIP)
    return permute_bytes(lower, upper, 0x6420), permute_bytes(lower, upper, 0x7531)


@tl.core.extern
def amd_permute(high: tl.tensor, low: tl.tensor, selector: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """Each of the selector's bytes picks one of the eight bytes of `low` and `high`."""
    symbols = {(tl.int32, tl.int32, tl.int32): ("llvm.amdgcn.perm", tl.int32)}
    return tl.core.extern_elementwise("", "", [high, low, selector], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def look_up_quads(planes: Planes, quads: tl.tensor) -> tl.tensor:
    """The levels of codes that take a byte each, as signed bytes."""
    if is_amd():
        low_bits = quads & 0x07070707
        first = amd_permute(table_word(planes.table, 1), table_word(planes.table, 0), low_bits)
        second = amd_permute(table_word(planes.table, 3), table_word(planes.table, 2), low_bits)
        return amd_permute(second, first, ((quads >> 1) & 0x04040404) | 0x03020100)
    elif is_nvidia():
        nibbles = permute_bytes(quads | (quads >> 4), 0, 0x4420)
        return _look_up_nibbles(planes, nibbles & 0x7777, ((nibbles >> 1) & 0x4444) | 0x3210, 0)
    else:
        levels = tl.zeros_like(quads)
        for byte in tl.static_range(4):
            levels |= (_look_up(planes, (quads >> 8 * byte) & 15) & 255) << 8 * byte
        return levels


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def scale_index(planes: Planes, units: tl.tensor) -> tl.tensor:
    return units * 0 if planes.row_scale else units // planes.units


@triton.jit
def load_factors(planes: Planes, place: tl.tuple, units: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The stored scales and sub-scales of rows [R] and units [1 or R, U], for `decode_factors`."""
    word = tl.load(row_start(planes.scales, place)[:, None] + scale_index(planes, units), mask, 0)
    if planes.groups == 0:
        return word, word
    else:
        return word, tl.load(row_start(planes.subs, place)[:, None] + units, mask, 0)


@triton.jit
def decode_factors(planes: Planes, loaded: tl.tuple) -> tl.tuple:
    """The float32 scales and offsets: each a tuple with one tensor for each group of a unit."""
    word, subs = loaded[0].to(tl.int32), loaded[1].to(tl.int32)
    if planes.exponent_scale:
        scale = tl.where(word < 2, (word + 1) << 21, (word - 1) << 23).to(tl.float32, bitcast=True)
    elif planes.float_codes:
        scale = word.to(tl.float32, bitcast=True)
    else:
        scale = _half(word)
    offset = _half(word >> 16)
    if planes.groups == 0:
        return (scale,), (offset,)
    else:
        scales, offsets = (), ()
        for group in tl.static_range(planes.groups):
            sub_scale = subs >> (group * (16 if planes.has_offset else 8))
            if planes.entry > 0:
                code = subs >> (32 // planes.entry * planes.own_bits + planes.shared_bits + group * planes.sub_bits)
                factor = scale * ((code & all_ones(planes.sub_bits)).to(tl.float32) * (2 * planes.gain) + planes.gain)
            elif planes.float_subs:
                factor = tl.where((sub_scale & 255) == 0x7F, 0.0, _half((sub_scale & 0x7F) << 7) * 128)
            else:
                factor = scale * sub_scale.to(tl.int8).to(tl.float32)
            scales = scales + (factor,)  # type: ignore[assignment]
            offsets = offsets + (-offset * ((sub_scale >> 8) & 255).to(tl.float32),)  # type: ignore[assignment]
        return scales, offsets


@triton.jit
def share_grid(planes: Planes, THREADS: tl.constexpr) -> tl.tensor:
    """NVIDIA only: copy the grid to shared memory, where lookups are faster than in L1, and give its address."""
    ENTRIES: tl.constexpr = 256 << (planes.own_bits + planes.shared_bits)
    start = tl.inline_asm_elementwise(_shared_words(ENTRIES), "=r", [], tl.int32, False, 1)
    for first in tl.static_range(0, ENTRIES, THREADS):
        entry = (first + tl.arange(0, THREADS)) % ENTRIES
        operands = [start + 4 * entry, tl.load(planes.grid + entry)]
        tl.inline_asm_elementwise("st.shared.b32 [$1], $2; // $0", "=r,r,r", operands, tl.int32, False, 1)
    # The address comes out of the barrier, so that no lookup can be moved above it.
    return tl.inline_asm_elementwise("bar.sync 0; mov.b32 $0, $1;", "=r,r", [start], tl.int32, False, 1)


@triton.constexpr_function
def _shared_words(count: int) -> str:
    return f"{{.shared .b32 words[{count}]; mov.u32 $0, words;}}"


@triton.jit
def _grid_index(
    planes: Planes, indices: tl.tensor, subs: tl.tensor, entry: tl.tensor, PERMUTES: tl.constexpr
) -> tl.tensor:
    if PERMUTES and planes.own_bits == 1:  # four entries' ninth bits are spread at once, a byte each
        ninth = ((subs >> entry // 4 * 4 & 15) * 0x00204081) & 0x01010101
        index = permute_bytes(indices, ninth, 0xCC40 + entry % 4 * 0x11)
    else:
        index = (indices >> entry % 4 * 8) & 255
        if planes.own_bits > 0:
            index |= ((subs >> entry * planes.own_bits) & all_ones(planes.own_bits)) << 8
    if planes.shared_bits > 0:
        shared = (subs >> planes.own_bits * 32 // planes.entry) & all_ones(planes.shared_bits)
        index |= shared << (planes.own_bits + 8)
    return index


@triton.jit
def lattice_quad(
    planes: Planes,
    indices: tl.tensor,
    signs: tl.tensor,
    subs: tl.tensor,
    quad: tl.tensor,
    NVIDIA: tl.constexpr,
    shared_grid: tl.tensor = None,
) -> tl.tensor:
    """The signed levels of a unit's values from 4 * quad on, a byte each. `indices` is the word with their entry's."""
    QUADS: tl.constexpr = planes.entry // 4  # in an entry
    PERMUTES: tl.constexpr = NVIDIA and not INTERPRETED
    entry = quad // QUADS
    index = _grid_index(planes, indices, subs, entry, PERMUTES)
    if shared_grid is None:
        stored = tl.load(planes.grid + index)
    else:
        address = shared_grid + 4 * index
        stored = tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, True, 1)
    if QUADS == 1 and planes.odd and PERMUTES:  # this selector fills each byte with its highest bit
        return stored ^ (permute_bytes(signs << (7 - quad), 0, 0xBA98) & ~0x01010101)
    elif QUADS == 1:
        negative = (signs >> quad) & 0x01010101
        # No level is 0, so adding 1 carries into no other byte. For an odd level it only keeps the lowest bit.
        return stored ^ (negative * 254) if planes.odd else (stored ^ (negative * 255)) + negative
    else:
        if planes.high_bits > 0:
            stored |= (signs >> entry << 2) & 0x44444444
        ranks = stored >> (quad - 2 * entry) * 16
        if PERMUTES:
            return permute_bytes(_table_register(planes, 0, 0), _table_register(planes, 1, 0), ranks)
        else:
            spread = (ranks & 0xFF) | ((ranks & 0xFF00) << 8)
            return look_up_quads(planes, (spread | (spread << 4)) & 0x07070707)


@triton.jit
def ternary_word(unit: tl.tensor, quad: tl.tensor) -> tl.tensor:
    """The word of `low` that has a unit's values from 4 * quad on. A block's last 16 are in `high` instead."""
    return unit // 8 * 12 + tl.where(unit % 8 < 5, quad, 8 + quad % 4)


@triton.jit
def ternary_quad(low: tl.tensor, high: tl.tensor, unit: tl.tensor, quad: tl.tensor) -> tl.tensor:
    """Their codes, a byte each."""
    digit = tl.where(unit % 8 < 5, unit % 8, unit % 8 * 2 - 10 + quad // 4)
    word, digit = tl.where(digit == 5, high, low), tl.where(digit == 5, quad % 4, digit)
    power = tl.where(digit == 4, 81, (0x1B090301 >> digit % 4 * 8) & 255)
    even = ((word & 0x00FF00FF) * power & 0x00FF00FF) * 3
    odd = (((word >> 8) & 0x00FF00FF) * power & 0x00FF00FF) * 3
    return ((even >> 8) & 0x00030003) | (odd & 0x03000300)
