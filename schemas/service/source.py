"""YAML read into plain data that remembers its lines, so that every error can name one."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pydantic
import yaml

from headrace.schemas.errors import ServiceError, suggest

T = TypeVar("T")
Where: TypeAlias = tuple[str | int, ...]

# Aliases let a small file stand for a huge or endless one.
_MAX_VALUES = 100_000
_MAX_DEPTH = 40
_ABOUT_EVENTS = [("endpoints", key) for key in ("filter", "fields", "keep")]
VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>\w+)(?::-(?P<default>[^}]*))?\}|(?P<broken>\$\{)")


@dataclass
class Source:
    """Where a service came from."""

    name: str
    folder: Path
    for_client: bool = False
    lines: dict[Where, int] = field(default_factory=dict)

    def error(self, where: Where, message: str) -> ServiceError:
        while where and where not in self.lines:
            where = where[:-1]
        line = f":{self.lines[where]}" if where in self.lines else ""
        return ServiceError(f"{self.name}{line}: {message}")

    @contextmanager
    def blame(self, where: Where, subject: str) -> Iterator[None]:
        """Report a `ValueError` from the block as a mistake at this place in the file."""
        try:
            yield
        except ValueError as error:
            raise self.error(where, f"{subject}: {error}") from None

    def validate(self, kind: type[T], data: object, where: Where = ()) -> T:
        adapter = pydantic.TypeAdapter(kind)
        try:
            return adapter.validate_python(data, extra="forbid")
        except pydantic.ValidationError as error:
            # A misspelt key also shows as a missing one, and the misspelling is the cause.
            problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        place = tuple(part for part in problem["loc"] if part != "[key]" and not str(part).startswith("constrained-"))
        # With no space after its colon, a secret becomes part of its key.
        path = re.sub(r":.*", ":...", ".".join(map(str, where + place)), flags=re.DOTALL)
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            known = _keys_at(adapter.json_schema(), place[:-1])
            message = f'unknown key "{path}"; {suggest(str(place[-1]), known)}'
        elif problem["type"] == "missing":
            message = f'"{path}" is required'
        elif problem["type"] in ("model_type", "dict_type", "dataclass_type"):
            message = f"{path or 'the file'}: expected a mapping of keys to values"
        elif problem["type"] == "string_type" and isinstance(problem["input"], int | float):
            message = f"{path}: expected text; put it in quotes"
        else:
            message = f"{path}: {problem['msg'].removeprefix('Value error, ')}"
        raise self.error(where + place, message)


def _keys_at(root: Mapping[str, Any], place: Where) -> list[str]:
    def mapping(schema: Mapping[str, Any]) -> Mapping[str, Any]:
        if "$ref" in schema:
            return mapping(root["$defs"][schema["$ref"].rpartition("/")[2]])
        choices = map(mapping, schema.get("anyOf", ()))
        return next((choice for choice in choices if choice.get("type") in ("object", "array")), schema)

    schema = mapping(root)
    for part in place:
        # Where one value may stand for a list of them, the schema's first choice is that value.
        named = schema if isinstance(part, int) and "items" not in schema else schema.get("properties", {}).get(part)
        schema = mapping(named or schema.get("additionalProperties") or schema.get("items", {}))
    return list(schema.get("properties", ()))


def read_yaml(text: str | bytes, source: Source) -> object:
    """Parse, note each value's line in `source`, and fill in `${VARIABLES}`."""
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        return None if root is None else _read(loader, root, (), source)
    except yaml.MarkedYAMLError as error:
        hint = "; inside {...} or [...], quote a ${VARIABLE}" if "but got '{'" in (error.problem or "") else ""
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ServiceError(f"{source.name}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ServiceError(f"{source.name}: not UTF-8 text: {error.reason}") from None
    except RecursionError:
        raise ServiceError(f"{source.name}: nested more than {_MAX_DEPTH} deep") from None


def _read(loader: yaml.SafeLoader, node: yaml.Node, where: Where, source: Source) -> object:
    source.lines.setdefault(where, node.start_mark.line + 1)
    if len(where) > _MAX_DEPTH or len(source.lines) > _MAX_VALUES:
        raise source.error(where, f"more than {_MAX_VALUES:,} values, or nested more than {_MAX_DEPTH} deep")
    if isinstance(node, yaml.SequenceNode):
        return [_read(loader, item, (*where, index), source) for index, item in enumerate(node.value)]
    if isinstance(node, yaml.MappingNode):
        return _read_mapping(loader, node, where, source)
    # Variables are filled in after parsing, so that their text can never add structure.
    with source.blame(where, ".".join(map(str, where))):
        value = loader.construct_object(node)
        if where[:3:2] in _ABOUT_EVENTS and not _reads_as_in_json(value, node.value):
            value = node.value
        return VARIABLE.sub(fill_variable, value) if isinstance(value, str) else value


def _reads_as_in_json(value: object, text: str) -> bool:
    """YAML reads NO as false, 0123 as 83 and 2030-01-31 as a date, where an event would hold them as text."""
    return str(value).lower() == text.lower() if isinstance(value, int) else not isinstance(value, date)


def _read_mapping(loader: yaml.SafeLoader, node: yaml.MappingNode, where: Where, source: Source) -> dict[str, object]:
    merged: dict[str, object] = {}
    own: dict[str, object] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ServiceError(f"{source.name}:{line}: a key must be plain text")
        place = (*where, key.value)
        if key.value in own:
            first = source.lines[place]
            raise ServiceError(f'{source.name}:{line}: duplicate key "{key.value}", first on line {first}')
        source.lines[place] = line
        if source.for_client and _is_for_workers(place):
            continue
        content = _read(loader, value, place, source)
        if key.tag != "tag:yaml.org,2002:merge":
            own[key.value] = content
            continue
        for base in content if isinstance(content, list) else [content]:
            if not isinstance(base, dict):
                raise source.error(place, "<< takes a mapping, or a list of them")
            merged = base | merged
    return merged | own


def _is_for_workers(where: Where) -> bool:
    sections = ("models", "plugins", "worker", "tables", "together", "cache", "schema_registry")
    return (len(where) == 1 and where[0] in sections) or where[::2] == ("workflows", "nodes", "config")


def fill_variable(match: re.Match[str]) -> str:
    name, default = match["name"], match["default"]
    if match["broken"]:
        raise ValueError("write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
    if name is None:
        return "${"
    if default is not None:
        return os.environ.get(name) or default
    if name not in os.environ:
        raise ValueError(f"the variable {name} is not set; set it, or write ${{{name}:-default}}")
    return os.environ[name]
