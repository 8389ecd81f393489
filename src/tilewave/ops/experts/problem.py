"""A matmul with chosen experts, checked. A pair is one token with one of its experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewave.errors import InvalidValueError
from tilewave.ops.linear.problem import MAX_SIZE, Gate
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import FLOATS, FP8, INDICES, QTensorSpec, TensorSpec

MAX_EXPERTS = 2**12
MAX_PAIRS = 2**24
GROUPING = ("order", "tile experts")  # what the `group` kernel writes


class Settings(NamedTuple):
    gate: Gate | None
    rounds: Rounding = None
    is_routed_early: bool = False


@dataclass(frozen=True)
class ExpertMatmul:
    """Each pair's product is x @ weight[expert].T + bias[expert], through a `gate` as in `linear`.

    out is the products. With `routing_weights` it is [T, N] instead: their weighted sum, plus the residual. A `shared`
    expert's output is then one more term, with the last weight. The op just before must then have written neither
    `experts`, the routing weights nor the weights, since a kernel reads them while that op ends.
    """

    x: TensorSpec  # [T, A, K], where A's stride may be 0
    weight: TensorSpec
    experts: TensorSpec
    bias: TensorSpec | None
    gate: Gate | None
    routing_weights: TensorSpec | None
    shared: TensorSpec | None
    residual: TensorSpec | None
    products: TensorSpec  # [T, A, N]
    out: TensorSpec
    grouped_rows: int  # in a tile of an earlier call's grouping, if that is among the tensors
    more: TensorSpec | None = None  # a second stack, whose rows follow each expert's in `weight`
    rounds: Rounding = None
    is_routed_early: bool = False  # the op just before has written neither `experts` nor the weights

    @property
    def weights(self) -> list[TensorSpec]:
        return [self.weight, self.more] if self.more else [self.weight]

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]

    @property
    def count(self) -> int:
        """Of all the experts."""
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[2]

    @property
    def pairs(self) -> int:
        return self.experts.numel

    @property
    def rows_each(self) -> float:
        """The pairs of an average expert."""
        return self.pairs / max(self.count, 1)


def check(buffers: TensorSpecs, settings: Settings) -> ExpertMatmul:
    x, weight = buffers["x"].expect(FLOATS), buffers["weight"]
    experts = buffers["experts"].expect(INDICES, "tokens", "chosen")
    tokens, chosen = experts.shape
    if not isinstance(weight, QTensorSpec):
        weight.expect([x.dtype, FP8])
    if weight.ndim != 3:
        raise InvalidValueError(f"weight has shape {list(weight.shape)}; it must be [experts, outputs, inputs]")
    count, columns, inputs = weight.shape
    if more := buffers.get("more"):
        columns += more.shape[1]
    if x.shape not in ((tokens, inputs), (tokens, chosen, inputs)):
        raise InvalidValueError(
            f"x has shape {list(x.shape)}; to match experts and weight it must be [{tokens}, {inputs}] or "
            f"[{tokens}, {chosen}, {inputs}]"
        )
    if count > MAX_EXPERTS or experts.numel > MAX_PAIRS or max(columns, inputs) > MAX_SIZE:
        raise InvalidValueError(
            f"experts has shape {list(experts.shape)} and weight {list(weight.shape)}; the limits are {MAX_PAIRS} "
            f"choices, {MAX_EXPERTS} experts, and {MAX_SIZE} outputs or inputs"
        )
    outputs = columns // 2 if settings.gate else columns
    bias, routing_weights, shared, residual = map(buffers.get, ("bias", "routing_weights", "shared", "residual"))
    products = TensorSpec.new("products" if routing_weights else "out", (tokens, chosen, outputs), x.dtype)
    return ExpertMatmul(
        x=x if x.ndim == 3 else x.unsqueeze(1).broadcast_to((tokens, chosen, inputs)),
        weight=weight,
        experts=experts,
        bias=bias and bias.expect(FLOATS, count, columns),
        gate=settings.gate,
        routing_weights=routing_weights
        and routing_weights.expect([torch.float32], tokens, chosen + (shared is not None)),
        shared=shared and shared.expect([x.dtype], tokens, outputs),
        residual=residual and residual.expect([x.dtype], tokens, outputs),
        products=products,
        out=TensorSpec.new("out", (tokens, outputs), x.dtype) if routing_weights else products,
        grouped_rows=buffers[GROUPING[0]].shape[1] if GROUPING[0] in buffers else 0,
        more=more,
        rounds=settings.rounds,
        is_routed_early=settings.is_routed_early,
    )
