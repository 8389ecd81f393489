"""Oversized and pathological requests, beside a stream that must go on."""

import json
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from scripted import reciter
from serving import ask, begin, serving

CHAT, COMPLETE, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "a"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def with_schema(schema):
    return COMPLETE, {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_tools(schemas, strict=False):
    functions = (
        {"name": f"f{number}", "parameters": schema, "strict": strict} for number, schema in enumerate(schemas)
    )
    return CHAT, {"messages": [USER], "tools": [{"function": function} for function in functions]}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {str(number): {"anyOf": [{"$ref": f"#/$defs/{number + 1}"}]} for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "integer"}}}


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


REQUESTS = {
    "a long text": lambda: (COMPLETE, {"prompt": "1" * 8_000_000}),
    "a long message with marks": lambda: (CHAT, {"messages": [USER | {"content": "a <|turn|>" * 700_000}]}),
    "a long text to count": lambda: ("/tokenize", {"content": "1" * 8_000_000}),
    "many tokens": lambda: (COMPLETE, {"prompt": [1] * 1_000_000}),
    "a mistyped list": lambda: (COMPLETE, {"prompt": [1] * 1_000_000 + [None]}),
    "many prompts": lambda: (COMPLETE, {"prompt": ["a"] * 1_000_000}),
    "many long prompts": lambda: (COMPLETE, {"prompt": ["a" * 65_000] * 63 + ["a" * 66_000]}),
    "mistyped messages": lambda: (CHAT, {"messages": [1] * 1_000_000}),
    "many messages": lambda: (CHAT, {"messages": [USER] * 200_000}),
    "many items": lambda: (RESPONSES, {"input": [USER] * 200_000}),
    "many results": lambda: (
        MESSAGES,
        {"max_tokens": 1, "messages": [USER | {"content": [{"type": "tool_result"}] * 300_000}]},
    ),
    "many calls": lambda: (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * 300_000}]}),
    "many lists": lambda: (CHAT, {"messages": [USER], "metadata": [[]] * 2_000_000}),
    "many parameters": lambda: (CHAT, {"messages": [USER]} | {f"p{number}": 1 for number in range(500_000)}),
    "many biases": lambda: (CHAT, {"messages": [USER], "logit_bias": {f"x{number}": 1 for number in range(500_000)}}),
    "many stops": lambda: (CHAT, {"messages": [USER], "stop": [1] * 1_000_000}),
    "many tools": lambda: with_tools([{}] * 10_000),
    "large tools": lambda: with_tools([{"enum": [[]] * 900}] * 500),
    "large strict tools": lambda: with_tools([{"description": "a" * 10_000}] * 500, strict=True),
    "a deep tool": lambda: with_tools([nested(150)]),
    "deep arguments": lambda: (CHAT, {"messages": [USER, call('{"a":' * 900 + "1" + "}" * 900), USER]}),
    "a deep schema": lambda: with_schema(nested(150)),
    "a chain of references": lambda: with_schema(chain(1300)),
    "a circle of references": lambda: with_schema({"allOf": [{"$ref": "#"}, {"$ref": "#"}], "type": "object"}),
    "a product of choices": lambda: with_schema(
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
    ),
    "a long pattern": lambda: with_schema({"type": "string", "pattern": "a?" * 12_000}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(reciter(tmp_path_factory.mktemp("reciter"), {"question": ["Yes."]})) as running:
        assert ask(running, *with_schema({"type": "boolean"}))[0] == ask(running, CHAT, {"messages": [USER]})[0] == 200
        yield running
        assert "Traceback" not in running.log


def mebibytes(server):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def refuse(server, path, body):
    """The status, the seconds and the MiB that it took. A stream and `/health` are read all the while."""
    endless = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True, "stream": True}
    with closing(begin(server, COMPLETE, endless)) as connection, ThreadPoolExecutor(1) as pool:
        stream, sizes, started = connection.getresponse(), [mebibytes(server)], time.monotonic()
        answer = pool.submit(lambda: (ask(server, path, body)[0], time.monotonic() - started))
        while len(sizes) < 3 or not answer.done():
            assert (stream.readline()[:7], stream.readline(), ask(server, "/health")[0]) == (b"data: {", b"\n", 200)
            sizes.append(mebibytes(server))
    return *answer.result(), max(sizes) - sizes[0]


@pytest.mark.parametrize("name", REQUESTS)
def test_it_is_refused_quickly_and_in_little_memory(server, name):
    if name == "deep arguments" and sys.version_info >= (3, 12):
        pytest.skip("this Python's JSON encoder has room for them, so they are served")
    path, body = REQUESTS[name]()
    for _ in range(5):  # a busy machine may slow some
        status, seconds, growth = refuse(server, path, json.dumps(body, separators=(",", ":")).encode())
        assert status in (400, 413)
        assert growth < 190
        if seconds < 1:
            break
    assert seconds < 1


def test_the_longest_chain_of_references_that_is_allowed(server):
    assert ask(server, *with_schema(chain(255)))[0] == 200


def test_a_stream_that_waits_gets_keep_alives(tmp_path):
    endless = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True}
    waiting = {CHAT: b": keep-alive\n", RESPONSES: b"event: response.created\n", MESSAGES: b"event: ping\n"}
    body = {"messages": [USER], "max_tokens": 1, "stream": True}
    with serving(reciter(tmp_path, {}), "-np", 1, "-dev", "cpu") as server, closing(begin(server, COMPLETE, endless)):
        server.wait_for("tilewave_sequences_running", 1)
        connections = [begin(server, path, body | ({"input": "a"} if path == RESPONSES else {})) for path in waiting]
        assert [connection.getresponse().readline() for connection in connections] == list(waiting.values())


def test_a_client_that_stops_reading_gives_up_its_place(tmp_path):
    word = "a" * 20000
    body = json.dumps({"messages": [USER], "stream": True, "max_tokens": 1000}).encode()
    with (
        serving(reciter(tmp_path, {"question": [word, word]}), "-np", 1, "--queue", 0) as server,
        socket.socket() as client,
    ):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", server.port))
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        client.recv(1)
        assert ask(server, COMPLETE, {"prompt": "a"})[0] == 429
        server.wait_for_log("has read nothing")
        assert ask(server, COMPLETE, {"prompt": "a"})[0] == 200
