"""The warpgroups that multiply. Each owns 64 rows of a tile, or half the channels of a very wide one."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewave.kernels.addressing import Rows, elements
from tilewave.ops.attention.hopper import softmax_step
from tilewave.ops.attention.hopper.pipeline import (
    CONSUMER_ROWS,
    Ring,
    Shape,
    accumulator,
    in_any_row,
    prevent_hoisting,
    read,
    release,
    wait_until_empty,
    wait_until_full,
)
from tilewave.ops.attention.jobs import Batch, Job, Queries, query_start, unpack_rows
from tilewave.ops.attention.results import Results, finish_rows, store_part
from tilewave.ops.attention.softmax import Scoring
from tilewave.runtime.compat.gluon import async_load, barrier, view


class Memory(NamedTuple):
    q: gl.tuple
    k: Ring
    v: Ring
    mailbox: Ring
    weights: Ring  # from the first consumer to the second, where they share rows


@gluon.jit
def _rows(job: Job, shape: Shape, INDEX: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    rows = job.first_row + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
    return rows if shape.share_rows else rows + INDEX * CONSUMER_ROWS


@gluon.jit
def _queries(batch: Batch, job: Job, shape: Shape, INDEX: gl.constexpr, layout: gl.constexpr) -> Queries:
    return unpack_rows(batch, job.sequence, job.kv_head, _rows(job, shape, INDEX, layout))


@gluon.jit
def _fetch_queries(q: Rows, memory: Memory, batch: Batch, job: Job, shape: Shape, INDEX: gl.constexpr) -> None:
    """Start copying the rows of Q. They are gathered without TMA, whose boxes would fix the GQA ratio."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    queries = _queries(batch, job, shape, INDEX, layout)
    starts = query_start(q, job.sequence, queries)
    for part in gl.static_range(len(memory.q)):
        tile = memory.q[part].index(prevent_hoisting(INDEX, job.item))
        channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout)) + part * shape.main
        async_load(tile, elements(q, starts, channels), queries.valid[:, None] & (channels < shape.size)[None, :])
    async_copy.commit_group()


@gluon.jit
def _await_queries() -> None:
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()


@gluon.jit
def _start_products(memory: Memory, use: gl.tensor, shape: Shape, INDEX: gl.constexpr) -> gl.tensor:
    slot = wait_until_full(memory.k, use)
    products = gl.zeros([CONSUMER_ROWS, shape.keys], gl.float32, accumulator(shape.keys))
    for part in gl.static_range(len(memory.q)):
        queries = memory.q[part].index(prevent_hoisting(INDEX, use))
        keys = memory.k.parts[part].index(slot)
        if part == 1 and shape.tail_used < shape.tail:
            queries, keys = queries.slice(0, shape.tail_used, dim=1), keys.slice(0, shape.tail_used, dim=1)
        products = warpgroup_mma(queries, keys.permute((1, 0)), products, use_acc=part > 0, is_async=True)
    return products


@gluon.jit
def _finish_products(
    products: gl.tensor, memory: Memory, use: gl.tensor, shape: Shape, BEHIND: gl.constexpr
) -> gl.tensor:
    """Wait for Q.K, behind which BEHIND more matmuls are queued."""
    scores = warpgroup_mma_wait(BEHIND, deps=[products])
    if not shape.v_is_main:
        release(memory.k, use)
    return scores


@gluon.jit
def _zeros(shape: Shape) -> gl.tuple:
    """The summed values, for each part of V."""
    main = gl.zeros([CONSUMER_ROWS, shape.width], gl.float32, accumulator(shape.width))
    if shape.value_tail == 0:
        return (main,)
    else:
        return main, gl.zeros([CONSUMER_ROWS, shape.value_tail], gl.float32, accumulator(shape.value_tail))


@gluon.jit
def _start_sum(
    weights: gl.tensor, summed: gl.tuple, memory: Memory, use: gl.tensor, shape: Shape, INDEX: gl.constexpr
) -> gl.tuple:
    slot = wait_until_full(memory.v, use)
    v = memory.v.parts[0].index(slot)
    if shape.share_rows:
        half = view(v, [2, shape.keys, shape.width], 2).index(INDEX)
        return (warpgroup_mma(weights, half, summed[0], is_async=True),)
    elif shape.value_tail == 0:
        return (warpgroup_mma(weights, v, summed[0], is_async=True),)
    else:
        same = gl.convert_layout(weights, gl.DotOperandLayout(0, summed[1].type.layout, 2), assert_trivial=True)
        main = warpgroup_mma(weights, v, summed[0], is_async=True)
        return main, warpgroup_mma(same, memory.v.parts[1].index(slot), summed[1], is_async=True)


@gluon.jit
def _finish_sum(pending: gl.tuple, weights: gl.tensor, memory: Memory, use: gl.tensor) -> gl.tuple:
    summed = warpgroup_mma_wait(0, deps=pending + (weights,))[: len(pending)]
    release(memory.v, use)
    return summed


@gluon.jit
def _per_row(values: gl.tensor, summed: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, summed.type.layout), assert_trivial=True)


@gluon.jit
def _rescaled(summed: gl.tuple, rescale: gl.tensor, moved: gl.tensor) -> gl.tuple:
    if moved:
        summed = [part * _per_row(rescale, part)[:, None] for part in summed]
    return summed


@gluon.jit
def _store_split(
    summed: gl.tensor,
    state: gl.tuple,
    first: gl.constexpr,
    results: Results,
    batch: Batch,
    job: Job,
    shape: Shape,
    INDEX: gl.constexpr,
) -> None:
    layout: gl.constexpr = summed.type.layout
    channels = first + gl.arange(0, summed.shape[1], gl.SliceLayout(0, layout))
    partial = (summed, _per_row(state[0], summed), _per_row(state[1], summed))
    store_part(results, batch, job, _rows(job, shape, INDEX, layout), channels, partial, shape.rows)


@gluon.jit
def _store_output(
    values: gl.tensor, first: gl.constexpr, results: Results, batch: Batch, job: Job, shape: Shape, INDEX: gl.constexpr
) -> None:
    # Shuffles within each warp give a thread 8 adjacent bytes to store.
    wide: gl.constexpr = gl.DotOperandLayout(0, values.type.layout, 4)
    out = gl.convert_layout(values.to(results.out.base.dtype.element_ty), wide)
    queries = _queries(batch, job, shape, INDEX, wide)
    columns = first + gl.arange(0, out.shape[1], gl.SliceLayout(0, wide))
    pointers = elements(results.out, query_start(results.out, job.sequence, queries), columns)
    gl.store(pointers, out, queries.valid[:, None] & (columns < results.channels)[None, :])


@gluon.jit
def _store(
    summed: gl.tuple, state: gl.tuple, results: Results, batch: Batch, job: Job, shape: Shape, INDEX: gl.constexpr
) -> None:
    first: gl.constexpr = INDEX * shape.width if shape.share_rows else 0
    if job.splits > 1:
        for part in gl.static_range(len(summed)):
            _store_split(summed[part], state, first + part * shape.width, results, batch, job, shape, INDEX)
    else:
        queries = _queries(batch, job, shape, INDEX, accumulator(shape.width))
        row_max, row_sum = _per_row(state[0], summed[0]), _per_row(state[1], summed[0])
        factor = finish_rows(results, job.sequence, job.kv_head, queries, row_max, row_sum)
        for part in gl.static_range(len(summed)):
            values = summed[part] * _per_row(factor, summed[part])[:, None]
            _store_output(values, first + part * shape.width, results, batch, job, shape, INDEX)


@gluon.jit
def _hand_over(weights: gl.tensor, rescale: gl.tensor, state: gl.tuple, memory: Memory, use: gl.tensor) -> None:
    """Give a step's weights to the consumer that sums the other half of the channels."""
    wait_until_empty(memory.weights, use)
    memory.weights.parts[0].index(0).store(weights)
    memory.weights.parts[1].index(0).store(rescale)
    memory.weights.parts[1].index(1).store(state[0])
    memory.weights.parts[1].index(2).store(state[1])
    fence_async_shared()
    barrier()
    mbarrier.arrive(memory.weights.full.index(0))


@gluon.jit
def consume(
    q: Rows, results: Results, batch: Batch, scoring: Scoring, memory: Memory, shape: Shape, INDEX: gl.constexpr
) -> None:
    dtype: gl.constexpr = q.base.dtype.element_ty
    jobs, use = 0, 0
    job = read(memory.mailbox, jobs)
    _fetch_queries(q, memory, batch, job, shape, INDEX)
    while tl.condition(job.splits > 0, disable_licm=True):  # what is hoisted out of these loops spills
        token = _queries(batch, job, shape, INDEX, accumulator(shape.keys)).token
        summed = _zeros(shape)
        _await_queries()
        scores = _finish_products(_start_products(memory, use, shape, INDEX), memory, use, shape, 0)
        logits = softmax_step.to_logits(scores, job.first_step, token, job, batch, scoring)
        pairs, rescale, state = softmax_step.online_softmax(logits, softmax_step.first_state(shape), dtype)
        if shape.share_rows:
            _hand_over(softmax_step.as_operand(pairs, shape, dtype), rescale, softmax_step.totals(state), memory, use)

        # Counted from 1, ptxas keeps each descriptor in a pair of registers, and adds to it in one instruction.
        for done in tl.range(1, job.end_step - job.first_step, disable_licm=True):
            if shape.overlap:
                products = _start_products(memory, use + 1, shape, INDEX)
            weights = softmax_step.as_operand(pairs, shape, dtype)
            pending = _start_sum(weights, summed, memory, use, shape, INDEX)
            if shape.v_is_main:  # the slot is needed back before the next keys are waited for
                summed = _finish_sum(pending, weights, memory, use)
                products = _start_products(memory, use + 1, shape, INDEX)
            elif not shape.overlap:
                products = _start_products(memory, use + 1, shape, INDEX)
                summed = _finish_sum(pending, weights, memory, use)
            scores = _finish_products(products, memory, use + 1, shape, len(summed) if shape.overlap else 0)
            logits = softmax_step.to_logits(scores, job.first_step + done, token, job, batch, scoring)
            pairs, rescale, state, moved = softmax_step.weigh_lazily(logits, state, dtype, INDEX)
            if shape.share_rows:
                _hand_over(
                    softmax_step.as_operand(pairs, shape, dtype), rescale, softmax_step.totals(state), memory, use + 1
                )
            if shape.overlap:
                summed = _finish_sum(pending, weights, memory, use)
            summed, use = _rescaled(summed, rescale, moved), use + 1

        # The next job's queries arrive during this one's last matmul and its stores.
        weights = softmax_step.as_operand(pairs, shape, dtype)
        pending = _start_sum(weights, summed, memory, use, shape, INDEX)
        _fetch_queries(q, memory, batch, read(memory.mailbox, jobs + 1), shape, INDEX)
        summed = _finish_sum(pending, weights, memory, use)
        # Reading the job again spares the registers that would hold it through the loop.
        _store(summed, softmax_step.totals(state), results, batch, read(memory.mailbox, jobs), shape, INDEX)
        release(memory.mailbox, jobs)
        jobs, use = jobs + 1, use + 1
        job = read(memory.mailbox, jobs)
    async_copy.wait_group(0)


@gluon.jit
def sum_other_half(results: Results, batch: Batch, memory: Memory, shape: Shape) -> None:
    """The second consumer of a very wide head. It takes its weights from the first."""
    by_row: gl.constexpr = gl.SliceLayout(1, accumulator(shape.width))
    jobs, use = 0, 0
    job = read(memory.mailbox, jobs)
    while tl.condition(job.splits > 0, disable_licm=True):
        summed = _zeros(shape)
        state = (gl.zeros([CONSUMER_ROWS], gl.float32, by_row), gl.zeros([CONSUMER_ROWS], gl.float32, by_row))
        for _ in tl.range(job.end_step - job.first_step, disable_licm=True):
            wait_until_full(memory.weights, use)
            weights, per_row = memory.weights.parts[0].index(0), memory.weights.parts[1]
            rescale = per_row.index(0).load(by_row)
            summed = _rescaled(summed, rescale, in_any_row(rescale != 1.0, 1))
            state = (per_row.index(1).load(by_row), per_row.index(2).load(by_row))
            summed = _finish_sum(_start_sum(weights, summed, memory, use, shape, 1), weights, memory, use)
            release(memory.weights, use)
            use += 1
        _store(summed, state, results, batch, job, shape, 1)
        release(memory.mailbox, jobs)
        jobs += 1
        job = read(memory.mailbox, jobs)
