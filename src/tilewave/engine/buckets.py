"""The few shapes that steps are padded to, which bounds both plans and graphs."""

from bisect import bisect_left
from typing import NamedTuple

from tilewave.layers.cache import PAGE_SIZE
from tilewave.runtime.launch import ceil_div

# Past 128 the products work in tiles of 128 rows, and a part of one takes no less time.
_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 1024, 128), *range(1024, 2049, 256))
_LEAST_KEYS = 256  # which attention does not split


class Shape(NamedTuple):
    tokens: int
    sequences: int
    pages: int  # the block table's width
    decodes: bool  # each sequence has one token


def exact(tokens: int, sequences: int, keys: int) -> Shape:
    return Shape(tokens, sequences, ceil_div(keys, PAGE_SIZE), tokens == sequences)


def padded(tokens: int, sequences: int, keys: int) -> Shape:
    pages = _times_four(_LEAST_KEYS, keys) // PAGE_SIZE
    if tokens == sequences:
        return Shape(_token_bucket(tokens), _token_bucket(tokens), pages, True)
    return Shape(_token_bucket(tokens), _times_four(1, sequences), pages, False)


def token_buckets(most: int) -> list[int]:
    return sorted({min(count, most) for count in _TOKENS})


def _token_bucket(tokens: int) -> int:
    return _TOKENS[bisect_left(_TOKENS, tokens)] if tokens <= _TOKENS[-1] else ceil_div(tokens, 512) * 512


def _times_four(size: int, least: int) -> int:
    while size < least:
        size *= 4
    return size
