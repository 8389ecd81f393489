"""The KV cache's part of the memory budget, which is settled once the weights and the largest step have theirs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from tilewave.engine.kv_cache.memory import MAX_BLOCKS, CacheMemory, Pool, window_pages
from tilewave.engine.limits import Limits
from tilewave.errors import OutOfMemoryError
from tilewave.layers.cache import PAGE_SIZE
from tilewave.runtime import memory
from tilewave.runtime.launch import ceil_div

DEFAULT_CACHE_RAM = 2**33  # llama.cpp's
_TYPICAL_TOKENS = 8192  # in a sequence, by which the pools' shares are set
_FIRST_TOKENS, _FIRST_BYTES = 2**15, 2**28  # the pages begin with at most these
_FIRST_SEQUENCES = 8  # that have room from the start, where growing means capturing CUDA graphs again
_BOOKKEEPING_BYTES = 2**12  # what a page counts for at least


@dataclass(frozen=True)
class Budget:
    """Pools take memory as they need it. The dicts count blocks."""

    total: int  # bytes
    host: int  # bytes of the tier in host memory
    least: dict[Pool, int]  # what one short sequence needs
    first: dict[Pool, int]
    idle: dict[Pool, int]  # up to this size a pool grows to keep prefixes that no request is using
    share: dict[Pool, int]  # up to this size it may take memory from the others
    most_tokens: int  # of a sequence that runs alone
    with_total: Callable[[int], "Budget"]  # the budget that another total would give

    @classmethod
    def settle(cls, caches: CacheMemory, limits: Limits, total: int, *, lends: bool) -> Self:
        """If it `lends` what it does not need, few idle prefixes are worth keeping on the device."""
        costs = {pool: max(size, _BOOKKEEPING_BYTES) for pool, size in caches.block_bytes.items()}
        least = least_sizes(caches)
        least_bytes = caches.bytes_for(least)
        if least_bytes > total:
            raise OutOfMemoryError(
                f"out of memory on {caches.device}: the KV cache needs {memory.in_words(least_bytes)}, and "
                f"{memory.in_words(max(total, 0))} is left for it; use a smaller model or a q8_0 KV cache"
            )
        context_pages = ceil_div(limits.context, PAGE_SIZE)
        typical: dict[Pool, int] = {
            "pages": 0 if caches.fixed_pages else min(_TYPICAL_TOKENS // PAGE_SIZE, context_pages),
            "window": 2 * window_pages(caches.window, 0),
            "states": 2,
        }
        sequence_bytes = max(sum(typical[pool] * cost for pool, cost in costs.items()), 1)

        def divided(size: int) -> dict[Pool, int]:
            return {pool: min(least[pool] + size * typical[pool] // sequence_bytes, MAX_BLOCKS) for pool in costs}

        spare = total - least_bytes
        host, is_shared = _host_bytes(limits.cache_ram), memory.shares_host_memory(caches.device)
        # Where the device's memory is the host's, a second tier would only copy. `cache_ram` bounds the first instead.
        idle = divided(min(spare // 2, host) if is_shared else spare // (16 if lends else 2))
        share = divided(spare)
        first_bytes = _FIRST_BYTES // 8 if caches.device.type == "cpu" else _FIRST_BYTES  # where growing is cheap
        first: dict[Pool, int] = {
            "pages": min(_FIRST_TOKENS // PAGE_SIZE, first_bytes // costs["pages"]),
            "window": window_pages(caches.window, limits.step_tokens),
            "states": 4,
        }
        if caches.device.type == "cuda" and not caches.granule:
            first = {pool: max(first[pool], _FIRST_SEQUENCES * typical[pool]) for pool in costs}
            first["pages"] = max(first["pages"], context_pages)
            idle = least
        first = {pool: max(least[pool], min(first[pool], share[pool])) for pool in costs}
        most_pages = caches.fixed_pages or min(
            least["pages"] + spare // max(caches.block_bytes["pages"], 1), MAX_BLOCKS
        )
        again = partial(cls.settle, caches, limits, lends=lends)
        return cls(total, 0 if is_shared else host, least, first, idle, share, most_pages * PAGE_SIZE, again)


def least_sizes(caches: CacheMemory) -> dict[Pool, int]:
    """A sequence that resumes from a checkpoint needs that state beside its own."""
    sizes: dict[Pool, int] = {"pages": caches.fixed_pages or 1, "window": window_pages(caches.window, 1), "states": 2}
    return {pool: sizes[pool] for pool in caches.sizes}


def _host_bytes(cache_ram: int | None) -> int:
    left = memory.on_host()
    return min(DEFAULT_CACHE_RAM, left // 4) if cache_ram is None else min(cache_ram, left * 3 // 4)
