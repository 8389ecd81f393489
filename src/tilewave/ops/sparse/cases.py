"""Cases for `sparse_attention`. The truth is a softmax over each query's own keys, in float64."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewave.formats.qtensor import QTensor, Stored, quantize, values_of
from tilewave.formats.table import CACHE_FORMATS, named
from tilewave.ops.attention.cases import LIMITS
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.sparse import sparse_attention
from tilewave.runtime.tensor_spec import type_name

_PAGE_SIZE = 16
_CHECKED_QUERIES = 8


@dataclass(frozen=True)
class SparseCase:
    queries: int = 3
    keys: int = 70  # of each query
    context: int = 160
    heads: int = 6
    kv_heads: int = 2
    size: int = 64
    latent: int = 0  # if the values are that many leading channels of the keys
    dtype: torch.dtype = torch.float16
    format: str = ""
    has_gaps: bool = True  # a quarter of the slots are -1, and all of the second query's

    op = "sparse_attention"

    @property
    def name(self) -> str:
        shape = f"{self.queries} on {self.keys} of {self.context},{self.heads}/{self.kv_heads}x{self.size}"
        options = [f"latent {self.latent}"] * bool(self.latent) + [self.format] * bool(self.format)
        return ",".join([type_name(self.dtype), shape, *options])

    @property
    def operations(self) -> int:
        return 2 * self.queries * self.keys * self.heads * (self.size + (self.latent or self.size))

    @property
    def bytes_moved(self) -> int:
        values = min(self.queries * self.keys, self.context) * self.kv_heads * self.size * (1 if self.latent else 2)
        return named(self.format).nbytes(values) if self.format else values * self.dtype.itemsize

    def build(self, device: torch.device) -> Trial:
        random = Random(device)
        q, k = random.normal(self.queries, self.heads, self.size, dtype=self.dtype), self._cache(random)
        v = k[..., : self.latent] if self.latent else self._cache(random)
        slots = torch.randint(1, self.context, (self.queries, self.keys), generator=random.host)
        if self.has_gaps:
            slots[torch.rand(slots.shape, generator=random.host) < 0.25] = -1
            slots[1:2] = -1

        def error(out: Tensor) -> float:
            keys, values = (values_of(cache, torch.float32).cpu().double().flatten(0, 1) for cache in (k, v))
            checked = list(range(0, self.queries, max(self.queries // _CHECKED_QUERIES, 1)))
            want = torch.zeros(len(checked), *out.shape[1:], dtype=torch.float64)
            for result, query, listed in zip(want, q[checked].cpu().double(), slots[checked], strict=True):
                own = [x[listed[listed >= 0]].repeat_interleave(self.heads // self.kv_heads, 1) for x in (keys, values)]
                weights = ((own[0] * query).sum(2, keepdim=True) / self.size**0.5).softmax(0)
                result.copy_((weights * own[1]).sum(0))
            return nmse(out[checked], want)

        return Trial(sparse_attention, (q, k, v, random.indices(slots)), {}, error, LIMITS[self.dtype])

    def _cache(self, random: Random) -> Stored:
        shape = self.context // _PAGE_SIZE, _PAGE_SIZE, self.kv_heads, self.size
        if self.format and random.device.type == "meta":
            return QTensor.zeros(shape, self.format, device=random.device)
        values = random.normal(*shape, dtype=self.dtype)
        if self.format:
            return quantize(values, self.format)
        values[0, 0] = torch.nan  # which no query lists
        return values


def conformance() -> Iterator[SparseCase]:
    base = SparseCase()
    yield from (replace(base, dtype=dtype) for dtype in LIMITS)
    yield from (replace(base, format=format) for format in CACHE_FORMATS)
    yield from (replace(base, keys=keys) for keys in (0, 1, 31))
    yield replace(base, queries=0)
    yield replace(base, heads=20, kv_heads=1, size=40, keys=200)
    yield replace(base, queries=1, heads=12, kv_heads=1, size=256, dtype=torch.bfloat16)
    yield replace(base, queries=1, heads=16, kv_heads=1, size=576, latent=512)
