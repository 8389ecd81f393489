"""Embeddings against transformers' hidden states."""

import json
import threading

import numpy as np
import openai
import pytest
import torch
import transformers
from scripted import tokenizer_of
from serving import ask, serving
from tiny import SMALL, random_model, reciter, typist
from tokenizers import processors
from torch.nn.functional import normalize

import tilewave as tw

TEXTS = ["a", "Grüße aus Köln", "a longer text, which takes several steps. " * 3, "b"]


def declare(folder, pooling, modules=("Transformer", "Pooling", "Normalize")):
    listed = [
        {"path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


def embedder(folder, pooling):
    """As Qwen3-Embedding-8B is saved: with bare names, no head, and a tokenizer that adds the end token."""
    tokenizer = tokenizer_of()
    end = [("<|turn|>", tokenizer.convert_tokens_to_ids("<|turn|>"))]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A <|turn|>", special_tokens=end)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model("qwen3", **SMALL | {"vocab_size": len(tokenizer), "head_dim": 16})
    model = random_model(folder, config, transformers.AutoModel)
    declare(folder, pooling)
    return lambda text: model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, lambda states: states[-1]),
        ({"pooling_mode": "mean"}, lambda states: states.mean(0)),
    ],
    ids=["last", "mean"],
)
@pytest.mark.parametrize(
    "limits", [{}, {"step_tokens": 16, "sequences": 2, "cache_tokens": 144}], ids=["whole", "in chunks"]
)
def test_they_match_transformers(pooling, pool, limits, tmp_path):
    states = embedder(tmp_path, pooling)
    want = normalize(torch.stack([pool(states(text)) for text in TEXTS]))
    torch.testing.assert_close(tw.load(tmp_path, dtype="float32", **limits).embed(TEXTS), want, atol=1e-5, rtol=0)


def test_beside_replies_and_with_a_default_prompt(tmp_path):
    reference = typist(tmp_path)
    declare(tmp_path, {"pooling_mode": "mean"})
    usage = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(usage))
    model, replies = tw.load(tmp_path, dtype="float32"), []
    want = normalize(reference.model(torch.tensor([model.tokenize("find: x")])).last_hidden_state.mean(1))
    thread = threading.Thread(target=lambda: replies.append(model.generate("abc", max_new_tokens=200)))
    thread.start()
    while thread.is_alive():
        torch.testing.assert_close(model.embed("x"), want, atol=1e-5, rtol=0)
    assert replies == [model.generate("abc", max_new_tokens=200)]


@pytest.mark.parametrize(("adds_end", "place"), [(True, 0), (False, 2)])
def test_a_gguf_file_says_whether_a_text_gets_the_end_token(adds_end, place, tmp_path):
    """This model's state is 1 at a token's place in its script, and 0 elsewhere."""
    keys = {"llama.pooling_type": 3, "tokenizer.ggml.add_eos_token": adds_end}
    model = tw.load(reciter(tmp_path / "m.gguf", "abc", keys=lambda _: keys), dtype="float32")
    torch.testing.assert_close(model.embed(["ab"])[0], torch.eye(32)[place])


def test_what_is_refused(tmp_path):
    typist(plain := tmp_path / "plain")
    with pytest.raises(tw.TilewaveError, match="declare no pooling"):
        tw.load(plain).embed(["a"])
    declare(plain, {"pooling_mode_cls_token": True})
    with pytest.raises(tw.TilewaveError, match=r"its pooling is \['cls_token'\]"):
        tw.load(plain).embed(["a"])
    typist(plain, is_causal=False)
    with pytest.raises(tw.TilewaveError, match="is_causal is False"):
        tw.load(plain)

    embedder(tmp_path, {"pooling_mode": "lasttoken"})
    model = tw.load(tmp_path)
    for call, message in [
        (lambda: model.generate("a"), "only embeddings"),
        (lambda: model.logits([1]), "only embeddings"),
        (lambda: model.embed(["a", ""]), "is empty"),
        (lambda: model.embed([[1]]), "list of strings"),
        (lambda: model.embed(["a" * 256]), "257 tokens"),
    ]:
        with pytest.raises(tw.TilewaveError, match=message):
            call()
    declare(tmp_path, {"pooling_mode": "lasttoken"}, ("Transformer", "Pooling", "Dense"))
    with pytest.raises(tw.TilewaveError, match="its modules are Transformer, Pooling, Dense"):
        tw.load(tmp_path)


def test_through_the_server(tmp_path):
    states = embedder(tmp_path, {"pooling_mode": "lasttoken"})
    want = torch.stack([states(text)[-1] for text in TEXTS])
    with serving(tmp_path) as server:
        for form, width in [({}, 64), ({"encoding_format": "float", "dimensions": 8}, 8)]:
            response = server.client.embeddings.create(model="any", input=TEXTS, **form)
            np.testing.assert_allclose([one.embedding for one in response.data], normalize(want[:, :width]), atol=1e-5)
        assert response.usage.prompt_tokens == sum(len(text.encode()) + 1 for text in TEXTS)
        tokens = ask(server, "/tokenize", {"prompt": "a"})[1]["tokens"]
        by_tokens = server.client.embeddings.create(model="any", input=tokens).data[0].embedding
        np.testing.assert_allclose(by_tokens, normalize(want)[0], atol=1e-5)
        for wrong in [{"input": []}, {"input": [999]}, {"input": ["a"] * 2049}, {"input": "a", "dimensions": 65}]:
            with pytest.raises(openai.BadRequestError):
                server.client.embeddings.create(model="any", **wrong)
        assert server.metric("tilewave_pages_in_use") == 0
