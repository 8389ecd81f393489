"""An architecture that the decoder lacks, run by transformers' own code with tilewave's attention."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from tilewave.adapters.transformers import register
from tilewave.errors import FallbackWarning, ModelError, TilewaveError
from tilewave.models.checkpoint import Checkpoint
from tilewave.models.config import ARCHITECTURES, MAX_LAYERS
from tilewave.models.memory import allocating
from tilewave.ops.attention import attention
from tilewave.runtime.dispatch import explain

_OWN = ", ".join(ARCHITECTURES)


class Foreign:
    """Only code that ships with transformers runs, never a model's own."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, backend: str | None) -> None:
        self.device, self.dtype, self._backend = device, dtype, backend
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
        self.trained_context: int = getattr(self._text, "max_position_embeddings", None) or 2048
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # transformers renamed it
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        if self.advance([0], None)[1] is None:
            raise ModelError(f"{checkpoint.description} keeps no cache, so it cannot generate; is it an encoder?")
        route = f"the decoder lacks {kind!r}, so this model runs in transformers, with tilewave's attention"
        warnings.warn(route, FallbackWarning, stacklevel=4)

    @torch.no_grad()
    def logits(self, tokens: list[int]) -> Tensor:
        return self._model(torch.tensor([tokens], device=self.device), use_cache=False).logits[0].float()

    @torch.no_grad()
    def advance(self, tokens: Sequence[int], cache: Any) -> tuple[Tensor, Any]:
        """The logits after the last of some new tokens, and the cache that then holds them."""
        ids = torch.tensor([tokens], device=self.device)
        result = self._model(ids, use_cache=True, **{self._cache_name: cache}, **self._last_only)
        return result.logits[0, -1].float(), result.get(self._cache_name)

    def backend(self) -> str:
        text = self._text
        size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        q = torch.empty(1, 1, 1, size + -size % 8, dtype=self.dtype, device=self.device)
        return explain(attention, q, q, q, backend=self._backend).backend

    def engine(self, limits: list[int], idle: Any) -> "Sequences":
        return Sequences(self, limits)


class Sequences:
    """The engine for a foreign model. Each sequence has its own cache, and they take turns."""

    def __init__(self, network: Foreign, limits: list[int]) -> None:
        self._network, self.backend = network, network.backend
        self._caches: list[Any] = [None] * len(limits)
        self.tokens: list[list[int]] = [[] for _ in limits]

    def warm_up(self, prompts: Sequence[Sequence[int]]) -> None:
        """Nothing is left to do: the trial pass at loading compiled the kernels."""

    def last_logits(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        rows = {}
        for number, prompt in enumerate(prompts):
            if prompt:
                rows[number], self._caches[number] = self._network.advance(prompt, self._caches[number])
                self.tokens[number] += prompt
        spare = next(iter(rows.values()))  # for a sequence that has ended, whose row is not read
        return torch.stack([rows.get(number, spare) for number in range(len(prompts))])

    def decode(self, tokens: Sequence[int | None]) -> Tensor:
        return self.last_logits([[] if token is None else [token] for token in tokens])


def _load(checkpoint: Checkpoint, kind: Any, device: torch.device, dtype: torch.dtype, implementation: str) -> Any:
    known = transformers.CONFIG_MAPPING[kind] if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING else None
    maker = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(known, None) if known else None
    # Such a module has no attention at all, or computes its own.
    if maker is None or not hasattr(inspect.getmodule(maker), "ALL_ATTENTION_FUNCTIONS"):
        raise ModelError(
            f"the architecture is {kind!r:.60}; tilewave runs {_OWN}, and the causal language models of "
            f"transformers {transformers.__version__} that let it replace their attention"
        )
    if "transformers_weights" in checkpoint.settings:  # which could name a pickle
        raise ModelError("config.json names its own weight file; tilewave reads only model.safetensors and its shards")
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False, local_files_only=True)
    if getattr(config.get_text_config(), "num_hidden_layers", 0) > MAX_LAYERS:
        raise ModelError(f"config.json: num_hidden_layers must be at most {MAX_LAYERS}")
    size = dtype.itemsize * checkpoint.parameters()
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
        return model.to(device)
