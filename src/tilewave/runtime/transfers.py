"""Copies between the host and a device that do not wait for the steps under way."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[object] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    host, is_gpu = torch.tensor(values, dtype=dtype, device="cpu"), device.type == "cuda"
    return (host.pin_memory() if is_gpu else host).to(device, non_blocking=is_gpu)


def download(tensor: Tensor) -> Tensor:
    """The copy holds the values once the stream has reached it."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
