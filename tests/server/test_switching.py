"""A server with no model of its own."""

import asyncio
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import ask, serving
from tiny import reciter, typist

from tilewave.loading import estimates
from tilewave.loading.options import LoadOptions
from tilewave.runtime import memory
from tilewave.server.served import Defaults
from tilewave.server.switching import LocalModels

CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Each GGUF model answers a question with its own letters."""
    home = tmp_path_factory.mktemp("home")
    repository = home / "hub" / "models--someone--m-GGUF"
    for folder in (home / "models", repository / "refs", snapshot := repository / "snapshots" / ("a" * 40)):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    for path, script in [
        (home / "models/a.gguf", "?ab"),
        (home / "models/c.gguf", "?cd"),
        (snapshot / "m-Q8_0.gguf", "?ef"),
    ]:
        reciter(path, script, template=CONTENTS)
    reciter(home / "outside.gguf", "?gh", template=CONTENTS)
    (home / "models/damaged.gguf").write_bytes(b"GGUF")
    typist(home / "models/typist", max_position_embeddings=4096)
    return home


def started(home, *flags):
    return serving(
        None, "--models-dir", home / "models", "--temp", 0, *flags, HF_HUB_CACHE=str(home / "hub"), HF_HUB_OFFLINE="1"
    )


def chat(server, model, text="?", **more):
    return server.client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **more)


def answer(server, model):
    return chat(server, model).choices[0].message.content


def loaded(server):
    return {card.id for card in server.client.models.list() if card.loaded}


def test_the_least_recently_used_goes(home):
    with started(
        home, "--models-max", 2, *["--jinja", "-cb", "-np", "-1", "--cache-reuse", "256", "-sm", "layer", "--metrics"]
    ) as server:
        assert [card.id for card in server.client.models.list()] == [
            "a",
            "c",
            "damaged",
            "someone/m-GGUF:Q8_0",
            "typist",
        ]
        assert "model_alias" not in ask(server, "/props?model=a")[1]
        assert [answer(server, name) for name in ("a", "c", "a", "someone/m-GGUF:Q8_0")] == ["ab", "cd", "ab", "ef"]
        assert loaded(server) == {"a", "someone/m-GGUF:Q8_0"}
        assert ask(server, "/props?model=a")[1]["model_alias"] == "a"

        paths = [
            home / "outside.gguf",
            home / "models/a.gguf",
            "../outside",
            "random:qwen2-0.5b",
            "someone/m-GGUF:Q4_0",
        ]
        for name in paths:
            with pytest.raises(openai.NotFoundError, match="no model named"):
                answer(server, str(name))
        with pytest.raises(openai.NotFoundError, match="did you mean typist"):
            answer(server, "Typst")
        with pytest.raises(openai.BadRequestError, match="damaged"):
            answer(server, "damaged")
        assert ask(server, "/tokenize", {"content": "a"})[0] == 400
        assert loaded(server) == {"a", "someone/m-GGUF:Q8_0"}

        later = shutil.copy(home / "outside.gguf", home / "models/later.gguf")
        assert answer(server, "later") == "gh"
        later.unlink()


def test_memory_decides_which_models_stay(home, monkeypatch):
    """Each model claims 40 GiB of the 100, of which 10 are for a chat."""
    free = [100 * 2**30]
    monkeypatch.setattr(memory, "available", lambda device: free[0])
    monkeypatch.setattr(estimates, "demand", lambda checkpoint, options: estimates.Demand(40 * 2**30, 10 * 2**30))
    models = LocalModels(home / "models", LoadOptions(device="cpu"), Defaults({}, {}, None), 9)

    async def after(name):
        async with models.using(name):
            return [served.name for served in models.loaded]

    async def steps():
        assert [await after(name) for name in ("a", "c", "typist")] == [["a"], ["a", "c"], ["c", "typist"]]
        free[0] = 2**30
        assert await after("c") == ["c"]
        async with asyncio.timeout(60):
            await asyncio.gather(*map(after, ["a", "c", "typist"] * 3))
        assert len(models.loaded) == 1

    asyncio.run(steps())
    models.loaded[0].close()


def test_a_model_is_unloaded_after_its_replies_end(home):
    with started(home, "--models-max", 1, "--spec-type", "none") as server, ThreadPoolExecutor(12) as clients:
        stream = chat(server, "typist", stream=True, max_tokens=3000, stream_options={"include_usage": True})
        next(stream)
        others = clients.map(lambda name: answer(server, name), "ac" * 6)
        assert (list(stream)[-1].usage.completion_tokens, list(others)) == (3000, ["ab", "cd"] * 6)
        server.wait_for_log("Unloaded typist")


def test_a_hundred_switches_leave_memory_flat(home):
    with started(home, "--models-max", 1) as server:
        sizes = []
        for _ in range(55):
            assert answer(server, "a") == "ab"
            assert chat(server, "typist", max_tokens=4).usage.completion_tokens == 4
            sizes.append(server.megabytes)
        assert server.log.count("Unloaded") >= 108
        assert min(sizes[-10:]) - min(sizes[:10]) < 5, sizes


def test_prompts_survive_a_switch_a_restart_and_a_kill(home, tmp_path):
    def cached(server, text, **more):
        return chat(
            server, "typist", text * 100, max_tokens=4, extra_body=more
        ).usage.prompt_tokens_details.cached_tokens

    flags = "--models-max", 1, "--cache-dir", tmp_path
    with started(home, *flags) as server:
        assert [cached(server, "one"), answer(server, "a"), cached(server, "one") > 300] == [0, "ab", True]
        cached(server, "two")
        cached(server, "secret", cache_prompt=False)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    with started(home, *flags) as server:
        assert [cached(server, "two") > 300, cached(server, "two", cache_salt="another"), cached(server, "secret")] == [
            True,
            0,
            0,
        ]
        count = len(list(tmp_path.glob("*/*.blocks")))
        cached(server, "six")
        time.sleep(2)
        assert len(list(tmp_path.glob("*/*.blocks"))) > count
    with started(home, *flags) as server:
        assert cached(server, "six") > 300
