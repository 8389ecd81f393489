"""Builds a tokenizer from a GGUF file's metadata, to split text as llama.cpp does."""

import codecs
import warnings
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from tilewave.checkpoints.gguf.splits import FAMILIES
from tilewave.checkpoints.tokenizer import INFILL_ENDINGS
from tilewave.errors import FallbackWarning, ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_DECLARED_ENDINGS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDINGS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<|return|>", "<|call|>", "<eos>", "<turn|>", "<|tool_response>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|eot|>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "[e~[", *INFILL_ENDINGS),
)


def check(metadata: Mapping[str, Any], owner: str) -> None:
    kind, family = str(metadata.get("tokenizer.ggml.model")), metadata.get("tokenizer.ggml.pre")
    if kind not in _BUILDERS:
        raise ModelError(f"{owner}: the tokenizer is {kind!r:.40}; tilewave knows {', '.join(_BUILDERS)}")
    if kind == "gpt2" and family is None:
        message = f"{owner} names no pre-tokenizer, so it gets llama.cpp's default, which may harm its replies"
        warnings.warn(message, FallbackWarning, stacklevel=4)
    elif kind == "gpt2" and str(family) not in FAMILIES:
        raise ModelError(f"{owner}: the pre-tokenizer is {family!r:.40}; tilewave knows {', '.join(FAMILIES)}")


def stop_tokens(metadata: Mapping[str, Any]) -> list[Any]:
    """Those that the file declares, and those that end a turn in the common chat templates, or a file of code."""
    declared = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in _DECLARED_ENDINGS]
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list):
        return declared
    endings = set(_ENDINGS).intersection(tokens)
    if "<|return|>" in endings:  # gpt-oss ends its thinking so, and goes on to answer
        endings.discard("<|end|>")
    return [*declared, *map(tokens.index, endings)]


def build(metadata: Mapping[str, Any]) -> Any:
    """A transformers tokenizer."""
    from tokenizers import AddedToken, models, processors
    from transformers import PreTrainedTokenizerFast

    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = fields["tokens"]
    kinds = fields["token_type"].tolist() if "token_type" in fields else [_NORMAL] * len(tokens)
    # Some files call a stop token ordinary text, which could then never be in a prompt. RWKV's is an empty line.
    for token in stop_tokens(metadata) if fields["model"] != "rwkv" else ():
        if isinstance(token, int) and 0 <= token < len(kinds) and len(tokens[token]) > 1:
            kinds[token] = _CONTROL
    fields["controls"] = {token for token, kind in zip(tokens, kinds, strict=True) if kind == _CONTROL}
    tokenizer, adds_start = _BUILDERS[fields["model"]](fields, {token: index for index, token in enumerate(tokens)})
    # transformers copies what it is given, which takes a second for a large vocabulary. So that goes in afterwards.
    model, tokenizer.model = tokenizer.model, models.BPE()
    wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=fields.get("tokenizer.chat_template"))
    tokenizer = wrapper.backend_tokenizer
    tokenizer.model = model
    whole = [(token, kind) for token, kind in zip(tokens, kinds, strict=True) if _UNKNOWN <= kind <= _USER_DEFINED]
    tokenizer.add_tokens([AddedToken(token, special=kind != _USER_DEFINED, normalized=False) for token, kind in whole])

    ids = {"bos": 1, "eos": 2} if fields["model"] == "llama" else {}
    ids |= {name: fields[f"{name}_token_id"] for name in ("bos", "eos") if f"{name}_token_id" in fields}
    if (fields.get("add_bos_token", adds_start) or fields["model"] == "gemma4") and "bos" in ids:  # early files say no
        start = {"id": "start", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    wrapper.add_special_tokens({f"{name}_token": tokens[index] for name, index in ids.items()})
    return wrapper


def _byte_level(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether texts get a start token unless the file says."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    family = FAMILIES[fields.get("pre", "default")]
    tokenizer = Tokenizer(models.BPE(ids, _listed_merges(fields, ids), ignore_merges=family.whole_words))
    if fields.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in family.splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, family.adds_start


def _sentencepiece(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """SentencePiece joins whichever neighbours make the token of the highest score, which a list of merges can say."""
    scores = fields["scores"].tolist()
    spellable = (token for token in ids if len(token) <= 256 and token not in fields["controls"])
    ranked = sorted(spellable, key=lambda token: -scores[ids[token]])
    cuts = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return _of_characters(ids, merges, fields.get("add_space_prefix", True)), True


def _gemma4(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    return _of_characters(ids, _listed_merges(fields, ids), prefixed=False), True


def _of_characters(ids: dict[str, int], merges: list[tuple[str, str]], prefixed: bool) -> Any:
    """A character that is no token is spelled in bytes."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _listed_merges(fields: Mapping[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in fields["merges"])
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _rwkv(fields: Mapping[str, Any], ids: dict[str, int]) -> tuple[Any, bool]:
    """It takes the longest token that the bytes begin with. The file spells tokens with Python's escapes."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = bytes_to_unicode()
    spelled = {codecs.decode(token, "unicode_escape").translate(alphabet): index for token, index in ids.items()}
    ordinary = sorted(token for token, index in spelled.items() if fields["token_type"][index] == _NORMAL)
    tokenizer = Tokenizer(models.WordLevel(spelled))
    longest = pre_tokenizers.Split(Regex(_longest_of(ordinary)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(False, use_regex=False), longest])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, False


def _longest_of(words: Iterable[str]) -> str:
    """A pattern in the shape of the sorted words' trie, so that it has no long list to try."""
    branches = [
        f"\\x{{{ord(first):X}}}{_longest_of(word[1:] for word in group)}" if first else ""
        for first, group in groupby(words, lambda word: word[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else branches[0]


_BUILDERS = {"llama": _sentencepiece, "gpt2": _byte_level, "gemma4": _gemma4, "rwkv": _rwkv}
