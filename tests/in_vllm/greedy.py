"""Reads settings and prompts as JSON, runs vLLM's engine on them, and writes what it gave to a file."""

import json
import sys
from pathlib import Path

import vllm

if __name__ == "__main__":
    settings, prompts = json.load(sys.stdin)
    engine = vllm.LLM(
        attention_backend="TILEWAVE",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        block_size=16,
        max_num_seqs=4,
        max_num_batched_tokens=32,  # so that prompts are cut into chunks
        kv_cache_memory_bytes=2**26,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        worker_extension_cls="cpu_plugin.Worker",
        **settings,
    )
    rules = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], rules, use_tqdm=False)
    report = {
        "tokens": [list(result.outputs[0].token_ids) for result in results],
        "cached": max(result.num_cached_tokens for result in results),
        "classes": engine.collective_rpc("attention_classes"),
    }
    Path(sys.argv[1]).write_text(json.dumps(report))
