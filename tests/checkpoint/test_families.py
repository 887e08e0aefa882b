"""Every family and checkpoint format, through the kernels, against transformers in fp32."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.mpi.launcher import launcher_command
from tests.checkpoint.cases import CASES, MISREADINGS, TOKENS
from tests.checkpoint.checks import edited_tensors
from tests.checkpoint.reference import PACKED, packed_logits, write_config
from tests.checkpoint.xft_folder import write_xft

# The largest error of any logit, in standard deviations of the logits. It comes from the fp16 KV
# cache, which transformers does not have.
TOLERANCE = 0.02
# The same for the median row on the default type, which for bf16 checkpoints rounds activations.
# In a few rows, that rounding may pick another expert or key.
DEFAULT_TOLERANCE = 0.1
# These run on several ranks too. The rest differ from one of them only in how they are read.
MODELS = [*(name for name in CASES if not name.endswith(("-vision", "-stacked"))), *PACKED, "xft"]
UP = "model.layers.0.mlp.up_proj"
# A packed file, and its tensor that gets a NaN in the last row.
DAMAGED = {
    "awq-nan": ("awq", f"{UP}.scales"),
    "gptq-nan": ("gptq-int4", f"{UP}.scales"),
    "compressed-nan": ("compressed-int4", f"{UP}.weight_scale"),
    "fp8-nan": ("compressed-fp8", f"{UP}.weight"),
    "plain-nan": ("qwen2", f"{UP}.weight"),
}


def is_bf16(name):
    case = MISREADINGS[name][0] if name in MISREADINGS else name
    return case in CASES and CASES[case].dtype == "bfloat16"


@pytest.fixture(scope="module")
def jobs(request, models, tiny_model, tmp_path_factory):
    """Those that the selected tests name, so that `-k` is quick."""
    tests = [test for test in request.session.items if test.path == request.path]
    named = {test.callspec.params["name"] for test in tests if hasattr(test, "callspec")}
    root = tmp_path_factory.mktemp("harness")
    folders = {name: models[name] for name in (*CASES, *PACKED) if name in {*named, "llama"}}
    folders["xft"] = write_xft(models["llama"], root / "xft")
    for name in named & MISREADINGS.keys():
        case, changes = MISREADINGS[name]
        folders[name] = shutil.copytree(models[case], root / name)
        write_config(folders[name], CASES[case].config | changes)
    for name in named & DAMAGED.keys():
        source, tensor = DAMAGED[name]
        folders[name] = shutil.copytree(models[source], root / name)
        with edited_tensors(folders[name]) as tensors:
            tensors[tensor][-1, -1] = float("nan")
    defaults = {
        name: {
            "model": str(folder),
            "tokenizer": str(tiny_model),
            "max_model_len": CASES[name].max_model_len if name in CASES else None,
        }
        for name, folder in folders.items()
    }
    unrounded = {
        f"{name}-bf16": job | {"dtype": "bf16"} for name, job in defaults.items() if is_bf16(name)
    }
    unneeded = set(filter(is_bf16, MISREADINGS))
    return {name: job for name, job in defaults.items() if name not in unneeded} | unrounded


@pytest.fixture(scope="module")
def run(jobs, tmp_path_factory):
    """All jobs in one launch for each number of ranks; gives the results and their folder."""

    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        chosen = jobs if ranks == 1 else {n: jobs[n] for n in (*MODELS, *DAMAGED) if n in jobs}
        (folder / "jobs.json").write_text(json.dumps({"tokens": TOKENS, "jobs": chosen}))
        program = [sys.executable, Path(__file__).with_name("run_models.py")]
        launcher = launcher_command(ranks) if ranks > 1 else []
        finished = subprocess.run(
            [*launcher, *program, folder / "jobs.json", folder / "results.json"], timeout=500
        )
        return folder if finished.returncode == 0 else None

    def result(name, ranks=1):
        assert on(ranks), f"the run on {ranks} ranks failed; see the first test's output"
        return json.loads((on(ranks) / "results.json").read_text())[name], on(ranks)

    return result


def row_errors(run, job, expected):
    digests, folder = run(job)
    assert isinstance(digests, list) and len(set(digests)) == 1, digests
    return np.abs(np.load(folder / f"{job}.npy") - expected).max(axis=1) / expected.std()


def error_of(run, name, expected):
    """With fp32 activations, whose errors are too small to hide a misread setting."""
    return row_errors(run, f"{name}-bf16" if is_bf16(name) else name, expected).max()


@pytest.mark.parametrize("name", CASES)
def test_logits_agree_with_transformers(run, models, name):
    assert error_of(run, name, models.logits[name]) < TOLERANCE
    assert np.median(row_errors(run, name, models.logits[name])) < DEFAULT_TOLERANCE


@pytest.mark.parametrize("name", PACKED)
def test_quantised_logits_agree_with_transformers_on_the_dequantised_weights(run, models, name):
    assert error_of(run, name, packed_logits(open_checkpoint(models[name]))) < TOLERANCE


def test_an_xft_folder_gives_the_bits_of_the_checkpoint_it_came_from(run):
    assert isinstance(run("xft")[0], list) and run("xft")[0] == run("llama")[0]


@pytest.mark.parametrize("name", MISREADINGS)
def test_the_comparison_notices_a_misread_setting(run, models, name):
    assert error_of(run, name, models.logits[MISREADINGS[name][0]]) > 3 * TOLERANCE


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_chunks_batches_threads_and_ranks_change_no_bit(run, name, ranks):
    digests = run(name, ranks)[0]
    assert isinstance(digests, list), digests
    assert len(digests) >= 2 and set(digests) == {run(name)[0][0]}


@pytest.mark.parametrize("name", DAMAGED)
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_nan_is_refused_at_load_naming_the_tensor(run, name, ranks):
    message = run(name, ranks)[0]
    assert DAMAGED[name][1] in message and "NaN" in message
