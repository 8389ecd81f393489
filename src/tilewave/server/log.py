"""One line for each request. It never holds a prompt, a reply or a key."""

import logging
import queue
import time
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import QueueHandler, QueueListener

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilewave.server.replies import Usage

_NOTES = "tilewave.notes"
_POLLED = ("/health", "/metrics")
_log = logging.getLogger("tilewave.requests")


def note(scope: Scope, text: str) -> None:
    """Add to the request's line."""
    scope[_NOTES].append(text)


def note_speeds(scope: Scope, usage: Usage, prompt_seconds: float, reply_seconds: float) -> None:
    speed = f" at {(usage.prompt - usage.cached) / prompt_seconds:.0f}/s" if prompt_seconds > 0 else ""
    note(scope, f"{usage.prompt} prompt tokens ({usage.cached} cached){speed}")
    speed = f" at {(usage.generated - 1) / reply_seconds:.1f}/s" if usage.generated > 1 and reply_seconds > 0 else ""
    note(scope, f"{usage.generated} generated{speed}")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, status = time.perf_counter(), 499  # as nginx logs a client that left before the response
        notes = scope[_NOTES] = list[str]()

        async def watching(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watching)
        finally:
            if status != 200 or scope["path"] not in _POLLED:
                seconds = f"{time.perf_counter() - arrival:.2f} s"
                line = " | ".join([f"{scope['method']} {scope['path']:.100} {status}", seconds, *notes])
                _log.info("".join(letter if letter.isprintable() else "?" for letter in line[:600]))


@contextmanager
def to_stderr() -> Iterator[None]:
    """A thread writes the lines, so that a terminal or a pipe that takes no more holds up no request."""
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler, writer = QueueHandler(lines), QueueListener(lines, logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    # That is how the stream to a client that reads nothing is ended, and its line says so.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in record.getMessage())
    writer.start()
    try:
        yield
    finally:
        writer.stop()
