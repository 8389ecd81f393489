"""Finds a safetensors checkpoint, on disk or on Hugging Face.

Only JSON, text and safetensors files are fetched or opened, so no code or pickle of a model ever runs.
"""

import json
import os
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tilewave.errors import ModelError
from tilewave.formats.table import Format, named
from tilewave.models.config import Config, from_transformers
from tilewave.models.text import Tokenizer

MAX_JSON_BYTES = 2**26
_DESCRIPTIONS = ["config.json", "generation_config.json", "model.safetensors.index.json"]
_TOKENIZER = ["tokenizer*.json", "tokenizer.model", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"]
_WEIGHT_TYPES = ("F16", "BF16", "F32")


class Checkpoint:
    def __init__(self, source: str) -> None:
        self._repository = None if os.path.isdir(Path(source).expanduser()) else source  # noqa: PTH112
        self.folder = download(source, _DESCRIPTIONS) if self._repository else Path(source).expanduser()
        if not (self.folder / "config.json").exists():
            hint = f"{source}:Q4_K_M or the like" if self._repository else "the file itself"
            raise ModelError(f"{source} has no config.json; for a GGUF model, give {hint}")
        self.description, self.settings = source, self.read_json("config.json")
        if self.settings.get("quantization_config"):
            raise ModelError("the weights are quantized; tilewave reads float16, bfloat16 and float32 weights")
        self._homes: dict[str, Any] = {}

    @cached_property
    def config(self) -> Config:
        return from_transformers(self.settings)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.folder / name
        if not required and not path.exists():
            return {}
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise ValueError(f"it is larger than {MAX_JSON_BYTES} bytes")
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return values

    def _headers(self) -> dict[str, Any]:
        """Fetch and open the weights."""
        index = self.read_json("model.safetensors.index.json", required=False).get("weight_map")
        names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(f"the weight index lists {name!r}, which is no safetensors file in the model's folder")
        if self._repository:
            self.folder = download(self._repository, [*_DESCRIPTIONS, *_TOKENIZER, *names])
        for path in (self.folder / name for name in names):
            if not path.is_file():
                raise ModelError(
                    f"{path} is missing; tilewave reads safetensors weights, and never pickles such as .bin"
                )
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is damaged or cut short: {error}") from None
            self._homes |= dict.fromkeys(file.keys(), file)
        return {name: file.get_slice(name) for name, file in self._homes.items()}

    def parameters(self) -> int:
        return sum(prod(header.get_shape()) for header in self._headers().values())

    def open(self) -> dict[str, tuple[list[int], Format]]:
        headers = self._headers()
        for name, header in headers.items():
            if header.get_dtype() not in _WEIGHT_TYPES and name.endswith((".weight", ".bias")):
                raise ModelError(f"{name} has type {header.get_dtype()}; it must be F16, BF16 or F32")
        return {
            name: (h.get_shape(), named(h.get_dtype())) for name, h in headers.items() if h.get_dtype() in _WEIGHT_TYPES
        }

    def read(self, name: str, device: torch.device) -> Tensor:
        return self._homes[name].get_tensor(name).to(device, copy=True)  # no longer a view of the mapped file

    def tokenizer(self) -> Tokenizer:
        declared = (self.settings, self.read_json("generation_config.json", required=False))
        return Tokenizer(self.description, self._load_tokenizer, [values.get("eos_token_id") for values in declared])

    def _load_tokenizer(self) -> Any:
        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise ModelError("there is no tokenizer.json, so the model takes only token ids")
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False, local_files_only=True)


def download(repository: str, patterns: list[str], ignored: list[str] | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise ModelError(f"{repository!r} is not a folder, and Hugging Face did not serve it: {reason}") from None
