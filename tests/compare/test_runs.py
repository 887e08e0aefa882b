import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import gguf
import pytest

from cpuinfer import LLM
from cpuinfer.errors import CpuinferError
from tests.images.checkpoints import GGUF_FILES
from tests.retrieval import tiny_encoders
from tools.compare import engines, random_model
from tools.compare.commands import main
from tools.compare.peers import Store, child_variables
from tools.compare.results import Run
from tools.compare.workers.protocol import Setup

TOOL = Path(__file__).parents[2] / "tools" / "compare"


def compare(folder, model, words):
    command = [sys.executable, TOOL, *words.split(), "--model", model, "--cache", folder]
    options = ["--threads", "1", "--dtypes", "fp16", "--chart", "none", "--output", "out"]
    done = subprocess.run([*command, *options], cwd=folder, capture_output=True, text=True)
    assert (folder / "out.json").exists(), done.stderr
    return done, Run.load(folder / "out.json")


def fake_environment(folder, script):
    python = folder / "bin" / "python"
    python.parent.mkdir()
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    return Store(folder / "cache", {"peers": folder})


def test_a_peers_children_do_not_import_from_the_working_folder(tmp_path):
    """In a clone, transformers would take `kernels/` for PyPI's package."""
    (tmp_path / "shadow").mkdir()
    command = [sys.executable, "-c", "import shadow"]
    done = subprocess.run(command, cwd=tmp_path, env=child_variables(), capture_output=True)
    assert b"No module named 'shadow'" in done.stderr


def test_engines_take_turns_and_outlive_one_that_fails(tmp_path, tiny_model):
    one, two, broken = "cpuinfer", "cpuinfer:ranks=2", "cpuinfer:colour=red"
    words = f"run --engines {one},{broken},{two} --cells prefill8,x2@20 --steps 2 --rounds 2"
    done, run = compare(tmp_path, tiny_model, f"{words} --baseline {one}")
    assert done.returncode == 1
    assert list(run.failures) == [f"{broken}/fp16"]
    assert "cpuinfer has no setting colour" in done.stdout
    assert [sample.engine for sample in run.samples] == [one, two, one, two, two, one, two, one]
    assert [sample.turn for sample in run.samples] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert [(e["ranks"], e["speculate"]) for e in run.engines.values()] == [(1, "off"), (2, "off")]
    assert done.stdout.count(f"| fp16 | {two} |") == 2


def test_a_serving_run_times_every_token(tmp_path, tiny_model):
    words = "serve --engines cpuinfer --requests 4 --rate 50 --prompt-tokens 2-20"
    done, run = compare(tmp_path, tiny_model, f"{words} --output-tokens 2-6")
    assert done.returncode == 0
    (times,) = run.token_times["cpuinfer/fp16"]
    for own, (arrived, _, output) in zip(times, run.arrivals, strict=True):
        assert len(own) == output and own[0] > arrived
    assert "Inter-token p99, ms" in done.stdout


def test_an_image_is_timed_to_its_first_token(tmp_path):
    (model := tmp_path / "model").mkdir()
    for name, source in {"model.gguf": "model.gguf", "mmproj.gguf": "mmproj-F16.gguf"}.items():
        (model / name).symlink_to(GGUF_FILES / "idefics3" / source)
    done, run = compare(tmp_path, model, "image --engines cpuinfer --rounds 2")
    assert done.returncode == 0, done.stderr
    assert [sample.value > 0 for sample in run.samples] == [True, True]
    assert "640 by 480 pixels" in done.stdout


def test_embedders_are_timed_and_held_to_sentence_transformers(tmp_path):
    tiny_encoders.write(next(iter(tiny_encoders.EMBEDDERS)), model := tmp_path / "model")
    fake_environment(tmp_path, f'exec {sys.executable} "$@"')
    words = f"embed --engines cpuinfer,sentence-transformers --peers-env {tmp_path}"
    done, run = compare(tmp_path, model, f"{words} --texts 6 --rounds 1")
    assert done.returncode == 0, done.stderr
    assert [sample.cell for sample in run.samples] == ["Texts/s"] * 2 + ["One query, ms"] * 2
    least, mean = run.engines["cpuinfer/fp16"]["cosines"]
    assert 0.999 < least <= mean < 1
    assert "cosine with sentence-transformers" in done.stdout


def test_a_model_is_converted_once_and_with_telemetry_off(tmp_path, tiny_model):
    script = 'echo "$3 $OPENVINO_TELEMETRY_OPTOUT $NNCF_CI" | tee "${5:?}/model" >> "$0.calls"'
    store = fake_environment(tmp_path, script)
    for dtype in ("int4", "int8", "int4"):
        folder = store.converted(tiny_model, "openvino", dtype)
        assert (folder / "model").read_text().startswith(dtype)
    assert (tmp_path / "bin/python.calls").read_text() == "fp16 1 1\nint4 1 1\nint8 1 1\n"


@pytest.mark.parametrize("bf16", [False, True])
def test_peers_meet_each_dtype_with_their_best_weights_of_its_bits(
    tmp_path, tiny_model, monkeypatch, bf16
):
    monkeypatch.setattr(engines, "multiplies_bf16", lambda: bf16)
    store = fake_environment(tmp_path, "")
    common = Setup(str(tiny_model), "", 1, 259, 8, 8, False, {})
    field = engines.entrants(["cpuinfer", "llama.cpp", "transformers"], ["w16a16", "w8a8"])
    setups = {each.label: json.loads(each.launch(common, store)[0][-1]) for each in field}
    assert {label: setup["dtype"] for label, setup in setups.items()} == {
        "cpuinfer/w16a16": "w16a16",
        "llama.cpp/w16a16": "fp16",
        **({"llama.cpp:weights=bf16/w16a16": "bf16"} if bf16 else {}),
        "transformers/w16a16": "fp16",
        "cpuinfer/w8a8": "w8a8",
        "llama.cpp/w8a8": "int8",
    }
    assert setups["llama.cpp/w8a8"]["model"].endswith("gguf-int8")


def test_a_gguf_type_gives_cpuinfer_and_llama_cpp_the_same_file(tmp_path, tiny_model):
    store = fake_environment(tmp_path, "")
    common = Setup(str(tiny_model), "", 1, 259, 8, 8, False, {})
    field = engines.entrants(["cpuinfer", "llama.cpp", "openvino"], ["Q4_K_M"])
    own, peer = (json.loads(each.launch(common, store)[0][-1]) for each in field)
    assert own["model"] == f"{peer['model']}/model.gguf" and peer["model"].endswith("Q4_K_M")
    assert (own["dtype"], own["options"]) == ("auto", {"tokenizer": str(tiny_model)})


LLAMA_BENCH = """#!/bin/sh
echo "$* KEY=$KEY $(ls -A "$HOME")" >> "$0.calls"
case $1 in --help) echo "HELP" ;; *) cat <<END ;; esac
A line of its log
[
{"build_commit": "abc", "samples_ts": [1, 40], "samples_ns": [1, 250000000]}]
END
"""


@pytest.mark.parametrize(
    ("help", "decoding"), [("-d, --n-depth <n>", "-n 2 -d 20"), ("-gp <pp,tg>", "-n 0 -gp 20,2")]
)
def test_a_llama_bench_program_is_a_peer(tmp_path, tiny_model, monkeypatch, help, decoding):
    monkeypatch.setenv("KEY", "secret")
    fake_environment(tmp_path, "")
    (program := tmp_path / "bench").write_text(LLAMA_BENCH.replace("HELP", help))
    program.chmod(0o755)
    words = f"run --engines ik:rtr=1 --llama-bench ik={program} --peers-env {tmp_path}"
    cells = "--cells prefill8,x1@20,x4 --steps 2 --rounds 1"
    done, run = compare(tmp_path, tiny_model, f"{words} {cells}")
    assert done.returncode == 0, done.stderr
    samples = [(s.cell, s.value) for s in run.samples if s.engine == "ik:rtr=1"]
    assert samples == [("Prefill 8", 40), ("Decode x1 at depth 20", 8)]
    assert "ik:rtr=1: llama-bench at abc" in done.stdout
    calls = (tmp_path / "bench.calls").read_text()
    assert f"-t 1 -r 2 -p 0 {decoding} -fa 1 -rtr 1 -o json KEY= \n" in calls


@pytest.mark.parametrize("name", random_model.CONFIGS)
def test_a_random_gguf_has_the_tensors_of_its_architecture(tmp_path, monkeypatch, name):
    def quantize(dtype, source, target):
        writer = gguf.GGUFWriter(target / "model.gguf", "sample")
        for tensor in gguf.GGUFReader(source / "model.gguf").tensors:
            blocks = tensor.data.ndim > 1 and tensor.data.shape[-1] % 32 == 0
            kind = gguf.GGMLQuantizationType[dtype if blocks else "F32"]
            writer.add_tensor(tensor.name, gguf.quantize(tensor.data, kind), raw_dtype=kind)
        random_gguf.finish_file(writer)

    monkeypatch.setitem(sys.modules, "llama_cpp", Mock())
    from tools.compare.convert import random_gguf

    monkeypatch.setattr(random_gguf, "quantize", quantize)
    narrow = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 300}
    narrow |= {"moe_intermediate_size": 32, "num_experts": 9, "linear_key_head_dim": 8}
    config = {key: narrow.get(key, value) for key, value in random_model.CONFIGS[name].items()}
    config["num_hidden_layers"] = 4
    folder = random_model.built(config, tmp_path / "model")
    random_gguf.write("Q8_0", config, tmp_path, folder)
    with LLM(tmp_path / "model.gguf", tokenizer=str(folder), quiet=True) as llm:
        assert -20 < llm.score("abc")[0].logprobs[-1] < 0


def test_a_random_model_loads_without_a_notice(tmp_path, capsys):
    narrow = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 300}
    folder = random_model.built(random_model.CONFIGS["random-llama3-8b"] | narrow, tmp_path / "m")
    capsys.readouterr()
    with LLM(folder, quiet=True) as llm:
        assert len(llm.score("abc")[0].logprobs) == 2
    assert capsys.readouterr().err == ""


def test_a_failed_conversion_leaves_no_model(tmp_path, tiny_model):
    store = fake_environment(tmp_path, 'touch "${5:?}/model"; echo the disk is full; exit 1')
    with pytest.raises(CpuinferError, match="the disk is full"):
        store.converted(tiny_model, "gguf", "fp16")
    assert not list(store.cache.glob("models/*/*"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run --engines vllm", "not 'vllm'"),
        ("run --engines cpuinfer:ranks=0", "ranks must be"),
        ("run --engines openvino:ranks=2", "only cpuinfer"),
        ("run --engines cpuinfer:ranks", "NAME=VALUE"),
        ("run --engines transformers --dtypes int4", "'int4'"),
        ("run --engines openvino:weights=bf16", "openvino has no weights=bf16"),
        ("run --llama-bench ik", "NAME=PATH"),
        ("run --llama-bench ik=nowhere", "nowhere is not a program"),
        ("run --llama-bench llama.cpp=/bin/sh", "is an engine already"),
        ("run --cells x0", "not 'x0'"),
        ("run --cells x1@999999", "tokens of context"),
        ("run --rounds 0", "--rounds"),
        ("run --baseline cpuinfer/int2", "not among the engines"),
        ("run --cells x1 --peers-env nowhere", "no bin/python"),
        ("run --output earlier", "holds an earlier run"),
        ("serve --engines llama.cpp", "no scheduler"),
        ("serve --rate 0", "--rate"),
        ("serve --prompt-tokens 9-3", "a range"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, tiny_model, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("earlier.json").write_text("kept")
    command, *rest = words.split()
    assert main([command, "--model", str(tiny_model), "--peers-env", "nowhere", *rest]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("earlier.json", "kept")
    ]
