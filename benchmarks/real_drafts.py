"""Acceptance and speed with trained weights: a smaller model drafts a reply, and lookup drafts a rewritten file.

python benchmarks/real_drafts.py
"""

from pathlib import Path

import tilewave as tw

MODEL, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
FILE = Path(__file__).parents[1].joinpath("src/tilewave/engine/drafting/drafter.py").read_text()
TASKS = {
    "a question": "Write a Python function that merges two sorted lists, and explain it.",
    "a rewritten file": f"```python\n{FILE}```\nRename the class Offer to Proposal, and give the whole file again.",
}

replies = {}
for draft, length in ((None, None), ("ngram", None), (SMALL, None), (SMALL, 3)):
    with tw.load(MODEL, draft=draft, draft_tokens=length) as model:
        for name, task in TASKS.items():
            reply, counts = model.generate([{"role": "user", "content": task}], max_new_tokens=192), model.statistics
            speed = counts.generated_tokens / counts.generation_seconds
            same = "the same" if replies.setdefault(name, reply) == reply else "another"
            accepted = f"{counts.accepted_tokens} of {counts.drafted_tokens} accepted"
            print(f"{draft}, length {length}, {name}: {speed:.1f} tokens/s, {accepted}, {same} reply")
