"""The process that serves a model, until it is told to end."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import uvicorn

from tilewave.model import Model, parts_of
from tilewave.server import log
from tilewave.server.app import application
from tilewave.server.chats import Chats
from tilewave.server.exchange import Service
from tilewave.server.guard import Access
from tilewave.server.jobs import Jobs
from tilewave.server.metrics import Metrics
from tilewave.server.relay import Relay

_SHUTDOWN_SECONDS = 600  # for replies under way to finish, after SIGTERM
_INTERRUPT_SECONDS = 1  # for clients to take their error, after Ctrl-C
_SWITCH_SECONDS = 2e-4  # the engine waits this long for the GIL after each call into PyTorch; Python's own is 5 ms


def service(
    model: Model,
    name: str,
    most_requests: int,
    sampling: Mapping[str, Any],
    template_args: Mapping[str, Any],
    thinking_budget: int | None,
) -> Service:
    driver, requester = parts_of(model)
    jobs = Jobs(requester, Chats(requester, template_args, thinking_budget), sampling)
    return Service(name, jobs, Relay(driver), Metrics(driver.engine), most_requests)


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


def serve(service: Service, access: Access, listener: socket.socket, announce: Callable[[], None]) -> None:
    """SIGTERM lets the replies under way finish. Ctrl-C ends them with an error."""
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
    with log.to_stderr(), service.relay.driver.in_background(), service.workers:
        announce()
        server.run([listener])
