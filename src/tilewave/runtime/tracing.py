"""Records what ordinary Python does with some integers, so that it can be repeated for others in microseconds.

The code runs once on `Size`s in place of integers. Their arithmetic becomes lines of a function, and each comparison a
guard there. Any other use, such as a `range`, a hash or a text, guards the size's exact value.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any


class Trace:
    """The body of a function of `numbers`."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}  # in order, and each once
        self._names: dict[str, str] = {}  # by expression

    def given(self, index: int, value: int, varies: bool) -> Any:
        """What stands for `numbers[index]`. One that does not vary stays an integer."""
        if varies:
            return self.size(f"numbers[{index}]", value)
        self.guard(f"numbers[{index}] == {value}")
        return value

    def size(self, expression: str, value: int) -> "Size":
        name = self._names.setdefault(expression, f"size{len(self._names)}")
        self._lines[f"{name} = {expression}"] = None
        return Size(self, name, value)

    def guard(self, condition: str) -> None:
        self._lines[f"if not {condition}: return None"] = None

    def function(self, result: tuple[Any, ...]) -> Callable[[Sequence[int]], Any]:
        """Gives `result`, nested tuples of integers, for other numbers; or None if they would take another path."""
        names: dict[str, Any] = {"inf": math.inf}
        exec("\n    ".join(["def evaluate(numbers):", *self._lines, f"return {_source(result)}"]), names)
        return names["evaluate"]


def _source(value: Any) -> str:
    if type(value) is tuple:
        return f"({''.join(_source(member) + ', ' for member in value)})"
    return value.name if type(value) is Size else repr(value)


def untraced(value: Any) -> Any:
    """The value, with no guard. It is only for text that people read."""
    return value.value if type(value) is Size else value


def _arithmetic(apply: Callable[[Any, Any], Any], sign: str) -> tuple[Any, Any]:
    """An operator's method, and its reflected one."""

    def calculate(trace: Trace, left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return apply(_exact(left), _exact(right))
        return trace.size(f"{_source(left)} {sign} {_source(right)}", apply(untraced(left), untraced(right)))

    return lambda size, other: calculate(size.trace, size, other), lambda size, other: calculate(
        size.trace, other, size
    )


def _of_exact_values(apply: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """As `_arithmetic`, for an operator whose result need not be an integer."""
    return lambda size, other: apply(int(size), _exact(other)), lambda size, other: apply(_exact(other), int(size))


def _exact(value: Any) -> Any:
    return int(value) if type(value) is Size else value


def _comparison(apply: Callable[[Any, Any], bool], sign: str) -> Any:
    def compare(size: "Size", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        holds = apply(size.value, untraced(other))
        size.trace.guard(f"{'' if holds else 'not '}{size.name} {sign} {_source(other)}")
        return holds

    return compare


class Size:
    """An integer of a trace. It is no subclass of `int`, whose value C code could read unseen."""

    def __init__(self, trace: Trace, name: str, value: int) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` must take the path that it takes for an integer."""
        return int

    __add__, __radd__ = _arithmetic(operator.add, "+")
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __mul__, __rmul__ = _arithmetic(operator.mul, "*")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "<<")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, ">>")
    __and__, __rand__ = _arithmetic(operator.and_, "&")
    __or__, __ror__ = _arithmetic(operator.or_, "|")
    __xor__, __rxor__ = _arithmetic(operator.xor, "^")
    __truediv__, __rtruediv__ = _of_exact_values(operator.truediv)
    __pow__, __rpow__ = _of_exact_values(operator.pow)
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")

    def __neg__(self) -> Any:
        return self.trace.size(f"-{self.name}", -self.value)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.trace.size(f"abs({self.name})", abs(self.value))

    def __invert__(self) -> Any:
        return -self - 1

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def bit_length(self) -> Any:
        return self.trace.size(f"{self.name}.bit_length()", self.value.bit_length())

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.guard(f"{self.name} == {self.value}")
        return self.value

    def __round__(self, digits: int | None = None) -> int:
        return round(int(self), digits)

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __getattr__(self, name: str) -> Any:
        """The other methods and fields of an integer."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))
