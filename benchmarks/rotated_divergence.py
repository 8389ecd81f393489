"""How far Hopper's 8-bit integers move predictions from float32, simulated on the CPU as if no matmul were too small.

python benchmarks/rotated_divergence.py MODEL TEXT
"""

import sys
from pathlib import Path

import torch

import tilewave as tw
from tilewave.formats.qtensor import values_of
from tilewave.layers import linear
from tilewave.ops.norm import rms_norm

CHUNK, CHUNKS = 512, 4


def hadamard(size: int) -> torch.Tensor:
    """As in `ops/linear/hopper/rotation.py`."""
    bits = [[(row & column) ^ (row & row >> 1 & 5) for column in range(size)] for row in range(size)]
    return torch.tensor([[(-1.0) ** entry.bit_count() for entry in row] for row in bits]) / size**0.5


TRANSFORM = torch.kron(hadamard(16), hadamard(32))


def rounded(rows: torch.Tensor) -> torch.Tensor:
    spans = torch.nn.functional.pad(rows, (0, -rows.shape[1] % len(TRANSFORM))).unflatten(1, (-1, len(TRANSFORM)))
    rotated = (spans @ TRANSFORM).flatten(1)
    scales = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (rotated / scales).round() * scales


def project(x, weights, bias=None, *, norm=None, epsilon=0.0, **rest):
    widens = sum(len(weight) for weight in weights) >= x.shape[1]
    is_head = weights is model._runner.decoder.head.weights
    if not is_head and (setting == "activation_bits=8" or (setting == "default" and widens)):
        x = rounded(x if norm is None else rms_norm(x, norm, epsilon))
        weights, norm = [rounded(values_of(weight, torch.float32)) for weight in weights], None
    return exact(x, weights, bias, norm=norm, epsilon=epsilon, **rest)


name, text = sys.argv[1:]
model = tw.load(name, device="cpu", dtype="float32", backend="torch", context=CHUNK, prefix_cache=False)
tokens = model.tokenize(Path(text).read_text("utf-8"))
exact, linear.project = linear.project, project
for first in range(0, CHUNKS * CHUNK, CHUNK):
    results = {}
    for setting in ("float32", "default", "activation_bits=8"):
        results[setting] = model.logits(tokens[first : first + CHUNK]).double().log_softmax(-1)
    truth = results.pop("float32")
    for label, own in results.items():
        print(f"From token {first}, {label}: KL divergence {(truth.exp() * (truth - own)).sum(-1).mean():.5f}")
