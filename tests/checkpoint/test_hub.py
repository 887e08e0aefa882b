"""Downloads, from a small stand-in for Hugging Face on the loopback interface."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from cpuinfer import LLM
from cpuinfer.checkpoint.hub import commit_of, locate
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import pull
from cpuinfer.mpi.world import World
from tests.checkpoint.checks import refused

NAME, COMMIT = "maker/tiny", "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        file = path.partition("/resolve/")[2].partition("/")[2]
        if NAME not in path:
            self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and not path.endswith(("/v1", "/main", COMMIT)):
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
            self.answer(*((200, json.dumps(tree).encode()) if hub.lists_trees else (404, b"{}")))
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": NAME, "sha": COMMIT, "siblings": siblings, "gguf": hub.gguf}
            self.answer(200, json.dumps(info).encode())
        elif hub.gated:
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            tag = hashlib.sha1(hub.files[file]).hexdigest()
            self.answer(200, hub.files[file], {"ETag": f'"{tag}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def aim_at(monkeypatch, port):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.removeprefix(constants.ENDPOINT)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", constants.ENDPOINT + template)


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.gated, server.lists_trees, server.gguf = [], False, True, None
    server.files = {path.name: path.read_bytes() for path in models["llama"].iterdir()}
    server.files |= {"tokenizer.json": b"{}", "tokenizer_config.json": b"{ }"}
    server.files |= dict.fromkeys(("pytorch_model.bin", "consolidated.safetensors", "a.py"), b"no")
    aim_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def unplug(hub, monkeypatch):
    with socket.socket() as deaf:  # Bound but not listening, so that it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        yield lambda: aim_at(monkeypatch, deaf.getsockname()[1])


def test_only_the_files_that_serving_needs_are_downloaded(hub, capfd):
    folder = locate(NAME)
    assert len(open_checkpoint(folder).weight_files) > 1
    unneeded = {name for name, content in hub.files.items() if content == b"no"}
    assert {path.name for path in folder.iterdir()} == set(hub.files) - unneeded
    shown = capfd.readouterr().err
    assert "Downloading: 100%" in shown and "\x1b" not in shown


def test_a_cached_model_needs_no_network(hub, capfd):
    capfd.readouterr()
    folder = locate(NAME, quiet=True)
    assert capfd.readouterr().err == ""
    hub.requests.clear()
    assert locate(NAME) == locate(NAME, revision=COMMIT) == folder and not hub.requests
    assert commit_of(folder) == COMMIT


def test_a_pulled_model_starts_without_the_network(hub, unplug, tiny_model):
    hub.files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    pull(EngineConfig(NAME), World.solo())
    unplug()
    with LLM(NAME, quiet=True) as pulled, LLM(tiny_model, quiet=True) as local:
        assert pulled.fingerprint == local.fingerprint


def leave_snapshot(hub, without):
    """As a tool does that fetches only what it reads."""
    paths = [hf_hub_download(NAME, name) for name in hub.files if name not in without]
    return Path(paths[0]).parent


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "tokenizer.json"]
)
def test_a_snapshot_that_another_tool_left_is_completed_at_its_commit(hub, name):
    hub.files.setdefault(name, b"{{ messages }}")
    folder = leave_snapshot(hub, [name])
    hub.requests.clear()
    assert locate(NAME) == folder and (folder / name).read_bytes() == hub.files[name]
    assert all(COMMIT in path for path in hub.requests)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_snapshot_that_cannot_be_completed_is_refused(hub, unplug, name):
    (locate(NAME) / name).unlink()
    unplug()
    with refused(NAME, f"lacks {name}", "cannot be reached"):
        locate(NAME)


def test_a_snapshot_needs_no_file_that_would_not_be_read(hub, unplug):
    hub.files["merges.txt"] = b"a b"
    folder = locate(NAME)
    (folder / "merges.txt").unlink()
    unplug()
    assert locate(NAME) == folder
    (folder / "generation_config.json").unlink()
    assert locate(NAME, weights=False) == folder


def test_shards_are_downloaded_at_the_same_time(hub, monkeypatch):
    def answer(self, *arguments, answer=Handler.answer):
        if self.command == "GET" and self.path.endswith(".safetensors"):
            arrivals.append(self.path)
            if len(arrivals) > 1:
                second.set()
            overlapped.append(second.wait(5))
        answer(self, *arguments)

    arrivals, overlapped, second = [], [], threading.Event()
    monkeypatch.setattr(Handler, "answer", answer)
    locate(NAME)
    assert len(overlapped) == len(set(arrivals)) > 1 and all(overlapped)


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_refused_before_any_weights_are_fetched(hub, with_base):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"large"}
    hub.files = (hub.files if with_base else {}) | adapter
    with refused(NAME, "PEFT adapter", "merge"):
        locate(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


@pytest.mark.parametrize("lists_trees", [True, False])
def test_an_adapter_is_refused_though_only_its_base_is_cached(hub, lists_trees):
    hub.files["adapter_config.json"], hub.lists_trees = b"{}", lists_trees
    leave_snapshot(hub, ["adapter_config.json"])
    for _ in range(2):
        with refused("PEFT adapter"):
            open_checkpoint(locate(NAME))


def test_a_mirror_need_not_list_a_commits_files(hub, unplug):
    hub.lists_trees = False
    folder = locate(NAME)
    unplug()
    assert locate(NAME) == folder


def test_a_cached_model_whose_repository_has_few_files_loads_offline(hub, unplug):
    del hub.files["tokenizer_config.json"]
    folder = locate(NAME)
    unplug()
    assert locate(NAME) == folder


def test_a_download_that_was_interrupted_is_completed(hub):
    folder = locate(NAME, weights=False)
    assert (folder / "tokenizer.json").exists() and not any(folder.glob("*.safetensors"))
    shard = open_checkpoint(locate(NAME)).weight_files[-1]
    shard.unlink()
    assert locate(NAME) == folder and shard.exists()


def test_a_revision_and_a_download_folder_are_followed(hub, tmp_path, unplug):
    folder = locate(NAME, revision="v1", download_dir=str(tmp_path / "mine"))
    assert folder.is_relative_to(tmp_path / "mine") and hub.requests[0].endswith("/v1")
    with refused("no revision 'v2'"):
        locate(NAME, revision="v2")
    unplug()
    assert locate(NAME, revision="v1", download_dir=str(tmp_path / "mine")) == folder


def test_a_gated_model_is_refused_with_the_cure(hub):
    hub.gated = True
    with refused(NAME, "gated", "ask for access", "HF_TOKEN"):
        locate(NAME)


def test_an_unknown_name_is_refused(hub):
    with refused("maker/other", "neither a folder nor a model"):
        locate("maker/other")


def test_no_network_is_named_with_the_cure(unplug, monkeypatch):
    unplug()
    with refused(NAME, "cannot be reached", "give the model's folder"):
        locate(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused(NAME, "unset HF_HUB_OFFLINE"):
        locate(NAME)


def test_a_download_folder_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    with refused("cannot download", str(tmp_path / "file"), "--download-dir"):
        locate(NAME, download_dir=str(tmp_path / "file"))


def test_what_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.files = {name: data for name, data in hub.files.items() if "safetensors" not in name}
    with refused(NAME, "pickled", f"{NAME} converted"):
        locate(NAME)
    shutil.rmtree(tmp_path / "cache")
    hub.files |= {"config.json": b'{"model_type": "t5"}', "model.safetensors": b"large"}
    with refused("t5", "not supported"):
        locate(NAME)
    assert not any(path.endswith((".bin", ".safetensors")) for path in hub.requests)


@pytest.mark.parametrize("tokenizer", [{}, {"tokenizer.json": b"{}"}, {"tekken.json": b"[]"}])
def test_a_model_without_a_usable_tokenizer_is_refused_before_its_weights(hub, tokenizer):
    del hub.files["tokenizer.json"]
    hub.files |= tokenizer
    with refused("tokenizer" if "tekken.json" not in tokenizer else "tekken"):
        LLM(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_overrides_apply_before_the_config_is_judged(hub):
    config = json.loads(hub.files["config.json"]) | {"model_type": "renamed"}
    hub.files["config.json"] = json.dumps(config).encode()
    assert any(locate(NAME, overrides={"model_type": "llama"}).glob("*.safetensors"))


@pytest.mark.parametrize("name", ["/no/such/model", "./model", "~/no-model", "model-xft/", ""])
def test_a_wrong_path_is_not_looked_up(hub, name):
    with refused("no folder", name):
        locate(name)
    assert not hub.requests


def test_a_folder_is_used_as_it_is_and_a_file_is_refused(hub, models):
    assert locate(f"{models['llama']}/") == models["llama"]
    with refused("config.json is a file", "folder"):
        locate(str(models["llama"] / "config.json"))


@pytest.fixture
def gguf_hub(hub):
    names = ("m-Q4_K_M", "m-Q4_K_S", "m.bf16", "mmproj-F16", "m-UD-Q4_K_XL", "a-Q5_0", "b-Q5_0")
    names += tuple(f"Q8_0/m-Q8_0-0000{part}-of-00002" for part in (1, 2))
    hub.files = {f"{name}.gguf": name.encode() for name in names} | {"config.json": b"{}"}
    return hub


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        ("", ["m-Q4_K_M"]),
        (":BF16", ["m.bf16"]),
        (":Q4_K_XL", ["m-UD-Q4_K_XL"]),
        (":b-Q5_0.gguf", ["b-Q5_0"]),
        (":q8_0", ["m-Q8_0-00001-of-00002", "m-Q8_0-00002-of-00002"]),
    ],
)
def test_only_the_chosen_gguf_is_downloaded_and_only_once(gguf_hub, tmp_path, suffix, wanted):
    path = locate(NAME + suffix)
    assert path.stem == wanted[0] and commit_of(path) == COMMIT
    files = (tmp_path / "cache").glob("*/snapshots/**/*.*")
    assert sorted(file.stem for file in files) == wanted
    gguf_hub.requests.clear()
    assert locate(NAME + suffix) == path and not gguf_hub.requests


def test_a_gguf_that_is_not_there_gets_a_list_of_those_that_are(gguf_hub):
    with refused("no F16 files", "from BF16, Q4_K_M, Q4_K_S, Q5_0, Q8_0, UD-Q4_K_XL"):
        locate(f"{NAME}:F16")
    with refused("several Q5_0", "a-Q5_0.gguf, b-Q5_0.gguf"):
        locate(f"{NAME}:Q5_0")
    del gguf_hub.files["m-Q4_K_M.gguf"]
    with refused("no Q4_K_M files", f"{NAME}:BF16"):
        locate(NAME)
    assert not any("/resolve/" in path for path in gguf_hub.requests)


def test_another_architecture_is_refused_before_its_gguf_is_fetched(gguf_hub):
    del gguf_hub.files["a-Q5_0.gguf"], gguf_hub.files["b-Q5_0.gguf"]
    gguf_hub.gguf = {"architecture": "rwkv7"}
    with refused(NAME, "rwkv7", "supported: llama"):
        locate(NAME)
    assert not any("/resolve/" in path for path in gguf_hub.requests)
    assert locate(f"{NAME}:Q4_K_M", weights=False).exists()  # For its tokenizer.


@pytest.mark.parametrize(
    ("architecture", "other"), [("llama", "m-F16"), ("clip", "mmproj"), ("eagle3", "mtp-m-F16")]
)
def test_the_architecture_of_a_file_beside_the_model_refuses_nothing(hub, architecture, other):
    hub.files = {"m-Q4_K_M.gguf": b"m", f"{other}.gguf": b"other"}
    hub.gguf = {"architecture": architecture}
    assert locate(NAME).read_bytes() == b"m"


def test_a_cached_gguf_does_not_stand_in_for_the_safetensors_beside_it(hub):
    hub.files["m-Q4_K_M.gguf"] = b"m"
    assert locate(f"{NAME}:Q4_K_M").is_file()
    assert any(locate(NAME).glob("*.safetensors"))
