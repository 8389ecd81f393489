"""The arithmetic between attention's two matmuls. Both kernel back ends use it.

Logits are kept in base 2, so that each weight costs one exp2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows
from tilewave.kernels.numbers import LOG2_E, NEG_INF
from tilewave.ops.attention.jobs import Batch, Sequence


class Scoring(NamedTuple):
    """How products of queries and keys become logits. An option that is off is None."""

    scale: tl.tensor
    k_scales: Rows  # [KV head]
    softcap: tl.tensor
    alibi_slopes: Rows  # [batch, head]
    mask: Rows  # [batch, head, query, key]
    plain: tl.constexpr  # a positive scale and no bias: scaling can wait, and fuse with subtracting the maximum


@triton.jit
def _tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    result = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    if PRECISE:  # near 0 that difference cancels, which float32 results would show
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        result = tl.where(square < 0.0625, series, result)
    return result


@triton.jit
def to_logits(products: tl.tensor, scoring: Scoring, scale: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    """Scale and cap. Returns scores and a positive factor, whose product is the logits."""
    if scoring.plain:
        return products, scale * LOG2_E
    elif scoring.softcap is not None:
        return _tanh(products * (scale / scoring.softcap), PRECISE) * (scoring.softcap * LOG2_E), 1.0
    else:
        return products * (scale * LOG2_E), 1.0


@triton.jit
def hide_earlier(scores: tl.tensor, batch: Batch, sequence: Sequence, token: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Apply the window's left edge and the start of the sequence to [token, keys]."""
    first = tl.maximum(sequence.position + token - batch.left, sequence.first_key)
    return tl.where(keys[None, :] >= first[:, None], scores, NEG_INF)


@triton.jit
def hide_later(scores: tl.tensor, batch: Batch, sequence: Sequence, token: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Apply the causal rule or the window's right edge, and the end of the sequence."""
    last = tl.minimum(sequence.position + token + batch.right, sequence.end_key - 1)
    return tl.where(keys[None, :] <= last[:, None], scores, NEG_INF)


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract, also in a row that has seen nothing yet."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def online_softmax(scores: tl.tensor, factor: tl.tensor, row_max: tl.tensor, step_max: tl.tensor) -> tl.tuple:
    """One step of the online softmax. Returns the weights, the factor for all earlier sums, and the new maximum."""
    new_max = tl.maximum(row_max, step_max * factor)
    offset = finite(new_max)
    return tl.exp2(scores * factor - offset[:, None]), tl.exp2(row_max - offset), new_max


@triton.jit
def normalizer(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """The factor that turns summed values into the output, and the base-2 LSE. `sink` is a logit, or None."""
    gain = 1.0
    if sink is not None:
        new_max = tl.maximum(row_max, sink * LOG2_E)
        gain = tl.exp2(row_max - finite(new_max))
        row_sum = row_sum * gain + tl.exp2(sink * LOG2_E - finite(new_max))
        row_max = new_max
    return tl.where(row_sum == 0.0, 0.0, gain / row_sum), row_max + tl.log2(row_sum)
