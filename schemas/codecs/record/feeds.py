"""Which field of an event fills which input, and how its value is made ready for that."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from headrace.schemas.inputs import read_input
from headrace.schemas.service.event_spec import FieldSpec, Path, path_of
from headrace.schemas.service.workflow_spec import InputSpec

_MOST_DIGITS = 21
_NUMBER = re.compile(r"[+-]?([0-9]{1,400}(\.[0-9]{0,400})?|\.[0-9]{1,400})([eE][+-]?[0-9]{1,3})?")


class Feed(NamedTuple):
    """A field, and the input or the one element of it that it fills."""

    field: FieldSpec
    path: Path
    spec: InputSpec
    default: Any


def feeds_of(name: str, spec: InputSpec, fields: Mapping[str, Sequence[FieldSpec]]) -> list[Feed]:
    """Raises `ValueError` where the fields can't fill the input."""
    own = fields.get(name) or [FieldSpec(field=name.replace(".", r"\."))]
    if len(own) > 1:
        if not spec.shape or math.prod(spec.shape) != len(own):
            raise ValueError(f"{len(own)} fields can't fill an input of {spec.type}")
        spec = InputSpec(dtype=spec.dtype)
    for field in own:
        if field.from_text and not spec.type.numeric:
            raise ValueError(f"from_text is for numbers, and the input is {spec.dtype}")
    return [Feed(field, path_of(field.field), spec, _default(field, spec)) for field in own]


def _default(field: FieldSpec, spec: InputSpec) -> Any:
    """In a form that reads the same in either encoding."""
    if (given := field.default_for(spec.type.numeric)) is None:
        return None
    try:
        (row,) = read_input(_fitted([given], spec)[0], spec, None, json=True)
    except ValueError as error:
        raise ValueError(f"the default of {field.field}: {error}") from None
    return row.tolist() if spec.type.numeric else row


def prepared(values: list[Any], feed: Feed) -> list[Any]:
    if feed.field.from_text:
        whole = np.dtype(feed.spec.dtype).kind != "f"
        values = [_from_text(value, whole, len(feed.spec.shape)) for value in values]
    if feed.default is not None and None in values:
        values = [feed.default if value is None else value for value in values]
    return _fitted(values, feed.spec)


def _fitted(values: list[Any], spec: InputSpec) -> list[Any]:
    """A lone value may fill a vector of one."""
    if spec.shape != (1,):
        return values
    return [value if value is None or type(value) in (list, dict) else [value] for value in values]


def _from_text(value: Any, whole: bool, rank: int) -> Any:
    """Text that is no number stays text, and is refused as that."""
    if type(value) is list and rank:
        return [_from_text(item, whole, rank - 1) for item in value]
    if type(value) is not str:
        return value
    if not _NUMBER.fullmatch(text := value.strip()):
        return text or None
    if whole and (exact := Decimal(text)).adjusted() < _MOST_DIGITS and exact == exact.to_integral_value():
        return int(exact)
    # Rounding must not turn a fraction into a whole number, nor any number into an infinity.
    number = float(text)
    return text if math.isinf(number) or (whole and number.is_integer()) else number
