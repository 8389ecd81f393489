"""Refusals and failures, in OpenAI's form."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

from tilewave.errors import NumericalError, OutOfMemoryError, TilewaveError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, ValidationError):
            first = max(error.errors(include_input=False), key=lambda own: len(own["loc"]))
            place = ".".join(map(str, first["loc"]))[:200]
            reason = "this server does not have that parameter" if first["type"] == "extra_forbidden" else first["msg"]
            return cls(400, f"{place or 'the body'}: {reason}", param=place.partition(".")[0] or None)
        if isinstance(error, TilewaveError):
            status = 503 if isinstance(error, OutOfMemoryError) else 500 if isinstance(error, NumericalError) else 400
            return cls(status, str(error))
        return cls(500, f"the server failed with {type(error).__name__}")

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)
