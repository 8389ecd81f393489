"""Builds a tokenizer from a GGUF file's metadata, to split text as llama.cpp does."""

from collections.abc import Mapping
from typing import Any

from tilewave.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

# The patterns that each family of models was trained with. A file names its family, and does not hold them.
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)"
_LLAMA3 = [rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"]
_TEKKEN = [rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"]
_SPLITS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    "gpt-2": [_GPT2],
    "tekken": _TEKKEN,
}
_ENDINGS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>")


def stop_tokens(metadata: Mapping[str, Any]) -> list[Any]:
    """Those that the file declares, and those that end a turn in the common chat templates."""
    declared = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = metadata.get("tokenizer.ggml.tokens")
    return [*declared, *(tokens.index(text) for text in _ENDINGS if isinstance(tokens, list) and text in tokens)]


def build(metadata: Mapping[str, Any]) -> Any:
    """A transformers tokenizer."""
    from tokenizers import AddedToken, processors
    from transformers import PreTrainedTokenizerFast

    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    builders = {"llama": _sentencepiece, "gpt2": _byte_level}
    if fields.get("model") not in builders:
        raise ModelError(f"its kind is {fields.get('model')!r}, so the model takes only token ids")
    tokens = fields["tokens"]
    kinds = fields["token_type"].tolist() if "token_type" in fields else [_NORMAL] * len(tokens)
    tokenizer, adds_start = builders[fields["model"]](fields, {token: index for index, token in enumerate(tokens)})
    whole = [(token, kind) for token, kind in zip(tokens, kinds, strict=True) if _UNKNOWN <= kind <= _USER_DEFINED]
    tokenizer.add_tokens([AddedToken(token, special=kind != _USER_DEFINED, normalized=False) for token, kind in whole])

    ids = {"bos": 1, "eos": 2} if fields["model"] == "llama" else {}
    ids |= {name: fields[f"{name}_token_id"] for name in ("bos", "eos") if f"{name}_token_id" in fields}
    if fields.get("add_bos_token", adds_start) and "bos" in ids:
        start = {"id": "start", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    named = {f"{name}_token": tokens[index] for name, index in ids.items()}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=fields.get("tokenizer.chat_template"), **named
    )


def _byte_level(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether texts get a start token unless the file says."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    if (splits := _SPLITS.get(fields.get("pre", ""))) is None:
        raise ModelError(f"its pre-tokenizer is {fields.get('pre')!r}; tilewave knows {', '.join(_SPLITS)}")
    from_tiktoken = splits in (_LLAMA3, _TEKKEN)  # which takes a word whole if it is a token
    pairs = (merge.partition(" ") for merge in fields["merges"])
    merges = [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=from_tiktoken))
    steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, from_tiktoken


def _sentencepiece(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """SentencePiece joins whichever neighbours make the token of the highest score, which a list of merges can say."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores, prefixed = fields["scores"].tolist(), fields.get("add_space_prefix", True)
    ranked = sorted((token for token in ids if len(token) <= 256), key=lambda token: -scores[ids[token]])
    cuts = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer, True
