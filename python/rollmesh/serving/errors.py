"""Defines the API's errors in OpenAI's and Anthropic's formats, and validates request bodies."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import pydantic

from rollmesh.errors import InputError

BodyT = TypeVar("BodyT", bound="RequestBody")

_MAX_KEYS = 1024
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ApiError(InputError):
    """An error that the client receives with an HTTP status. `param` names the field at fault."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def describe(self, *, for_anthropic: bool = False) -> dict[str, Any]:
        kinds = _ERROR_TYPES | (_ANTHROPIC_ERROR_TYPES if for_anthropic else {})
        kind = kinds.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


@contextlib.contextmanager
def as_error_in(param: str) -> Iterator[None]:
    """Turns an `InputError` into a 400 that names the request field `param`."""
    try:
        yield
    except ApiError:
        raise
    except InputError as error:
        raise ApiError(400, str(error), param=param) from None


@contextlib.contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error in a translated request name the fields that the client has sent."""

    def rename(field: str) -> str:
        return names.get(field.partition(".")[0], field)

    try:
        yield
    except ApiError as error:
        message = re.sub(r"`([\w.]+)`", lambda found: f"`{rename(found[1])}`", str(error))
        param = error.param and rename(error.param)
        raise ApiError(error.status, message, param=param, code=error.code) from None


def check_size(value: object) -> object:
    """Rejects a huge JSON object early, before pydantic builds an error for each bad entry."""
    if isinstance(value, dict) and len(value) > _MAX_KEYS:
        raise ValueError(f"an object may have {_MAX_KEYS} keys")
    return value


class RequestBody(pydantic.BaseModel):
    """Base of all request schemas. A null field counts as absent; an unknown one is an error."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        check_size(value)
        return {key: each for key, each in value.items() if each is not None}


def parse_body(body: type[BodyT], fields: Mapping[str, Any]) -> BodyT:
    """Validates `fields` against the schema `body`, or raises a 400 that names the bad field."""
    try:
        return body.model_validate(fields)
    except pydantic.ValidationError as error:
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))
    # pydantic puts the type names of a union's members in an error's location. Leave them out of
    # the field's name.
    name = ".".join(
        str(part)[:80]
        for part in deepest["loc"]
        if "[" not in str(part) and part not in ("str", "int", "constrained-str", "NamedTool")
    )
    if deepest["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name, body.model_fields, n=1, cutoff=0.8)
        hint = f"The nearest is `{near[0]}`." if near else "Remove it."
        raise ApiError(
            400, f"`{name}` is not supported. {hint}", param=name, code="unknown_parameter"
        )
    raise ApiError(400, f"`{name}`: {deepest['msg']}.", param=name)


def check_model(requested: str | None, names: list[str]) -> None:
    if requested is not None and requested not in names:
        raise ApiError(
            404,
            f"there is no model `{requested[:200]}`. This server has {', '.join(names)}.",
            param="model",
            code="model_not_found",
        )
