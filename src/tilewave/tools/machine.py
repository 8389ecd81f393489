"""The device and the versions that a result belongs to."""

import torch

from tilewave import __version__
from tilewave.tools.doctor.system import processor


def describe(device: torch.device) -> dict[str, str | None]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    return {"device": name, "tilewave": __version__, "torch": str(torch.__version__), "triton": _triton_version()}


def _triton_version() -> str | None:
    try:
        import triton
    except Exception:  # absent or broken: either way no kernel of it ran
        return None
    return triton.__version__
