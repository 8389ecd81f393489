"""OpenAI's completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from tilewave.server.apis.api import Json
from tilewave.server.apis.choices import LEAST_LOGPROB, ChoicesApi, ChoicesBody
from tilewave.server.apis.fields import TopLogprobs
from tilewave.server.errors import bad
from tilewave.server.jobs import Jobs
from tilewave.server.queries import MAX_CHOICES
from tilewave.server.replies import Reply, Scored, Update


class Body(ChoicesBody):
    prompt: Any
    max_tokens: int = Field(16, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool = False


class Completions(ChoicesApi):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Json, model: str, jobs: Jobs) -> None:
        given = Body.model_validate(body)
        self._begin(given, model, jobs)
        self._offsets: Counter[int] = Counter()  # by choice
        self._start = jobs.tokenizer.start if jobs.tokenizer.has_text else []
        self.query = given.query(
            _prompts(given),
            max_tokens=given.max_tokens,
            copies=given.n,
            format=given.response_format.format,
            top_logprobs=given.logprobs,
            echo=given.echo,
        )

    def _whole_choice(self, reply: Reply) -> Json:
        return {"text": reply.text_of("text"), "logprobs": self._logprobs(reply, reply.scored)}

    def _piece(self, update: Update) -> Json | None:
        text, logprobs = "".join(change.text for change in update.changes), self._logprobs(update.reply, update.scored)
        return {"text": text, "logprobs": logprobs} if text or logprobs or update.reply.finish else None

    def _logprobs(self, reply: Reply, scored: Sequence[Scored]) -> Json | None:
        rows = []
        for token, logprobs in scored:
            value = logprobs and max(logprobs.chosen, LEAST_LOGPROB)
            top = logprobs and {self._spelled(other): max(logprob, LEAST_LOGPROB) for other, logprob in logprobs.top}
            rows.append((self._spelled(token), value, top, self._offsets[reply.index]))
            if logprobs or [token] != self._start:  # which an echo leaves out
                self._offsets[reply.index] += sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(token))
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return dict(zip(keys, map(list, zip(*rows, strict=True)), strict=True)) if rows else None

    def _spelled(self, token: int) -> str:
        """A part of a character is given as OpenAI gives it, so that two such tokens differ."""
        spelled = self._token_bytes(token)
        text = spelled.decode(errors="replace")
        return text if text.encode() == spelled else "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _prompts(body: Body) -> list[Any]:
    given = body.prompt
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) * body.n > MAX_CHOICES:
        raise bad("prompt", f"the prompts times n may be at most {MAX_CHOICES}")
    for prompt in prompts:
        if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) == {int}):
            raise bad("prompt", "it must be a string, a list of token ids, or a list of either")
    return prompts
