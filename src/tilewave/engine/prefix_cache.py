"""Finds what the caches hold of a prompt's start, by a digest of all the tokens up to each page's end."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from tilewave.engine.request import Chunk, Request
from tilewave.engine.stores import Store
from tilewave.layers.cache import PAGE_SIZE
from tilewave.layers.rotary import Rotary


class PrefixCache:
    """Full pages are shared. Where they are all there is, a part-filled last one goes to a request that continues it.

    The first store is that of all pages.
    """

    def __init__(self, stores: Sequence[Store], varying_rotary: Rotary | None) -> None:
        self._stores = stores
        self._pool = stores[0].pool
        self._rotary = varying_rotary

    def share_full_pages(self, request: Request) -> None:
        """The last token is always left to compute, for its logits."""
        digests = request.digests
        for end in range(PAGE_SIZE, len(request.tokens), PAGE_SIZE):
            if (digest := self._digest(request, end)) not in self._pool:
                break
            digests.append(digest)
        matched = len(digests) * PAGE_SIZE
        del digests[max(set.intersection(*(store.resume_points(digests) for store in self._stores))) :]
        request.computed = len(digests) * PAGE_SIZE
        for store in self._stores:
            store.resume(request, matched)

    def take_last_page(self, request: Request) -> None:
        for end in range(min(request.computed + PAGE_SIZE, len(request.tokens)) - 1, request.computed, -1):
            if (digest := self._digest(request, end)) in self._pool:
                request.pages.append(self._pool.share(digest))
                self._pool.withdraw(request.pages[-1])
                request.computed = end
                return

    def publish(self, chunk: Chunk) -> None:
        pages = self._digest_new_pages(chunk.request)
        for store in self._stores:
            store.publish(chunk, pages)

    def publish_last_page(self, request: Request) -> None:
        """For a request that is leaving. A stop token that a step ahead has fed back does not count."""
        if len(self._stores) > 1:
            return
        for index in self._digest_new_pages(request):
            self._pool.publish(request.pages[index], request.digests[index])
        known = min(request.computed, len(request.tokens) - (request.finish_reason == "stop"))
        if known > len(request.digests) * PAGE_SIZE:
            self._pool.publish(request.pages[len(request.digests)], self._digest(request, known))

    def _digest_new_pages(self, request: Request) -> range:
        pages = range(len(request.digests), min(request.computed, len(request.tokens)) // PAGE_SIZE)
        for index in pages:
            request.digests.append(self._digest(request, (index + 1) * PAGE_SIZE))
        return pages

    def _digest(self, request: Request, end: int) -> bytes:
        """Of the tokens up to `end`, which lies in the first page that has no digest yet."""
        start = len(request.digests) * PAGE_SIZE
        digest = blake2b(request.digests[-1] if request.digests else bytes(16), digest_size=16)
        digest.update(array("q", request.tokens[start:end]))
        if self._rotary:
            ropes = [self._rotary.of_token(position, request.prompt_length) for position in range(start, end)]
            digest.update(array("q", map(hash, ropes)))
        return digest.digest()
