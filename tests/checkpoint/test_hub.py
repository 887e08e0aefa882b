"""Downloads, from a small stand-in for Hugging Face on the loopback interface."""

import hashlib
import json
import shutil
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load, save

from cpuinfer import LLM
from cpuinfer.checkpoint import stand_ins
from cpuinfer.checkpoint.hub import commit_of, locate
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.loading.resolve import resolve_models
from cpuinfer.loading.start import pull
from cpuinfer.mpi.world import World
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.tiny import FILES, SPLIT, edited, write_metadata
from tests.heads.checkpoints import write_right_head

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
            info = {"id": NAME, "sha": COMMIT, "siblings": siblings}
            self.answer(200, json.dumps(info).encode())
        elif hub.gated:
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        else:
            tag = hashlib.sha1(hub.files[file]).hexdigest()
            data, headers = hub.files[file], {"ETag": f'"{tag}"', "X-Repo-Commit": COMMIT}
            if hub.gives_ranges and "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                last = min(last, len(data) - 1)
                headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
                self.answer(206, data[first : last + 1], headers)
            else:
                self.answer(200, data, headers)

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent[self.path.rpartition("/")[2]] += len(body)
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
    server.requests, server.sent = [], Counter()
    server.gated, server.lists_trees, server.gives_ranges = False, True, True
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
def test_only_an_adapters_own_weights_are_fetched(hub, unplug, with_base):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"small"}
    hub.files = (hub.files if with_base else {}) | adapter
    folder = locate(NAME)
    assert [path.name for path in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    unplug()
    assert locate(NAME) == folder


@pytest.mark.parametrize("lists_trees", [True, False])
def test_an_adapter_is_noticed_though_only_its_base_is_cached(hub, lists_trees):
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
    gguf_hub.files = {n: b"" for n in gguf_hub.files if "Q4_K_M" not in n and "Q8_0" not in n}
    with refused("no Q4_K_M or Q8_0 files", f"{NAME}:BF16"):
        locate(NAME)
    assert not any("/resolve/" in path for path in gguf_hub.requests)


HALVES = ("m-Q4_K_M-00001-of-00002", "m-Q4_K_M-00002-of-00002")


@pytest.mark.parametrize(
    "names",  # The first is the model.
    [
        ("m-Q8_0", "m-F16", "m-Q2_K"),
        ("m-UD-Q4_K_M", "m-Q8_0"),
        ("m-IQ2_M",),
        ("model", "mmproj-Q8_0", "m.mmproj-Q8_0", "imatrix", "imatrix_maker", "m-F16.imatrix"),
        ("m-Q4_K_M-imatrix", "m-Q8_0"),
        ("m-Q5_K_M", "mtp-m-Q8_0", "eagle3-m-Q4_K_M", "dflash-m-Q4_K_M", "dspark-m-Q8_0"),
        ("m-Q5_K_M", "MTP/m-Q8_0", "m-Q4_K_M-MTP", "m-DFlash-Q8_0"),
        ("m-MTP-Q4_K_M", "m-MTP-Q8_0", "mtp-m-Q4_K_M"),
        ("m-Q4_K_M", "ple-m-Q4_K_M", "no-ple-m-Q4_K_M"),
        ("m-Q4_K_M", *HALVES),
        ("m-Q4_K_M", *(f"split/{half}" for half in HALVES)),
    ],
)
def test_a_repositorys_default_gguf_is_a_model_of_the_commonest_type(hub, unplug, names):
    hub.files = {f"{name}.gguf": name.encode() for name in names}
    path = locate(NAME)
    assert path.read_text() == names[0]
    unplug()
    assert locate(NAME) == path


@pytest.mark.parametrize("lists_trees", [True, False])
def test_the_only_gguf_in_the_cache_is_not_taken_for_the_default(gguf_hub, lists_trees):
    gguf_hub.lists_trees = lists_trees
    locate(f"{NAME}:Q8_0")
    assert locate(NAME).stem == "m-Q4_K_M"


@pytest.fixture
def resolve(monkeypatch):
    """Downloads and opens as a start does, with ranges that are far smaller than a tiny file."""
    monkeypatch.setattr(stand_ins, "_REQUEST_BYTES", 2048)
    return lambda **settings: (
        resolve_models(
            EngineConfig(**{"model": NAME} | settings), World.solo(), quiet=True
        ).main.checkpoint
    )


def assert_only_headers_were_sent(hub, suffix):
    sizes = {name: len(data) for name, data in hub.files.items() if name.endswith(suffix)}
    assert 0 < sum(hub.sent[name] for name in sizes) < sum(sizes.values()) / 3


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"general.architecture": "rwkv7"}, {}, (f"{NAME}/m.gguf", "rwkv7", "supported: llama")),
        ({"general.architecture": "clip"}, {}, ("vision projector",)),
        ({"general.type": "adapter"}, {}, ("LoRA adapter",)),
        ({"llama.attention.causal": False}, {}, ("attention.causal",)),
        ({"llama.block_count": 3}, {}, ("no tensor blk.2.",)),
        ({"tokenizer.ggml.pre": "unheard-of"}, {}, ("unheard-of", "--tokenizer")),
        ({}, {"max_model_len": 100_000}, ("--max-model-len 100000",)),
        ({}, {"quantization": "awq"}, ("--quantization awq",)),
        ({}, {"model": str(SPLIT), "embedding_model": NAME}, ("an embedder", "folder")),
    ],
)
def test_a_gguf_is_refused_from_its_header(hub, resolve, tmp_path, changes, settings, words):
    hub.files = {"m.gguf": edited("llama3", tmp_path / "m.gguf", changes).read_bytes()}
    with refused(*words):
        resolve(**settings)
    assert_only_headers_were_sent(hub, ".gguf")


def test_a_draft_model_is_not_advised_to_use_the_main_models_flag(hub, tiny_model):
    name = json.loads(hub.files["model.safetensors.index.json"])["weight_map"]["model.norm.weight"]
    tensors = load(hub.files[name])
    hub.files[name] = save(tensors | {"model.extra.weight": tensors["model.norm.weight"].clone()})
    own_code = {"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | own_code).encode()
    hub.files["tokenizer.json"] = (tiny_model / "tokenizer.json").read_bytes()
    with refused("--draft-model", NAME, "model.extra.weight; choose another"):
        LLM(tiny_model, draft_model=NAME, quiet=True)


def test_a_type_in_the_last_part_of_a_gguf_is_refused_from_its_header(hub, resolve, tmp_path):
    last = SPLIT.with_name(SPLIT.name.replace("00001", "00002"))
    tensors = list(gguf.GGUFReader(last).tensors)
    ternary = {"tensor_type": gguf.GGMLQuantizationType.TQ2_0, "data": np.zeros((1, 66), np.uint8)}
    tensors[-1] = tensors[-1]._replace(**ternary)
    keys = {"general.architecture": "llama", "split.no": 1, "split.count": 2}
    parts = (SPLIT, write_metadata(tmp_path / last.name, keys, tensors))
    hub.files = {part.name: part.read_bytes() for part in parts}
    with refused(f"{NAME}/{last.name}", "type TQ2_0"):
        resolve()
    assert_only_headers_were_sent(hub, ".gguf")


def test_a_missing_tensor_is_refused_from_the_headers_of_safetensors(hub, resolve):
    name = json.loads(hub.files["model.safetensors.index.json"])["weight_map"]["model.norm.weight"]
    tensors = load(hub.files[name])
    del tensors["model.norm.weight"]
    hub.files[name] = save(tensors)
    with refused(NAME, "no tensor model.norm.weight"):
        resolve(tokenizer=str(SPLIT))
    assert_only_headers_were_sent(hub, ".safetensors")


@pytest.mark.parametrize("gives_ranges", [True, False])
@pytest.mark.parametrize("name", ["llama3", "phi3-longrope", "gemma4", "qwen4-fp8", "wide"])
def test_a_gguf_that_passes_is_downloaded_whole(hub, resolve, name, gives_ranges):
    parts = sorted(FILES.glob("wide-*" if name == "wide" else f"{name}.gguf"))
    hub.files, hub.gives_ranges = {part.name: part.read_bytes() for part in parts}, gives_ranges
    assert {path.name: path.read_bytes() for path in resolve().weight_files} == hub.files


@pytest.mark.parametrize("name", ["llama", "gptq-int4", "compressed-fp8", "qwen4-moe", "gemma4"])
def test_zeros_in_place_of_the_weights_refuse_no_sound_folder(hub, resolve, models, name):
    hub.files = {path.name: path.read_bytes() for path in models[name].iterdir()}
    assert resolve(tokenizer=str(SPLIT)).spec == open_checkpoint(models[name]).spec


def test_modelopts_settings_are_downloaded_and_judged_before_the_weights(hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "INT8_SQ"}}'
    with refused("hf_quant_config.json", "INT8_SQ"):
        locate(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_cached_gguf_does_not_stand_in_for_the_safetensors_beside_it(hub):
    hub.files["m-Q4_K_M.gguf"] = b"m"
    assert locate(f"{NAME}:Q4_K_M").is_file()
    assert any(locate(NAME).glob("*.safetensors"))


def downloaded(hub, **settings):
    """Which weight files a start fetches, and its components."""
    hub.sent.clear()
    models = resolve_models(EngineConfig(NAME, **settings), World.solo(), True)
    return {name for name in hub.sent if name.endswith(("gguf", "tensors"))}, models.main.components


def test_a_head_in_a_file_of_its_own_is_downloaded_only_to_be_used(hub, unplug):
    parts = {"tiny-Q8_0.gguf": "headless", "MTP/mtp-tiny-Q8_0.gguf": "head"}
    hub.files = {k: (FILES / f"heads/qwen3.5-{v}.gguf").read_bytes() for k, v in parts.items()}
    hub.files["MTP/mtp-tiny-F16.gguf"] = b"not this one"
    files, components = downloaded(hub, speculate="ngram")
    assert files == {"tiny-Q8_0.gguf"} and not components.head
    files, components = downloaded(hub)
    assert files == {"mtp-tiny-Q8_0.gguf"} and components.head
    unplug()
    assert downloaded(hub)[1].head


def test_a_heads_shard_that_cannot_be_had_costs_only_a_note(hub, tmp_path, monkeypatch):
    folder = write_right_head(tmp_path / "model", max_shard_size="20KB")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files, _ = downloaded(hub, speculate="off")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "cannot be reached" in downloaded(hub)[1].notices[0]
    more, components = downloaded(hub)
    assert more and more.isdisjoint(files) and components.head
