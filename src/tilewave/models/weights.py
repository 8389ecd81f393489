"""Builds a decoder from any source of weights, a tensor at a time."""

import warnings
from collections.abc import Callable
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from tilewave.errors import FallbackWarning, ModelError
from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.qtensor import QTensor, Stored, format_of, joined, values_of
from tilewave.formats.table import Format
from tilewave.models.config import Config
from tilewave.models.decoder import Decoder, Layer, Linear
from tilewave.models.text import Tokenizer


class Source(Protocol):
    """A model's files. Its tensors go by transformers' names."""

    description: str

    @property
    def config(self) -> Config: ...

    def open(self) -> dict[str, tuple[list[int], Format]]:
        """Fetch what is missing, and list each tensor's shape and format."""

    def read(self, name: str, device: torch.device) -> Stored: ...

    def tokenizer(self) -> Tokenizer: ...


class Assembly:
    """Checks a source against its config before anything is allocated, and then loads it."""

    def __init__(self, source: Source) -> None:
        self._source, self.tensors = source, source.open()
        self._wanted: set[str] = set()
        self._build(self._expect, lambda parts: parts, None)

    def size(self, dtype: torch.dtype, packed: bool) -> int:
        """The bytes that the loaded weights take."""
        return sum(
            count // format.block * format.size if packed and format.fused else count * dtype.itemsize
            for count, format in self._counts()
        )

    @property
    def parameters(self) -> int:
        return sum(count for count, _ in self._counts())

    @property
    def stored_bytes(self) -> int:
        return sum(count // format.block * format.size for count, format in self._counts())

    @property
    def unused(self) -> list[str]:
        return sorted(self.tensors.keys() - self._wanted)

    def load(
        self, device: torch.device, dtype: torch.dtype, packed: bool, backend: str | None, advance: Callable[[int], Any]
    ) -> Decoder:
        """Weights in a fused format stay so if `packed`. `advance` is told how many parameters each tensor has."""
        slow = sorted({format.name for _, format in self._counts() if not format.fused} - FLOAT_TYPES.keys())
        if slow:
            message = f"{', '.join(slow)} has no fused kernel: those weights are unpacked to {dtype.itemsize * 8} bits"
            warnings.warn(message, FallbackWarning, stacklevel=4)

        def read(name: str, shape: list[int]) -> Stored:
            tensor = self._source.read(name, device)
            advance(tensor.shape.numel())
            if isinstance(tensor, QTensor) and packed and len(shape) == 2 and format_of(tensor).fused:
                return tensor
            return values_of(tensor, dtype).to(device)

        def join(parts: list[Any]) -> Any:
            if len(parts) > 1 and isinstance(parts[0], QTensor):
                return joined(parts)
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        return self._build(read, join, backend)

    def _counts(self) -> list[tuple[int, Format]]:
        return [(torch.Size(self.tensors[name][0]).numel(), self.tensors[name][1]) for name in self._wanted]

    def _expect(self, name: str, shape: list[int]) -> None:
        if name not in self.tensors:
            raise ModelError(f"the weights of {self._source.description} lack {name}")
        if self.tensors[name][0] != shape:
            raise ModelError(f"{name} has shape {self.tensors[name][0]}; the model's configuration needs {shape}")
        self._wanted.add(name)

    def _build(
        self, read: Callable[[str, list[int]], Any], join: Callable[[list[Any]], Any], backend: str | None
    ) -> Decoder:
        config = self._source.config
        width, q_rows, kv_rows = config.width, config.heads * config.head_size, config.kv_heads * config.head_size

        def linear(parts: dict[str, int], columns: int) -> Linear:
            weights: list[Any] = [read(f"{name}.weight", [rows, columns]) for name, rows in parts.items()]
            if any(isinstance(weight, Tensor) for weight in weights):  # a product takes only one kind
                dtype = next(weight.dtype for weight in weights if isinstance(weight, Tensor))
                weights = [values_of(weight, dtype) for weight in weights]
            runs = groupby(weights, lambda weight: getattr(weight, "format", None))
            biased = any(f"{name}.bias" in self.tensors for name in parts)
            bias = join([read(f"{name}.bias", [rows]) for name, rows in parts.items()]) if biased else None
            return Linear([join(list(run)) for _, run in runs], bias)

        def layer(prefix: str) -> Layer:
            attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
            qkv = {f"{attention}.q_proj": q_rows, f"{attention}.k_proj": kv_rows, f"{attention}.v_proj": kv_rows}
            return Layer(
                attention_norm=read(f"{prefix}.input_layernorm.weight", [width]),
                qkv=linear(qkv, width),
                q_norm=read(f"{attention}.q_norm.weight", [config.head_size]) if config.qk_norm else None,
                k_norm=read(f"{attention}.k_norm.weight", [config.head_size]) if config.qk_norm else None,
                output=linear({f"{attention}.o_proj": width}, q_rows),
                feed_forward_norm=read(f"{prefix}.post_attention_layernorm.weight", [width]),
                gate_up=linear({f"{mlp}.gate_proj": config.hidden, f"{mlp}.up_proj": config.hidden}, width),
                down=linear({f"{mlp}.down_proj": width}, config.hidden),
            )

        embeddings = read("model.embed_tokens.weight", [config.vocabulary, width])
        layers = [layer(f"model.layers.{index}") for index in range(len(config.windows))]
        head = Linear([embeddings]) if config.tied_embeddings else linear({"lm_head": config.vocabulary}, width)
        return Decoder(config, embeddings, layers, read("model.norm.weight", [width]), head, backend)
