"""The requests that aiokafka lacks, or has only in versions that are too old."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.commit import OffsetCommitRequest_v3, OffsetCommitResponse_v3, OffsetFetchRequest_v3
from aiokafka.protocol.types import Array, Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema, String

from headrace.producers.kafka.types import Partition

_TEXT, _PLAIN_TEXT = CompactString("utf-8"), String("utf-8")
_OFFSET = (("offset", Int64), ("leader_epoch", Int32), ("metadata", _TEXT))
NO_TOPIC_ID = (0, 0)


def by_topic(partitions: Iterable[Partition], entry: Callable[[Partition], Any]) -> list[tuple[str, list[Any]]]:
    return [(topic, list(map(entry, own))) for topic, own in groupby(sorted(partitions), lambda one: one.topic)]


def _topics(partitions: Any) -> tuple[str, Any]:
    return "topics", CompactArray(("topic", _TEXT), ("partitions", partitions), tagged_fields=())


def _entries(*fields: tuple[str, Any]) -> Any:
    return CompactArray(("partition", Int32), *fields, tagged_fields=())


def _plain_topics(*fields: tuple[str, Any]) -> tuple[str, Any]:
    return "topics", Array(("topic", _PLAIN_TEXT), ("partitions", Array(*fields)))


def _version(key: int, version: int, asks: Any, answers: Any) -> Any:
    known = {"API_KEY": key, "API_VERSION": version}
    response = type(Response)(f"Response{key}", (Response,), known | {"SCHEMA": answers})
    return type(RequestStruct)(f"Request{key}", (RequestStruct,), known | {"SCHEMA": asks, "RESPONSE_TYPE": response})


def _request(versions: dict[Any, Callable[[], tuple[Any, ...]]]) -> Any:
    """Takes each version, oldest first, with its fields. The newest that the broker knows is sent."""
    request = _AnyVersion()
    request.API_KEY, request._CLASSES, request.fields = next(iter(versions)).API_KEY, tuple(versions), versions
    return request


class _AnyVersion(Request[Any]):  # type: ignore[misc]
    API_KEY = -1

    def build(self, version: Any) -> Any:
        return version(*self.fields[version]())


_STABLE_OFFSETS = _version(
    9,
    7,
    Schema(("group", _TEXT), _topics(CompactArray(Int32)), ("require_stable", Boolean), tagged_fields=()),
    Schema(("throttle", Int32), _topics(_entries(*_OFFSET, ("error", Int16))), ("error_code", Int16), tagged_fields=()),
)
_COMMIT = _version(
    8,
    6,
    Schema(
        *(("group", _PLAIN_TEXT), ("generation", Int32), ("member", _PLAIN_TEXT)),
        _plain_topics(("partition", Int32), *_OFFSET[:2], ("metadata", _PLAIN_TEXT)),
    ),
    OffsetCommitResponse_v3.SCHEMA,
)
_FENCED_COMMIT = _version(
    28,
    3,
    Schema(
        *(("transactional_id", _TEXT), ("group", _TEXT), ("producer_id", Int64), ("producer_epoch", Int16)),
        *(("generation", Int32), ("member", _TEXT), ("instance", _TEXT), _topics(_entries(*_OFFSET))),
        tagged_fields=(),
    ),
    Schema(("throttle", Int32), _topics(_entries(("error", Int16))), tagged_fields=()),
)
_EPOCH_END = _version(
    23,
    2,
    Schema(_plain_topics(("partition", Int32), ("current_epoch", Int32), ("epoch", Int32))),
    Schema(
        ("throttle", Int32), _plain_topics(("error", Int16), ("partition", Int32), ("epoch", Int32), ("end", Int64))
    ),
)
_ID = (("id_high", Int64), ("id_low", Int64))
_REPLICAS = [(name, CompactArray(Int32)) for name in ("replicas", "in_sync", "offline")]
_TOPIC_IDS = _version(
    3,
    11,
    Schema(
        ("topics", CompactArray(*_ID, ("topic", _TEXT), tagged_fields=())),
        *(("creates", Boolean), ("with_operations", Boolean)),
        tagged_fields=(),
    ),
    Schema(
        ("throttle", Int32),
        ("brokers", CompactArray(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), tagged_fields=())),
        *(("cluster", _TEXT), ("controller", Int32)),
        (
            "described",
            CompactArray(
                *(("error", Int16), ("topic", _TEXT), *_ID, ("is_internal", Boolean)),
                (
                    "partitions",
                    CompactArray(
                        *(("error", Int16), ("partition", Int32), ("leader", Int32), ("epoch", Int32), *_REPLICAS),
                        tagged_fields=(),
                    ),
                ),
                ("operations", Int32),
                tagged_fields=(),
            ),
        ),
        tagged_fields=(),
    ),
)


def fetch_offsets(group: str, partitions: Iterable[Partition]) -> Any:
    """A partition whose offset is part of an open transaction gets an error, rather than an older offset (KIP-447)."""
    topics = by_topic(partitions, lambda one: one.partition)
    return _request({OffsetFetchRequest_v3: lambda: (group, topics), _STABLE_OFFSETS: lambda: (group, topics, True)})


def commit_offsets(group: str, member: tuple[int, str], offsets: dict[Partition, tuple[int, int, str]]) -> Any:
    """`member` is its generation and its id. Each offset has its leader epoch and its metadata."""
    return _request(
        {
            OffsetCommitRequest_v3: lambda: (
                group,
                *member,
                -1,
                by_topic(offsets, lambda at: (at[1], *offsets[at][::2])),
            ),
            _COMMIT: lambda: (group, *member, by_topic(offsets, lambda at: (at[1], *offsets[at]))),
        }
    )


def commit_in_transaction(
    group: str, member: tuple[int, str], offsets: dict[Partition, tuple[int, int, str]], writer: tuple[str, int, int]
) -> Any:
    """`writer` is its transactional id, its producer id and its epoch."""
    topics = by_topic(offsets, lambda at: (at[1], *offsets[at]))
    return _request({_FENCED_COMMIT: lambda: (writer[0], group, *writer[1:], *member, None, topics)})


def end_of_epoch(partition: Partition, epoch: int) -> Any:
    return _request({_EPOCH_END: lambda: ([(partition.topic, [(partition.partition, -1, epoch)])],)})


def topic_ids(topics: Iterable[str]) -> Any:
    return _request({_TOPIC_IDS: lambda: ([(*NO_TOPIC_ID, topic) for topic in topics], False, False)})
