"""Text to tokens and back, with transformers' tokenizers."""

import json
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from tilewave.chat import marks
from tilewave.chat.messages import Turn
from tilewave.chat.template import ChatTemplate
from tilewave.errors import InvalidValueError, ModelError, PromptTooLongError

# Control tokens that stay in a reply, since its reasoning and tool calls are parsed by them.
_HARMONY_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_GEMMA_MARKS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
# After these a model for code goes on to another file.
INFILL_ENDINGS = (
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"),
    "<|file_sep|>",
)
_SLICE = 2**16  # characters that are tokenized at a time, to find out cheaply that a text is too long


class Tokenizer:
    """Loaded on first use: transformers takes seconds to import, and token ids need no tokenizer.

    `build` is None for a model that has none. Its prompts are token ids, and its text is their numbers.
    """

    def __init__(
        self,
        owner: str,
        build: Callable[[], Any] | None,
        end_tokens: list[Any],
        *,
        chats_need_start: bool = False,
        sampling: Mapping[str, Any] | None = None,
        suppressed_tokens: Any = None,
    ) -> None:
        listed = [] if suppressed_tokens is None else suppressed_tokens
        if not isinstance(listed, list) or not all(type(token) is int and token >= 0 for token in listed):
            raise ModelError(f"{owner}: suppress_tokens is {listed!r:.60}; it must be a list of token ids")
        self.suppressed_tokens: list[int] = listed  # that the model must never write
        self.sampling = dict(sampling or {})  # the settings that the model's files recommend
        self._owner = owner
        self._build = build
        self._end_tokens = end_tokens
        self._chats_need_start = chats_need_start  # even where the template leaves it out, as in llama.cpp
        self._loading = threading.Lock()
        self._loaded: Any = None
        self._without_marks: dict[str, Any] = {}

    @property
    def _tokenizer(self) -> Any:
        if self._build is None:
            raise ModelError(f"{self._owner} has no tokenizer, so the model takes only token ids")
        with self._loading:
            try:
                if self._loaded is None:
                    self._loaded = self._build()
            except Exception as error:  # the tokenizers library raises plain Exceptions
                cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
                raise ModelError(f"the tokenizer of {self._owner} cannot be read: {cause}") from None
        return self._loaded

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        declared = list(self._end_tokens)
        if self._build:
            added = self._tokenizer.added_tokens_decoder.items()
            declared += [self._tokenizer.eos_token_id, *(n for n, token in added if token.content in INFILL_ENDINGS)]
        lists = (ids if isinstance(ids, list) else [ids] for ids in declared)
        return frozenset(token for ids in lists for token in ids if isinstance(token, int))

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        added = self._tokenizer.added_tokens_decoder if self._build else {}
        return self.stop_tokens.union(number for number, token in added.items() if token.special)

    @property
    def has_chat_template(self) -> bool:
        return self._build is not None and bool(self._tokenizer.chat_template)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    @property
    def has_text(self) -> bool:
        return self._build is not None

    @property
    def of_transformers(self) -> Any:
        return self._tokenizer

    def encode(self, text: str, *, special: bool = True, limit: int | None = None) -> list[int]:
        """A text that is far past the `limit` on tokens is refused before all of it has been tokenized."""
        self._refuse_if_far_too_long(_valid(text), limit)
        tokens = self._tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return tokens if tokens or not special else self._empty_prompt()

    def chat_text(
        self, turns: list[Turn], tools: Sequence[Any] | None, render: Callable[..., str], limit: int | None
    ) -> tuple[str, Callable[[str], list[int]]]:
        """What `render` makes of a chat, and a function to tokenize its parts, which keeps users' text as text."""
        text = _valid(render(turns, tools))
        self._refuse_if_far_too_long(text, limit)
        character = marks.unused_character(text)
        broken = (
            [self._marks.broken_in_turn(turn, character) for turn in turns],
            self._marks.broken_in(tools, character),
        )
        if broken == (turns, tools):
            return text, partial(self.encode, special=False)
        encode = self._dropping(character).encode_batch_fast  # unlike `encode`, a batch lets other threads run
        return render(*broken), lambda part: encode([part], add_special_tokens=False)[0].ids

    def missing_start(self, tokens: list[int]) -> list[int]:
        """What must go before a chat's tokens."""
        start = self.start if self._chats_need_start and tokens[: len(self.start)] != self.start else []
        return start if start or tokens else self._empty_prompt()

    def token_bytes(self, token: int) -> bytes:
        """With control tokens spelled out. They may be only a part of a character."""
        text = self.continuation([token], shown=tuple(self._silent.values()) if self._build else ())
        if "\ufffd" not in text:
            return text.encode()
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        alphabet = {letter: value for value, letter in bytes_to_unicode().items()}
        return bytes(map(alphabet.__getitem__, piece)) if set(piece) <= alphabet.keys() else text.encode()

    def _refuse_if_far_too_long(self, text: str, limit: int | None) -> None:
        if limit is None or len(text) <= 2 * _SLICE:
            return
        count = 0
        for end in range(_SLICE, len(text) + _SLICE, _SLICE):
            count += len(self._tokenizer.encode(text[end - _SLICE : end], add_special_tokens=False, verbose=False))
            if count > limit + 64 * (end // _SLICE):  # a cut adds a few tokens
                raise PromptTooLongError(count * max(len(text), end) // end, limit, is_estimate=True)

    def decode(self, tokens: Sequence[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out, but not the start token that it adds."""
        if self._build is None:
            return " ".join(map(str, tokens))
        started = list(tokens[: len(self.start)]) == self.start
        text = self._text(tokens[len(self.start) :] if started else tokens)
        return text.removeprefix(self._prefix)

    def continuation(self, tokens: Sequence[int], shown: Collection[str] = ()) -> str:
        """The text that tokens add to a reply, with those control tokens `shown`."""
        if self._build is None:
            return "".join(f" {token}" for token in tokens)
        anchor, anchors_text = self._anchor  # a decoder treats a text's first token apart, so another goes first
        spoken = (token for token in tokens if token not in self._silent or self._silent[token] in shown)
        return self._text([*anchor, *spoken])[len(anchors_text) :]

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def _empty_prompt(self) -> list[int]:
        if self._tokenizer.bos_token_id is None:
            raise InvalidValueError("prompt is empty, and this model has no token to begin with")
        return [self._tokenizer.bos_token_id]

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        tokens = self.encode("a", special=False)
        return tokens, self._text(tokens)

    @cached_property
    def _prefix(self) -> str:
        """The space that SentencePiece puts before a text, if the decoder leaves it there."""
        return " " if self._anchor[1].startswith(" ") else ""

    @cached_property
    def start(self) -> list[int]:
        """The start token, if strings get one."""
        start = [self._tokenizer.bos_token_id]
        return start if self._tokenizer.encode("a")[:1] == start else []

    @cached_property
    def _silent(self) -> dict[int, str]:
        """The control tokens that add no text to a reply."""
        added = self._tokenizer.added_tokens_decoder.items()
        special = {token.content: number for number, token in added if token.special}
        shown = _GEMMA_MARKS + (_HARMONY_MARKS if "<|channel|>" in special else ())
        return {number: text for text, number in special.items() if text not in shown}

    @cached_property
    def _mark_texts(self) -> frozenset[str]:
        """Control tokens, and the other whole tokens by which the template gives a chat its structure."""
        structure = self.template.source + " ".join(self.template.family.marks)
        return frozenset(
            token.content
            for number, token in self._tokenizer.added_tokens_decoder.items()
            if number in self.control_tokens
            or (re.fullmatch(r"[<\[\uff5c]\S+", token.content) and token.content in structure)
        )

    @cached_property
    def _marks(self) -> marks.Marks:
        return marks.Marks(self._mark_texts)

    def _dropping(self, mark: str) -> Any:
        """A copy of the tokenizer that finds control tokens first, and then drops `mark` from the text between them."""
        if mark not in self._without_marks:
            import tokenizers

            if not hasattr(self._tokenizer, "backend_tokenizer"):
                raise InvalidValueError("a message holds a control token, which this tokenizer cannot keep as text")
            saved = json.loads(self._tokenizer.backend_tokenizer.to_str())
            for token in saved["added_tokens"]:
                token["normalized"] &= token["content"] not in self._mark_texts
            drop = {"type": "Replace", "pattern": {"String": mark}, "content": ""}
            saved["normalizer"] = {"type": "Sequence", "normalizers": [drop, *filter(None, [saved["normalizer"]])]}
            copy = tokenizers.Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))
            self._without_marks = {mark: copy}
        return self._without_marks[mark]


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidValueError(f"prompt is not valid Unicode at character {error.start}; is it UTF-8?") from None
    return text
