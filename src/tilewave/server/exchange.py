"""One request with a body, from its arrival to the end of its response."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tilewave.engine import request as engine
from tilewave.server import log, transport
from tilewave.server.apis.api import Api, Json, encoded
from tilewave.server.errors import HttpError
from tilewave.server.guard import API_KEY
from tilewave.server.jobs import Jobs
from tilewave.server.metrics import Metrics
from tilewave.server.replies import Reply, Update, Usage
from tilewave.server.served import Models, Served

T = TypeVar("T")
Handler = type[Api] | Callable[[Json, Jobs], Json]  # the second for a route that generates nothing

_KEEP_ALIVE_SECONDS = 5
_WORKERS = 4
_SHORT_BODY_BYTES = 2**16  # which are parsed sooner than a thread could be woken
_log = logging.getLogger("tilewave")


@dataclass
class Service:
    """What all exchanges share."""

    models: Models
    metrics: Metrics
    most_requests: int  # running or waiting
    requests: int = 0
    workers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(_WORKERS, "tilewave-prompts"))
    interrupted: asyncio.Event = field(default_factory=asyncio.Event)


class Exchange(Response):
    """It sends its own response, so that it can watch for the client leaving, and refuse until the first token."""

    def __init__(self, service: Service, handler: Handler) -> None:
        super().__init__()
        self._service = service
        self._handler = handler
        self._arrival = time.perf_counter()
        self._api: Api | None = None
        self._work: Future[Any] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, outcome = self._service, "left"
        self._scope, self._stream = scope, transport.EventStream(send)
        service.requests += 1
        try:
            if service.requests > service.most_requests:
                raise HttpError(429, f"the queue is full, with {service.most_requests} requests under way; try again")
            body = await self._unless_interrupted(transport.read_body(Request(scope, receive), service.models.may_see))
            whole = await self._unless_interrupted(self._route(body), _departure(receive))
            if whole is not None:
                await Response(whole, media_type="application/json")(scope, receive, send)
            outcome = "finished"
        except (ClientDisconnect, transport.StalledError) as error:
            log.note(scope, str(error) or "the client left")
        except Exception as error:
            refusal = HttpError.of(error)
            outcome = "failed" if refusal.status >= 500 else "refused"
            if refusal.status == 500:
                _log.error("a request has failed", exc_info=error)
            await self._refuse(refusal, receive, send)
        finally:
            if self._work and not self._work.done() and not self._work.cancel():
                await asyncio.wait([_quiet(self._work)])  # a thread cannot be stopped, so it keeps the request's place
            service.requests -= 1
            service.metrics.requests.labels(outcome).inc()

    async def _unless_interrupted(self, work: Coroutine[Any, Any, T], *others: Coroutine[Any, Any, Any]) -> T:
        """The others end only by raising."""
        tasks = [asyncio.ensure_future(one) for one in (work, _interruption(self._service.interrupted), *others)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _refuse(self, error: HttpError, receive: Receive, send: Send) -> None:
        if self._api and self._stream.has_begun:
            log.note(self._scope, error.reason)
            with suppress(transport.StalledError):
                await self._stream.write(self._api.failure_events(error), is_last=True)
        else:
            await transport.refusal(self._scope, error)(self._scope, receive, send)

    async def _off_the_loop(self, work: Callable[[], T]) -> T:
        self._work = self._service.workers.submit(work)
        return await asyncio.wrap_future(self._work)

    async def _route(self, raw: bytearray) -> bytes | None:
        """Returns the response, unless it was streamed."""
        is_short = len(raw) <= _SHORT_BODY_BYTES
        body = transport.parsed(raw) if is_short else await self._off_the_loop(lambda: transport.parsed(raw))
        async with self._service.models.using(body.get("model")) as served:
            return await self._answer(body, served)

    async def _answer(self, body: Json, served: Served) -> bytes | None:
        handler, jobs = self._handler, served.jobs
        if not isinstance(handler, type):
            return await self._off_the_loop(lambda: encoded(handler(body, jobs)))

        def prepare() -> tuple[Api, list[Reply]]:
            api = handler(body, served.name, jobs)
            return api, jobs.replies(api.query, self._scope[API_KEY])

        api, replies = await self._off_the_loop(prepare)
        self._api, copies = api, api.query.copies
        async with aclosing(self._updates(served, replies, copies)) as batches:
            if api.query.stream:
                await self._stream_out(api, replies, batches)
                return None
            async for _ in batches:
                pass
        if api.query.embeds or any(reply.scored for reply in replies):
            return await self._off_the_loop(lambda: encoded(api.whole(replies, Usage.of(replies, copies))))
        return encoded(api.whole(replies, Usage.of(replies, copies)))

    async def _stream_out(self, api: Api, replies: Sequence[Reply], batches: AsyncGenerator[list[Update]]) -> None:
        is_first, last_sent = True, time.perf_counter()
        async for updates in batches:
            events: list[str] = []
            if updates and is_first:
                events += api.first_events(Usage.of(replies, api.query.copies)._replace(generated=0))
                is_first = False
            events += (event for update in updates for event in api.events(update))
            if not events and time.perf_counter() - last_sent >= _KEEP_ALIVE_SECONDS:
                events += api.keep_alive()
            if await self._stream.write(events):
                last_sent = time.perf_counter()
        await self._stream.write(api.last_events(replies, Usage.of(replies, api.query.copies)), is_last=True)

    async def _updates(self, served: Served, replies: Sequence[Reply], copies: int) -> AsyncGenerator[list[Update]]:
        """A client that reads slowly gets fewer and longer ones. While nothing happens, empty lists come."""
        service, unfinished = self._service, {reply.request: reply for reply in replies}
        submitted = time.perf_counter()
        times: tuple[float, float] | None = None  # of the first token and of the latest
        try:
            with served.relay.generating(list(unfinished)) as inbox:
                while unfinished:
                    by_request = defaultdict[engine.Request, list[engine.Event]](list)
                    for event in await inbox.take(_KEEP_ALIVE_SECONDS):
                        if event.request not in unfinished:
                            continue
                        if event.error:
                            raise HttpError.of(event.error)
                        by_request[event.request].append(event)
                        if event.token is not None:
                            times = times[0] if times else event.time, event.time
                    updates = [unfinished[request].add(events) for request, events in by_request.items()]
                    for request in [update.reply.request for update in updates if update.reply.finish]:
                        del unfinished[request]
                        served.relay.driver.abort([request])  # if it was the parser that ended it
                    yield updates
        finally:
            usage, (first, last) = Usage.of(replies, copies), times or (submitted, submitted)
            service.metrics.count(usage, first - self._arrival if times else None)
            log.note_speeds(self._scope, usage, first - submitted, last - first)
            if drafted := sum(reply.request.drafted_tokens for reply in replies):
                accepted = sum(reply.request.accepted_tokens for reply in replies)
                log.note(self._scope, f"{accepted} of {drafted} drafted tokens accepted")


async def _departure(receive: Receive) -> None:
    await receive()
    raise ClientDisconnect


async def _interruption(interrupted: asyncio.Event) -> None:
    await interrupted.wait()
    raise HttpError(503, "the server is shutting down")


def _quiet(work: Future[Any]) -> "asyncio.Future[Any]":
    """Nobody waits for its result or its error."""
    return asyncio.gather(asyncio.wrap_future(work), return_exceptions=True)
