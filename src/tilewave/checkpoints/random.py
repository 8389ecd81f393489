"""Random weights in the true shapes of known models, for timing without a download."""

import re
import zlib
from collections.abc import Mapping

import torch

from tilewave.checkpoints.checkpoint import Checkpoint, TensorInfo
from tilewave.checkpoints.shapes import MODELS
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.errors import ModelError
from tilewave.formats.qtensor import QTensor, Stored, each_plane
from tilewave.formats.random import random_blocks
from tilewave.formats.table import FORMATS, Format

_MIXES = ("q4_k_m", "q5_k_m")
_TYPES = (*_MIXES, *(name for name, format in FORMATS.items() if format.fused), "fp8", "f16", "bf16")
# What llama-quantize takes instead, where a row is no multiple of 256.
_NARROW = {"q2_k": "iq4_nl", "q3_k": "iq4_nl", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class RandomCheckpoint(Checkpoint):
    """`random:MODEL:TYPE`. It has whichever tensors the architecture asks for."""

    def __init__(self, source: str) -> None:
        _, name, self._type, *rest = [*source.lower().split(":"), "q4_k_m"]
        if name not in MODELS or self._type not in _TYPES or len(rest) > 1:
            raise ModelError(
                f"{source!r} must be random:MODEL:TYPE, with one of {', '.join(MODELS)} and one of "
                f"{', '.join(_TYPES).upper()}"
            )
        self.description = f"{name} {self._type.upper()} (random weights)"
        self.settings_file = source
        self.settings = MODELS[name] | {"max_position_embeddings": 2**17}
        self.settings["dtype"] = "bfloat16" if self._type in ("bf16", "fp8") else "float16"
        self.fp8_activations = self._type == "fp8" if self._type.startswith(("fp8", "f8")) else None
        self.invents_prediction_block = "num_nextn_predict_layers" in self.settings
        self._asked: dict[str, TensorInfo] = {}

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        return self._asked

    def rename(self, names: Mapping[str, str]) -> None:
        """It has no names of its own."""

    def info(self, name: str, shape: list[int]) -> TensorInfo:
        return self._asked.setdefault(name, TensorInfo(shape, self._format(name, shape)))

    def read(self, name: str, device: torch.device) -> Stored:
        shape = self._asked[name].shape
        format, seed = self._format(name, shape), zlib.crc32(name.encode())
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith(("weight", "scale", "scalar"))), device=device)
        # Embeddings that outweigh what the layers add keep tokens distinct, so a router spreads them over its experts.
        gain = 300.0 if name.startswith("model.embed") and "num_local_experts" in self.settings else 1.0
        if format.fused:
            return random_blocks(shape, format.name, device, seed, gain)
        source = torch.Generator(device).manual_seed(seed)
        return torch.randn(shape, device=device, generator=source).mul_(gain * shape[-1] ** -0.5)

    def mapped(self, name: str) -> QTensor:
        """All its rows are one, so it takes no memory."""
        rows, columns = shape = self._asked[name].shape
        format = self._format(name, shape)
        row = random_blocks([1, columns], format.name if format.fused else "q8_0", torch.device("cpu"))
        return each_plane(row, lambda plane: plane.expand(rows, -1))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.description, None, [])

    def _format(self, name: str, shape: list[int]) -> Format:
        """A mix gives six bits to the output matrix, and to V and the down projection of about half the layers.

        In a mixture of experts MXFP4 is for those alone, as in llama-quantize. FP8 is for the layers alone.
        """
        chosen, layers = self._type.removesuffix("_m"), self.settings["num_hidden_layers"]
        if len(shape) == 1 or re.search(r"_bias$|conv1d|gate\.weight$", name):
            return FORMATS["f32"]
        if chosen == "fp8":
            is_kept = name.startswith(("model.embed", "lm_head")) or shape[-1] % FORMATS["f8_row"].block
            return FORMATS["bf16" if is_kept else "f8_row"]
        if chosen == "mxfp4" and "num_local_experts" in self.settings and ".experts." not in name:
            return FORMATS["q8_0"]
        wide = name.startswith("model.embed" if self.settings["tie_word_embeddings"] else "lm_head")
        if found := re.search(r"(\d+)\.[\w.]+\.(v|down)_proj", name):
            index = int(found[1])
            wide = index < layers // 8 or index >= 7 * layers // 8 or (index - layers // 8) % 3 == 2
        if wide and self._type in _MIXES:
            chosen = "q6_k"
        return FORMATS[_NARROW.get(chosen, "q4_0") if shape[-1] % FORMATS[chosen].block else chosen]
