import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.simd import target
from cpuinfer.model import selftest
from cpuinfer.model.loader import FORMATS
from cpuinfer.model.selftest import ANSWERS, answer
from tests.model.test_decoder import SPEC
from tests.support.runners import pool


@pytest.mark.parametrize("case", ANSWERS)
def test_this_cpu_gives_the_known_answer(case):
    assert answer(case, pool(), target.instruction_set()) == ANSWERS[case]


@pytest.mark.parametrize("case", ["fp16", "int4", "kv-int8"])
@pytest.mark.parametrize("shapes", target.TILES)
def test_every_instruction_sets_tiles_give_the_same_bits(shapes, case):
    assert answer(case, pool(), shapes) == ANSWERS[case]


def test_a_wrong_answer_refuses_to_start(monkeypatch):
    monkeypatch.setitem(ANSWERS, "fp16", "something else")
    with pytest.raises(CpuinferError, match=r"known-answer test \(fp16\)"):
        selftest.check(SPEC, [FORMATS["fp16"]], Element.FP16, pool())
