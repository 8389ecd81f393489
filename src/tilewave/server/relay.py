"""Hands the engine's events to the event loop. The engine never waits for a client."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tilewave.engine.driver import Driver
from tilewave.engine.request import Event, Request

_LEAST_SECONDS = 0.015  # between deliveries: a chunk for every token would cost more of Python's time than the steps do


class Inbox:
    """The events of one HTTP request. It belongs to the event loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.has_heard = False  # set on the engine's thread
        self._events: list[Event] = []
        self._filled = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._filled.set()

    async def take(self, seconds: float) -> list[Event]:
        """It gives none if that long passes first."""
        timer = self.loop.call_later(seconds, self._filled.set)
        await self._filled.wait()
        timer.cancel()
        self._filled.clear()
        events, self._events = self._events, []
        return events


class Relay:
    """A reply's first and last events go at once. The others of all requests go together, after a short wait."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._held: deque[tuple[Inbox, Event]] = deque()
        self._is_due = False

    @contextmanager
    def generating(self, requests: Sequence[Request]) -> Iterator[Inbox]:
        """Leaving the block aborts the requests that have not finished."""
        inbox = Inbox()
        self.driver.submit(requests, partial(self._hold, inbox))
        try:
            yield inbox
        finally:
            self.driver.abort(requests)

    def _hold(self, inbox: Inbox, event: Event) -> None:
        self._held.append((inbox, event))
        if inbox.loop.is_closed():
            return
        if event.finish_reason or not inbox.has_heard:
            inbox.has_heard = True
            inbox.loop.call_soon_threadsafe(self._deliver)
        elif not self._is_due:
            self._is_due = True
            inbox.loop.call_soon_threadsafe(inbox.loop.call_later, _LEAST_SECONDS, self._deliver_due)

    def _deliver_due(self) -> None:
        self._is_due = False
        self._deliver()

    def _deliver(self) -> None:
        while self._held:
            inbox, event = self._held.popleft()
            inbox.put(event)
