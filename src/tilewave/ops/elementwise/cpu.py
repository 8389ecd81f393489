"""The `cpu` back end of `elementwise`."""

from collections.abc import Callable
from math import prod

from tilewave.kernels.cpu import maths
from tilewave.ops.elementwise.problem import Elementwise, Formula
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, unravel, vectors
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows
from tilewave.runtime.launch import ceil_div

_RUN = 2**13  # elements of a row, so that threads can share a long one
_FORMULAS: dict[Formula, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": lambda a, b, alpha: ir.fma(b, alpha, a),
    "sub": lambda a, b, alpha: ir.fma(b, -alpha, a),
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "lerp": lambda a, b, weight: ir.fma(b - a, weight, a),
    "relu": lambda x: ir.maximum(0.0, x),
    "clamp": ir.clamp,
    "exp": maths.exp,
    "sigmoid": maths.sigmoid,
    "tanh": maths.tanh,
    "silu": maths.silu,
    "gelu": maths.gelu,
}


def plan(problem: Elementwise) -> CpuPlan:
    *leading, size = problem.out.shape
    runs = prod(leading) * ceil_div(size, _RUN)
    return CpuPlan([over_rows(elementwise, runs, min(size, _RUN), problem.formula, problem.operands, problem.out)])


def elementwise(item: Value, share: Share, formula: Formula, operands: tuple[Array | Value, ...], out: Array) -> None:
    *leading, size = out.shape
    for index in share.of(item):
        *row, run = unravel(index, (*leading, (size + _RUN - 1) // _RUN))
        for lanes in vectors(ir.minimum(size - run * _RUN, _RUN)):
            place = (*row, lanes + run * _RUN)
            out[place] = _FORMULAS[formula](*(one[place] if isinstance(one, Array) else one for one in operands))
