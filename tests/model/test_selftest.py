import pytest

from cpuinfer.errors import CpuinferError
from cpuinfer.kernels.layout import Element
from cpuinfer.kernels.matmul.dots import DOTS, basic_dot, usable_dots
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.kernels.matmul.page_tiles import INTEGER_FORMATS
from cpuinfer.kernels.simd import target
from cpuinfer.model.checks import selftest
from cpuinfer.model.checks.selftest import ANSWERS, answer
from tests.kernels.test_dots import runnable
from tests.model.test_decoder import SPEC
from tests.support.instructions import modelled
from tests.support.runners import pool

FP16 = FORMATS["fp16"]


@pytest.mark.parametrize("case", ANSWERS)
def test_this_cpu_gives_the_known_answer_with_each_of_its_instructions(case):
    for dot in usable_dots(FORMATS.get(case, FP16)):
        assert answer(case, pool(), dot) == ANSWERS[case], dot.name


@pytest.mark.parametrize("case", ["fp16", "int4", "kv-int8"])
@pytest.mark.parametrize("instruction_set", target.REGISTER_BITS)
def test_every_instruction_sets_tiles_give_the_same_bits(instruction_set, case):
    dot = basic_dot(FORMATS.get(case, FP16), instruction_set)
    assert answer(case, pool(), modelled(dot) if case == "int4" else dot) == ANSWERS[case]


INTEGER_DOTS = [dot for dot in DOTS if any(map(dot.takes, INTEGER_FORMATS.values()))]


@pytest.mark.parametrize("dot", INTEGER_DOTS, ids=lambda dot: dot.key)
def test_every_instruction_attends_in_integers_with_the_same_bits(dot):
    assert answer("kv-int8-dot", pool(), runnable(dot)) == ANSWERS["kv-int8-dot"]


def test_a_wrong_answer_refuses_to_start(monkeypatch):
    monkeypatch.setitem(ANSWERS, "fp16", "something else")
    with pytest.raises(CpuinferError, match=r"known-answer test \(fp16\)"):
        selftest.check(SPEC, {FP16: usable_dots(FP16)[0]}, Element.FP16, pool())
