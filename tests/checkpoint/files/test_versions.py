"""Files that change while a model loads or serves."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from cpuinfer import LLM
from cpuinfer.checkpoint.files.versions import HeldFile
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.loading.build import RunnerBuilder
from cpuinfer.mpi.launcher import launcher_command
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.tiny import FILES, SPLIT
from tests.checkpoint.xft_folder import write_xft
from tests.support.runners import all_logits, make_runner
from tests.support.serving import serve_command, serving
from tests.support.tiny import TEMPLATE, write_llama


def other_version(path):
    """Equally long, and still valid if it is text or ends in weights."""
    data = path.read_bytes()
    return data[:-2] + bytes([data[-2] ^ 1, data[-1]]) if b"\0" in data else data + b"\n"


def move_over(path):
    path.with_name("new").write_bytes(other_version(path))
    path.with_name("new").replace(path)


def copy_over(path):
    path.write_bytes(other_version(path))


def copy_over_keeping_times(path):
    before = path.stat()
    copy_over(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path):
    os.truncate(path, 100)


@pytest.fixture
def during_start(monkeypatch):
    """Has an action run just before one of `RunnerBuilder`'s methods, or just after it."""

    def arrange(action, method="load", after=False):
        original = getattr(RunnerBuilder, method)

        def wrapped(*arguments):
            if not after:
                action()
            result = original(*arguments)
            if after:
                action()
            return result

        monkeypatch.setattr(RunnerBuilder, method, wrapped)

    return arrange


@pytest.mark.parametrize("change", [move_over, copy_over, copy_over_keeping_times, cut_short])
@pytest.mark.parametrize(("method", "after"), [("build", False), ("load", False), ("load", True)])
def test_weights_that_change_during_a_start_are_refused(
    tmp_path, during_start, change, method, after
):
    during_start(lambda: change(tmp_path / "model.safetensors"), method, after)
    with refused("model.safetensors changed while the model was loading"):
        LLM(write_llama(tmp_path), quiet=True)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", move_over),
        ("tokenizer.json", copy_over),
        ("tokenizer_config.json", Path.unlink),
        ("chat_template.jinja", Path.touch),
        ("adapter_config.json", Path.touch),
    ],
)
def test_side_files_that_change_during_a_start_are_refused(tmp_path, during_start, name, change):
    during_start(lambda: change(tmp_path / name))
    with refused(f"{name} changed while"):
        LLM(write_llama(tmp_path), quiet=True)


@pytest.mark.parametrize(
    ("setting", "named", "changed"),
    [
        ("tokenizer", ".", "tokenizer.json"),
        ("tokenizer", "tokenizer.json", "tokenizer_config.json"),
        ("chat_template", "my[1].jinja", "my[1].jinja"),
        ("generation_config", "config.json", "config.json"),
    ],
)
def test_files_named_by_flags_are_watched_too(
    tiny_model, tmp_path, during_start, setting, named, changed
):
    (write_llama(tmp_path) / "my[1].jinja").write_text(TEMPLATE)
    during_start(lambda: copy_over(tmp_path / changed))
    with refused(f"{changed} changed while"):
        LLM(tiny_model, quiet=True, **{setting: str(tmp_path / named)})


@pytest.mark.parametrize("kind", ["shards", "gguf", "xft"])
def test_every_file_of_every_format_is_watched(kind, models, tmp_path):
    if kind == "gguf":
        parts = [shutil.copy(part, tmp_path) for part in sorted(FILES.glob("wide-*"))]
        model, files = tmp_path / SPLIT.name, map(Path, parts)
    else:
        write = write_xft if kind == "xft" else shutil.copytree
        write(models["llama"], model := tmp_path / "model")
        files = list(model.iterdir())
    for path in files:
        checkpoint = open_checkpoint(model)
        checkpoint.check_unchanged()
        Path(shutil.copy(path, tmp_path / "new")).replace(path)
        with refused(f"{path.name} changed while"):
            checkpoint.check_unchanged()


def test_a_link_that_moves_to_another_release_is_refused(tmp_path, during_start):
    def switch():
        link.unlink()
        link.symlink_to(write_llama(tmp_path / "2"))

    (link := tmp_path / "current").symlink_to(write_llama(tmp_path / "1"))
    during_start(switch)
    with refused("changed while"):
        LLM(link, quiet=True)


def test_other_files_in_the_folder_may_change(tmp_path, tiny_model, during_start):
    with LLM(tiny_model, quiet=True) as llm:
        expected = llm.fingerprint
    during_start(lambda: [(tmp_path / name).touch() for name in ("serve.log", "results.json")])
    with LLM(write_llama(tmp_path), quiet=True) as llm:
        assert llm.fingerprint == expected


@pytest.fixture(params=["gemma4", "qwen4-moe", "gemma4.gguf", "qwen4-moe.gguf"])
def table_model(request, variant, tmp_path):
    """The runner of a model that reads a table at every step, and that table's file."""
    name = request.param
    model = Path(shutil.copy(FILES / name, tmp_path)) if ".gguf" in name else variant(name)
    checkpoint = open_checkpoint(model)
    (path,) = checkpoint.weight_files
    return make_runner(checkpoint.spec, checkpoint.tensors, "fp16"), path


@pytest.mark.parametrize("change", [copy_over, copy_over_keeping_times, cut_short])
def test_no_step_succeeds_once_a_table_is_overwritten(table_model, change):
    runner, path = table_model
    all_logits(runner, TOKENS)
    change(path)
    for mode in (0o600, 0o640):
        with refused(f"{path} was modified"):
            all_logits(runner, TOKENS)
        path.chmod(mode)


def test_a_table_may_be_linked_renamed_replaced_and_deleted(table_model):
    runner, path = table_model
    expected, link = all_logits(runner, TOKENS).tobytes(), path.with_name("link")
    for action in (
        lambda: path.chmod(0o400),
        lambda: (path.rename(link), shutil.copy(link, path)),
        lambda: path.with_name("another").hardlink_to(link),
        lambda: move_over(link),
        path.with_name("another").unlink,
    ):
        action()
        assert all_logits(runner, TOKENS).tobytes() == expected


def test_a_row_that_cannot_be_read_fails_the_step(table_model, monkeypatch):
    runner, path = table_model
    monkeypatch.setattr(HeldFile, "check", lambda self: None)  # As if the disk had failed.
    cut_short(path)
    with refused(f"cannot read {path}"):
        all_logits(runner, TOKENS)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_server_stops_and_names_the_file(variant, tiny_model, ranks):
    """With two ranks, only the second one's copy changes, as on another host."""
    folders = [variant("gemma4") for _ in range(ranks)]
    flags = ("--tokenizer", tiny_model)

    def with_second_rank(words):
        first, second = (
            shlex.join(map(str, w)) for w in (words, serve_command(folders[1], *flags))
        )
        script = f'if [ "$PMI_RANK" = 0 ]; then exec {first}; else exec {second}; fi'
        return [*launcher_command(2), "sh", "-c", script]

    body = {"prompt": "Hi", "max_tokens": 1}
    with serving(folders[0], *flags, command=with_second_rank if ranks > 1 else None) as server:
        assert server.http.post("/v1/completions", json=body).status_code == 200
        cut_short(path := folders[-1] / "model.safetensors")
        assert server.http.post("/v1/completions", json=body).status_code == 503
        assert server.process.wait(20) != 0
        assert f"{path} was modified" in server.log() and "Traceback" not in server.log()
