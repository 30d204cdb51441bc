"""The limits on one request, checked before its contents take memory."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgpack
import numpy as np
from pydantic import Field

from headrace.schemas.errors import Failure
from headrace.schemas.service.section import Count, Section

#: Stands in for the value of a record whose compressed batch is too large to unpack.
UNREAD = b"\xc1 too large to unpack"

_JSON_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class LimitsSpec(Section):
    max_request_bytes: Count = 64 << 20
    """Of one request's value, uncompressed."""
    max_rows: Count = 100_000
    """Of one request."""
    max_elements: Count = 10_000_000
    """The numbers in one request's tensors. In nested lists, each list counts as one more."""
    max_depth: Annotated[int, Field(ge=2, le=200)] = 32
    """How deep a request's lists and maps may nest. The request itself is level 1."""
    max_text_characters: Count = 2_000_000
    """Of one text."""

    @property
    def unmeasured_bytes(self) -> int:
        """Anything counted takes a byte or more, so a message up to this size is within the limits on size."""
        return min(self.max_request_bytes, self.max_elements, self.max_text_characters)

    def check_size(self, value: bytes) -> Failure | None:
        if value == UNREAD:
            return self.refuse("max_request_bytes", "its compressed batch unpacks to far more")
        if len(value) > self.max_request_bytes:
            return self.refuse("max_request_bytes", f"the request has {len(value):,} bytes, more")
        return None

    def refuse(self, name: str, what: str) -> Failure:
        return Failure("too_large", f"{what} than limits.{name}, {getattr(self, name):,}")


def check_message(value: bytes, json: bool, limits: LimitsSpec) -> Failure | None:
    """Measures a message without building its lists."""
    if failure := limits.check_size(value):
        return failure
    try:
        elements, depth = _measure_json(value) if json else _measure_msgpack(value, limits)
    except (ValueError, OverflowError, MemoryError):
        return Failure("bad_request", "the message is not a valid msgpack map or JSON object")
    if elements > limits.max_elements:
        return limits.refuse("max_elements", "the request has more elements")
    if depth > limits.max_depth:
        return Failure("bad_request", f"the request is nested deeper than limits.max_depth, {limits.max_depth}")
    return None


def check_inputs(inputs: Iterable[tuple[str, str, Any]], json: bool, limits: LimitsSpec) -> Failure | None:
    """Takes each input's place in its message, dtype and parsed value. Checks texts, and tensors that came as bytes."""
    elements = 0
    for name, dtype, value in inputs:
        items = value if isinstance(value, list) else [value]
        if dtype == "str":
            items = [text for item in items for text in (item if isinstance(item, list) else [item])]
        for item in items:
            data = item.get("data") if isinstance(item, Mapping) else item
            if dtype == "str" and isinstance(data, str) and len(data) > limits.max_text_characters:
                return limits.refuse("max_text_characters", f"{name}: the text is longer")
            if dtype not in ("str", "bytes") and isinstance(data, str | bytes):
                elements += (len(data) * 3 // 4 if json else len(data)) // np.dtype(dtype).itemsize
    return limits.refuse("max_elements", "the request has more elements") if elements > limits.max_elements else None


def _measure_json(value: bytes) -> tuple[int, int]:
    bare = _JSON_TEXT.sub(b"", value)
    steps = np.frombuffer(bare.translate(_STEPS, _NOT_BRACKETS), np.int8)
    return bare.count(b",") + bare.count(b"["), int(steps.cumsum(dtype=np.int32).max(initial=0))


class _Depth(int):
    """Stands in for a list or map that has been measured."""


def _measure_msgpack(value: bytes, limits: LimitsSpec) -> tuple[int, int]:
    elements = 0
    depths = [_Depth(depth) for depth in range(limits.max_depth + 2)]

    def measured(items: list[Any]) -> _Depth:
        nonlocal elements
        elements += len(items)
        if elements > limits.max_elements:
            raise OverflowError
        inner = max(item for item in items if type(item) is _Depth) if _Depth in set(map(type, items)) else 0
        return depths[min(inner + 1, limits.max_depth + 1)]

    try:
        top = msgpack.unpackb(
            value,
            raw=True,
            strict_map_key=False,
            list_hook=measured,
            object_pairs_hook=lambda pairs: measured([item for _, item in pairs]),
            max_array_len=min(limits.max_elements, len(value)),
            max_map_len=min(limits.max_elements, len(value)),
        )
    except msgpack.StackError:
        return elements, limits.max_depth + 1
    except (ValueError, OverflowError) as error:
        if elements > limits.max_elements or ("exceeds max_" in str(error) and len(value) > limits.max_elements):
            return limits.max_elements + 1, 0
        raise
    return elements, top if type(top) is _Depth else 0
