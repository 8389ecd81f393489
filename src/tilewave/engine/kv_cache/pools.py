"""Moves memory to the pools that need it, within the budget."""

import time
import weakref
from contextlib import suppress
from functools import partial

import torch

from tilewave.engine.kv_cache.block_files import BlockFiles
from tilewave.engine.kv_cache.block_pool import BlockPool
from tilewave.engine.kv_cache.budget import Budget
from tilewave.engine.kv_cache.disk_cache import DiskCache
from tilewave.engine.kv_cache.host_cache import HostCache
from tilewave.engine.kv_cache.memory import MAX_BLOCKS, CacheMemory, Pool
from tilewave.runtime.memory import Elastic

_SPARE_BYTES = 2**27  # that growing leaves, when another program has taken memory that the budget counted on
_WRITING_SHARE = 0.05  # of the time, that may go to the disk while requests run


class Pools:
    def __init__(self, caches: CacheMemory, budget: Budget, elastic: Elastic | None, files: BlockFiles | None) -> None:
        self._elastic = elastic
        self._caches = caches
        self._budget = budget
        self.host = HostCache(caches, budget.host) if budget.host else None
        disk = None if files is None else DiskCache(caches, files)
        self._has_disk, self._next_write = disk is not None, 0.0
        self._pools = {  # which refer to this weakly, so that a dropped model's memory is freed at once
            name: BlockPool(name, partial(Pools._grow, weakref.proxy(self), name), self.host if size else None, disk)
            for name, size in caches.block_bytes.items()
        }
        for name, pool in self._pools.items():
            pool.extend(caches.sizes[name])
        self._lend(0)

    def __getitem__(self, name: Pool) -> BlockPool:
        return self._pools[name]

    @property
    def has_unwritten(self) -> bool:
        return self._has_disk and any(pool.unwritten for pool in self._pools.values())

    def write_some(self, *, is_idle: bool) -> None:
        """Put a file of idle blocks on disk. This waits for the device, so it comes between two steps."""
        if (started := time.perf_counter()) >= self._next_write or is_idle:
            next(pool for pool in self._pools.values() if pool.unwritten).write_some()
            self._next_write = started + (time.perf_counter() - started) / _WRITING_SHARE

    def give_back(self) -> None:
        """Shrink to what a short sequence needs. Idle prefixes go to the host tier, if there is one."""
        for name in self._pools:
            self._shrink(name, self._budget.least[name])
        if self._elastic:
            self._elastic.resize(0)
        if self._caches.device.type == "cuda":
            torch.cuda.empty_cache()

    def shrink_to(self, budget: Budget) -> bool:
        """Whether they now fit in it. Running requests keep their blocks."""
        self._budget = budget
        if self._caches.nbytes > budget.total:
            self.give_back()
        self._lend(0)
        return self._caches.nbytes <= budget.total

    def rested(self) -> None:
        """No request is left, so there is time to refill what has given memory back."""
        self._lend(0)

    def clear_for(self, pages: int) -> None:
        """For a sequence that runs alone: its pages get memory before the other pools can take any."""
        self.give_back()
        self._grow("pages", pages, pages)

    def _grow(self, name: Pool, needed: int, wanted: int) -> None:
        """It takes more than it needs where it may, so that growing is rare."""
        pool, budget = self._pools[name], self._budget
        if name == "pages" and self._caches.fixed_pages:
            return
        roomy = max(wanted, pool.size + pool.size // (16 if self._elastic else 2))
        if needed > pool.size:
            if self._affordable(name) < needed <= budget.share[name]:
                for other in self._pools.keys() - {name}:
                    self._shrink(other, budget.share[other])
            most = self._affordable(name)
            size = max(needed, min(roomy, (pool.size + most) // 2))
        elif pool.size < budget.idle[name]:
            most = self._affordable(name)
            size = min(roomy, budget.idle[name], most)
        else:
            return
        if pool.size < size <= most:
            with suppress(MemoryError):  # then the request waits
                self._lend((size - pool.size) * self._caches.block_bytes[name])
                self._caches.resize(name, size)
                pool.extend(size)

    def _lend(self, growth: int) -> None:
        """What will be left once the pools have grown by that many bytes."""
        if self._elastic:
            self._elastic.resize(self._left(0) - growth)

    def _left(self, copied: int) -> int:
        """The bytes by which the budget and the device now let the pools grow."""
        left = self._budget.total - self._caches.nbytes
        if (free := self._caches.free_bytes(copied + _SPARE_BYTES)) is None:
            return left
        return min(left, free + (self._elastic.nbytes if self._elastic else 0))

    def _affordable(self, name: Pool) -> int:
        """The largest size that the budget and the device now allow."""
        caches = self._caches
        if not caches.block_bytes[name]:
            return MAX_BLOCKS
        left = self._left(caches.copying_bytes(name))
        return min(caches.sizes[name] + max(left, 0) // caches.block_bytes[name], MAX_BLOCKS)

    def _shrink(self, name: Pool, size: int) -> None:
        pool = self._pools[name]
        if size < pool.size and self._caches.block_bytes[name]:
            pool.truncate(size)
            if pool.size < self._caches.sizes[name]:
                self._caches.resize(name, pool.size)
