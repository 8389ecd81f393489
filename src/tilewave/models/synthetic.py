"""Random weights in the true shapes of known models, for timing without a download."""

import re
import zlib

import torch

from tilewave.errors import ModelError
from tilewave.formats.qtensor import Stored
from tilewave.formats.random import random_blocks
from tilewave.formats.table import FORMATS, Format
from tilewave.models import config as configs
from tilewave.models.text import Tokenizer

_FIELDS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
_MODELS = {
    "llama-2-7b": ("llama", 32000, 4096, 11008, 32, 32, 32, False),
    "llama-3-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "qwen2-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2, True),
}
_MIXES = ("q4_k_m", "q5_k_m")
_TYPES = (*_MIXES, *(name for name, format in FORMATS.items() if format.fused), "f16", "bf16")
# What llama-quantize takes instead, where a row is no multiple of 256.
_NARROW = {"q2_k": "iq4_nl", "q3_k": "iq4_nl", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class RandomModel:
    """`random:MODEL:TYPE`."""

    def __init__(self, source: str) -> None:
        _, name, self._type, *rest = [*source.lower().split(":"), "q4_k_m"]
        if name not in _MODELS or self._type not in _TYPES or len(rest) > 1:
            raise ModelError(
                f"{source!r} must be random:MODEL:TYPE, with one of {', '.join(_MODELS)} and one of "
                f"{', '.join(_TYPES).upper()}"
            )
        self.description = f"{name} {self._type.upper()} (random weights)"
        sizes = dict(zip(_FIELDS, _MODELS[name], strict=True))
        self.config = configs.from_transformers(sizes | {"max_position_embeddings": 2**17})
        self._shapes = self._list_shapes(biased=sizes["model_type"] == "qwen2")

    def open(self) -> dict[str, tuple[list[int], Format]]:
        return {name: (shape, self._format(name)) for name, shape in self._shapes.items()}

    def read(self, name: str, device: torch.device) -> Stored:
        shape, format, seed = self._shapes[name], self._format(name), zlib.crc32(name.encode())
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")), device=device)
        if format.fused:
            return random_blocks((shape[0], shape[1]), format.name, device, seed)
        source = torch.Generator(device).manual_seed(seed)
        return torch.randn(shape, device=device, generator=source).mul_(shape[1] ** -0.5)

    def tokenizer(self) -> Tokenizer:
        def refuse() -> None:
            raise ModelError("there is none, so the model takes only token ids")

        return Tokenizer(self.description, refuse, [])

    def _list_shapes(self, biased: bool) -> dict[str, list[int]]:
        config = self.config
        width, hidden, kv_rows = config.width, config.hidden, config.kv_heads * config.head_size
        layer = {f"{name}_layernorm.weight": [width] for name in ("input", "post_attention")}
        for name, rows in (("q", width), ("k", kv_rows), ("v", kv_rows), ("o", width)):
            layer[f"self_attn.{name}_proj.weight"] = [rows, width]
            layer |= {f"self_attn.{name}_proj.bias": [rows]} if biased and name != "o" else {}
        layer |= {f"mlp.{name}_proj.weight": [hidden, width] for name in ("gate", "up")}
        layer["mlp.down_proj.weight"] = [width, hidden]
        shapes = {
            f"model.layers.{n}.{name}": shape for n in range(len(config.windows)) for name, shape in layer.items()
        }
        tables = ["model.embed_tokens"] + ([] if config.tied_embeddings else ["lm_head"])
        return (
            shapes | {f"{name}.weight": [config.vocabulary, width] for name in tables} | {"model.norm.weight": [width]}
        )

    def _format(self, name: str) -> Format:
        """A mix gives six bits to the output matrix, and to V and the down projection of about half the layers."""
        shape, chosen, layers = self._shapes[name], self._type.removesuffix("_m"), len(self.config.windows)
        if len(shape) == 1:
            return FORMATS["f32"]
        wide = name.startswith("model.embed" if self.config.tied_embeddings else "lm_head")
        if found := re.search(r"(\d+)\.\w+\.(v|down)_proj", name):
            index = int(found[1])
            wide = index < layers // 8 or index >= 7 * layers // 8 or (index - layers // 8) % 3 == 2
        if wide and self._type in _MIXES:
            chosen = "q6_k"
        return FORMATS[_NARROW.get(chosen, "q4_0") if shape[1] % FORMATS[chosen].block else chosen]
