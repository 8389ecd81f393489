"""Lets any number of threads use one engine."""

import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch

from tilewave.engine.core import Engine
from tilewave.engine.request import Event, Request


class SharedEngine:
    """Whichever caller needs an event steps the engine for all, while the others wait.

    A thread of the engine's own would be simpler, but a second team of OpenMP threads slows a CPU by a third.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._arriving: deque[tuple[Sequence[Request], deque[Event]]] = deque()
        self._leaving: deque[Request] = deque()  # with no lock, since the garbage collector may add to it
        self._outboxes: dict[Request, deque[Event]] = {}
        self._turn = threading.Condition()
        self._stepping = False

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Iterator[Event]]:
        """The requests' events, until all have finished. Leaving the block aborts those that have not."""
        outbox: deque[Event] = deque()

        def events() -> Iterator[Event]:
            unfinished = len(requests)
            while unfinished:
                while not outbox:
                    self._step_or_wait(outbox)
                event = outbox.popleft()
                if event.error:
                    raise event.error
                unfinished -= event.finish_reason is not None
                yield event

        try:
            self._arriving.append((requests, outbox))
            yield events()
        finally:
            self._leaving.extend(request for request in requests if not request.finish_reason)

    def _step_or_wait(self, outbox: deque[Event]) -> None:
        with _interrupt_deferred():
            with self._turn:
                if self._stepping and not outbox:
                    self._turn.wait()
                if self._stepping or outbox:
                    return
                self._stepping = True
            try:
                with _default_modes(self.engine.runner.device):
                    self._step()
            finally:
                with self._turn:
                    self._stepping = False
                    self._turn.notify_all()

    def _step(self) -> None:
        leaving = [self._leaving.popleft() for _ in range(len(self._leaving))]  # whose arrivals are all queued by now
        while self._arriving:
            requests, outbox = self._arriving.popleft()
            for request in requests:
                self._outboxes[request] = outbox
                self.engine.add(request)
        for request in leaving:
            self.engine.abort(request)
            self._outboxes.pop(request, None)
        for event in self.engine.step():
            self._outboxes[event.request].append(event)
            if event.finish_reason:
                del self._outboxes[event.request]


@contextmanager
def _default_modes(device: torch.device) -> Iterator[None]:
    """A step serves every caller, so this one's stream and autocast must not reach it."""
    with ExitStack() as modes:
        if device.type == "cuda":
            modes.enter_context(torch.cuda.stream(torch.cuda.default_stream(device)))
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C takes effect after the block, so that the cache outlives it. A second one takes effect at once."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    received = False

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal received
        if received:
            handler(number, frame)
        received = True

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if received:
        handler(signal.SIGINT, None)
