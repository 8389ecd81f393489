"""The kernel. One warp copies codes and x with TMA. The others decode each 64 inputs while the last 64 multiply."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from tilewave.kernels.dequantize import Planes, load_factors
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.linear.epilogue import Matrix, Output, load_bias
from tilewave.ops.linear.gemm import (
    Work,
    apply_gate,
    find_steps,
    find_tile,
    half_starts,
    store_part,
    store_tile,
    weight_rows,
)
from tilewave.ops.linear.hopper.decoding import by_line, cut, decode_chunk, in_line_order, read_words, round_factors
from tilewave.runtime.compat.gluon import tma_load

CHUNK = gl.constexpr(64)  # inputs in one wgmma call, and in a block of swizzled shared memory
COPIER_REGISTERS = gl.constexpr(24)


class Stages(NamedTuple):
    """A ring in shared memory."""

    x: gl.shared_memory_descriptor  # [stages x chunks, rows, CHUNK]
    codes: gl.tuple  # for the low plane, and the high one if there is one: [stages x 2 halves, lines / 2, words]
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Sources(NamedTuple):
    x: tma.tensor_descriptor
    low: tma.tensor_descriptor
    high: tma.tensor_descriptor  # or None


class Place(NamedTuple):
    """Of a program's tile."""

    first_row: gl.tensor
    tile: gl.tensor  # among those of the matrix's columns
    first_line: gl.tensor  # the matrix's first row in the sources
    order: gl.tensor  # None, or the output's row for each row of x, which is negative if it has none


@gluon.constexpr_function
def _in_vectors(width: int, warps: int) -> gl.BlockedLayout:
    """Of [rows, width], with neighbouring lanes on neighbouring runs of eight."""
    across = min(width // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def _ring(source: tma.tensor_descriptor, BOXES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [BOXES, source.block_shape[0], source.block_shape[1]], source.layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), 1)
    return barriers


@gluon.jit
def _copy_codes(
    sources: gl.tuple, stages: Stages, starts: gl.tuple, work: Work, stage: gl.tensor, step: gl.tensor
) -> None:
    HIGH_WORDS: gl.constexpr = stages.codes[len(sources) - 1].shape[2] * (len(sources) - 1)
    mbarrier.expect(
        stages.full.index(stage), 4 * work.columns * (stages.codes[0].shape[2] + HIGH_WORDS) + 2 * work.rows * work.step
    )
    for plane in gl.static_range(len(sources)):
        for half in gl.static_range(2):
            place = [starts[half], step * stages.codes[plane].shape[2]]
            tma_load(sources[plane], place, stages.full.index(stage), stages.codes[plane].index(2 * stage + half))


@gluon.jit
def _copy_x(
    x: tma.tensor_descriptor, stages: Stages, first_row: gl.tensor, work: Work, stage: gl.tensor, step: gl.tensor
) -> None:
    CHUNKS: gl.constexpr = work.step // CHUNK
    for chunk in gl.static_range(CHUNKS):
        place = [first_row, (step * CHUNKS + chunk) * CHUNK]
        tma_load(x, place, stages.full.index(stage), stages.x.index(stage * CHUNKS + chunk))


@gluon.jit
def _copy(
    sources: gl.tuple, x: tma.tensor_descriptor, stages: Stages, work: Work, starts: gl.tuple, first_row: gl.tensor
) -> None:
    STAGES: gl.constexpr = stages.full.shape[0]
    first, end = find_steps(work)
    # The weights are on their way while the kernel before this one is still making x.
    for stage in range(gl.minimum(end - first, STAGES)):
        _copy_codes(sources, stages, starts, work, stage, first + stage)
    pdl_wait(True)
    for done in range(end - first):
        if done >= STAGES:
            mbarrier.wait(stages.empty.index(done % STAGES), (done // STAGES - 1) & 1)
            _copy_codes(sources, stages, starts, work, done % STAGES, first + done)
        _copy_x(x, stages, first_row, work, done % STAGES, first + done)


@gluon.jit
def _load_factors(planes: Planes, thread_rows: gl.tensor, lane: gl.tensor, work: Work, step: gl.tensor) -> gl.tuple:
    loaded = ()
    for four in gl.static_range(work.step // 128):
        units = step * (work.step // 32) + 4 * four + lane
        loaded = loaded + (load_factors(planes, (thread_rows,), units, units < work.units),)  # type: ignore[assignment]
    return loaded


@gluon.jit
def _store(matrix: Matrix, work: Work, output: Output, place: Place, sums: gl.tensor, PART: gl.constexpr) -> None:
    """Turn [columns, rows] round through shared memory, a piece at a time, so that the stores are whole vectors."""
    ROWS: gl.constexpr = min(sums.shape[1], 1024 * gl.num_warps() // sums.shape[0])
    layout: gl.constexpr = _in_vectors(sums.shape[0], gl.num_warps())
    columns = place.tile * sums.shape[0] + gl.arange(0, sums.shape[0], gl.SliceLayout(0, layout))
    pieces = cut(sums, ROWS)
    for index in gl.static_range(len(pieces)):
        values = gl.convert_layout(pieces[index].permute(1, 0), layout)
        rows = place.first_row + index * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        if place.order is not None:
            rows = gl.load(place.order + rows)
            rows = gl.where(rows < 0, output.rows, rows)
        if PART and work.deferred != 0:
            store_part(matrix, work, output, rows, columns, values)
        else:
            store_tile(matrix, output, rows, columns, values)


@gluon.jit
def _multiply(
    matrix: Matrix, planes: Planes, stages: Stages, work: Work, output: Output, tile: gl.tensor, first_line: gl.tensor
) -> gl.tuple:
    STAGES: gl.constexpr = stages.full.shape[0]
    CHUNKS: gl.constexpr = work.step // CHUNK
    dtype: gl.constexpr = stages.x.dtype
    summed: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, work.rows, 16])
    left: gl.constexpr = gl.DotOperandLayout(0, summed, 2)
    lanes: gl.constexpr = by_line(work.columns, gl.num_warps(), 4, 4)
    first, end = find_steps(work)
    thread_rows = first_line + weight_rows(
        matrix, work, output, tile, gl.arange(0, work.columns, gl.SliceLayout(1, lanes))
    )
    lane = gl.arange(0, 4, gl.SliceLayout(0, lanes))[None, :]
    loaded = _load_factors(planes, thread_rows, lane, work, first)
    pdl_wait(True)

    running = warpgroup_mma_init(gl.zeros([work.columns, work.rows], gl.float32, summed))
    multiplying = gl.zeros([work.columns, CHUNK], dtype, left)
    current, previous, phase = 0, 0, 0
    for step in range(first, end):
        factors = ()
        for four in gl.static_range(len(loaded)):
            factors = factors + (round_factors(planes, loaded[four], dtype),)  # type: ignore[assignment]
        loaded = _load_factors(planes, thread_rows, lane, work, step + 1)
        mbarrier.wait(stages.full.index(current), phase)
        low = read_words(stages.codes[0], current, 1 if planes.entry > 0 else min(planes.low_bits, 4))
        high = read_words(stages.codes[1], current, planes.high_bits) if planes.high_bits > 0 else low
        for chunk in gl.static_range(CHUNKS):
            weights = gl.convert_layout(
                decode_chunk(planes, (low, high), factors, chunk, lane, dtype), left, assert_trivial=True
            )
            part = stages.x.index(current * CHUNKS + chunk).permute((1, 0))
            running = warpgroup_mma(weights, part, running, is_async=True)
            warpgroup_mma_wait(1, (multiplying,))
            multiplying = weights
            if chunk == 0:
                mbarrier.arrive(stages.empty.index(previous), pred=step > first)
        wraps = current == STAGES - 1
        current, previous, phase = gl.where(wraps, 0, current + 1), current, phase ^ wraps.to(gl.int32)
    return (warpgroup_mma_wait(0, (running, multiplying))[0],)


@gluon.jit
def _finish(matrix: Matrix, work: Work, output: Output, place: Place, totals: gl.tensor) -> None:
    lines = gl.arange(0, work.columns, gl.SliceLayout(1, totals.type.layout))
    biased = (lines >= 0) & (work.deferred == 0)
    totals += load_bias(output, matrix.first + weight_rows(matrix, work, output, place.tile, lines), biased)[:, None]
    if (output.gated != 0) & (work.deferred == 0):
        _store(matrix, work, output, place, apply_gate(totals, output.gate), False)
    else:
        _store(matrix, work, output, place, totals, True)


@gluon.jit
def multiply_tile(
    matrix: Matrix, sources: Sources, work: Work, output: Output, place: Place, STAGES: gl.constexpr
) -> None:
    x, low, high = sources.x, sources.low, sources.high
    if high is None:
        planes, codes = (low,), (_ring(low, 2 * STAGES),)
    else:
        planes, codes = (low, high), (_ring(low, 2 * STAGES), _ring(high, 2 * STAGES))  # type: ignore[assignment]
    stages = Stages(_ring(x, STAGES * work.step // CHUNK), codes, _barriers(STAGES), _barriers(STAGES))
    fence_async_shared()
    first, second = half_starts(work, output, place.tile)
    starts = (place.first_line + first, place.first_line + second)
    sums = gl.warp_specialize(
        [
            (_multiply, (matrix, matrix.planes, stages, work, output, place.tile, place.first_line)),
            (_copy, (planes, x, stages, work, starts, place.first_row)),
        ],
        [1],
        [COPIER_REGISTERS],
    )[0]
    for stage in gl.static_range(STAGES):  # their memory is about to be used again
        mbarrier.invalidate(stages.full.index(stage))
        mbarrier.invalidate(stages.empty.index(stage))
    _finish(matrix, work, output, place, in_line_order(sums))


@gluon.jit
def _multiply_if_own(
    matrix: Matrix,
    sources: Sources,
    work: Work,
    output: Output,
    first_row: gl.tensor,
    tile: gl.tensor,
    STAGES: gl.constexpr,
) -> gl.tensor:
    """Returns the tile's index for the next matrix."""
    tiles = gl.cdiv(matrix.columns, work.columns)
    if (tile >= 0) & (tile < tiles):
        multiply_tile(matrix, sources, work, output, Place(first_row, tile, 0, None), STAGES)
    return tile - tiles


@gluon.jit
def gemm_hopper(
    x: tma.tensor_descriptor,
    low_0: tma.tensor_descriptor,
    high_0: tma.tensor_descriptor,
    low_1: tma.tensor_descriptor,
    high_1: tma.tensor_descriptor,
    low_2: tma.tensor_descriptor,
    high_2: tma.tensor_descriptor,
    matrices: gl.tuple,
    work: Work,
    output: Output,
    STAGES: gl.constexpr,
) -> None:
    """Up to three matrices. Triton's launcher takes no descriptor within a tuple; those that are absent are None."""
    first_row, tile = find_tile(work, output)
    tile = _multiply_if_own(matrices[0], Sources(x, low_0, high_0), work, output, first_row, tile, STAGES)
    if len(matrices) > 1:
        tile = _multiply_if_own(matrices[1], Sources(x, low_1, high_1), work, output, first_row, tile, STAGES)
    if len(matrices) > 2:
        _multiply_if_own(matrices[2], Sources(x, low_2, high_2), work, output, first_row, tile, STAGES)
