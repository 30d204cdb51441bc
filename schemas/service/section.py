"""What every section of a service file is built from."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,62}", value):
        raise ValueError("a name is 1 to 63 letters, digits, underscores and hyphens")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, AfterValidator(_name)]
#: One text, or a list of them.
Names = Annotated[tuple[str, ...], BeforeValidator(_listed, str | list[str])]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)
