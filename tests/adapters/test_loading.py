"""Finding adapters, replacing them, and refusing what would be applied wrongly."""

import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from cpuinfer import LLM, LoRARequest
from cpuinfer.bench.simulation import simulate
from cpuinfer.bench.workloads import Workloads
from cpuinfer.checkpoint.adapters.open import open_adapter
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.config import EngineConfig
from cpuinfer.loading.start import start
from cpuinfer.model.adapter_plan import ADAPTERS
from cpuinfer.model.cost import Load
from cpuinfer.model.run.adapter_slots import AdapterSlots
from cpuinfer.model.run.batch import Span
from cpuinfer.model.weights.adapter import Adapter
from cpuinfer.mpi.world import World
from tests.adapters.checkpoints import GGUF_FILES, greedy, ours
from tests.checkpoint.checks import refused
from tests.support.checking import check
from tests.support.tiny import write_llama

TOKENS = list(b"Some text that is longer than a page or two of tokens.")
UP = "base_model.model.model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, enable_lora=True, max_loras=1, quiet=True) as llm:
        yield llm


@pytest.fixture
def copy(adapters, tmp_path):
    return shutil.copytree(adapters / "one", tmp_path / "copy")


def configure(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_adapters_and_the_base_share_a_batch_and_keep_their_bits(llm, adapters, tiny_model):
    requests = [LoRARequest(name, 1, adapters / name) for name in ("one", "two")] + [None]
    alone = [llm.generate(TOKENS, greedy(), lora_request=r)[0].outputs for r in requests]
    together = llm.generate([TOKENS] * 3, greedy(), lora_request=requests)
    assert [result.outputs for result in together] == alone
    assert all(result.num_cached_tokens for result in together)
    assert alone[0] != alone[1] != alone[2]
    with LLM(tiny_model, quiet=True) as plain:
        assert plain.generate(TOKENS, greedy())[0].outputs == alone[2]
        assert plain.fingerprint == llm.fingerprint
        with refused("enable_lora=True"):
            plain.generate(TOKENS, lora_request=requests[0])


def test_an_adapter_that_is_saved_again_is_read_again(llm, adapters, copy):
    first, second = ours(llm, copy, TOKENS), ours(llm, adapters / "two", TOKENS)
    assert ours(llm, copy, TOKENS).tolist() == first.tolist() != second.tolist()
    shutil.copytree(adapters / "two", copy, dirs_exist_ok=True)
    assert ours(llm, copy, TOKENS).tolist() == second.tolist()


def test_an_adapter_finds_its_base_by_name_or_in_its_folder(llm, copy, tiny_model):
    expected = ours(llm, copy, TOKENS).tolist()
    with LLM(copy, quiet=True) as named:
        assert ours(named, None, TOKENS).tolist() == expected
        assert named.fingerprint != llm.fingerprint
    configure(copy, base_model_name_or_path="/nowhere")
    with refused("base model", "/nowhere", "--lora"):
        LLM(copy, quiet=True)
    with LLM(tiny_model, lora=copy, quiet=True) as given:
        assert given.fingerprint == named.fingerprint
    with LLM(write_llama(copy), quiet=True) as beside:
        assert ours(beside, None, TOKENS).tolist() == expected


@pytest.mark.parametrize("role", ["draft_model", "embedding_model", "rerank_model"])
def test_other_models_do_not_overlook_an_adapter(tiny_model, copy, role):
    with refused(str(copy), "PEFT adapter", "merge_and_unload"):
        LLM(tiny_model, **{role: write_llama(copy)}, quiet=True)


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "peft_type": "IA3",
        "use_dora": True,
        "bias": "all",
        "lora_bias": True,
        "modules_to_save": ["lm_head"],
        "init_lora_weights": "pissa_niter_4",
        "alora_invocation_tokens": [1],
        "layer_replication": [[0, 2]],
    }.items(),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(llm, copy, key, value):
    configure(copy, **{key: value})
    with refused("adapter_config.json", key, "not supported", "merge"):
        ours(llm, copy, TOKENS)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({f"{UP}.lora_A.weight": torch.ones(4, 95)}, ("lora_A", "[4, 95]", "[4, 96]")),
        ({f"{UP}.lora_A.weight": torch.ones(513, 96)}, ("rank 513", "512")),
        ({f"{UP}.lora_A.weight": torch.full((4, 96), torch.nan)}, ("lora_A", "NaN")),
        ({f"{UP}.lora_B.weight": torch.full((200, 4), 1e5)}, ("up_proj", "fp16")),
        ({f"{UP}x.lora_A.weight": torch.ones(4, 96)}, ("only one of A and B",)),
        ({f"{UP}x.lora_{m}.weight": torch.ones(4, 4) for m in "AB"}, ("up_projx", "base model")),
        ({"model.embed_tokens.lora_embedding_" + m: torch.ones(4, 4) for m in "AB"}, ("embed_",)),
        ({"base_model.model.lm_head.weight": torch.ones(259, 96)}, ("lm_head", "no part of")),
    ],
)
def test_tensors_that_do_not_fit_are_refused(llm, copy, tensors, words):
    path = copy / "adapter_model.safetensors"
    save_file({k: t.clone() for k, t in load_file(path).items()} | tensors, path)
    with refused(*words):
        ours(llm, copy, TOKENS)


def test_files_of_another_kind_are_refused(tiny_model, copy):
    base = open_checkpoint(tiny_model)
    with refused("not an adapter"):
        open_adapter(tiny_model, base)
    with refused("has shape"):
        open_adapter(GGUF_FILES / "llama3.gguf", base)
    with refused("is a LoRA adapter", "--lora"):
        open_checkpoint(GGUF_FILES / "llama3.gguf")
    (copy / "adapter_model.safetensors").rename(copy / "adapter_model.bin")
    with refused("pickled"):
        open_adapter(copy, base)
    configure(copy, base_model_name_or_path="./not/looked/for")
    with refused("pickled"):
        LLM(copy)


def test_slots_are_reused_and_emptied():
    loads = []
    slots = AdapterSlots(3, lambda slot, adapter: loads.append((slot, adapter is not None)))
    first, second, third = (Adapter({}) for _ in range(3))
    spans = [Span([0], 0, [], 0)] * 2
    slots.inputs(spans, [first, second])
    assert slots.inputs(spans, [third, first])["adapters"].tolist() == [2, 1]
    del third
    gc.collect()
    assert slots.inputs(spans, [None, None]) == {}
    assert loads == [(1, True), (2, True), (2, True), (2, False)]


def test_cb_check_mixes_adapters_and_its_records_have_them(tiny_model, adapters, tmp_path):
    status, scenarios = check("-m", tiny_model, "--lora-modules", f"mine={adapters / 'one'}")
    assert status == 0, scenarios
    assert scenarios["adapters beside the base"]["evidence"].startswith("3 adapters and the base")
    record = tmp_path / "record.json"
    assert check("-m", tiny_model, "--enable-lora", "--record", record)[0] == 0
    assert json.loads(record.read_text())["sequences"][-1]["adapter"] == 2
    assert check("-m", tiny_model, "--verify", record)[0] == 0


def test_a_record_of_an_adapter_has_the_adapters_commit(tiny_model, copy, tmp_path):
    configure(copy, base_model_name_or_path=str(tiny_model))
    snapshot = shutil.copytree(copy, tmp_path / "snapshots" / ("a" * 40))
    assert check("-m", snapshot, "--record", tmp_path / "record.json")[0] == 0
    assert json.loads((tmp_path / "record.json").read_text())["commit"] == "a" * 40


def test_an_adapter_is_not_compared_with_transformers_base(tiny_model, copy):
    configure(copy, base_model_name_or_path=str(tiny_model))
    with refused("--reference", "name its base"):
        check("-m", copy, "--reference")


def test_a_benchmark_and_a_simulation_run_the_adapter(tiny_model, adapters, monkeypatch):
    config = EngineConfig(str(tiny_model), lora=str(adapters / "one"))
    with start(config, World.solo(), quiet=True) as model:
        adapted, run_part = [], model.runner.run_part

        def watched(lane, spans, first, stop, inputs=None):
            adapted.append(ADAPTERS in (inputs or {}))
            run_part(lane, spans, first, stop, inputs)

        monkeypatch.setattr(model.runner, "run_part", watched)
        Workloads(model).prefill(20)
        assert set(adapted) == {True}
        adapted.clear()
        simulate(model, Load(2, 1, 8), threads=4, rounds=1, advance=lambda _: None)
        assert set(adapted) == {True}
