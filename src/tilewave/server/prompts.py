"""Turns a request's body into the engine's requests, one for each choice."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from tilewave.engine.request import Request
from tilewave.engine.requester import Requester
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.model import Model
from tilewave.server import tools as toolbox
from tilewave.server.dialects import Tools, dialect_of
from tilewave.server.errors import HttpError
from tilewave.server.replies import Expected
from tilewave.server.schemas import MAX_CHOICES, Chat, Completion, Generation

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Job(NamedTuple):
    requests: list[Request]
    expected: Expected | None = None  # for a chat


class Prompts:
    def __init__(self, model: Model, requester: Requester, sampling: Mapping[str, Any]) -> None:
        self._model = model
        self._requester = requester
        self._tokenizer = requester.tokenizer
        self._template = self._tokenizer.chat_template
        self.dialect = dialect_of(self._template)
        self.sampling = {"temperature": 1.0, **self._tokenizer.sampling, **sampling}
        SamplingOptions(**self.sampling)  # so that a bad value in the model's files is refused at the start

    def completion(self, body: Completion) -> Job:
        given = body.prompt
        prompts: list[Any] = (
            list(given) if given and isinstance(given[0], str | list) and isinstance(given, list) else [given]
        )
        if len(prompts) * body.n > MAX_CHOICES:
            raise HttpError(400, f"the prompts times n may be at most {MAX_CHOICES}", param="prompt")
        tokens = [self._model.tokenize(prompt) for prompt in prompts]
        return Job(self._requests(body, tokens, body.max_tokens, body.logprobs, body.response_format.constraint))

    def chat(self, body: Chat) -> Job:
        dialect, tools = self.dialect, _tools(body)
        forced, schema = _forced(body, tools), body.response_format.constraint
        if schema is not None and tools and not forced:
            raise HttpError(400, "response_format needs a tool_choice of none, or no tools", param="response_format")
        schema = toolbox.forced_schema(forced) if forced else schema
        tokens = self._chat_tokens(body, tools)

        opening, free_until = dialect.opening(self._tokenizer, tokens), None
        if opening:
            closing = self._tokenizer.encode(dialect.think[1], special=False)
            if len(closing) == 1:
                free_until = closing[0]
            elif schema is not None:  # there is no one token to wait for, so it goes without thinking
                tokens, opening = tokens + closing, ""
        elif schema is not None and dialect.answer_opening:
            opening = dialect.answer_opening
            tokens += self._tokenizer.encode(opening, special=False)

        budget, top = body.max_completion_tokens or body.max_tokens, body.top_logprobs if body.logprobs else None
        requests = self._requests(body, [tokens], budget, top, schema, free_until, dialect.think + dialect.marks)
        return Job(requests, Expected(dialect, tools, opening, forced, not body.parallel_tool_calls))

    def _chat_tokens(self, body: Chat, tools: Tools) -> list[int]:
        arguments, messages = dict(body.chat_template_kwargs), [self._turn(message) for message in body.messages]
        if (effort := body.reasoning_effort) is not None:
            if "reasoning_effort" in self._template:
                arguments.setdefault("reasoning_effort", effort)
            elif effort == "none":
                arguments.setdefault("enable_thinking", False)
            else:
                raise HttpError(400, "this model's template has no reasoning_effort", param="reasoning_effort")
        if not self.dialect.knows_tools:
            messages, tools = toolbox.spelled_out(messages, tools), []
        return self._model.tokenize(messages, tools=tools, template_args=arguments)

    def _turn(self, message: dict[str, Any]) -> dict[str, Any]:
        turn = {key: value for key, value in message.items() if value is not None}
        if turn.get("role") == "developer" and "developer" not in self._template:
            turn["role"] = "system"
        if turn.get("role") == "assistant":
            turn.setdefault("content", "")
            if "reasoning_content" in turn and turn.get("tool_calls") and not turn["content"]:
                turn.setdefault("thinking", turn["reasoning_content"])  # gpt-oss's name for it
        return turn

    def _requests(
        self,
        body: Generation,
        prompts: list[list[int]],
        budget: int | None,
        top_logprobs: int | None,
        schema: dict[str, Any] | None,
        free_until: int | None = None,
        marks: tuple[str, ...] = (),
    ) -> list[Request]:
        context = self._model.context
        if (longest := max(map(len, prompts))) > context:
            message = f"the prompt has {longest} tokens, and the maximum context length is {context}"
            raise HttpError(400, message, code="context_length_exceeded")
        given = {name: value for name in _SAMPLING if (value := getattr(body, name)) is not None}
        settings: dict[str, Any] = self.sampling | given
        settings["top_k"] = max(settings.get("top_k", 0), 0)
        seed = None if body.seed in (None, -1) else (body.seed or 0) % 2**63
        requests = self._requester.requests(
            [prompt for prompt in prompts for _ in range(body.n)],
            SamplingOptions(**settings, seed=seed, max_new_tokens=budget or context, stop=body.stop),
            grammar=None if schema is None else self._requester.grammars.compile(schema, free_until),
            decode=partial(self._tokenizer.continuation, shown=marks),
        )
        for request in requests:
            request.top_logprobs = top_logprobs
        return requests


def _tools(body: Chat) -> Tools:
    functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools]
    return [
        {
            "type": "function",
            "function": {"name": own.name, "description": own.description or "", "parameters": own.arguments},
        }
        for own in functions
    ]


def _forced(body: Chat, tools: Tools) -> Tools | None:
    choice = body.tool_choice
    if choice in ("auto", "none"):
        return None
    forced = [tool for tool in tools if isinstance(choice, str) or tool["function"]["name"] == choice.function.name]
    if not forced:
        raise HttpError(400, "tool_choice asks for a tool that is not among tools", param="tool_choice")
    return forced
