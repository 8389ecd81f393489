"""Tile sizes of the portable kernel, for each family of chips.

Hopper's for 16-bit heads up to 128, and for decode from blocks, were timed on an H100. The others are the largest that
`tilewave audit` finds to fit in shared memory with no spills under every supported Triton; nothing has timed them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tilewave.ops.attention.problem import Attention
from tilewave.runtime.tensor_spec import QTensorSpec, format_name
from tilewave.runtime.tuning import tuned
from tilewave.target import Family, Target


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    warps: int
    stages: int = 1
    chunk: int = 0  # sum Q.K over chunks of the head this wide; 0 keeps Q in registers
    values: int = 512  # the most output channels for one program
    resident: int = 1  # about how many programs a processor runs at once

    def __str__(self) -> str:
        chunk = f", head in chunks of {self.chunk}" if self.chunk else ""
        return f"{self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages{chunk}"


class Tiles(NamedTuple):
    decode: Tile
    prefill: Tile
    short_decode: Tile | None = None  # for a call so small that its time is mostly latency


# Each table maps the largest head size of a class to its tile. A second tile is for calls with a mask, a tree, ALiBi
# or a quantized cache, which need more registers. Float32 has one tile for every size.
Table = dict[int, tuple[Tile, ...]]
_FLOAT32 = 0

_PREFILL: dict[Family, Table] = {
    "hopper": {
        64: (Tile(128, 64, 8, 3),),
        128: (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
        256: (Tile(64, 32, 8, 2), Tile(64, 16, 8, 2)),
        576: (Tile(64, 32, 8, 2, chunk=64), Tile(64, 32, 8, chunk=64)),
        _FLOAT32: (Tile(64, 32, 8, chunk=32, values=128),),
    },
    "blackwell": {
        64: (Tile(128, 64, 8, 3),),
        128: (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
        256: (Tile(64, 32, 8, 2),),
        576: (Tile(64, 32, 8, 2, chunk=64, values=256),),
        _FLOAT32: (Tile(64, 32, 8, chunk=32, values=128),),
    },
    "ampere": {
        64: (Tile(128, 64, 8, 3),),
        128: (Tile(128, 64, 8, 2), Tile(64, 32, 8, 2, chunk=64)),
        256: (Tile(64, 16, 8, 2), Tile(64, 32, 8, 2, chunk=64)),
        576: (Tile(32, 32, 8, 2), Tile(32, 32, 8, 2, chunk=64)),
        _FLOAT32: (Tile(64, 32, 8, chunk=32, values=128),),
    },
    "geforce": {
        64: (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
        128: (Tile(128, 32, 8, 3), Tile(64, 32, 8, 2, chunk=64)),
        256: (Tile(64, 32, 8, 2), Tile(64, 32, 8, 2, chunk=64)),
        576: (Tile(32, 32, 8, 2, chunk=64),),
        _FLOAT32: (Tile(64, 32, 8, chunk=32, values=128),),
    },
    "rdna3": {
        64: (Tile(128, 32, 8),),
        128: (Tile(128, 32, 16, chunk=64),),
        256: (Tile(128, 32, 16, chunk=32), Tile(64, 32, 16, chunk=32)),
        576: (Tile(64, 32, 16, chunk=32), Tile(32, 32, 16, chunk=32)),
        _FLOAT32: (Tile(32, 32, 8, chunk=32, values=128),),
    },
    "rdna4": {
        64: (Tile(128, 64, 8),),
        128: (Tile(128, 32, 8),),
        256: (Tile(128, 32, 16, chunk=32),),
        576: (Tile(64, 32, 16, chunk=64),),
        _FLOAT32: (Tile(32, 32, 8, chunk=32, values=128),),
    },
    "cdna": {
        64: (Tile(128, 64, 4),),
        128: (Tile(128, 64, 8), Tile(128, 32, 8)),
        256: (Tile(128, 32, 8, chunk=64), Tile(128, 32, 8, chunk=32)),
        576: (Tile(64, 32, 8, chunk=64),),
        _FLOAT32: (Tile(64, 32, 8, chunk=32, values=128),),
    },
    "cdna1": {
        64: (Tile(128, 64, 4),),
        128: (Tile(128, 32, 8),),
        256: (Tile(64, 32, 8, chunk=64), Tile(64, 32, 8, chunk=32)),
        576: (Tile(64, 32, 8, chunk=64), Tile(32, 32, 8, chunk=64)),
        _FLOAT32: (Tile(64, 32, 8, chunk=32, values=128),),
    },
}
_PREFILL["rdna3.5"] = _PREFILL["rdna3"]
_PREFILL["cdna4"] = _PREFILL["cdna"] | {  # its LDS has room for a second stage
    64: (Tile(128, 64, 8, 2), *_PREFILL["cdna"][64]),
    128: (Tile(128, 32, 8, 2), _PREFILL["cdna"][128][-1]),
}

_NVIDIA_DECODE: Table = {
    64: (Tile(16, 128, 4, 2, resident=2),),
    128: (Tile(16, 64, 2, 2, resident=4), Tile(16, 32, 4, 2, resident=2)),
    256: (Tile(16, 32, 4, 2, resident=2),),
    576: (Tile(16, 32, 8, 2),),
    _FLOAT32: (Tile(16, 32, 4, chunk=32, values=128, resident=2),),
}
_HOPPER_DECODE: Table = {
    64: (Tile(16, 128, 4, 2, resident=4), *_NVIDIA_DECODE[64]),
    256: (Tile(16, 64, 4, 2, resident=2), *_NVIDIA_DECODE[256]),
}
# For `deals`, by exact head size. A program of one warp has no barrier, and its weights stay in registers.
_DEALT_DECODE = {
    64: Tile(16, 32, 1, 2, resident=8),
    128: Tile(16, 32, 1, 2, resident=8),
    256: Tile(16, 64, 4, 2, resident=2),
    512: Tile(16, 32, 4, 2, resident=2),
    576: Tile(16, 32, 4, 2, resident=2),
}
_CDNA_DECODE: Table = {
    64: (Tile(16, 128, 4, resident=2),),
    128: (Tile(16, 64, 4, resident=2),),
    256: (Tile(16, 64, 4, resident=2), Tile(16, 64, 4, chunk=64, resident=2)),
    576: (Tile(16, 32, 4, chunk=64, resident=2),),
    _FLOAT32: _NVIDIA_DECODE[_FLOAT32],
}
_DECODE: dict[Family, Table] = {
    "hopper": _NVIDIA_DECODE | _HOPPER_DECODE,
    "blackwell": _NVIDIA_DECODE,
    "ampere": _NVIDIA_DECODE,
    "geforce": _NVIDIA_DECODE | {576: (*_NVIDIA_DECODE[576], Tile(16, 32, 8, 2, chunk=64))},
    "rdna3": {
        64: (Tile(16, 64, 4, resident=2),),
        128: (Tile(16, 128, 8, chunk=64, resident=2), Tile(16, 64, 4, chunk=64, resident=2)),
        256: (Tile(16, 32, 4, chunk=32, resident=2),),
        576: (Tile(16, 32, 8, chunk=64, resident=2),),
        _FLOAT32: _NVIDIA_DECODE[_FLOAT32],
    },
    "rdna4": {
        64: (Tile(16, 128, 8, resident=2),),
        128: (Tile(16, 128, 8, chunk=64, resident=2),),
        256: (Tile(16, 64, 4, chunk=64, resident=2), Tile(16, 32, 4, chunk=64, resident=2)),
        576: (Tile(16, 32, 8, chunk=64, resident=2),),
        _FLOAT32: _NVIDIA_DECODE[_FLOAT32],
    },
    "cdna": _CDNA_DECODE,
    "cdna1": _CDNA_DECODE,
}
_DECODE["rdna3.5"] = _DECODE["rdna3"]
_DECODE["cdna4"] = _CDNA_DECODE | {128: (Tile(16, 64, 4, 2, resident=2), *_CDNA_DECODE[128])}

# The rest are for head sizes over 64, up to 128.
_HOPPER_TREE_PREFILL = Tile(64, 32, 4, 2)
_HOPPER_SHORT_DECODE = Tile(16, 128, 4, resident=2)
_RDNA3_BLOCKS_DECODE = Tile(16, 16, 1, resident=8)  # one wave passes its weights on in registers, with no barrier
_RDNA3_WHOLE_PREFILL = Tile(128, 16, 8)  # it has no register to spare for masks of channels, or for 64-bit addresses


def deals(problem: Attention, target: Target) -> bool:
    """Whether decode takes its channels in the orders of `dealing`. For other heads, and formats, that would spill."""
    if target.is_amd or not _in_blocks(problem) or _is_biased(problem) or problem.q.dtype.itemsize != 2:
        return False
    if problem.head_size > 256 and (
        target.family != "hopper" or {*map(format_name, (problem.k, problem.v))} != {"q8_0"}
    ):
        return False
    return problem.head_size in _DEALT_DECODE and problem.value_size == min(problem.head_size, 512)


def _in_blocks(problem: Attention) -> bool:
    return isinstance(problem.k, QTensorSpec) and isinstance(problem.v, QTensorSpec)


def _is_biased(problem: Attention) -> bool:
    return bool(problem.mask or problem.tree_mask or problem.alibi_slopes)


def choose(problem: Attention, target: Target) -> Tiles:
    size = max(problem.head_size, problem.value_size)
    row = _FLOAT32 if problem.q.dtype.itemsize == 4 else min(limit for limit in _NVIDIA_DECODE if limit >= size)
    biased = _is_biased(problem)
    busy = biased or problem.quantized
    decode, prefill = (table[target.family][row][-1 if busy else 0] for table in (_DECODE, _PREFILL))
    if deals(problem, target):
        decode = _DEALT_DECODE[problem.head_size]
    if row == 128 and target.family == "hopper" and problem.tree_mask and problem.quantized:
        prefill = _HOPPER_TREE_PREFILL
    is_near = max(problem.k.ptr_range(), problem.v.ptr_range()) < 2**31
    if row == problem.head_size == problem.value_size == 128 and is_near and target.family.startswith("rdna3"):
        prefill = prefill if problem.tree_mask else _RDNA3_WHOLE_PREFILL
        if _in_blocks(problem) and problem.q.dtype == torch.float16 and not biased:
            is_heavy = "q5_1" in map(format_name, (problem.k, problem.v))  # with the whole head, it would spill
            decode = replace(_RDNA3_BLOCKS_DECODE, chunk=64) if is_heavy else _RDNA3_BLOCKS_DECODE
    short = target.family == "hopper" and row in (64, 128) and not busy
    if problem.layout == "paged" and not biased:
        types = " ".join(map(format_name, (problem.q, problem.k, problem.v)))
        kind = f"d{problem.head_size}/{problem.value_size} {types}"
        decode, prefill = tuned(target, f"decode {kind}", decode), tuned(target, f"prefill {kind}", prefill)
    return Tiles(decode, prefill, _HOPPER_SHORT_DECODE if short else None)
