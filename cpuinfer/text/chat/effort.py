"""Translates a request's `reasoning_effort` into a chat template's variables."""

import re
from collections.abc import Callable
from typing import Any

from cpuinfer.errors import RequestError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")


def template_levels(source: str, renders: Callable[[str], bool]) -> list[str]:
    """Return a template's levels of effort: those that it names, or else the usual three.

    `renders` says whether the template takes a level.
    """
    named = [level for level in EFFORTS if re.search(f"['\"]{level}['\"]", source)]
    if len(named) < 2 or ("high" not in named and renders("high")):
        named = list(_USUAL_LEVELS)  # It prints the level, or ignores it.
    return [level for level in named if renders(level)]


def effort_variables(effort: str, levels: list[str]) -> dict[str, Any]:
    """Return the variables that switch reasoning, with the nearest of a template's `levels`.

    Of two that are equally near, `high` takes the upper one, and any other effort the lower.
    """
    if effort not in EFFORTS:
        raise RequestError(
            f"`reasoning_effort` must be one of {', '.join(EFFORTS)}.", "reasoning_effort"
        )
    thinks = effort != "none"
    variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}
    candidates = [level for level in levels if level != "none" or not thinks]
    if effort == "high":
        candidates.reverse()
    if candidates:
        variables["reasoning_effort"] = min(
            candidates, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort))
        )
    return variables
