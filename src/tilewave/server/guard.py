"""Decides from its headers whether a request may come in at all."""

import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tilewave.server.errors import HttpError

# Names that no site can point at this machine: addresses, and domains that the public DNS does not have.
_LOCAL_HOST = re.compile(r"([\d.]+|\[[0-9a-f:.]+\]|([\w.-]+\.)?(localhost|internal))(:\d+)?|", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # of the web pages that may use the server; "*" is any
    loopback: bool = True


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> HttpError | None:
        access, origin = self._access, headers.get("origin")
        if origin is not None and not {origin, "*"} & set(access.origins):
            return HttpError(403, "web pages may not use this server, unless --allow-origin names theirs")
        if access.api_key is None:
            if access.loopback and not _LOCAL_HOST.fullmatch(headers.get("host", "")):
                return HttpError(403, "with no --api-key, this server answers only to localhost and to its address")
        elif path != "/health":
            scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, access.api_key.encode()):
                return HttpError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None
