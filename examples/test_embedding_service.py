"""Starts the embedding service on loopback, and uses it as its clients and operators would."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

HERE = Path(__file__).parent
SENTENCES = (HERE / "sentences.txt").read_text(encoding="utf-8").splitlines()
OPTIONS = """queue_size = 16
overload = "error"
batching = { pad = { sequence_length = 0 }, split = true }
"""


class Service:
    def __init__(self, folder):
        self.model, self.log = folder / "model.onnx", folder / "log"
        self.weights = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        self.model.symlink_to(self.weights)
        (folder / "options.toml").write_text(OPTIONS, encoding="utf-8")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        flags = ["--port", str(self.port), "--model", self.model, "--options", "options.toml"]
        command = [sys.executable, HERE / "embedding_service.py", *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def call(self, method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as client:
            client.request(method, path, json.dumps(body), {"Content-Type": "application/json"})
            response = client.getresponse()
            return response.status, response.read().decode()

    def embed(self, *texts):
        status, body = self.call("POST", "/embed", {"texts": texts})
        assert status == 200, body
        return np.array(json.loads(body)["embeddings"])

    def metric(self, name):
        return float(
            re.search(rf"(?m)^ortkit_pool_{name}.* (\S+)$", self.call("GET", "/metrics")[1])[1]
        )

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                if condition():
                    return
            time.sleep(0.02)
        pytest.fail(self.log.read_text())


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    service = Service(tmp_path_factory.mktemp("service"))
    try:
        service.wait_until(lambda: service.call("GET", "/ready")[0] == 200)
        yield service
    finally:
        service.process.kill()
        service.process.wait()


def test_a_query_finds_its_sentence(service):
    (query,) = service.embed("Why do I lie awake at night?")
    nearest = SENTENCES[np.argmax(service.embed(*SENTENCES) @ query)]
    assert "keep you awake" in nearest or "fall asleep" in nearest


def test_a_reload_under_load_loses_and_changes_nothing(service):
    expected, answered = service.embed(*SENTENCES), service.metric("latency_seconds_count")
    with ThreadPoolExecutor(13) as clients:
        reloading = clients.submit(service.call, "POST", "/reload")
        while not reloading.done():
            vectors = np.concatenate(list(clients.map(service.embed, SENTENCES)))
            np.testing.assert_allclose(vectors, expected, atol=1e-4)
            answered += len(SENTENCES)
    assert reloading.result()[0] == 200
    assert service.metric("latency_seconds_count") == answered
    assert service.metric("padded_cells_total") > 0


def test_a_failed_reload_leaves_it_serving(service):
    service.model.unlink()
    service.model.write_bytes(os.urandom(100))
    status, body = service.call("POST", "/reload")
    assert (status, "still serving" in body) == (500, True)
    assert service.embed("Still here").shape == (1, 384)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"texts": ["word " * 600]}, "512"),
        ({"texts": []}, "at least 1"),
        ({"texts": [3]}, "valid string"),
        ({"texts": ["\ud800"]}, "valid string"),
        ({"text": "a"}, "required"),
    ],
)
def test_bad_input_is_the_clients_fault(service, body, message):
    status, answer = service.call("POST", "/embed", body)
    assert (status, message in answer) == (422, True), answer


def test_overload_is_refused_at_once(service):
    body = {"texts": ["word " * 400]}
    with ThreadPoolExecutor(64) as clients:
        statuses = Counter(
            clients.map(lambda _: service.call("POST", "/embed", body)[0], range(64))
        )
    assert statuses.keys() == {200, 503}
    assert service.metric('requests_total{outcome="rejected"') == statuses[503]


def test_last_of_all_it_answers_what_it_took_and_stops(service):
    with ThreadPoolExecutor(1) as client:
        slow = client.submit(service.embed, *["word " * 200] * 32)
        service.wait_until(lambda: slow.done() or service.metric("running"))
        service.process.terminate()
        assert len(slow.result()) == 32
    # uvicorn raises the signal again once it has shut down.
    assert service.process.wait(60) in (0, -signal.SIGTERM)
    log = service.log.read_text()
    assert "Application shutdown complete" in log
    assert "Traceback" not in log
