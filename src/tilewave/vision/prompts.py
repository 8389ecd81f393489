"""Where a prompt's images lie, and the positions of its tokens on their three axes."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from tilewave.chat.messages import split_at_images
from tilewave.errors import InvalidValueError
from tilewave.vision.encoder import Picture


class Span(NamedTuple):
    """The tokens of one tile."""

    start: int
    end: int
    picture: Picture
    tile: int
    shift: int  # of the later tokens' RoPE positions from their places in the KV cache


class Tokens(list[int]):
    """A prompt that brings its images along."""

    def __init__(self, tokens: Iterable[int] = (), spans: Iterable[Span] = ()) -> None:
        super().__init__(tokens)
        self.spans = list(spans)

    def __add__(self, later: list[int]) -> "Tokens":  # type: ignore[override]
        joined = Tokens([*self, *later], self.spans)
        for span in spans_of(later):
            joined.add_span(len(self) + span.start, span.picture, span.tile)
        return joined

    def __radd__(self, earlier: list[int]) -> "Tokens":
        return Tokens(earlier) + self

    def add_span(self, start: int, picture: Picture, tile: int) -> None:
        """On several axes, an image advances the position only by its longer side."""
        grid, shift = picture.grids[tile], self.spans[-1].shift if self.spans else 0
        shift += max(grid) - prod(grid) if picture.encoder.tower.has_axes else 0
        self.spans.append(Span(start, start + prod(grid), picture, tile, shift))


def spans_of(tokens: object) -> Sequence[Span]:
    return tokens.spans if isinstance(tokens, Tokens) else ()


def of_text(text: str, pictures: Sequence[Picture], encode: Callable[[str], list[int]], placeholder: int) -> Tokens:
    """The texts between the tiles are tokenized apart, so none can pass for an image."""
    (pending, *texts), numbers = split_at_images(text, len(pictures))
    tokens = Tokens()
    for number, following in zip(numbers, texts, strict=True):
        picture = pictures[number]
        for tile, grid in enumerate(picture.grids):
            tokens.extend(encode(pending + picture.texts[tile]))
            tokens.add_span(len(tokens), picture, tile)
            tokens.extend([placeholder] * prod(grid))
            pending = ""
        pending = picture.texts[-1] + following
    tokens.extend(encode(pending))
    return tokens


def of_runs(token_ids: list[int], pictures: Sequence[Picture], placeholder: int | None) -> Tokens:
    """Where the model's files do not name the placeholder, it is the first token that has a run of the right length."""
    tiles = [(picture, tile) for picture in pictures for tile in range(len(picture.grids))]
    needed, runs, start = [prod(picture.grids[tile]) for picture, tile in tiles], [], 0
    for token, run in groupby(token_ids):
        length = len(list(run))
        if placeholder is None and [length] == needed[:1]:
            placeholder = token
        runs += [(start, length)] if token == placeholder else []
        start += length
    if (lengths := [length for _, length in runs]) != needed:
        raise InvalidValueError(f"the images need runs of {needed} placeholder tokens, and token_ids has {lengths}")
    tokens = Tokens(token_ids)
    for (start, _), (picture, tile) in zip(runs, tiles, strict=True):
        tokens.add_span(start, picture, tile)
    return tokens


def offsets(spans: Sequence[Span], positions: np.ndarray) -> np.ndarray:
    """[3, positions]: from each one to its token's time, row and column."""
    result, before = np.zeros((3, len(positions)), np.int32), 0
    for start, end, picture, tile, shift in spans:
        inside = (start <= positions) & (positions < end)
        if picture.encoder.tower.has_axes:
            index = positions[inside] - start
            result[:, inside] = np.stack([0 * index, *divmod(index, picture.grids[tile][1])]) - index + before
        result[:, positions >= end] = before = shift
    return result
