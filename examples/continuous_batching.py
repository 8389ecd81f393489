"""Continuous batching on a paged cache. One captured graph serves every mix of prompts and decoding.

The model is a single attention layer, and each request brings random Q, K and V for all of its tokens.
"""

from dataclasses import dataclass, field

import torch

import tilewave as tw

SEQUENCES, TOKENS = 4, 48  # the most in one step
PAGES, PAGE_SIZE, MAX_PAGES = 32, 16, 8
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
spec = tw.Rope(64)


@dataclass
class Request:
    prompt: int  # tokens that may be taken together; the rest come one a step
    qkv: torch.Tensor  # [tokens, 8 + 2 + 2 heads, 64]
    pages: list[int] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)


# A graph reads fixed addresses, so a step's inputs are copied into these.
k_cache, v_cache = torch.zeros(2, PAGES, PAGE_SIZE, 2, 64, dtype=dtype, device=device)
qkv = torch.zeros(TOKENS, 12, 64, dtype=dtype, device=device)
positions, slots, lengths, offsets, table = (
    torch.zeros(shape, dtype=torch.int32, device=device)
    for shape in (TOKENS, TOKENS, SEQUENCES, SEQUENCES + 1, (SEQUENCES, MAX_PAGES))
)
out = torch.zeros_like(qkv[:, :8])


def step():
    q = tw.rope_and_write_kv(*qkv.split([8, 2, 2], 1), positions, spec, k_cache, v_cache, slots)
    tw.paged_attention(q, k_cache, v_cache, table, lengths, offsets, out=out)


if device == "cuda":
    step()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    step = graph.replay

sizes = [(70, 75), (5, 30), (33, 35), (1, 9), (90, 100), (16, 20)]
requests = [Request(prompt, torch.randn(total, 12, 64, dtype=dtype, device=device)) for prompt, total in sizes]
waiting, running, free = list(requests), [], list(range(PAGES))
while waiting or running:
    while waiting and len(running) < SEQUENCES:
        running.append(waiting.pop(0))
    slots.fill_(-1)  # unused tokens write nowhere
    ends = [0]
    for row, request in enumerate(running):
        done, begin = len(request.outputs), ends[-1]
        count = min(max(request.prompt - done, 1), TOKENS - begin)
        while len(request.pages) * PAGE_SIZE < done + count:
            request.pages.append(free.pop())
        own, new = slice(begin, begin + count), torch.arange(done, done + count, device=device)
        table[row, : len(request.pages)], lengths[row] = torch.tensor(request.pages), done + count
        qkv[own], positions[own] = request.qkv[new], new
        slots[own] = table[row, new // PAGE_SIZE] * PAGE_SIZE + new % PAGE_SIZE
        ends.append(begin + count)
    offsets.copy_(torch.tensor(ends + ends[-1:] * (SEQUENCES - len(running))))  # unused rows have no queries
    step()
    for row, request in enumerate(running):
        request.outputs += out[ends[row] : ends[row + 1]].clone()
        if len(request.outputs) == len(request.qkv):
            free += request.pages
    running = [request for request in running if len(request.outputs) < len(request.qkv)]

for request in requests:
    q, k, v = request.qkv[None].split([8, 2, 2], 2)
    every = torch.arange(len(request.qkv), device=device)
    alone = tw.attention(tw.rope(q, every, spec), tw.rope(k, every, spec), v, causal=True)[0]
    torch.testing.assert_close(torch.stack(request.outputs), alone, atol=2e-3, rtol=2e-3)
print(f"All {len(requests)} requests match their own attention.")
