"""What cb_check writes to standard output: text as it goes, or one JSON object at the end."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from cpuinfer.cb_check.results import Result

_VERSION = 1  # Of the JSON object.
_DIFFERENCES_SHOWN = 4  # For each scenario, in text.


class Report:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.results: list[Result] = []
        self._fields: dict[str, Any] = {}

    def settings(self, settings: dict[str, Any]) -> None:
        self._fields["settings"] = settings
        width = max(map(len, settings)) + 1
        for name, value in settings.items():
            self._print(f"{name + ':':{width}} {value}")

    def input(self, text: str, tokens: Sequence[int]) -> None:
        self._fields |= {"input": text, "input_token_ids": list(tokens)}
        self._print(f"\nInput: {text}\nInput Token Ids: {_ids(tokens)}")

    def generated(self, tokens: Sequence[int], text: str) -> None:
        answers = self._fields.setdefault("generated", [])
        self._print(f"\nGenerated Tokens [{len(answers)}]: {_ids(tokens)}\n{text}")
        answers.append({"token_ids": list(tokens), "text": text})

    @property
    def failed(self) -> bool:
        return any(result.failed for result in self.results)

    @property
    def unchecked(self) -> int:
        return sum(result.status == "not checkable" for result in self.results)

    def finish(self) -> int:
        """Write the table, and return the exit status."""
        if self.as_json:
            scenarios = [asdict(result, dict_factory=_finite) for result in self.results]
            head = {"version": _VERSION, "passed": not (self.failed or self.unchecked)}
            print(json.dumps({**head, **self._fields, "scenarios": scenarios}), flush=True)
        else:
            self._table()
        return 1 if self.failed else 2 if self.unchecked else 0

    def _table(self) -> None:
        rows = [("Scenario", "Result", "Evidence")]
        rows += [
            (r.scenario, r.status.upper() if r.failed else r.status, r.evidence)
            for r in self.results
        ]
        width = max(len(row[0]) for row in rows)
        self._print("")
        for scenario, status, evidence in rows:
            self._print(f"{scenario:{width}}  {status:8}  {evidence}")

        failures = [result for result in self.results if result.failed]
        for result in failures:
            if result.status == "differs" and not result.differences:
                continue  # Its evidence has said it all.
            self._print(f"\n{result.scenario}:")
            for difference in result.differences[:_DIFFERENCES_SHOWN]:
                self._print(f"  {difference}")
            if len(result.differences) > _DIFFERENCES_SHOWN:
                self._print(f"  and {len(result.differences) - _DIFFERENCES_SHOWN} more sequences")
            if not result.differences:
                self._print("  nothing differed, but the event did not happen, so nothing is shown")
            if result.repeat:
                self._print(f"  repeat with: {result.repeat}")
        passed = sum(result.status == "pass" for result in self.results)
        if failures:
            self._print(f"\nFAILED: {len(failures)} of {len(failures) + passed} checks.")
        elif self.unchecked:
            self._print(f"\nNOT CHECKABLE: {self.unchecked} of {self.unchecked + passed}.")
        else:
            self._print(f"\nPASSED: {passed} of {passed} checks.")

    def _print(self, text: str) -> None:
        if not self.as_json:
            # A model's text may hold control characters, which are not for the terminal to obey.
            safe = (c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
            encoding = sys.stdout.encoding or "utf-8"
            print("".join(safe).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _ids(tokens: Sequence[int]) -> str:
    return " ".join(map(str, tokens))


def _finite(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in items}
