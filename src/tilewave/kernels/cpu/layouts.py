"""Where a row of weights keeps its bytes: in ggml's blocks, or in the planes that a GPU reads.

A block's parts in all the planes, taken end to end, are a block of another format. So one decoder serves both.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from tilewave.formats import codec
from tilewave.formats.bits import Bits
from tilewave.formats.lattice import Lattice
from tilewave.formats.table import Format, named
from tilewave.kernels.cpu import primitives
from tilewave.runtime.cpu.ir import Integer, Value

MOST_PLANES = 4


class Layout(NamedTuple):
    name: str  # of the format
    is_raw: bool

    @property
    def format(self) -> Format:
        """A record of the block that the planes make together."""
        return named(self.name) if self.is_raw else _of_planes(self.name)

    @property
    def sizes(self) -> list[int]:
        """The bytes of a block in each plane."""
        return [count * dtype.itemsize for count, dtype in codec.geometry(named(self.name), self.is_raw).values()]

    @property
    def is_dealt(self) -> bool:
        """Whether each 16 values lie in the order of `codec.DEALT`. Activations are then put in that order too."""
        return not self.is_raw and named(self.name).low is not None


@dataclass(frozen=True)
class Blocks:
    """Consecutive blocks of one row."""

    layout: Layout
    addresses: list[Value]  # in each plane

    def after(self, values: Integer) -> "Blocks":
        blocks = values // self.layout.format.block
        return replace(
            self, addresses=[a + blocks * size for a, size in zip(self.addresses, self.layout.sizes, strict=True)]
        )

    def home(self, byte: int) -> tuple[int, int]:
        """The plane of a block's byte, and its place in the block's part there."""
        starts = list(accumulate(self.layout.sizes, initial=0))
        plane = max(index for index, start in enumerate(starts) if start <= byte)
        return plane, byte - starts[plane]

    def address(self, byte: int) -> Value:
        """Of a byte of the first block."""
        plane, offset = self.home(byte)
        return self.addresses[plane] + offset

    def prefetch(self, values: int) -> None:
        for address, size in zip(self.addresses, self.layout.sizes, strict=True):
            primitives.prefetch(address, values // self.layout.format.block * size, level=2)


@cache
def _of_planes(name: str) -> Format:
    format, sizes = named(name), Layout(name, False).sizes
    starts = dict(zip(codec.geometry(format), accumulate(sizes, initial=0), strict=False))

    def moved(field: Bits | None, plane: str) -> Bits | None:
        return field and Bits(starts[plane], field.width, 4 * field.width)

    return replace(
        format,
        size=sum(sizes),
        low=moved(format.low, "low"),
        high=moved(format.high, "high"),
        scale_start=starts.get("scales", 0),
        subs=format.subs and Bits(starts["subs"], 8),
        lattice=format.lattice and _moved_lattice(format.lattice, format.size, starts),
    )


def _moved_lattice(lattice: Lattice, size: int, starts: dict[str, int]) -> Lattice:
    planes = lattice.places(size).items()
    new = {place: 8 * starts[plane] + bit for plane, places in planes for bit, place in enumerate(places)}
    signs = lattice.signs
    return replace(
        lattice,
        index=lambda unit, entry: [new[place] for place in lattice.index(unit, entry)],
        sub_scales=lambda unit: [new[place] for place in lattice.sub_scales(unit)],
        shared=lambda unit: [new[place] for place in lattice.shared(unit)],
        signs=signs and (lambda unit, octet: [new[place] for place in signs(unit, octet)]),
        scale=tuple(new[place] for place in lattice.scale),
    )
