import re
from pathlib import Path

import pytest
import torch
from support import tilewave
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewave as tw

TEXT = Path(__file__).parents[2].joinpath("LICENSE").read_text()


def figure(label, result):
    return float(re.search(rf"{label}\D+([\d.]+)", result.stdout)[1])


def test_against_transformers(smollm, tmp_path):
    chunks = torch.tensor(AutoTokenizer.from_pretrained(smollm).encode(TEXT)[:64]).view(2, 32)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)(chunks).logits[:, 16:-1]
    quantized = tw.load(smollm, dtype="float32", k_format="q4_0")
    p, q = (
        logits.log_softmax(-1),
        torch.stack([quantized.logits(chunk)[16:-1].cpu() for chunk in chunks]).log_softmax(-1),
    )

    (tmp_path / "text").write_text(TEXT, "utf-16", newline="\r\n")
    command = "perplexity", "-m", smollm, "-f", tmp_path / "text", "-c", 32, "--chunks", 2, "--dtype", "float32"
    result = tilewave(*command)
    assert figure("PPL", result) == pytest.approx(
        p.gather(-1, chunks[:, 17:, None]).mean().neg().exp().item(), rel=1e-4
    )
    assert "KLD" not in result.stdout
    divergence = torch.nn.functional.kl_div(q, p, reduction="sum", log_target=True) / 30
    assert figure("KLD", tilewave(*command, "-ctk", "q4_0")) == pytest.approx(divergence.item(), rel=1e-2)


def test_a_text_shorter_than_a_chunk(smollm):
    result = tilewave("perplexity", "-m", smollm, "-f", "-", stdin="Too short.")
    assert (result.returncode, "has 3 tokens, and one chunk takes 512" in result.stderr) == (2, True)
