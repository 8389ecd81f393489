"""Float32 functions and reductions, for scalars and vectors alike."""

import math
from collections.abc import Callable, Sequence
from operator import add

from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import ROUNDER, Array, Lanes, vectors
from tilewave.runtime.cpu.ir import Integer, Value, Variable, fma, where

Combine = Callable[[Value, Value], Value]

_LN2_HIGH = 0.693359375  # with few bits, so that its multiples are exact
_LEAST_EXPONENT = -80.0  # below it `exp` gives 0, since subnormal products are slow on some processors


def zeros(lanes: int = 0) -> Value:
    return ir.constant(0, "float", lanes or ir.isa().lanes)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power's comes first."""
    total = ir.constant(coefficients[-1], "float", x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    """It saturates at exp(88)."""
    x = ir.minimum(88.0, x)
    biased = fma(x, 1 / math.log(2), ROUNDER + 127)
    twos = biased - (ROUNDER + 127)
    rest = fma(twos, _LN2_HIGH - math.log(2), fma(twos, -_LN2_HIGH, x))
    power = (biased.view("i32") << 23).view("float")
    return where(x < _LEAST_EXPONENT, 0.0, polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * power)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def silu(x: Value) -> Value:
    return x / (1.0 + exp(-x))


def gelu(x: Value) -> Value:
    """The tanh form."""
    return x * sigmoid(x * fma(x * x, 0.044715, 1.0) * (2 * math.sqrt(2 / math.pi)))


def tanh(x: Value) -> Value:
    near_zero = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315])  # where the other form would cancel
    return where(abs(x) < 0.125, near_zero, 1.0 - 2.0 / (exp(x + x) + 1.0))


def softplus(x: Value) -> Value:
    """Of a scalar."""
    return where(x > 20.0, x, ir.call("log1pf", "float", 0, exp(x)))


def cos_sin(turns: Value) -> tuple[Value, Value]:
    """Of int32 angles, in which a whole turn is 2**32."""
    quadrant = turns + 2**29 >> 30
    x = (turns - (quadrant << 30)).to("float") * (2 * math.pi / 2**32)
    even, odd = (polynomial(x * x, [(-1) ** n / math.factorial(2 * n + k) for n in range(5)]) for k in (0, 1))
    is_swapped = (quadrant & 1).differs(0)
    cos, sin = where(is_swapped, x * odd, even), where(is_swapped, even, x * odd)
    return where((quadrant + 1 & 2).differs(0), -cos, cos), where((quadrant & 2).differs(0), -sin, sin)


def across(vector: Value, combine: Combine = add) -> Value:
    """A vector's lanes, combined into a scalar."""
    return across_each([vector], combine)[0]


def across_each(rows: Sequence[Value], combine: Combine = add) -> Value:
    """A vector with each row's lanes combined. The count of rows is a power of two, and at most that of the lanes."""
    width = group = rows[0].lanes  # each vector holds partial results of some rows, `group` lanes for each
    while group > 1:
        low = [lane for lane in range(2 * width) if lane % group < group // 2]
        if len(rows) == 1:
            rows, low, width = [rows[0]] * 2, low[: width // 2], width // 2
        high = [lane + group // 2 for lane in low]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows, group = [combine(ir.shuffle(a, b, low), ir.shuffle(a, b, high)) for a, b in pairs], group // 2
    return rows[0]


def total(size: Integer, term: Callable[[Lanes], Value]) -> Value:
    sums = Variable(zeros())
    for lanes in vectors(size):
        sums.value += lanes.padded(term(lanes), 0.0)
    return across(sums.value)


def inverse_rms(row: Array, size: Value, epsilon: Value) -> Value:
    squares = total(size, lambda lanes: row[lanes] * row[lanes])
    return 1.0 / ir.intrinsic("sqrt", squares / size.to("float") + epsilon)


def argmax(row: Array, size: Integer) -> tuple[Value, Value]:
    """The first largest element's index, and that element. A NaN is passed over."""
    width = ir.isa().lanes
    peaks, places = Variable(ir.constant(-math.inf, "float", width)), Variable(ir.constant(0, "i32", width))
    for lanes in vectors(size):
        values = lanes.padded(row[lanes], -math.inf)
        places.value = where(values > peaks.value, lanes.indices, places.value)
        peaks.value = ir.maximum(values, peaks.value)
    peak = across(peaks.value, ir.maximum)
    return across(where(peaks.value.equals(peak), places.value, 2**31 - 1), ir.minimum).to("i64"), peak
