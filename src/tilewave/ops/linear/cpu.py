"""The `cpu` back end of `linear`. An item is a block of outputs for a block of tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilewave.formats.codec import FLOAT_TYPES
from tilewave.kernels.cpu import activations, maths, matmul
from tilewave.kernels.cpu.layouts import MOST_PLANES, Layout
from tilewave.kernels.cpu.matmul import MOST_ROWS, MOST_TOKENS, SUMS_WIDTH
from tilewave.ops.linear.problem import CLAMP, CLAMPED_SLOPE, Gate, Matmul
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, local, vectors
from tilewave.runtime.cpu.ir import Integer, Value, each
from tilewave.runtime.cpu.tasks import CpuPlan, Records, Task
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec

_PLAIN = {dtype: name for name, dtype in FLOAT_TYPES.items()}
_LEAST_BYTES = 2**14  # of an item's weights, to be worth claiming


class _Grain(NamedTuple):
    """How finely a matmul is cut into items. The last one that a thread takes keeps the others waiting."""

    most_bytes: int  # of an item's weights
    least_items: int
    rows: int  # an item has a multiple of these


# Several tokens' activations come from further away than one's, so more rows must share them.
_ONE_TOKEN, _SEVERAL_TOKENS = _Grain(2**15, 128, 4), _Grain(2**17, 64, 16)


class Weight(NamedTuple):
    """One of the matrices whose rows make up the columns of the sums."""

    planes: Any  # `MOST_PLANES` of them, each bytes [experts, rows, bytes of a row]
    first_column: Any
    x: Any  # the activations, in the form that its format takes
    loops: matmul.Loops


def layout_of(weight: TensorSpec) -> Layout:
    if isinstance(weight, QTensorSpec):
        return Layout(weight.format.name, "raw" in weight.planes)
    return Layout(_PLAIN[weight.dtype], True)


def planes_as_bytes(weight: TensorSpec) -> list[TensorSpec]:
    def as_bytes(plane: TensorSpec) -> TensorSpec:
        size = plane.dtype.itemsize
        shape, strides = (*plane.shape[:-1], plane.shape[-1] * size), (*(s * size for s in plane.strides[:-1]), 1)
        return replace(plane, shape=shape, strides=strides, dtype=torch.uint8)

    return list(map(as_bytes, weight.planes.values() if isinstance(weight, QTensorSpec) else [weight]))


def declines_weight(weight: TensorSpec) -> str:
    planes = weight.planes.values() if isinstance(weight, QTensorSpec) else [weight]
    is_strided = any(plane.shape[-1] > 1 and plane.strides[-1] != 1 for plane in planes)
    return f"{weight.name} has no contiguous rows" if is_strided else ""


def declines(problem: Matmul) -> str:
    return next(filter(None, map(declines_weight, problem.weights)), "")


def plan(problem: Matmul) -> CpuPlan:
    tokens, outputs = problem.out.shape
    counts = range(1, 2) if tokens == 1 else range(2, MOST_TOKENS + 1)
    before, weights = operands(problem.x, problem.weights, counts, problem.rounds, problem.norm, problem.epsilon)
    token_blocks = ceil_div(tokens, MOST_TOKENS)
    block = outputs_of_an_item(weights, outputs, tokens, token_blocks, problem.gated)
    sizes = Sizes(problem.inputs, outputs, block)
    items = token_blocks * ceil_div(outputs, block)
    arguments = sizes, token_blocks, problem.bias, problem.gate, problem.residual, problem.out, weights
    return CpuPlan([*before.tasks, Task(linear, items, arguments, detail(before, block))], before.scratch)


def operands(
    x: TensorSpec,
    matrices: Sequence[TensorSpec],
    counts: range,
    rounds: Rounding,
    norm: TensorSpec | None = None,
    epsilon: float = 0.0,
) -> tuple[CpuPlan, list[Weight]]:
    """What must be done to x first, and the weights. `counts` are the tokens that an item may have."""
    forms: dict[activations.Form, tuple[Task, TensorSpec]] = {}
    weights, column = [], 0
    for matrix in matrices:
        layout = layout_of(matrix)
        form = activations.Form(bool(rounds) and layout.format.has_integers, layout.is_dealt)
        if form not in forms:
            forms[form] = activations.plan(x, norm, epsilon, form)
        loops = matmul.loops(layout, x.shape[-1], counts, rounds=form.rounds)
        planes = planes_as_bytes(matrix if matrix.ndim == 3 else matrix.unsqueeze(0)) * MOST_PLANES
        weights.append(Weight(tuple(planes[:MOST_PLANES]), column, forms[form][1], loops))
        column += matrix.shape[-2]
    return CpuPlan([task for task, _ in forms.values()], [spec for _, spec in forms.values()]), weights


def outputs_of_an_item(weights: Sequence[Weight], outputs: int, tokens: int, token_blocks: int, is_gated: bool) -> int:
    grain = _ONE_TOKEN if tokens == 1 else _SEVERAL_TOKENS
    row_bytes = max(sum(plane.shape[2] for plane in set(weight.planes)) for weight in weights) * (1 + is_gated)
    wanted = max(outputs * token_blocks // grain.least_items, _LEAST_BYTES // max(row_bytes, 1))
    return max(min(wanted, grain.most_bytes // max(row_bytes, 1), MOST_ROWS) // grain.rows, 1) * grain.rows


def detail(before: CpuPlan, block: int) -> str:
    forms = " and ".join(task.detail for task in before.tasks)
    return f"{block} outputs each, from {forms} activations"


class Sizes(NamedTuple):
    inputs: Any
    outputs: Any  # half the columns, with a gate
    block: Any  # the outputs of an item


class Block:
    """An item's outputs, for the rows of x that `x_rows` lists."""

    def __init__(
        self,
        weights: Records,
        expert: Integer,
        x_rows: Array,
        tokens: Value,
        sizes: Sizes,
        number: Value,
        bias: Array | None,
        gate: Gate | None,
    ) -> None:
        self.first = number * sizes.block
        self.count = ir.minimum(sizes.outputs - self.first, sizes.block)
        self._outputs, self._bias, self._gate = sizes.outputs, bias, gate
        halves = 2 if gate else 1
        self._sums, x = local(halves, MOST_TOKENS, SUMS_WIDTH), ir.stack(8 * MOST_TOKENS)
        first_rows = ir.stack(16 * MOST_PLANES)
        for half in each(0, halves):
            first = self.first + half * sizes.outputs
            for planes, start, prepared, loops in weights:
                low, high = ir.maximum(first, start), ir.minimum(first + self.count, start + planes[0].shape[1])
                with ir.when(low < high):
                    for token in each(0, tokens):
                        (x + 8 * token).store(prepared.at(x_rows[token]))
                    for index, plane in enumerate(planes):
                        (first_rows + 16 * index).store(plane.at(expert, low - start))
                        (first_rows + 16 * index + 8).store(plane.strides[1])
                    matrix = first_rows, high - low, sizes.inputs
                    sums = self._sums.at(half, 0, low - first)
                    matmul.multiply(loops, matmul.Call(*matrix, x, tokens, sums, loops.tiles))

    def values(self, token: Value, lanes: Lanes) -> Value:
        """With the bias, and through the gate."""

        def sums(half: int) -> Value:
            products = self._sums[half, token, lanes]
            return products + self._bias[lanes + (self.first + half * self._outputs)] if self._bias else products

        if self._gate == "clamped":
            gate = ir.minimum(CLAMP, sums(0))
            return gate * maths.sigmoid(gate * CLAMPED_SLOPE) * (ir.clamp(sums(1), -CLAMP, CLAMP) + 1.0)
        if self._gate:
            return (maths.silu if self._gate == "silu" else maths.gelu)(sums(0)) * sums(1)
        return sums(0)


def linear(
    item: Value,
    sizes: Sizes,
    token_blocks: Value,
    bias: Array | None,
    gate: Gate | None,
    residual: Array | None,
    out: Array,
    weights: Records,
) -> None:
    """A thread's items are neighbours, so its tokens stay in its L2 cache while the weights pass."""
    blocks = (sizes.outputs + sizes.block - 1) // sizes.block
    first, end = (out.shape[0] * (item // blocks + edge) // token_blocks for edge in (0, 1))
    x_rows = local(MOST_TOKENS, dtype=torch.int64)
    for token in each(first, end):
        x_rows[token - first] = token
    block = Block(weights, 0, x_rows, end - first, sizes, item % blocks, bias, gate)
    for token in each(first, end):
        for lanes in vectors(block.count):
            values, place = block.values(token - first, lanes), lanes + block.first
            out[token, place] = values + residual[token, place] if residual else values
