"""A context that is spread over several processes: torchrun --nproc-per-node 2 examples/sharded_context.py"""

import os

import torch
import torch.distributed as dist

import tilewave as tw

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device, dtype = (f"cuda:{os.environ['LOCAL_RANK']}", torch.float16) if on_gpus else ("cpu", torch.float32)
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)  # so that every rank has the same queries
q = torch.randn(1, 4, 8, 64, dtype=dtype)
context = torch.randn(2, 1, 32768, 2, 64, dtype=dtype)  # K and V, whole only for the check below
k, v = context.tensor_split(dist.get_world_size(), 2)[dist.get_rank()].to(device)

out = tw.distributed.attention(q.to(device), k, v, causal=True)

if dist.get_rank() == 0:
    torch.testing.assert_close(out.cpu(), tw.attention(q, *context, causal=True), atol=1e-4, rtol=1e-3)
    print(f"{dist.get_world_size()} shards match one process.")
dist.destroy_process_group()
