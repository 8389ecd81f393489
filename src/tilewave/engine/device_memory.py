"""Divides what the weights leave of a device's memory among steps, CUDA graphs, a margin and the KV cache."""

from math import prod

import torch

from tilewave.engine.kv_cache.memory import CacheMemory, window_pages
from tilewave.engine.limits import Limits
from tilewave.layers.cache import PAGE_SIZE, CacheFormat, PagedKV, RecurrentState
from tilewave.layers.decoder import Decoder
from tilewave.runtime import memory
from tilewave.runtime.launch import ceil_div

CONTEXT_BYTES = 3 * 2**28  # of `gpu_memory`, for the driver's context, its libraries and the kernels' code
_MARGIN_BYTES = 2**29  # on a GPU: for later CUDA graphs, the sampler, copies to the host tier and other programs
_UNKNOWN_BYTES = 2**40  # where a device does not say what is free, so that only a failed allocation stops growth
_ACTIVATIONS = 32  # hidden states that a token takes at the peak of a step, where no CUDA graph has measured that
_SHORT_SEQUENCE_PAGES = 8
_STATES = 4  # of a chat: its own, and a few checkpoints
_GRANULES_BYTES = 2**22  # by which a layer's K and V are rounded up


def most_sequences(caches: CacheMemory, limits: Limits, vocabulary: int) -> int:
    """No more rows of logits are set aside than sequences could ever fit."""
    blocks = {"pages": 0 if caches.fixed_pages else _SHORT_SEQUENCE_PAGES, "states": 1}
    blocks["window"] = min(window_pages(caches.window, 0), _SHORT_SEQUENCE_PAGES)
    each = 4 * vocabulary + sum(blocks[pool] * size for pool, size in caches.block_bytes.items())
    return max(min(limits.sequences, _left(caches.device, limits, 0) // each), 1)


def for_cache(caches: CacheMemory, limits: Limits, decoder: Decoder, taken: int, lent: int, is_step_taken: bool) -> int:
    """`taken` is what PyTorch has reserved beyond the weights, and `lent` what a cache of experts can give back."""
    is_gpu = caches.device.type == "cuda"
    if is_gpu:
        before = memory.reserved(caches.device)
        torch.cuda.empty_cache()
        taken -= before - memory.reserved(caches.device)
    left = _left(caches.device, limits, taken + caches.mapped_bytes) + caches.nbytes + lent
    left -= 0 if is_step_taken else min(step_bytes(decoder, limits.step_tokens, limits.sequences), left // 2)
    left -= min(_MARGIN_BYTES + caches.rounding_bytes, left // 2) if is_gpu else 0
    if len(caches.shares) == 1:
        return left
    spare = _MARGIN_BYTES + (0 if is_step_taken else step_bytes(decoder, limits.step_tokens, 0))
    return min(int(left / caches.shares[caches.device]), (caches.free_bytes(spare) or 0) + caches.nbytes)


def working_bytes(decoder: Decoder, format: CacheFormat, tokens: int, step_tokens: int, sequences: int) -> int:
    """An estimate of what a GPU needs beside the weights, for one sequence of that many tokens."""
    cache = 0
    for spec in decoder.cache_specs:
        if isinstance(spec, PagedKV):
            (passing, lasting), seen = format.page_bytes(spec), min(tokens, 2 * (spec.window or 0) + step_tokens)
            cache += ceil_div(seen, PAGE_SIZE) * passing + ceil_div(tokens, PAGE_SIZE) * lasting + _GRANULES_BYTES
        elif isinstance(spec, RecurrentState):
            cache += _STATES * 4 * sum(map(prod, spec.shapes))
    return cache + step_bytes(decoder, step_tokens, sequences) + _MARGIN_BYTES


def step_bytes(decoder: Decoder, tokens: int, sequences: int) -> int:
    config = decoder.config
    return decoder.dtype.itemsize * _ACTIVATIONS * tokens * config.hidden_size + 8 * sequences * config.vocab_size


def _left(device: torch.device, limits: Limits, taken: int) -> int:
    free = memory.unreserved(device)
    free = _UNKNOWN_BYTES if free is None else free
    return free if limits.device_bytes is None else min(free, limits.device_bytes - taken)
