"""What Linux knows of the hardware, whatever PyTorch makes of them. `root` is "/", or a copy of such a tree."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

_APUS = {"gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103"}  # and all of gfx115x


@dataclass(frozen=True)
class Card:
    vendor: str
    name: str  # NVIDIA's product name, or AMD's architecture
    usable: bool  # whether the driver's device files are there, and this user may open them
    device_files: tuple[str, ...]
    vram_bytes: int = 0
    gtt_bytes: int = 0  # the most system memory that the GPU may map
    system_bytes: int = 0  # only of an APU: the memory that it shares
    memory_module: str = "ttm"  # the kernel's module that limits GTT


def text(path: Path) -> str:
    """The start of a small file, or nothing."""
    try:
        with path.open(errors="replace") as file:
            return file.read(2**16)
    except OSError:
        return ""


def number(label: str, within: str) -> int:
    found = re.search(rf"^(?:#define )?{label}[ :=\t]*(\d{{1,20}})", within, re.MULTILINE)
    return int(found[1]) if found else 0


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", text(Path("/proc/cpuinfo")))
    return found[1] if found else platform.processor() or platform.machine()


def gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def cards(root: Path) -> list[Card]:
    return [*_nvidia(root), *_amd(root)]


def _usable(root: Path, files: tuple[str, ...]) -> bool:
    return all(os.access(root / file.lstrip("/"), os.R_OK | os.W_OK) for file in files)


def _nvidia(root: Path) -> list[Card]:
    files = ("/dev/nvidiactl",)
    reports = map(text, sorted(root.glob("proc/driver/nvidia/gpus/*/information")))
    names = [found[1].strip() for report in reports if (found := re.search("Model:(.*)", report))]
    names = names or ["NVIDIA GPU" for _ in root.glob("dev/nvidia[0-9]*")]  # a container may hide /proc/driver
    return [Card("NVIDIA", name, _usable(root, files), files) for name in names]


def _amd(root: Path) -> list[Card]:
    """From the kernel's own topology, which HSA_OVERRIDE_GFX_VERSION does not change."""
    found = []
    for properties in map(text, sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"))):
        if not (version := number("gfx_target_version", properties)):  # a CPU
            continue
        name = gfx_name(version // 10000, version // 100 % 100, version % 100)
        render = f"renderD{number('drm_render_minor', properties)}"
        files, sizes = ("/dev/kfd", f"/dev/dri/{render}"), root / "sys/class/drm" / render / "device"
        vram, gtt = (number("", text(sizes / f"mem_info_{pool}_total")) for pool in ("vram", "gtt"))
        is_apu = name in _APUS or name.startswith("gfx115")
        system = 1024 * number("MemTotal", text(root / "proc/meminfo")) if is_apu else 0
        module = "amdttm" if (root / "sys/module/amdttm").exists() else "ttm"  # amdgpu-dkms brings its own
        found.append(Card("AMD", name, _usable(root, files), files, vram, gtt, system, module))
    return found
