"""The thread that steps the engine, and hands its events to the event loop. It never waits for a client."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

from tilewave.engine.core import Engine
from tilewave.engine.request import Event, Request
from tilewave.errors import TilewaveError

_LEAST_SECONDS = 0.015  # between deliveries: a chunk for every token would cost more of Python's time than the steps do

_log = logging.getLogger("tilewave")


class Inbox:
    """The events of one HTTP request. It belongs to the event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._events: list[Event] = []
        self._filled = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._filled.set()

    async def take(self) -> list[Event]:
        await self._filled.wait()
        self._filled.clear()
        events, self._events = self._events, []
        return events


class Worker:
    def __init__(self, engine: Engine, parallel: int) -> None:
        self.engine = engine
        self.failure: BaseException | None = None  # of the engine itself, after which nothing runs
        self._parallel = parallel
        self._orders: SimpleQueue[tuple[Sequence[Request], Inbox | None] | None] = SimpleQueue()  # no inbox aborts
        self._waiting: deque[Request] = deque()
        self._inboxes: dict[Request, Inbox] = {}
        self._held: list[tuple[Inbox, Event]] = []
        self._delivered = 0.0
        self._thread = threading.Thread(target=self._run, name="tilewave-engine", daemon=True)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._inboxes) - len(self._waiting)

    @contextmanager
    def started(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            self._orders.put(None)
            self._thread.join()

    @contextmanager
    def generating(self, requests: Sequence[Request]) -> Iterator[Inbox]:
        """Leaving the block aborts the requests that have not finished."""
        self._orders.put((requests, inbox := Inbox()))
        try:
            yield inbox
        finally:
            self.abort(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        self._orders.put((requests, None))

    def _run(self) -> None:
        while self._take_orders():
            try:
                events = self._fail_all(self.failure) if self.failure else self._step()
            except Exception as error:
                _log.exception("the engine has failed, and the server must be restarted")
                self.failure, events = error, self._fail_all(error)
            self._deliver(events)

    def _take_orders(self) -> bool:
        """Waits for one if there is nothing to do. Returns whether to go on."""
        while not (self._orders.empty() and (self._inboxes or self._held or (self.engine.busy and not self.failure))):
            if (order := self._orders.get()) is None:
                return False
            requests, inbox = order
            for request in requests:
                if inbox:
                    self._inboxes[request] = inbox
                    self._waiting.append(request)
                elif self._inboxes.pop(request, None):
                    if request in self._waiting:
                        self._waiting.remove(request)
                    else:
                        self.engine.abort(request)
        return True

    def _step(self) -> list[Event]:
        while self._waiting and self.running < self._parallel:
            self.engine.add(self._waiting.popleft())
        events = self.engine.step()
        for error in {event.error for event in events if event.error and not isinstance(event.error, TilewaveError)}:
            _log.error("a step has failed", exc_info=error)
        return events

    def _fail_all(self, error: BaseException) -> list[Event]:
        self._waiting.clear()
        return [Event(request, time.perf_counter(), finish_reason="error", error=error) for request in self._inboxes]

    def _deliver(self, events: list[Event]) -> None:
        now = time.perf_counter()
        is_due = now - self._delivered > _LEAST_SECONDS or not events
        for event in events:
            inbox = self._inboxes.pop(event.request) if event.finish_reason else self._inboxes[event.request]
            self._held.append((inbox, event))
            is_due |= event.finish_reason is not None or event.request.generated == 1
        if is_due and self._held:
            self._held[0][0].loop.call_soon_threadsafe(_put_all, self._held)
            self._held, self._delivered = [], now


def _put_all(deliveries: list[tuple[Inbox, Event]]) -> None:
    for inbox, event in deliveries:
        inbox.put(event)
