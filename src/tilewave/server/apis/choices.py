"""What OpenAI's chat completions and completions share: strict parameters, choices, chunks and usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from tilewave.server.apis.api import Api, Json, event, openai_error
from tilewave.server.apis.fields import Generation, Record, ResponseFormat
from tilewave.server.errors import HttpError, bad
from tilewave.server.jobs import Jobs
from tilewave.server.queries import MAX_CHOICES
from tilewave.server.replies import Reply, Update, Usage

LEAST_LOGPROB = -9999.0  # JSON has no infinity

# These say who is asking or how to bill them, are hints, or tune something that is off.
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity", "usage"),
    *(
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "cache_control",
        "session_id",
        "request_id",
    ),
    *(
        "id_slot",
        "n_cache_reuse",
        "n_keep",
        "min_keep",
        "timings_per_token",
        "return_progress",
        "priority",
        "keep_alive",
    ),
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base", "dry_allowed_length"),
    *("dry_penalty_last_n", "dry_sequence_breakers", "repeat_last_n", "backend_sampling", "promptCacheKey"),
}
# These change nothing at these values, nor when they are empty.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "typical_p", "typ_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "top_a", "n_probs"), (0,)),
    **dict.fromkeys(("min_tokens", "echo", "use_beam_search", "include_stop_str_in_output"), (0,)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning", "add_generation_prompt"), (True,)),
    "top_n_sigma": (-1, 0),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
    "reasoning_format": ("auto", "deepseek"),
}


class StreamOptions(Record):
    include_usage: bool = False


class ChoicesBody(Generation):
    """Any other parameter is refused, since it might have changed the reply."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unknown(cls, given: dict[str, Any]) -> dict[str, Any]:
        aliases = (field.validation_alias for field in cls.model_fields.values())
        known = {
            *cls.model_fields,
            *(name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices),
        }
        for name, value in given.items():
            if name not in known and name not in _HARMLESS and value not in (None, "", [], {}, *_NEUTRAL.get(name, ())):
                raise bad(name[:80], "this server does not have that parameter")
        return given


class ChoicesApi(Api):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def _begin(self, body: ChoicesBody, model: str, jobs: Jobs) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._includes_usage = body.stream_options.include_usage
        self._token_bytes = jobs.token_bytes

    @abstractmethod
    def _whole_choice(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _piece(self, update: Update) -> Json | None: ...

    def whole(self, replies: Sequence[Reply], usage: Usage) -> Json:
        choices = [_choice(reply, self._whole_choice(reply)) for reply in replies]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": _usage(usage)}

    def events(self, update: Update) -> Iterator[str]:
        if (piece := self._piece(update)) is not None:
            yield event(self._head | {"object": self.chunk_kind, "choices": [_choice(update.reply, piece)]})

    def last_events(self, replies: Sequence[Reply], usage: Usage) -> Iterator[str]:
        if self._includes_usage:
            yield event(self._head | {"object": self.chunk_kind, "choices": [], "usage": _usage(usage)})
        yield "data: [DONE]\n\n"

    def failure_events(self, error: HttpError) -> Iterable[str]:
        return event(openai_error(error)), "data: [DONE]\n\n"


def _choice(reply: Reply, fields: Json) -> Json:
    return {"index": reply.index, **fields, "finish_reason": reply.finish}


def _usage(usage: Usage) -> Json:
    totals = {"prompt_tokens": usage.prompt, "completion_tokens": usage.generated}
    return totals | {
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
