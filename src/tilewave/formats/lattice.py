"""The IQ1, IQ2 and IQ3 formats, where each 4 or 8 values are an entry of a grid, with signs.

Their planes hold the same bits as ggml's blocks, in one arrangement for them all. For each unit of 32 values:

- `low` has a byte for each entry: the low bits of its index.
- `high` has the signs, if the format does. Value v of entry n has bit n of byte v, or with 8 values of nibble v.
- `subs` has each entry's further index bits, then those that the entries share, then the sub-scales s.

A value is `scale * gain * (2s + 1)` times its signed level.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

UNITS = 8  # in a block


def at(byte: int, first: int = 0, count: int = 8) -> list[int]:
    """The places of some bits in a block, lowest first."""
    return list(range(8 * byte + first, 8 * byte + first + count))


@dataclass(frozen=True)
class Lattice:
    """Each function takes a unit's number in the block, and gives places from `at`."""

    grid: str  # the class of the gguf package that has it
    entry: int  # values
    levels: tuple[int, ...]  # that the grid has, in rising order
    gain: float
    index: Callable[[int, int], list[int]]  # of an entry
    sub_scales: Callable[[int], list[int]]  # one for the unit, or one for each 16 values
    sub_bits: int  # of each
    signs: Callable[[int, int], list[int]] | None = None  # of eight values; if seven, an even count is negative
    shared: Callable[[int], list[int]] = lambda unit: []
    scale: Sequence[int] = tuple(range(16))

    @property
    def table(self) -> tuple[int, ...]:
        """The level of each rank, if entries hold ranks. A sign adds 4 to a rank."""
        if self.entry == 4:
            return ()
        return (*self.levels, 0, *(-level for level in self.levels)) if self.signs else self.levels

    @property
    def odd(self) -> bool:
        return all(level % 2 for level in self.levels)

    @property
    def own_bits(self) -> int:
        return len(self.index(0, 0)) - 8

    @property
    def shared_bits(self) -> int:
        return len(self.shared(0))

    @property
    def sub_bytes(self) -> int:
        return next(size for size in (1, 2, 4) if len(self._subs(0)) <= 8 * size)

    def _subs(self, unit: int) -> list[int]:
        entry_bits = [place for entry in range(32 // self.entry) for place in self.index(unit, entry)[8:]]
        return entry_bits + self.shared(unit) + self.sub_scales(unit)

    def places(self, size: int) -> dict[str, list[int]]:
        """Each plane's bits, as places in a block of `size` bytes. Past those come a 0 and the implied signs."""
        zero, planes = 8 * size, {"low": [], "scales": list(self.scale), "subs": []}
        for unit in range(UNITS):
            planes["low"] += [place for entry in range(32 // self.entry) for place in self.index(unit, entry)[:8]]
            planes["subs"] += (self._subs(unit) + [zero] * 32)[: 8 * self.sub_bytes]
            if self.signs:
                octets = [[*self.signs(unit, octet), zero + 1 + 4 * unit + octet][:8] for octet in range(4)]
                signs = [place for octet in octets for place in octet]
                planes.setdefault("high", []).extend(
                    place for value in range(self.entry) for place in signs[value :: self.entry]
                )
        return planes


@cache
def _places(lattice: Lattice, size: int, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(places, device=device) for name, places in lattice.places(size).items()}


@cache
def _sign_places(lattice: Lattice, device: torch.device) -> Tensor:
    assert lattice.signs
    return torch.tensor([lattice.signs(unit, octet) for unit in range(UNITS) for octet in range(4)], device=device)


def _bits(rows: Tensor) -> Tensor:
    return (rows[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=rows.device) & 1).flatten(1)


def _bytes(bits: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(1, (bits.shape[1] // 8, 8)) << shifts).sum(2, dtype=torch.uint8)


def from_ggml(raw: Tensor, lattice: Lattice) -> dict[str, Tensor]:
    """One block a row, to each plane's bytes."""
    bits = _bits(raw)
    parts = [bits, bits.new_zeros(len(raw), 1)]
    if lattice.signs:
        parts.append(bits[:, _sign_places(lattice, raw.device)].sum(2, dtype=torch.uint8) & 1)
    bits = torch.cat(parts, 1)
    return {name: _bytes(bits[:, places]) for name, places in _places(lattice, raw.shape[1], raw.device).items()}


def to_ggml(planes: dict[str, Tensor], lattice: Lattice, size: int) -> Tensor:
    low = planes["low"]
    bits = low.new_empty(len(low), 8 * size + 1 + 4 * UNITS)
    for name, places in _places(lattice, size, low.device).items():
        bits[:, places] = _bits(planes[name])
    return _bytes(bits[:, : 8 * size])


@cache
def grid(lattice: Lattice, device: torch.device) -> Tensor:
    """Each entry in an int32: four levels as bytes, or eight as nibbles that hold their ranks among the levels.

    IQ1 adds 1/8 to its entries, or with one more index bit takes it away.
    """
    from gguf import quants

    source = getattr(quants, lattice.grid)
    source.init_grid()
    levels = torch.from_numpy(source.grid).flatten()
    if not lattice.signs:
        levels = torch.cat([8 * levels + 1, 8 * levels - 1])
    if lattice.entry == 8:
        ranks = torch.searchsorted(torch.tensor(lattice.levels, device="cpu"), levels)
        levels = ranks[::2] | ranks[1::2] << 4
    with torch.inference_mode(False):
        return levels.to(torch.uint8).view(torch.int32).to(device)


def decode(planes: dict[str, Tensor], lattice: Lattice) -> Tensor:
    """Float32 [blocks, 256], from the bytes of `low`, `high` and `scales`, and the integers of `subs`."""
    entries, device = 32 // lattice.entry, planes["low"].device
    subs = planes["subs"].int()[:, :, None]
    entry_bits = subs >> lattice.own_bits * torch.arange(entries, device=device) & 2**lattice.own_bits - 1
    subs = subs >> lattice.own_bits * entries
    index = (
        planes["low"].unflatten(1, (UNITS, entries))
        | (entry_bits | (subs & 2**lattice.shared_bits - 1) << lattice.own_bits) << 8
    )
    width = 32 // lattice.entry  # of a value in its entry
    levels = (grid(lattice, device)[index][..., None] >> width * torch.arange(lattice.entry, device=device)).flatten(2)
    levels = levels & 2**width - 1
    if lattice.entry == 8:
        levels = sum(((levels == rank) * level for rank, level in enumerate(lattice.levels)), torch.zeros_like(levels))
    if lattice.signs:
        negative = _bits(planes["high"]).view(torch.int8).unflatten(1, (UNITS, lattice.entry, entries)).mT.flatten(2)
        levels = levels * (1 - 2 * negative)
    groups = len(lattice.sub_scales(0)) // lattice.sub_bits
    codes = (
        subs >> lattice.shared_bits + lattice.sub_bits * torch.arange(groups, device=device) & 2**lattice.sub_bits - 1
    )
    factors = planes["scales"].view(torch.float16).float()[:, :, None] * lattice.gain * (2 * codes + 1)
    return (levels.unflatten(2, (groups, 32 // groups)) * factors[..., None]).flatten(1)


_IQ1_LEVELS = (-9, -7, -1, 1, 7, 9)  # in eighths: -1, 0 or 1, plus or minus 1/8
_IQ2_LEVELS = (8, 25, 43)

# fmt: off
IQ1_S = Lattice(
    "IQ1_S", 8, _IQ1_LEVELS, 1 / 8, index=lambda u, n: at(2 + 4 * u + n) + at(34 + 2 * u, 3 * n, 3),
    sub_scales=lambda u: at(34 + 2 * u, 12, 3), sub_bits=3, shared=lambda u: at(34 + 2 * u, 15, 1),
)
IQ1_M = Lattice(
    "IQ1_S", 8, _IQ1_LEVELS, 1 / 8, index=lambda u, n: at(4 * u + n) + at(32 + 2 * u, 4 * n, 4),
    sub_scales=lambda u: at(48 + u // 2 * 2, u % 2 * 6, 6), sub_bits=3,
    scale=tuple(place for word in range(4) for place in at(48 + 2 * word, 12, 4)),
)
IQ2_XXS = Lattice(
    "IQ2_XXS", 8, _IQ2_LEVELS, 1 / 8, index=lambda u, n: at(2 + 8 * u + n),
    sub_scales=lambda u: at(6 + 8 * u, 28, 4), sub_bits=4, signs=lambda u, o: at(6 + 8 * u, 7 * o, 7),
)
IQ2_XS = Lattice(
    "IQ2_XS", 8, _IQ2_LEVELS, 1 / 8, index=lambda u, n: at(2 + 8 * u + 2 * n, 0, 9),
    sub_scales=lambda u: at(66 + u), sub_bits=4, signs=lambda u, o: at(2 + 8 * u + 2 * o, 9, 7),
)
IQ2_S = Lattice(
    "IQ2_S", 8, _IQ2_LEVELS, 1 / 8, index=lambda u, n: at(2 + 4 * u + n) + at(66 + u, 2 * n, 2),
    sub_scales=lambda u: at(74 + u), sub_bits=4, signs=lambda u, o: at(34 + 4 * u + o),
)
IQ3_XXS = Lattice(
    "IQ3_XXS", 4, (4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, index=lambda u, n: at(2 + 8 * u + n),
    sub_scales=lambda u: at(66 + 4 * u, 28, 4), sub_bits=4, signs=lambda u, o: at(66 + 4 * u, 7 * o, 7),
)
IQ3_S = Lattice(
    "IQ3_S", 4, (1, 3, 5, 7, 9, 11, 13, 15), 1.0, index=lambda u, n: at(2 + 8 * u + n) + at(66 + u, n, 1),
    sub_scales=lambda u: at(106, 4 * u, 4), sub_bits=4, signs=lambda u, o: at(74 + 4 * u + o),
)
# fmt: on
