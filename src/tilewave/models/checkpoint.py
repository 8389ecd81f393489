"""Finds a safetensors checkpoint, on disk or on Hugging Face, and reads it into a decoder.

Only JSON, text and safetensors files are fetched or opened, so no code or pickle of a model ever runs.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tilewave.errors import ModelError
from tilewave.models.config import Config
from tilewave.models.decoder import Decoder, Layer, Linear

MAX_JSON_BYTES = 2**26
_DESCRIPTIONS = ["config.json", "generation_config.json", "model.safetensors.index.json"]
_TOKENIZER = ["tokenizer*.json", "tokenizer.model", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"]
_WEIGHT_TYPES = ("F16", "BF16", "F32")


class Checkpoint:
    def __init__(self, source: str) -> None:
        self._repository = None if Path(source).expanduser().exists() else source
        self.folder = self._download(_DESCRIPTIONS) if self._repository else Path(source).expanduser()
        if not self.folder.is_dir():
            raise ModelError(f"{source} is a file; give the folder that holds config.json and the safetensors files")
        self._homes: dict[str, Any] = {}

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

    def open_weights(self) -> int:
        """Fetch the remaining files, read the weights' headers, and return the number of parameters."""
        index = self.read_json("model.safetensors.index.json", required=False).get("weight_map")
        names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(f"the weight index lists {name!r}, which is no safetensors file in the model's folder")
        if self._repository:
            self.folder = self._download([*_DESCRIPTIONS, *_TOKENIZER, *names])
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
        return sum(torch.Size(file.get_slice(name).get_shape()).numel() for name, file in self._homes.items())

    def decoder(
        self,
        config: Config,
        device: torch.device,
        dtype: torch.dtype,
        backend: str | None,
        advance: Callable[[int], Any],
    ) -> Decoder:
        """Move the weights to the device a tensor at a time. `advance` is told how many parameters each one has."""

        def read(parts: dict[str, int], suffix: str, *columns: int) -> Tensor:
            sources = [self._tensor(f"{name}.{suffix}", [rows, *columns]) for name, rows in parts.items()]
            joined = torch.empty((sum(parts.values()), *columns), dtype=dtype, device=device)
            for destination, source in zip(joined.split(list(parts.values())), sources, strict=True):
                advance(destination.copy_(source).numel())
            return joined

        def linear(parts: dict[str, int], columns: int) -> Linear:
            biased = any(f"{name}.bias" in self._homes for name in parts)
            return Linear(read(parts, "weight", columns), read(parts, "bias") if biased else None)

        width, q_rows, kv_rows = config.width, config.heads * config.head_size, config.kv_heads * config.head_size

        def layer(prefix: str) -> Layer:
            attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
            qkv = {f"{attention}.q_proj": q_rows, f"{attention}.k_proj": kv_rows, f"{attention}.v_proj": kv_rows}
            return Layer(
                attention_norm=read({f"{prefix}.input_layernorm": width}, "weight"),
                qkv=linear(qkv, width),
                q_norm=read({f"{attention}.q_norm": config.head_size}, "weight") if config.qk_norm else None,
                k_norm=read({f"{attention}.k_norm": config.head_size}, "weight") if config.qk_norm else None,
                output=linear({f"{attention}.o_proj": width}, q_rows),
                feed_forward_norm=read({f"{prefix}.post_attention_layernorm": width}, "weight"),
                gate_up=linear({f"{mlp}.gate_proj": config.hidden, f"{mlp}.up_proj": config.hidden}, width),
                down=linear({f"{mlp}.down_proj": width}, config.hidden),
            )

        embeddings = read({"model.embed_tokens": config.vocabulary}, "weight", width)
        layers = [layer(f"model.layers.{index}") for index in range(len(config.windows))]
        head = Linear(embeddings) if config.tied_embeddings else linear({"lm_head": config.vocabulary}, width)
        return Decoder(config, embeddings, layers, read({"model.norm": width}, "weight"), head, backend)

    def _tensor(self, name: str, shape: list[int]) -> Tensor:
        if name not in self._homes:
            raise ModelError(f"the weights in {self.folder} lack {name}")
        header = self._homes[name].get_slice(name)
        if header.get_shape() != shape or header.get_dtype() not in _WEIGHT_TYPES:
            raise ModelError(
                f"{name} is {header.get_dtype()} {header.get_shape()}; config.json needs {shape}, as F16, BF16 or F32"
            )
        return self._homes[name].get_tensor(name)

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        name = str(self._repository)
        try:
            return Path(snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise ModelError(f"{name!r} is not a folder, and Hugging Face did not serve it: {reason}") from None
