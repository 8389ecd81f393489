"""divergence.py MODEL TEXT prints how far float16 on this device moves predictions from float32 on the CPU."""

import sys
from pathlib import Path

import tilewave as tw

CHUNK, CHUNKS = 512, 4

if __name__ == "__main__":
    name, text = sys.argv[1:]
    exact = tw.load(name, device="cpu", dtype="float32", context=CHUNK)
    models = {
        label: tw.load(name, dtype="float16", context=CHUNK, step_tokens=step_tokens)
        for label, step_tokens in (("as a prompt", None), ("token by token", 1))
    }
    tokens = exact.tokenize(Path(text).read_text("utf-8"))
    for first in range(0, CHUNKS * CHUNK, CHUNK):
        chunk = tokens[first : first + CHUNK]
        truth = exact.logits(chunk).double().log_softmax(-1)
        for label, model in models.items():
            own = model.logits(chunk).cpu().double().log_softmax(-1)
            print(f"From token {first}, {label}: KL divergence {(truth.exp() * (truth - own)).sum(-1).mean():.5f}")
