"""vLLM's decoder attention, through `write_kv` and `paged_attention`.

vLLM refuses at its start whatever is not declared here. No lengths are read on the host, so any step can be a graph.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from tilewave.adapters.vllm import NAME
from tilewave.errors import UnsupportedError
from tilewave.ops.attention import paged_attention
from tilewave.ops.attention.problem import MAX_HEAD_SIZE
from tilewave.ops.cache import write_kv
from tilewave.runtime.tensor_spec import FLOATS, FP8


@dataclass
class Metadata:
    """vLLM keeps these tensors in place between the replays of a graph, and may ask for a dataclass's fields."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor


class TilewaveBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        common = common_attn_metadata
        if common.causal is not True:
            raise UnsupportedError("tilewave's back end for vLLM has only causal attention")
        return Metadata(
            num_actual_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
        )


class TilewaveImpl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.sinks = sinks
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self._softcap = logits_soft_cap or 0.0
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._is_fp8 = kv_cache_dtype.startswith("fp8")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        count = min(len(slot_mapping), len(key))
        write_kv(key[:count], value[:count], *self._caches(kv_cache), slot_mapping[:count], **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("tilewave's back end for vLLM does not quantize its output")
        if self._slopes is not None:  # the first call comes before any capture
            self._slopes = self._slopes.to(query.device)
        if (step := attn_metadata) is None:  # vLLM is measuring its memory
            return output.zero_()
        paged_attention(
            query[: step.num_actual_tokens],
            *self._caches(kv_cache),
            step.block_table,
            step.seq_lens,
            step.query_start_loc,
            max_q_len=step.max_query_len,
            scale=self.scale,
            window=self.sliding_window,
            softcap=self._softcap,
            alibi_slopes=self._slopes,
            sinks=self.sinks,
            out=output[: step.num_actual_tokens],
            **self._scales(layer),
        )
        return output

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """[pages, heads, page size, K and V side by side] as two of [pages, page size, heads, channels]."""
        both = (kv_cache.view(FP8) if self._is_fp8 else kv_cache).transpose(1, 2)
        return both[..., : self.head_size], both[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Any]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self._is_fp8 else {}


class TilewaveBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = list(FLOATS)
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[TilewaveImpl]:
        return TilewaveImpl

    @staticmethod
    def get_builder_cls() -> type[TilewaveBuilder]:
        return TilewaveBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
