"""Makes a query into the engine's requests, with a reply for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, TypeVar

from tilewave.chat.parser import ReplyParser
from tilewave.chat.reply import always_held
from tilewave.engine.grammar import Constraint
from tilewave.engine.request import Request
from tilewave.engine.requester import Requester
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.errors import PromptTooLongError
from tilewave.server.chats import Chats, enforceable
from tilewave.server.errors import bad
from tilewave.server.queries import Chat, Query
from tilewave.server.replies import Reply
from tilewave.server.steering import Steering

T = TypeVar("T")

_LEAST_COUNTED = 2**18  # tokens. A client counts a text to learn whether it fits, so it may be longer than the context.
_LAST_RESORT = -1e9  # a bias. The token is still chosen where a schema allows no other.


class Jobs:
    def __init__(self, requester: Requester, chats: Chats, sampling: Mapping[str, Any]) -> None:
        """`sampling` takes the place of the defaults in the model's files."""
        self.requester = requester
        self.chats = chats
        self.tokenizer = requester.tokenizer
        self.token_bytes = lru_cache(2**16)(self.tokenizer.token_bytes)
        self.most_counted = max(requester.context, _LEAST_COUNTED)
        self.sampling = {"temperature": 1.0, **self.tokenizer.sampling, **sampling}
        SamplingOptions(**self.sampling)  # so that a bad value in the model's files is refused at the start

    def count(self, chat: Chat) -> int:
        return len(self.chats.tokens(chat, self.most_counted)[0])

    def replies(self, query: Query, api_key: bytes) -> list[Reply]:
        salt = blake2b(blake2b(api_key).digest() + query.cache_salt.encode()).digest()
        if isinstance(chat := query.prompts, Chat):
            tokens, expected, steering = self.chats.prepare(chat, query.format, salt)
            replies = []
            for index, request in enumerate(self._requests(query, salt, [tokens], steering)):
                copy = request.constraint
                parser = ReplyParser(expected, copy.is_held if isinstance(copy, Steering) else always_held)
                replies.append(Reply(index, request, parser, is_empty=query.max_tokens == 0))
            return replies
        if query.embeds:
            requests = self._within_limit(map(self.requester.for_embedding, chat), lambda one: len(one.tokens), "input")
            return [Reply(index, request, None) for index, request in enumerate(requests)]
        prompts = self._within_limit(map(self._tokens, chat), len, "prompt")
        grammar = query.format and self.requester.grammars.of_schema(enforceable(query.format, "response_format"))
        texts = [prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt) for prompt in chat if query.echo]
        return [
            Reply(index, request, None, texts[index // query.copies] if texts else "", query.max_tokens == 0)
            for index, request in enumerate(self._requests(query, salt, prompts, grammar))
        ]

    def _within_limit(self, prompts: Iterable[T], length: Callable[[T], int], param: str) -> list[T]:
        taken, tokens = [], 0
        for prompt in prompts:
            taken.append(prompt)
            if (tokens := tokens + length(prompt)) > 2 * self.most_counted:
                raise bad(param, f"the prompts may have {2 * self.most_counted} tokens in all")
        return taken

    def _tokens(self, prompt: str | list[int]) -> list[int]:
        context = self.requester.context
        tokens = self.tokenizer.encode(prompt, limit=context) if isinstance(prompt, str) else prompt
        self._check_length(tokens)
        return self.requester.token_ids(tokens, "prompt")

    def _check_length(self, tokens: Sequence[int]) -> None:
        if len(tokens) > self.requester.context:
            raise PromptTooLongError(len(tokens), self.requester.context)

    def _requests(
        self, query: Query, salt: bytes, prompts: list[list[int]], constraint: Constraint | None
    ) -> list[Request]:
        requester, vocabulary = self.requester, self.requester.vocabulary
        self._check_length(max(prompts, key=len))
        if not all(0 <= token < vocabulary for token in query.logit_bias):
            raise bad("logit_bias", f"its tokens must be from 0 to {vocabulary - 1}")
        ends = [token for token in self.tokenizer.stop_tokens if query.ignore_eos and token < vocabulary]
        budget = requester.context if query.max_tokens is None else max(query.max_tokens, 1)
        requests = requester.requests(
            [prompt for prompt in prompts for _ in range(query.copies)],
            SamplingOptions(**self.sampling | dict(query.sampling), max_new_tokens=budget),
            constraint=constraint,
            decode=self.chats.decode if isinstance(query.prompts, Chat) else None,
        )
        for request in requests:
            request.top_logprobs = query.top_logprobs
            request.keep_logits = request.scores_prompt = query.echo and query.top_logprobs is not None
            request.logit_bias = {**query.logit_bias, **dict.fromkeys(ends, _LAST_RESORT)}
            request.writes_prefix_cache = query.cache_prompt
            request.cache_salt = salt
        return requests
