import os
import re
from pathlib import Path

import pytest
from serving import serving
from support import python, torchrun
from tiny import typist

ROOT = Path(__file__).parents[1]
CLIENT = ROOT / "benchmarks/server_speed.py"
OUTPUTS = {
    "transformers_model.py": "One, two, three, four, five, ",
    "continuous_batching.py": "All 6 requests match",
    "shared_prefix.py": "The merged parts match",
    "sharded_context.py": "2 shards match",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, request):
    if "SmolLM2" in path.read_text():
        request.getfixturevalue("smollm")  # which skips the test if that model is out of reach
    model = [os.environ["TILEWAVE_TEST_MODEL"]] if "TILEWAVE_TEST_MODEL" in os.environ else []
    result = (torchrun if "torchrun" in path.read_text() else python)(path, *model)
    assert result.returncode == 0, result.stderr
    assert OUTPUTS[path.name] in result.stdout


def test_the_client_that_times_a_server(tmp_path):
    typist(tmp_path)
    with serving(tmp_path) as server:
        sizes = "--clients", 3, "--prompt", 20, "--reply", 5, "--prefix", 64, "--repeats", 1
        result = python(CLIENT, f"{server.url}/v1", *sizes)
    assert result.returncode == 0, result.stderr
    assert "3 clients: 15 tokens generated" in result.stdout
    assert re.findall(r"a (\w+) prefix.* (\d+) tokens cached", result.stdout) == [("new", "0"), ("repeated", "64")]


def examples_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples_of(page)]
PRINTED = {"README": " back end", "api": "gfx1151", "models": "Paris"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_python_of_a_page(page, request):
    code = examples_of(page)
    if "SmolLM2" in code:
        if "TILEWAVE_TEST_MODEL" in os.environ:
            pytest.skip("a copy may have fewer layers, and know less")
        code = code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(request.getfixturevalue("smollm"))))
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
    assert PRINTED.get(page.stem, "") in result.stdout
