"""The KV cache as the scheduler sees it: a request starts, makes room for each chunk, and leaves."""

from contextlib import suppress

from tilewave.engine.kv_cache.block_files import BlockFiles
from tilewave.engine.kv_cache.budget import Budget
from tilewave.engine.kv_cache.memory import CacheMemory
from tilewave.engine.kv_cache.pools import Pools
from tilewave.engine.kv_cache.prefix_cache import PrefixCache
from tilewave.engine.kv_cache.stores import AllPages, States, Store, WindowPages
from tilewave.engine.request import Chunk, Request
from tilewave.runtime.memory import Elastic


class CacheManager:
    def __init__(
        self,
        caches: CacheMemory,
        budget: Budget,
        prefix_cache: bool,
        elastic: Elastic | None,
        files: BlockFiles | None,
    ) -> None:
        self.most_tokens = budget.most_tokens
        self._budget = budget
        self.has_room_for_images = False
        self.pools = Pools(caches, budget, elastic, files)
        self._stores: list[Store] = []  # the one that is quickest to ask goes first
        if "states" in caches.sizes:
            self._stores.append(States(self.pools["states"], caches.copy_state))
        if caches.window:
            self._stores.append(WindowPages(self.pools["window"], caches.window))
        self._stores.append(AllPages(self.pools["pages"]))
        self._prefixes = PrefixCache(self._stores, caches.varying_rotary) if prefix_cache else None

    @property
    def blocks_in_use(self) -> int:
        return sum(store.pool.size - store.pool.available for store in self._stores)

    def match(self, request: Request) -> list[bytes]:
        """Set `request.confirmed` to what the prefix cache holds of it, and return those pages' hashes for `start`."""
        return self._prefixes.match(request) if self._prefixes and request.reads_prefix_cache else []

    def make_room_for_images(self, size: int) -> bool:
        """Take that many bytes out of the budget for good, and return whether they are free by now."""
        if not self.has_room_for_images:
            with suppress(MemoryError):
                smaller = self._budget.with_total(self._budget.total - size)
                self.most_tokens, self.has_room_for_images = smaller.most_tokens, self.pools.shrink_to(smaller)
        return self.has_room_for_images

    def start(self, request: Request, block_hashes: list[bytes]) -> bool:
        """Whether there is room for all its tokens. Either way, it must be released."""
        return all(store.start(request, block_hashes) for store in self._stores)

    def reserve(self, request: Request, count: int) -> int:
        """Make room for a chunk of that many tokens, and return how many it may have."""
        end = request.scheduled + count
        for store in self._stores:
            if (end := store.reserve(request, end)) <= request.scheduled:
                return 0
        if request.spans and (cut := request.span_cut_at(end)):
            return max(cut.start - request.scheduled, 0)
        return end - request.scheduled

    def publish(self, chunk: Chunk) -> None:
        if self._prefixes and chunk.request.writes_prefix_cache:
            self._prefixes.publish(chunk)

    def release(self, request: Request, *, publish: bool) -> None:
        if publish and self._prefixes and request.writes_prefix_cache:
            self._prefixes.publish_end(request)
        for store in self._stores:
            store.release(request)

    def begin_step(self) -> None:
        for store in self._stores:
            store.pool.recent.clear()

    def forget_step(self) -> None:
        """Take back what was published for a step that did not run."""
        for store in self._stores:
            store.pool.forget(store.pool.recent)

    def forget_all(self) -> None:
        for store in self._stores:
            store.pool.forget_all()
        if self.pools.host:
            self.pools.host.clear()
