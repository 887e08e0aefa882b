"""Heads against transformers, through the engine, from safetensors and from GGUF."""

import shutil

import numpy as np
import pytest

from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.model.run.runner import HEAD_LANE
from cpuinfer.mpi.world import World
from cpuinfer.sampling_params import SamplingParams
from tests.checkpoint.cases import TOKENS
from tests.checkpoint.checks import refused
from tests.checkpoint.gguf.tiny import FILES
from tests.heads.checkpoints import (
    TARGETS,
    with_prediction_layer,
    write_assistant,
    write_prediction_layer,
)


def head_logits(model, **settings):
    """The head's logits in each round after `TOKENS`, whose last the model is made to write."""
    config = EngineConfig(str(model), dtype="fp16", max_num_batched_tokens=23, **settings)
    with start(config, World.solo(), quiet=True) as loaded:
        engine, runner, rounds = loaded.engine, loaded.runner, []
        engine.ignore_timing()

        def run(spans, picks, inputs=None, lane=0, run=runner.run):
            results = run(spans, picks, inputs, lane)
            if lane == HEAD_LANE:
                rounds.append(runner.lanes[lane].outputs[0].copy())
            return results

        runner.run = run
        params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
        request = engine.request(TOKENS[:-1], params, constraint=FirstToken(TOKENS[-1]))
        engine.add(request)
        while engine.busy and not rounds:
            engine.step()
        return np.array(rounds)


class FirstToken:
    def __init__(self, token):
        self.mask = np.zeros(10, np.uint32)
        self.mask[token // 32] = 1 << token % 32

    def fork(self):
        return self

    def allowed(self):
        return self.mask

    def advance(self, token):
        self.mask = np.full(10, 2**32 - 1, np.uint32)


def error(ours, theirs):
    return np.abs(ours - theirs).max() / theirs.std()


@pytest.mark.parametrize("name", TARGETS)
def test_a_prediction_layer_agrees_with_transformers(name, tmp_path):
    expected = write_prediction_layer(name, tmp_path)
    changes = {} if "qwen" in name else {"num_nextn_predict_layers": 1}
    assert error(head_logits(tmp_path, hf_overrides=changes)[0], expected[-1]) < 0.01


@pytest.mark.parametrize("name", ["qwen3.5", "qwen4-moe", "glm4-moe"])
def test_a_gguf_file_has_its_head_inside(name):
    expected = with_prediction_layer(name)[2]
    assert error(head_logits(FILES / f"heads/{name}.gguf")[0], expected[-1]) < 0.6  # In Q8_0.


def test_a_sibling_file_is_found_or_named(tmp_path):
    whole = head_logits(FILES / "heads/qwen3.5.gguf")
    model = shutil.copy(FILES / "heads/qwen3.5-headless.gguf", tmp_path / "model-Q8_0.gguf")
    assert not len(head_logits(model))
    named = head_logits(model, draft_model=str(FILES / "heads/qwen3.5-head.gguf"))
    shutil.copy(FILES / "heads/qwen3.5-head.gguf", tmp_path / "mtp-model-Q8_0.gguf")
    assert whole.tobytes() == named.tobytes() == head_logits(model).tobytes()


def test_gemmas_assistant_agrees_with_transformers(tmp_path):
    target, assistant = tmp_path / "target", tmp_path / "assistant"
    expected = write_assistant(target, assistant)
    assert error(head_logits(target, draft_model=str(assistant))[:2], expected) < 0.01
    file = str(FILES / "heads/gemma4-assistant.gguf")
    assert error(head_logits(target, draft_model=file)[0], expected[0]) < 0.2


@pytest.mark.parametrize(
    ("head", "cause"), [("gemma4-assistant", "another model"), ("qwen3.5-head", "no draft head")]
)
def test_another_models_head_is_refused(tiny_model, head, cause):
    with refused(head, cause):
        head_logits(tiny_model, draft_model=str(FILES / f"heads/{head}.gguf"))
