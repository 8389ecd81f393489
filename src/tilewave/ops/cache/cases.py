"""Cases for the cache writers. Every slot that is not written must keep its contents."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from tilewave.formats.qtensor import each_plane, quantize, values_of
from tilewave.formats.table import CACHE_FORMATS
from tilewave.ops.cache import layer_rope_and_write_kv, rope_and_write_kv, write_kv
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.rope import reference
from tilewave.ops.rope.cases import LIMITS
from tilewave.ops.rope.problem import table_for
from tilewave.ops.rope.spec import Rope
from tilewave.runtime.tensor_spec import FP8, type_name

_EPSILON = 0.25  # large enough to matter
_Q8_0_LIMIT = 1e-4  # rounding to it alone costs about half of that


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


@dataclass(frozen=True)
class LayerWriteCase:
    """With the norms of a model's layer. A `latent` one has a norm of V alone, and keeps V and K side by side."""

    spec: Rope
    dtype: torch.dtype = torch.float16
    latent: int = 0
    format: str = ""
    tokens: int = 7

    op = "rope_and_write_kv"

    @property
    def name(self) -> str:
        words = [self.spec.mode, type_name(self.dtype), f"normed,size={self.spec.dims}", self.format]
        return ",".join(filter(None, [*words, f"latent={self.latent}" * bool(self.latent)]))

    def build(self, device: torch.device) -> Trial:
        random, size, heads, kv_heads = Random(device), self.spec.dims, 5, 1 if self.latent else 2
        q, k, v, q_latent = (
            random.normal(self.tokens, count, channels, dtype=self.dtype)
            for count, channels in (
                (heads, size),
                (kv_heads, size),
                (kv_heads, self.latent or size),
                (heads, self.latent),
            )
        )
        norms = [None if self.latent and x is not v else random.normal(x.shape[2], dtype=self.dtype) for x in (q, k, v)]
        values = random.normal(self.tokens, 2, kv_heads, v.shape[2] + size, dtype=self.dtype)
        cache: Any = quantize(values, self.format) if self.format else values
        before = each_plane(cache, torch.clone)
        slots = torch.randperm(2 * self.tokens, generator=random.host)[: self.tokens]
        slots[1] = -1
        positions = torch.randint(100_000, (self.tokens,), generator=random.host)

        def error(out: Any) -> float:
            queries, keys = (reference.rotate(x, positions, self.spec) for x in map(_normed, (q, k), norms))
            want, got = (values_of(stored.to("cpu"), torch.float64).flatten(0, 1) for stored in (before, cache))
            want[slots[slots >= 0]] = torch.cat([_normed(v, norms[2]), keys], 2)[slots >= 0]
            return max(nmse(out, torch.cat([q_latent.cpu(), queries], 2)), nmse(got, want))

        caches = cache[..., v.shape[2] :], cache[..., : v.shape[2]]
        args = (q, k, v, random.indices(positions), self.spec, *caches, random.indices(slots))
        kwargs = {"table": table_for(self.spec, q), "norms": norms, "epsilon": _EPSILON}
        kwargs |= {"q_latent": q_latent} if self.latent else {}
        return Trial(layer_rope_and_write_kv, args, kwargs, error, _Q8_0_LIMIT if self.format else LIMITS[self.dtype])


def _normed(x: Tensor, weight: Tensor | None) -> Tensor:
    x = x.cpu().double()
    return x if weight is None else rms_norm(x, weight.shape, weight.cpu().double(), _EPSILON)


def conformance() -> Iterator[WriteCase | LayerWriteCase]:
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
    yield from (LayerWriteCase(Rope(96), dtype) for dtype in (torch.float16, torch.float32))
    yield LayerWriteCase(Rope(64, mode="normal"), torch.bfloat16, latent=512)
    yield LayerWriteCase(Rope(8), torch.float32, latent=20)
    yield LayerWriteCase(Rope(64), latent=96, format="q8_0")
