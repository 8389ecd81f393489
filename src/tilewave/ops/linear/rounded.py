"""The matmul of many rows on 8-bit matrix instructions, for NVIDIA and RDNA4. It is in Gluon, and x is `Rounded`.

In a step each thread turns one unit of the weights into bytes, and puts it into shared memory with one unit of x. Each
unit is then one matrix instruction, whose products get both scales. Meanwhile the next step's units are on their way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.dequantize import SIGNS, Planes, decode_factors
from tilewave.kernels.numbers import ROUNDER
from tilewave.kernels.overlap import pdl_wait
from tilewave.kernels.pairs import bytes_of
from tilewave.ops.linear.by_thread import load_unit, load_words, threads
from tilewave.ops.linear.dot_products import quad_levels
from tilewave.ops.linear.epilogue import Matrix, Output
from tilewave.ops.linear.gemm import Work, find_steps, find_tile, weight_rows
from tilewave.ops.linear.prologue import Rounded
from tilewave.ops.linear.tile_epilogue import Place, finish_tile
from tilewave.runtime.compat.gluon import reinterpret
from tilewave.runtime.compat.language import is_amd, is_nvidia
from tilewave.runtime.compat.matrix import multiply_add, sums_layout

UNITS = gl.constexpr(2)  # of a step
ROUNDER_BITS = gl.constexpr(0x4B400000)
CODES, SCALES = (
    gl.constexpr(gl.SwizzledSharedLayout(16, 4, 2, [1, 0])),
    gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0])),
)


@gluon.jit
def _rescaled(quad: gl.tensor, gain: gl.tensor, start: gl.tensor) -> gl.tensor:
    """Each unsigned byte times `gain`, plus `start`, over 256. Two at a time have 16 bits each."""
    even, odd = (quad & 0x00FF00FF) * gain + start, (quad >> 8 & 0x00FF00FF) * gain + start
    return (even >> 8 & 0x00FF00FF | odd & ~0x00FF00FF) ^ SIGNS


@gluon.jit
def _whole(values: gl.tensor) -> gl.tensor:
    return (values + ROUNDER).to(gl.int32, bitcast=True) - ROUNDER_BITS


@gluon.jit
def _in_bytes(planes: Planes, loaded: gl.tuple) -> gl.tuple:
    """A unit's quads of signed bytes, and their scale."""
    scales, offsets = decode_factors(planes, loaded[2])
    quads = ()  # type: gl.tuple
    if not planes.has_offset and len(scales) == 1:
        for index in gl.static_range(8):
            quad = quad_levels(planes, loaded, None, index, is_nvidia())
            if planes.zero != 0:  # with the top bit set, no byte borrows from the next
                quad = ((quad | SIGNS) - planes.zero * 0x01010101) ^ SIGNS
            quads = quads + (quad,)
        return quads, scales[0]
    else:  # an instruction has no place for an offset or a second scale, so the values are rounded to 255 steps
        FLIP: gl.constexpr = SIGNS if planes.table != 0 else 0
        ZERO: gl.constexpr = 128 if planes.table != 0 else planes.zero
        peak = gl.zeros_like(scales[0])
        for group in gl.static_range(len(scales)):
            middle = offsets[group] + planes.reach * scales[group] if planes.has_offset else peak * 0
            peak = gl.maximum(peak, gl.abs(scales[group]) * planes.reach + gl.abs(middle))
        inverse = gl.where(peak > 1e-35, 127 * 256 / peak, 0.0)
        for group in gl.static_range(len(scales)):
            gain = _whole(scales[group] * inverse)
            start = (128 * 256 + 128) - ZERO * gain + (_whole(offsets[group] * inverse) if planes.has_offset else 0)
            for index in gl.static_range(group * 8 // len(scales), (group + 1) * 8 // len(scales)):
                quad = quad_levels(planes, loaded, None, index, is_nvidia()) ^ FLIP
                quads = quads + (_rescaled(quad, gain, start * 0x10001),)
        return quads, peak / 127


@gluon.jit
def _by_unit(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """From [threads, WIDTH] to [units x lines, WIDTH]."""
    by_eight = values.reshape(values.shape[0] // (8 * UNITS), UNITS, 8, WIDTH)
    return by_eight.permute(1, 0, 2, 3).reshape(values.shape[0], WIDTH)


@gluon.jit
def _share(
    quads: gl.tuple, scale: gl.tensor, codes: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor
) -> None:
    even = gl.join(gl.join(quads[0], quads[4]), gl.join(quads[2], quads[6]))
    odd = gl.join(gl.join(quads[1], quads[5]), gl.join(quads[3], quads[7]))
    reinterpret(codes, [scale.shape[0], 32], CODES).store(
        _by_unit(bytes_of(gl.join(even, odd)), 32).to(codes.dtype, bitcast=True)
    )
    reinterpret(scales, [scale.shape[0]], SCALES).store(_by_unit(scale, 1).reshape(scale.shape[0]))


@gluon.jit
def _load_x(x: Rounded, row: gl.tensor, unit: gl.tensor, units: gl.tensor) -> gl.tuple:
    starts = x.codes.to(gl.pointer_type(gl.int32)) + (row.to(gl.int64) * units + unit) * 8
    scale = gl.load(x.scales + (0 if x.fp8 else unit.to(gl.int64) * x.rows) + row)
    return load_words(starts, None, 8, False), scale


@gluon.jit
def multiply_tile(
    matrix: Matrix,
    planes: Planes,
    stack: gl.tuple,
    x: Rounded,
    row: gl.tensor,
    work: Work,
    output: Output,
    place: Place,
) -> None:
    """`stack` is the matrix's place in the planes, and `row` that of x for each of `thread_lines`."""
    SIZE: gl.constexpr = work.columns
    dtype: gl.constexpr = gl.float8e4nv if x.fp8 else gl.int8
    layout: gl.constexpr = sums_layout(2, gl.num_warps() // 2, is_amd())
    codes = gl.allocate_shared_memory(dtype, [UNITS, SIZE, 32], CODES)
    x_codes = gl.allocate_shared_memory(dtype, [UNITS, SIZE, 32], CODES)
    scales = gl.allocate_shared_memory(gl.float32, [UNITS, SIZE], SCALES)
    x_scales = gl.allocate_shared_memory(gl.float32, [UNITS, SIZE], SCALES)

    weight_place = stack + (weight_rows(matrix, work, output, place.tile, thread_lines()),)
    first, end = find_steps(work)
    unit = first * UNITS + threads() // 8 % UNITS
    loaded = load_unit(planes, weight_place, gl.minimum(unit, work.units - 1), unit >= 0, False)
    x_loaded = _load_x(x, row, gl.minimum(unit, work.units - 1), work.units)
    sums = gl.zeros([SIZE, SIZE], gl.float32, layout)
    for _ in range(first, end):
        quads, scale = _in_bytes(planes, loaded)
        _share(quads, gl.where(unit < work.units, scale, 0.0), codes, scales)
        _share(x_loaded[0], x_loaded[1], x_codes, x_scales)
        unit += UNITS
        loaded = load_unit(planes, weight_place, gl.minimum(unit, work.units - 1), threads() >= 0, False)
        x_loaded = _load_x(x, row, gl.minimum(unit, work.units - 1), work.units)
        # No launch has a third axis. Its index keeps this a loop, or both units' products would fill the registers.
        for index in range(UNITS + gl.program_id(2)):
            a = codes.index(index).load(gl.DotOperandLayout(0, layout, 8 if is_amd() else 4))
            b = x_codes.index(index).permute((1, 0)).load(gl.DotOperandLayout(1, layout, 8 if is_amd() else 4))
            gains = scales.index(index).load(gl.SliceLayout(1, layout))[:, None]
            if x.fp8:
                products = multiply_add(a, b, gl.zeros_like(sums)) * gains
            else:
                biased = multiply_add(a, b, gl.full([SIZE, SIZE], ROUNDER_BITS, gl.int32, layout))
                products = gl.fma(biased.to(gl.float32, bitcast=True), gains, gains * -ROUNDER)
            sums += products * x_scales.index(index).load(gl.SliceLayout(0, layout))[None, :]
    finish_tile(matrix, work, output, place, sums)


@gluon.jit
def thread_lines() -> gl.tensor:
    """Eight threads take one unit of eight lines, so that their stores fall in different banks."""
    return threads() // (8 * UNITS) * 8 + threads() % 8


@gluon.jit
def rounded_gemm(matrices: gl.tuple, x: Rounded, work: Work, output: Output, USE_PDL: gl.constexpr) -> None:
    pdl_wait(USE_PDL)
    first_row, tile = find_tile(work, output)
    row = gl.minimum(first_row + thread_lines(), output.rows - 1)
    for index in gl.static_range(len(matrices)):
        tiles = gl.cdiv(matrices[index].columns, work.columns)
        if (tile >= 0) & (tile < tiles):
            multiply_tile(
                matrices[index], matrices[index].planes, (), x, row, work, output, Place(first_row, tile, 0, None, None)
            )
        tile -= tiles
