"""How each family of byte-level tokenizers cuts text into words. A file names its family, and holds no pattern."""

from typing import NamedTuple

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _DIGITS, _TRIPLES = r"\p{N}", r"\p{N}{1,3}", r"[0-9]{3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_ASIAN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# The letters with a case that DeepSeek's first tokenizer knew.
_OLD_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{AB68}"
    r"\x{10570}-\x{105BC}\x{16E40}-\x{1DF2A}]]"
)

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)"
_LLAMA3 = rf"{_WORDS}|{_DIGITS}|{_MARKS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|{_DIGIT}|{_MARKS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_BY_CASE}|{_DIGIT}|{_MARKS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"(?:{_BY_CASE}){_ENDINGS}?|{_DIGITS}|{_MARKS}[\r\n/]*|{_SPACES}"
_DEEPSEEK_MARKS = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+"
_DEEPSEEK3 = (
    _DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


class Family(NamedTuple):
    names: str
    splits: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a word that is a token is taken whole, whatever the merges would make of it
    adds_start: bool = False  # unless the file says


_FAMILIES = (
    Family("llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2", (_LLAMA3,), True, True),
    Family("glm4 glm5", (_LLAMA3,), whole_words=True),
    Family("smaug-bpe dbrx chatglm-bpe", (_LLAMA3,)),
    Family("qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2", (_QWEN2,)),
    Family("qwen35", (_QWEN35,)),
    Family("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (_DIGIT, _GPT2)),
    Family("gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling", (_GPT2,)),
    Family("tekken pixtral", (_TEKKEN,), True, True),
    Family("gpt-4o llama4 kanana2 talkie minimax-m2", (_GPT4O,)),
    Family("deepseek-llm", (r"[\r\n]", rf"\s?{_OLD_CASED}+", _DEEPSEEK_MARKS, r"\s+$", _ASIAN, r"\p{N}+")),
    Family("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    Family("deepseek-v3 hunyuan-dense joyai-llm hy_v4", _DEEPSEEK3),
    Family("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLES)),
    Family("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLES)),
)
FAMILIES = {name: family for family in _FAMILIES for name in family.names.split()}
