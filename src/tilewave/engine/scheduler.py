"""Chooses each step's tokens: first come, first served, with prompts cut into chunks."""

import heapq
from collections import deque
from functools import partial

from tilewave.engine.pages import PagePool
from tilewave.engine.prefix_cache import PrefixCache
from tilewave.engine.request import Chunk, Request
from tilewave.engine.runner import Runner
from tilewave.engine.stores import AllPages, States, Store, WindowPages


class Scheduler:
    """When pages run out, new requests wait, and the newest running ones give up theirs to be recomputed later."""

    def __init__(self, runner: Runner, prefix_cache: bool) -> None:
        layout, limits = runner.layout, runner.limits
        shares = prefix_cache and layout.is_shareable
        self.stores: list[Store] = [AllPages(PagePool(partial(runner.grow, "pages")))]
        if layout.has_states:
            self.stores.append(States(PagePool(partial(runner.grow, "states")), runner.copy_state))
        if layout.window:
            pool = PagePool(partial(runner.grow, "window"))
            self.stores.append(WindowPages(pool, layout.window, limits.step_tokens, pins=shares))
        self._limits = limits
        self._prefixes = PrefixCache(self.stores, layout.varying_rotary) if shares else None
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # the oldest first
        self._free_slots = list(range(limits.sequences))

    @property
    def has_work(self) -> bool:
        return bool(self._waiting) or any(request.uncomputed for request in self._running)

    @property
    def running(self) -> list[Request]:
        return list(self._running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.slot >= 0:
            self._evict(request)
        elif request in self._waiting:
            self._waiting.remove(request)

    def schedule(self) -> tuple[list[Chunk], list[Request]]:
        """The next step, and the requests that were dropped because the whole pool could not hold them."""
        chunks: list[Chunk] = []
        too_long: list[Request] = []
        budget = self._limits.step_tokens
        index = 0
        while budget and (index < len(self._running) or self._admit(too_long)):
            request = self._running[index]
            count = min(request.uncomputed, budget)
            if count and not (count := self._reserve(request, count)):
                # The newest gives way. It can come back no sooner than the next step, when its awaited token is known.
                newest = self._running[-1]
                self._evict(newest)
                self._waiting.appendleft(newest)
                if newest is request:
                    break
                continue
            if count:
                chunks.append(self._take(request, count))
                budget -= count
            index += 1
        return chunks, too_long

    def _take(self, request: Request, count: int) -> Chunk:
        start = request.computed
        request.computed += count
        samples = request.sampling is not None and request.computed == request.length
        chunk = Chunk(request, start, request.computed, samples)
        # Each layer writes the cache before it attends, so even this step's other requests can read these pages.
        if self._prefixes:
            self._prefixes.publish(chunk)
        return chunk

    def _admit(self, too_long: list[Request]) -> bool:
        """Start the first waiting request, if there are pages for all its tokens."""
        while self._waiting and self._free_slots and not self._waiting[0].awaited:
            request = self._waiting[0]
            prefixes = None if request.keep_logits else self._prefixes
            if prefixes:
                prefixes.share_full_pages(request)
            if all(store.can_start(request) for store in self.stores):
                if prefixes:
                    prefixes.take_last_page(request)
                if request.cached_tokens is None:
                    request.cached_tokens = request.computed
                request.slot = heapq.heappop(self._free_slots)
                self._running.append(self._waiting.popleft())
                return True
            self._release_pages(request)
            if self._running:
                return False
            too_long.append(self._waiting.popleft())
        return False

    def _reserve(self, request: Request, count: int) -> int:
        """Returns how many of the tokens the next chunk may take, or 0 if there is no room."""
        end = request.computed + count
        for store in self.stores:
            if not (end := store.reserve(request, end)):
                return 0
        return end - request.computed

    def _evict(self, request: Request) -> None:
        if self._prefixes and request.finish_reason != "error":
            self._prefixes.publish_last_page(request)
        self._release_pages(request)
        self._running.remove(request)
        heapq.heappush(self._free_slots, request.slot)
        request.slot = -1

    def _release_pages(self, request: Request) -> None:
        for store in self.stores:
            store.release(request)
        request.digests.clear()
        request.computed = 0
