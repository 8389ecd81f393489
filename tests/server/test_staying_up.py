"""Bad requests, strangers, clients that leave or stall, and shutting down."""

import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from serving import ask, begin, serving
from support import tilewave
from tiny import typist

import tilewave as tw

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "a secret"}], "max_tokens": 3}
ENDLESS = {"prompt": "a", "max_tokens": 30000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    typist(path := tmp_path_factory.mktemp("typist"), max_position_embeddings=30000)
    (path / "generation_config.json").write_text('{"temperature": 0.7, "top_k": 1}')
    return path


@pytest.fixture(scope="module")
def model(folder):
    return tw.load(folder, dtype="float32")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as running:
        yield running
        assert "secret" not in running.log
        assert "Traceback" not in running.log


BAD = [
    (CHAT, b"{", "Invalid JSON"),
    (CHAT, b"\xff\xfe", "Invalid JSON"),
    (CHAT, b"[" * 10**5, "Invalid JSON"),
    (CHAT, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "Invalid JSON"),
    (CHAT, b"[]", "the body"),
    (CHAT, {}, "messages"),
    (CHAT, HELLO | {"messages": [{"role": "user"}]}, "content"),
    (
        CHAT,
        HELLO | {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        "fetches no URL",
    ),
    (CHAT, HELLO | {"logit_bias": {"97": 5}}, "logit_bias: its tokens"),
    (CHAT, HELLO | {"mirostat": 2}, "mirostat"),
    (CHAT, HELLO | {"temperature": float("nan")}, "temperature"),
    (CHAT, HELLO | {"n": 65}, "n:"),
    (CHAT, HELLO | {"stop": ""}, "stop"),
    (CHAT, HELLO | {"messages": [{"role": "user", "content": "a secret", "tool_calls": 1}]}, "tool_calls"),
    (CHAT, HELLO | {"tool_choice": "required"}, "not among tools"),
    (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, "schema is missing"),
    (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, "no variable"),
    (COMPLETE, {"prompt": [5, 97]}, "96"),
    (COMPLETE, {"prompt": []}, "prompt"),
    (COMPLETE, {"prompt": "a" * 30001, "stream": True}, "maximum context length is 30000"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, "suffix"),
]


@pytest.mark.parametrize(("path", "body", "words"), BAD, ids=[row[2] for row in BAD])
def test_a_bad_request_is_named(server, path, body, words):
    status, reply = ask(server, path, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert words in reply["error"]["message"]


def test_the_files_settings_and_harmless_parameters(server, model):
    extras = {"user": "a", "logit_bias": {}, "tools": None, "chat_template_kwargs": {"enable_thinking": False}}
    extras |= {"reasoning_effort": "high", "verbosity": "low", "mirostat": 0, "typical_p": 1.0, "mirostat_tau": 5}
    want = model.generate(HELLO["messages"], max_new_tokens=3, template_args={"enable_thinking": False})
    assert ask(server, CHAT, HELLO | extras)[1]["choices"][0]["message"]["content"] == want  # since its top_k is 1
    assert ask(server, "/v1/rerank", {})[0] == 404


def test_a_body_past_the_limit(server):
    assert ask(server, CHAT, b"", **{"Content-Length": "9000000"})[0] == 413
    assert ask(server, CHAT, iter([b" " * 2**20] * 8 + [b" "]))[0] == 413


def test_pages_of_other_sites(server):
    assert ask(server, CHAT, HELLO, Origin="https://site.example")[0] == 403
    assert ask(server, CHAT, HELLO, Origin="null")[0] == 403
    assert ask(server, "/v1/models", Host="site.example:8080")[0] == 403
    assert ask(server, "/health", Host="localhost:8080") == (200, {"status": "ok"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    with closing(begin(server, COMPLETE, ENDLESS | {"stream": stream, "n": 2})):
        server.wait_for("tilewave_sequences_running", 2)
        assert ask(server, CHAT, HELLO)[0] == 200  # while that one reads nothing
        assert server.metric("tilewave_pages_in_use") > 0
    server.wait_for("tilewave_pages_in_use", 0)
    assert server.metric('tilewave_tokens_total{kind="generated"}') < 30000


def test_a_request_that_fails_takes_no_other(folder, model):
    with (
        serving(folder, "--cache-tokens", 256) as server,
        closing(begin(server, COMPLETE, {"prompt": "b", "max_tokens": 200})) as other,
    ):
        status, reply = ask(server, COMPLETE, {"prompt": "a" * 300})
        assert (status, "out of memory" in reply["error"]["message"]) == (503, True)
        assert json.load(other.getresponse())["choices"][0]["text"] == model.generate("b", max_new_tokens=200)
        with closing(begin(server, COMPLETE, ENDLESS | {"stream": True})) as growing:
            *_, error, done = growing.getresponse().read().decode().strip().split("\n\n")
        assert ("out of memory" in error, done) == (True, "data: [DONE]")


def test_keys_origins_the_queue_and_sigterm(folder):
    page, key = "https://site.example", {"Authorization": "Bearer key"}
    slowly = "-dev", "cpu", "-np", 1  # on a GPU the queue would empty before it was seen
    with serving(folder, "--api-key", "key", "--allow-origin", page, "--queue", 1, *slowly) as server:
        statuses = [ask(server, CHAT, HELLO, **own)[0] for own in ({}, {"Authorization": "Bearer kéy"}, key)]
        assert [*statuses, ask(server, "/metrics")[0], ask(server, "/health")[0]] == [401, 401, 200, 401, 200]
        with closing(
            begin(server, CHAT, method="OPTIONS", Origin=page, **{"Access-Control-Request-Method": "POST"})
        ) as own:
            assert own.getresponse().getheader("access-control-allow-origin") == page
        assert ask(server, CHAT, HELLO, Origin=f"{page}.net", **key)[0] == 403

        under_way = [begin(server, COMPLETE, {"prompt": "a", "max_tokens": 1500}, **key) for _ in range(2)]
        server.wait_for("tilewave_sequences_waiting", 1)
        assert ask(server, CHAT, HELLO, **key)[0] == 429
        server.process.send_signal(signal.SIGTERM)
        assert [json.load(own.getresponse())["usage"]["completion_tokens"] for own in under_way] == [1500] * 2
        assert server.process.wait(30) == 0


def test_a_port_that_is_taken(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = tilewave("serve", "-m", folder, "--port", taken.getsockname()[1])
    assert (result.returncode, "cannot listen" in result.stderr) == (2, True)


def test_another_address_is_warned_of(tmp_path):
    result = tilewave("serve", "-m", tmp_path, "--host", "0.0.0.0", "--port", 0)  # with no model, it never listens
    assert (result.returncode, "Give an --api-key" in result.stderr) == (2, True)


def test_sixty_four_clients_for_two_thousand_requests(server, model):
    prompts = [f"{'shared start ' * (number % 4)}{number}" for number in range(100)]
    right = dict(zip(prompts, model.generate(prompts, max_new_tokens=12), strict=True))

    def visit(seed):
        source = random.Random(seed)
        chance, body = source.random(), {"prompt": source.choice(prompts), "max_tokens": 12}
        if chance < 0.1:
            with closing(begin(server, COMPLETE, body | {"max_tokens": 9000, "stream": True})) as connection:
                return connection.getresponse().readline().startswith(b"data: {")
        if chance < 0.13:
            return ask(server, *source.choice(BAD)[:2])[0] == 400
        if chance < 0.14:
            return ask(server, CHAT, b"", **{"Content-Length": "9000000"})[0] == 413
        if chance < 0.6:
            return ask(server, COMPLETE, body)[1]["choices"][0]["text"] == right[body["prompt"]]
        with closing(begin(server, COMPLETE, body | {"stream": True})) as connection:
            *lines, _ = connection.getresponse().read().decode().strip().split("\n\n")
        return "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines) == right[body["prompt"]]

    sizes = []
    with ThreadPoolExecutor(64) as clients:
        for seeds in (range(600), range(600, 2000)):
            assert all(clients.map(visit, seeds))
            server.wait_for("tilewave_pages_in_use", 0)
            sizes.append(server.metric("process_resident_memory_bytes"))
    assert sizes[1] - sizes[0] < 2**25


def test_ctrl_c_ends_the_replies_and_the_server(folder):
    with serving(folder) as server, closing(begin(server, COMPLETE, ENDLESS | {"stream": True})) as connection:
        stream = connection.getresponse()
        server.process.send_signal(signal.SIGINT)
        assert "shutting down" in stream.read().decode()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_each_key_has_its_own_prefix_cache(folder):
    def cached(key, prompt="The PIN is 4711. " * 9, **more):
        _, reply = ask(server, COMPLETE, {"prompt": prompt, "max_tokens": 1, **more}, **{"x-api-key": key})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with serving(folder, "--api-key", "one", "--api-key", "two") as server:
        assert [cached(key) for key in ("one", "two", "one", "two")] == [False, False, True, True]
        assert not cached("one", cache_prompt=False)
        assert [cached("one", "b" * 99, cache_prompt=is_kept) for is_kept in (False, True, True)] == [
            False,
            False,
            True,
        ]


def test_prompt_log_probabilities(server, model):
    tokens = model.tokenize("The quick brown fox. " * 30)
    want = model.logits(tokens).log_softmax(1).cpu()
    for count in (0, 1):
        body = {"prompt": [tokens], "echo": True, "logprobs": 1, "max_tokens": count}
        (choice,) = ask(server, COMPLETE, body)[1]["choices"]
        first, *got = choice["logprobs"]["token_logprobs"]
        assert (first, len(got), choice["text"][:9]) == (None, len(tokens) - 1 + count, "The quick")
        assert got[: len(tokens) - 1] == pytest.approx(want[range(len(tokens) - 1), tokens[1:]].tolist(), abs=1e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert best == pytest.approx(want.amax(1)[: len(best)].tolist(), abs=1e-3)
        assert choice["logprobs"]["text_offset"] == list(range(len(tokens) + count))


def test_logit_bias(server, model):
    (token,) = model.tokenize("z")
    assert (
        ask(server, COMPLETE, {"prompt": "a", "max_tokens": 5, "logit_bias": {token: 100}})[1]["choices"][0]["text"]
        == "zzzzz"
    )


def test_tokens_and_properties(server, model):
    tokens = ask(server, "/tokenize", {"content": "a<|turn|>b"})[1]["tokens"]
    assert (tokens, ask(server, "/detokenize", {"tokens": tokens})[1]["content"]) == (
        model.tokenize("a<|turn|>b"),
        "a<|turn|>b",
    )
    assert ask(server, "/tokenize", {"messages": HELLO["messages"]})[1]["tokens"] == model.tokenize(HELLO["messages"])
    properties = ask(server, "/props")[1]
    assert (properties["default_generation_settings"]["n_ctx"], properties["total_slots"]) == (30000, 64)


def test_a_template_from_a_file(folder, model, tmp_path):
    text, path = "{{ greeting }}\r\n{%- for message in messages %}{{ message.content }}{% endfor %}\r\n", tmp_path / "t"
    path.write_bytes(text.encode("utf-8-sig"))
    with serving(folder, "--chat-template-file", path, "--chat-template-kwargs", '{"greeting": "Hi, "}') as server:
        assert ask(server, "/tokenize", {"messages": HELLO["messages"]})[1]["tokens"] == model.tokenize("Hi, a secret")
    for saved in (text.encode("utf-16"), b"{% if %}"):
        path.write_bytes(saved)
        result = tilewave("serve", "-m", folder, "--chat-template-file", path)
        assert (result.returncode, "is no Jinja template in UTF-8" in result.stderr) == (2, True)
