"""The `cpu` back end of `route`: a matmul for the logits, and then each token's choice."""

import math
from typing import Any, NamedTuple

import torch

from tilewave.kernels.cpu import maths
from tilewave.ops.linear import cpu as linear
from tilewave.ops.linear.problem import Matmul
from tilewave.ops.norm import cpu as norm
from tilewave.ops.route.problem import MAX_EXPERTS, Route
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, local, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows
from tilewave.runtime.tensor_spec import TensorSpec


class Groups(NamedTuple):
    count: Any
    chosen: Any
    top: Any


def declines(problem: Route) -> str:
    return linear.declines_weight(problem.weight)


def plan(problem: Route) -> CpuPlan:
    routing, tokens = problem.routing, problem.x.shape[0]
    logits = TensorSpec.new("logits", (tokens, problem.weight.shape[0]), torch.float32)
    norming = problem.norming
    before = linear.plan(
        Matmul(norming.out if norming else problem.x, [problem.weight], None, None, 0.0, None, None, logits)
    )
    groups = Groups(routing.groups, routing.chosen_groups, routing.group_top) if routing.groups > 1 else None
    vectors = problem.bias, problem.preference, problem.gains
    rule = routing.experts, routing.scoring, bool(routing.renormalise), float(routing.scale), groups
    task = over_rows(choose, tokens, routing.experts * routing.chosen, logits, *vectors, *rule, *problem.results[:2])
    return CpuPlan([*(norm.plan(norming).tasks if norming else []), *before.tasks, task], [*before.scratch, logits])


def choose(
    item: Value,
    share: Share,
    logits: Array,
    bias: Array | None,
    preference: Array | None,
    gains: Array | None,
    count: Value,
    scoring: str,
    renormalise: bool,
    scale: Value,
    groups: Groups | None,
    experts: Array,
    weights: Array,
) -> None:
    scores, ranks, chosen = local(MAX_EXPERTS), local(MAX_EXPERTS), experts.shape[1]
    for token in share.of(item):
        for lanes in vectors(count):
            biased = logits[token, lanes] + bias[lanes] if bias else logits[token, lanes]
            scores[lanes] = maths.sigmoid(biased) if scoring == "sigmoid" else biased
        if scoring == "softmax":
            _softmax(scores, count)
        elif scoring == "sqrtsoftplus":
            for expert in each(0, count):
                scores[expert] = ir.intrinsic("sqrt", maths.softplus(scores[expert]))
        for lanes in vectors(count):
            ranks[lanes] = scores[lanes] + preference[lanes] if preference else scores[lanes]
        if groups:
            _keep_best_groups(ranks, count, groups)
        total = Variable(maths.zeros()[0] + 1e-20)
        for slot in each(0, chosen):
            experts[token, slot] = expert = _take_best(ranks, count)[0]
            total.value += scores[expert]
        for slot in each(0, chosen):
            expert = experts[token, slot]
            weight = scores[expert] / total.value if renormalise else scores[expert]
            weights[token, slot] = (weight * gains[expert] if gains else weight) * scale
        with when(weights.shape[1] > chosen):
            weights[token, chosen] = maths.sigmoid(logits[token, count])


def _softmax(scores: Array, count: Value) -> None:
    peak = maths.argmax(scores, count)[1]
    for lanes in vectors(count):
        scores[lanes] = maths.exp(scores[lanes] - peak)
    total = maths.total(count, lambda lanes: scores[lanes])
    for lanes in vectors(count):
        scores[lanes] /= total


def _take_best(ranks: Array, count: Value) -> tuple[Value, Value]:
    index, best = maths.argmax(ranks, count)
    ranks[index] = -math.inf
    return index, best


def _keep_best_groups(ranks: Array, count: Value, groups: Groups) -> None:
    size, worth, members = count // groups.count, local(MAX_EXPERTS), local(MAX_EXPERTS)
    for group in each(0, groups.count):
        for lanes in vectors(size):
            members[lanes] = ranks[lanes + group * size]
        worth[group] = 0.0
        for _ in each(0, groups.top):
            worth[group] += _take_best(members, size)[1]
    for _ in each(0, groups.chosen):
        _take_best(worth, groups.count)
    for group in each(0, groups.count):
        with when(worth[group] > -math.inf):
            for lanes in vectors(size):
                ranks[lanes + group * size] = -math.inf
