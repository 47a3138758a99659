"""The hub is a socket or a server on loopback that each test opens itself."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import datasets
import huggingface_hub
import pytest
from transformers import PreTrainedModel
from transformers.integrations import hub_kernels

from support import FACTS, load, write_rows
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.data.records import read_records
from tllm.ops.core.errors import InputError, RunError, TllmError
from tllm.ops.core.storage import hub


@pytest.fixture
def hub_at(monkeypatch):
    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        file_url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point


@pytest.mark.parametrize("name", ["nobody/nothing", "hf://no/rows", "hf://no/rows/a.csv"])
def test_a_silent_hub_is_asked_once(hub_at, monkeypatch, name):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub_at(silent.getsockname()[1])
        with pytest.raises(RunError, match="cannot be reached"):
            read_records(name, str, []) if "://" in name else open_checkpoint(name)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_an_unknown_name_is_bad_input(hub_at):
    class NotFound(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_at(server.server_port)
        with pytest.raises(InputError, match="Check the spelling"):
            open_checkpoint("nobody/nothing")
        server.shutdown()


class Mirror(BaseHTTPRequestHandler):
    """Serves server.files, under another commit than its index names."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        name = path.split("/", 5)[-1]
        if path.endswith("/revision/main"):
            listed = [{"rfilename": file} for file in files]
            body = json.dumps({"id": "team/model", "sha": "b" * 40, "siblings": listed}).encode()
        elif "/resolve/" in path and name in files and name != self.server.withheld:
            body = files[name]
        else:
            return self.send_error(403)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", getattr(self.server, "commit", "a" * 40))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_a_mirrored_download_is_whole_even_after_an_interruption(
    hub_at, tiny, tmp_path, monkeypatch
):
    files = {file.name: file.read_bytes() for file in tiny().iterdir()}
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = files | {"README.md": b"A card.", "pytorch_model.bin": b"a pickle"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        server.withheld = "README.md"
        with pytest.raises(TllmError):
            open_checkpoint("team/model")
        server.withheld = None
        folder = open_checkpoint("team/model").folder
        server.shutdown()
    assert folder.name == "a" * 40
    assert {f.name: f.read_bytes() for f in folder.iterdir()} == files | {"README.md": b"A card."}


def test_an_unusable_model_is_refused_before_its_weights_arrive(hub_at, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        server.withheld = None
        for weights, why in (
            ("pytorch_model.bin", "pickles"),
            ("model.safetensors", "t5 model is an encoder-decoder"),
        ):
            server.files = {weights: b"weights", "config.json": b'{"model_type": "t5"}'}
            with pytest.raises(InputError, match=why):
                open_checkpoint("team/model")
        server.shutdown()
    assert [file.name for file in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


@pytest.mark.parametrize("path", ["out/typo", "./typo", "/no/such/folder", "a/b/c"])
def test_a_mistyped_path_never_reaches_the_hub(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(hub, "download_model")
    (tmp_path / "out").mkdir()
    with pytest.raises(InputError, match="no such folder"):
        open_checkpoint(path)


def test_dataset_rows_stream_through_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team/facts").mkdir(parents=True)
    write_rows(tmp_path / "team/facts/test.jsonl", FACTS)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: SimpleNamespace())
    found = read_records(
        "hf://team/facts?split=test&rows=2",
        lambda r: r.text("prompt") and r.text("target"),
        ["target"],
    )
    assert found == ["Rome", "harp"]
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    with pytest.raises(InputError, match="write hf://"):
        read_records("hf://team/facts?splt=test", str, [])


def test_a_named_branch_is_followed_when_it_moves(hub_at, tiny, tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        for seed in (0, 1):
            server.files = {file.name: file.read_bytes() for file in tiny(seed=seed).iterdir()}
            server.withheld, server.commit = None, str(seed) * 40
            wanted = open_checkpoint(tiny(seed=seed)).weights_hash
            assert open_checkpoint("team/model@main").weights_hash == wanted
        server.shutdown()
    assert open_checkpoint(f"team/model@{'0' * 40}").weights_hash != wanted
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint("team/model@main").weights_hash == wanted


def test_no_kernel_is_fetched(scratch_model, monkeypatch):
    asked = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    load(scratch_model)
    assert (asked, hub_kernels._kernels_enabled()) == ([False], False)
    config = json.loads((scratch_model / "config.json").read_text())
    named = {"attn_implementation": "stranger/attention"}
    (scratch_model / "config.json").write_text(json.dumps(config | named))
    with pytest.raises(InputError, match="run code from the hub"):
        open_checkpoint(scratch_model)


class Repository(BaseHTTPRequestHandler):
    """Answers as the hub does, with server.failure or else with server.content at server.path."""

    def do_GET(self):
        status, code = self.server.failure or (200, "")
        if status == 200 and unquote(self.path) != self.server.path:
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(self.server.content)))
        self.send_header("ETag", "1" * 40)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        self.wfile.write(self.server.content * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.fixture
def repository(hub_at):
    with HTTPServer(("127.0.0.1", 0), Repository) as server:
        server.failure, server.content = None, b"prompt,target\na,Rome\nb,harp\n"
        server.path = "/datasets/team/facts/resolve/refs/pr/1/data/test.csv"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub_at(server.server_port)
        yield server
        server.shutdown()


def test_a_file_at_a_revision_of_a_data_set(repository):
    def targets(url):
        return read_records(url, lambda r: r.text("prompt") and r.text("target"), ["target"])

    assert targets("hf://datasets/team/facts@refs/pr/1/data/test.csv") == ["Rome", "harp"]
    assert targets("hf://team/facts@refs%2Fpr%2F1/data/test.csv?rows=1") == ["Rome"]
    with pytest.raises(InputError, match="no such file"):
        targets("hf://team/facts/data/test.csv")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((403, "GatedRepo"), "is gated"),
        ((429, ""), "rate limit"),
        ((404, "RevisionNotFound"), "no such revision"),
    ],
)
def test_the_hubs_refusals_are_told_apart(repository, failure, message):
    repository.failure = failure
    with pytest.raises(TllmError, match=message):
        open_checkpoint("team/model@refs/pr/1")
    with pytest.raises(TllmError, match=message):
        read_records("hf://team/facts/a.csv", str, [])
