"""A consumer's softmax. Its state is the row maximum, and each row's sum in the four lanes that hold the row.

Finding a step's maximum takes a fifth of its instructions, and every exponential waits for it. Any earlier maximum
serves as well while no weight overflows, so a step keeps the one it has, and is weighed again if a sum is too large.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.numbers import NEG_INF
from tilewave.ops.attention import softmax
from tilewave.ops.attention.hopper.pipeline import CONSUMER_ROWS, Shape, accumulator, in_any_row
from tilewave.ops.attention.hopper.tree import hide_other_branches
from tilewave.ops.attention.jobs import Batch, Job
from tilewave.ops.attention.softmax import Scoring

_LARGEST_SUM = gl.constexpr(2.0**14)  # of a lane's weights in one step; float16 ends at 65504
_LANES = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


@gluon.jit
def first_state(shape: Shape) -> gl.tuple:
    row_max = gl.full([CONSUMER_ROWS], NEG_INF, gl.float32, gl.SliceLayout(1, accumulator(shape.keys)))
    return row_max, gl.zeros([CONSUMER_ROWS, 4], gl.float32, _LANES)


@gluon.jit
def totals(state: gl.tuple) -> gl.tuple:
    """The row maximum and the row sum."""
    return state[0], gl.convert_layout(gl.sum(state[1], 1), state[0].type.layout, assert_trivial=True)


@gluon.jit
def to_logits(
    products: gl.tensor, step: gl.tensor, token: gl.tensor, job: Job, batch: Batch, scoring: Scoring
) -> gl.tuple:
    """As `softmax.to_logits`, with the keys that a row does not see hidden."""
    scores, factor = softmax.to_logits(products, scoring, scoring.scale, False)
    if (step < job.first_clear) | (step >= job.end_clear):
        keys = step * products.shape[1] + gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
        scores = softmax.hide_later(scores, batch, job.sequence, token, keys)
        scores = hide_other_branches(scores, batch, job.sequence, token, step, keys)
        if step < job.first_clear:
            scores = softmax.hide_earlier(scores, batch, job.sequence, token, keys)
    return scores, factor


@gluon.jit
def _sum_in_turn(parts: gl.tensor, so_far: gl.tensor) -> gl.tensor:
    """Add up the first axis, onto `so_far` unless it is None. From 3.9 on `gl.sum` makes a tree, which spills."""
    if parts.shape[0] == 1:
        part = gl.convert_layout(gl.sum(parts, 0), accumulator(8), assert_trivial=True)
        return part if so_far is None else so_far + part
    else:
        first, second = parts.reshape(2, parts.shape[0] // 2, CONSUMER_ROWS, 8).permute(1, 2, 3, 0).split()
        return _sum_in_turn(second, _sum_in_turn(first, so_far))


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    columns = _sum_in_turn(weights.reshape(CONSUMER_ROWS, weights.shape[1] // 8, 8).permute(1, 0, 2), None)
    return gl.convert_layout(gl.sum(columns.reshape(CONSUMER_ROWS, 4, 2), 2), _LANES, assert_trivial=True)


@gluon.jit
def _paired(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounded, two to a word. The compiler would move its own rounding below the branch, and then spill."""
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    low, high = weights.reshape(CONSUMER_ROWS, weights.shape[1] // 2, 2).split()
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, False, 1)


@gluon.jit
def as_operand(pairs: gl.tensor, shape: Shape, dtype: gl.constexpr) -> gl.tensor:
    """The same registers, as wgmma takes them."""
    weights = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).reshape(CONSUMER_ROWS, shape.keys)
    layout: gl.constexpr = gl.DotOperandLayout(0, accumulator(shape.width), 2)
    return gl.convert_layout(weights.to(dtype, bitcast=True), layout, assert_trivial=True)


@gluon.jit
def online_softmax(logits: gl.tuple, state: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """A step's weights under the true maximum, in pairs; the factor for the values summed so far; and the new state."""
    scores, factor = logits
    row_max, lane_sums = state
    # A warp has a scheduler almost to itself, so one long chain of maxima would leave it waiting: take four short ones.
    quarters = gl.max(scores.reshape(CONSUMER_ROWS, scores.shape[1] // 32, 32), 1)
    step_max = gl.convert_layout(gl.max(quarters, 1), row_max.type.layout, assert_trivial=True)
    weights, rescale, row_max = softmax.online_softmax(scores, factor, row_max, step_max)
    by_lane = gl.convert_layout(rescale, gl.SliceLayout(1, _LANES), assert_trivial=True)
    return _paired(weights, dtype), rescale, (row_max, lane_sums * by_lane[:, None] + _lane_sums(weights))


@gluon.jit
def weigh_lazily(logits: gl.tuple, state: gl.tuple, dtype: gl.constexpr, INDEX: gl.constexpr) -> gl.tuple:
    """As `online_softmax`, and whether the maximum moved. A row with no key yet gives NaN, and so is weighed again."""
    scores, factor = logits
    row_max, lane_sums = state
    exact = gl.exp2(gl.fma(scores, gl.full_like(scores, factor), gl.broadcast(-row_max[:, None], scores)[0]))
    pairs, sums = _paired(exact, dtype), _lane_sums(exact)
    rescale, after = gl.full_like(row_max, 1.0), (row_max, lane_sums + sums)
    moved = in_any_row(~(sums < _LARGEST_SUM), INDEX)
    if moved:
        pairs, rescale, after = online_softmax(logits, state, dtype)
    return pairs, rescale, after, moved
