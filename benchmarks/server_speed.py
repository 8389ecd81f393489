"""Times a running server from its clients' side: many streams at once, and the wait for a first token."""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8080/v1")
parser.add_argument("--clients", type=int, default=64)
parser.add_argument("--prompt", type=int, default=512, help="tokens that each client sends")
parser.add_argument("--reply", type=int, default=512, help="tokens that each client asks for")
parser.add_argument("--prefix", type=int, default=4096, help="tokens before a first token")
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()


def new_tokens(count: int) -> list[int]:
    """Not seeded, so that no run finds an earlier one's prompts in the cache. Any vocabulary has these ids."""
    return random.choices(range(10, 90), k=count)


def complete(prompt: list[int], tokens: int) -> dict:
    """Read a stream to its end, and return its usage."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    request = Request(f"{options.url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as response:
        events = [line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {")]
    if "error" in (last := json.loads(events[-1])):
        raise SystemExit(last["error"]["message"])
    return last["usage"]


def stream_together() -> tuple[float, int]:
    """The seconds from the first request to the last token, and the tokens generated."""
    prompts = [new_tokens(options.prompt) for _ in range(options.clients)]
    with ThreadPoolExecutor(options.clients) as clients:
        started = time.perf_counter()
        usages = list(clients.map(lambda prompt: complete(prompt, options.reply), prompts))
        return time.perf_counter() - started, sum(usage["completion_tokens"] for usage in usages)


def first_token(prefix: list[int]) -> tuple[float, int]:
    """The seconds until one token has answered a short question after the prefix, and the tokens that were cached."""
    prompt, started = prefix + new_tokens(32), time.perf_counter()
    usage = complete(prompt, 1)
    return time.perf_counter() - started, usage["prompt_tokens_details"]["cached_tokens"]


def median_of(measure) -> tuple[float, int]:
    measure()  # which compiles kernels and captures graphs
    return statistics.median_low(measure() for _ in range(options.repeats))


seconds, generated = median_of(stream_together)
rate = (options.clients * options.prompt + generated) / seconds
print(f"{options.clients} clients: {generated} tokens generated in {seconds:.3f} s, {rate:.0f} tokens/s with prompts")

shared = new_tokens(options.prefix)
for name, prefix in (("new", lambda: new_tokens(options.prefix)), ("repeated", lambda: shared)):
    seconds, cached = median_of(lambda prefix=prefix: first_token(prefix()))
    print(f"First token after a {name} prefix: {seconds * 1000:.1f} ms, with {cached} tokens cached")
