"""The device and the versions that a result belongs to."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

from tilewave import __version__


def describe(device: torch.device) -> dict[str, str | None]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"device": name, "tilewave": __version__, "torch": str(torch.__version__), "triton": _triton_version()}


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def _triton_version() -> str | None:
    try:
        import triton
    except Exception:  # absent or broken: either way no kernel of it ran
        return None
    return triton.__version__
