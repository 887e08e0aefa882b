"""Checks the parts of a request that come as plain data."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cpuinfer.errors import FieldNames, RequestError

FAIL_FAST = Field(fail_fast=True)  # Or a long list of wrong items would make an error for each.


class RequestFields(BaseModel):
    """A part of a request. Null stands for an absent field, and unknown fields are dropped."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def checked(cls, **given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise refusal(error, given.get("names")) from None


def refusal(error: ValidationError, names: FieldNames | None = None) -> RequestError:
    """Return a RequestError for the first validation error, with the path to its field."""
    first = error.errors(include_url=False, include_input=False)[0]
    param = (names or FieldNames())[str(first["loc"][0])]
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in first["loc"][1:])
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        cause = "must be an object"
    return RequestError(f"{param}{path}: {cause}", param)
