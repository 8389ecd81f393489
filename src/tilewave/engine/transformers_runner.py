"""An architecture that the decoder lacks, run by transformers' own code with tilewave's attention."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from tilewave.adapters.transformers import register
from tilewave.checkpoints.safetensors import SafetensorsCheckpoint
from tilewave.checkpoints.weights import check_unused
from tilewave.engine.limits import Limits
from tilewave.engine.request import Chunk, Request
from tilewave.engine.runner import Logits, sequence_table
from tilewave.errors import FallbackWarning, InvalidValueError, ModelError, TilewaveError
from tilewave.layers.config import MAX_LAYERS
from tilewave.models import SAFETENSORS
from tilewave.ops.attention import attention
from tilewave.runtime.dispatch import explain
from tilewave.runtime.memory import allocating
from tilewave.runtime.preference import Preference

_OWN = ", ".join(SAFETENSORS)


class TransformersRunner:
    """Only code that ships with transformers runs, never a model's own.

    Each request has a KV cache of transformers' own, so a step's requests take turns, and a prompt must come whole.
    """

    def __init__(
        self,
        checkpoint: SafetensorsCheckpoint,
        device: torch.device,
        dtype: torch.dtype,
        context: int | None,
        sequences: int,
        backend: str | None,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.preference = Preference(backend)
        self.runs_ahead = False
        self.warm_up_seconds = 0.0
        self.sampled = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._caches: WeakKeyDictionary[Request, Any] = WeakKeyDictionary()
        kind = checkpoint.settings.get("model_type")
        try:
            self._model = _load(checkpoint, kind, device, dtype, register(backend))
        except TilewaveError:
            raise
        except Exception as error:  # each architecture checks its config and weights in its own way
            cause = " ".join(str(error).split())[:300]
            raise ModelError(f"transformers cannot load {checkpoint.description}: {cause}") from None
        self._text = self._model.config.get_text_config()
        self.vocabulary: int = self._model.get_input_embeddings().num_embeddings
        trained: int = getattr(self._text, "max_position_embeddings", None) or 2048
        if context and context > trained:  # where a table of positions would end
            raise InvalidValueError(f"context is {context}; this model takes at most {trained}")
        self.limits = Limits(context or trained, step_tokens=(context or trained) * sequences, sequences=sequences)
        self.table = sequence_table(self.limits, device)
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # transformers renamed it
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        if self._forward([0], None)[1] is None:
            raise ModelError(f"{checkpoint.description} keeps no cache, so it cannot generate; is it an encoder?")
        route = f"the decoder lacks {kind!r}, so this model runs in transformers, with tilewave's attention"
        warnings.warn(route, FallbackWarning, stacklevel=3)

    def cache_manager(self, prefix_cache: bool, files: object) -> None:
        return None

    def run(self, chunks: Sequence[Chunk], propose: Callable[[], None]) -> Logits:
        last, kept = [], {}
        for index, (request, start, end, *_) in enumerate(chunks):
            cache = self._caches.pop(request, None)
            logits, self._caches[request] = self._forward(
                request.tokens[start:end], cache if start else None, request.keep_logits
            )
            last.append(logits[-1])
            if request.keep_logits:
                kept[index] = logits
        return Logits(torch.stack(last), kept)

    def advance(self) -> Tensor:
        """It takes no drafts, and its next step reads the tokens from the requests."""
        return torch.ones_like(self.sampled)

    @torch.no_grad()
    def _forward(self, tokens: Sequence[int], cache: Any, keep_logits: bool = False) -> tuple[Tensor, Any]:
        """The logits of some new tokens, or at least of the last, and the KV cache that then holds them."""
        ids = torch.tensor([tokens], device=self.device)
        result = self._model(
            ids, use_cache=True, **{self._cache_name: cache}, **({} if keep_logits else self._last_only)
        )
        return result.logits[0, None if keep_logits else -1 :].float(), result.get(self._cache_name)

    def attention_backend(self) -> str:
        text = self._text
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        q = torch.empty(1, 1, 1, size + -size % 8, dtype=self.dtype, device=self.device)
        return explain(attention, q, q, q, backend=self.preference.backend).backend


def _load(
    checkpoint: SafetensorsCheckpoint, kind: Any, device: torch.device, dtype: torch.dtype, implementation: str
) -> Any:
    known = transformers.CONFIG_MAPPING[kind] if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING else None
    maker = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(known, None) if known else None
    # Such a module has no attention at all, or computes its own.
    if maker is None or not hasattr(inspect.getmodule(maker), "ALL_ATTENTION_FUNCTIONS"):
        raise ModelError(
            f"the architecture is {kind!r:.60}; tilewave runs {_OWN}, and the causal language models of "
            f"transformers {transformers.__version__} that let it replace their attention"
        )
    if checkpoint.settings.get("quantization_config"):
        raise ModelError(f"the weights are quantized, which tilewave reads only for {_OWN}")
    if "transformers_weights" in checkpoint.settings:  # which could name a pickle
        raise ModelError("config.json names its own weight file; tilewave reads only model.safetensors and its shards")
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False, local_files_only=True)
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
        raise ModelError(f"config.json: num_hidden_layers must be at most {MAX_LAYERS}")
    size = dtype.itemsize * sum(prod(info.shape) for info in checkpoint.tensors.values())
    with allocating("the model", size, device, "use a smaller model, a 16-bit dtype or another device"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation=implementation,
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # which transformers would fill with random values
            raise ModelError(f"the weights of {checkpoint.description} lack {min(report['missing_keys'])}")
        check_unused(checkpoint.description, sorted(report["unexpected_keys"]), model.state_dict())
        return model.to(device)
