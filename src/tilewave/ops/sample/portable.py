"""The `triton` back end of `sample`. A program takes one row, in one pass if greedy, and else in a few."""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, row_start, rows
from tilewave.kernels.numbers import LOG2_E, NEG_INF
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.sample import problem as conventions
from tilewave.ops.sample.problem import Sample
from tilewave.runtime.launch import Launch, Plan, options
from tilewave.target import Target

LANES = tl.constexpr(conventions.LANES)
DEPTH = tl.constexpr(conventions.MAX_VOCABULARY // conventions.LANES)  # the most tokens in a lane
NOT_FINITE = tl.constexpr(conventions.NOT_FINITE)
GOLDEN, FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, conventions.MIXERS)
INF = tl.constexpr(float("inf"))


class Logits(NamedTuple):
    start: tl.tensor
    count: tl.tensor


def plan(problem: Sample, target: Target) -> Plan:
    count, vocabulary = problem.logits.shape
    arguments = (
        rows(problem.logits, gcd(problem.logits.vector, vocabulary)),
        entries(problem.settings),
        entries(problem.out),
        vocabulary,
        target.has_pdl,
    )
    threads = 256 if target.capability >= 100 else 512  # on Blackwell, the 128 registers that 512 leave are too few
    return Plan([Launch("sample", sample, (count,), arguments, options(target, threads // target.wave_size, 1, 1))])


@triton.jit
def _load(logits: Logits, tokens: tl.tensor) -> tl.tensor:
    return tl.load(logits.start + tokens, tokens < logits.count, NEG_INF)


@triton.jit
def _lane_peaks(logits: Logits) -> tl.tensor:
    """The largest logit of each lane. A NaN counts as infinity."""
    peaks = tl.full([LANES], NEG_INF, tl.float32)
    for first in tl.range(0, logits.count, LANES, loop_unroll_factor=2):
        x = _load(logits, first + tl.arange(0, LANES))
        peaks = tl.maximum(peaks, tl.where(x == x, x, INF))
    return peaks


@triton.jit
def _likeliest(logits: Logits) -> tl.tensor:
    peaks, tokens = tl.full([LANES], NEG_INF, tl.float32), tl.arange(0, LANES)
    for first in tl.range(0, logits.count, LANES, loop_unroll_factor=2):
        x = _load(logits, first + tl.arange(0, LANES))
        x = tl.where(x == x, x, INF)
        tokens = tl.where(x > peaks, first + tl.arange(0, LANES), tokens)
        peaks = tl.maximum(peaks, x)
    peak = tl.max(peaks)
    return tl.where(tl.abs(peak) < INF, tl.min(tl.where(peaks == peak, tokens, logits.count)), NOT_FINITE)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same rank, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A float from `low` up to, but not including, `high`, which halves the floats between them."""
    a, b = _ordered(low.to(tl.int32, bitcast=True)), _ordered(high.to(tl.int32, bitcast=True))
    middle = _ordered((a & b) + ((a ^ b) >> 1)).to(tl.float32, bitcast=True)
    return tl.where(middle < high, middle, low)  # the two zeros differ in rank and not in value


@triton.jit
def _survey(logits: Logits, pivot: tl.tensor) -> tl.tuple:
    """How many logits exceed the pivot, the least of those, and the largest of the others."""
    count, least, most = (
        tl.zeros([LANES], tl.int32),
        tl.full([LANES], INF, tl.float32),
        tl.full([LANES], NEG_INF, tl.float32),
    )
    for first in range(0, logits.count, LANES):
        x = _load(logits, first + tl.arange(0, LANES))
        count += (x > pivot).to(tl.int32)
        least = tl.minimum(least, tl.where(x > pivot, x, INF))
        most = tl.maximum(most, tl.where(x > pivot, NEG_INF, x))
    return tl.sum(count), tl.min(least), tl.max(most)


@triton.jit
def _kth_largest(logits: Logits, peaks: tl.tensor, k: tl.tensor) -> tl.tensor:
    """By bisection. The k-th largest of the lanes' peaks needs no pass, and is most often the answer itself."""
    low, high = tl.min(peaks), tl.max(peaks)
    while low < high:
        pivot = _between(low, high)
        if tl.sum((peaks > pivot).to(tl.int32)) >= k:
            low = tl.min(tl.where(peaks > pivot, peaks, INF))
        else:
            high = tl.max(tl.where(peaks > pivot, NEG_INF, peaks))

    low, high = tl.where(k <= LANES, low, NEG_INF), tl.max(peaks)
    passes = 0
    while low < high:
        count, least_above, most_below = _survey(logits, tl.where(passes < 3, low, _between(low, high)))
        low, high = tl.where(count >= k, least_above, low), tl.where(count >= k, high, most_below)
        passes += 1
    return low


@triton.jit
def _weights_of(x: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.exp2((x - peak) * sharpness)


@triton.jit
def _pick(weights: tl.tensor, key: tl.tensor, number: tl.tensor) -> tl.tensor:
    """An index, drawn in proportion to `weights` with the key's random number of that `number`."""
    bits = key + number * GOLDEN
    bits = (bits ^ (bits >> 16)) * FIRST_MIXER
    bits = (bits ^ (bits >> 13)) * SECOND_MIXER
    draw = ((bits ^ (bits >> 16)) >> 8).to(tl.float32) / 16777216.0
    totals = tl.where(weights > 0, tl.cumsum(weights), 0.0)
    return tl.min(tl.where(totals > draw * tl.max(totals), tl.arange(0, weights.shape[0]), weights.shape[0] - 1))


@triton.jit
def _draw(logits: Logits, peak: tl.tensor, least: tl.tensor, rule: tl.tuple) -> tl.tensor:
    """Draw among the logits from `least` up, until a token stands within top-p."""
    sharpness, top_p, min_p, key = rule
    sums, everything = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    for first in tl.range(0, logits.count, LANES, loop_unroll_factor=2):
        x = _load(logits, first + tl.arange(0, LANES))
        weights = tl.where(x >= least, _weights_of(x, peak, sharpness), 0.0)
        everything += weights
        sums += tl.where(weights >= min_p, weights, 0.0)
    allowed = top_p * tl.sum(everything)

    token, number = 0, tl.full([], 1, tl.uint32)
    rejected, stands = NEG_INF, False
    while not stands:
        lane = _pick(sums, key, number)
        in_lane = _load(logits, lane + tl.arange(0, DEPTH) * LANES)
        lane_weights = _weights_of(in_lane, peak, sharpness)
        kept = (in_lane >= least) & (in_lane > rejected) & (lane_weights >= min_p)
        token = lane + _pick(tl.where(kept, lane_weights, 0.0), key, number + 1) * LANES
        number += 2
        rejected = _load(logits, token)
        stands = (top_p >= 1) | (rejected == peak)
        if not stands:
            sums = tl.zeros([LANES], tl.float32)
            for first in tl.range(0, logits.count, LANES, loop_unroll_factor=2):
                x = _load(logits, first + tl.arange(0, LANES))
                sums += tl.where(x > rejected, _weights_of(x, peak, sharpness), 0.0)
            stands = tl.sum(sums) < allowed
    return token


@triton.jit
def sample(all_logits: Rows, settings: Rows, out: Rows, vocabulary: tl.tensor, USE_PDL: tl.constexpr) -> None:
    pdl_wait(USE_PDL)
    row = tl.program_id(0)
    logits = Logits(row_start(all_logits, (row,)), vocabulary // all_logits.vector * all_logits.vector)
    fields = row_start(settings, (row,))
    temperature, top_k = tl.load(fields), tl.load(fields + 1).to(tl.int32)
    if temperature == 0:
        token = _likeliest(logits)
    else:
        peaks = _lane_peaks(logits)
        peak, token = tl.max(peaks), NOT_FINITE
        if tl.abs(peak) < INF:
            least = NEG_INF
            if (top_k > 0) & (top_k < vocabulary):
                least = _kth_largest(logits, peaks, top_k)
            rule = (LOG2_E / temperature, tl.load(fields + 2), tl.load(fields + 3), tl.load(fields + 4).to(tl.uint32))
            token = _draw(logits, peak, least, rule)
    tl.store(row_start(out, (row,)), token)
