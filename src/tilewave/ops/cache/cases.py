"""Cases for the cache writers. Every slot that is not written must keep its contents."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewave.formats.qtensor import each_plane, quantize, values_of
from tilewave.formats.table import CACHE_FORMATS
from tilewave.ops.cache import rope_and_write_kv, write_kv
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.rope import reference
from tilewave.ops.rope.cases import LIMITS
from tilewave.ops.rope.spec import Rope
from tilewave.runtime.tensor_spec import FP8, type_name


@dataclass(frozen=True)
class WriteCase:
    spec: Rope | None = None
    dtype: torch.dtype = torch.float16
    fp8: bool = False
    format: str = ""  # of caches that are QTensors
    latent: bool = False
    head_scales: bool = False
    tokens: int = 9
    size: int = 64
    pages: int = 5

    @property
    def op(self) -> str:
        return "rope_and_write_kv" if self.spec else "write_kv"

    @property
    def name(self) -> str:
        words = [self.spec.mode if self.spec else "", type_name(self.dtype), f"size={self.size}"]
        return ",".join(
            filter(
                None, [*words, "fp8" * self.fp8, self.format, "latent" * self.latent, "head_scales" * self.head_scales]
            )
        )

    def build(self, device: torch.device) -> Trial:
        random, spec, heads, page_size, scale = Random(device), self.spec, 3, 4, 0.5 if self.fp8 else 1.0
        scales = torch.tensor([0.5, 2.0, 0.25] if self.head_scales else [scale] * heads)
        q, k, v = random.normal(self.tokens, 4 * heads, self.size, dtype=self.dtype).split([2 * heads, heads, heads], 1)
        caches: list[Any] = [
            random.normal(self.pages, page_size, heads, self.size, dtype=FP8 if self.fp8 else self.dtype) for _ in "kv"
        ]
        if self.format:
            caches = [quantize(cache, self.format) for cache in caches]
        before = [each_plane(cache, torch.clone) for cache in caches]
        slots = torch.randperm(min(self.pages, self.tokens) * page_size, generator=random.host)[: self.tokens]
        slots[::4] = -1
        positions = torch.randint(100_000, (self.tokens,), generator=random.host)

        def error(rotated: Any) -> float:
            errors = [nmse(rotated, reference.rotate(q.cpu(), positions, spec))] if spec else []
            keys = reference.rotate(k.cpu(), positions, spec) if spec else k.cpu()
            for values, cache, old in list(zip((keys, v.cpu()), caches, before, strict=True))[: 2 - self.latent]:
                want, stored = values_of(old.to("cpu"), torch.float64).flatten(0, 1), values.double() / scales[:, None]
                if self.format:
                    stored = quantize(stored.to(self.dtype), self.format).dequantize(torch.float64)
                want[slots[slots >= 0]] = (stored.to(FP8).double() if self.fp8 else stored)[slots >= 0]
                errors.append(nmse(values_of(cache.to("cpu"), torch.float64).flatten(0, 1), want))
            return max(errors)

        given_v, places = (
            None if self.latent else v,
            (caches[0], None if self.latent else caches[1], random.indices(slots)),
        )
        kwargs = dict.fromkeys(("k_scale", "v_scale"), scales.to(device) if self.head_scales else scale)
        if spec is None:
            return Trial(write_kv, (k, given_v, *places), kwargs, error, 0.0)
        args = (q, k, given_v, random.indices(positions), spec, *places)
        return Trial(rope_and_write_kv, args, kwargs, error, LIMITS[self.dtype])


def conformance() -> Iterator[WriteCase]:
    for spec in (None, Rope(64), Rope(48, mode="normal")):
        case = WriteCase(spec)
        yield from (replace(case, dtype=dtype) for dtype in LIMITS)
        yield replace(case, fp8=True)
        yield replace(case, fp8=True, head_scales=True)
        yield replace(case, latent=True, size=576)
    for format in CACHE_FORMATS:
        yield WriteCase(format=format, size=96)
    yield WriteCase(format="q8_0", head_scales=True)
    yield WriteCase(Rope(96), torch.bfloat16, format="q8_0", size=96)
    yield WriteCase(Rope(48, mode="normal"), torch.bfloat16, format="q5_1", latent=True, size=576)
