"""Times a padded batch in transformers with `sdpa` and with tilewave, on Llama 3 8B's shapes with random weights."""

import statistics
import time

import torch
import transformers

import tilewave as tw

LENGTHS, STEPS = (8192, 7168, 6144, 4096), 12
CONFIG = transformers.LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=16384
)


def build() -> transformers.PreTrainedModel:
    tw.register_transformers()
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()


@torch.inference_mode()
def run(model: transformers.PreTrainedModel) -> tuple[float, float, float]:
    """The seconds of the prompts, the peak memory in GB, and the milliseconds of the median step after them."""
    width, device = max(LENGTHS), model.device
    tokens = torch.randint(CONFIG.vocab_size, (len(LENGTHS), width), device=device)
    mask = torch.arange(width + STEPS, device=device) >= width - torch.tensor(LENGTHS, device=device)[:, None]
    cache, seconds = None, []
    torch.cuda.reset_peak_memory_stats()
    for step in range(1 + STEPS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        result = model(tokens, attention_mask=mask[:, : width + step], past_key_values=cache, logits_to_keep=1)
        tokens, cache = result.logits.argmax(-1), result.past_key_values
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[0], torch.cuda.max_memory_allocated() / 1e9, 1000 * statistics.median(seconds[1:])


if __name__ == "__main__":
    model = build()
    for name in ("sdpa", "tilewave"):
        model.set_attn_implementation(name)
        run(model)  # which compiles
        prefill, peak, step = map(statistics.median, zip(*(run(model) for _ in range(3)), strict=True))
        print(f"{name}: prefill {prefill:.2f} s, peak {peak:.2f} GB, decode step {step:.1f} ms")
