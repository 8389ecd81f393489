"""Sampling and the penalties against transformers, and stop strings against a plain search."""

import random

import pytest
import torch
import transformers
from support import DEVICE
from tiny import typist

import tilewave as tw
from tilewave.engine.detokenizer import Detokenizer
from tilewave.ops.sample import sample
from tilewave.ops.sample.problem import LANES, NOT_FINITE, Row


def chosen(logits, rules, backend):
    settings = torch.tensor(rules, dtype=torch.float32, device=DEVICE)
    out = torch.empty(len(rules), dtype=torch.int32, device=DEVICE)
    return sample(logits.to(DEVICE).expand(len(rules), -1), settings, out, backend=backend).cpu()


@pytest.mark.parametrize("rule", [Row(1.7, 20, 0.9, 0.1), Row(4.0, top_p=0.5), Row(5.0, top_k=7)])
def test_the_distribution_is_transformers(rule):
    logits = 3 * torch.randn(1, 50, generator=torch.Generator().manual_seed(0))
    want = logits
    for name, value in zip(
        ("Temperature", "TopK", "TopP", "MinP"), rule._replace(top_k=rule.top_k or 50), strict=False
    ):
        want = getattr(transformers, f"{name}LogitsWarper")(value)(None, want)
    want = want.softmax(-1)[0]
    counts = chosen(logits, [rule._replace(key=key) for key in range(6000)], None).bincount(minlength=50)
    assert torch.equal(counts > 0, want > 0)
    assert ((counts - 6000 * want).abs() <= 4 * (6000 * want).sqrt()).all()


def test_the_kernel_draws_what_the_torch_back_end_draws(backend):
    logits = torch.randn(1, 2 * LANES + 77, generator=torch.Generator().manual_seed(1))
    logits[0, [5, LANES + 5, 2 * LANES + 5]] = torch.tensor([6.0, 7.0, 6.5])  # the likeliest share a lane
    rules = [
        Row(),
        Row(1.0),
        Row(9.0, 2),
        Row(9.0, 3),
        Row(0.7, 0, 0.3),
        Row(3.0, 900, 0.5, 0.2),
        Row(2.0, LANES + 900),
    ]
    rules = [rule._replace(key=key) for key, rule in enumerate(rules * 2)]
    assert chosen(logits, rules, backend).tolist() == chosen(logits, rules, "torch").tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite(value, backend):
    logits = torch.full((1, 30), -torch.inf)
    logits[0, 9] = value
    logits[0, 20] = 0.0 if value != -torch.inf else value
    assert chosen(logits, [Row(), Row(1.0, 5, 0.5)], backend).tolist() == [NOT_FINITE] * 2


def test_the_repetition_penalty_is_transformers(tmp_path):
    theirs, prompt = typist(tmp_path), list(range(0, 90, 2))
    want = theirs.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False, repetition_penalty=1.8)
    model = tw.load(tmp_path, dtype="float32")
    got = model.generate(prompt, max_new_tokens=30, repetition_penalty=1.8)
    assert got == model.detokenize(want[0, len(prompt) :]) != model.generate(prompt, max_new_tokens=30)


def test_presence_and_frequency_count_the_reply_alone(model):
    prompt, reply = list(range(90)), []
    for _ in range(40):
        counts = torch.tensor(reply, dtype=torch.long).bincount(minlength=97)
        reply.append(int((model.logits(prompt + reply)[-1].cpu() + 1.5 * (counts > 0) - 0.7 * counts).argmax()))
    got = model.generate(prompt, max_new_tokens=40, presence_penalty=-1.5, frequency_penalty=0.7)
    assert got == model.detokenize(reply) != model.generate(prompt, max_new_tokens=40)


def test_a_seed_gives_a_prompt_the_same_reply_in_any_batch(model):
    options = {"max_new_tokens": 12, "temperature": 2.0, "seed": 3}
    first, second, again = model.generate(["ab", "cd", "ab"], **options)
    assert [first, second] == [model.generate(prompt, **options) for prompt in ("ab", "cd")]
    assert again != first


def test_stop_strings_wherever_the_tokens_are_cut():
    source = random.Random(0)
    for _ in range(500):
        pieces = ["".join(source.choices("ab", k=source.randint(1, 3))) for _ in range(6)]
        stops = ["".join(source.choices("ab", k=source.randint(3, 6))) for _ in range(2)]
        reply, got, whole = Detokenizer(lambda tokens, pieces=pieces: "".join(pieces[t] for t in tokens), stops), "", ""
        for token, piece in enumerate(pieces):
            got += reply.add(token)
            whole += piece
            if reply.stop_string:
                break
            assert not any(stop in whole for stop in stops)
        assert got + reply.end() == whole[: min((whole.index(stop) for stop in stops if stop in whole), default=None)]


def test_finish_reasons(model):
    whole = model.generate("abc", max_new_tokens=30)
    assert model.statistics.finish_reason == "length"
    stop = whole[12:15]
    assert "".join(model.stream("abc", max_new_tokens=30, stop=[stop, "never"])) == whole[: whole.index(stop)]
    assert (model.statistics.finish_reason, model.statistics.generated_tokens) == ("stop", whole.index(stop) + 2)


@pytest.mark.parametrize(
    "options",
    [{"stop": ""}, {"stop": [1]}, {"repetition_penalty": 0}, {"presence_penalty": "1"}, {"tools": [{}]}, {"seed": -1}],
)
def test_bad_options(model, options):
    with pytest.raises(tw.TilewaveError, match=next(iter(options))):
        model.stream("x", **options)
