"""A chat of 32,000 tokens on a model that is larger than the GPU's share: its speed, and the memory that it takes.

python benchmarks/large_model.py random:qwen3-30b-a3b 12G      # or a count of layers whose experts stay on the host
"""

import random
import resource
import sys

import torch

import tilewave as tw

TURNS, ASKED, REPLY = 8, 3968, 32

source, limit = sys.argv[1:]
placement = {"cpu_expert_layers": int(limit)} if limit.isdigit() else {"gpu_memory": limit}
model = tw.load(source, draft=None, cache_ram=0, **placement)
print(model.placement)
draw, chat, on_gpu, turns = random.Random(0), [], 0, []
for _ in range(TURNS):
    chat += draw.choices(range(30000), k=ASKED)
    chat += map(int, model.generate(chat, max_new_tokens=REPLY, temperature=2.0).split())
    free, total = torch.cuda.mem_get_info()
    on_gpu = max(on_gpu, total - free)
    turns.append(model.statistics)
prompt = sum(turn.prompt_tokens for turn in turns) / sum(turn.prompt_seconds for turn in turns)
generation = sum(turn.generated_tokens for turn in turns) / sum(turn.generation_seconds for turn in turns)
print(f"{len(chat)} tokens: prompts {prompt:.0f} tokens/s, generation {generation:.1f} tokens/s")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(f"at most {on_gpu / 2**30:.2f} GiB on the GPU, and {peak / 2**30:.2f} GiB on the host")
