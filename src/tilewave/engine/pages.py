"""Which pages or states of the cache are in use, and which tokens the idle ones still hold."""

from collections import OrderedDict
from collections.abc import Callable


class PagePool:
    """A page has a count of users. With none it is free, or idle if the prefix cache can still find it by a digest.

    `grow` asks for memory for some count of pages, and returns the count that there now is.
    """

    def __init__(self, grow: Callable[[int], int]) -> None:
        self._grow = grow
        self._users: list[int] = []
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    def make_room(self, pages: int) -> bool:
        """Whether that many are available, after growing if need be."""
        if pages > self.available:
            size = self._grow(self.size + pages - self.available)
            self._free += reversed(range(self.size, size))
            self._users += [0] * (size - self.size)
        return pages <= self.available

    def allocate(self) -> int:
        page = self._free.pop() if self._free else self._idle.popitem(last=False)[0]
        self.withdraw(page)
        self._users[page] = 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._digest_of:
            self._idle[page] = None
        else:
            self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of and page not in self._digest_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def share(self, digest: bytes) -> int:
        """The page that was published under `digest`, with one more user."""
        page = self._page_of[digest]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def forget(self, digest: bytes) -> None:
        """Let the page that holds `digest`, if one still does, be the next to be overwritten."""
        if digest in self:
            page = self.share(digest)
            self.withdraw(page)
            self.release(page)

    def withdraw(self, page: int) -> None:
        """Make a page that is in use unfindable."""
        if page in self._digest_of:
            del self._page_of[self._digest_of.pop(page)]

    def withdraw_all(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()
