"""A small language for kernels. Running a Python function on `Value`s writes the LLVM IR of what it does.

Python's own `if` and `for` act while that happens, so they specialize and unroll. `when`, `each` and `repeat` become
branches and loops. Integers are signed and, as scalars, mostly 64 bits wide. Floats round after every operation.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

from tilewave.runtime.context import setting
from tilewave.runtime.cpu.isa import Isa

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64, "ptr": 64}
_FLOATS = ("half", "float", "double")

Operand: TypeAlias = "Value | float | Sequence[float]"
Integer: TypeAlias = "Value | int"


@dataclass
class _Function:
    isa: Isa
    allocations: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    globals: dict[str, str] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=count)


_tracing: ContextVar[_Function] = ContextVar("tracing")


def trace(symbol: str, isa: Isa, kinds: Sequence[str], body: Callable[..., None]) -> str:
    """A module with one function, whose parameters have these kinds."""
    function, parameters = _Function(isa), [Value(kind, 0, f"%p{index}") for index, kind in enumerate(kinds)]
    with setting(_tracing, function):
        body(*parameters)
    attributes = 'nounwind "prefer-vector-width"="512" "probe-stack"="inline-asm" "no-builtins"'
    head = f'target triple = "{isa.triple}"\ndefine void @{symbol}({", ".join(map(str, parameters))}) {attributes} {{'
    return "\n".join([head, *function.allocations, *function.body, "ret void\n}", *function.globals.values()])


def isa() -> Isa:
    """The instruction set that the function is being written for."""
    return _tracing.get().isa


def statement(text: str) -> None:
    _tracing.get().body.append(text)


def instruction(kind: str, lanes: int, text: str) -> "Value":
    result = Value(kind, lanes, f"%v{next(_tracing.get().numbers)}")
    statement(f"{result.name} = {text}")
    return result


def _arithmetic(integers: str, floats: str = "", *, is_reversed: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        if self.kind == "ptr":
            offset = other if isinstance(other, Value) else constant(other, "i64")
            return instruction("ptr", offset.lanes, f"getelementptr i8, {self}, {offset}")
        a, b = _alike(other, self) if is_reversed else _alike(self, other)
        return instruction(a.kind, a.lanes, f"{floats if a.is_float else integers} {a}, {b.name}")

    return apply


def _comparison(integers: str, floats: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = _alike(self, other)
        return instruction("i1", a.lanes, f"{f'fcmp {floats}' if a.is_float else f'icmp {integers}'} {a}, {b.name}")

    return apply


class Value:
    """A scalar, which has 0 lanes, or a vector of any length. A pointer plus a number moves by that many bytes."""

    def __init__(self, kind: str, lanes: int, name: str) -> None:
        self.kind, self.lanes, self.name = kind, lanes, name
        self.type = _type(kind, lanes)
        self.is_float = kind in _FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is traced; use `when` or `where`")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", is_reversed=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", is_reversed=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of numbers that are not negative
    __rfloordiv__ = _arithmetic("udiv", is_reversed=True)
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")  # which brings in zeros
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals, differs = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> "Value":
        return instruction(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def __getitem__(self, index: int | slice | Sequence[int]) -> "Value":
        """A lane, or a vector of the listed lanes."""
        if isinstance(index, int):
            return instruction(self.kind, 0, f"extractelement {self}, i32 {index}")
        return shuffle(self, self, range(self.lanes)[index] if isinstance(index, slice) else index)

    def spread(self, lanes: int) -> "Value":
        return self if self.lanes or not lanes else self.view(self.kind, 1)[[0] * lanes]

    def view(self, kind: str, lanes: int | None = None) -> "Value":
        """The same bits as another kind."""
        lanes = self.lanes * BITS[self.kind] // BITS[kind] if lanes is None else lanes
        return instruction(kind, lanes, f"bitcast {self} to {_type(kind, lanes)}")

    def to(self, kind: str, *, signed: bool = True) -> "Value":
        """The same number as another kind. A float is cut toward zero, and must fit."""
        if kind == self.kind:
            return self
        widens = BITS[kind] > BITS[self.kind]
        if self.is_float:
            how = ("fpext" if widens else "fptrunc") if kind in _FLOATS else "fptosi"
        else:
            how = "sitofp" if kind in _FLOATS else "trunc" if not widens else "sext" if signed else "zext"
        return instruction(kind, self.lanes, f"{how} {self} to {_type(kind, self.lanes)}")

    def load(self, kind: str, lanes: int = 0, mask: "Value | None" = None) -> "Value":
        """From a pointer, or from a vector of them. Lanes outside the `mask` are not read, and give 0."""
        if mask is None and not self.lanes:
            return instruction(kind, lanes, f"load {_type(kind, lanes)}, {self}, align 1")
        name = f"llvm.masked.{'gather' if self.lanes else 'load'}.{_suffix(kind, lanes)}.{_suffix('ptr', self.lanes)}"
        mask = constant(1, "i1", lanes) if mask is None else mask
        return call(name, kind, lanes, self, constant(1, "i32"), mask, constant(0, kind, lanes))

    def store(self, value: "Value", mask: "Value | None" = None) -> None:
        if mask is None and not self.lanes:
            return statement(f"store {value}, {self}, align 1")
        suffixes = f"{_suffix(value.kind, value.lanes)}.{_suffix('ptr', self.lanes)}"
        mask = constant(1, "i1", value.lanes) if mask is None else mask
        name = f"llvm.masked.{'scatter' if self.lanes else 'store'}.{suffixes}"
        call(name, "void", 0, value, self, constant(1, "i32"), mask)


class Variable:
    """A value that a loop or a branch may change."""

    def __init__(self, first: "Value | int") -> None:
        self._like = first = first if isinstance(first, Value) else constant(first, "i64")
        self._place = _allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._place.load(self._like.kind, self._like.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self._place.store(_alike(new, self._like)[0])


def constant(numbers: float | Sequence[float], kind: str, lanes: int = 0) -> Value:
    def text(number: Any) -> str:
        if kind in _FLOATS:  # LLVM takes the bits of a double that the kind can hold
            (rounded,) = struct.unpack("f", struct.pack("f", number))
            return f"0x{struct.pack('>d', rounded).hex()}"
        half = 1 << BITS[kind] - 1
        return str((int(number) + half) % (2 * half) - half)

    if isinstance(numbers, Sequence):
        return Value(kind, len(numbers), f"<{', '.join(f'{kind} {text(number)}' for number in numbers)}>")
    return Value(kind, lanes, f"splat ({kind} {text(numbers)})" if lanes else text(numbers))


def table(numbers: Sequence[int], kind: str) -> Value:
    """A pointer to constants in memory."""
    known = _tracing.get().globals
    elements = ", ".join(str(constant(number, kind)) for number in numbers)
    name = f"@table{len(known)}"
    line = known.setdefault(elements, f"{name} = private constant [{len(numbers)} x {kind}] [{elements}], align 64")
    return Value("ptr", 0, line.partition(" ")[0])


def stack(size: int) -> Value:
    """A pointer to that many bytes, which last until the function returns."""
    return _allocate(f"[{size} x i8]")


def call(function: str | Value, kind: str, lanes: int, *arguments: Value) -> Value:
    """Of a function by its name, or by a pointer. The result's kind may be "void"."""
    result = _type(kind, lanes)
    if isinstance(function, str):
        _tracing.get().globals[function] = f"declare {result} @{function}({', '.join(a.type for a in arguments)})"
    name = f"@{function}" if isinstance(function, str) else function.name
    text = f"call {result} {name}({', '.join(map(str, arguments))})"
    if kind != "void":
        return instruction(kind, lanes, text)
    statement(text)
    return Value(kind, 0, "")


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's that works lane by lane, such as "sqrt"."""
    first, *others = _alike(*operands)
    return call(f"llvm.{name}.{_suffix(first.kind, first.lanes)}", first.kind, first.lanes, first, *others)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once."""
    return intrinsic("fma", a, b, c)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = (value.spread(condition.lanes) for value in _alike(a, b))
    return instruction(a.kind, a.lanes, f"select {condition}, {a}, {b}")


def minimum(a: Operand, b: Operand) -> Value:
    """If either is NaN, `b`."""
    a, b = _alike(a, b)
    return where(a < b, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """If either is NaN, `b`."""
    a, b = _alike(a, b)
    return where(a > b, a, b)


def clamp(value: Value, least: Operand, most: Operand) -> Value:
    """A NaN stays."""
    return minimum(most, maximum(least, value))


def shuffle(a: Value, b: Value, order: Sequence[int]) -> Value:
    """The listed lanes of `a` followed by `b`."""
    return instruction(a.kind, len(order), f"shufflevector {a}, {b}, {constant(order, 'i32')}")


def concatenate(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    middle = 1 << (len(vectors) - 1).bit_length() - 1
    a, b = concatenate(vectors[:middle]), concatenate(vectors[middle:])
    width = max(a.lanes, b.lanes)
    wide_a, wide_b = (v if v.lanes == width else v[[i % v.lanes for i in range(width)]] for v in (a, b))
    return shuffle(wide_a, wide_b, [*range(a.lanes), *range(width, width + b.lanes)])


@contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = _label(), _label()
    statement(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    statement(f"br label %{after}\n{after}:")


def return_if(condition: Value) -> None:
    with when(condition):
        statement(f"ret void\n{_label()}:")


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A while loop."""
    test = _label()
    statement(f"br label %{test}\n{test}:")
    with when(condition()):
        yield
        statement(f"br label %{test}\n{_label()}:")


def each(first: Integer, end: Integer, step: Integer = 1) -> Iterator[Value]:
    """A loop over a range, for Python's `for`."""
    counter = Variable(first)
    with repeat(lambda: counter.value < end):
        yield counter.value
        counter.value += step


def _alike(*operands: Operand) -> list[Value]:
    """Numbers take the kind of the values among them, and scalars the length of the vectors."""
    kinds = {operand.kind for operand in operands if isinstance(operand, Value)}
    if len(kinds) > 1:
        raise TypeError(f"a kernel mixes values of the kinds {sorted(kinds)}")
    kind = kinds.pop() if kinds else "float" if any(isinstance(operand, float) for operand in operands) else "i64"
    lanes = max(o.lanes if isinstance(o, Value) else len(o) if isinstance(o, Sequence) else 0 for o in operands)
    return [o.spread(lanes) if isinstance(o, Value) else constant(o, kind, lanes) for o in operands]


def _allocate(type: str) -> Value:
    function = _tracing.get()
    place = Value("ptr", 0, f"%v{next(function.numbers)}")
    function.allocations.append(f"{place.name} = alloca {type}, align 64")
    return place


def _label() -> str:
    return f"b{next(_tracing.get().numbers)}"


def _type(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def _suffix(kind: str, lanes: int) -> str:
    element = "p0" if kind == "ptr" else f"f{BITS[kind]}" if kind in _FLOATS else kind
    return f"v{lanes}{element}" if lanes else element
