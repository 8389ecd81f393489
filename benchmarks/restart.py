"""The first token of a chat of 8000 tokens from a server that has just started, without and with `--cache-dir`.

python benchmarks/restart.py HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32      # further flags go to the server
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import requests

TOKENS, REPLY = 8000, 32


def long_chat(url):
    """A question about each paragraph of the documentation, for as many as fit."""
    text = "".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    chat = []
    for start in range(0, len(text), 300):
        chat.append({"role": "user", "content": text[start : start + 300]})
        if requests.post(f"{url}/tokenize", json={"messages": chat}).json()["count"] >= TOKENS:
            return chat
        chat.append({"role": "assistant", "content": "Go on."})


def start_and_ask(folder):
    command = [sys.executable, "-m", "tilewave", "serve", *sys.argv[1:], "--port", "0", "--cache-dir", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        url = next(found[1] for line in server.stderr if (found := re.search(r"at (http\S+)/v1", line)))
        client, chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), long_chat(url)
        settings = {"temperature": 0, "max_tokens": REPLY, "stream": True, "stream_options": {"include_usage": True}}
        started = time.perf_counter()
        chunks = client.chat.completions.create(model="any", messages=chat, **settings)
        first, seconds = next(chunks), time.perf_counter() - started
        *others, last = chunks
        server.terminate()
    print(
        f"{last.usage.prompt_tokens} tokens, {last.usage.prompt_tokens_details.cached_tokens} cached: {seconds:.2f} s"
    )
    return seconds, "".join(chunk.choices[0].delta.content or "" for chunk in (first, *others))


with tempfile.TemporaryDirectory() as folder:
    (computed, reply), (cached, again) = start_and_ask(folder), start_and_ask(folder)
    size = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
print(
    f"{computed / cached:.1f} times as soon, from {size / 2**20:.0f} MiB, with",
    "the same reply" if reply == again else "another reply",
)
