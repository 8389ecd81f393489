"""How a model is loaded. The library, the commands and the server all fill in this one record."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.formats.table import Format
from tilewave.layers.cache import cache_format
from tilewave.runtime import arguments
from tilewave.runtime.arguments import integer
from tilewave.runtime.backends import check_backend

MAX_STEP_TOKENS = 2**16
MAX_SEQUENCES = 1024
MAX_DRAFT_TOKENS = 15

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """docs/models.md describes each."""

    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    activation_bits: int | None = None
    k_format: str | None = None
    v_format: str | None = None
    context: int | None = None
    backend: str | None = None
    mmap: bool | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = True
    step_tokens: int | None = None
    sequences: int = 256
    gpu_memory: int | str | None = None
    gpu_layers: int | None = None
    cpu_expert_layers: int | None = None
    tensor_split: Sequence[float] | None = None
    cache_ram: int | str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_size: int | str | None = None
    draft: str | os.PathLike[str] | None = "auto"
    draft_tokens: int | None = None
    mmproj: str | os.PathLike[str] | Literal[False] | None = None

    def __post_init__(self) -> None:
        check_backend(self.backend)
        self.cache_formats()
        if self.activation_bits not in (None, 8, 16):
            raise InvalidValueError(f"activation_bits is {self.activation_bits!r:.40}; it must be 8, 16 or None")
        limits = {"context": 2**62, "cache_tokens": 2**62, "step_tokens": MAX_STEP_TOKENS, "sequences": MAX_SEQUENCES}
        limits["draft_tokens"] = MAX_DRAFT_TOKENS
        if not isinstance(self.draft, str | os.PathLike | None):
            raise InvalidTypeError(
                f"draft is {type(self.draft).__name__}; it must be auto, mtp, ngram, a model or None"
            )
        if self.mmproj is not False and not isinstance(self.mmproj, str | os.PathLike | None):
            raise InvalidTypeError(f"mmproj is {type(self.mmproj).__name__}; it must be a file, False or None")
        for name, most in limits.items():
            if getattr(self, name) is not None or name == "sequences":
                object.__setattr__(self, name, integer(name, getattr(self, name), least=1, most=most))
        for name in ("gpu_layers", "cpu_expert_layers"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, integer(name, getattr(self, name), least=0))
        if self.tensor_split is not None:
            self._check_split()
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise InvalidTypeError(f"cache_dir is {type(self.cache_dir).__name__}; it must be a folder or None")
        for name in ("gpu_memory", "cache_ram", "cache_dir_size"):
            self.bytes_of(name)

    def _check_split(self) -> None:
        if not isinstance(self.tensor_split, list | tuple):
            raise InvalidTypeError(f"tensor_split is {self.tensor_split!r:.40}; it must be a list of each GPU's share")
        shares = tuple(arguments.number("tensor_split", share, least=0) for share in self.tensor_split)
        if not any(shares):
            raise InvalidValueError("tensor_split has no share above 0")
        if sum(map(bool, shares)) > 1 and (self.device or self.gpu_memory is not None or self.cpu_expert_layers):
            raise InvalidValueError(
                "tensor_split over several GPUs cannot go with device, gpu_memory or cpu_expert_layers"
            )
        object.__setattr__(self, "tensor_split", shares)

    @property
    def is_placed_by_hand(self) -> bool:
        return any(option is not None for option in (self.gpu_layers, self.cpu_expert_layers, self.tensor_split))

    def chosen_device(self) -> torch.device:
        if self.tensor_split and self.device is None and torch.cuda.is_available() and self.gpu_layers != 0:
            return arguments.device(f"cuda:{next(index for index, share in enumerate(self.tensor_split) if share)}")
        is_cpu = self.gpu_layers == 0 or (self.device is None and self.backend == "cpu")
        return arguments.device("cpu" if is_cpu else self.device)

    def cache_formats(self) -> tuple[Format | None, Format | None]:
        k = None if self.k_format is None else cache_format("k_format", self.k_format)
        return k, None if self.v_format is None else cache_format("v_format", self.v_format)

    def bytes_of(self, name: str) -> int | None:
        """A size, which may be text such as "12G". Its units are powers of 1024."""
        size = getattr(self, name)
        if not isinstance(size, str):
            return None if size is None else integer(name, size, least=0)
        if not (found := _SIZE.fullmatch(size)):
            raise InvalidValueError(
                f"{name} is {size!r:.40}; it must be a count of bytes, or a size such as 12G or 512M"
            )
        return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))
