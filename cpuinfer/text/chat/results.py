"""Pairs tools' results with their calls, in the way that a chat template tells them apart."""

from itertools import groupby

from cpuinfer.text.chat.capabilities import TRIAL_TOOLS, Trial, trial_call
from cpuinfer.text.grammars.keywords import JsonObject

_FIRST, _SECOND, _OTHER = "123456781", "123456782", "123456783"
_UNKNOWN_CALL: JsonObject = {"id": "unknown", "function": {"name": "unknown"}}


class ResultPairer:
    """Sorts results, and fills in ids and names, where one template needs it."""

    def __init__(self, render: Trial, one_call: bool) -> None:
        def prompt(
            call_ids: tuple[str | None, ...], result_ids: tuple[str | None, ...], name: str | None
        ) -> str | None:
            calls = [_present(trial_call(each, {"k": i})) for i, each in enumerate(call_ids)]
            results = [
                _present({"role": "tool", "content": str(i), "tool_call_id": each, "name": name})
                for i, each in enumerate(result_ids)
            ]
            called = {"role": "assistant", "content": "", "tool_calls": calls}
            return render([{"role": "user", "content": "Q"}, called, *results], TRIAL_TOOLS)

        ids, swapped = (_FIRST, _SECOND), (_SECOND, _FIRST)
        # If the prompt does not show which call a result is for, the model goes by their order.
        self._sorts = one_call or prompt(ids, ids, "qf") in (
            prompt(swapped, ids, "qf"),
            prompt(ids, swapped, "qf"),
        )
        self._needs_ids = prompt((None,), (None,), None) is None
        self._needs_names = prompt((_FIRST,), (_OTHER, _SECOND), None) is None

    def pair(self, chat: list[JsonObject]) -> list[JsonObject]:
        paired: list[JsonObject] = []
        for are_results, run in groupby(chat, lambda message: message["role"] == "tool"):
            if are_results:
                calls = paired[-1].get("tool_calls", []) if paired else []
                paired += self._results(list(run), calls)
            else:
                for message in run:
                    paired.append(self._with_call_ids(message, len(paired)))
        return paired

    def _with_call_ids(self, message: JsonObject, place: int) -> JsonObject:
        if not self._needs_ids or "tool_calls" not in message:
            return message
        calls = [
            call | {"id": call.get("id") or f"call_{place}_{i}"}
            for i, call in enumerate(message["tool_calls"])
        ]
        return message | {"tool_calls": calls}

    def _results(self, results: list[JsonObject], calls: list[JsonObject]) -> list[JsonObject]:
        """Pair each result with the call that it names, or else the first that none names."""
        places: dict[str | None, list[int]] = {}
        for place, call in reversed(list(enumerate(calls))):
            places.setdefault(call.get("id"), []).append(place)
        named = []
        for result in results:
            waiting = places.get(result.get("tool_call_id"))
            named.append(waiting.pop() if waiting else None)
        unnamed = iter(sorted(place for waiting in places.values() for place in waiting))

        pairs = []
        for result, named_place in zip(results, named, strict=True):
            place = next(unnamed, len(calls)) if named_place is None else named_place
            call = calls[place] if place < len(calls) else _UNKNOWN_CALL
            filled = dict(result)
            if self._needs_ids:
                filled.setdefault("tool_call_id", call["id"])
            if self._needs_names:
                filled.setdefault("name", call["function"]["name"])
            pairs.append((place, filled))
        if self._sorts:
            pairs.sort(key=lambda pair: pair[0])
        return [result for _, result in pairs]


def _present(fields: JsonObject) -> JsonObject:
    return {key: value for key, value in fields.items() if value is not None}
