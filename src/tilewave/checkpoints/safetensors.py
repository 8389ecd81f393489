"""A safetensors checkpoint, on disk or on Hugging Face.

Only JSON, text and safetensors files are fetched or opened, so no code or pickle of a model ever runs.
"""

import re
import warnings
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open

from tilewave.checkpoints import pooling as poolings
from tilewave.checkpoints import quantized
from tilewave.checkpoints.checkpoint import Checkpoint, TensorInfo
from tilewave.checkpoints.hub import Repository
from tilewave.checkpoints.json_files import read_object, read_preprocessing
from tilewave.checkpoints.quantized.stored import Files, Weight
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.errors import FallbackWarning, ModelError
from tilewave.formats.qtensor import QTensor, Stored, over_blocks
from tilewave.formats.table import named

_DESCRIPTIONS = ["config.json", "generation_config.json", "model.safetensors.index.json", *poolings.FILES]
_TOKENIZER = ["tokenizer*.json", "tokenizer.model", "*_tokens*.json", "vocab.json", "merges.txt", "*.jinja"]
_TOKENIZER += ["tekken.json", "chat_template.json", "*processor_config.json"]
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_ADAPTER = "adapter_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_WEIGHT_TYPES = ("F16", "BF16", "F32")
_TEXT_PART = re.compile(r"^(?:model\.)?(?:language|text)_model\.(?:model\.|(?=lm_head))?")
_VISION = re.compile(r"(?:model\.)?(?:visual|vision_(?:tower|model)|multi_modal_projector|embed_vision|connector)\.")
_OTHER_PARTS = re.compile(
    r"(?:model\.)?(?:visual|(?:vision|audio)_(?:tower|model|embedder|adapter|projection)|connector|multi_modal_projector|embed_(?:vision|audio))\."
)


class SafetensorsCheckpoint(Checkpoint):
    settings_file = "config.json"

    def __init__(self, source: str, home: Path | Repository, mmap: bool = True) -> None:
        self._mmap = mmap
        self._repository = repository = home if isinstance(home, Repository) else None
        self.folder = home if isinstance(home, Path) else home.download(["config.json"], _DESCRIPTIONS)
        if (self.folder / _ADAPTER).exists() or (repository and _ADAPTER in repository.files):
            raise ModelError(
                f"{source} has an adapter ({_ADAPTER}), which tilewave does not apply; merge it into the weights, as "
                "PEFT's merge_and_unload does, or move it away to run the base model"
            )
        if not (self.folder / "config.json").exists():
            raise ModelError(f"{source} has no config.json and no GGUF file; name the folder or the file of one model")
        self.description = source
        self.settings = self.read_json("config.json")
        self._end_tokens = self.settings.get("eos_token_id")
        self._names: Mapping[str, str] = {}
        self._text_only = self._vision_only = False
        self._whole_settings = self.settings
        if quantization := self.settings.get("quantization_config"):
            quantized.check(quantization)
            self.fp8_activations = quantized.fp8_activations(quantization)
        self._quantization = quantization

    def keep_text_part(self, model_type: str) -> None:
        """From here on it is the language model of a multimodal checkpoint, without the parts for images and sound."""
        outer = dict(self.settings)
        text = outer.pop("text_config", None) or {}
        self.settings = outer | {key: value for key, value in text.items() if value is not None or key not in outer}
        if outer.get("tie_word_embeddings"):
            self.settings = {**self.settings, "tie_word_embeddings": True}
        self.settings = {**self.settings, "model_type": model_type}
        self._text_only = True
        self.rename(self._names)

    def vision_part(self) -> Self | None:
        if not isinstance(vision := self._whole_settings.get("vision_config"), dict):
            return None
        part, kind = copy(self), self._whole_settings.get("model_type")
        part.settings = {**self._whole_settings, **vision, "model_type": kind}
        part.assumed, part._text_only, part._vision_only = {}, False, True
        part.rename({})
        return part

    def preprocessing(self) -> Mapping[str, Any]:
        return read_preprocessing(self.folder)

    def pooling(self) -> poolings.Pooling | str:
        return poolings.in_folder(self.folder, self.settings)

    @property
    def lacks_head(self) -> bool:
        if (pooling := self.pooling()) == poolings.UNDECLARED or "lm_head.weight" in self.tensors:
            return False
        if isinstance(pooling, str) and not self.get("tie_word_embeddings"):
            raise ModelError(f"{self.description} has no lm_head for text, and gives no embeddings: {pooling}")
        return not self.get("tie_word_embeddings")

    @cached_property
    def shards(self) -> list[str]:
        index = self.read_json("model.safetensors.index.json", required=False).get("weight_map")
        names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(f"the weight index lists {name!r}, which is no safetensors file in the model's folder")
        return names

    def files(self) -> Iterable[Path]:
        return [
            *(self.folder / name for name in (*self.shards, "config.json")),
            *self.folder.glob("*processor_config.json"),
        ]

    def rename(self, names: Mapping[str, str]) -> None:
        self._names = names
        for derived in ("_stored_names", "tensors"):
            vars(self).pop(derived, None)

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        return read_object(self.folder / name, required=required)

    @cached_property
    def _homes(self) -> dict[str, Any]:
        """Fetch and open the weights. Returns each tensor's file."""
        if self._repository:
            self.folder = self._repository.download(self.shards, [*_DESCRIPTIONS, *_TOKENIZER])
        homes: dict[str, Any] = {}
        for path in (self.folder / name for name in self.shards):
            if not path.is_file():
                raise ModelError(
                    f"{path} is missing; tilewave reads safetensors weights, and never pickles such as .bin"
                )
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{path} is damaged or cut short: {error}") from None
            if repeated := homes.keys() & file.keys():
                raise ModelError(f"{min(repeated)} stands in {path} and in another shard")
            homes |= dict.fromkeys(file.keys(), file)
        return homes

    @cached_property
    def _files(self) -> Files:
        return Files(self._homes, mmap=self._mmap)

    @cached_property
    def _quantized(self) -> dict[str, Weight]:
        with self.reading_settings():
            weights = {weight.name: weight for weight in quantized.weights(self._files, self._quantization)}
        if reasons := dict.fromkeys(weight.unpacked_for for weight in weights.values() if weight.unpacked_for):
            message = f"weights with {' or '.join(reasons)} are unpacked, and take as much memory as unquantized ones"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        return weights

    @property
    def has_weight_scales(self) -> bool:  # type: ignore[override]
        return bool(self._quantization) and any(weight.scale for weight in self._quantized.values())

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """A quantized weight is several tensors, and goes by the name that it would have unquantized."""
        names: dict[str, str] = {}
        is_bare = "embed_tokens.weight" in self._homes and self.pooling() != poolings.UNDECLARED
        parts = {part for weight in self._quantized.values() for part in weight.parts}
        for stored in (*(name for name in self._homes if name not in parts), *self._quantized):
            if (self._text_only and _OTHER_PARTS.match(stored)) or (self._vision_only and not _VISION.match(stored)):
                continue
            if self._quantization and quantized.ACTIVATION_SCALES.search(stored):
                continue
            name = _TEXT_PART.sub("" if "lm_head" in stored else "model.", stored) if self._text_only else stored
            name = name.removeprefix("model.") if self._vision_only else name
            name = f"model.{name}" if is_bare and not name.startswith("lm_head") else name
            for old, new in self._names.items():
                edge = "^" if old.startswith("^") else "."
                name = f"{edge}{name}.".replace(f"{edge}{old.lstrip('^')}.", f"{edge}{new}.")[1:-1]
            if name in names:
                raise ModelError(f"{self.description} has two tensors for one weight: {names[name]} and {stored}")
            names[name] = stored
        return names

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        def info(stored: str) -> TensorInfo:
            if weight := self._quantized.get(stored):
                return TensorInfo(weight.shape, weight.format)
            kind = self._files.kind(stored)
            return TensorInfo(self._files.shape(stored), named(kind) if kind in _WEIGHT_TYPES else None)

        return {name: info(stored) for name, stored in self._stored_names.items()}

    def read(self, name: str, device: torch.device) -> Stored:
        stored = self._stored_names[name]
        return self._quantized[stored].read(device) if stored in self._quantized else self._files.read(stored, device)

    def mapped(self, name: str) -> QTensor:
        stored, (shape, format) = self._stored_names[name], self.tensors[name]
        if format is None or format.fused:
            raise ModelError(f"{name} must hold 16-bit floats, or FP8 with one scale for the whole table")
        return over_blocks(self._homes[stored].get_tensor(stored).view(torch.uint8), format, shape)

    def scale(self, name: str) -> torch.Tensor | None:
        weight = self._quantized.get(self._stored_names.get(name, ""))
        return weight.scale() if weight and weight.scale else None

    def input_order(self, name: str) -> torch.Tensor | None:
        weight = self._quantized.get(self._stored_names.get(name, ""))
        return weight.input_order() if weight and weight.input_order else None

    def tokenizer(self) -> Tokenizer:
        generation, build = self.read_json("generation_config.json", required=False), None
        if any((self.folder / name).exists() for name in _VOCABULARIES):
            processors_template = self.read_json("chat_template.json", required=False).get("chat_template")
            build = partial(_load_tokenizer, self.folder, processors_template)
        ends = [self._end_tokens, self.settings.get("eos_token_id"), generation.get("eos_token_id")]
        sampling = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            sampling["temperature"] = 0.0
        suppressed = generation.get("suppress_tokens")
        return Tokenizer(self.description, build, ends, sampling=sampling, suppressed_tokens=suppressed)


def _load_tokenizer(folder: Path, processors_template: Any) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    tokenizer.chat_template = tokenizer.chat_template or processors_template
    # Older releases take a byte-level vocabulary for SentencePiece's if it is called LlamaTokenizer.
    if tokenizer.encode("a b") == tokenizer.encode("ab") and "\u0120b" in tokenizer.get_vocab():
        raise ValueError(f"transformers {transformers.__version__} drops its spaces; upgrade transformers")
    return tokenizer
