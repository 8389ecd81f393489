"""Cases for `convolve`. The truth is PyTorch's `conv1d` in float64."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import conv1d, normalize, silu

from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.convolve import convolve
from tilewave.ops.linear.cases import LIMITS
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class ConvolutionCase:
    lengths: tuple[int, ...]  # they are packed, unless all are 1
    channels: int = 200
    width: int = 4
    head_size: int = 48  # of two unit heads, after a SiLU; with 0, there is neither
    dtype: torch.dtype = torch.float16
    kept: tuple[int, ...] = ()
    biased: bool = False

    op = "convolve"

    @property
    def name(self) -> str:
        name = f"{type_name(self.dtype)},lengths={self.lengths},{self.width}x{self.channels},head={self.head_size}"
        name += ",bias" * self.biased
        return f"{name},kept={self.kept}" if self.kept else name

    def build(self, device: torch.device) -> Trial:
        random, count, packed = Random(device), len(self.lengths), max(self.lengths) > 1
        x = random.normal(sum(self.lengths), self.channels, dtype=self.dtype)
        weight = random.normal(self.width, self.channels)
        bias = random.normal(self.channels) if self.biased else None
        start = random.normal(count + 1, self.width - 1, self.channels)
        state, slots = start.clone(), range(count, 0, -1)

        def error(out: Tensor) -> float:
            want, want_state = [], start.cpu().double()
            for new, slot, kept in zip(
                x.cpu().double().split(self.lengths), slots, self.kept or self.lengths, strict=True
            ):
                history = torch.cat([want_state[slot], new])
                want_state[slot] = history[kept : kept + self.width - 1]
                if len(new):
                    want.append(conv1d(history.T, weight.cpu().double().T[:, None], groups=self.channels).T)
            values = torch.cat(want) + (0 if bias is None else bias.cpu())
            if self.head_size:
                *heads, rest = silu(values).tensor_split([self.head_size, 2 * self.head_size], 1)
                values = torch.cat([*map(normalize, heads), rest], 1)
            return nmse(out.flatten(0, 1), values) if torch.equal(state.cpu().double(), want_state) else torch.inf

        keywords = {
            "cu_seqlens": random.indices([0, *accumulate(self.lengths)]) if packed else None,
            "state_slots": random.indices(list(slots)),
            "bias": bias,
            "kept": random.indices(self.kept) if self.kept else None,
            "silu": self.head_size > 0,
            "unit_heads": (2, self.head_size) if self.head_size else (0, 0),
        }
        return Trial(convolve, (x.unsqueeze(0 if packed else 1), weight, state), keywords, error, LIMITS[self.dtype])


def conformance() -> Iterator[ConvolutionCase]:
    for lengths in ((1, 1, 1), (37, 0, 2, 16, 1)):
        yield ConvolutionCase(lengths)
        yield ConvolutionCase(lengths, width=2, head_size=0, dtype=torch.float32)
        yield ConvolutionCase(lengths, biased=True)
        yield ConvolutionCase(lengths, width=10)
    yield ConvolutionCase((4, 4, 2, 20, 0), kept=(0, 1, 2, 17, 0))
