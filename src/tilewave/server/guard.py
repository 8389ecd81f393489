"""Decides from its headers whether a request may come in at all."""

import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tilewave.server import page
from tilewave.server.errors import HttpError
from tilewave.server.transport import refusal

API_KEY = "tilewave.api_key"  # in a request's scope: the key that it came in with, or nothing

# Names that no site can point at this machine: addresses, and domains that the public DNS does not have.
_LOCAL_HOST = re.compile(r"([\d.]+|\[[0-9a-f:.]+\]|([\w.-]+\.)?(localhost|internal))(:\d+)?|", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # of the web pages that may use the server; "*" is any
    loopback: bool = True
    has_page: bool = True  # for chatting


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        key = scope[API_KEY] = self._key(headers)
        error = self._error(headers, scope["path"], key)
        await (refusal(scope, error) if error else self._app)(scope, receive, send)

    def _key(self, headers: Headers) -> bytes:
        """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [
            text.encode("latin-1") for text in (token * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
        ]
        keys = [key.encode() for key in self._access.api_keys]
        return next((key for one in given for key in keys if hmac.compare_digest(one, key)), b"")

    def _error(self, headers: Headers, path: str, key: bytes) -> HttpError | None:
        access, origin = self._access, headers.get("origin")
        host = headers.get("host", "")
        # With no key, a site could point its own name at this machine, and so pass for the chat page.
        is_own = origin in (f"http://{host}", f"https://{host}") and (access.api_keys or _LOCAL_HOST.fullmatch(host))
        if origin is not None and not (is_own and access.has_page) and not {origin, "*"} & set(access.origins):
            return HttpError(403, "web pages may not use this server, unless --allow-origin names theirs")
        if not access.api_keys:
            if access.loopback and not _LOCAL_HOST.fullmatch(host):
                return HttpError(403, "with no --api-key, this server answers only to localhost and to its address")
        elif path != "/health" and path not in page.FILES and not key:
            return HttpError(401, "the API key is missing or wrong", code="invalid_api_key")
        return None
