"""Cases for the rotary embedding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import torch

from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.rope import reference, rope
from tilewave.ops.rope.spec import Rope
from tilewave.runtime.tensor_spec import type_name

LIMITS = {torch.float32: 1e-12, torch.float16: 1e-7, torch.bfloat16: 1e-5}


@dataclass(frozen=True)
class RopeCase:
    shape: tuple[int, ...]  # [..., tokens, heads, head size]
    spec: Rope
    dtype: torch.dtype = torch.float32
    max_position: int = 1_000_000
    view: bool = False  # x is a corner of a larger tensor
    in_place: bool = False
    seed: int = 0
    offset: int = 0  # the channel at which a view begins

    op = "rope"
    operations = 0

    @property
    def name(self) -> str:
        spec = self.spec
        flags = {
            "yarn": spec.ext_factor,
            "freq_factors": spec.freq_factors,
            "view": self.view,
            "in_place": self.in_place,
        }
        shape = "x".join(map(str, self.shape))
        return ",".join(
            [spec.mode, type_name(self.dtype), shape, f"dims={spec.dims}", *(k for k, v in flags.items() if v)]
        )

    @property
    def bytes_moved(self) -> int:
        return 2 * prod(self.shape) * self.dtype.itemsize

    def build(self, device: torch.device) -> Trial:
        random, (*batch, tokens, heads, size) = Random(device, self.seed), self.shape
        whole = (*batch, 3 * tokens, 4 * heads, self.offset + 2 * size) if self.view else self.shape
        x = random.normal(*whole, dtype=self.dtype)[..., :tokens, :heads, self.offset : self.offset + size]
        positions = torch.randint(
            self.max_position, (4, tokens) if self.spec.sections else (tokens,), generator=random.host
        )
        before = x.clone() if self.in_place else x
        return Trial(
            rope,
            (x, random.indices(positions), self.spec),
            {"out": x} if self.in_place else {},
            lambda out: nmse(out, reference.rotate(before.cpu(), positions, self.spec)),
            LIMITS[self.dtype],
        )


def conformance() -> Iterator[RopeCase]:
    for spec in (
        Rope(64, mode="normal"),
        Rope(64),
        Rope(64, mode="mrope", sections=(8, 12, 12)),
        Rope(64, mode="imrope", sections=(12, 10, 10)),
        Rope(32, mode="vision", sections=(16, 16)),
    ):
        case = RopeCase((2, 5, 7, 64), spec)
        yield from (replace(case, dtype=dtype) for dtype in LIMITS)
        yield replace(case, spec=replace(spec, freq_scale=0.25, ext_factor=1.0, original_context=4096), view=True)
        yield replace(case, spec=replace(spec, freq_factors=[1 + pair / 8 for pair in range(32)]), in_place=True)
    for mode in ("normal", "neox"):
        yield RopeCase((5, 33, 80), Rope(20, mode=mode), torch.float16, in_place=True)
