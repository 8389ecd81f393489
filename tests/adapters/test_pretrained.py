"""attn_implementation="tilewave" against eager attention, on real weights from Hugging Face."""

import pytest
import torch
import transformers
from support import DEVICE, tilewave

import tilewave as tw
from tilewave.ops.case import nmse

pytestmark = pytest.mark.hub
tw.register_transformers()

TEXTS = ["The capital of France is Paris, and the capital of Italy is", "One, two, three,"]


def pair(maker, name):
    return [
        maker.from_pretrained(name, attn_implementation=kind, dtype=torch.float32).requires_grad_(False).to(DEVICE)
        for kind in ("eager", "tilewave")
    ]


def batches(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE) for texts in (TEXTS[:1], TEXTS)]


def assert_same_logits(models, batch):
    want, got = (model(**batch).logits[batch["attention_mask"].bool()] for model in models)
    assert nmse(got, want) < 1e-9
    assert torch.equal(got.argmax(-1), want.argmax(-1))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_decoders(name):
    models = pair(transformers.AutoModelForCausalLM, name)
    for batch in batches(name, "left"):
        assert_same_logits(models, batch)
        assert torch.equal(*(model.generate(**batch, max_new_tokens=6, do_sample=False) for model in models))


def test_bert():
    models = pair(transformers.AutoModelForMaskedLM, name := "google-bert/bert-base-uncased")
    for batch in batches(name, "right"):
        assert_same_logits(models, batch)


def test_whisper():
    models = pair(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    sound = torch.randn(2, 80, 3000, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    tokens = torch.tensor([[50258, 50259, 50359, 50363, 440], [50257, 50257, 50258, 50259, 50359]], device=DEVICE)
    kept = tokens != 50257
    want, got = (model(sound, decoder_input_ids=tokens, decoder_attention_mask=kept).logits[kept] for model in models)
    assert nmse(got, want) < 1e-9
    assert torch.equal(*(model.generate(sound[:1], max_new_tokens=6, language="en") for model in models))


def test_run_takes_this_route_for_another_architecture_and_says_so():
    name = "openai-community/gpt2"
    result = tilewave("run", "-m", name, "-p", TEXTS[0], "-p", TEXTS[1], "-n", 6, "--dtype", "float32")
    assert result.returncode == 0, result.stderr
    assert "lacks 'gpt2', so this model runs in transformers" in result.stderr
    eager, tokenizer = (
        pair(transformers.AutoModelForCausalLM, name)[0],
        transformers.AutoTokenizer.from_pretrained(name),
    )
    for tokens in eager.generate(**batches(name, "left")[1], max_new_tokens=6, do_sample=False):
        assert tokenizer.decode(tokens[-6:]) in result.stdout


def test_an_encoder_cannot_be_loaded_to_generate(tmp_path):
    config = transformers.BertConfig(hidden_size=96, intermediate_size=96, num_hidden_layers=1)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    with pytest.raises(tw.TilewaveError, match="is it an encoder"):
        tw.load(tmp_path)
