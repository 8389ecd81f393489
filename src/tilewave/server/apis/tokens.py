"""`/tokenize` and `/detokenize`, in llama.cpp's form and in vLLM's."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from tilewave.server.apis.api import Json
from tilewave.server.apis.chat import ChatCompletions
from tilewave.server.apis.fields import Record
from tilewave.server.errors import bad
from tilewave.server.jobs import Jobs
from tilewave.server.queries import Chat


class Text(Record):
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: Literal[True] = True
    with_pieces: bool = False


def tokenize(body: Json, jobs: Jobs) -> Json:
    """vLLM, which calls the text a prompt, adds the start token by default. llama.cpp does not."""
    if "messages" in body:
        kept = {name: body.get(name) for name in ("messages", "tools", "chat_template_kwargs")}
        chat = ChatCompletions(kept, "", jobs).query.prompts
        assert isinstance(chat, Chat)
        tokens: list[Any] = jobs.chats.tokens(chat, jobs.most_counted)[0]
    else:
        given = Text.model_validate(body)
        special = "prompt" in body if given.add_special is None else given.add_special
        tokens = jobs.tokenizer.encode(given.content, special=special, limit=jobs.most_counted)
        if given.with_pieces:
            tokens = [{"id": token, "piece": _piece(jobs.token_bytes(token))} for token in tokens]
    return {"tokens": tokens, "count": len(tokens), "max_model_len": jobs.requester.context}


def detokenize(body: Json, jobs: Jobs) -> Json:
    if not isinstance(tokens := body.get("tokens"), list) or len(tokens) > jobs.most_counted:
        raise bad("tokens", f"it must be a list of at most {jobs.most_counted} token ids")
    text = jobs.tokenizer.decode(jobs.requester.token_ids(tokens, "tokens"))
    return {"content": text, "prompt": text}


def _piece(spelled: bytes) -> str | list[int]:
    text = spelled.decode(errors="replace")
    return text if text.encode() == spelled else list(spelled)
