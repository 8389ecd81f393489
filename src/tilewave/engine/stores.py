"""What a running request holds for each kind of layer: all its pages, those of its window, or a state."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from tilewave.engine.pages import PagePool
from tilewave.engine.request import Chunk, Request
from tilewave.layers.cache import PAGE_SIZE
from tilewave.runtime.launch import ceil_div

SPARE_STATES = 3  # beside two for each running request
_OPENING = 8  # tokens at a prompt's end that open the reply, and that the next turn's template may spell differently


class Store(ABC):
    """`digests` are those of a sequence's first full pages."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    @abstractmethod
    def resume_points(self, digests: Sequence[bytes]) -> set[int]:
        """The counts of pages after which it could take up that sequence."""

    @abstractmethod
    def resume(self, request: Request, matched: int) -> None:
        """Take it up after `request.digests`. Its first `matched` tokens were seen before."""

    @abstractmethod
    def can_start(self, request: Request) -> bool:
        """Whether there is room to compute all the tokens that it has."""

    @abstractmethod
    def reserve(self, request: Request, end: int) -> int:
        """Make room for a chunk up to `end`. Returns where the chunk must end, or 0 if there is no room."""

    @abstractmethod
    def publish(self, chunk: Chunk, pages: range) -> None:
        """Offer what the request has to later ones. Those pages have just got their digests."""

    @abstractmethod
    def release(self, request: Request) -> None: ...


class AllPages(Store):
    def resume_points(self, digests: Sequence[bytes]) -> set[int]:
        return set(range(len(digests) + 1))

    def resume(self, request: Request, matched: int) -> None:
        request.pages.extend(map(self.pool.share, request.digests))

    def can_start(self, request: Request) -> bool:
        return self.pool.make_room(ceil_div(request.length, PAGE_SIZE) - len(request.pages))

    def reserve(self, request: Request, end: int) -> int:
        if not self.can_start(request):
            return 0
        while len(request.pages) * PAGE_SIZE < request.length:
            request.pages.append(self.pool.allocate())
        return end

    def publish(self, chunk: Chunk, pages: range) -> None:
        for index in pages:
            self.pool.publish(chunk.request.pages[index], chunk.request.digests[index])

    def release(self, request: Request) -> None:
        for page in reversed(request.pages):  # so that a sequence's end is overwritten before its start
            self.pool.release(page)
        del request.pages[:]


def window_pages(window: int, chunk: int) -> int:
    """The most that a chunk of that many tokens writes and sees."""
    return ceil_div(window + chunk, PAGE_SIZE) + 1


class WindowPages(Store):
    """A page is let go when the window has passed it.

    With `pins`, the window at a prompt's end outlasts the reply, whose thinking the next turn often leaves out.
    """

    def __init__(self, pool: PagePool, window: int, step_tokens: int, pins: bool) -> None:
        super().__init__(pool)
        self._window = window
        self._peak = window_pages(window, step_tokens)
        self._pins = pins
        self._held: dict[Request, deque[int]] = defaultdict(deque)  # the end of `window_pages`
        self._pinned: dict[Request, list[int]] = defaultdict(list)

    def resume_points(self, digests: Sequence[bytes]) -> set[int]:
        points, run_start = {0}, 0
        for count, digest in enumerate(digests, 1):
            if digest not in self.pool:
                run_start = count
            if run_start <= self._first_seen(count * PAGE_SIZE):
                points.add(count)
        return points

    def resume(self, request: Request, matched: int) -> None:
        first = self._first_seen(request.computed)
        self._held[request].extend(map(self.pool.share, request.digests[first:]))
        request.window_pages.extend([0] * first + list(self._held[request]))

    def can_start(self, request: Request) -> bool:
        pages = ceil_div(request.length, PAGE_SIZE) - self._first_seen(request.computed)
        return self.pool.make_room(min(pages, self._peak) - len(self._held[request]))

    def reserve(self, request: Request, end: int) -> int:
        self._slide(request)
        missing = ceil_div(end, PAGE_SIZE) - len(request.window_pages)
        if not self.pool.make_room(missing):
            self._unpin(request)
            if missing > self.pool.available:
                return 0
        for _ in range(missing):
            request.window_pages.append(self.pool.allocate())
            self._held[request].append(request.window_pages[-1])
        return end

    def publish(self, chunk: Chunk, pages: range) -> None:
        request = chunk.request
        for index in pages:
            if index >= len(request.window_pages) - len(self._held[request]):
                self.pool.publish(request.window_pages[index], request.digests[index])

    def release(self, request: Request) -> None:
        for page in self._held.pop(request, ()):
            self.pool.release(page)
        self._unpin(request)
        del request.window_pages[:]

    def _slide(self, request: Request) -> None:
        held, turn = self._held[request], _next_turn(request)
        for index in range(len(request.window_pages) - len(held), self._first_seen(request.computed)):
            if self._pins and request.sampling and self._first_seen(turn) <= index < request.prompt_length // PAGE_SIZE:
                self._pinned[request].append(held.popleft())
            else:
                self.pool.release(held.popleft())

    def _unpin(self, request: Request) -> None:
        for page in self._pinned.pop(request, ()):
            self.pool.release(page)

    def _first_seen(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_SIZE


class States(Store):
    """A state cannot go back, so a prefix is taken up from a snapshot, which is made where a chunk begins a page.

    A request leaves its latest one, one just before its prompt's end, and one where it parts from an earlier request.
    Its chunks are cut at the last two. `copy` queues a copy of a slot, or of zeros, to another.
    """

    def __init__(self, pool: PagePool, copy: Callable[[int | None, int], None]) -> None:
        super().__init__(pool)
        self._copy = copy
        self._running = 0
        self._sources: dict[Request, int] = {}  # the snapshot that a request is about to start from
        self._cuts: dict[Request, tuple[int, int]] = {}
        self._latest: dict[Request, bytes] = {}

    def resume_points(self, digests: Sequence[bytes]) -> set[int]:
        return {0} | {count for count, digest in enumerate(digests, 1) if digest in self.pool}

    def resume(self, request: Request, matched: int) -> None:
        self._cuts[request] = matched, _next_turn(request)
        if request.digests:
            self._sources[request] = self.pool.share(request.digests[-1])

    def can_start(self, request: Request) -> bool:
        return self.pool.make_room(1)

    def reserve(self, request: Request, end: int) -> int:
        if request.state < 0:
            if not self.can_start(request):
                return 0
            request.state = self.pool.allocate()
            self._running += 1
            self._copy(self._sources.get(request), request.state)
            self._release_source(request)
            if request in self._cuts:
                self.pool.make_room(self._running + SPARE_STATES)
        return min([end, *(cut for cut in self._cuts.get(request, ()) if cut > request.computed)])

    def publish(self, chunk: Chunk, pages: range) -> None:
        request = chunk.request
        if not chunk.start or chunk.start % PAGE_SIZE:
            return
        digest = request.digests[chunk.start // PAGE_SIZE - 1]
        if request in self._latest:
            self.pool.forget(self._latest.pop(request))
        if digest in self.pool or not self.pool.available:
            return
        snapshot = self.pool.allocate()
        self._copy(request.state, snapshot)
        self.pool.publish(snapshot, digest)
        self.pool.release(snapshot)
        if chunk.start not in self._cuts.get(request, ()):
            self._latest[request] = digest

    def release(self, request: Request) -> None:
        self._release_source(request)
        self._cuts.pop(request, None)
        self._latest.pop(request, None)
        if request.state >= 0:
            self.pool.release(request.state)
            self._running -= 1
            request.state = -1

    def _release_source(self, request: Request) -> None:
        if request in self._sources:
            self.pool.release(self._sources.pop(request))


def _next_turn(request: Request) -> int:
    """The last start of a page that a chat's next turn is sure to reach with the same tokens."""
    return max(request.prompt_length - _OPENING, 0) // PAGE_SIZE * PAGE_SIZE
