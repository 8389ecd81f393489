"""The `cpu` back end of `sample`. An item is a row."""

import math

import torch

from tilewave.kernels.cpu import maths
from tilewave.ops.sample.problem import KEYS, LANES, MIXERS, NOT_FINITE, Row, Sample
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, local, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when, where
from tilewave.runtime.cpu.tasks import CpuPlan, Task
from tilewave.runtime.tensor_spec import TensorSpec


def plan(problem: Sample) -> CpuPlan:
    weights = TensorSpec.new("weights", problem.logits.shape, torch.float32)
    return CpuPlan(
        [Task(sample, weights.shape[0], (problem.logits, problem.settings, weights, problem.out))], [weights]
    )


def sample(row: Value, all_logits: Array, settings: Array, all_weights: Array, out: Array) -> None:
    logits, weights, size = all_logits[row], all_weights[row], all_logits.shape[1]
    temperature, top_k, top_p, min_p, key = (settings[row, field] for field in range(len(Row._fields)))
    likeliest, peak = maths.argmax(logits, size)
    has_nan = maths.total(size, lambda lanes: where(logits[lanes].differs(logits[lanes]), 1.0, 0.0)) > 0.0
    is_broken = has_nan | abs(peak).equals(math.inf)
    out[row] = where(is_broken, NOT_FINITE, likeliest)
    ir.return_if(is_broken | temperature.equals(0.0))

    least = Variable(ir.constant(-math.inf, "float"))
    with when((top_k > 0.0) & (top_k < size.to("float"))):
        least.value = _cut(logits, size, top_k)
    for lanes in vectors(size):
        weights[lanes] = where(logits[lanes] < least.value, 0.0, maths.exp((logits[lanes] - peak) / temperature))
    allowed = top_p * maths.total(size, lambda lanes: weights[lanes])
    for lanes in vectors(size):
        weights[lanes] = where(weights[lanes] < min_p, 0.0, weights[lanes])

    draws, is_rejected = Variable(0), Variable(ir.constant(1, "i1"))
    with ir.repeat(lambda: is_rejected.value):
        out[row] = token = _draw(weights, size, *(_uniform(key, draws.value + number) for number in (1, 2)))
        draws.value += 2
        ir.return_if(top_p.equals(1.0))
        for lanes in vectors(size):
            weights[lanes] = where(logits[lanes] <= logits[token], 0.0, weights[lanes])
        likelier = maths.total(size, lambda lanes: weights[lanes])
        is_rejected.value = (likelier >= allowed) & (likelier > 0.0)


def _cut(logits: Array, size: Value, count: Value) -> Value:
    """A number that just the `count` largest logits and their ties reach, found bit by bit in the floats' order."""

    def as_float(rank: Value) -> Value:
        return where(rank >= 2**31, rank - 2**31, 2**32 - 1 - rank).to("i32").view("float")

    rank, bit = Variable(0), Variable(2**31)
    with ir.repeat(lambda: bit.value > 0):
        trial = as_float(rank.value + bit.value)
        reached = maths.total(size, lambda lanes: where(logits[lanes] >= trial, 1.0, 0.0))
        rank.value += where(reached >= count, bit.value, 0)
        bit.value = where(reached.equals(count), 0, bit.value >> 1)
    return as_float(rank.value)


def _draw(weights: Array, size: Value, lane_draw: Value, token_draw: Value) -> Value:
    sums, width = local(LANES), ir.minimum(size, LANES)
    for lanes in vectors(LANES):
        sums[lanes] = 0.0
    for first in each(0, size, LANES):
        for lanes in vectors(ir.minimum(size - first, LANES)):
            sums[lanes] += weights[lanes + first]
    return _pick(weights, _pick(sums, ir.constant(0, "i64"), width, 1, lane_draw), size, LANES, token_draw)


def _pick(weights: Array, first: Value, end: Value, step: int, draw: Value) -> Value:
    """The index at which the weights' running sum passes that share of their total."""
    total, chosen = Variable(ir.constant(0, "double")), Variable(first)
    for index in each(first, end, step):
        total.value += weights[index].to("double")
    goal, index_now = draw * total.value.to("float"), Variable(first)
    total.value = 0.0
    with ir.repeat(lambda: (index_now.value < end) & (total.value.to("float") <= goal)):
        weight = weights[index_now.value]
        total.value += weight.to("double")
        chosen.value = where(weight > 0.0, index_now.value, chosen.value)
        index_now.value += step
    return chosen.value


def _uniform(key: Value, number: Value) -> Value:
    bits = key.to("i32") + number.to("i32") * MIXERS[0]
    bits = (bits ^ bits >> 16) * MIXERS[1]
    bits = (bits ^ bits >> 13) * MIXERS[2]
    return ((bits ^ bits >> 16) >> 8).to("float") / KEYS
