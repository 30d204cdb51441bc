"""The keys of a service file that say how users' own events are read."""

import math
import re
from typing import Annotated, Any, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr, model_validator

from headrace.schemas.service.kafka_spec import TlsSpec
from headrace.schemas.service.section import Count, Section

#: The names that lead from an event to one of its fields.
Path: TypeAlias = tuple[str, ...]
Scalar: TypeAlias = bool | int | float | str | None

_NOT_FINITE = {"nan": math.nan, "infinity": math.inf, "-infinity": -math.inf}


def path_of(text: str) -> Path:
    names = tuple(name.replace("\\.", ".") for name in re.split(r"(?<!\\)\.", text))
    if not all(names) or re.search(r'["\\\x00-\x1f]', "".join(names)):
        raise ValueError(r"expected a field such as amount or payload.body; write a dot within a name as \.")
    return names


def _path(text: str) -> str:
    path_of(text)
    return text


PathText = Annotated[str, AfterValidator(_path)]


class FieldSpec(Section):
    field: PathText
    default: Any = None
    """The value where the field is absent or null. Without one, that is an error."""
    from_text: bool = False
    """The number may be written as text, such as "12.50"."""

    def default_for(self, numeric: bool) -> Any:
        """YAML reads a bare NaN as text."""
        spelt = numeric and isinstance(self.default, str)
        return _NOT_FINITE.get(self.default.lower(), self.default) if spelt else self.default


def _fields(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str | dict) for item in items):
        raise ValueError("expected a field, a {field, default, from_text}, or a list of them")
    return [{"field": item} if isinstance(item, str) else item for item in items]


def _wanted(value: object) -> object:
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(one, Scalar) for one in values):
        raise ValueError("expected a text, a number, true, false or null, or a list of them")
    return values


def _kept(value: object) -> object:
    return [value] if isinstance(value, str) and value != "all" else value


def _keep(value: Any) -> Any:
    if value != "all" and not (isinstance(value, list) and all(isinstance(one, str) for one in value)):
        raise ValueError("expected all, or a list of fields")
    return value if value == "all" else list(map(_path, value))


Fields = Annotated[tuple[FieldSpec, ...], BeforeValidator(_fields, str | FieldSpec | list[str | FieldSpec])]
Wanted = Annotated[tuple[Any, ...], BeforeValidator(_wanted, Scalar | list[Scalar])]
Keep = Annotated[Any, BeforeValidator(_kept, str | list[str]), AfterValidator(_keep)]


def _registry_url(value: str) -> str:
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname or "@" in value or url.query:
        raise ValueError("expected an http:// or https:// address; credentials go in username and password")
    return value.rstrip("/")


class RegistrySpec(Section):
    url: Annotated[str, AfterValidator(_registry_url)]
    username: str | None = None
    password: SecretStr | None = None
    password_file: str | None = None
    tls: TlsSpec | None = None
    """For an https:// address with a private authority, or that asks for a client certificate."""
    timeout_ms: Count = 3000

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if bool(self.password) + bool(self.password_file) != bool(self.username):
            raise ValueError("a username goes with either password or password_file")
        return self
