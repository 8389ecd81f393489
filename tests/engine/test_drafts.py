"""Drafts change how many steps a reply takes, and nothing else. The networks' references lie beside TILEWAVE_MODELS."""

import json
import random

import flash_next
import numpy as np
import pytest
import torch
import transformers
from reference_models import MODEL_FILES, ROOT
from support import tilewave
from tiny import engine_of, typist

import tilewave as tw
from tilewave.checkpoints.hub import chosen_draft, is_draft_of
from tilewave.engine.grammar import token_mask
from tilewave.engine.request import Request
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.model import parts_of
from tilewave.tools.imposed import ImposingEngine, chance_for

NETWORKS = ROOT.with_name("models-2")
VARIANTS = dict.fromkeys(["mtp-qwen35", "mtp-qwen35moe", "mtp-glm4moe", "draft-gemma4"], "draft_logits_llamacpp")
VARIANTS["draft-dflash"] = "draft_logits"
TARGETS = [path for path in MODEL_FILES if path.parent.name != "phi3"]  # a model with LongRoPE cannot draft

needs_networks = pytest.mark.skipif(not NETWORKS.is_dir(), reason="needs models-2 beside TILEWAVE_MODELS")


def with_network(name, file="", **options):
    draft = NETWORKS / name / "draft"
    return tw.load(NETWORKS / name / file, dtype="float32", draft=draft / file if draft.exists() else "mtp", **options)


class Dictation:
    """Allows only the next token of a text."""

    def __init__(self, tokens):
        self._tokens = tokens

    def advance(self, token):
        self._tokens = self._tokens[1:]

    def allowed(self):
        return token_mask(64, self._tokens[:1] or [0])

    def copy(self):
        return Dictation(self._tokens)


@needs_networks
@pytest.mark.parametrize("file", ["", "model.gguf"])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_networks_logits_at_every_depth(name, file, monkeypatch):
    expected = np.load(NETWORKS / name / "expected.npz")
    model = with_network(name, file, draft_tokens=3, prefix_cache=False)
    assert_drafts(model, expected["tokens"].tolist(), torch.from_numpy(expected[VARIANTS[name]]), monkeypatch)


@needs_networks
@pytest.mark.skipif(not hasattr(transformers, "Qwen4ExpForCausalLM"), reason="needs a newer transformers")
@pytest.mark.parametrize("file", ["", "model.gguf"])
def test_flash_nexts_prediction_block(file, tmp_path, monkeypatch):
    text = np.load(NETWORKS / "qwen4exp/expected.npz")["tokens"][:27].tolist()
    want = flash_next.with_prediction_block(NETWORKS / "qwen4exp", tmp_path, text)
    options = {"dtype": "float32", "draft_tokens": 3, "prefix_cache": False, "context": 128}
    assert_same_tokens(tw.load(tmp_path / file, **options), tw.load(tmp_path / file, **options, draft=None))
    assert_drafts(tw.load(tmp_path / file, **options), text, want, monkeypatch)


def assert_drafts(model, text, want, monkeypatch):
    """The model is dictated the reference's text. Each draft is fed it too, until it is spoiled at a random depth."""
    runner, errors, source = model._runner, {}, random.Random(0)
    runner.graphs, head, depths = None, runner.drafter.network.head, []
    monkeypatch.setattr(parts_of(model)[0].engine._planner, "_drafters", [runner.drafter])

    def feeding(x):
        anchor, logits = int(runner.table.computed[0]) - 1, head(x)
        depths.append(anchor)
        depth = depths.count(anchor)
        if anchor < want.shape[1] and depth <= right + 1:
            reference = want[depth - 1, anchor]
            errors[anchor, depth] = float((logits[0].cpu() - reference).square().sum() / reference.square().sum())
        token = (text + [0] * 9)[anchor + 1 + depth] + (depth > right)
        return torch.eye(64, device=logits.device)[[token % 64] * len(logits)]

    monkeypatch.setattr(runner.drafter.network, "head", feeding)
    for start in (1, 2, 5, 9, 14, 17, 20):
        right, depths[:] = source.randrange(4) if start > 2 else 2, []
        request = Request(
            text[:start], SamplingOptions(max_new_tokens=len(text) - start), constraint=Dictation(text[start:])
        )
        with parts_of(model)[0].running([request]) as events:
            assert [event.token for event in events] == text[start:]
    assert {depth for _, depth in errors} == {1, 2, 3}
    assert {place: error for place, error in errors.items() if not error < 1e-8} == {}


def replies(model, prompts, **limits):
    """Greedy and seeded ones in one batch, twice, so that the second round finds prefixes."""
    engine, requests = engine_of(model, **limits), []
    for _ in range(2):
        for number, prompt in enumerate(prompts):
            settings = {"temperature": 0.3, "seed": number, "repetition_penalty": 1.05} if number % 2 else {}
            requests.append(Request(list(prompt), SamplingOptions(max_new_tokens=36, **settings)))
            engine.add(requests[-1])
        while engine.busy:
            assert not [event.error for event in engine.step() if event.error]
    counts = [sum(getattr(request, name) for request in requests) for name in ("drafted_tokens", "accepted_tokens")]
    return [request.tokens for request in requests], *counts


def assert_same_tokens(model, plain):
    """Alone, in a batch that runs ahead and is padded, and with too few pages for all. Returns the accepted tokens."""
    source, accepted = random.Random(0), 0
    prompts = [source.choices(range(3, 60), k=6) * count for count in (1, 3, 7)]
    want = replies(plain, prompts)[0]
    for limits in ({"sequences": 1}, {"runs_ahead": True, "pads": True}, {"cache_tokens": 112, "runs_ahead": True}):
        got, drafted, more = replies(model, prompts, drafts=3, draft_tokens=3, **limits)
        assert (got, drafted > 0) == (want, True)
        accepted += more
    return accepted


@needs_networks
@pytest.mark.parametrize("name", VARIANTS)
def test_a_network_changes_no_token(name):
    assert_same_tokens(
        with_network(name, context=128), tw.load(NETWORKS / name, dtype="float32", draft=None, context=128)
    )


@pytest.mark.parametrize("path", TARGETS, ids=lambda path: path.parent.name)
def test_a_model_that_drafts_for_itself_changes_no_token(path):
    options = {"dtype": "float32", "context": 128}
    assert assert_same_tokens(tw.load(path, draft=path, **options), tw.load(path, draft=None, **options)) > 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    typist(path := tmp_path_factory.mktemp("typist"), eos_token_id=96)
    return path


def test_stop_strings_limits_and_log_probabilities(folder):
    plain, drafting = (
        tw.load(folder, dtype="float32", draft=draft, draft_tokens=draft and 5) for draft in (None, folder)
    )
    text = plain.generate("Once", max_new_tokens=30)
    for options in ({"stop": text[13:16]}, {"max_new_tokens": 9}, {"max_new_tokens": 30, "frequency_penalty": 1.0}):
        assert drafting.generate("Once", **options) == plain.generate("Once", **options)
        assert drafting.statistics.drafted_tokens > 0

    def scores(model):
        request = Request(model.tokenize("Once"), SamplingOptions(max_new_tokens=20), top_logprobs=2)
        with parts_of(model)[0].running([request]) as events:
            return [event.logprobs.chosen for event in events]

    assert scores(drafting) == pytest.approx(scores(plain), abs=1e-4)


def steps_and_counts(model, prompt, reply):
    request = Request(list(prompt), SamplingOptions(max_new_tokens=len(reply)), constraint=Dictation(reply))
    with parts_of(model)[0].running([request]) as events:
        events = list(events)
    assert [event.token for event in events] == reply
    return len({event.time for event in events}), request.drafted_tokens


@needs_networks
def test_the_length_adapts():
    source = random.Random(0)
    text, other = source.choices(range(64), k=200), source.choices(range(64), k=200)
    looking = tw.load(NETWORKS / "mtp-qwen35", draft="ngram", context=512)
    assert steps_and_counts(looking, text, other) == (200, 0)
    assert steps_and_counts(looking, text, text)[0] < 50
    guessing = tw.load(NETWORKS / "mtp-qwen35", context=512)
    guessing._runner.drafter._pass_cost = 0.02  # as beside many layers, on a GPU
    parts_of(guessing)[0].engine._planner._cost = lambda tokens, _: 1.0 if tokens == 1 else 1.4
    assert 0 < steps_and_counts(guessing, text, other)[1] < 12


@needs_networks
def test_a_prediction_block_in_a_file_of_its_own(tmp_path):
    import gguf

    reader = gguf.GGUFReader(NETWORKS / "mtp-qwen35/model.gguf")
    for name, has_block in (("m-Q8_0.gguf", False), ("mtp-m-F16.gguf", True)):
        writer = gguf.GGUFWriter(tmp_path / name, "qwen35")
        for key, field in reader.fields.items():
            if key.startswith("qwen35."):
                writer.add_key_value(key, field.contents(), *field.types[:2])
        for tensor in reader.tensors:
            if tensor.name.startswith("blk.2.") == has_block:
                writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    counts = []
    for path in (tmp_path / "m-Q8_0.gguf", NETWORKS / "mtp-qwen35/model.gguf"):
        model = tw.load(path, dtype="float32", draft="mtp", draft_tokens=2)
        counts.append((model.generate([5, 6], max_new_tokens=99), model.statistics.accepted_tokens))
    assert counts[0] == counts[1]
    (tmp_path / "mtp-m-F16.gguf").write_bytes(b"GGUF")
    with pytest.warns(Warning, match="draft is not used"):
        tw.load(tmp_path / "m-Q8_0.gguf")


def test_a_repositorys_draft():
    files = ["m-Q4_K_M.gguf", "mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf", "dflash-m-Q4_K_M.gguf", "Q6/mtp-m-Q6_K.gguf"]
    assert chosen_draft("m-Q4_K_M.gguf", files) == "mtp-m-Q8_0.gguf"
    assert chosen_draft("Q6/m-Q6_K-00001-of-00002.gguf", files) == "Q6/mtp-m-Q6_K.gguf"
    assert chosen_draft("m-Q4_K_M.gguf", files[:1]) is None
    assert [is_draft_of(name, "m-UD-Q4_K_XL.gguf") for name in (files[1], "mtp-other-BF16.gguf")] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "mtp"}, "no prediction block"),
        ({"draft": 3}, "draft is int"),
        ({"draft_tokens": 16}, "draft_tokens"),
        ({"draft": TARGETS[0]}, "tokens, and the model has 97"),
    ],
)
def test_a_draft_that_cannot_serve_is_refused(folder, options, message):
    with pytest.raises(tw.TilewaveError, match=message):
        tw.load(folder, **options)


@needs_networks
def test_an_imposed_acceptance_has_its_mean_and_says_so():
    path = NETWORKS / "mtp-qwen35"
    runner = tw.load(path, draft_tokens=3, context=512)._runner
    engine = ImposingEngine(runner, runner.planner(3, looks_up=False), chance_for(2.5, 3))
    engine.add(request := Request([1], SamplingOptions(max_new_tokens=400)))
    while engine.busy:
        engine.step()
    assert 1 + 3 * request.accepted_tokens / request.drafted_tokens == pytest.approx(2.5, abs=0.1)
    result = tilewave("bench", "-m", path, "-p", 0, "-n", 8, "-r", 1, "--spec-synth-len", 2.5, "-o", "json")
    assert json.loads(result.stdout)[0]["model_type"].endswith("acceptance imposed at 2.5 tokens a step")
