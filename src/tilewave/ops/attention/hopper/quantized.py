"""Decode from a quantized cache. A program is one warp, which waits for no other and keeps K and V in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tilewave.kernels.addressing import clamp, load_rows, row_start, rows, scaled_for_head, store_rows
from tilewave.kernels.numbers import NEG_INF
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.attention import planning, portable, softmax
from tilewave.ops.attention.flash import Inputs, Pages
from tilewave.ops.attention.hopper import unpacking
from tilewave.ops.attention.hopper.tree import hide_other_branches
from tilewave.ops.attention.hopper.unpacking import KEY_LANES, VALUE_LANES, Cache
from tilewave.ops.attention.jobs import Batch, Job, Work, find_job, item_count, query_start, unpack_rows
from tilewave.ops.attention.problem import Attention
from tilewave.ops.attention.results import Results, finish_rows, store_part
from tilewave.ops.attention.softmax import Scoring
from tilewave.runtime.compat.gluon import swizzled
from tilewave.runtime.launch import Launch, options
from tilewave.target import Target

ROWS = gl.constexpr(16)
BOX = gl.constexpr(16)  # keys that are sure to share a page
JOB_KEYS = gl.constexpr(32)  # a job is counted in steps of this many, which the kernel may take in halves
_RESIDENT = 8
_STEP_BITS = 2**15  # of K and V together: what fits in registers while the step before is multiplied


def declines(problem: Attention) -> str:
    if None in map(unpacking.cache, (problem.k, problem.v)):
        return "it takes K and V both in 16 bits, or both in aligned FP8, q8_0, q4_0 or q4_1"
    if problem.head_size != problem.value_size or problem.head_size not in (64, 128):
        return "it takes quantized caches of head size 64 or 128"
    if problem.layout == "paged" and problem.k.shape[1] % BOX.value:
        return f"it takes quantized pages of a multiple of {BOX.value} tokens"
    return ""


def kernel(problem: Attention, target: Target) -> planning.Kernel:
    k, v = unpacking.cache(problem.k), unpacking.cache(problem.v)
    inputs = Inputs(rows(problem.q), k, v, portable.pages(problem))
    fits = JOB_KEYS.value * problem.head_size * (k.bits.value + v.bits.value) <= _STEP_BITS
    keys = (JOB_KEYS if fits else BOX).value

    def launch(share: planning.Share) -> Launch:
        return Launch(
            "quantized_decode",
            quantized_decode,
            (share.work.capacity * problem.kv_heads,),
            (inputs, share.results, share.batch, share.work, share.scoring, problem.head_size, keys),
            options(target, warps=1, resident=_RESIDENT),
            f"{ROWS.value} rows x {keys} keys, 1 warp",
            multiplies=True,
        )

    return planning.Kernel(ROWS.value, JOB_KEYS.value, _RESIDENT, launch)


@gluon.jit
def _pages(pages: Pages, job: Job, step: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    """The page of each box of a step, or else the sequence. Clamping a page here would wait for it."""
    found = ()
    for box in gl.static_range(KEYS // BOX):
        outer, key = job.sequence.number, step * KEYS + box * BOX
        if pages is not None:
            entry = row_start(pages.block_table, (outer,)) + key // pages.size * pages.block_table.channel_stride
            outer = gl.load(entry, key < job.sequence.end_key, 0)
        found = found + (outer,)  # type: ignore[assignment]
    return found


@gluon.jit
def _fetch(
    cache: Cache,
    pages: Pages,
    job: Job,
    step: gl.tensor,
    end: gl.tensor,
    found: gl.tuple,
    LANES: gl.constexpr,
    SIZE: gl.constexpr,
    KEYS: gl.constexpr,
) -> gl.tuple:
    layout: gl.constexpr = unpacking.lane_layout(LANES, SIZE * cache.bits // 32 // LANES)
    offsets = gl.arange(0, KEYS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    keys = step * KEYS + offsets
    valid = (keys >= job.sequence.first_key) & (keys < gl.minimum(job.sequence.end_key, end * KEYS))
    if pages is None:
        place = (job.sequence.number, job.sequence.k_begin + keys, job.kv_head)
    else:
        page = clamp(gl.where(offsets < BOX, found[0], found[KEYS // BOX - 1]), 0, pages.count - 1)
        place = (page, keys.to(gl.uint32) % gl.to_tensor(pages.size).to(gl.uint32), job.kv_head)
    return unpacking.load(cache, place, valid, LANES, SIZE)


@gluon.jit
def quantized_decode(
    inputs: Inputs, results: Results, batch: Batch, work: Work, scoring: Scoring, SIZE: gl.constexpr, KEYS: gl.constexpr
) -> None:
    """One job for each program. A step's words are asked for one step ahead, and its pages two."""
    dtype: gl.constexpr = inputs.q.base.dtype.element_ty
    sums: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, sums, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, sums, 2)
    plain: gl.constexpr = gl.BlockedLayout([1, SIZE // 4], [8, 4], [1, 1], [1, 0])
    waits = (work.beside == 0) | (gl.program_id(0) == gl.num_programs(0) - 1)  # as in `flash`
    if work.settled == 0:
        pdl_wait(True, waits)
    item = gl.program_id(0) // batch.kv_heads
    if item >= item_count(work):
        return
    job = find_job(batch, work, item, gl.program_id(0) % batch.kv_heads, ROWS, JOB_KEYS)
    sequence, pages = job.sequence, inputs.pages
    first, end = job.first_step * (JOB_KEYS // KEYS), job.end_step * (JOB_KEYS // KEYS)
    coming = _pages(pages, job, first, KEYS)
    pdl_wait(True, waits)
    k = _fetch(inputs.k, pages, job, first, end, coming, KEY_LANES, SIZE, KEYS)
    v = _fetch(inputs.v, pages, job, first, end, coming, VALUE_LANES, SIZE, KEYS)
    coming = _pages(pages, job, first + 1, KEYS)

    rows = job.first_row + gl.arange(0, ROWS, gl.SliceLayout(1, plain))
    channels = gl.arange(0, SIZE, gl.SliceLayout(0, plain))
    queries = unpack_rows(batch, sequence, job.kv_head, rows)
    q = load_rows(inputs.q, query_start(inputs.q, sequence, queries), queries.valid, channels, SIZE)
    q_tile = gl.allocate_shared_memory(dtype, [ROWS, SIZE], swizzled(2), unpacking.in_key_order(inputs.k, q))
    tokens = gl.convert_layout(queries.token, gl.SliceLayout(1, sums))
    scale = scaled_for_head(scoring.scale, scoring.k_scales, job.kv_head)
    summed = gl.zeros([ROWS, SIZE], gl.float32, sums)
    row_max = gl.full([ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, sums))
    row_sum = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, sums))

    for step in range(first, end):
        later = _pages(pages, job, step + 2, KEYS)
        k_tile = gl.convert_layout(unpacking.keys(inputs.k, k, dtype), right, assert_trivial=True)
        products = mma_v2(q_tile.load(left), k_tile, gl.zeros([ROWS, KEYS], gl.float32, sums))
        k = _fetch(inputs.k, pages, job, step + 1, end, coming, KEY_LANES, SIZE, KEYS)

        scores, factor = softmax.to_logits(products, scoring, scale, False)
        keys = step * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, sums))
        scores = softmax.hide_earlier(scores, batch, sequence, tokens, keys)
        scores = softmax.hide_later(scores, batch, sequence, tokens, keys)
        scores = hide_other_branches(scores, batch, sequence, tokens, step, keys)
        weights, rescale, row_max = softmax.online_softmax(scores, factor, row_max, gl.max(scores, 1))
        row_sum = row_sum * rescale + gl.sum(weights, 1)

        v_tile = gl.convert_layout(unpacking.values(inputs.v, v, dtype), right, assert_trivial=True)
        summed = mma_v2(gl.convert_layout(weights.to(dtype), left), v_tile, summed * rescale[:, None])
        v = _fetch(inputs.v, pages, job, step + 1, end, coming, VALUE_LANES, SIZE, KEYS)
        coming = later

    summed = gl.convert_layout(unpacking.from_value_order(inputs.v, summed), plain)
    row_max, row_sum = gl.convert_layout(row_max, rows.type.layout), gl.convert_layout(row_sum, rows.type.layout)
    if job.splits > 1:
        store_part(results, batch, job, rows, channels, (summed, row_max, row_sum), ROWS)
    else:
        out = summed * finish_rows(results, sequence, job.kv_head, queries, row_max, row_sum)[:, None]
        store_rows(results.out, query_start(results.out, sequence, queries), queries.valid, channels, SIZE, out)
