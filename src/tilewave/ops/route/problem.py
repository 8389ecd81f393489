"""A choice of experts, checked."""

from dataclasses import dataclass
from typing import Literal

import torch

from tilewave.errors import InvalidValueError
from tilewave.ops.norm import problem as norm
from tilewave.ops.norm.problem import Norm
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec

MAX_EXPERTS = 1024
MAX_CHOSEN = 32


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalise: bool = True  # the chosen scores, to a sum of 1
    scale: float = 1.0
    groups: int = 1  # of consecutive experts. Only those of the best groups can be chosen.
    chosen_groups: int = 1
    group_top: int = 2  # a group counts as the sum of this many of its best

    def __post_init__(self) -> None:
        if self.experts > MAX_EXPERTS or self.chosen > MAX_CHOSEN:
            raise InvalidValueError(
                f"{self.chosen} of {self.experts} experts are chosen; the limits are {MAX_CHOSEN} and {MAX_EXPERTS}"
            )
        group, rest = divmod(self.experts, self.groups)
        too_small = self.groups > 1 and group < self.group_top
        if rest or too_small or self.chosen_groups > self.groups or self.chosen > group * self.chosen_groups:
            grouped = f", in {self.chosen_groups} of {self.groups} groups," if self.groups > 1 else ""
            raise InvalidValueError(f"{self.chosen} of {self.experts} experts{grouped} cannot be chosen")


@dataclass(frozen=True)
class Route:
    """The logits are x @ weight.T + bias, in float32. The experts with the highest score + preference are chosen.

    Their weights are their scores times their gains. If `weight` has one row more than there are experts, the sigmoid
    of that logit follows the routing_weights, for a shared expert.
    """

    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    preference: TensorSpec | None
    gains: TensorSpec | None
    routing: Routing
    norming: Norm | None  # of x, before all this
    results: tuple[TensorSpec, ...]  # the experts, the routing weights, and x after its norm

    @property
    def has_shared(self) -> bool:
        return self.weight.shape[0] > self.routing.experts


def check(buffers: TensorSpecs, settings: tuple[Routing, float]) -> Route:
    routing, epsilon = settings
    x = buffers["x"].expect(FLOATS, "tokens", "inputs")
    tokens, inputs = x.shape
    weight = buffers["weight"].expect([x.dtype], "experts", inputs)
    vectors = map(buffers.get, ("bias", "preference", "gains"))
    bias, preference, gains = (vector and vector.expect(FLOATS, routing.experts) for vector in vectors)
    experts = TensorSpec.new("experts", (tokens, routing.chosen), torch.int32)
    routing_weights = TensorSpec.new(
        "routing_weights", (tokens, routing.chosen + weight.shape[0] - routing.experts), torch.float32
    )
    norming = norm.check({"x": x, "weight": buffers["norm"]}, norm.Settings(epsilon)) if "norm" in buffers else None
    results = experts, routing_weights, *(norming.results if norming else ())
    return Route(x, weight, bias, preference, gains, routing, norming, results)
