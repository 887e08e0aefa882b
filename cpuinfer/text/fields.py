"""Checking the parts of a request that come as plain data."""

from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from cpuinfer.errors import RequestError

FAIL_FAST = Field(fail_fast=True)  # Or a long list of wrong items would make an error for each.


class Fields(BaseModel):
    """Null stands for an absent field, and unknown fields are dropped."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def checked(cls, **given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        if first["type"] == "model_type":
            cause = "must be an object"
        raise RequestError(f"{path[1:]}: {cause}", str(first["loc"][0]))


def expects(description: str) -> WrapValidator:
    """Give a union one error that says what it takes, instead of one error per member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)
