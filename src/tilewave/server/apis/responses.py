"""OpenAI's Responses API."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tilewave.server.apis import responses_input
from tilewave.server.apis.api import Api, Json, event
from tilewave.server.apis.chat import logprob_entries
from tilewave.server.errors import HttpError
from tilewave.server.jobs import Jobs
from tilewave.server.replies import Block, Change, Reply, Scored, Update, Usage

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "reasoning", "text")
_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


def input_tokens(body: Json, jobs: Jobs) -> Json:
    return {"object": "response.input_tokens", "input_tokens": jobs.count(responses_input.read(body)[2])}


class Responses(Api):
    def __init__(self, body: Json, model: str, jobs: Jobs) -> None:
        given, self._toolbox, chat = responses_input.read(body)
        top_logprobs = given.top_logprobs if "message.output_text.logprobs" in given.include else None
        self.query = given.query(
            chat, max_tokens=given.max_output_tokens, format=given.text.format.format, top_logprobs=top_logprobs
        )
        self._head = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        self._head |= {"model": model, "store": False, "error": None, "incomplete_details": None}
        self._head |= {name: body.get(name) for name in _ECHOED}
        self._head |= {name: getattr(given, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
        self._token_bytes = jobs.token_bytes
        self._numbers = itertools.count()
        self._is_created = False

    def whole(self, replies: Sequence[Reply], usage: Usage) -> Json:
        (reply,) = replies
        output = [self._item(block, reply.scored) for block in reply.blocks if block.is_complete]
        details = {"input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0}}
        counts = {"input_tokens": usage.prompt, "output_tokens": usage.generated}
        counts |= {"total_tokens": usage.prompt + usage.generated}
        details |= {"output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens}}
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        status: Json = cut if reply.finish == "length" else {"status": "completed"}
        return self._head | status | {"output": output, "usage": counts | details}

    def first_events(self, usage: Usage) -> Iterator[str]:
        return self.keep_alive()

    def keep_alive(self) -> Iterator[str]:
        """An event, since Codex does not count a comment as a sign of life."""
        response = self._head | {"status": "in_progress", "output": [], "usage": None}
        if not self._is_created:
            self._is_created = True
            yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def events(self, update: Update) -> Iterator[str]:
        scored = update.scored
        for change in update.changes:
            if change.block.kind == "call":
                yield from self._call_events(change)
            else:
                yield from self._text_events(change, scored, update.reply)
                scored = [] if change.what == "grew" else scored

    def last_events(self, replies: Sequence[Reply], usage: Usage) -> Iterator[str]:
        response = self.whole(replies, usage)
        yield self._event(response["status"], response=response)

    def failure_events(self, error: HttpError) -> Iterator[str]:
        cause = {"code": error.code or "server_error", "message": error.message}
        yield self._event("failed", response=self._head | {"status": "failed", "output": [], "error": cause})

    def _text_events(self, change: Change, scored: Sequence[Scored], reply: Reply) -> Iterator[str]:
        block, kind = change.block, _PART_TYPES[change.block.kind]
        place = {"item_id": _item_id(block), "output_index": block.index, "content_index": 0}
        if change.what == "opened":
            yield self._event(
                "output_item.added",
                output_index=block.index,
                item=self._item(block, ()) | {"status": "in_progress", "content": []},
            )
            yield self._event("content_part.added", **place, part=self._part(block, ()) | {"text": ""})
        elif change.what == "grew":
            yield self._event(f"{kind}.delta", **place, delta=change.text, **self._logprobs(block, scored))
        else:
            yield self._event(f"{kind}.done", **place, text=block.text, **self._logprobs(block, reply.scored))
            yield self._event("content_part.done", **place, part=self._part(block, reply.scored))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, reply.scored))

    def _call_events(self, change: Change) -> Iterator[str]:
        """A call that broke off is never done, since agents run a call when it is."""
        block, is_custom = change.block, self._toolbox.entry(change.block.name).is_custom
        place = {"item_id": _item_id(block), "output_index": block.index}
        if change.what == "opened":
            item = self._call(block) | {"status": "in_progress", "input" if is_custom else "arguments": ""}
            yield self._event("output_item.added", output_index=block.index, item=item)
        elif change.what == "grew" and not is_custom:
            yield self._event("function_call_arguments.delta", **place, delta=change.text)
        elif change.what == "closed" and block.is_complete:
            item = self._item(block, ())
            if is_custom:
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])
            else:
                yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, scored: Sequence[Scored]) -> Json:
        if block.kind == "call":
            is_custom = self._toolbox.entry(block.name).is_custom
            return self._call(block) | (
                {"input": json.loads(block.text)["input"]} if is_custom else {"arguments": block.text}
            )
        item = {"id": _item_id(block), "status": "completed", "content": [self._part(block, scored)]}
        return item | (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )

    def _call(self, block: Block) -> Json:
        namespace, name, is_custom = self._toolbox.entry(block.name)
        item = {
            "id": _item_id(block),
            "type": "custom_tool_call" if is_custom else "function_call",
            "status": "completed",
        }
        return item | {"call_id": block.id, "name": name} | ({"namespace": namespace} if namespace else {})

    def _part(self, block: Block, scored: Sequence[Scored]) -> Json:
        annotations: Json = {"annotations": []} if block.kind == "text" else {}
        return {"type": _PART_TYPES[block.kind], "text": block.text} | annotations | self._logprobs(block, scored)

    def _logprobs(self, block: Block, scored: Sequence[Scored]) -> Json:
        return {"logprobs": logprob_entries(scored, self._token_bytes)} if block.kind == "text" else {}

    def _event(self, name: str, /, **members: Any) -> str:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **members}, is_named=True)


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id
