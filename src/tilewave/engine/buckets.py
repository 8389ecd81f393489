"""The few shapes that steps are padded to, which bounds both plans and CUDA graphs."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from typing import NamedTuple

from tilewave.layers.cache import PAGE_SIZE
from tilewave.runtime.launch import ceil_div

# Past 128 each fills the tiles of a matmul or of its experts, and takes up to a sixth longer than the one before.
_TOKENS = (
    *(1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 288, 320, 384, 448, 512, 576, 640, 704, 768, 896),
    *(1024, 1152, 1280, 1440, 1536, 1792, 2048, 2304, 2560, 2816, 3072, 3328, 3584),
)
_LARGE_BUCKET = 512
# The keys that block tables hold, short of the whole context. Attention chooses its tiles and splits by them.
NARROW_KEYS = 256  # which it does not split
_DECODE_KEYS = (NARROW_KEYS, 1024, 4096, 16384)


class StepSize(NamedTuple):
    tokens: int
    sequences: int
    keys: int  # of the longest sequence
    query_len: int  # 1 if each sequence has one token; more, the most that one has with its draft; 0 with a prompt


class Shape(NamedTuple):
    tokens: int
    sequences: int
    pages: int  # the block table's width
    query_len: int

    @property
    def logit_rows(self) -> int:
        return self.tokens if self.query_len else self.sequences


def exact(size: StepSize) -> Shape:
    return Shape(size.tokens, size.sequences, ceil_div(size.keys, PAGE_SIZE), size.query_len)


def padded(size: StepSize, most_sequences: int, most_pages: int) -> Shape:
    tokens, sequences, keys, query_len = size
    return _padded(tokens, sequences, ceil_div(keys, NARROW_KEYS) * NARROW_KEYS, query_len, most_sequences, most_pages)


@lru_cache(maxsize=4096)
def _padded(tokens: int, sequences: int, keys: int, query_len: int, most_sequences: int, most_pages: int) -> Shape:
    rows = at_least(sequences) if query_len else min(_power_of_four(sequences), at_least(most_sequences))
    pages = width(StepSize(tokens, sequences, keys, query_len), most_pages)
    return Shape(at_least(tokens), rows, pages, query_len and 1 << (query_len - 1).bit_length())


def width(size: StepSize, most_pages: int) -> int:
    """Of the block table."""
    return next((pages for pages in widths(size.query_len, most_pages) if pages * PAGE_SIZE >= size.keys), most_pages)


def widths(query_len: int, most_pages: int) -> list[int]:
    narrower = (keys // PAGE_SIZE for keys in (_DECODE_KEYS if query_len else (NARROW_KEYS,)))
    return [*(width for width in narrower if width < most_pages), most_pages]


def up_to(most: int) -> list[int]:
    """A count of tokens in each bucket."""
    return sorted({min(count, most) for count in (*_TOKENS, *range(_TOKENS[-1], most + _LARGE_BUCKET, _LARGE_BUCKET))})


def at_least(tokens: int) -> int:
    return _TOKENS[bisect_left(_TOKENS, tokens)] if tokens <= _TOKENS[-1] else tokens + -tokens % _LARGE_BUCKET


def at_most(tokens: int) -> int:
    return (
        _TOKENS[max(bisect_right(_TOKENS, tokens) - 1, 0)] if tokens <= _TOKENS[-1] else tokens - tokens % _LARGE_BUCKET
    )


def _power_of_four(least: int) -> int:
    size = 1
    while size < least:
        size *= 4
    return size
