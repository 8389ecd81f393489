"""A run of ops on a CPU, kept so that it can be repeated on the same addresses, as a CUDA graph can."""

from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from tilewave.runtime.context import setting
from tilewave.runtime.cpu.isa import Isa


@dataclass
class Program:
    """Tasks with all their addresses. One call of compiled code runs them all."""

    words: "array[int]"
    is_parallel: bool
    isa: Isa
    is_recorded: bool = False

    def __call__(self) -> None:
        from tilewave.runtime.cpu import team

        team.run(self.words, self.is_parallel, self.isa, is_step=self.is_recorded)


class Recording:
    """Programs wait until `catch_up`, so that even their first run is in one call."""

    def __init__(self) -> None:
        self.parts: list[Callable[[], object]] = []
        self.waiting: Program | None = None

    def add(self, program: Program) -> None:
        if self.waiting is None:
            self.waiting = replace(program, is_recorded=True)
        else:
            self.waiting.words += program.words
            self.waiting.is_parallel |= program.is_parallel

    def catch_up(self) -> None:
        """Before anything that reads their results from Python."""
        waiting, self.waiting = self.waiting, None
        if waiting:
            waiting()
            self.parts.append(waiting)

    def replay(self) -> None:
        for part in self.parts:
            part()


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)
current = _current.get


def recording_into(recording: Recording | None) -> AbstractContextManager[None]:
    return setting(_current, recording)
