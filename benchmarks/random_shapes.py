"""Prints a suite for `tilewave bench-ops`: ten seeded random shapes each of dense, decode and mixed attention."""

import json
import random

source = random.Random(17)


def size(least: int, most: int) -> int:
    """Each doubling is as likely as the next."""
    return int(least * (most / least) ** source.random())


def sequences(kind: str) -> list[list[int]]:
    if kind == "dense":
        length = size(300, 12000)
        return [[source.choice([1, 2, 3]), length, length]]
    is_mixed = kind == "mixed"
    decodes = [[1, source.choice([1, 1, 1, 3]) if is_mixed else 1, size(200, 30000)] for _ in range(size(2, 96))]
    prompts = source.randint(1, 3) * is_mixed
    return decodes + [[1, queries := size(50, 2000), queries + size(1, 8000)] for _ in range(prompts)]


def case(kind: str) -> dict[str, object]:
    channels, kv_heads = source.choice([64, 80, 96, 128, 128, 160, 256]), source.choice([1, 2, 4, 8])
    heads, seqs = kv_heads * source.choice([2, 4, 5, 7, 8]), sequences(kind)
    counts, _, keys = zip(*seqs, strict=True)
    return {
        "name": f"{kind}-{sum(counts)}x{max(keys)}-{heads}/{kv_heads}x{channels}",
        "kind": "dense" if kind == "dense" else "paged",
        "seqs": seqs,
        "q_heads": heads,
        "kv_heads": kv_heads,
        "head_dim": channels,
    }


if __name__ == "__main__":
    print(json.dumps([case(kind) for kind in ("dense", "decode", "mixed") for _ in range(10)]))
