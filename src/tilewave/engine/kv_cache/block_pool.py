"""Which blocks of a pool are in use, and which prefixes the idle ones still hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from tilewave.engine.kv_cache.disk_cache import DiskCache
from tilewave.engine.kv_cache.host_cache import HostCache, Saved
from tilewave.engine.kv_cache.memory import Pool


class BlockPool:
    """A block that no request refers to is free, or idle if the prefix cache can still find it by its hash.

    An idle block is worth keeping, unless it is expendable. `grow(needed, wanted)` asks for a size that running
    requests need, and for one that would also keep the idle blocks.
    """

    def __init__(
        self, name: Pool, grow: Callable[[int, int], None], host: HostCache | None, disk: DiskCache | None
    ) -> None:
        self._name = name
        self._grow = grow
        self._host = host
        self._disk = disk
        self._ref_counts: list[int] = []
        self._free: list[int] = []  # a stack
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._idle_expendable: OrderedDict[int, None] = OrderedDict()
        self._expendable: set[int] = set()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.recent: list[bytes] = []  # what was published since its owner last emptied this
        self.unwritten: OrderedDict[bytes, None] = OrderedDict()  # idle blocks that are yet to be offered to the disk

    @property
    def size(self) -> int:
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle_expendable) + len(self._idle)

    def __contains__(self, block_hash: bytes) -> bool:
        if block_hash in self._block_of or (self._host and self._host.find(self._name, block_hash)):
            return True
        return bool(self._disk and self._disk.has(self._name, block_hash))

    def allocate(self, count: int, *, optional: bool = False) -> list[int] | None:
        """That many blocks, or None if there is no room."""
        if (short := count - len(self._free) - len(self._idle_expendable)) > 0:
            self._grow(0 if optional else self.size + count - self.available, self.size + short)
            if count > self.available:
                return None
            self._write_back(count - len(self._free) - len(self._idle_expendable))
        blocks = []
        for _ in range(count):
            block = self._free.pop() if self._free else (self._idle_expendable or self._idle).popitem(last=False)[0]
            self.withdraw(block)
            self._ref_counts[block] = 1
            blocks.append(block)
        return blocks

    def acquire(self, block_hashes: Sequence[bytes], more: int) -> list[int] | None:
        """The blocks with those hashes, from any tier, and then `more` new ones. None if there is no room."""
        absent = [block_hash for block_hash in block_hashes if block_hash not in self._block_of]
        if not all(key in self for key in absent):  # another pool has taken this one's memory since they were looked up
            return None
        saved = {key: found for key in absent if (found := self._host and self._host.find(self._name, key))}
        shared = {key: self._share(self._block_of[key]) for key in block_hashes if key in self._block_of}
        new = self.allocate(len(absent) + more)
        if new is None or not self._load(dict(zip(absent, new, strict=False)), saved):
            self.release(reversed([*shared.values(), *(new or ())]))
            return None
        for block, block_hash in zip(new, absent, strict=False):
            self.publish(block, block_hash)
            shared[block_hash] = block
        return [shared[block_hash] for block_hash in block_hashes] + new[len(absent) :]

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block not in self._hash_of:
                self._free.append(block)
            elif block in self._expendable:
                self._idle_expendable[block] = None
            else:
                self._idle[block] = None
                if self._disk:
                    self.unwritten[self._hash_of[block]] = None

    def write_some(self) -> None:
        """At most one file's worth, in the order of their release."""
        assert self._disk
        count = min(self._disk.file_blocks(self._name), len(self.unwritten))
        offered = [self.unwritten.popitem(last=False)[0] for _ in range(count)]
        self._disk.save(self._name, {key: self._block_of[key] for key in offered if key in self._block_of})

    def publish(self, block: int, block_hash: bytes, *, expendable: bool = False) -> None:
        """Let the prefix cache find a block that is in use."""
        if block_hash not in self._block_of and block not in self._hash_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self.recent.append(block_hash)
            if expendable:
                self._expendable.add(block)

    def keep(self, block_hash: bytes) -> None:
        """The block with that hash, if there is one, is no longer expendable."""
        if (block := self._block_of.get(block_hash, -1)) in self._expendable:
            self._share(block)
            self._expendable.remove(block)
            self.release([block])

    def withdraw(self, block: int) -> None:
        """Make a block that is in use unfindable."""
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]
            self._expendable.discard(block)

    def forget(self, block_hashes: Iterable[bytes]) -> None:
        for block_hash in block_hashes:
            if block_hash in self._block_of:
                block = self._share(self._block_of[block_hash])
                self.withdraw(block)
                self.release([block])

    def forget_all(self) -> None:
        self.forget(list(self._block_of))

    def extend(self, size: int) -> None:
        self._free[:0] = reversed(range(self.size, size))  # the end is used last, so that it can be given back
        self._ref_counts += [0] * (size - self.size)

    def truncate(self, size: int) -> None:
        """Give up the blocks from `size` on, as far as the end of the pool is not in use."""
        size = next((block + 1 for block in reversed(range(size, self.size)) if self._ref_counts[block]), size)
        self._save(block for block in self._idle if block >= size)
        self.forget([block_hash for block, block_hash in self._hash_of.items() if block >= size])
        self._free = [block for block in self._free if block < size]
        del self._ref_counts[size:]

    def _load(self, blocks: Mapping[bytes, int], saved: Mapping[bytes, Saved]) -> bool:
        """Those that the host has not `saved` are on disk."""
        if self._host and not self._host.load({blocks[key]: found for key, found in saved.items()}):
            return False
        on_disk = {key: block for key, block in blocks.items() if key not in saved}
        return not on_disk or bool(self._disk and self._disk.load(self._name, on_disk))

    def _share(self, block: int) -> int:
        self._idle.pop(block, None)
        self._idle_expendable.pop(block, None)
        self._ref_counts[block] += 1
        return block

    def _write_back(self, count: int) -> None:
        """Before that many idle blocks are overwritten. Those next in line go along, to fill the last bundle."""
        if self._host and count > 0 and self._unsaved(islice(self._idle, count)):
            self._save(islice(self._idle, count + -count % self._host.bundle_blocks(self._name)))

    def _save(self, blocks: Iterable[int]) -> None:
        if self._host:
            self._host.save(self._name, self._unsaved(blocks))

    def _unsaved(self, blocks: Iterable[int]) -> dict[bytes, int]:
        assert self._host
        return {
            self._hash_of[block]: block for block in blocks if not self._host.find(self._name, self._hash_of[block])
        }
