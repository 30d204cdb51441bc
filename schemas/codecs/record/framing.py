"""Events in the Confluent Schema Registry's framing, rewritten as JSON. Fetching the schemas is the worker's job."""

import io
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import msgspec

from headrace.schemas.errors import Failure

#: Takes what follows the frame's header. Raises `ValueError` for what does not follow its schema.
Reader: TypeAlias = Callable[[bytes], bytes]

# A zero, and the schema's id, which is a signed number and never negative.
_HEADER_BYTES = 5
# A registry that was behind, or restored, may know an id later.
_REFUSAL_S = 60
_KEPT_REFUSALS = 100_000
_DECIMAL, _MAX_DECIMAL_BYTES = "headrace-decimal", 512
_NAMED = ("record", "error", "enum", "fixed")
_encode = msgspec.json.Encoder(decimal_format="number").encode


def is_framed(value: bytes | None) -> bool:
    return value is not None and len(value) >= _HEADER_BYTES and not value[0] and value[1] < 0x80


class Schemas:
    def __init__(self) -> None:
        self._readers: dict[bytes, Reader] = {}
        self._refusals: OrderedDict[bytes, tuple[Failure, float]] = OrderedDict()

    def missing(self, values: Sequence[bytes | None]) -> list[int]:
        """The ids to learn before these are unframed."""
        headers = set(filter(is_framed, {value[:_HEADER_BYTES] for value in values if value})) - self._readers.keys()
        now = time.monotonic()
        return sorted(int.from_bytes(one) for one in headers if self._refusals.get(one, (None, 0))[1] < now)

    def learn(self, number: int, kind: str, texts: Sequence[str]) -> None:
        """`texts` are the schemas that it refers to, each after those that it needs, and last its own."""
        try:
            if kind not in ("AVRO", "JSON"):
                raise ValueError(f"it is {kind}, and only Avro and JSON can be read")
            self._readers[number.to_bytes(_HEADER_BYTES)] = _avro_reader(texts) if kind == "AVRO" else bytes
        except ValueError as error:
            self.refuse(number, str(error))

    def refuse(self, number: int, reason: str) -> None:
        failure = Failure("bad_request", f"schema {number}: {reason}")
        self._refusals[header := number.to_bytes(_HEADER_BYTES)] = failure, time.monotonic() + _REFUSAL_S
        self._refusals.move_to_end(header)
        if len(self._refusals) > _KEPT_REFUSALS:
            self._refusals.popitem(last=False)

    def unframe(self, values: Sequence[bytes | None], failures: dict[int, Failure]) -> list[bytes | None]:
        """Other values stay as they are, and so do those that are added to `failures`."""
        plain = list(values)
        for at, value in enumerate(values):
            if not value or at in failures:
                continue
            if reader := self._readers.get(header := value[:_HEADER_BYTES]):
                try:
                    plain[at] = reader(value[_HEADER_BYTES:])
                except ValueError as error:
                    failures[at] = Failure("bad_request", f"schema {int.from_bytes(header)}: {error}")
            elif header in self._refusals:
                failures[at] = self._refusals[header][0]
        return plain


def _avro_reader(texts: Sequence[str]) -> Reader:
    import fastavro

    fastavro.read.LOGICAL_READERS.update({f"{kind}-{_DECIMAL}": _decimal for kind in ("bytes", "fixed")})
    named: dict[str, Any] = {}
    try:
        for text in texts:
            schema = fastavro.parse_schema(_as_stored(msgspec.json.decode(text)), named, _ignore_default_error=True)
        endless = any(_repeats_nothing(one, named) for one in (schema, *named.values()))
    except Exception as error:
        raise ValueError(f"not a valid Avro schema: {error}") from None
    if endless:
        raise ValueError("it has an array whose items take no bytes, so a few bytes could stand for any number")
    has_floats = any(f'"{name}"' in text for name in ("float", "double") for text in texts)

    def read(body: bytes) -> bytes:
        stream = io.BytesIO(body)
        try:
            event = fastavro.schemaless_reader(stream, schema)
            text = _encode(event)
            # msgspec writes a float that is not finite as null.
            text = _encode(_spelt(event)) if has_floats and b"null" in text else text
        except Exception as error:
            raise ValueError(f"the event does not follow it ({type(error).__name__})") from None
        if stream.tell() != len(body):
            raise ValueError("the event is longer than it allows")
        return text

    return read


def _as_stored(schema: Any) -> Any:
    """Without logical types but decimal, so that a time stays the number that the event holds."""
    if isinstance(schema, list):
        return list(map(_as_stored, schema))
    if not isinstance(schema, dict):
        return schema
    stored = {key: _as_stored(value) for key, value in schema.items() if key != "logicalType"}
    return stored | {"logicalType": _DECIMAL} if schema.get("logicalType") == "decimal" else stored


def _decimal(data: bytes, schema: Any, _: object) -> Decimal:
    """fastavro's own would round one that is past its precision, and take minutes over a megabyte."""
    if len(data) > _MAX_DECIMAL_BYTES:
        raise OverflowError
    return Decimal(f"{int.from_bytes(data, signed=True)}e{-schema.get('scale', 0)}")


def _repeats_nothing(schema: Any, named: dict[str, Any]) -> bool:
    if isinstance(schema, list):
        return any(_repeats_nothing(one, named) for one in schema)
    if not isinstance(schema, dict):
        return False
    inner = [schema.get(key) for key in ("type", "items", "values", "fields")]
    return (schema["type"] == "array" and _is_empty(schema["items"], named)) or _repeats_nothing(inner, named)


def _is_empty(schema: Any, named: dict[str, Any]) -> bool:
    if isinstance(schema, str):
        return schema == "null" or (schema in named and _is_empty(named[schema], named))
    if isinstance(schema, list):
        return False
    if "fields" in schema:
        return all(_is_empty(field["type"], named) for field in schema["fields"])
    return schema.get("size") == 0 if schema["type"] in _NAMED else _is_empty(schema["type"], named)


def _spelt(value: Any) -> Any:
    if type(value) is dict:
        return {name: _spelt(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(_spelt, value))
    if type(value) is float and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
