"""Cases for `route`. The truth comes from sorting each token's experts in Python."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear.cases import LIMITS
from tilewave.ops.route import Routing, route
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class RouteCase:
    routing: Routing
    vectors: tuple[str, ...] = ()  # of bias, preference, gains and norm
    shared: bool = False
    inputs: int = 200
    dtype: torch.dtype = torch.float16
    tokens: int = 35

    op = "route"

    @property
    def name(self) -> str:
        rules = self.routing
        words = [f"{rules.chosen} of {rules.experts}", rules.scoring, *self.vectors]
        return ",".join(
            [
                type_name(self.dtype),
                *words,
                f"{rules.groups} groups",
                f"{self.tokens} tokens",
                *["shared"] * self.shared,
            ]
        )

    def build(self, device: torch.device) -> Trial:
        random, rules = Random(device), self.routing
        x = random.normal(self.tokens, self.inputs, dtype=self.dtype)
        weight = random.normal(rules.experts + self.shared, self.inputs, dtype=self.dtype)
        vectors = {name: random.normal(rules.experts) for name in self.vectors}
        if "norm" in vectors:
            vectors["norm"] = random.normal(self.inputs, dtype=self.dtype)
        if not x.is_meta:
            weight /= self.inputs**0.5

        def error(result: tuple[Tensor, Tensor, Tensor]) -> float:
            given, want = {name: vector.cpu().double() for name, vector in vectors.items()}, x.cpu().double()
            if "norm" in given:
                want *= given["norm"] / want.square().mean(1, keepdim=True).sqrt()
            normed = result[0].cpu().double()
            rows = [_route_one(logits, rules, given) for logits in normed @ weight.cpu().double().T]
            if not nmse(normed, want) <= LIMITS[self.dtype] or result[1].tolist() != [experts for experts, _ in rows]:
                return torch.inf
            return nmse(result[2], torch.stack([routing_weights for _, routing_weights in rows]))

        return Trial(route, (x, weight, rules), vectors, error, 1e-10)


def _route_one(logits: Tensor, rules: Routing, vectors: dict[str, Tensor]) -> tuple[list[int], Tensor]:
    biased = logits[: rules.experts] + vectors.get("bias", 0)
    powers = biased.exp()
    scorings = {
        "softmax": powers / powers.sum(),
        "sigmoid": powers / (1 + powers),
        "sqrtsoftplus": powers.log1p().sqrt(),
    }
    scores = scorings[rules.scoring]
    ranks = (scores + vectors.get("preference", 0)).tolist()
    size = rules.experts // rules.groups
    groups = [range(first, first + size) for first in range(0, rules.experts, size)]
    groups.sort(key=lambda group: -sum(sorted(ranks[expert] for expert in group)[-rules.group_top :]))
    candidates = [expert for group in groups[: rules.chosen_groups] for expert in group]
    experts = sorted(candidates, key=lambda expert: -ranks[expert])[: rules.chosen]
    routing_weights = scores[experts] / (scores[experts].sum() if rules.renormalise else 1) * rules.scale
    routing_weights *= vectors["gains"][experts] if "gains" in vectors else 1
    return experts, torch.cat([routing_weights, logits[rules.experts :].sigmoid()])


def conformance() -> Iterator[RouteCase]:
    yield RouteCase(Routing(128, 8), shared=True, dtype=torch.bfloat16)
    for tokens in (1, 3, 35):
        yield RouteCase(Routing(40, 4), ("norm", "preference"), shared=True, tokens=tokens)
    yield RouteCase(Routing(5, 2), dtype=torch.float32, tokens=2)
    yield RouteCase(Routing(6, 3, renormalise=False), ("bias", "gains"), dtype=torch.float32)
    yield RouteCase(Routing(40, 6, scoring="sigmoid", scale=2.5, groups=8, chosen_groups=3), ("preference",))
    yield RouteCase(Routing(40, 6, scoring="sqrtsoftplus", scale=1.5), ("preference",))
    yield RouteCase(Routing(24, 2, renormalise=False, groups=4, group_top=1))
