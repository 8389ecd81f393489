"""Finds what the KV cache holds of a prompt's start, by a hash of all the tokens up to each page's end."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import takewhile

from tilewave.engine.kv_cache import checkpoints
from tilewave.engine.kv_cache.stores import Store
from tilewave.engine.request import Chunk, Request
from tilewave.layers.cache import PAGE_SIZE
from tilewave.layers.rotary import Rotary
from tilewave.ops.rope import Rope


class PrefixCache:
    """Full pages are shared. Where they are all there is, a part-filled last one goes to a request that continues it.

    The last store is that of all pages.
    """

    def __init__(self, stores: Sequence[Store], varying_rotary: Rotary | None) -> None:
        self._stores = stores
        self._pages = stores[-1].pool
        self._has_checkpoints = len(stores) > 1
        self._rotary = varying_rotary

    def match(self, request: Request) -> list[bytes]:
        """The hashes of the pages that it can resume after. Its last token is left to compute, for the logits."""
        full = (len(request.tokens) - 1) // PAGE_SIZE
        self._hash_pages(request, full)
        found = list(takewhile(self._pages.__contains__, request.block_hashes[:full]))
        matched = len(found) * PAGE_SIZE
        if self._has_checkpoints:
            del found[max(set.intersection(*(store.resume_points(found) for store in self._stores))) :]
        request.published = len(found)
        request.confirmed = len(found) * PAGE_SIZE
        if self._has_checkpoints:
            request.checkpoints = checkpoints.positions(request, matched)
            return found
        for end in range(min(matched + PAGE_SIZE, len(request.tokens)) - 1, matched, -1):
            if (block_hash := self._hash(request, end)) in self._pages:
                request.confirmed = end
                return [*found, block_hash]
        return found

    def publish(self, chunk: Chunk) -> None:
        """Before the chunk runs. Each layer writes before it attends, so this step's other requests can read it too."""
        self._publish_full_pages(chunk.request)
        for store in self._stores:
            store.checkpoint(chunk)

    def publish_end(self, request: Request) -> None:
        """For a request that is leaving. A stop token that a step ahead has fed back does not count."""
        self._publish_full_pages(request)
        known = min(request.confirmed, len(request.tokens) - (request.finish_reason == "stop"))
        if not self._has_checkpoints and known > request.published * PAGE_SIZE:
            self._pages.publish(request.pages[request.published], self._hash(request, known))

    def _publish_full_pages(self, request: Request) -> None:
        if pages := range(request.published, min(request.confirmed, len(request.tokens)) // PAGE_SIZE):
            self._hash_pages(request, pages.stop)
            request.published = pages.stop
            for store in self._stores:
                store.publish(request, pages)

    def _hash_pages(self, request: Request, count: int) -> None:
        for index in range(len(request.block_hashes), count):
            request.block_hashes.append(self._hash(request, (index + 1) * PAGE_SIZE))

    def _hash(self, request: Request, end: int) -> bytes:
        """Of the tokens up to `end`, and of all else that their keys depend on."""
        index = (end - 1) // PAGE_SIZE
        parent = request.block_hashes[index - 1] if index else blake2b(request.cache_salt, digest_size=16).digest()
        digest = blake2b(parent, digest_size=16)
        digest.update(array("q", request.tokens[index * PAGE_SIZE : end]))
        for span in request.spans:
            if span.start < end and index * PAGE_SIZE < span.end:
                digest.update(array("q", [span.start, span.tile]).tobytes() + span.picture.digest)
        if self._rotary:
            for position in range(index * PAGE_SIZE, end):
                digest.update(_digest_of(self._rotary.of_token(position, request.prompt_length)))
        return digest.digest()


@lru_cache(2**12)
def _digest_of(rope: Rope) -> bytes:
    """Unlike Python's hash, it is the same in every process."""
    return blake2b(repr(rope).encode(), digest_size=16).digest()
