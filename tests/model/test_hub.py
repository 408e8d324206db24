"""hf:// addresses, through the real client and a Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest

import graphs
import ortkit
from graphs import node, tensor
from ortkit.model.hub import download_folder, parse

hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlsplit(self.path).path.split("/")[1:]
        is_listing = parts[0] == "api"
        parts = [part for part in parts if part not in ("api", "models")]
        action = parts.index("tree" if is_listing else "resolve")
        name, revision = "/".join(parts[:action]), unquote(parts[action + 1])
        path = unquote("/".join(parts[action + 2 :]))
        if name not in self.server.repositories:
            gated = name == "org/gated"
            return self.answer(403 if gated else 404, "GatedRepo" if gated else "RepoNotFound")
        commit = self.server.refs.get(revision, revision)
        if (files := self.server.repositories[name].get(commit)) is None:
            return self.answer(404, "RevisionNotFound")
        if is_listing:
            entries = [{"type": "file", "path": each, "size": 1, "oid": OLD} for each in files]
            return self.answer(200, body=json.dumps(entries).encode())
        if path not in files:
            return self.answer(404, "EntryNotFound", commit=commit)
        self.server.refs |= self.server.moves
        return self.answer(200, body=files[path], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, error="", body=b"", commit=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def files_adding(value, folder, name="onnx/model.onnx"):
    weights = {"w": np.full(64, value, np.float32)}
    nodes = [node("Add", ["x", "w"], ["y"])]
    proto = graphs.model(nodes, [tensor("x", [64])], [tensor("y", [64])], weights)
    path = folder / str(value) / name
    path.parent.mkdir(parents=True)
    onnx.save(proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    files = path.parent.iterdir()
    return {file.relative_to(folder / str(value)).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refs, server.moves = {"main": OLD, "refs/pr/1": NEW, "team/v2": NEW}, {}
        server.repositories = {
            "org/one": {OLD: files_adding(1, tmp_path), NEW: files_adding(2, tmp_path)},
            "datasets/org/one": {OLD: files_adding(3, tmp_path)},
            "org/odd": {OLD: files_adding(4, tmp_path, "a@b.onnx")},
        }
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hub.list_repo_files.__self__, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def added(engine, address):
    return engine.session(address, provider="cpu").run({"x": np.zeros(64, np.float32)})["y"][0]


ADDRESSES = {
    "hf://org/one": 1,
    "hf://org/one/onnx/": 1,
    "hf://models/org/one/onnx/model.onnx": 1,
    "hf://org/one@refs/pr/1": 2,
    "hf://org/one@refs/pr/1/onnx/model.onnx": 2,
    "hf://org/one@team%2Fv2/onnx/model.onnx": 2,
    f"hf://org/one@{NEW}/onnx": 2,
    "hf://datasets/org/one": 3,
    "hf://org/odd/a@b.onnx": 4,
}


@pytest.mark.parametrize("address", ADDRESSES)
def test_an_address_means_the_same_online_and_offline(engine, server, monkeypatch, address):
    assert added(engine, address) == ADDRESSES[address]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert added(engine, address) == ADDRESSES[address]


def test_addresses_are_read_as_the_client_reads_them():
    for address in ADDRESSES:
        uri = hub.utils.parse_hf_uri(address)
        assert parse(address) == (uri.type, uri.id, uri.revision, uri.path_in_repo)
    for address in ("hf://", "hf://org", "hf://datasets/org", "hf://org/one@"):
        with pytest.raises(ortkit.ModelError, match="incomplete"):
            parse(address)


def test_weights_are_of_the_models_commit_though_the_branch_moves(engine, server):
    server.moves = {"main": NEW}
    assert added(engine, "hf://org/one/onnx/model.onnx") == 1


def test_a_folder_has_the_named_models_with_their_weights_and_settings(server):
    others = ("config.json", "model.safetensors", "onnx/model_fp16.onnx")
    server.repositories["org/one"][OLD] |= dict.fromkeys(others, b"{}")
    server.moves = {"main": NEW}
    folder = download_folder("hf://org/one", ["model.onnx"])
    files = {each.relative_to(folder).as_posix() for each in folder.rglob("*.*")}
    assert (folder.name, files) == (OLD, {"config.json", "onnx/model.onnx", "onnx/w.bin"})


def test_a_cached_model_that_may_not_be_the_default_is_used_with_a_warning(engine, server):
    assert added(engine, "hf://org/odd") == 4
    del server.repositories["org/odd"]
    with pytest.warns(RuntimeWarning, match=r"only cached model is used: 'a@b\.onnx'"):
        assert added(engine, "hf://org/odd") == 4


@pytest.mark.parametrize(
    ("address", "offline", "message"),
    [
        ("hf://org/gated", False, "gated. Ask for access at http.*/org/gated"),
        ("hf://org/gated/model.onnx", False, "gated. Ask for access"),
        ("hf://org/none", False, "Check its name"),
        ("hf://org/one@v9", False, "no revision 'v9'"),
        ("hf://org/one/onnx/modle.onnx", False, "Did you mean 'onnx/model.onnx'"),
        ("hf://org/one", True, "HF_HUB_OFFLINE"),
        ("hf://org/one/onnx/model.onnx", True, "HF_HUB_OFFLINE"),
        ("hf://buckets/org/one/model.onnx", False, "hf buckets cp"),
    ],
)
def test_a_refusal_names_its_cause(engine, server, monkeypatch, address, offline, message):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(ortkit.ModelError, match=message):
        engine.session(address)
