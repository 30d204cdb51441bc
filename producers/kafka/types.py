"""Partitions, records and topics, as the rest of Headrace sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from aiokafka.partitioner import murmur2

from headrace.schemas.requests import Headers

#: Kafka's own default for `max.message.bytes`.
DEFAULT_MESSAGE_BYTES = 1_048_588
#: What Python's objects add to each fetched record.
RECORD_OVERHEAD_BYTES = 250

#: To be written: key, value and headers.
Message: TypeAlias = tuple[bytes | None, bytes | None, Headers]
#: Several of them, as a column of each.
MessageColumns: TypeAlias = tuple[Sequence[bytes | None], Sequence[bytes | None], Sequence[Headers]]


class Partition(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition}"


class Record(Protocol):
    """As it was fetched."""

    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Headers: ...


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    max_message_bytes: int

    @property
    def every_partition(self) -> list[Partition]:
        return [Partition(self.name, number) for number in range(self.partitions)]


def hash_key(key: bytes) -> int:
    """As Kafka's Java client does."""
    return int(murmur2(key)) & 0x7FFFFFFF
