"""Decode for a batch that shares a long prefix, which is stored once and read for all sequences together."""

import torch

import tilewave as tw

BATCH = 8
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
q = torch.randn(BATCH, 1, 8, 64, dtype=dtype, device=device)
prefix = torch.randn(2, 1, 2000, 2, 64, dtype=dtype, device=device)  # K and V
own = torch.randn(2, BATCH, 30, 2, 64, dtype=dtype, device=device)

# Every query sees the whole prefix, so there the batch can pass for the tokens of one sequence.
shared_out, shared_lse = tw.attention(q.transpose(0, 1), *prefix, return_lse=True)
own_out, own_lse = tw.attention(q, *own, return_lse=True)
out, _ = tw.merge_attention([shared_out.transpose(0, 1), own_out], [shared_lse.transpose(0, 1), own_lse])

whole = torch.cat([prefix.expand(-1, BATCH, -1, -1, -1), own], 2)
torch.testing.assert_close(out, tw.attention(q, *whole), atol=1e-3, rtol=1e-3)
print("The merged parts match attention over whole sequences.")
