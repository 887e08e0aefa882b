"""Records that release 0.1.0 made on an AMD Zen 4. They are never renewed."""

from pathlib import Path

import pytest

from cpuinfer.cb_check.record import read_record, verify
from cpuinfer.cb_check.rig import Rig
from cpuinfer.config import EngineConfig
from cpuinfer.mpi.world import World
from cpuinfer.startup import start

COMMITS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gpt2", "auto"),
        ("smollm2-135m-auto-kv-fp16", "auto"),
        ("smollm2-135m-fp16-kv-fp16", "fp16"),
        ("smollm2-135m-int8-kv-int8", "int8"),
        ("smollm2-135m-int4-kv-fp16", "int4"),
    ],
)
def test_the_released_bits_and_fingerprint_hold(name, dtype):
    record = read_record(Path(__file__).with_name("records") / f"{name}.json")
    config = EngineConfig(
        model=record.model,
        revision=COMMITS[record.model],
        dtype=dtype,
        kv_cache_dtype=record.kv_cache_dtype,
    )
    with start(config, World.solo(), quiet=True) as loaded:
        assert loaded.fingerprint == record.fingerprint
        rig = Rig(loaded.runner, None, config, loaded.engine.eos_ids)
        cases = [sequence.case() for sequence in record.sequences]
        result = verify(
            lambda _: rig.together(cases), record, loaded.fingerprint, loaded.fingerprint_parts
        )
    assert (result.differences, result.status) == ((), "pass")
