"""`tree_mask` in the Gluon kernels, which have no registers for a pointer to each score's entry."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.addressing import row_start
from tilewave.kernels.numbers import NEG_INF
from tilewave.ops.attention.jobs import Batch, Sequence


@gluon.jit
def hide_other_branches(
    scores: gl.tensor, batch: Batch, sequence: Sequence, token: gl.tensor, step: gl.tensor, keys: gl.tensor
) -> gl.tensor:
    """Apply the tree to a step's [token, keys]. Each row's entries are packed into a word, 32 at a time."""
    if batch.tree is not None:
        begin = step * keys.shape[0] - sequence.position
        end = gl.minimum(begin + keys.shape[0], batch.tree_width)
        for first in range(gl.maximum(begin, 0), end, 32):
            entries = row_start(batch.tree, (sequence.number, sequence.q_begin + token))
            hidden = token * 0
            for column in range(first, gl.minimum(first + 32, end)):
                seen = gl.load(entries + column * batch.tree.channel_stride, token * batch.group < sequence.rows, 1)
                hidden |= (seen == 0).to(gl.int32) << (column - first)
            place = keys - (sequence.position + first)
            bit = ((place >= 0) & (place < 32)).to(gl.int32) << (place & 31)
            scores = gl.where((hidden[:, None] & bit[None, :]) == 0, scores, NEG_INF)
    return scores
