"""Finding a model by name, and fetching it from a stand-in for the hub."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import tilewave
from tiny import reciter, typist

from tilewave.loading import catalog, estimates
from tilewave.loading.options import LoadOptions
from tilewave.runtime import memory


class Hub(BaseHTTPRequestHandler):
    """It has one repository. Its Q4_0 file never ends."""

    def do_HEAD(self):
        is_listing = "/tree/" in self.path
        listing = [{"type": "file", "path": f"m-{quant}.gguf", "size": 1, "oid": "0"} for quant in ("Q8_0", "Q4_0")]
        self.body = json.dumps(listing).encode() if is_listing else self.server.model
        self.send_response(200 if "someone/m/" in self.path else 404)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(self.path.encode()).hexdigest()}
        headers |= {"Content-Length": len(self.body) + ("Q4_0" in self.path), "X-Error-Code": "RepoNotFound"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)
        if "Q4_0" in self.path:
            self.server.is_stalled.set()
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model, server.is_stalled = reciter(tmp_path / "m.gguf", "abc").read_bytes(), threading.Event()
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_fetch_list_and_run_again(hub):
    assert "no models here yet" in tilewave("models", **hub.environment).stderr
    assert tilewave("run", "someone/m", "-p", "a", **hub.environment).stdout == "bc\n"
    (row,) = json.loads(tilewave("models", "--json", **hub.environment).stdout)["models"]
    assert [row[name] for name in ("name", "bytes", "architecture", "fits")] == [
        "someone/m:Q8_0",
        len(hub.model),
        "llama",
        "yes",
    ]
    again = tilewave("run", row["name"], "--raw", "-p", "a", **hub.environment)
    assert (again.stdout, len(again.stderr.splitlines())) == ("bc\n", 1), again.stderr
    for name, advice in [
        ("someone", "Did you mean someone/m:Q8_0?"),
        ("llama3.2:3b", "Type a name from `tilewave models`"),
    ]:
        wrong = tilewave("run", name, **hub.environment)
        assert (wrong.returncode, advice in wrong.stderr, len(wrong.stderr.splitlines())) == (2, True, 1), wrong.stderr


@pytest.mark.parametrize("command", [["run"], ["serve", "--port", "0"]], ids=["run", "serve"])
def test_ctrl_c_stops_a_download(command, hub):
    whole = [sys.executable, "-m", "tilewave", *command, "someone/m:Q4_0"]
    heeds = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        whole, env=os.environ | hub.environment, stderr=subprocess.PIPE, text=True, **heeds
    ) as process:
        try:
            assert hub.is_stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert (process.wait(5), "Traceback" in process.stderr.read()) == (130, False)
        finally:
            process.kill()
    assert json.loads(tilewave("models", "--json", **hub.environment).stdout)["models"] == []


def test_the_names_in_a_folder(tmp_path):
    ggufs = {
        "top-Q4_0.gguf": "top-Q4_0",
        "mmproj-top.gguf": None,
        "one model/m-Q8_0.gguf": "one model",
        "one model/mtp-m-Q8_0.gguf": None,
        "maker/two/m-Q4_0.gguf": "maker/two/m-Q4_0",
        "maker/two/m-Q8_0.gguf": "maker/two/m-Q8_0",
        "whole-00001-of-00002.gguf": "whole",
        "whole-00002-of-00002.gguf": None,
        "half-00001-of-00002.gguf": None,
        "._top-Q4_0.gguf": None,
    }
    for name in ggufs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        reciter(tmp_path / name, "abc")
    typist(tmp_path / "typist")
    typist(tmp_path / "no weights")
    (tmp_path / "no weights/model.safetensors").unlink()
    assert catalog.in_folder(tmp_path).keys() == {"typist", *filter(None, ggufs.values())}

    environment = {"HF_HUB_CACHE": str(tmp_path / "hub"), "TILEWAVE_MODELS_DIR": str(tmp_path)}
    listed = tilewave("models", **environment)
    assert "| unusable" in next(line for line in listed.stdout.splitlines() if "whole" in line)
    assert listed.stderr.startswith("whole: ")
    for source in ("maker/two/m-Q4_0", tmp_path / "one model"):
        assert tilewave("run", source, "-p", "a", "--spec-type", "none", **environment).stdout == "bc\n"
    several = tilewave("run", tmp_path / "maker/two").stderr
    assert several.endswith(f"name one of the files, such as {tmp_path}/maker/two/m-Q4_0.gguf\n")


def test_a_model_that_does_not_fit(tmp_path, monkeypatch):
    typist(tmp_path / "typist")
    model, options = catalog.in_folder(tmp_path)["typist"], LoadOptions(device="cpu")
    for share, verdict in [(0.9, "no"), (1.1, "yes")]:
        monkeypatch.setattr(memory, "on_host", lambda share=share: int(share * model.size))
        assert estimates.fits(model.open(None), options) == verdict
