"""A matmul of activations with weights, checked."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from tilewave.errors import InvalidValueError
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import FLOATS, FP8, QTensorSpec, TensorSpec

MAX_SIZE = 2**30
MOST_FUSED_WEIGHTS = 3  # that every back end takes in one call: as many as Q, K and V

# How a gate's half of the sums acts on the other half. GELU is the tanh form, and "clamped" is gpt-oss's SwiGLU.
Gate = Literal["silu", "gelu", "clamped"]
CLAMP, CLAMPED_SLOPE = 7.0, 1.702


class Settings(NamedTuple):
    weights: int
    epsilon: float
    gate: Gate | None
    rounds: Rounding = None


@dataclass(frozen=True)
class Matmul:
    """sums = x @ weights.T + bias, where the weights' rows follow one another, and x may get an RMS norm first.

    out is the sums, or with a `gate` their first half's activation times their second half; plus the residual.
    """

    x: TensorSpec
    weights: list[TensorSpec]
    bias: TensorSpec | None
    norm: TensorSpec | None
    epsilon: float
    gate: Gate | None
    residual: TensorSpec | None
    out: TensorSpec
    rounds: Rounding = None

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]

    @property
    def gated(self) -> bool:
        return self.gate is not None

    @property
    def rows(self) -> int:
        return self.x.shape[0]

    @property
    def inputs(self) -> int:
        return self.x.shape[1]

    @property
    def columns(self) -> int:
        """Of the sums."""
        return sum(weight.shape[0] for weight in self.weights)

    @property
    def first_columns(self) -> list[int]:
        """Each weight's."""
        return list(accumulate((weight.shape[0] for weight in self.weights[:-1]), initial=0))

    @property
    def quantized(self) -> bool:
        """Whether all the weights are in blocks."""
        return all(isinstance(weight, QTensorSpec) for weight in self.weights)


def weight_name(index: int) -> str:
    return f"weight{index or ''}"


def check(buffers: TensorSpecs, settings: Settings) -> Matmul:
    x = buffers["x"].expect(FLOATS)
    rows, inputs = x.shape
    weights = [buffers[weight_name(index)] for index in range(settings.weights)]
    for weight in weights:
        if not isinstance(weight, QTensorSpec):
            weight.expect([x.dtype, FP8])
        if weight.ndim != 2 or weight.shape[1] != inputs:
            raise InvalidValueError(
                f"weight has shape {list(weight.shape)}; it must be [outputs, {inputs}], to match x's last axis"
            )
    columns = sum(weight.shape[0] for weight in weights)
    if max(rows, columns, inputs) > MAX_SIZE:
        raise InvalidValueError(f"x has {rows} rows and weight is [{columns}, {inputs}]; each may be {MAX_SIZE}")
    out = TensorSpec.new("out", (rows, columns // 2 if settings.gate else columns), x.dtype)
    bias, norm, residual = buffers.get("bias"), buffers.get("norm"), buffers.get("residual")
    return Matmul(
        x=x,
        weights=weights,
        bias=bias and bias.expect(FLOATS, columns),
        norm=norm and norm.expect([x.dtype], inputs),
        epsilon=float(settings.epsilon),
        gate=settings.gate,
        residual=residual and residual.expect([x.dtype], *out.shape),
        out=out,
        rounds=settings.rounds,
    )
