"""The `triton` back end of `route`: `score` or `score_few` multiplies, and `choose` does the rest."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_floats, load_rows, row_start, rows, store_rows
from tilewave.kernels.numbers import INTERPRETED, NEG_INF, decode, encode, operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.norm import portable as norm
from tilewave.ops.route.problem import Route
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target

TILE = tl.constexpr(32)  # tokens, and experts
SPLITS = tl.constexpr(1 if INTERPRETED else 4)  # of the inputs, among programs
TOKENS = tl.constexpr(32 if INTERPRETED else 1)  # of a program that chooses; the interpreter's time goes by operations
LOWEST = tl.constexpr(-3e38)  # the rank of a NaN, which is still above that of an expert that is out
_FEW_TOKENS, _FEW_ELEMENTS = 8, 2**14  # up to these, `score_few` serves


class Rules(NamedTuple):
    experts: tl.constexpr
    chosen: tl.constexpr
    scoring: tl.constexpr
    renormalise: tl.constexpr
    scale: tl.tensor
    groups: tl.constexpr
    chosen_groups: tl.constexpr
    group_top: tl.constexpr
    has_shared: tl.constexpr
    block: tl.constexpr  # a power of two that covers the experts
    splits: tl.constexpr


def plan(problem: Route, target: Target) -> Plan:
    routing, (tokens, inputs) = problem.routing, problem.x.shape
    is_few = tokens <= _FEW_TOKENS and inputs <= _FEW_ELEMENTS
    parts = TensorSpec.new("parts", (1 if is_few else SPLITS.value, tokens, problem.weight.shape[0]), torch.float32)
    scoring = [_score_few(problem, parts, target)] if is_few else _score(problem, parts, target)

    constants = {name: getattr(routing, name) for name in vars(routing).keys() - {"scale"}}
    constants |= {"has_shared": problem.has_shared, "block": power_of_two(routing.experts)}
    constants |= {"splits": parts.shape[0]}
    rules = Rules(scale=float(routing.scale), **{name: tl.constexpr(value) for name, value in constants.items()})
    operands = map(entries, (parts, problem.bias, problem.preference, problem.gains, *problem.results[:2]))
    choosing = Launch(
        "choose",
        choose,
        (ceil_div(tokens, TOKENS.value),),
        (*operands, tokens, rules, target.has_pdl),
        options(target, 1, resident=8),
    )
    return Plan([*scoring, choosing], [parts])


def _score(problem: Route, parts: TensorSpec, target: Target) -> list[Launch]:
    norming = problem.norming
    x = norming.out if norming else problem.x
    (tokens, inputs), lines, is_half = x.shape, problem.weight.shape[0], x.dtype.itemsize == 2
    arguments = (rows(x), rows(problem.weight), entries(parts), tokens, lines, inputs, 128 if is_half else 32)
    grid = (ceil_div(tokens, TILE.value), ceil_div(lines, TILE.value), SPLITS.value)
    settings = options(target, 4, 1 if target.is_amd else 3, resident=2)
    scoring = Launch("score", score, grid, (*arguments, target.has_pdl), settings, "32 x 32, 4 warps", is_half)
    return [*(norm.plan(norming, target).launches if norming else []), scoring]


def _score_few(problem: Route, parts: TensorSpec, target: Target) -> Launch:
    (tokens, inputs), lines, norming = problem.x.shape, problem.weight.shape[0], problem.norming
    block = power_of_two(inputs)
    each = power_of_two(lines) if INTERPRETED else min(_FEW_ELEMENTS // block, 2 if tokens == 1 else 4)
    normed = (rows(norming.weight.unsqueeze(0)), rows(norming.out)) if norming and norming.weight else (None, None)
    operands = (rows(problem.x), rows(problem.weight), *normed, entries(parts), norming and norming.epsilon)
    arguments = (*operands, lines, inputs, block, each, target.has_pdl)
    settings = options(target, min(max(block // 16, 64), 256) // target.wave_size, resident=2)
    return Launch("score_few", score_few, (ceil_div(lines, each), tokens), arguments, settings)


@triton.jit
def score_few(
    x: Rows,
    weight: Rows,
    gains: Rows,
    normed: Rows,
    parts: Rows,
    epsilon: tl.tensor,
    lines: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    LINES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one token and a few experts. Each does the norm for itself, which spares a launch."""
    line, token = tl.program_id(0) * LINES + tl.arange(0, LINES), tl.program_id(1) + tl.arange(0, 1)
    channels = tl.arange(0, BLOCK)
    weights = load_rows(weight, row_start(weight, (line,)), line < lines, channels, INPUTS)
    factors = 1.0 if gains is None else load_floats(gains, (token * 0,), None, channels, INPUTS)
    pdl_wait(USE_PDL)  # the weights are on their way while x is still being made
    values = load_floats(x, (token,), None, channels, INPUTS)
    if gains is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / INPUTS + epsilon) * factors
        store_rows(normed, row_start(normed, (token,)), token * 0 == tl.program_id(0), channels, INPUTS, values)
        values = decode(encode(values, x.base.dtype.element_ty), tl.float32)
    logits = tl.sum(decode(weights, tl.float32) * values, 1)
    tl.store(row_start(parts, (line * 0, tl.program_id(1), line)), logits, line < lines)


@triton.jit
def score(
    x: Rows,
    weight: Rows,
    parts: Rows,
    tokens: tl.tensor,
    lines: tl.tensor,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    dtype: tl.constexpr = x.base.dtype.element_ty
    token, line = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    split = tl.program_id(2)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for step in range(split, (INPUTS + STEP - 1) // STEP, SPLITS):
        channels = step * STEP + tl.arange(0, STEP)
        part = load_rows(x, row_start(x, (token,)), token < tokens, channels, INPUTS)
        weights = load_rows(weight, row_start(weight, (line,)), line < lines, channels, INPUTS)
        sums = tl.dot(operand(part, dtype), tl.trans(operand(weights, dtype)), sums, input_precision="ieee")
    inside = (token < tokens)[:, None] & (line < lines)[None, :]
    tl.store(row_start(parts, (split, token[:, None], line[None, :])), sums, inside)


@triton.jit
def _logits(parts: Rows, token: tl.tensor, line: tl.tensor, inside: tl.tensor, rules: Rules) -> tl.tensor:
    total = 0.0
    for split in tl.static_range(rules.splits):
        total += tl.load(row_start(parts, (token * 0 + split, token, line)), inside, 0.0)
    return total


@triton.jit
def _of_experts(vector: Rows, expert: tl.tensor, rules: Rules) -> tl.tensor:
    return decode(tl.load(row_start(vector, (expert,)), expert < rules.experts, 0.0), tl.float32)


@triton.jit
def _best(ranks: tl.tensor, expert: tl.tensor, rules: Rules) -> tl.tuple:
    """Each token's highest rank, and the first expert that has it."""
    highest = tl.max(ranks, 1, keep_dims=True)
    return highest, tl.min(tl.where(ranks == highest, expert, rules.block), 1, keep_dims=True)


@triton.jit
def _in_best_groups(ranks: tl.tensor, expert: tl.tensor, rules: Rules) -> tl.tensor:
    own_group = expert // (rules.experts // rules.groups)
    worth = tl.full(ranks.shape, NEG_INF, tl.float32)  # of each expert's group
    for group in range(rules.groups):
        members, total = tl.where(own_group == group, ranks, NEG_INF), 0.0
        for _ in tl.static_range(rules.group_top):
            highest, first = _best(members, expert, rules)
            members = tl.where(expert == first, NEG_INF, members)
            total += highest
        worth = tl.where(own_group == group, tl.maximum(total, LOWEST), worth)
    kept = tl.full(ranks.shape, NEG_INF, tl.float32)
    for _ in range(rules.chosen_groups):
        wins = own_group == _best(worth, expert, rules)[1] // (rules.experts // rules.groups)
        kept = tl.where(wins, ranks, kept)
        worth = tl.where(wins, NEG_INF, worth)
    return kept


@triton.jit
def choose(
    parts: Rows,
    bias: Rows,
    preference: Rows,
    gains: Rows,
    experts_out: Rows,
    shares_out: Rows,
    tokens: tl.tensor,
    rules: Rules,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert = tl.arange(0, rules.block)[None, :]
    exists = expert < rules.experts
    logits = _logits(parts, token, expert, exists & (token < tokens), rules)
    logit = _logits(parts, token, token * 0 + rules.experts, (token < tokens) & rules.has_shared, rules)
    if bias is not None:
        logits += _of_experts(bias, expert, rules)
    logits = tl.where(exists, logits, NEG_INF)
    if rules.scoring == "sigmoid":
        scores = 1 / (1 + tl.exp(-logits))
    elif rules.scoring == "sqrtsoftplus":
        small = tl.exp(-tl.abs(logits))  # whose digits would be lost in a sum with 1
        logarithm = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + logarithm)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    ranks = scores if preference is None else scores + _of_experts(preference, expert, rules)
    ranks = tl.where(exists, tl.where(ranks > LOWEST, ranks, LOWEST), NEG_INF)
    if rules.groups > 1:
        ranks = _in_best_groups(ranks, expert, rules)

    # As integers in the same order, since a warp finds the highest of those in one instruction.
    bits = ranks.to(tl.int32, bitcast=True)
    keys, place = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), tl.full(bits.shape, -1, tl.int32)
    for index in range(rules.chosen):
        wins = expert == _best(keys, expert, rules)[1]
        keys, place = tl.where(wins, -(2**31), keys), tl.where(wins, index, place)
    routing_weights = tl.where(place >= 0, scores, 0.0)
    if rules.renormalise:
        routing_weights /= tl.sum(routing_weights, 1, keep_dims=True) + 1e-20
    if gains is not None:
        routing_weights *= _of_experts(gains, expert, rules)
    inside = (token < tokens) & (place >= 0)
    tl.store(row_start(experts_out, (token, place)), expert.broadcast_to(place.shape), inside)
    tl.store(row_start(shares_out, (token, place)), routing_weights * rules.scale, inside)
    if rules.has_shared:
        tl.store(row_start(shares_out, (token, token * 0 + rules.chosen)), 1 / (1 + tl.exp(-logit)), token < tokens)
