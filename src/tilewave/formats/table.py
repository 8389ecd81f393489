"""One record for each of ggml's types, and for the scaled FP8 of safetensors."""

from dataclasses import dataclass

from tilewave.errors import InvalidValueError
from tilewave.formats import lattice as lattices
from tilewave.formats.bits import Bits, Joined, SixBitPairs
from tilewave.formats.lattice import Lattice


@dataclass(frozen=True)
class Format:
    """A block holds `block` values in `size` bytes.

    The kernels decode a format from this description alone. With `low`, a value is `scale * level + offset`, where the
    level is `table[code]` or `code - zero`, and a code of 8 bits is signed. With
    `subs`, each `group` of values multiplies the scale by its own integer, and the offset by minus another.
    """

    name: str
    ggml_id: int | None
    block: int
    size: int
    low: Bits | None = None  # the low bits of the codes
    high: Bits | None = None
    zero: int = 0
    table: tuple[int, ...] = ()
    scale_start: int = 0  # the byte of the float16 scale, which the offset follows if there is one
    has_offset: bool = False
    exponent_scale: bool = False  # the scale is one byte e, for 2 ** (e - 128)
    group: int = 32
    subs: Bits | Joined | SixBitPairs | None = None
    float_subs: bool = False  # they are unsigned FP8, halved, and there is no scale
    lattice: Lattice | None = None
    ternary: bool = False  # five codes in a byte, as `codec` describes
    float_codes: bool = False  # the levels are FP8 (e4m3), and the scale is a float32
    row_scale: bool = False  # all the blocks of a row have the same one

    def nbytes(self, values: int) -> int:
        return values // self.block * self.size

    @property
    def fused(self) -> bool:
        """Whether it is held in planes. The others are plain floating-point types."""
        return self.block > 1

    @property
    def has_integers(self) -> bool:
        """Whether its levels can meet 8-bit activations in dot products of integers."""
        return self.fused and not self.float_codes

    @property
    def low_bits(self) -> int:
        """Of each value, and so the words of a unit of 32, in the `low` plane."""
        return 8 // self.lattice.entry if self.lattice else self.low.width if self.low else 0

    @property
    def high_bits(self) -> int:
        return int(self.lattice.signs is not None) if self.lattice else self.high.width if self.high else 0

    @property
    def bits(self) -> int:
        return self.low_bits + self.high_bits

    @property
    def scale_bytes(self) -> int:
        return 1 if self.exponent_scale else 4 if self.has_offset or self.float_codes else 2

    @property
    def sub_bytes(self) -> int:
        """For each 32 values."""
        if self.lattice:
            return self.lattice.sub_bytes
        return 32 // self.group * (1 + self.has_offset) if self.subs else 0


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# fmt: off
FORMATS = {format.name.lower(): format for format in (
    Format("q4_0", 2, 32, 18, Bits(2, 4, 16), zero=8),
    Format("q4_1", 3, 32, 20, Bits(4, 4, 16), has_offset=True),
    Format("q5_0", 6, 32, 22, Bits(6, 4, 16), Bits(2, 1), zero=16),
    Format("q5_1", 7, 32, 24, Bits(8, 4, 16), Bits(4, 1), has_offset=True),
    Format("q8_0", 8, 32, 34, Bits(2, 8)),
    Format("q2_K", 10, 256, 84, Bits(16, 2, 32), scale_start=80, has_offset=True, group=16, subs=Bits(0, 4)),
    Format("q3_K", 11, 256, 110, Bits(32, 2, 32), Bits(0, 1, 32), zero=4, scale_start=108, group=16,
           subs=Joined(Bits(96, 4, 8), Bits(104, 2, 4), bias=32)),
    Format("q4_K", 12, 256, 144, Bits(16, 4, 32), has_offset=True, subs=SixBitPairs(4)),
    Format("q5_K", 13, 256, 176, Bits(48, 4, 32), Bits(16, 1, 32), has_offset=True, subs=SixBitPairs(4)),
    Format("q6_K", 14, 256, 210, Bits(0, 4, 64), Bits(128, 2, 32), zero=32, scale_start=208, group=16,
           subs=Bits(192, 8)),
    Format("iq4_nl", 20, 32, 18, Bits(2, 4, 16), table=_NONLINEAR),
    Format("iq4_xs", 23, 256, 136, Bits(8, 4, 16), table=_NONLINEAR, subs=Joined(Bits(4, 4), Bits(2, 2), bias=32)),
    Format("tq2_0", 35, 256, 66, Bits(0, 2, 32), zero=1, scale_start=64),
    Format("mxfp4", 39, 32, 17, Bits(1, 4, 16), table=FP4_DOUBLED, exponent_scale=True),
    Format("q1_0", 41, 128, 18, Bits(2, 1), table=(-1, 1)),
    Format("q2_0", 42, 64, 18, Bits(2, 2), zero=1),
    Format("nvfp4", 40, 64, 36, Bits(4, 4, 8), table=FP4_DOUBLED, group=16, subs=Bits(0, 8), float_subs=True),
    Format("tq1_0", 34, 256, 54, zero=1, scale_start=52, ternary=True),

    Format("iq1_s", 19, 256, 50, lattice=lattices.IQ1_S),
    Format("iq1_m", 29, 256, 56, lattice=lattices.IQ1_M, group=16),
    Format("iq2_xxs", 16, 256, 66, lattice=lattices.IQ2_XXS),
    Format("iq2_xs", 17, 256, 74, lattice=lattices.IQ2_XS, group=16),
    Format("iq2_s", 22, 256, 82, lattice=lattices.IQ2_S, group=16),
    Format("iq3_xxs", 18, 256, 98, lattice=lattices.IQ3_XXS),
    Format("iq3_s", 21, 256, 110, lattice=lattices.IQ3_S),

    Format("f8_block", None, 128, 132, Bits(4, 8), float_codes=True),
    Format("f8_row", None, 128, 132, Bits(4, 8), float_codes=True, row_scale=True),

    Format("f32", 0, 1, 4), Format("f16", 1, 1, 2), Format("bf16", 30, 1, 2), Format("f8_e4m3", 43, 1, 1),
)}
# fmt: on

CACHE_FORMATS = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "f8_e4m3")  # those that tilewave can also encode


def named(name: object, among: tuple[str, ...] = tuple(FORMATS)) -> Format:
    if not isinstance(name, str) or name.lower() not in among:
        raise InvalidValueError(f"format is {name!r}; it must be one of {', '.join(FORMATS[n].name for n in among)}")
    return FORMATS[name.lower()]
