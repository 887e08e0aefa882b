"""The base of every request model.

Null means a field's default. A field that is neither declared nor `UNSUPPORTED` is dropped.
"""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from cpuinfer.errors import RequestError
from cpuinfer.server.apis.unsupported import NeutralValues
from cpuinfer.server.wire import Json
from cpuinfer.text.chat.validation import FAIL_FAST, refusal

Ids = Annotated[list[int], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]


def option(text: str, **rules: Any) -> Any:
    """Declare an optional field, with its description and pydantic's `rules`."""
    return Field(None, description=text, **rules)


class Body(BaseModel):
    """An object in a request."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)
    # Fields that would change the answer. Those not declared may have only a neutral value.
    UNSUPPORTED: ClassVar[NeutralValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, sent: Any) -> Any:
        if isinstance(sent, dict) and (name := cls._find_unsupported(sent)):
            raise ValueError(f"{name} is not supported here; leave it out")
        return sent

    @classmethod
    def _find_unsupported(cls, sent: Json) -> str | None:
        for name, neutral in cls.UNSUPPORTED.items():
            if sent.get(name) not in (None, *neutral) and name not in cls.model_fields:
                return name
        return None

    @model_validator(mode="before")
    @classmethod
    def _whole_numbers(cls, sent: Any) -> Any:
        """Read 16.0 as an integer, since JSON has one type of number."""
        if not isinstance(sent, dict):
            return sent
        known = ((name, sent.get(name)) for name in cls.model_fields)
        whole = {name: int(x) for name, x in known if isinstance(x, float) and x.is_integer()}
        return sent | whole if whole else sent


class RequestBody(Body):
    """The whole body of a request."""

    GENERATES: ClassVar[bool] = True  # Whether it is for the model that generates.

    model: str | None = option("One of the served names. Default: the model for this route.")

    @property
    def is_slow(self) -> bool:
        """Whether preparing it may take long, however small it is."""
        return False

    @classmethod
    def checked(cls, sent: Json) -> Self:
        if name := cls._find_unsupported(sent):
            raise RequestError(f"{name} is not supported on this route; leave it out.", name)
        try:
            return cls.model_validate(sent)
        except ValidationError as error:
            raise refusal(error) from None
