"""The decoder against transformers."""

import json

import pytest
import torch
import transformers
from support import DEVICE

import tilewave as tw
from tilewave.errors import FallbackWarning
from tilewave.models import engine
from tilewave.ops.case import nmse

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
FOREIGN = {"gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 7, "attn_logit_softcapping": None})}
TOKENS = torch.randint(99, (45,), generator=torch.Generator().manual_seed(0)).tolist()


def save_random(name, folder):
    kind, settings = (MODELS | FOREIGN)[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SMALL, **settings))
    for parameter in model.parameters():  # so that biases and norms matter
        parameter.data.normal_(std=0.2 if parameter.ndim > 1 else 0.7)
    model.save_pretrained(folder, max_shard_size="100KB")
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("name", MODELS)
def test_random_models(name, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_TOKENS", 32)
    want = save_random(name, tmp_path)(torch.tensor([TOKENS])).logits[0]
    assert nmse(tw.load(tmp_path, dtype="float32", backend=backend).logits(TOKENS), want) < 1e-10


def test_a_ragged_batch_decodes_while_its_cache_grows(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(engine, "_HEADROOM", 0)
    want = save_random("qwen2", tmp_path)(torch.tensor([TOKENS])).logits[0]
    model = tw.load(tmp_path, dtype="float32", backend=backend)
    batch, lengths = engine.Engine(model._network.decoder, model._network.caching, [45] * 3), [12, 30, 1]
    assert nmse(batch.last_logits([TOKENS[:n] for n in lengths]), want[[n - 1 for n in lengths]]) < 1e-10
    for step in range(6):
        live = [0, 1, 2] if step < 3 else [0, 2]
        logits = batch.decode([TOKENS[n + step] if b in live else None for b, n in enumerate(lengths)])
        assert nmse(logits[live], want[[lengths[b] + step for b in live]]) < 1e-10


def test_an_fp8_cache_stays_close(tmp_path):
    want = save_random("qwen3", tmp_path)(torch.tensor([TOKENS])).logits[0]
    assert 1e-8 < nmse(tw.load(tmp_path, dtype="float32", k_format="F8_E4M3").logits(TOKENS), want) < 1e-2


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_smollm2(smollm, dtype):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm).encode(
        "Paris is the capital of France, and Rome is. " * 9
    )

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=dtype).to(DEVICE).requires_grad_(False)
        return model(torch.tensor([tokens], device=DEVICE)).logits[0]

    want = theirs(torch.float32)
    limit = 1e-9 if dtype == torch.float32 else 2 * nmse(theirs(dtype), want)  # transformers' own rounding
    assert nmse(tw.load(smollm, dtype=dtype).logits(tokens), want) < limit


def test_another_architecture_runs_in_transformers(backend, tmp_path):
    want = save_random("gemma2", tmp_path)(torch.tensor([TOKENS])).logits[0]
    with pytest.warns(FallbackWarning, match="runs in transformers"):
        model = tw.load(tmp_path, dtype="float32", backend=backend)
    assert nmse(model.logits(TOKENS), want) < 1e-10
    batch = model._network.engine([45, 45], None)
    assert nmse(batch.last_logits([TOKENS[:30], TOKENS[:2]]), want[[29, 1]]) < 1e-10
    assert nmse(batch.decode([TOKENS[30], None])[0], want[30]) < 1e-10
    assert batch.backend() == (backend or "triton")


@pytest.mark.filterwarnings("ignore::tilewave.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"model_type": "bloom"}, {}, "architecture is 'bloom'"),
        ({"model_type": ["new"]}, {}, "architecture is"),
        ({"tie_word_embeddings": False}, {}, "lack lm_head"),
        ({"hidden_size": 32}, {}, "transformers cannot load"),
        ({"transformers_weights": "adapter_model.bin"}, {}, "its own weight file"),
        ({}, {"k_format": "q8_0"}, "k_format and v_format need"),
        ({}, {"context": 257}, "at most 256"),
    ],
)
def test_what_that_route_refuses(change, options, message, tmp_path):
    save_random("gemma2", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(tw.TilewaveError, match=message):
        tw.load(tmp_path, **options)
