"""The kernel. A copier fetches codes and x with TMA. The others decode each 64 inputs while the last 64 multiply."""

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

from tilewave.kernels.dequantize import Planes, decode_factors, load_factors
from tilewave.kernels.levels import round_factors
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.linear.epilogue import Matrix, Output
from tilewave.ops.linear.gemm import (
    Work,
    find_steps,
    find_tile,
    half_starts,
    weight_rows,
)
from tilewave.ops.linear.hopper.decoding import (
    as_bytes,
    by_line,
    copy_chunk,
    decode_chunk,
    in_line_order,
    in_wgmma_order,
    read_words,
)
from tilewave.ops.linear.tile_epilogue import Place, finish_tile
from tilewave.runtime.compat.gluon import tma_load

CHUNK = gl.constexpr(64)  # inputs in one wgmma call, and in a block of swizzled shared memory
COPIER_REGISTERS = gl.constexpr(24)


class Stages(NamedTuple):
    """A ring in shared memory."""

    x: gl.tuple  # for each part of the tile's rows: [stages x chunks, rows, CHUNK]
    codes: gl.tuple  # for the low plane, and the high one if there is one: [stages x 2 halves, lines / 2, words]
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Sources(NamedTuple):
    x_0: tma.tensor_descriptor
    x_1: tma.tensor_descriptor  # this and the next: None, or more of the tile's rows, since a tensor has a power of two
    x_2: tma.tensor_descriptor
    low: tma.tensor_descriptor
    high: tma.tensor_descriptor  # or None


@gluon.jit
def _ring(source: tma.tensor_descriptor, BOXES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [BOXES, source.block_shape[0], source.block_shape[1]], source.layout)


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), 1)
    return barriers


@gluon.constexpr_function
def _rows_before(rows: int, part: int) -> int:
    """Each part is a bit of the tile's rows, from the highest."""
    left = rows
    for _ in range(part):
        left -= 1 << left.bit_length() - 1
    return rows - left


@gluon.jit
def _copy_codes(
    sources: gl.tuple, stages: Stages, starts: gl.tuple, work: Work, stage: gl.tensor, step: gl.tensor
) -> None:
    HIGH_WORDS: gl.constexpr = stages.codes[len(sources) - 1].shape[2] * (len(sources) - 1)
    X_BYTES: gl.constexpr = stages.x[0].dtype.primitive_bitwidth // 8 * work.rows * work.step
    mbarrier.expect(stages.full.index(stage), 4 * work.columns * (stages.codes[0].shape[2] + HIGH_WORDS) + X_BYTES)
    for plane in gl.static_range(len(sources)):
        for half in gl.static_range(2):
            place = [starts[half], step * stages.codes[plane].shape[2]]
            tma_load(sources[plane], place, stages.full.index(stage), stages.codes[plane].index(2 * stage + half))


@gluon.jit
def _copy_x(x: gl.tuple, stages: Stages, first_row: gl.tensor, work: Work, stage: gl.tensor, step: gl.tensor) -> None:
    CHUNKS: gl.constexpr = work.step // CHUNK
    for chunk in gl.static_range(CHUNKS):
        for part in gl.static_range(len(x)):
            place = [first_row + _rows_before(work.rows, part), (step * CHUNKS + chunk) * CHUNK]
            tma_load(x[part], place, stages.full.index(stage), stages.x[part].index(stage * CHUNKS + chunk))


@gluon.jit
def _copy(sources: gl.tuple, x: gl.tuple, stages: Stages, work: Work, starts: gl.tuple, first_row: gl.tensor) -> None:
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


@gluon.constexpr_function
def _summed(rows: int, warps: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    across = min(rows, 128) if dtype == gl.int8 else rows  # Triton has no wgmma of integers for 256
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, across, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def _left_layout(rows: int, warps: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, _summed(rows, warps, dtype), 32 // dtype.primitive_bitwidth)


@gluon.jit
def _left(weights: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """As wgmma's left operand, for that many rows of x."""
    return gl.convert_layout(weights, _left_layout(ROWS, gl.num_warps(), weights.dtype), assert_trivial=True)


@gluon.jit
def _zeros(x: gl.shared_memory_descriptor, LINES: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = x.shape[1]
    return gl.zeros(
        [LINES, ROWS], gl.int32 if x.dtype == gl.int8 else gl.float32, _summed(ROWS, gl.num_warps(), x.dtype)
    )


@gluon.jit
def _start(weights: gl.tensor, stages: Stages, slot: gl.tensor, running: gl.tuple) -> gl.tuple:
    """Add a chunk's products to the running sums. The larger part goes last, since decoding overlaps only that."""
    started = ()  # type: gl.tuple
    for part in gl.static_range(len(running) - 1, -1, -1):
        x = stages.x[part].index(slot).permute((1, 0))
        started = (warpgroup_mma(_left(weights, stages.x[part].shape[1]), x, running[part], is_async=True),) + started
    return started


@gluon.jit
def _times_lines(sums: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """`factors` is [lines, 4], and the same in each of a line's lanes."""
    return sums * gl.convert_layout(in_wgmma_order(factors), gl.SliceLayout(1, sums.type.layout))[:, None]


@gluon.jit
def _times_rows(sums: gl.tensor, output: Output, place: Place, FIRST: gl.constexpr) -> gl.tensor:
    rows = place.first_row + FIRST + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))
    scaled = sums * gl.load(place.row_scales + rows, rows < output.rows, 0.0)[None, :]
    # Impure assembly keeps this from moving into the epilogue, which has fewer registers.
    return gl.inline_asm_elementwise("", "=f,0", [scaled], gl.float32, False, 1)


@gluon.jit
def _find_lines(matrix: Matrix, work: Work, output: Output, tile: gl.tensor, first_line: gl.tensor) -> gl.tuple:
    """The weight's rows of this thread, and its lane among the four that share them."""
    lanes: gl.constexpr = by_line(work.columns, gl.num_warps(), 4, 4)
    lines = gl.arange(0, work.columns, gl.SliceLayout(1, lanes))
    return first_line + weight_rows(matrix, work, output, tile, lines), gl.arange(0, 4, gl.SliceLayout(0, lanes))[
        None, :
    ]


@gluon.jit
def _next_stage(current: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = current == STAGES - 1
    return gl.where(wraps, 0, current + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _multiply(matrix: Matrix, planes: Planes, stages: Stages, work: Work, output: Output, place: Place) -> gl.tuple:
    """With x in 8 bits, the weights have a scale for each row."""
    CHUNKS: gl.constexpr = work.step // CHUNK
    PARTS: gl.constexpr = len(stages.x)
    dtype: gl.constexpr = stages.x[0].dtype
    IN_BYTES: gl.constexpr = dtype.primitive_bitwidth == 8
    first, end = find_steps(work)
    thread_rows, lane = _find_lines(matrix, work, output, place.tile, place.first_line)
    loaded = _load_factors(planes, thread_rows, lane, work, first)
    pdl_wait(True)

    running = ()  # type: gl.tuple
    for part in gl.static_range(PARTS):
        running = running + (warpgroup_mma_init(_zeros(stages.x[part], work.columns)),)
    if IN_BYTES:  # a wait cannot hold on to 8-bit values, so it gets their words
        words = gl.zeros([work.columns, 4], gl.int32, by_line(work.columns, gl.num_warps(), 4, 4))
        multiplying = copy_chunk((words, words, words, words), 0)
    else:
        multiplying = gl.zeros([work.columns, CHUNK], dtype, _left_layout(stages.x[0].shape[1], gl.num_warps(), dtype))
    current, previous, phase = 0, 0, 0
    for step in range(first, end):
        factors = ()  # type: gl.tuple
        if not IN_BYTES:
            for four in gl.static_range(len(loaded)):
                factors = factors + (round_factors(planes, loaded[four], dtype),)
            loaded = _load_factors(planes, thread_rows, lane, work, step + 1)
        mbarrier.wait(stages.full.index(current), phase)
        low = read_words(stages.codes[0], current, 1 if planes.entry > 0 else min(planes.low_bits, 4))
        high = read_words(stages.codes[1], current, planes.high_bits) if planes.high_bits > 0 else low
        for chunk in gl.static_range(CHUNKS):
            if IN_BYTES:
                weights = copy_chunk(low, chunk)
            else:
                weights = _left(decode_chunk(planes, (low, high), factors, chunk, lane, dtype), stages.x[0].shape[1])
            running = _start(
                as_bytes(weights, dtype) if IN_BYTES else weights, stages, current * CHUNKS + chunk, running
            )
            warpgroup_mma_wait(PARTS, (multiplying,))
            multiplying = weights
            if chunk == 0:
                mbarrier.arrive(stages.empty.index(previous), pred=step > first)
        previous = current
        current, phase = _next_stage(current, phase, stages.full.shape[0])
    done, sums = warpgroup_mma_wait(0, running + (multiplying,)), ()  # type: gl.tuple, gl.tuple
    for part in gl.static_range(PARTS):
        if IN_BYTES:
            scaled = _times_lines(done[part].to(gl.float32), decode_factors(planes, loaded[0])[0][0])
            sums = sums + (_times_rows(scaled, output, place, _rows_before(work.rows, part)),)
        else:
            sums = sums + (done[part],)
    return sums


@gluon.jit
def _multiply_blocks(
    matrix: Matrix, planes: Planes, stages: Stages, work: Work, output: Output, place: Place
) -> gl.tuple:
    """For x in FP8, and weights with a scale for each step. One warpgroup scales while another multiplies."""
    CHUNKS: gl.constexpr = work.step // CHUNK
    first, end = find_steps(work)
    thread_rows, lane = _find_lines(matrix, work, output, place.tile, place.first_line)
    loaded = _load_factors(planes, thread_rows, lane, work, first)
    pdl_wait(True)

    sums, current, phase = _zeros(stages.x[0], work.columns), 0, 0
    for step in range(first, end):
        scales = decode_factors(planes, loaded[0])[0][0]
        loaded = _load_factors(planes, thread_rows, lane, work, step + 1)
        mbarrier.wait(stages.full.index(current), phase)
        low, running, operands = read_words(stages.codes[0], current, 4), gl.zeros_like(sums), ()
        for chunk in gl.static_range(CHUNKS):
            weights, x = copy_chunk(low, chunk), stages.x[0].index(current * CHUNKS + chunk)
            running = warpgroup_mma(
                _left(as_bytes(weights, x.dtype), work.rows),
                x.permute((1, 0)),
                running,
                use_acc=chunk > 0,
                is_async=True,
            )
            operands = operands + (weights,)  # type: ignore[assignment]
        products = warpgroup_mma_wait(0, (running,) + operands)[0]
        mbarrier.arrive(stages.empty.index(current))
        sums += _times_lines(products, scales)
        current, phase = _next_stage(current, phase, stages.full.shape[0])
    return (_times_rows(sums, output, place, 0),)


@gluon.jit
def multiply_tile(
    matrix: Matrix, sources: Sources, work: Work, output: Output, place: Place, STAGES: gl.constexpr
) -> None:
    low, high = sources.low, sources.high
    BOXES: gl.constexpr = STAGES * work.step // CHUNK
    x, rings = (sources.x_0,), (_ring(sources.x_0, BOXES),)  # type: gl.tuple, gl.tuple
    if sources.x_1 is not None:
        x, rings = x + (sources.x_1,), rings + (_ring(sources.x_1, BOXES),)
    if sources.x_2 is not None:
        x, rings = x + (sources.x_2,), rings + (_ring(sources.x_2, BOXES),)
    if high is None:
        planes, codes = (low,), (_ring(low, 2 * STAGES),)
    else:
        planes, codes = (low, high), (_ring(low, 2 * STAGES), _ring(high, 2 * STAGES))  # type: ignore[assignment]
    stages = Stages(rings, codes, _barriers(STAGES), _barriers(STAGES))
    fence_async_shared()
    first, second = half_starts(work, output, place.tile)
    starts = (place.first_line + first, place.first_line + second)
    IN_BLOCKS: gl.constexpr = place.row_scales is not None and not matrix.planes.row_scale
    sums = gl.warp_specialize(
        [
            (
                _multiply_blocks if IN_BLOCKS else _multiply,
                (matrix, matrix.planes, stages, work, output, place),
            ),
            (_copy, (planes, x, stages, work, starts, place.first_row)),
        ],
        [4 if work.rows == 96 else 1],  # with one warp, that tile spills under Triton 3.9
        [COPIER_REGISTERS],
    )
    for stage in gl.static_range(STAGES):  # their memory is about to be used again
        mbarrier.invalidate(stages.full.index(stage))
        mbarrier.invalidate(stages.empty.index(stage))
    for part in gl.static_range(len(sums)):
        finish_tile(
            matrix,
            work,
            output,
            Place(place.first_row + _rows_before(work.rows, part), *place[1:]),
            in_line_order(sums[part]),
        )


@gluon.jit
def _multiply_if_own(
    matrix: Matrix,
    sources: Sources,
    work: Work,
    output: Output,
    first_row: gl.tensor,
    tile: gl.tensor,
    row_scales: gl.tensor,
    STAGES: gl.constexpr,
) -> gl.tensor:
    """Returns the tile's index for the next matrix."""
    tiles = gl.cdiv(matrix.columns, work.columns)
    if (tile >= 0) & (tile < tiles):
        multiply_tile(matrix, sources, work, output, Place(first_row, tile, 0, None, row_scales), STAGES)
    return tile - tiles


@gluon.jit
def gemm_hopper(
    x_0: tma.tensor_descriptor,
    x_1: tma.tensor_descriptor,
    x_2: tma.tensor_descriptor,
    low_0: tma.tensor_descriptor,
    high_0: tma.tensor_descriptor,
    low_1: tma.tensor_descriptor,
    high_1: tma.tensor_descriptor,
    low_2: tma.tensor_descriptor,
    high_2: tma.tensor_descriptor,
    matrices: gl.tuple,
    work: Work,
    output: Output,
    row_scales: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    """Up to three matrices. Triton's launcher takes no descriptor within a tuple; those that are absent are None."""
    first_row, tile = find_tile(work, output)
    tile = _multiply_if_own(
        matrices[0], Sources(x_0, x_1, x_2, low_0, high_0), work, output, first_row, tile, row_scales, STAGES
    )
    if len(matrices) > 1:
        tile = _multiply_if_own(
            matrices[1], Sources(x_0, x_1, x_2, low_1, high_1), work, output, first_row, tile, row_scales, STAGES
        )
    if len(matrices) > 2:
        _multiply_if_own(
            matrices[2], Sources(x_0, x_1, x_2, low_2, high_2), work, output, first_row, tile, row_scales, STAGES
        )
