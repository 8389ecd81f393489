"""A CPU kernel's call as plain data, and the table of words by which compiled code is given it.

A kernel is a function of an item's number and the task's arguments. While it is traced, a TensorSpec among those
stands as an `Array`, a number as a `Value`, a `Routine` as a pointer to its code, and a list as `Records`. Tuples keep
their form. Anything else, such as None, a flag, a string or a `Fixed` number, is a constant that it is compiled for.
"""

import struct
import time
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewave.formats.qtensor import planes_of
from tilewave.formats.table import named
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, QuantizedArray
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.isa import Isa
from tilewave.runtime.tensor_spec import QTensorSpec, Tensors, TensorSpec

if TYPE_CHECKING:
    from tilewave.runtime.cpu.jit import Source

HEADER_WORDS = 3  # before a task's arguments: its function, its items, and the bytes to the next task
MOST_ITEMS = 256  # into which `shares` cuts rows; more would only cost threads time to claim them
_ITEM_ELEMENTS = 2**13  # fewer are not worth another thread

_linking_seconds = 0.0


class Fixed(int):
    """A number that a kernel is compiled for."""


class Routine(NamedTuple):
    """A function that kernels call through a pointer, so that it is compiled once for them all."""

    function: Callable[..., None]  # of the constants, and then of values
    kinds: tuple[str, ...]  # of those values
    constants: tuple[Hashable, ...] = ()

    @property
    def source(self) -> "Source":
        from tilewave.runtime.cpu.jit import Source

        key = f"{_name(self.function)} {self.constants}"
        return Source(key, self.kinds, lambda *values: self.function(*self.constants, *values))


@dataclass(frozen=True)
class Task:
    """Its items may run at once and in any order. All are done before the next task begins."""

    kernel: Callable[..., None]
    items: int
    arguments: tuple[Any, ...]
    detail: str = ""  # in words

    @property
    def name(self) -> str:
        return self.kernel.__name__


@dataclass(frozen=True)
class CpuPlan:
    tasks: list[Task]
    scratch: list[TensorSpec] = field(default_factory=list)


class Share(NamedTuple):
    """Rows that are divided evenly among a task's items."""

    rows: Any
    items: Any

    def of(self, item: Value) -> Iterator[Value]:
        """A loop over the item's rows."""
        return ir.each(self.rows * item // self.items, self.rows * (item + 1) // self.items)


def over_rows(kernel: Callable[..., None], rows: int, row_size: int, *arguments: Any) -> Task:
    """A task whose kernel takes a `Share` first."""
    items = min(rows, max(rows * row_size // _ITEM_ELEMENTS, 1), MOST_ITEMS)
    return Task(kernel, items, (Share(rows, items), *arguments))


class Records:
    """A list of arguments of one form, whose length is known only at run time."""

    def __init__(self, address: Value, length: Value, form: Any, size: int) -> None:
        self._address, self._length, self._form, self._size = address, length, form, size

    def __iter__(self) -> Iterator[Any]:
        for index in ir.each(0, self._length):
            yield _traced(self._form, self._address + index * self._size, count(0, 8))


class Table:
    """Tasks as words, with gaps for the addresses of their tensors."""

    def __init__(self, tasks: Sequence[Task], link: Callable[["Source"], int]) -> None:
        """`link` compiles a function, and gives its address."""
        self._words, self._link = array("q"), link
        self._gaps: list[tuple[int, str, str]] = []  # the word, the tensor and its plane
        for task in tasks:
            if task.items:
                self._add_task(task)
        self.is_parallel = any(task.items > 1 for task in tasks)

    def filled(self, tensors: Tensors) -> "array[int]":
        words = self._words[:]
        for place, name, plane in self._gaps:
            words[place] = (planes_of(tensors[name])[plane] if plane else tensors[name]).data_ptr()
        return words

    def _add_task(self, task: Task) -> None:
        from tilewave.runtime.cpu.jit import Source

        words, start = self._words, len(self._words)
        words.extend([0, task.items, 0])
        form = self._add(task.arguments)

        def body(arguments: Value, item: Value) -> None:
            task.kernel(item, *_traced(form, arguments, count(0, 8)))

        words[start] = self._link(Source(f"{_name(task.kernel)} {form}", ("ptr", "i64"), body))
        words[start + 2] = 8 * (len(words) - start)

    def _add(self, argument: Any) -> Any:
        """Append an argument's words, and return its form: all that a kernel is compiled for."""
        words = self._words
        match argument:
            case QTensorSpec():
                words.extend(argument.shape)
                planes = tuple((name, self._add(plane)) for name, plane in argument.planes.items())
                return "quantized", argument.format.name, argument.ndim, planes
            case TensorSpec():
                name, _, plane = argument.name.partition(".")
                self._gaps.append((len(words), name, plane))
                words.extend([0, *argument.shape, *(stride * argument.dtype.itemsize for stride in argument.strides)])
                is_consecutive = not argument.ndim or argument.strides[-1] == 1 or argument.shape[-1] == 1
                return "array", argument.dtype, argument.ndim, is_consecutive
            case Routine():
                words.append(self._link(argument.source))
                return ("ptr",)
            case tuple():
                return "tuple", type(argument), tuple(map(self._add, argument))
            case list():  # as the last argument, since what followed it would have no fixed place
                words.append(len(argument))
                start = len(words)
                (form,) = {self._add(record) for record in argument}
                return "list", form, 8 * (len(words) - start) // len(argument)
            case float():
                words.extend(struct.unpack("i", array("f", [argument])))
                return ("float",)
            case int() if not isinstance(argument, bool | Fixed):
                words.append(argument)
                return ("i64",)
        return "constant", argument


def sources(tasks: Sequence[Task]) -> list["Source"]:
    """The functions that the tasks need."""
    found: list[Source] = []

    def note(source: "Source") -> int:
        found.append(source)
        return 0

    Table(tasks, note)
    return found


def link(tasks: Sequence[Task], isa: Isa) -> Table:
    from tilewave.runtime.cpu import jit

    global _linking_seconds
    started = time.perf_counter()
    table = Table(tasks, lambda source: jit.address(source, isa))
    _linking_seconds += time.perf_counter() - started
    return table


def linking_seconds() -> float:
    """What this process has spent on compiling and loading kernels."""
    return _linking_seconds


def _traced(form: Any, address: Value, offsets: Iterator[int]) -> Any:
    def words(length: int) -> tuple[Value, ...]:
        return tuple((address + next(offsets)).load("i64") for _ in range(length))

    match form:
        case "quantized", format, ndim, planes:
            shape = words(ndim)
            return QuantizedArray(named(format), shape, {name: _traced(one, address, offsets) for name, one in planes})
        case "array", dtype, ndim, is_consecutive:
            start, shape, strides = (address + next(offsets)).load("ptr"), words(ndim), words(ndim)
            return Array(start, dtype, shape, (*strides[:-1], dtype.itemsize) if is_consecutive else strides)
        case "tuple", kind, members:
            values = [_traced(member, address, offsets) for member in members]
            return tuple(values) if kind is tuple else kind(*values)
        case "list", record, size:
            (length,) = words(1)
            return Records(address + next(offsets), length, record, size)
        case "constant", value:
            return value
    return (address + next(offsets)).load(form[0])


def _name(function: Callable[..., None]) -> str:
    return f"{function.__module__}.{function.__qualname__}"
