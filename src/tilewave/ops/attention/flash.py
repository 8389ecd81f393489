"""The portable flash-attention kernel: one source for NVIDIA and AMD, for prefill and for decode."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, elements, load_rows, row_start, scaled_for_head, store_rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.numbers import LOG2_E, NEG_INF, decode, operand, stored_operand
from tilewave.kernels.overlap import pdl_wait, prefetch
from tilewave.ops.attention import dealing, softmax
from tilewave.ops.attention.jobs import Batch, Job, Queries, Work, find_job, item_count, query_start, unpack_rows
from tilewave.ops.attention.results import Results, finish_rows, store_part
from tilewave.ops.attention.softmax import Scoring
from tilewave.runtime.compat.language import is_amd, is_rdna

PREFETCHED_KEYS = tl.constexpr(128)


class Pages(NamedTuple):
    block_table: Rows
    count: tl.tensor
    size: tl.constexpr


class Inputs(NamedTuple):
    q: Rows
    k: Rows  # or Planes, as V may be
    v: Rows
    pages: Pages  # or None


class Head(NamedTuple):
    """How the channels are cut, since a tile's sides are powers of two."""

    size: tl.constexpr
    main: tl.constexpr  # 576 is taken as a main part of 512 and a tail of 64
    tail: tl.constexpr
    chunk: tl.constexpr  # if not 0, Q.K is instead summed over chunks of this width, and Q is not kept in registers
    value_size: tl.constexpr
    value_block: tl.constexpr  # the output channels of one program
    v_is_main: tl.constexpr  # V is the main part of K, which is then read once
    streamed: tl.constexpr  # its keys leave the cache first
    k_quantized: tl.constexpr  # in blocks of a quantized format
    v_quantized: tl.constexpr
    dealt: tl.constexpr  # the matmuls take the channels in the order in which lanes decode them
    early: tl.constexpr  # it may look for its keys before the previous kernel has ended


@triton.jit
def _locate(inputs: Inputs, job: Job, keys: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """The (outer, token, head) indices of keys in K and V."""
    if inputs.pages is None:
        return job.sequence.number, job.sequence.k_begin + keys, job.kv_head
    else:
        table = inputs.pages.block_table
        entries = row_start(table, (job.sequence.number,)) + (keys // inputs.pages.size) * table.channel_stride
        if valid is None:
            page = tl.load(entries)
        else:
            page = tl.load(entries, valid, 0)
        return clamp(page, 0, inputs.pages.count - 1), keys % inputs.pages.size, job.kv_head


@triton.jit
def _locate_step(inputs: Inputs, job: Job, step: tl.tensor, keys: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """On AMD a step within one page finds it with scalar instructions, which take no time from the vector units."""
    KEYS: tl.constexpr = keys.shape[0]
    if inputs.pages is not None and is_amd() and inputs.pages.size % KEYS == 0:
        page, slot, kv_head = _locate(inputs, job, step * KEYS, None)
        return page + tl.zeros_like(keys), slot + tl.arange(0, KEYS), kv_head
    else:
        return _locate(inputs, job, keys, valid)


@triton.jit
def _starts(tensor: Rows, QUANTIZED: tl.constexpr, place: tl.tuple) -> tl.tensor:
    """Where `_load` finds rows: pointers, or for quantized ones their indices, since each plane has its own."""
    if QUANTIZED:
        return place
    else:
        return row_start(tensor, place)


@triton.jit
def _load(
    tensor: Rows,
    QUANTIZED: tl.constexpr,
    starts: tl.tensor,
    valid: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    END: tl.constexpr,
    head: Head,
    dtype: tl.constexpr,
) -> tl.tensor:
    if QUANTIZED:
        return load_blocks(tensor, starts, valid, first, WIDTH, END, dtype, head.streamed)
    else:
        return stored_operand(load_rows(tensor, starts, valid, tl.arange(0, WIDTH) + first, END, head.streamed), dtype)


@triton.jit
def _load_head(
    tensor: Rows, QUANTIZED: tl.constexpr, starts: tl.tensor, valid: tl.tensor, head: Head, dtype: tl.constexpr
) -> tl.tuple:
    main = _load(tensor, QUANTIZED, starts, valid, 0, head.main, head.size, head, dtype)
    if head.tail == 0:
        return (main,)
    else:
        return main, _load(tensor, QUANTIZED, starts, valid, head.main, head.tail, head.size, head, dtype)


@triton.jit
def _load_values(v: Rows, place: tl.tuple, valid: tl.tensor, head: Head, dtype: tl.constexpr) -> tl.tensor:
    starts, first = _starts(v, head.v_quantized, place), tl.program_id(1) * head.value_block
    return _load(v, head.v_quantized, starts, valid, first, head.value_block, head.value_size, head, dtype)


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tuple,
    queries: Queries,
    step: tl.tensor,
    keys: tl.tensor,
    valid: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    job: Job,
    inputs: Inputs,
    batch: Batch,
    scoring: Scoring,
    head: Head,
) -> tl.tuple:
    """Fold one step of keys into the state. `valid` is None in the clear steps, which need no mask."""
    dtype: tl.constexpr = inputs.q.base.dtype.element_ty
    V_IS_LAST: tl.constexpr = head.chunk != 0 or (is_rdna() and not head.v_is_main)
    summed, row_max, row_sum = state
    place = _locate_step(inputs, job, step, keys, valid)
    k_starts = _starts(inputs.k, head.k_quantized, place)

    products = tl.zeros([queries.token.shape[0], keys.shape[0]], tl.float32)
    if head.chunk == 0:
        k = _load_head(inputs.k, head.k_quantized, k_starts, valid, head, dtype)
        if not V_IS_LAST:
            v = k[0] if head.v_is_main else _load_values(inputs.v, place, valid, head, dtype)
        for part in tl.static_range(len(k)):
            columns = dealing.keys(k[part]) if head.dealt else tl.trans(k[part])
            products = tl.dot(q[part], columns, products, input_precision="ieee")
    else:
        # The compiler must not know this bound, or it unrolls the loop and spills. The group is never 0.
        for first in range(0, tl.minimum(batch.group, 1) * head.size, head.chunk):
            q_chunk = _load(inputs.q, False, q[0], queries.valid, first, head.chunk, head.size, head, dtype)
            k_chunk = _load(inputs.k, head.k_quantized, k_starts, valid, first, head.chunk, head.size, head, dtype)
            products = tl.dot(q_chunk, tl.trans(k_chunk), products, input_precision="ieee")

    scores, factor = softmax.to_logits(products, scoring, scale, dtype == tl.float32)
    if scoring.alibi_slopes is not None:
        slopes = tl.load(row_start(scoring.alibi_slopes, (job.sequence.number, queries.head)))
        distance = tl.abs((job.sequence.position + queries.token)[:, None] - keys[None, :])
        scores -= (decode(slopes, tl.float32) * LOG2_E)[:, None] * distance.to(tl.float32)
    if bias is not None:
        scores = tl.where(bias == NEG_INF, NEG_INF, scores + tl.maximum(bias * LOG2_E, -3.4e38))
    if valid is not None:
        scores = softmax.hide_earlier(scores, batch, job.sequence, queries.token, keys)
        scores = softmax.hide_later(scores, batch, job.sequence, queries.token, keys)
    weights, rescale, row_max = softmax.online_softmax(scores, factor, row_max, tl.max(scores, 1))
    row_sum = row_sum * rescale + tl.sum(weights, 1)

    if V_IS_LAST:  # where registers are short
        v = _load_values(inputs.v, place, valid, head, dtype)
    if head.dealt:
        v = dealing.values(v)
    summed = tl.dot(operand(weights, dtype), v, summed * rescale[:, None], input_precision="ieee")
    return summed, row_max, row_sum


@triton.jit
def _load_bias(mask: Rows, job: Job, queries: Queries, keys: tl.tensor, valid: tl.tensor) -> tl.tensor:
    pointers = elements(mask, row_start(mask, (job.sequence.number, queries.head, queries.token)), keys)
    inside = queries.valid[:, None] & valid[None, :]
    if mask.base.dtype.element_ty == tl.uint8:
        return tl.where(tl.load(pointers, inside, 0) != 0, 0.0, NEG_INF)
    else:
        return tl.where(inside, decode(tl.load(pointers, inside, 0.0), tl.float32), NEG_INF)


@triton.jit
def _load_tree(batch: Batch, job: Job, queries: Queries, keys: tl.tensor) -> tl.tensor:
    """The tree's entries as a bias. A key that has no column there is seen."""
    columns = keys - job.sequence.position
    starts = row_start(batch.tree, (job.sequence.number, job.sequence.q_begin + queries.token))
    inside = queries.valid[:, None] & ((columns >= 0) & (columns < batch.tree_width))[None, :]
    return tl.where(tl.load(elements(batch.tree, starts, columns), inside, 1) != 0, 0.0, NEG_INF)


@triton.jit
def _prefetch_keys(inputs: Inputs, job: Job, head: Head, KEYS: tl.constexpr) -> None:
    """Ask for the job's first keys and values. A short job's time is mostly the wait for those."""
    keys = job.first_step * KEYS + tl.arange(0, PREFETCHED_KEYS)
    keys = clamp(keys, 0, tl.minimum(job.sequence.end_key, job.end_step * KEYS) - 1)
    place = _locate(inputs, job, keys, None)
    channels = tl.minimum(tl.arange(0, head.main // 32) * 32, head.size - 1)
    prefetch(elements(inputs.k, row_start(inputs.k, place), channels))
    prefetch(elements(inputs.v, row_start(inputs.v, place), tl.minimum(channels, head.value_size - 1)))


@triton.jit
def flash(
    inputs: Inputs,
    results: Results,
    batch: Batch,
    work: Work,
    scoring: Scoring,
    head: Head,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One job for each program on axis 0. Axis 1 slices the output's channels."""
    # Decode needs nothing from prefill. Its last program alone waits, so that decode's end still means that both ended.
    waits = (work.beside == 0) | (tl.program_id(0) == tl.num_programs(0) - 1)
    if not head.early or work.settled == 0:
        pdl_wait(USE_PDL, waits)
    item = tl.program_id(0) // batch.kv_heads
    if item >= item_count(work):
        return
    job = find_job(batch, work, item, tl.program_id(0) % batch.kv_heads, ROWS, KEYS)
    sequence, rows = job.sequence, job.first_row + tl.arange(0, ROWS)
    queries = unpack_rows(batch, sequence, job.kv_head, rows)
    q_starts = query_start(inputs.q, sequence, queries)
    if head.early:
        _prefetch_keys(inputs, job, head, KEYS)
        pdl_wait(USE_PDL, waits)
    if head.chunk == 0:
        q = _load_head(inputs.q, False, q_starts, queries.valid, head, inputs.q.base.dtype.element_ty)
        if head.dealt:
            q = [tl.trans(dealing.keys(part)) for part in q]
    else:
        q = (q_starts,)
    scale = scaled_for_head(scoring.scale, scoring.k_scales, job.kv_head)
    summed = tl.zeros([ROWS, head.value_block], tl.float32)
    state = (summed, tl.full([ROWS], NEG_INF, tl.float32), tl.zeros([ROWS], tl.float32))

    clear_steps, tree_step = 0, job.end_step
    if batch.tree is not None:  # its steps come last, in a loop of their own
        tree_step = clamp(sequence.position // KEYS, job.first_step, job.end_step)
    # With few rows, or beside decoding blocks, a mask costs less than a second loop does.
    if scoring.mask is None and batch.tree is None and ROWS > 16 and not (head.k_quantized or head.v_quantized):
        clear_steps = job.end_clear - job.first_clear
        for step in range(job.first_clear, job.end_clear):
            keys = step * KEYS + tl.arange(0, KEYS)
            state = _attend(state, q, queries, step, keys, None, None, scale, job, inputs, batch, scoring, head)
    for edge in range(job.first_step, tree_step - clear_steps):
        step = tl.where(edge < job.first_clear, edge, edge + clear_steps)
        keys = step * KEYS + tl.arange(0, KEYS)
        valid = (keys >= sequence.first_key) & (keys < sequence.end_key)
        if scoring.mask is None:
            state = _attend(state, q, queries, step, keys, valid, None, scale, job, inputs, batch, scoring, head)
        else:
            bias = _load_bias(scoring.mask, job, queries, keys, valid)
            if tl.max(bias) > NEG_INF:
                state = _attend(state, q, queries, step, keys, valid, bias, scale, job, inputs, batch, scoring, head)
    if batch.tree is not None:
        for step in tl.range(tree_step, job.end_step, num_stages=1):
            keys = step * KEYS + tl.arange(0, KEYS)
            valid = (keys >= sequence.first_key) & (keys < sequence.end_key)
            bias = _load_tree(batch, job, queries, keys)
            state = _attend(state, q, queries, step, keys, valid, bias, scale, job, inputs, batch, scoring, head)

    if head.dealt:
        state = (dealing.gathered(state[0]), state[1], state[2])
    channels = tl.program_id(1) * head.value_block + tl.arange(0, head.value_block)
    if job.splits > 1:
        store_part(results, batch, job, rows, channels, state, ROWS)
    else:
        out = state[0] * finish_rows(results, sequence, job.kv_head, queries, state[1], state[2])[:, None]
        starts = query_start(results.out, sequence, queries)
        store_rows(results.out, starts, queries.valid, channels, head.value_size, out)
