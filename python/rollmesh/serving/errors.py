"""Errors in OpenAI's shape."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

import pydantic

from rollmesh.errors import InputError

BodyT = TypeVar("BodyT", bound="RequestBody")

_MOST_KEYS = 1024
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(InputError):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def describe(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "server_error"
        )
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def check_size(value: object) -> object:
    """pydantic would make an error of each wrong entry."""
    if isinstance(value, dict) and len(value) > _MOST_KEYS:
        raise ValueError(f"an object may have {_MOST_KEYS} keys")
    return value


class RequestBody(pydantic.BaseModel):
    """A null is a field that is not given. One that is not known is refused, and not ignored."""

    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        check_size(value)
        return {key: each for key, each in value.items() if each is not None}


def parse_body(body: type[BodyT], fields: Mapping[str, Any]) -> BodyT:
    try:
        return body.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
    # The names of a union's members are no part of the field's.
    name = ".".join(
        str(part)[:80]
        for part in fault["loc"]
        if "[" not in str(part) and part not in ("str", "int", "constrained-str")
    )
    if fault["type"] == "extra_forbidden":
        near = difflib.get_close_matches(name, body.model_fields, n=1, cutoff=0.8)
        hint = f"The nearest is `{near[0]}`." if near else "Remove it."
        raise ApiError(
            400, f"`{name}` is not supported. {hint}", param=name, code="unknown_parameter"
        )
    raise ApiError(400, f"`{name}`: {fault['msg']}.", param=name)


def check_model(asked: str | None, names: list[str]) -> None:
    if asked is not None and asked not in names:
        raise ApiError(
            404,
            f"there is no model `{asked[:200]}`. This server has {', '.join(names)}.",
            param="model",
            code="model_not_found",
        )
