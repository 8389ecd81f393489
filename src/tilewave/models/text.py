"""Text to tokens and back, with transformers' tokenizers and its sandboxed chat templates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tilewave.errors import InvalidTypeError, InvalidValueError, ModelError

Prompt = str | Sequence[Mapping[str, Any]]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(turn, Mapping) for turn in prompt)


class Tokenizer:
    """Loaded on first use: transformers takes seconds to import, and `Model.logits` needs no tokenizer."""

    def __init__(self, owner: str, build: Callable[[], Any], end_tokens: list[Any]) -> None:
        self._owner, self._build, self._end_tokens = owner, build, end_tokens

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return self._build()
        except Exception as error:  # the tokenizers library raises plain Exceptions
            cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise ModelError(f"the tokenizer of {self._owner} cannot be read: {cause}") from None

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        lists = (ids if isinstance(ids, list) else [ids] for ids in (*self._end_tokens, self._tokenizer.eos_token_id))
        return frozenset(token for ids in lists for token in ids if isinstance(token, int))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            text = prompt
        elif is_chat(prompt):
            text = self._render(prompt)
        else:
            raise InvalidTypeError(f"prompt is {type(prompt).__name__}; it must be a string or a list of chat messages")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValueError(f"prompt is not valid Unicode at character {error.start}") from None
        tokens = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
        if not tokens and self._tokenizer.bos_token_id is None:
            raise InvalidValueError("prompt is empty, and this model has no token to begin with")
        return tokens or [self._tokenizer.bos_token_id]

    def _render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not all("role" in message and "content" in message for message in messages):
            raise InvalidValueError("prompt has a chat message without 'role' and 'content'")
        if not self.has_chat_template:
            raise InvalidValueError("prompt is a chat, and this model has no chat template; give a string")
        try:
            return self._tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise InvalidValueError(f"the chat template refused the prompt: {error}") from None

    def decode(self, tokens: Sequence[int], after: Sequence[int]) -> str:
        return "".join(self.pieces(tokens, after))

    def pieces(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        """The text of `tokens` as it becomes final. A token's text depends on the tokens before it, such as `after`."""
        window, done = list(after[-4:]), len(after[-4:])  # window[:done] has been shown
        for token in tokens:
            window.append(token)
            piece = self._text(window)[len(self._text(window[:done])) :]
            if piece and not piece.endswith("\ufffd"):  # else a character is still missing some of its bytes
                yield piece
                window, done = window[done:], len(window) - done
        if rest := self._text(window)[len(self._text(window[:done])) :]:
            yield rest

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
