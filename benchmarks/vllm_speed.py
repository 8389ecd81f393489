"""Times vLLM's engine with one attention back end, on a small Llama with random weights."""

import argparse
import os
import random
import tempfile
import time

import torch
import transformers
import vllm

LOADS = [(1, 128, 256), (1, 8192, 256), (64, 1024, 256), (32, 8192, 128), (8, 8192, 1)]  # requests x (in + out)
MODES = {"graphs": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, "default": {}}
CONFIG = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    hidden_size=2048,
    intermediate_size=4096,
    num_hidden_layers=8,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=16384,
)


def randomize(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that attention would change no token."""
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 1:
            torch.nn.init.ones_(weight)
        else:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)


def start(backend: str, mode: str) -> vllm.LLM:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that `randomize` can reach the model
    folder = tempfile.mkdtemp()
    CONFIG.save_pretrained(folder)
    engine = vllm.LLM(
        folder,
        attention_backend=backend,
        compilation_config=MODES[mode] | {"cudagraph_capture_sizes": [2**power for power in range(7)]},
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        block_size=16,
        max_model_len=8448,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=10 * 2**30,
        gpu_memory_utilization=0.15,
        kernel_config={"enable_flashinfer_autotune": False},
    )
    engine.apply_model(randomize)
    return engine


def generate(engine: vllm.LLM, lengths: list[int], tokens: int, logprobs: int | None = None) -> list:
    source = random.Random(0)
    prompts = [{"prompt_token_ids": source.choices(range(CONFIG.vocab_size), k=length)} for length in lengths]
    rules = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=logprobs)
    return [result.outputs[0] for result in engine.generate(prompts, rules, use_tqdm=False)]


def rate(engine: vllm.LLM, requests: int, length: int, tokens: int) -> float:
    """The better of two runs, in generated tokens a second, or in prompt tokens where a reply is one token."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        generate(engine, [length] * requests, tokens)
        seconds.append(time.perf_counter() - started)
    return requests * (length if tokens == 1 else tokens) / min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", help="such as TILEWAVE or TRITON_ATTN")
    parser.add_argument("mode", choices=MODES, help="graphs leaves out torch.compile")
    engine = start(**vars(parser.parse_args()))
    for reply in generate(engine, [1, 17, 300, 8000], 8, logprobs=0):
        print(f"Tokens {list(reply.token_ids)}, log probability {reply.cumulative_logprob:.2f}")
    for requests, length, tokens in LOADS:
        print(f"{requests} x ({length} + {tokens}): {rate(engine, requests, length, tokens):.0f} tokens/s")
