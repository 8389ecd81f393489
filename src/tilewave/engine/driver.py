"""Steps one engine for any number of threads."""

import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch

from tilewave.engine.core import Engine
from tilewave.engine.request import Event, Request
from tilewave.errors import InvalidValueError

Deliver = Callable[[Event], None]  # it is called on the thread that steps, and must not wait

_CLOSED = "the model is closed"
_log = logging.getLogger("tilewave")


class Driver:
    """Whichever thread needs something of the engine steps it for all, while the others wait.

    So the library needs no thread of its own, whose second team of OpenMP threads would slow a CPU by a third. A
    server, whose event loop cannot wait, lends one with `in_background`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self.failure: BaseException | None = None  # of the engine itself, after which nothing runs
        self._arriving: deque[tuple[Sequence[Request], Deliver]] = deque()
        self._leaving: deque[Request] = deque()  # with no lock, since the garbage collector may add to it
        self._deliveries: dict[Request, Deliver] = {}
        self._turn = threading.Condition()
        self._is_stepping = False
        self._has_orders = threading.Event()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InvalidValueError(_CLOSED)
        return self._engine

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        self._arriving.append((requests, deliver))
        self._has_orders.set()

    def abort(self, requests: Sequence[Request]) -> None:
        """Those that have not finished end at the next step."""
        self._leaving.extend(request for request in requests if not request.finish_reason)

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Iterator[Event]]:
        """The requests' events, until all have finished. Leaving the block aborts those that have not."""
        inbox: deque[Event] = deque()

        def events() -> Iterator[Event]:
            unfinished = len(requests)
            while unfinished:
                while not inbox:
                    with _interrupt_deferred():
                        self._step_or_wait(lambda: bool(inbox))
                event = inbox.popleft()
                if event.error:
                    raise event.error
                unfinished -= event.finish_reason is not None
                yield event

        try:
            self.submit(requests, inbox.append)
            yield events()
        finally:
            self.abort(requests)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """In this block a thread steps the engine whenever it has requests."""
        is_over = threading.Event()

        def serve() -> None:
            while self._has_orders.wait() and not is_over.is_set():
                self._has_orders.clear()
                while not is_over.is_set() and (self._arriving or self._deliveries or self._is_busy):
                    self._step_or_wait(lambda: False)

        thread = threading.Thread(target=serve, name="tilewave-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            while thread.is_alive():
                self._has_orders.set()
                thread.join(0.1)

    def close(self) -> None:
        """Fail every request, now and later, and let go of the engine."""
        with self._turn:
            self._turn.wait_for(lambda: not self._is_stepping)
            engine, has_failed = self._engine, self.failure is not None
            self._engine, self.failure = None, InvalidValueError(_CLOSED)
        if engine and not has_failed:
            with _default_modes(engine.runner.device):
                engine.write_prompts()

    @property
    def _is_busy(self) -> bool:
        return not self.failure and self.engine.busy

    def _step_or_wait(self, is_served: Callable[[], bool]) -> None:
        with self._turn:
            if self._is_stepping and not is_served():
                self._turn.wait()
            if self._is_stepping or is_served():
                return
            self._is_stepping = True
        try:
            for event in self._step():
                deliver = (
                    self._deliveries.pop(event.request) if event.finish_reason else self._deliveries[event.request]
                )
                deliver(event)
        finally:
            with self._turn:
                self._is_stepping = False
                self._turn.notify_all()

    def _step(self) -> list[Event]:
        leaving = [self._leaving.popleft() for _ in range(len(self._leaving))]  # whose arrivals are all queued by now
        arrived: list[Request] = []
        while self._arriving:
            requests, deliver = self._arriving.popleft()
            self._deliveries |= dict.fromkeys(requests, deliver)
            arrived += requests
        for request in leaving:
            self._deliveries.pop(request, None)
        if not self.failure:
            try:
                with _default_modes(self.engine.runner.device):
                    for request in arrived:
                        self.engine.add(request)
                    for request in leaving:
                        self.engine.abort(request)
                    return self.engine.step()
            except Exception as error:
                _log.exception("the engine has failed, and the model must be loaded again")
                self.failure = error
        now = time.perf_counter()
        return [Event(request, now, finish_reason="error", error=self.failure) for request in self._deliveries]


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
