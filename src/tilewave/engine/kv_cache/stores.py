"""What a running request holds for each kind of layer: all its pages, those of its window, or a state.

Blocks are allocated for every token that is scheduled. They are published and freed only for confirmed ones.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence

from tilewave.engine.kv_cache.block_pool import BlockPool
from tilewave.engine.kv_cache.memory import window_pages
from tilewave.engine.request import Chunk, Request
from tilewave.layers.cache import PAGE_SIZE
from tilewave.runtime.launch import ceil_div

_DRAFTING_STRIDE = 256  # a reply with drafts stops at each multiple, for a checkpoint of its states


class Store(ABC):
    """`block_hashes` are those of a sequence's first pages."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    @abstractmethod
    def resume_points(self, block_hashes: Sequence[bytes]) -> set[int]:
        """The counts of pages after which it could resume that sequence."""

    @abstractmethod
    def start(self, request: Request, block_hashes: Sequence[bytes]) -> bool:
        """Resume a request after those pages, if there is room to compute the rest of its tokens."""

    @abstractmethod
    def reserve(self, request: Request, end: int) -> int:
        """Make room for a chunk up to `end`. Returns where the chunk must end, which is its start if there is none."""

    @abstractmethod
    def publish(self, request: Request, pages: range) -> None:
        """Offer pages that have just been confirmed to later requests."""

    def checkpoint(self, chunk: Chunk) -> None:  # noqa: B027
        """Keep what a chunk is about to overwrite."""

    @abstractmethod
    def release(self, request: Request) -> None: ...


class AllPages(Store):
    def resume_points(self, block_hashes: Sequence[bytes]) -> set[int]:
        return set(range(len(block_hashes) + 1))

    def start(self, request: Request, block_hashes: Sequence[bytes]) -> bool:
        pages = self.pool.acquire(block_hashes, ceil_div(request.length, PAGE_SIZE) - len(block_hashes))
        if pages is None:
            return False
        request.pages.extend(pages)
        if request.confirmed % PAGE_SIZE:  # it goes on writing in that page, so no other request may find it
            self.pool.withdraw(pages[len(block_hashes) - 1])
        return True

    def reserve(self, request: Request, end: int) -> int:
        if (missing := ceil_div(end, PAGE_SIZE) - len(request.pages)) > 0:
            request.pages.extend(self.pool.allocate(missing) or ())
        return min(end, len(request.pages) * PAGE_SIZE)

    def publish(self, request: Request, pages: range) -> None:
        for index in pages:
            self.pool.publish(request.pages[index], request.block_hashes[index])

    def release(self, request: Request) -> None:
        self.pool.release(reversed(request.pages))  # so that a sequence's end is overwritten before its start
        del request.pages[:]


class WindowPages(Store):
    """A page is released when the window has passed it. It is then expendable, unless a checkpoint sees it."""

    def __init__(self, pool: BlockPool, window: int) -> None:
        super().__init__(pool)
        self._window = window

    def resume_points(self, block_hashes: Sequence[bytes]) -> set[int]:
        points, run_start = {0}, 0
        for count, block_hash in enumerate(block_hashes, 1):
            if block_hash not in self.pool:
                run_start = count
            if run_start <= self._first_seen(count * PAGE_SIZE):
                points.add(count)
        return points

    def start(self, request: Request, block_hashes: Sequence[bytes]) -> bool:
        first = request.first_window_page = self._first_seen(request.confirmed)
        count = min(ceil_div(request.length, PAGE_SIZE) - first, window_pages(self._window, 1))
        pages = self.pool.acquire(block_hashes[first:], count - len(block_hashes[first:]))
        request.window_pages.extend(pages or ())
        return pages is not None

    def reserve(self, request: Request, end: int) -> int:
        self._slide(request, self._first_seen(request.confirmed))
        pages, first = request.window_pages, request.first_window_page
        if (missing := ceil_div(end, PAGE_SIZE) - first - len(pages)) > 0:
            pages.extend(self.pool.allocate(missing) or self.pool.allocate(self.pool.available) or ())
        return min(end, (first + len(pages)) * PAGE_SIZE)

    def publish(self, request: Request, pages: range) -> None:
        first = request.first_window_page
        for index in range(max(pages.start, first), pages.stop):
            self.pool.publish(request.window_pages[index - first], request.block_hashes[index], expendable=True)
            later = request.checkpoints[bisect_right(request.checkpoints, index * PAGE_SIZE) :]
            if later and self._first_seen(later[0]) <= index:
                self.pool.keep(request.block_hashes[index])

    def release(self, request: Request) -> None:
        """Its last window is a checkpoint too."""
        last = request.published
        for block_hash in request.block_hashes[self._first_seen(last * PAGE_SIZE) : last]:
            self.pool.keep(block_hash)
        self.pool.release(request.window_pages)
        del request.window_pages[:]

    def _slide(self, request: Request, first: int) -> None:
        if (passed := first - request.first_window_page) > 0:
            self.pool.release(request.window_pages[:passed])
            del request.window_pages[:passed]
            request.first_window_page = first

    def _first_seen(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_SIZE


class States(Store):
    """A checkpoint is a copy of the states, made where a chunk begins a page. `copy` queues one, or one of zeros.

    Chunks are cut at a request's `checkpoints`. Between those it holds one copy that moves on, for its reply's end.
    """

    def __init__(self, pool: BlockPool, copy: Callable[[int | None, int], None]) -> None:
        super().__init__(pool)
        self._copy = copy
        self._latest: dict[Request, int] = {}

    def resume_points(self, block_hashes: Sequence[bytes]) -> set[int]:
        return {0} | {count for count, block_hash in enumerate(block_hashes, 1) if block_hash in self.pool}

    def start(self, request: Request, block_hashes: Sequence[bytes]) -> bool:
        while (blocks := self.pool.acquire(block_hashes[-1:], 1)) is None:
            if not self._latest:
                return False
            self.pool.release([self._latest.popitem()[1]])
        *source, request.state = blocks
        self._copy(source[0] if source else None, request.state)
        self.pool.release(source)
        return True

    def reserve(self, request: Request, end: int) -> int:
        if not request.checkpoints or end == request.scheduled + 1:
            return end
        if request.is_decoding:  # the step before the stop has no drafts, so the host knows where that one ends
            stop = (request.confirmed // _DRAFTING_STRIDE + 1) * _DRAFTING_STRIDE
            return max(min(end, stop - 1), request.scheduled + 1)
        return min([end, *(position for position in request.checkpoints if position > request.scheduled)])

    def publish(self, request: Request, pages: range) -> None:
        """It has no pages."""

    def checkpoint(self, chunk: Chunk) -> None:
        request = chunk.request
        if not chunk.start or chunk.start % PAGE_SIZE or chunk.slack:
            return
        block_hash = request.block_hashes[chunk.start // PAGE_SIZE - 1]
        if block_hash in self.pool:
            return
        blocks = [self._latest.pop(request)] if request in self._latest else self.pool.allocate(1, optional=True)
        for block in blocks or ():
            self.pool.withdraw(block)
            self._copy(request.state, block)
            self.pool.publish(block, block_hash)
            if chunk.start in request.checkpoints:
                self.pool.release([block])
            else:
                self._latest[request] = block

    def release(self, request: Request) -> None:
        self.pool.release(block for block in (self._latest.pop(request, -1), request.state) if block >= 0)
        request.state = -1
