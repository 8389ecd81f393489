"""Drafts what followed a request's last tokens where they stood before, in its prompt or its reply."""

from array import array
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from tilewave.engine.drafting.drafter import Offer
from tilewave.engine.request import Chunk, Request
from tilewave.ops.prepare import SequenceTable
from tilewave.runtime.transfers import upload

_SHORT, _LONG = 4, 10  # tokens that match
_TOKEN_BYTES = 4


class _Context:
    def __init__(self) -> None:
        self.packed = bytearray()  # which Python searches at the speed of C
        self.distance = 0  # back to the match, in tokens

    def match(self, tokens: list[int]) -> int:
        """How many of the last tokens stood earlier too, as `_LONG`, `_SHORT` or none. A long match is followed."""
        self.packed += array("i", tokens[len(self.packed) // _TOKEN_BYTES :])
        if self.distance and tokens[-_LONG - self.distance : -self.distance] == tokens[-_LONG:]:
            return _LONG
        self.distance = self._find(_SHORT)
        if self.distance and (distance := self._find(_LONG)):
            self.distance = distance
            return _LONG
        return _SHORT if self.distance else 0

    def _find(self, count: int) -> int:
        size, end = count * _TOKEN_BYTES, len(self.packed) - _TOKEN_BYTES
        suffix = self.packed[-size:]
        while end >= size and (start := self.packed.rfind(suffix, 0, end)) >= 0:
            if start % _TOKEN_BYTES == 0:
                return (len(self.packed) - size - start) // _TOKEN_BYTES
            end = start + size - 1
        return 0


class Lookup:
    """The host searches, so a step with no match costs the device nothing.

    The host is a step behind. So it sends enough of the continuation for the device to skip what that step has added.
    """

    def __init__(self, table: SequenceTable) -> None:
        self._table = table
        self._most = table.next_tokens.shape[1] - 1
        self._contexts: WeakKeyDictionary[Request, _Context] = WeakKeyDictionary()

    def offer(self, request: Request) -> Offer | None:
        context = self._contexts.get(request) or self._contexts.setdefault(request, _Context())
        if not (length := context.match(request.tokens)):
            return None
        return Offer("long match", 0.85, self._most) if length == _LONG else Offer("short match", 0.4, self._most)

    def cost(self, tokens: int) -> float:
        return 0.0

    def propose(self, chunks: Sequence[Chunk]) -> None:
        table, entries = self._table, []
        for request in (chunk.request for chunk in chunks):
            tokens, distance = request.tokens, self._contexts[request].distance
            following = (tokens[index % distance - distance] for index in range(2 * self._most + 1))
            entries.append([request.row, len(tokens) - 1, *following])
        uploaded = upload(entries, torch.int64, table.computed.device)
        rows, last_known, following_tokens = uploaded[:, 0], uploaded[:, 1], uploaded[:, 2:]
        skipped = (table.computed[rows] - last_known).clamp(0, self._most + 1)
        places = skipped[:, None] + torch.arange(self._most, device=rows.device)
        table.next_tokens[rows, 1:] = following_tokens.gather(1, places).int()
