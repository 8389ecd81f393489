"""Tile sizes of the matmuls, for each family of chips.

Hopper's were timed on an H100. The others fit in shared memory with no spills, by `tilewave audit`; nothing timed them.
"""

from dataclasses import dataclass, replace
from math import ceil, sqrt
from typing import NamedTuple

import torch

from tilewave.ops.linear.problem import Matmul
from tilewave.runtime.launch import LoopWork, ceil_div, power_of_two
from tilewave.runtime.tensor_spec import FP8, QTensorSpec, TensorSpec, format_name, type_name
from tilewave.runtime.tuning import tuned
from tilewave.target import Family, Target

MAX_SPLITS = 8


@dataclass(frozen=True)
class Tile:
    columns: int  # rows of the weights
    rows: int  # of x
    step: int  # inputs
    warps: int
    stages: int = 1
    resident: int = 1  # programs that a processor runs at once

    def __str__(self) -> str:
        return f"{self.columns} columns x {self.rows} rows x {self.step}, {self.warps} warps, {self.stages} stages"

    def work(self, weights: list[TensorSpec], target: Target) -> LoopWork:
        """With few rows, reading the weights takes longer than multiplying them."""
        operations = 2 * self.columns * self.rows * self.step
        size = self.columns * self.step * min(weight.value_bytes for weight in weights)
        is_read = size / target.rates.bytes > 2 * operations / target.rates.matrix
        return LoopWork(operations, size if is_read else 0, self.step // 32 if self is ROUNDED else 1)

    def count(self, problem: Matmul) -> int:
        columns = sum(ceil_div(weight.shape[0], self.columns) for weight in problem.weights)
        return columns * ceil_div(problem.rows, self.rows)

    def steps(self, problem: Matmul) -> int:
        return ceil_div(problem.inputs, self.step)


class Choice(NamedTuple):
    tile: Tile
    splits: int  # of the inputs, among programs


@dataclass(frozen=True)
class Strip:
    """How the one-row kernel covers the inputs: each thread takes a unit of 32, and a tail has a quarter as many."""

    threads: int
    tails: int
    resident: int
    rows: int = 1  # of x

    def work(self, problem: Matmul, lines: int) -> LoopWork:
        return LoopWork(bytes=lines * problem.inputs * min(weight.value_bytes for weight in problem.weights))


# Each table lists its tiles by their rows. A matmul takes the first that has enough, or else the last.
_WGMMA = (Tile(64, 16, 256, 4, 4, resident=3), Tile(64, 32, 256, 4, 4, resident=2), Tile(64, 64, 256, 4, 2, resident=2))
_WGMMA_CROWDED = Tile(64, 16, 256, 4, 3, resident=4)  # where a fourth program spares a second wave
_WGMMA_WIDE_CODES = Tile(64, 64, 128, 4, 6, resident=2)  # for weights of a byte each, where two stages are too few
# Past those, the arithmetic bounds a matmul. These have the microseconds of a step.
_WGMMA_LARGE = {
    Tile(128, 128, 128, 8, 5): 0.77,
    Tile(128, 160, 128, 8, 4): 0.93,
    Tile(128, 192, 128, 8, 4): 1.08,
    Tile(128, 224, 128, 8, 3): 1.23,
    Tile(128, 256, 128, 8, 3): 1.37,
    Tile(128, 288, 128, 8, 2): 1.6,
}
_WGMMA_BYTES = {
    Tile(64, 64, 256, 4, 6): 0.45,
    Tile(128, 64, 256, 8, 4): 0.64,
    Tile(128, 128, 128, 8, 6): 0.5,
    Tile(128, 160, 128, 8, 6): 0.6,
    Tile(128, 192, 128, 8, 5): 0.66,
    Tile(128, 224, 128, 8, 5): 0.73,
    Tile(128, 256, 128, 8, 4): 0.8,
    Tile(128, 288, 128, 8, 4): 0.9,
}
# A second set of sums leaves these room for no more rows.
_WGMMA_BYTES_BLOCKS = {Tile(128, 64, 128, 8, 8): 0.4, Tile(128, 128, 128, 8, 6): 0.6}
_GROUPED_WGMMA = (
    _WGMMA[0],
    Tile(64, 32, 256, 4, 3, resident=3),
    Tile(128, 64, 128, 4, 4, resident=2),
    Tile(128, 96, 128, 4, 3, resident=2),
    *(tile for tile in _WGMMA_LARGE if tile.rows in (128, 160, 192, 256)),
)
_NVIDIA = (Tile(64, 16, 128, 4, 3, resident=2), Tile(64, 64, 128, 4, 2, resident=2), Tile(128, 128, 64, 8, 3))
_RDNA = (Tile(64, 16, 64, 4, 2, resident=4), Tile(64, 64, 64, 4, 2, resident=2), Tile(128, 128, 32, 8, 2))
# Strix Halo has little bandwidth, so its small tiles are wider, and read x half as often.
_STRIX = (Tile(128, 16, 64, 4, 2, resident=4), Tile(128, 32, 64, 4, 2, resident=2), Tile(128, 64, 64, 8, 2), _RDNA[2])
_CDNA = (Tile(64, 16, 128, 4, resident=2), Tile(64, 64, 128, 4, resident=2), Tile(128, 128, 64, 8))
_PORTABLE: dict[Family, tuple[Tile, ...]] = {
    "hopper": (_NVIDIA[0], Tile(64, 64, 64, 4, 3, resident=4), _NVIDIA[2]),
    "blackwell": _NVIDIA,
    "ampere": _NVIDIA,
    "geforce": _NVIDIA,
    "rdna3": _RDNA,
    "rdna3.5": _STRIX,
    "rdna4": _RDNA,
    "cdna4": tuple(replace(tile, stages=2) for tile in _CDNA),
    "cdna": _CDNA,
    "cdna1": _CDNA,
}
ROUNDED = Tile(128, 128, 64, 8)
_FLOAT32 = Tile(32, 32, 32, 4, resident=2)

# From this many rows, the portable back end unpacks the weights for the vendor's matmul. That moves about eight times
# their bytes, which chips with little bandwidth cannot afford.
UNPACK_ROWS = dict.fromkeys(["hopper", "blackwell", "ampere", "cdna1", "cdna", "cdna4"], 129)
ROUNDED_ROWS = 64  # past these the arithmetic bounds a matmul, and so 8-bit activations pay
FP8_ROWS = 32  # the same for Hopper's FP8, where it pays sooner that x is half as long
ROTATED_ROWS, _ROTATED_INPUTS = 1100, 1024
_ROTATED_BYTES = 480 * 2**20  # of scratch, which is enough for a layer of a 70B model
SKINNY_ROWS_BESIDE_WGMMA = 8
GEMV_ROWS_ON_AMD = 4  # for which dot products take about half the instructions of decoding for a matrix instruction
PLAIN_ROWS = 16  # past these, weights that are all plain go to the vendor's matmul


def rounds(problem: Matmul) -> bool:
    return problem.rounds is True and problem.rows > ROUNDED_ROWS


def rotates(problem: Matmul) -> bool:
    """Whether Hopper's 8-bit integers save more time than it takes to make both operands, which goes by their sizes.

    A matmul with more inputs than outputs, such as the down projection, gains least and adds the most error.
    """
    rows, columns, inputs = problem.rows, problem.columns, problem.inputs
    if inputs > columns and problem.rounds is not True:
        return False
    pays = rows * columns >= ROTATED_ROWS * (rows + columns) and inputs >= _ROTATED_INPUTS
    in_float16 = not _any_format(problem.weights, "exponent_scale")  # which the weights pass through
    return pays and in_float16 and columns * inputs <= _ROTATED_BYTES


def portable(problem: Matmul, target: Target, rounding: str) -> Choice:
    if rounding:
        tile = ROUNDED
    else:
        tile = _FLOAT32 if problem.x.dtype.itemsize == 4 else _by_rows(_PORTABLE[target.family], problem.rows)
        tile = _for_weights("linear", tile, problem.weights, problem.x.dtype, target)
    return _filling(problem, tile, target.processors * tile.resident)


def grouped(weight: TensorSpec, dtype: torch.dtype, average: float, rows: int, target: Target) -> Tile:
    """For experts that get that many rows on average. It has `rows`, if that is a power of two."""
    table = (_FLOAT32,) if dtype.itemsize == 4 else _PORTABLE[target.family]
    tile = _for_experts(table, average, rows if rows.bit_count() == 1 else 0)
    return _for_weights("experts", tile, [weight], dtype, target)


def grouped_wgmma(weight: TensorSpec, average: float, rows: int) -> Tile:
    tile = _for_experts(_GROUPED_WGMMA, average, rows)
    if tile.rows == 96 and not (_is_lightest([weight]) or (_is_triton_3_6() and not _any_format([weight], "lattice"))):
        return replace(tile, warps=8, resident=1)  # which is a quarter slower, but has the registers
    return _WGMMA_CROWDED if tile == _WGMMA[0] and _is_narrow([weight]) else tile


def _is_narrow(weights: list[TensorSpec]) -> bool:
    """Whether all have under five bits a value, and so need few registers."""
    return all(weight.value_bytes < 5 / 8 for weight in weights) and not _any_format(weights, "lattice")


def _is_lightest(weights: list[TensorSpec]) -> bool:
    """Whether a kernel for these weights needs the fewest registers."""
    return len(weights) == 1 and _is_narrow(weights) and not _any_format(weights, "table")


def _is_triton_3_6() -> bool:
    """Later ones need a few more registers. The cases import this module where there may be no Triton."""
    from tilewave.runtime.compat.compiler import VERSION

    return VERSION.startswith("3.6.")


def _any_format(weights: list[TensorSpec], trait: str) -> bool:
    return any(isinstance(weight, QTensorSpec) and getattr(weight.format, trait) for weight in weights)


def _for_experts(table: tuple[Tile, ...], average: float, rows: int) -> Tile:
    """Unpacking the weights costs more than multiplying, so most experts should fit in one tile."""
    tile = _by_rows(table, rows or ceil(average + 0.6 * sqrt(average)))
    return replace(tile, rows=rows or tile.rows)


def _for_weights(op: str, tile: Tile, weights: list[TensorSpec], dtype: torch.dtype, target: Target) -> Tile:
    looks_up = _any_format(weights, "lattice")
    if looks_up and not target.is_amd:  # the lookups of a longer step would spill
        longest = 32 if target.family == "geforce" and tile.rows > 64 else 64
        tile = replace(tile, step=min(tile.step, longest))
    is_fp8 = _any_format(weights, "float_codes") or any(weight.dtype == FP8 for weight in weights)
    if target.is_amd and (looks_up or is_fp8):
        tile = replace(tile, stages=1)  # a pipelined loop would decode them again in every wave
    formats = "+".join(dict.fromkeys(map(format_name, weights)))
    return replace(tuned(target, f"{op} {formats} {type_name(dtype)} {tile.rows} rows", tile), rows=tile.rows)


def wgmma(problem: Matmul, target: Target, in_bytes: bool) -> Choice:
    if problem.rows <= _WGMMA[-1].rows and not in_bytes:
        tile = _by_rows(_WGMMA, problem.rows)
        if tile is _WGMMA[-1] and all(weight.value_bytes >= 1 for weight in problem.weights):
            tile = _WGMMA_WIDE_CODES
        is_narrow = len(problem.weights) == 1 and _is_narrow(problem.weights)
        if tile is _WGMMA[0] and is_narrow and 3 < tile.count(problem) / target.processors <= 4:
            tile = _WGMMA_CROWDED
        return _filling(problem, tile, target.processors * (tile.resident if problem.inputs > 8192 else 2))

    table = _WGMMA_LARGE
    if in_bytes:
        by_row = all(isinstance(weight, QTensorSpec) and weight.format.row_scale for weight in problem.weights)
        table = _WGMMA_BYTES if by_row else _WGMMA_BYTES_BLOCKS

    def microseconds(choice: Choice) -> float:
        tile, splits = choice
        waves = ceil_div(tile.count(problem) * splits, target.processors)
        # In 8 bits, splits gain less than their steps suggest, since reading the weights soon bounds them.
        finishing = (5.5 if in_bytes else 2) + splits * problem.rows * problem.columns / 3e5 if splits > 1 else 0
        return waves * (4 + table[tile] * ceil_div(tile.steps(problem), splits)) + finishing

    usable = (tile for tile in table if tile.rows > 64 or problem.rows <= 2 * tile.rows)  # more would be bound by L2
    return min(
        (_split(problem, tile, count) for tile in usable for count in range(1, MAX_SPLITS + 1)), key=microseconds
    )


def skinny(problem: Matmul, target: Target) -> Tile | None:
    """None past 16 rows. The fewer the tiles, the more warps share each one, so that a processor has 16."""
    if problem.rows > 16:
        return None
    each = ceil_div(problem.columns, 32 * target.processors)
    rows, is_hopper = 8 if problem.rows <= 8 else 16, target.family == "hopper"
    resident_warps = 16
    has_blocks = any(format_name(weight) == "f8_block" for weight in problem.weights)
    if is_hopper and rows == 8 and not has_blocks:
        warps = 16 if each == 1 and problem.inputs >= 2048 else 8 if each <= 2 else 4 if each <= 4 else 2
    elif is_hopper and each > 1 and interleaves(problem) and _is_lightest(problem.weights) and _is_triton_3_6():
        warps = 8 if each == 2 else 4 if each <= 4 else 2
    else:  # these need more registers, and so leave room for fewer warps
        warps = 8 if each == 1 else 4 if each <= 3 else 2
        resident_warps = 8 if rows == 16 and (has_blocks or target.capability >= 100) else 12
    return Tile(32, rows, 128 * warps, warps, resident=resident_warps // warps)


def interleaves(problem: Matmul) -> bool:
    """Whether the norm reorders x for `skinny_gemm`. Past eight rows, loading x bounds that kernel.

    With no norm, one more launch would cost as much as it saves.
    """
    return problem.norm is not None and problem.rows > 8


def strip(
    inputs: int, weights: list[TensorSpec], target: Target, *, is_lean: bool = False, rows: int = 1
) -> Strip | None:
    """None if the inputs are too many to stay in registers. The wider the codes, the fewer tails fit beside them.

    A call `is_lean` if it has no norm, whose gains need registers too.
    """
    units, bits = inputs // 32, max(8 * weight.value_bytes for weight in weights)
    is_ternary = _any_format(weights, "ternary")  # whose codes are a byte each once they are loaded
    is_wide = bits > 7 or is_ternary or _any_format(weights, "table")
    most_tails = 0 if is_wide or rows > 1 else 2 if is_lean and _is_narrow(weights) else 1
    for threads in (target.wave_size << shift for shift in range((512 // target.wave_size).bit_length())):
        tails = ceil_div(max(units - threads, 0), threads // 4)
        if tails <= (most_tails if threads <= 128 else is_lean and threads == 512):
            resident_threads = (
                256 if is_ternary and target.family in ("ampere", "blackwell") else 384 if tails or is_ternary else 512
            )
            return Strip(threads, tails, max(resident_threads // threads, 1), rows)
    return None


def mixing_strip(inputs: int, target: Target) -> Strip | None:
    """It has no tails, since each piece would need its own expert's addresses."""
    threads = max(power_of_two(inputs // 32), target.wave_size)
    return Strip(threads, 0, 512 // threads) if threads <= 512 else None


def _by_rows(table: tuple[Tile, ...], rows: int) -> Tile:
    return next((tile for tile in table if tile.rows >= rows), table[-1])


def _filling(problem: Matmul, tile: Tile, programs: int) -> Choice:
    """Where outputs are few, the inputs are split until there are about that many programs."""
    return _split(problem, tile, min(programs // max(tile.count(problem), 1), MAX_SPLITS))


def _split(problem: Matmul, tile: Tile, most: int) -> Choice:
    """No split is left without a step."""
    steps = tile.steps(problem)
    return Choice(tile, ceil_div(steps, ceil_div(steps, max(most, 1))))
