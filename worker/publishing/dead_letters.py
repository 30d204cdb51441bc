"""Dead letters, made and read, and the request that resends it. No I/O."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from headrace.producers.kafka.types import Message, MessageColumns, Partition, Record
from headrace.schemas.limits import UNREAD
from headrace.schemas.requests import UNDECODABLE, Headers, is_json
from headrace.worker.answering.batch import AnsweredBatch

_PREFIX = "headrace-"
_OMITTED = (f"{_PREFIX}omitted", b"true")
_REPLAY_OF = f"{_PREFIX}replay-of"
_CREDENTIAL = re.compile(
    r"authori[sz]ation|authentication|cookie|passw(or)?d|secret|credential|(api|access|private|subscription).?key"
    r"|(token|jwt|bearer|signature|assertion|(^|[^a-z])auth)($|[^a-z])",
    re.IGNORECASE,
)


def letters_for(
    batch: AnsweredBatch, partition: Partition, failed: Mapping[int, Record]
) -> tuple[MessageColumns, Callable[[int], Iterator[Message]]]:
    """For the requests at these places in the batch. Also gives shorter forms of a letter, in case it is too large."""
    spec, records = batch.workload.endpoint.spec, failed.values()
    tags = (tag for variant in batch.workload.variants for tag in variant.match)
    kept, is_private = {name.lower() for name in (*spec.keep_headers, *tags)}, spec.dead_letters == "position"
    causes = [_cause(batch, partition, place, record, is_private) for place, record in failed.items()]
    letters: list[Message] = [
        (None, None, [*replay_marks(record.headers), *cause, _OMITTED])
        if is_private or record.value == UNREAD
        else (record.key, record.value, _without_credentials(record.headers, kept) + cause)
        for record, cause in zip(records, causes, strict=True)
    ]
    keys, values, headers = zip(*letters, strict=True)

    def smaller(at: int) -> Iterator[Message]:
        yield None, None, [*causes[at], _OMITTED]
        yield None, None, [*(pair for pair in causes[at] if pair[0] != f"{_PREFIX}message"), _OMITTED]
        yield None, None, [*(pair for pair in causes[at] if len(pair[1] or b"") < 256), _OMITTED]

    return (keys, values, headers), smaller


def _cause(batch: AnsweredBatch, partition: Partition, place: int, record: Record, is_private: bool) -> Headers:
    """An id or an error's message may quote the request."""
    failure, (part, at) = batch.failures[place], batch.locate(place)
    facts = {
        "topic": partition.topic,
        "partition": partition.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "id": None if is_private else part.ids[at],
        "variant": part.variant,
        "code": failure.code,
        "message": None if is_private else failure.message,
        "op": failure.op,
    }
    return [(f"{_PREFIX}{name}", str(value).encode()) for name, value in facts.items() if value is not None]


def _without_credentials(headers: Headers, kept: Container[str]) -> Headers:
    """Others may read the dead letters' topic. `kept` has, in lower case, the names that the endpoint asks for."""
    return [pair for pair in headers if not _CREDENTIAL.search(pair[0]) or pair[0].lower() in kept]


def own_headers(headers: Headers) -> Headers:
    """Without the cause of an earlier failure."""
    return [pair for pair in headers if not pair[0].startswith(_PREFIX)]


def replay_marks(headers: Headers) -> Headers:
    return [pair for pair in headers if pair[0] == _REPLAY_OF]


@dataclass
class DeadLetter:
    record: Record
    #: Its cause headers, without their prefix.
    facts: dict[str, str]
    partition: int
    offset: int

    @classmethod
    def read(cls, record: Record) -> Self | None:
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
        self, original: Record, variant: str | None, is_native: bool = True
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
