"""llama-bench's names for fields, columns and tests."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1  # of the fields that `tilewave bench` adds to these

# In the order of its csv and json.
FIELDS = (
    *("build_commit", "build_number", "cpu_info", "gpu_info", "backends", "model_filename", "model_type"),
    *("model_size", "model_n_params", "n_batch", "n_ubatch", "n_threads", "cpu_mask", "cpu_strict", "poll", "type_k"),
    *("type_v", "n_gpu_layers", "n_cpu_moe", "split_mode", "main_gpu", "no_kv_offload", "flash_attn", "devices"),
    *("tensor_split", "tensor_buft_overrides", "use_mmap", "use_direct_io", "embeddings", "no_op_offload", "no_host"),
    *("fit_target", "fit_min_ctx", "n_prompt", "n_gen", "n_depth", "test_time", "avg_ns", "stddev_ns", "avg_ts"),
    "stddev_ts",
)

# The columns of its Markdown table that hold a setting, with their fields.
COLUMNS = {
    **{"ngl": "n_gpu_layers", "n_cpu_moe": "n_cpu_moe", "threads": "n_threads"},
    **{"n_batch": "n_batch", "n_ubatch": "n_ubatch"},
    **{"type_k": "type_k", "type_v": "type_v", "sm": "split_mode", "nkvo": "no_kv_offload", "fa": "flash_attn"},
    **{"dev": "devices", "ts": "tensor_split", "ot": "tensor_buft_overrides", "mmap": "use_mmap"},
    **{"dio": "use_direct_io", "embd": "embeddings", "nopo": "no_op_offload", "noh": "no_host"},
}

# Newer builds have these in place of `use_mmap` and `use_direct_io`, and choose flash attention by themselves.
NEWER_COLUMNS = {"lm": "load_mode", "lazy_mode": "lazy_mode", "rpk": "repack"}
NEWER_DEFAULTS = {"fa": "auto", "lm": "auto", "lazy_mode": "auto", "rpk": "1"}
LAST_OLDER_BUILD = 9222  # that is known to lack them

# Its table has no column for a setting that keeps this value.
DEFAULTS = {"flash_attn": False, "use_mmap": True, "type_k": "f16", "type_v": "f16", "n_batch": 2048, "n_ubatch": 512}


def test_name(row: Mapping[str, Any]) -> str:
    """Such as pp512, tg128 @ d4096 or pp512+tg128."""
    parts = [f"{name}{row[field]}" for name, field in (("pp", "n_prompt"), ("tg", "n_gen")) if row[field]]
    return "+".join(parts) + (f" @ d{row['n_depth']}" if row["n_depth"] else "")
