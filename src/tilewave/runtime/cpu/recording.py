"""A run of ops on a CPU, kept so that it can be repeated on the same addresses, as a CUDA graph can."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tilewave.runtime.cpu.isa import Isa


@dataclass
class Program:
    """Tasks with all their addresses. One call of compiled code runs them all."""

    words: "array[int]"
    is_parallel: bool
    isa: Isa

    def __call__(self) -> None:
        from tilewave.runtime.cpu import team

        team.run(self.words, self.is_parallel, self.isa)


class Recording:
    def __init__(self) -> None:
        self.parts: list[Callable[[], object]] = []

    def add(self, program: Program) -> None:
        if self.parts and isinstance(last := self.parts[-1], Program):
            last.words += program.words
            last.is_parallel |= program.is_parallel
        else:
            self.parts.append(program)

    def replay(self) -> None:
        for part in self.parts:
            part()


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)
current = _current.get


@contextmanager
def recording_into(recording: Recording | None) -> Iterator[None]:
    token = _current.set(recording)
    try:
        yield
    finally:
        _current.reset(token)
