"""A GPU as plain data. Kernels are planned from these facts, never by asking the live device."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from tilewave.errors import InvalidValueError

Family = Literal["ampere", "geforce", "hopper", "blackwell", "rdna3", "rdna4", "cdna1", "cdna"]

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str  # "sm_90", "gfx1151"
    family: Family  # chips that share a tile table
    shared_bytes: int  # the most shared memory (LDS) that one program may have
    processors: int  # SMs or CUs: of the live card, or of a typical one
    product: str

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
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""
        return self.capability >= 90


TARGETS = {
    target.name: target
    for target in (
        Target("gfx1100", "rdna3", 64 * KIB, 96, "Radeon RX 7900"),
        Target("gfx1151", "rdna3", 64 * KIB, 40, "Strix Halo"),
        Target("gfx1201", "rdna4", 64 * KIB, 64, "Radeon RX 9070"),
        Target("gfx908", "cdna1", 64 * KIB, 120, "Instinct MI100"),
        Target("gfx90a", "cdna", 64 * KIB, 110, "Instinct MI250"),
        Target("gfx942", "cdna", 64 * KIB, 304, "Instinct MI300X"),
        Target("gfx950", "cdna", 160 * KIB, 256, "Instinct MI355X"),
        Target("sm_80", "ampere", 163 * KIB, 108, "A100"),
        Target("sm_86", "geforce", 99 * KIB, 82, "GeForce RTX 3090"),
        Target("sm_89", "geforce", 99 * KIB, 128, "GeForce RTX 4090"),
        Target("sm_90", "hopper", 227 * KIB, 132, "H100"),
        Target("sm_100", "blackwell", 227 * KIB, 148, "B200"),
        Target("sm_120", "geforce", 99 * KIB, 170, "GeForce RTX 5090"),
    )
}

# A chip that is not in the table takes the facts of its closest relative.
_RELATIVES = {
    "gfx11": "gfx1100",
    "gfx12": "gfx1201",
    "gfx94": "gfx942",
    "sm_8": "sm_86",
    "sm_10": "sm_100",
    "sm_11": "sm_100",
    "sm_12": "sm_120",
}


def lookup(name: str) -> Target | None:
    """The facts for an architecture, or None if it has no matrix unit that the kernels can use."""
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
    return target and replace(target, processors=card.multi_processor_count, product=card.name)
