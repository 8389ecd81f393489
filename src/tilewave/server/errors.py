"""Refusals and failures. Each API gives them its own form."""

from pydantic import ValidationError

from tilewave.chat.template import TemplateError
from tilewave.errors import NumericalError, OutOfMemoryError, PromptTooLongError, TilewaveError


class HttpError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.reason = message  # for the log
        self.too_long: PromptTooLongError | None = None

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, ValidationError):
            first = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
            place = ".".join(map(str, first["loc"]))[:200]
            return cls(400, f"{place or 'the body'}: {first['msg']:.300}", param=place.partition(".")[0] or None)
        if isinstance(error, RecursionError):
            return cls(400, "the request is nested too deeply")
        if not isinstance(error, TilewaveError):
            return cls(500, f"the server failed with {type(error).__name__}")
        status = 503 if isinstance(error, OutOfMemoryError) else 500 if isinstance(error, NumericalError) else 400
        refusal = cls(status, str(error))
        if isinstance(error, PromptTooLongError):
            refusal.code, refusal.too_long = "context_length_exceeded", error
        if isinstance(error, TemplateError):
            refusal.reason = error.reason
        return refusal


def bad(param: str, message: str) -> HttpError:
    return HttpError(400, f"{param}: {message}", param=param)
