"""What an exchange needs of an API."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tilewave.server.errors import HttpError
from tilewave.server.jobs import Jobs
from tilewave.server.queries import Query
from tilewave.server.replies import Reply, Update, Usage

Json = dict[str, Any]

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Api(ABC):
    """One request and its response. The methods for a stream give server-sent events."""

    query: Query

    @abstractmethod
    def __init__(self, body: Json, model: str, jobs: Jobs) -> None: ...

    @abstractmethod
    def whole(self, replies: Sequence[Reply], usage: Usage) -> Json: ...

    def first_events(self, usage: Usage) -> Iterable[str]:
        return ()

    def events(self, update: Update) -> Iterable[str]:
        return ()

    def last_events(self, replies: Sequence[Reply], usage: Usage) -> Iterable[str]:
        return ()

    def keep_alive(self) -> Iterable[str]:
        return [": keep-alive\n\n"]

    def failure_events(self, error: HttpError) -> Iterable[str]:
        return ()


@dataclass(frozen=True)
class Verbatim:
    """JSON that goes into a response as it is, so that its numbers keep their digits."""

    text: str


def encoded(value: Json) -> bytes:
    placeholder, texts = secrets.token_hex(16), list[str]()

    def set_aside(part: Verbatim) -> str:
        texts.append(part.text)
        return placeholder

    pieces = json.dumps(value, default=set_aside).split(f'"{placeholder}"')
    return "".join(chain.from_iterable(zip(pieces, [*texts, ""], strict=True))).encode()


def event(data: Json, *, is_named: bool = False) -> str:
    return (f"event: {data['type']}\n" if is_named else "") + f"data: {json.dumps(data)}\n\n"


def openai_error(error: HttpError) -> Json:
    kind = _KINDS.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
