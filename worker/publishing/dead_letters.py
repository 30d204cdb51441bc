"""A dead letter's headers, written and read, and the request that resends it. No I/O."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from headrace.schemas.requests import UNDECODABLE, Headers, is_json

_PREFIX = "headrace-"
OMITTED = (f"{_PREFIX}omitted", b"true")
_REPLAY_OF = f"{_PREFIX}replay-of"


def cause_headers(facts: Mapping[str, object]) -> Headers:
    return [(f"{_PREFIX}{name}", str(value).encode()) for name, value in facts.items() if value is not None]


def own_headers(headers: Headers) -> Headers:
    """Without the cause of an earlier failure."""
    return [pair for pair in headers if not pair[0].startswith(_PREFIX)]


def replay_marks(headers: Headers) -> Headers:
    return [pair for pair in headers if pair[0] == _REPLAY_OF]


@dataclass
class DeadLetter:
    record: Any
    #: Its cause headers, without their prefix.
    facts: dict[str, str]
    partition: int
    offset: int

    @classmethod
    def read(cls, record: Any) -> Self | None:
        """None for a record that no worker wrote. A request may carry such headers itself, so only the last count."""
        names = [name for name, _ in reversed(record.headers)]
        with suppress(ValueError, KeyError):
            cause = record.headers[-1 - names.index(f"{_PREFIX}topic") :]
            facts = {name.removeprefix(_PREFIX): (value or b"").decode(errors="replace") for name, value in cause}
            if facts.keys() >= {"timestamp", "variant", "code"}:
                return cls(record, facts, int(facts["partition"]), int(facts["offset"]))
        return None

    @property
    def origin(self) -> str:
        """The same for each copy of a letter. The time tells apart the offsets of a topic that was made anew."""
        return f"{self.facts['topic']}:{self.partition}:{self.offset}:{self.facts['timestamp']}"

    def resent(
        self, original: Any, variant: str | None, is_native: bool = True
    ) -> tuple[bytes | None, Headers, str | None]:
        """The value with the same id and no deadline, the headers, and the variant that the request insists on."""
        headers = [*own_headers(original.headers), (_REPLAY_OF, self.origin.encode())]
        if not is_native:
            return original.value, headers, None
        codec: Any = msgspec.json if is_json(original.value) else msgspec.msgpack
        try:
            fields: dict[str, Any] = codec.decode(original.value or b"", type=dict[str, msgspec.Raw])
            insisted = codec.decode(fields["variant"], type=str | None) if "variant" in fields else None
        except UNDECODABLE:
            return original.value, headers, None
        fields.pop("deadline", None)
        if "id" in self.facts:
            fields["id"] = self.facts["id"]
        if insisted and variant:
            fields["variant"] = insisted = variant
        return codec.encode(fields), headers, insisted
