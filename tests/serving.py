"""A real server in a process of its own, on a free port of the loopback address."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import psutil


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        while not (found := re.search(r"at (http://127\.0\.0\.1:(\d+))/v1", self.log)):
            assert process.poll() is None, self.log
            time.sleep(0.1)
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def metric(self, name):
        request = urllib.request.Request(f"{self.url}/metrics", headers={"Authorization": "Bearer key"})
        with urllib.request.urlopen(request) as response:
            found = re.search(rf"^{re.escape(name)} (\S+)", response.read().decode(), re.MULTILINE)
        return float(found[1]) if found else 0.0

    @property
    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    def wait_for_log(self, pattern):
        deadline = time.monotonic() + 90
        while not re.search(pattern, self.log):
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.02)


@contextmanager
def serving(model, *flags, **environment):
    command = [sys.executable, "-m", "tilewave", "serve", "--port", 0, "-t", 1, "--dtype", "float32"]
    command += [*(["-m", model] if model else []), *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(map(str, command), stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()


def begin(server, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    method = headers.pop("method", "GET" if body is None else "POST")
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def ask(server, path, body=None, **headers):
    with closing(begin(server, path, body, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())
