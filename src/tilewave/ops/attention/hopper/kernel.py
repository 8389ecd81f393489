"""The Hopper attention kernel: one persistent program on each SM, whose warps each keep to one role."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewave.kernels.addressing import Rows
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.attention.flash import Pages
from tilewave.ops.attention.hopper.consumers import Memory, consume, sum_other_half
from tilewave.ops.attention.hopper.pipeline import CONSUMER_ROWS, Shape, new_mailbox, new_ring, new_weights, tiles
from tilewave.ops.attention.hopper.producers import copy_values, lead
from tilewave.ops.attention.jobs import Batch, Work
from tilewave.ops.attention.results import Results
from tilewave.ops.attention.softmax import Scoring


@gluon.jit
def flash_hopper(
    q: Rows,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    pages: Pages,
    results: Results,
    batch: Batch,
    work: Work,
    scoring: Scoring,
    together: gl.tensor,
    shape: Shape,
) -> None:
    q_tiles = tiles(k.dtype, shape.rows // CONSUMER_ROWS, CONSUMER_ROWS, shape.main, shape.tail)
    k_readers: gl.constexpr = 1 if shape.share_rows and not shape.v_is_main else shape.consumers
    keys = new_ring(tiles(k.dtype, shape.stages, shape.keys, shape.main, shape.tail), k_readers)
    if shape.v_is_main:
        values = keys
    else:
        v_tiles = tiles(k.dtype, shape.stages, shape.keys, shape.value_main, shape.value_tail)
        values = new_ring(v_tiles, shape.consumers)
    mailbox = new_mailbox(shape.consumers + 1)
    weights = new_weights(k.dtype, shape.keys) if shape.share_rows else mailbox  # never used otherwise
    memory = Memory(q_tiles, keys, values, mailbox, weights)
    fence_async_shared()
    pdl_wait(True)

    # An SM has 512 registers for each of a warpgroup's threads. The first consumer gets what the others leave.
    if shape.share_rows:
        gl.warp_specialize(
            [
                (consume, (q, results, batch, scoring, memory, shape, 0)),
                (sum_other_half, (results, batch, memory, shape)),
                (lead, (k, keys, mailbox, pages, batch, work, together, shape)),
                (copy_values, (v, values, mailbox, pages, shape)),
            ],
            [4, 1, 1],
            [208, 48, 48],
        )
    elif shape.consumers == 2:
        gl.warp_specialize(
            [
                (consume, (q, results, batch, scoring, memory, shape, 0)),
                (consume, (q, results, batch, scoring, memory, shape, 1)),
                (lead, (k, keys, mailbox, pages, batch, work, together, shape)),
                (copy_values, (v, values, mailbox, pages, shape)),
            ],
            [4, 1, 1],
            [240, 32, 32],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (q, results, batch, scoring, memory, shape, 0)),
                (consume, (q, results, batch, scoring, memory, shape, 1)),
                (consume, (q, results, batch, scoring, memory, shape, 2)),
                (lead, (k, keys, mailbox, pages, batch, work, together, shape)),
                (copy_values, (v, values, mailbox, pages, shape)),
            ],
            [4, 4, 1, 1],
            [160, 160, 32, 32],
        )
