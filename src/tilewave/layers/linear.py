"""A matmul with weights of any format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.formats.qtensor import QTensor, Stored, format_of
from tilewave.layers.norm import Input, Normed
from tilewave.ops.linear import project
from tilewave.ops.linear.eager import gated
from tilewave.ops.linear.problem import MOST_FUSED_WEIGHTS, Gate
from tilewave.ops.norm import rms_norm
from tilewave.runtime.preference import preferred


@dataclass(frozen=True)
class Linear:
    weights: list[Stored]  # whose rows follow one another; several if their formats differ
    bias: Tensor | None
    scales: Tensor | None = None  # of each output, where the file keeps a factor beside packed weights
    order: Tensor | None = None  # the input of each column, where the file has them in activation order

    @classmethod
    def load(cls, weights: WeightLoader, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Self:
        """One matmul for all the named modules. It has a bias if `bias` demands one, or the checkpoint holds one."""
        rows = {f"{name}.weight": size for name, size in outputs.items()}
        orders = weights.input_orders([list(rows)])
        matrices, scales = weights.scaled_matrices(rows, inputs)
        biases = {f"{name}.bias": size for name, size in outputs.items()}
        biased = bias or any(map(weights.has, biases))
        return cls(matrices, weights.vector(biases) if biased else None, scales, None if orders is None else orders[0])

    def joined(self, other: "Linear") -> "list[Linear]":
        """One matmul for the outputs of both, if the fast kernels would take it; otherwise the two."""
        weights = [*self.weights, *other.weights]
        is_bare = all(part is None for one in (self, other) for part in (one.bias, one.scales, one.order))
        formats = [format_of(weight) for weight in weights if isinstance(weight, QTensor) and len(weight) % 8 == 0]
        is_alike = len(formats) == len(weights) and all(format.has_integers and format.bits for format in formats)
        return [Linear(weights, None)] if is_bare and is_alike and len(weights) <= MOST_FUSED_WEIGHTS else [self, other]

    def __call__(self, x: Input, *, gate: Gate | None = None, residual: Tensor | None = None) -> Tensor:
        """[T, inputs] -> [T, outputs]. With a `gate`: the outputs' first half, activated, times their second half."""
        if self.order is not None:
            x = (rms_norm(*x) if isinstance(x, Normed) else x).index_select(1, self.order)
        x, norm, epsilon = x if isinstance(x, Normed) else (x, None, 0.0)
        multiply = partial(project, norm=norm, epsilon=epsilon, rounds=preferred().rounds_activations)
        if self.scales is not None:
            sums = multiply(x, self.weights) * self.scales
            sums = sums if self.bias is None else sums + self.bias
            out = gated(sums, gate) if gate else sums
            return (out if residual is None else out + residual).to(x.dtype)
        return multiply(x, self.weights, self.bias, gate=gate, residual=residual)
