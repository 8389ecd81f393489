"""The `cpu` back end of `top_keys`. An item takes its queries one after another, with one row of scores."""

import torch

from tilewave.kernels.cpu import maths
from tilewave.ops.top_keys.problem import Selection
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when, where
from tilewave.runtime.cpu.tasks import CpuPlan, Fixed, Task
from tilewave.runtime.tensor_spec import TensorSpec

_ITEMS = 64


def plan(problem: Selection) -> CpuPlan:
    items = min(problem.q.shape[0], _ITEMS)
    scores = TensorSpec.new("scores", (items, problem.most_blocks), torch.int32)
    lists = problem.block_table, problem.sequences, problem.positions
    arrays = problem.q, problem.weights, problem.index, *lists, scores, problem.out
    return CpuPlan(
        [Task(top_keys, items, (*arrays, problem.count, problem.block_size, Fixed(problem.q.shape[2])))], [scores]
    )


def top_keys(
    item: Value,
    q: Array,
    weights: Array | None,
    index: Array,
    block_table: Array,
    sequences: Array,
    positions: Array,
    all_scores: Array,
    out: Array,
    count: Value,
    block_size: Value,
    head_size: int,
) -> None:
    """Scores are kept as integers in the same order."""
    (pages, page_blocks, _), scores = index.shape, all_scores[item]
    for token in each(item, q.shape[0], all_scores.shape[0]):
        table = block_table[ir.clamp(sequences[token], 0, block_table.shape[0] - 1)]
        length = ir.clamp(positions[token], -1, scores.shape[0] * block_size - 1) + 1
        complete = length // block_size
        for block in each(0, complete):
            key = index[ir.clamp(table[block // page_blocks], 0, pages - 1), block % page_blocks]
            bits = _score(q[token], weights and weights[token], key, head_size).view("i32")
            scores[block] = where(bits < 0, -1 - (bits & 0x7FFFFFFF), bits)

        least = Variable(1 - 2**31)  # the lowest score that is chosen, found bit by bit
        for bit in each(0, 32):
            trial = ir.minimum(least.value + (ir.constant(2**31, "i64") >> bit), 2**31 - 1)
            least.value = where(_count_above(scores, complete, trial - 1) >= count, trial, least.value)
        ties, filled = Variable(count - _count_above(scores, complete, least.value)), Variable(0)
        for place in each(0, out.shape[1]):
            out[token, place] = -1
        for block in each(0, complete):
            is_tie = scores[block].equals(least.value)
            with when((scores[block] > least.value) | (is_tie & (ties.value > 0))):
                _list(out[token], filled.value, table, index, block, block_size, block_size)
                filled.value += block_size
                ties.value = where(is_tie, ties.value - 1, ties.value)
        with when(length > complete * block_size):
            _list(out[token], filled.value, table, index, complete, block_size, length % block_size)


def _score(heads: Array, weights: Array | None, key: Array, size: int) -> Value:
    total = Variable(ir.constant(0, "float"))
    for head in each(0, heads.shape[0]):
        query = heads[head]
        score = ir.maximum(0.0, maths.total(size, lambda lanes: query[lanes] * key[lanes]))  # noqa: B023 (it is called at once)
        total.value += score * weights[head] if weights else score
    return total.value


def _count_above(scores: Array, size: Value, limit: Value) -> Value:
    counts = Variable(ir.constant(0, "i32", ir.isa().lanes))
    for lanes in vectors(size):
        counts.value += lanes.padded((scores[lanes] > limit.to("i32")).to("i32", signed=False), 0)
    return maths.across(counts.value).to("i64")


def _list(out: Array, place: Value, table: Array, index: Array, block: Value, block_size: Value, tokens: Value) -> None:
    """The slots of a block's first tokens."""
    pages, page_blocks, _ = index.shape
    first = (ir.clamp(table[block // page_blocks], 0, pages - 1) * page_blocks + block % page_blocks) * block_size
    for offset in each(0, tokens):
        out[place + offset] = first + offset
