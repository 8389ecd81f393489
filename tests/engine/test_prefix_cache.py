"""A turn computes only what differs from the cached tokens, to within a page."""

import random

import pytest
from tiny import alone, engine_of, greedy, typist

import tilewave as tw
from tilewave.engine.kv_cache import checkpoints
from tilewave.engine.sampling_options import SamplingOptions

SYSTEM = {"role": "system", "content": "You answer in riddles, and never use the same word twice. " * 2}


def user(text):
    return {"role": "user", "content": text}


def assert_reuses(folder, model, earlier, messages):
    """`earlier` is the tokens that the cache holds."""
    tokens = model.tokenize(messages)
    differing = sum(tokens[:end] != earlier[:end] for end in range(1, len(tokens) + 1))
    reply = model.generate(messages, max_new_tokens=6)
    assert model.statistics.prompt_tokens < differing + 16 < len(tokens) / 2
    assert reply == tw.load(folder, dtype="float32").generate(messages, max_new_tokens=6)


def test_a_new_question_under_the_same_system_prompt(folder, model):
    model.generate([SYSTEM, user("Why?")], max_new_tokens=20)
    assert_reuses(folder, model, model.tokenize([SYSTEM, user("Why?")]), [SYSTEM, user("How?")])


@pytest.mark.parametrize("strips_thinking", [False, True])
@pytest.mark.parametrize("interrupted", [False, True])
def test_the_next_turn(folder, model, interrupted, strips_thinking):
    chat = [SYSTEM, user("Why?")]
    pieces = model.stream(chat, max_new_tokens=40, stop="#")
    reply = "".join(next(pieces) for _ in range(3)) if interrupted else "".join(pieces)
    pieces.close()
    assert (model.statistics.finish_reason == "abort") == interrupted
    earlier = model.tokenize(chat) + model.tokenize(reply)
    answer = {"role": "assistant", "content": reply + "#Because." * strips_thinking}
    assert_reuses(folder, model, earlier, [*chat, answer, user("Oh?")])


def cached_tokens(model, turns):
    """Each turn makes a prompt from the tokens of the one before. Its reply must be what it is with no prefix cache."""
    engine, fresh = (engine_of(model, step_tokens=32, prefix_cache=shares) for shares in (True, False))
    tokens, counts = [], []
    for turn in turns:
        request, want = (alone(one, greedy(turn(tokens), 100)) for one in (engine, fresh))
        assert request.tokens == want.tokens
        tokens = request.tokens
        counts.append(request.cached_tokens)
    return counts


STEM = random.Random(0).choices(range(95), k=120)


def test_every_kind_of_cache_resumes_after_a_reply_and_before_one(each_layout):
    turns = [lambda _: list(STEM), lambda last: [*last, 1, 2], lambda last: [*last[:219], 3, 4]]
    assert [count // 16 for count in cached_tokens(each_layout, turns)] == [0, 13, 13]


def test_every_kind_of_cache_comes_to_share_a_system_prompt(each_layout):
    turns = [lambda _, token=token: [*STEM[:70], *[token] * 12] for token in range(3)]
    assert cached_tokens(each_layout, turns)[-1] == 64


def test_a_batch_computes_its_shared_start_once(model):
    model.generate([[SYSTEM, user(str(number))] for number in range(4)], max_new_tokens=1)
    assert model.statistics.cached_tokens == 3 * 128


def test_it_can_be_switched_off(folder):
    model = tw.load(folder, prefix_cache=False)
    for _ in range(2):
        model.generate("a" * 100, max_new_tokens=1)
        assert (model.statistics.prompt_tokens, model.statistics.cached_tokens) == (100, 0)


def test_keys_that_turned_by_other_frequencies_are_not_shared(tmp_path):
    typist(
        tmp_path,
        max_position_embeddings=48,
        rope_parameters={"rope_type": "dynamic", "factor": 8.0, "rope_theta": 50.0},
    )
    model, text = tw.load(tmp_path, dtype="float32"), "the quick brown fox " * 9
    cached = []
    for length in (40, 45, 100, 180, 180):
        model.generate(text[:length], max_new_tokens=1)
        cached.append(model.statistics.cached_tokens)
    assert cached == [0, 40, 0, 0, 176]


def test_an_edit_in_the_middle_resumes_from_a_checkpoint(each_layout, monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL", 96)
    engine, chat = engine_of(each_layout, step_tokens=32), random.Random(1).choices(range(95), k=480)
    alone(engine, greedy(chat, 2))
    edited = alone(engine, greedy([*chat[:300], 1, 2, 3], 8))
    assert edited.cached_tokens == 288
    assert edited.tokens == alone(engine_of(each_layout, prefix_cache=False), greedy(edited.tokens[:303], 8)).tokens


def test_a_checkpoint_outlasts_a_round_of_tool_calls(each_layout):
    source, engine = random.Random(2), engine_of(each_layout, step_tokens=32)
    tokens = STEM
    for _ in range(8):
        tokens = alone(engine, greedy(tokens, 6)).tokens + source.choices(range(95), k=40)
    assert alone(engine, greedy([*STEM[:-2], 1, 2, 3], 1)).cached_tokens >= 112


@pytest.mark.parametrize(
    ("length", "message_ends", "want"),
    [
        (100, [50], [0, 80]),
        (10000, [], [0, 4096, 8192, 9984]),
        (1000, [20, 300, 500, 700, 990], [0, 288, 688, 992]),
        (12000, [600, 1000, 3000, 3500, 11000], [0, 592, 2992, 7088, 10992, 11984]),
    ],
)
def test_where_checkpoints_are(length, message_ends, want):
    assert checkpoints.positions(greedy([0] * length, 4, message_ends=message_ends), 0) == want


def test_a_chat_names_the_ends_of_its_messages(model):
    tokens = model.tokenize([SYSTEM, user("Why?")])
    (request,) = model._requester.requests([tokens], SamplingOptions())
    assert [model.detokenize([tokens[end]]) for end in request.message_ends] == ["<|turn|>", "<|end|>"] * 2 + [
        "<|turn|>"
    ]


def test_another_salt_shares_nothing(each_layout):
    engine = engine_of(each_layout)
    cached = [alone(engine, greedy(STEM, 1, cache_salt=salt)).cached_tokens for salt in (b"a", b"b", b"a")]
    assert cached == [0, 0, 112]
