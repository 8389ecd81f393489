"""A GPU as plain data. Kernels are planned from these facts, never by asking the live device."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

from tilewave.errors import InvalidValueError

Family = Literal["ampere", "geforce", "hopper", "blackwell", "rdna3", "rdna3.5", "rdna4", "cdna1", "cdna", "cdna4"]

KIB = 1024


class Rates(NamedTuple):
    """What one processor can do in a clock, by its maker's figures."""

    matrix: int  # operations on 16-bit values, summed in float32
    integer: int  # the same on 8-bit integers
    lanes: int  # of vector arithmetic
    bytes: float  # its share of the memory's bandwidth


@dataclass(frozen=True)
class Target:
    name: str  # "sm_90", "gfx1151"
    family: Family  # chips that share a tile table
    shared_bytes: int  # the most shared memory (LDS) that one program may have
    processors: int  # SMs or CUs: of the live card, or of a typical one
    product: str
    rates: Rates

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; 0 on AMD."""
        return 0 if self.is_amd else int(self.name.removeprefix("sm_"))

    @property
    def wave_size(self) -> int:
        return 64 if self.family.startswith("cdna") else 32

    @property
    def has_fp8(self) -> bool:
        """Whether the kernels use its FP8 matrix instructions."""
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""
        return self.capability >= 90


def _chip(name: str, family: Family, shared_kib: int, processors: int, product: str, *speeds: float) -> Target:
    matrix, integer, lanes, gigahertz, gigabytes = speeds
    rates = Rates(int(matrix), int(integer), int(lanes), gigabytes / gigahertz / processors)
    return Target(name, family, shared_kib * KIB, processors, product, rates)


TARGETS = {
    target.name: target
    for target in (
        _chip("gfx1100", "rdna3", 64, 96, "Radeon RX 7900", 512, 512, 64, 2.5, 960),
        _chip("gfx1151", "rdna3.5", 64, 40, "Strix Halo", 512, 512, 64, 2.9, 256),
        _chip("gfx1201", "rdna4", 64, 64, "Radeon RX 9070", 1024, 2048, 64, 2.97, 640),
        _chip("gfx908", "cdna1", 64, 120, "Instinct MI100", 1024, 1024, 64, 1.5, 1229),
        _chip("gfx90a", "cdna", 64, 110, "Instinct MI250", 1024, 1024, 64, 1.7, 1638),
        _chip("gfx942", "cdna", 64, 304, "Instinct MI300X", 2048, 4096, 64, 2.1, 5300),
        _chip("gfx950", "cdna4", 160, 256, "Instinct MI355X", 4096, 8192, 64, 2.4, 8000),
        _chip("sm_80", "ampere", 163, 108, "A100", 2048, 4096, 64, 1.41, 2039),
        _chip("sm_86", "geforce", 99, 82, "GeForce RTX 3090", 512, 2048, 128, 1.7, 936),
        _chip("sm_89", "geforce", 99, 128, "GeForce RTX 4090", 512, 2048, 128, 2.52, 1008),
        _chip("sm_90", "hopper", 227, 132, "H100", 4096, 8192, 128, 1.83, 3350),
        _chip("sm_100", "blackwell", 227, 148, "B200", 8192, 16384, 128, 1.86, 8000),
        _chip("sm_120", "geforce", 99, 170, "GeForce RTX 5090", 512, 2048, 128, 2.41, 1792),
    )
}

# A chip that is not in the table takes the facts of its closest relative.
_RELATIVES = {
    "gfx115": "gfx1151",
    "gfx11": "gfx1100",
    "gfx12": "gfx1201",
    "gfx94": "gfx942",
    "sm_8": "sm_86",
    "sm_10": "sm_100",
    "sm_11": "sm_100",
    "sm_12": "sm_120",
}


def lookup(name: str) -> Target | None:
    """The facts for an architecture, or None if it has no tensor cores that the kernels can use."""
    if name in TARGETS:
        return TARGETS[name]
    for prefix, relative in _RELATIVES.items():
        if name.startswith(prefix) and len(name) == len(relative) and name[len(prefix) :].isdigit():
            return replace(TARGETS[relative], name=name, product=name)
    return None


def named(name: str) -> Target:
    target = lookup(name) if isinstance(name, str) else None
    if target is None:
        raise InvalidValueError(f"target is {name!r}; choose from {', '.join(TARGETS)}")
    return target


def architecture(index: int) -> str:
    """The architecture name of the GPU that PyTorch calls cuda:index."""
    import torch

    card = torch.cuda.get_device_properties(index)
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


@cache
def installed(index: int) -> Target | None:
    """The facts for the GPU that PyTorch calls cuda:index."""
    import torch

    card, target = torch.cuda.get_device_properties(index), lookup(architecture(index))
    if target is None:
        return None
    pairs = target.family.startswith("rdna")  # there, HIP counts the pairs of CUs that share a cache
    return replace(target, processors=card.multi_processor_count * (2 if pairs else 1), product=card.name)
