"""Scenarios under grammars, whose masks are computed beside the engine and can run out of room."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from cpuinfer.cb_check.cases import Case, Cases
from cpuinfer.cb_check.drafts import ScriptedDrafter
from cpuinfer.cb_check.results import Result, judge
from cpuinfer.cb_check.rig import Arrival, Outcome, Rig, Schedule
from cpuinfer.engine.request import Constraint
from cpuinfer.text.grammars.compiler import LEXER_STATES, Grammars
from cpuinfer.text.output.plan import plan_text

_WORDS = {"type": "array", "items": {"enum": ["ab", "ba"]}, "minItems": 100}
_FEW_STATES = 56  # The second grammar needs one for each letter.


@dataclass(frozen=True)
class _Patient:
    """A constraint that waits for every mask, so that timing does not decide which drafts run."""

    inner: Constraint

    def fork(self) -> "_Patient":
        return _Patient(self.inner.fork())

    def allowed(self) -> np.ndarray:
        while (mask := self.inner.allowed()) is None:
            time.sleep(0.0005)
        return mask

    def advance(self, token: int) -> None:
        self.inner.advance(token)


def structured_output(rig: Rig, cases: Cases) -> Result:
    def fits(outcome: Outcome) -> tuple[bool, str]:
        texts = [cases.tokenizer.decode(ids) for run in outcome.runs for ids in run.answers]
        count = sum(bool(re.fullmatch(r'\[[ab",\s]+', text)) for text in texts)
        return count == 6, f"{count} choices kept to the schema"

    return _play("structured output", rig, cases, {"json": _WORDS}, LEXER_STATES, 3, 10, fits)


def exhausted_grammar(rig: Rig, cases: Cases) -> Result:
    def fails(outcome: Outcome) -> tuple[bool, str]:
        lengths = [len(run.answers[0]) for run in outcome.runs if run.error]
        return len(lengths) == 2, f"failed after {' and '.join(map(str, lengths)) or 'no'} tokens"

    name = "a grammar past its limit"
    asked = {"regex": "[ab]{1000}"}
    return _play(name, rig, cases, asked, _FEW_STATES, 1, 2 * _FEW_STATES, fails)


def _play(
    name: str,
    rig: Rig,
    cases: Cases,
    asked: Mapping[str, object],
    states: int,
    choices: int,
    tokens: int,
    shown: Callable[[Outcome], tuple[bool, str]],
) -> Result:
    """Two requests share one grammar beside a free one, with drafts that are right and wrong."""
    if not rig.eos_ids:
        return Result(name, "skipped", "the model has no EOS token")
    with closing(Grammars(cases.tokenizer, rig.eos_ids, states)) as grammars:
        constraint = _Patient(grammars.compile(plan_text(None, asked).grammar()))
        shaped = [
            Case(name, each.prompt, replace(each.params, n=choices, max_tokens=tokens), constraint)
            for each in cases.sampled[:2]
        ]
        arrivals = [Arrival(shaped[0]), Arrival(cases.short[3], tokens=8), Arrival(shaped[1], 2)]
        outcome = rig.play(Schedule(arrivals, drafter=ScriptedDrafter(rig, shaped, seed=0)))
    happened, evidence = shown(outcome)
    accepted = outcome.stats.accepted_tokens
    evidence += f"; {accepted} of {outcome.stats.drafted_tokens} draft tokens accepted"
    return judge(name, outcome.differences, happened and accepted > 0, evidence)
