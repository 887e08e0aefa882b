"""The date that a chat template sees: the present in UTC, unless `current_date` pins it."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

from cpuinfer.errors import RequestError


def date_variables(kwargs: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the variables by which templates read the date, all for one moment."""
    pinned = kwargs.get("current_date")
    if pinned is not None:
        try:
            moment = datetime.fromisoformat(str(pinned))
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            if "current_date" not in source:  # A template that prints it takes any wording.
                raise RequestError(
                    "`current_date` in the chat template's kwargs must be a date such as "
                    "2025-01-31, or a time such as 2025-01-31T12:00Z.",
                    "chat_template_kwargs",
                ) from None
        else:
            llama_date = moment.strftime("%d %b %Y")
            return {"strftime_now": partial(_strftime, moment), "date_string": llama_date}
    return {"strftime_now": partial(_strftime, datetime.now(UTC))}


def _strftime(moment: datetime, pattern: str) -> str:
    seconds = str(int(moment.timestamp()))  # The C library computes `%s` in the local time zone.
    return moment.strftime(re.sub("%.", lambda m: seconds if m[0] == "%s" else m[0], pattern))
