"""The process that serves models, until it is told to end."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing
from types import FrameType

import uvicorn

from tilewave.server import log
from tilewave.server.app import application
from tilewave.server.exchange import Service
from tilewave.server.guard import Access
from tilewave.server.metrics import Metrics
from tilewave.server.served import Models

_SHUTDOWN_SECONDS = 600  # for replies under way to finish, after SIGTERM
_INTERRUPT_SECONDS = 1  # for clients to take their error, after Ctrl-C
_SWITCH_SECONDS = 2e-4  # the engine waits this long for the GIL after each call into PyTorch; Python's own is 5 ms


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service
        self._loop: asyncio.AbstractEventLoop | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig == signal.SIGINT and self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._service.interrupted.set)
            self._loop.call_soon_threadsafe(self._loop.call_later, _INTERRUPT_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(
    models: Models, most_requests: int, access: Access, listener: socket.socket, announce: Callable[[], None]
) -> None:
    """SIGTERM lets the replies under way finish. Ctrl-C ends them with an error."""
    service = Service(models, Metrics(models), most_requests)
    config = uvicorn.Config(
        application(service, access),
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        lifespan="off",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = _Server(config, service)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(_SWITCH_SECONDS)
    listener.listen(config.backlog)
    with log.to_stderr(), closing(models), service.workers:
        announce()
        server.run([listener])
