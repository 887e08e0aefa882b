"""What a check found."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Row(NamedTuple):
    """All that was seen of one token. What a run does not show is None."""

    token: int | str  # An id, or a server's text for it.
    logprob: float | None = None
    top: tuple[tuple[int | str, float], ...] | None = None
    digest: str | None = None  # Of the logits that it was chosen from or scored under.


# The rows of one sequence, by the position of their token.
Trace = Mapping[int, Row]


@dataclass(frozen=True)
class Difference:
    """The first position at which a sequence departs from its reference."""

    sequence: str
    position: int
    expected_token: int | str | None
    actual_token: int | str | None
    what: Literal["logits", "token", "logprob", "length", "error"]
    size: float | None  # The largest absolute difference, of logits or else of logprobs.
    detail: str

    def __str__(self) -> str:
        return (
            f"sequence {self.sequence}, position {self.position}: expected token "
            f"{self.expected_token!r}, got {self.actual_token!r}; {self.detail}"
        )


@dataclass(frozen=True)
class Result:
    """One line of the table. Only `differs` and `unproven` make the run fail."""

    scenario: str
    status: Literal["pass", "differs", "unproven", "skipped", "measured", "not checkable"]
    evidence: str
    differences: tuple[Difference, ...] = ()
    repeat: str | None = None  # A command that runs this scenario again.
    measures: Mapping[str, float] | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("differs", "unproven")


def judge(scenario: str, differences: list[Difference], happened: bool, evidence: str) -> Result:
    """Give a scenario its status. Equal results prove nothing unless its event `happened`."""
    if differences:
        return Result(scenario, "differs", evidence, tuple(differences))
    return Result(scenario, "pass" if happened else "unproven", evidence)


def first_difference(sequence: str, expected: Trace, actual: Trace) -> Difference | None:
    for position in sorted(expected.keys() | actual.keys()):
        old, new = expected.get(position), actual.get(position)
        if old is None or new is None:
            detail = "it ends early" if new is None else "it runs on"
            tokens = (old.token if old else None, new.token if new else None)
            return Difference(sequence, position, *tokens, "length", None, detail)
        pairs = _logprob_pairs(old, new)
        size = max((abs(a - b) for a, b in pairs), default=None)
        moved = "" if size is None else f"logprobs differ by up to {size:.3g}"
        both_seen = old.digest is not None and new.digest is not None
        what: Literal["logits", "token", "logprob"]
        if both_seen and old.digest != new.digest:
            shown = moved if size else "too little to move the logprobs that were kept"
            what, detail = "logits", f"the logits differ; {shown}"
        elif old.token != new.token:
            what = "token"
            detail = "the logits are equal, so the sampler differs" if both_seen else moved
        elif any(_bits(a) != _bits(b) for a, b in pairs):
            what, detail = "logprob", moved
        elif old.top and new.top and dict(old.top).keys() != dict(new.top).keys():
            what, detail = "logprob", "the most likely tokens differ"
        else:
            continue
        detail = detail or "there are no logprobs to compare"
        return Difference(sequence, position, old.token, new.token, what, size, detail)
    return None


def _bits(value: float) -> bytes:
    return struct.pack("d", value)


def _logprob_pairs(old: Row, new: Row) -> list[tuple[float, float]]:
    """Both runs' logprobs of each token that both report, or else of the two tokens chosen."""
    if old.logprob is None or new.logprob is None:
        return []
    before = dict(old.top or ()) | {old.token: old.logprob}
    after = dict(new.top or ()) | {new.token: new.logprob}
    shared = [(logprob, after[token]) for token, logprob in before.items() if token in after]
    return shared or [(old.logprob, new.logprob)]
