"""The two warps that feed a program: one chooses the jobs and copies K, the other copies V."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tilewave.kernels.addressing import clamp, row_start
from tilewave.ops.attention.flash import Pages
from tilewave.ops.attention.hopper.pipeline import (
    COLUMNS,
    Ring,
    Shape,
    post,
    prevent_hoisting,
    read,
    release,
    wait_until_empty,
)
from tilewave.ops.attention.jobs import PROGRAMS, TICKET, Batch, Job, Sequence, Work, find_job, item_count
from tilewave.runtime.compat.gluon import barrier, tma_load, view


@gluon.jit
def _lanes() -> gl.tensor:
    """0 to 31. LLVM would work out an `arange` at the kernel's start, and a producer has no registers to keep it in."""
    zeros = gl.zeros([32], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [zeros], gl.int32, False, 1)


@gluon.jit
def _look_up(pages: Pages, job: Job, step: gl.tensor, shape: Shape) -> gl.tensor:
    """The page of each box of a step, one a lane. TMA gives zeros for a page that does not exist, such as -1."""
    key = step * shape.keys + _lanes() % (shape.keys // shape.box) * shape.box
    table = pages.block_table
    entry = row_start(table, (job.sequence.number,)) + key.to(gl.uint32) // pages.size * table.channel_stride
    return gl.load(entry, (key + shape.box > job.sequence.first_key) & (key < job.sequence.end_key), -1)


@gluon.jit
def _copy_box(
    source: tma.tensor_descriptor,
    ring: Ring,
    slot: gl.tensor,
    box: gl.tensor,
    place: gl.tuple,
    landed: gl.shared_memory_descriptor,
    shape: Shape,
) -> None:
    """`place` is the box's (outer, head, token)."""
    boxes: gl.constexpr = shape.keys // shape.box
    for part in gl.static_range(len(ring.parts)):
        tile = ring.parts[part].index(slot)
        pieces = view(tile, [tile.shape[1] // COLUMNS * boxes, 1, 1, shape.box, COLUMNS], 4)
        for block in gl.static_range(tile.shape[1] // COLUMNS):
            start = [place[0], place[1], place[2], part * ring.parts[0].shape[2] + block * COLUMNS]
            tma_load(source, start, landed, pieces.index(block * boxes + box))


@gluon.jit
def _scrub(tile: gl.shared_memory_descriptor, sequence: Sequence, first_key: gl.tensor, shape: Shape) -> None:
    """Zero the values of keys outside the sequence. Their weights are 0, but 0 times a stale NaN is NaN."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0])
    blocks: gl.constexpr = tile.shape[1] // COLUMNS
    pieces = view(tile, [blocks * shape.keys // 8, 8, COLUMNS], 2)
    for piece in range(shape.keys // 8):
        key = first_key + piece * 8
        keys = key + gl.arange(0, 8, gl.SliceLayout(1, layout))[:, None]
        # TMA has zeroed the pages that lie wholly outside.
        if ((key < sequence.first_key) | (key + 8 > sequence.end_key)) & _was_read(sequence, key, shape):
            for block in range(blocks):
                piece_tile = pieces.index(block * (shape.keys // 8) + piece)
                values = piece_tile.load(layout)
                inside = (keys >= sequence.first_key) & (keys < sequence.end_key)
                piece_tile.store(gl.where(inside, values, gl.zeros_like(values)))


@gluon.jit
def _was_read(sequence: Sequence, key: gl.tensor, shape: Shape) -> gl.tensor:
    if shape.box == shape.keys:
        return key >= 0
    else:
        first = key // shape.box * shape.box
        return (first + shape.box > sequence.first_key) & (first < sequence.end_key)


@gluon.jit
def _copy_steps(
    source: tma.tensor_descriptor,
    ring: Ring,
    pages: Pages,
    job: Job,
    counts: gl.tuple,
    shape: Shape,
    VALUES: gl.constexpr,
) -> gl.tuple:
    """Copy a job's tiles into a ring. `counts` is the ring's uses and scrubbed tiles so far.

    This warp shares a scheduler with a consumer's, and each instruction here delays that one. So a step's pages are
    looked up side by side, a step ahead.
    """
    uses, scrubs = counts
    channels: gl.constexpr = ring.parts[0].shape[2] + (len(ring.parts) - 1) * ring.parts[len(ring.parts) - 1].shape[2]
    if pages is not None:
        coming = _look_up(pages, job, job.first_step, shape)
    for step in tl.range(job.first_step, job.end_step, disable_licm=True):
        first_key = step * shape.keys
        slot = wait_until_empty(ring, uses)
        stale = VALUES & ((first_key < job.sequence.first_key) | (first_key + shape.keys > job.sequence.end_key))
        landed = ring.full.index(gl.where(stale, shape.stages, slot))
        mbarrier.expect(landed, 2 * shape.keys * channels)
        if pages is None:
            place = (0 if shape.varlen_keys else job.sequence.number, job.kv_head, job.sequence.k_begin + first_key)
            _copy_box(source, ring, slot, 0, place, landed, shape)
        else:
            found = clamp(coming, -1, pages.count)
            for box in range(prevent_hoisting(shape.keys // shape.box, uses)):  # unrolled, it would be slower
                page = gl.max(gl.where(_lanes() == box, found, -1), 0)
                token = (first_key + box * shape.box).to(gl.uint32) % pages.size if pages.size > shape.box else 0
                _copy_box(source, ring, slot, box, (page, job.kv_head, gl.to_tensor(token).to(gl.int32)), landed, shape)
            coming = _look_up(pages, job, step + 1, shape)
        if stale:
            mbarrier.wait(landed, scrubs & 1)
            for part in gl.static_range(len(ring.parts)):
                _scrub(ring.parts[part].index(slot), job.sequence, first_key, shape)
            fence_async_shared()
            barrier()
            mbarrier.arrive(ring.full.index(slot))
            scrubs += 1
        uses += 1
    return uses, scrubs


@gluon.jit
def _job_for(ticket: gl.tensor, items: gl.tensor, together: gl.tensor, batch: Batch, work: Work, shape: Shape) -> Job:
    """Tickets run through all items for `together` KV heads, whose keys fit in L2, and then for the next ones.

    The heads that are left over come first: at the end, their few short jobs could not even out the long ones.
    """
    end_head = batch.kv_heads - (items * batch.kv_heads - 1 - ticket) // (items * together) * together
    heads = gl.minimum(together, end_head)
    first_head = end_head - heads
    rest = ticket - first_head * items
    job = find_job(batch, work, rest // heads, first_head + rest % heads, shape.rows, shape.keys)
    if job.first_step == job.end_step:  # the pipeline needs a step, so a job with none gets one in which all is hidden
        zero, real = job.splits * 0, job.sequence
        sequence = Sequence(real.number, real.q_begin, real.rows, real.k_begin, real.position, zero, zero)
        job = Job(sequence, job.kv_head, job.item, job.splits, job.first_row, zero, zero, zero, zero + 1)
    return job


@gluon.jit
def lead(
    k: tma.tensor_descriptor,
    keys: Ring,
    mailbox: Ring,
    pages: Pages,
    batch: Batch,
    work: Work,
    together: gl.tensor,
    shape: Shape,
) -> None:
    """Take jobs until none is left: announce each, and copy its keys."""
    items, programs, program = item_count(work), gl.num_programs(0), gl.program_id(0)
    if work.planned != 0:  # beside a decode kernel, some programs leave at once and make room for it
        programs = gl.minimum(programs, gl.load(work.table + PROGRAMS))
    tickets = gl.where(program < programs, items * batch.kv_heads, 0)
    ticket, jobs, counts = program, 0, (0, 0)
    while tl.condition(ticket < tickets, disable_licm=True):  # a producer has few registers to hoist into
        job = _job_for(ticket, items, together, batch, work, shape)
        post(mailbox, jobs, job)
        counts = _copy_steps(k, keys, pages, job, counts, shape, shape.v_is_main)
        jobs += 1
        if work.planned != 0:
            ticket = programs + gl.atomic_add(work.table + TICKET, 1, sem="relaxed")
        else:  # items get shorter, so going back and forth evens out the programs' sums
            ticket = jobs * programs + gl.where(jobs % 2 == 0, program, programs - 1 - program)
    z = jobs * 0
    post(mailbox, jobs, Job(Sequence(z, z, z, z, z, z, z), z, z, z, z, z, z, z, z))


@gluon.jit
def copy_values(v: tma.tensor_descriptor, values: Ring, mailbox: Ring, pages: Pages, shape: Shape) -> None:
    jobs, counts = 0, (0, 0)
    job = read(mailbox, jobs)
    while tl.condition(job.splits > 0, disable_licm=True):
        if not shape.v_is_main:
            counts = _copy_steps(v, values, pages, job, counts, shape, True)
        release(mailbox, jobs)
        jobs += 1
        job = read(mailbox, jobs)
