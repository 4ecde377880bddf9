"""`tank serve` as a real process on a free loopback port."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "secret-key"


class Server:
    def __init__(self, url, process=None):
        self.url, self.process = url, process
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, headers=None):
        """Sends a request and returns its connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def samples(self):
        status, text = self.ask("/metrics")
        assert status == 200
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metrics(self):
        """Each metric's sum over its labels."""
        sums = Counter()
        for sample in self.samples():
            sums[sample.name] += sample.value
        return sums

    def outcomes(self, outcome):
        totals = (sample for sample in self.samples() if sample.name == "tank_requests_total")
        return sum(sample.value for sample in totals if sample.labels["outcome"] == outcome)

    def wait_until_idle(self):
        names = ("tank_kv_pages_used", "tank_queue_depth", "tank_running_sequences")
        wait_for(lambda: not any(map(self.metrics().__getitem__, names)))


class Gate:
    """Holds the engines of a server that was started with `env`, as server_hooks/ describes."""

    def __init__(self, folder):
        self._file, self.outside = folder / "gate", folder / "outside"
        paths = [str(Path(__file__).with_name("server_hooks")), *filter(None, [os.getenv("PYTHONPATH")])]
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TANK_TEST_GATE": str(self._file)}

    @contextlib.contextmanager
    def closed(self):
        self._file.write_text(str(time.monotonic()))
        try:
            yield
        finally:
            self._file.unlink()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@contextlib.contextmanager
def serving(bundle, *options, key=KEY, program=("-m", "tank_runtime"), **popen):
    command = [sys.executable, *program, "serve", bundle, "--port", 0, "--json", "--threads", 1]
    command += [*(["--api-key", key] if key else []), "--served-model-name", "toy", *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            line = process.stdout.readline()
            assert line, "the server did not start"
            server = Server(json.loads(line)["url"], process)
            with server.client:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
