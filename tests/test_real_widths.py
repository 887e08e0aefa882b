import runpy
from pathlib import Path

import pytest

from cpuinfer.checkpoint.open import open_checkpoint

TOOLS = Path(__file__).parents[1] / "tools"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TOOLS)
    TOOL = runpy.run_path(str(TOOLS / "real_widths.py"))
NARROW = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}


@pytest.mark.parametrize("name", TOOL["RELEASES"])
def test_it_writes_just_the_tensors_that_the_release_needs(name, tmp_path):
    release = TOOL["RELEASES"][name]
    narrow = release._replace(vocab_size=4000, config=release.config | NARROW)
    TOOL["write"](narrow, release.written_layers, tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert len(checkpoint.spec.layers) == release.written_layers and not checkpoint.notices
