import pytest
import transformers
from tiny import DELTA_NET, SMALL, random_model, typist

import tilewave as tw
from tilewave.runtime import memory

LAYOUTS = {
    "pages": ("llama", {}),
    "window": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "states": ("qwen3_5_text", DELTA_NET),
}


@pytest.fixture(scope="session", params=LAYOUTS)
def each_layout(request, tmp_path_factory):
    """A model with each kind of KV cache."""
    kind, settings = LAYOUTS[request.param]
    path = tmp_path_factory.mktemp(kind)
    random_model(path, transformers.AutoConfig.for_model(kind, **SMALL | settings))
    return tw.load(path, dtype="float32", context=512)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("typist")
    typist(path)
    return path


@pytest.fixture
def model(folder):
    return tw.load(folder, dtype="float32", context=512)


@pytest.fixture
def host_tier(monkeypatch):
    """Engines that are made from here on treat their device's memory as apart from the host's."""
    monkeypatch.setattr(memory, "shares_host_memory", lambda device: False)
