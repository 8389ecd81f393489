"""A product of activations with quantized weights, checked."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.runtime.buffer import FLOATS, Blocks, Buffer
from tilewave.runtime.dispatch import Buffers

FEW_ROWS = 4  # up to here, a product is bound by reading the weights, and uses 8-bit activations
MANY_ROWS = 64  # past here, unpacking the weights once costs less than decoding them for each tile of rows
MAX_SIZE = 2**30


class Part(NamedTuple):
    """Rows of one of the weights."""

    weight: int
    first: int
    end: int


class Settings(NamedTuple):
    weights: int
    epsilon: float
    gated: bool
    unpack: Part | None = None  # give these rows as values, in place of the product


@dataclass(frozen=True)
class Product:
    """out = x' @ weights.T + bias, added to `out` if that is given. The weights' rows follow one another.

    x' is x, or x with RMS normalisation by `norm`, or if `gated` the SiLU of x's first half times its second half.
    """

    x: Buffer
    weights: list[Blocks]
    bias: Buffer | None
    norm: Buffer | None
    out: Buffer
    accumulates: bool
    settings: Settings

    @property
    def results(self) -> list[Buffer]:
        return [self.out]


def weight_name(index: int) -> str:
    return f"weight{index or ''}"


def check(buffers: Buffers, settings: Settings) -> Product:
    x, weights = buffers["x"].expect(FLOATS), []
    for weight in (buffers[weight_name(index)] for index in range(settings.weights)):
        if not isinstance(weight, Blocks):
            raise InvalidTypeError("weight is a Tensor; it must be a QTensor (for a tensor, use PyTorch's linear)")
        if weight.ndim != 2 or weight.shape[1] * (1 + settings.gated) != x.shape[1]:
            raise InvalidValueError(
                f"weight has shape {list(weight.shape)}; it must be [outputs, {x.shape[1]}], to match x's last axis"
            )
        weights.append(weight)
    columns, size = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    if max(x.shape[0], columns, size) > MAX_SIZE:
        raise InvalidValueError(f"x has {x.shape[0]} rows and weight is [{columns}, {size}]; each may be {MAX_SIZE}")
    bias, norm = buffers.get("bias"), buffers.get("norm")
    out = buffers.get("out") or Buffer.new("out", (x.shape[0], columns), x.dtype)
    out.expect([x.dtype], x.shape[0], columns).writable()
    if part := settings.unpack:
        out = Buffer.new("unpacked", (part.end - part.first, size), x.dtype)
    bias, norm = bias and bias.expect(FLOATS, columns), norm and norm.expect(FLOATS, size)
    return Product(x, weights, bias, norm, out, "out" in buffers, settings)
