"""A mixture of experts, in place of the feed-forward network."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import ModelError
from tilewave.formats.qtensor import Stored, each_plane
from tilewave.layers.activations import Activation, activate, first_matrices, fused
from tilewave.layers.config import Config
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import Input, Normed
from tilewave.ops.experts import project_experts
from tilewave.ops.route import Routing, route
from tilewave.runtime.preference import preferred
from tilewave.runtime.tensor_spec import Tensors


def read_routing(checkpoint: Checkpoint, *, renormalise: bool = True) -> Routing:
    """The highest scores of a softmax."""
    count = checkpoint.size("num_experts", "n_routed_experts", "num_local_experts")
    chosen = checkpoint.size("top_k_experts", "num_experts_per_tok")
    with checkpoint.reading_settings():
        return Routing(count, chosen, renormalise=renormalise)


@dataclass(frozen=True)
class Router:
    weight: Tensor  # a row for each expert, and then one for a shared expert that has a gate
    routing: Routing
    bias: Tensor | None
    preference: Tensor | None
    gains: Tensor | None

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, routing: Routing, *, shared_gate: bool = False) -> Self:
        def optional(name: str) -> Tensor | None:
            return weights.tensor(name, routing.experts, dtype=torch.float32) if weights.has(name) else None

        weight = weights.tensor("gate.weight", routing.experts, config.hidden_size)
        if shared_gate:
            weight = torch.cat([weight, weights.tensor("shared_expert_gate.weight", 1, config.hidden_size)])
        vectors = map(optional, ("gate.bias", "gate.e_score_correction_bias", "gate.per_expert_scale"))
        bias, preference, gains = vectors
        return cls(weight, routing, bias, preference, gains)

    @property
    def gates_shared(self) -> bool:
        return len(self.weight) > self.routing.experts

    def __call__(self, x: Input) -> tuple[Tensor, Tensor, Tensor]:
        """x after its norm, each token's experts, and their routing weights."""
        vectors: dict[str, Any] = {"bias": self.bias, "preference": self.preference, "gains": self.gains}
        x, norm, epsilon = x if isinstance(x, Normed) else (x, None, 0.0)
        return route(x, self.weight, self.routing, **vectors, norm=norm, epsilon=epsilon)


class Stack(NamedTuple):
    weight: Stored  # [experts, outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # [experts, outputs], where the file keeps a factor beside packed weights
    more: Stored | None = None  # further outputs, where weights stay in their file and so cannot be joined
    order: Tensor | None = None  # [experts, inputs]: the input of each column, where those are in activation order

    @property
    def is_plain(self) -> bool:
        return self.scales is None and self.order is None

    def __call__(self, x: Tensor, experts: Tensor, **options: Any) -> Tensor:
        """Without the scales."""
        if self.order is not None:
            x = (x if x.ndim == 3 else x[:, None]).take_along_dim(self.order[experts].long(), 2)
        rounds = preferred().rounds_activations
        return project_experts(x, self.weight, experts, self.bias, more=self.more, rounds=rounds, **options)


@dataclass(frozen=True)
class Experts:
    gate_up: list[Stack]  # two if their formats differ
    gate: Activation
    down: Stack

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, count: int) -> Self:
        inner, outer = weights.checkpoint.size("moe_intermediate_size", "intermediate_size"), config.hidden_size
        parts = first_matrices(config.gate, inner, is_joined=weights.has("gate_up_proj"))
        gate_up = load_stacks(weights, count, parts, outer)
        (down,) = load_stacks(weights, count, {"down_proj": outer}, inner)
        return cls(gate_up, config.gate, down)

    def __call__(
        self,
        x: Tensor,
        experts: Tensor,
        routing_weights: Tensor,
        shared: Tensor | None = None,
        residual: Tensor | None = None,
        is_routed_early: bool = False,
    ) -> Tensor:
        """They are routed early if another op has come since `experts` was written."""
        grouping: Tensors = {}
        gate = fused(self.gate) if len(self.gate_up) == 1 and self.gate_up[0].is_plain else None
        halves = [
            self._project(x, stack, experts, gate=gate, grouping=grouping, is_routed_early=is_routed_early)
            for stack in self.gate_up
        ]
        inner = torch.cat(halves, 2) if halves[1:] else halves[0]
        inner = inner if gate else activate(inner, self.gate).to(x.dtype)
        if self.down.scales is not None:
            products = self._project(inner, self.down, experts, grouping=grouping)
            terms = products if shared is None else torch.cat([products, shared[:, None]], 1)
            mixed = (terms * routing_weights[..., None]).sum(1)
            return (mixed if residual is None else mixed + residual).to(x.dtype)
        mixing = {"routing_weights": routing_weights, "shared": shared, "residual": residual}
        return self.down(inner, experts, **mixing, grouping=grouping)

    def _project(self, x: Tensor, stack: Stack, experts: Tensor, **options: Any) -> Tensor:
        if stack.scales is None:
            return stack(x, experts, **options)
        sums = stack._replace(bias=None)(x, experts, **options) * stack.scales[experts]
        return sums if stack.bias is None else sums + stack.bias[experts] * (experts >= 0)[..., None]


def load_stacks(weights: WeightLoader, count: int, outputs: dict[str, int], inputs: int) -> list[Stack]:
    """A file may hold each expert's matrices apart, or stacked, or stacked and transposed."""
    first, size = next(iter(outputs.items()))
    stored, scales, biases, order = weights.info(first), None, None, None
    if weights.has(f"0.{first}.weight"):
        apart = {f"{expert}.{name}.weight": rows for expert in range(count) for name, rows in outputs.items()}
        order = weights.input_orders([[f"{expert}.{name}.weight" for name in outputs] for expert in range(count)])
        whole, scales = weights.joining().scaled_matrices(apart, inputs)
        if len(whole) > 1:
            raise ModelError(f"a layer's experts in {weights.checkpoint.description} are not all quantized alike")
        stacks = [each_plane(whole[0], lambda plane: plane.unflatten(0, (count, -1)))]
        scales = None if scales is None else scales.view(count, -1)
    elif stored and stored.shape == [count, inputs, size] != [count, size, inputs] and len(outputs) == 1:
        stacks = [weights.tensor(first, count, inputs, size).mT.contiguous()]
    else:
        stacks, scales = weights.scaled_matrices(outputs, inputs, stacked=count)
    if weights.has(f"{first}_bias"):
        biases = torch.cat([weights.tensor(f"{name}_bias", count, rows) for name, rows in outputs.items()], 1)
    if weights.layout == "file" and len(stacks) == 2:
        return [Stack(stacks[0], biases, scales, stacks[1])]
    sizes = [stack.shape[1] for stack in stacks]
    parts = ([None] * len(sizes) if joined is None else joined.split(sizes, 1) for joined in (biases, scales))
    return [stack._replace(order=order) for stack in map(Stack, stacks, *parts)]


@dataclass(frozen=True)
class Mixture:
    router: Router
    experts: Experts
    shared: Mlp | None = None  # an expert that every token takes

    @classmethod
    def load(
        cls, weights: WeightLoader, config: Config, routing: Routing, *, shared_size: int = 0, shared_gate: bool = False
    ) -> Self:
        router = Router.load(weights, config, routing, shared_gate=shared_gate)
        experts = Experts.load(weights / "experts", config, routing.experts)
        return cls(router, experts, Mlp.load(weights / "shared_experts", config, shared_size) if shared_size else None)

    def __call__(self, x: Input, residual: Tensor | None = None) -> Tensor:
        normed, experts, routing_weights = self.router(x)
        if not self.shared:
            return self.experts(normed, experts, routing_weights, None, residual)
        shared, residual = (
            (self.shared(normed), residual) if self.router.gates_shared else (None, self.shared(normed, residual))
        )
        return self.experts(normed, experts, routing_weights, shared, residual, is_routed_early=True)
