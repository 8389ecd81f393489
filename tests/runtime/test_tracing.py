"""A traced function gives what Python gives for other integers, or declines."""

import math

import pytest

from tilewave.runtime.tracing import Trace

GENERAL = [
    *("n + 3 * n - 1", "100 // n + n % 7", "n << 2", "n >> 1", "4096 >> n % 5", "n & 15", "8 | n", "n ^ 5", "~n", "+n"),
    *("abs(20 - n)", "sum(divmod(n, 16))", "sum(divmod(99, n))", "(n - 1).bit_length()", "math.ceil(n)"),
]
EXACT = [
    *("int(n / 2)", "int(90 / n)", "n**2", "2**n", "int(n * 1.5)", "len(range(n))", "int(f'{n:03d}')", "round(n, -1)"),
    *("n.bit_count()", "int(float(n))", "math.isqrt(n)"),
]


def traced(expression):
    trace = Trace()
    return trace.function((eval(expression, {"math": math, "n": trace.given(0, 37, varies=True)}),))


@pytest.mark.parametrize("expression", GENERAL)
def test_integer_arithmetic_serves_every_value(expression):
    evaluate = traced(expression)
    assert [evaluate([n]) for n in range(1, 70)] == [(eval(expression, {"math": math, "n": n}),) for n in range(1, 70)]


@pytest.mark.parametrize("expression", EXACT)
def test_any_other_use_serves_only_its_own_value(expression):
    evaluate = traced(expression)
    assert evaluate([37]) == (eval(expression, {"math": math, "n": 37}),)
    assert evaluate([38]) is None


def test_a_comparison_is_a_guard():
    evaluate = traced("n + 1 if n > 16 else 0")
    assert [evaluate([n]) for n in (17, 16)] == [(18,), None]
