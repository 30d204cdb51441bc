"""A group's offsets, read and committed on behalf of one generation.

aiokafka would commit under whatever generation it has at the time, and with none at all in a transaction, so the
broker could not fence a stale worker. It also reads some errors as "nothing committed", and can't wait for a
transaction's offsets to settle. These are the newer requests that do (KIP-447), sent on its connection.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from aiokafka import TopicPartition, errors
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest_v3
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

from headrace.schemas.errors import HeadraceError

_RETRY_S = 0.05
_UNSTABLE_OFFSET_COMMIT = 88
_MOVED = (errors.NotCoordinatorError, errors.CoordinatorNotAvailableError, errors.RequestTimedOutError)
_STALE = (errors.UnknownMemberIdError, errors.IllegalGenerationError, errors.RebalanceInProgressError)
_TEXT = CompactString("utf-8")


class Interrupted(HeadraceError):
    """What is in flight can't be committed. Joining afresh, from the committed offsets, cures that."""


class Committed(NamedTuple):
    offset: int
    metadata: str


def _by_topic(partitions: Any) -> tuple[str, Any]:
    return "topics", CompactArray(("topic", _TEXT), ("partitions", partitions), tagged_fields=())


def _entries(*fields: tuple[str, Any]) -> Any:
    return CompactArray(("partition", Int32), *fields, tagged_fields=())


_OFFSET = (("offset", Int64), ("leader_epoch", Int32), ("metadata", _TEXT))


class _FetchResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 9, 7
    SCHEMA = Schema(
        ("throttle_ms", Int32), _by_topic(_entries(*_OFFSET, ("error", Int16))), ("error_code", Int16), tagged_fields=()
    )


class _StableFetch(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 9, 7, _FetchResponse
    SCHEMA = Schema(("group", _TEXT), _by_topic(CompactArray(Int32)), ("require_stable", Boolean), tagged_fields=())


class _Fetch(Request[OffsetFetchRequest_v3 | _StableFetch]):  # type: ignore[misc]
    API_KEY = 9

    def __init__(self, *fields: Any) -> None:
        self._fields = fields

    def build(self, version: Any) -> Any:
        return version(*self._fields, True) if version is _StableFetch else version(*self._fields)


class _TransactionResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 28, 3
    SCHEMA = Schema(("throttle_ms", Int32), _by_topic(_entries(("error", Int16))), tagged_fields=())


class _FencedCommit(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 28, 3, _TransactionResponse
    SCHEMA = Schema(
        *(("transactional_id", _TEXT), ("group", _TEXT), ("producer_id", Int64), ("producer_epoch", Int16)),
        *(("generation", Int32), ("member", _TEXT), ("instance", _TEXT), _by_topic(_entries(*_OFFSET))),
        tagged_fields=(),
    )


class _TransactionCommit(Request[_FencedCommit]):  # type: ignore[misc]
    API_KEY = 28

    def __init__(self, *fields: Any) -> None:
        self._fields = fields

    def build(self, version: Any) -> Any:
        return version(*self._fields)


class Coordinator:
    """Make one as partitions are assigned. Its calls raise `Interrupted` once the group has moved on."""

    def __init__(self, consumer: Any) -> None:
        self._inner = inner = consumer._coordinator
        self._group, self._member = inner.group_id, (inner.generation, inner.member_id)

    async def committed(self, partitions: Collection[Any]) -> dict[Any, Committed]:
        response = await self._ask(_Fetch(self._group, _nest(partitions, lambda one: one.partition)))
        return {
            TopicPartition(topic, number): Committed(offset, metadata or "")
            for topic, entries in response.topics
            for number, offset, *_, metadata, _ in entries
            if offset >= 0
        }

    async def commit(self, offsets: Mapping[Any, Committed]) -> None:
        topics = _nest(offsets, lambda one: (one.partition, *offsets[one]))
        await self._ask(OffsetCommitRequest(self._group, *self._member, -1, topics))

    async def commit_in_transaction(self, offsets: Mapping[Any, Committed], producer: Any) -> None:
        sender, state = producer._sender, producer._txn_manager
        while state.is_in_transaction() and state._txn_consumer_group is None:
            await sender._do_add_offsets_to_txn(self._group)
        topics = _nest(offsets, lambda one: (one.partition, offsets[one].offset, -1, offsets[one].metadata))
        writer = (state.transactional_id, self._group, state.producer_id, state.producer_epoch)
        await self._ask(_TransactionCommit(*writer, *self._member, None, topics))

    async def _ask(self, request: Any) -> Any:
        while True:
            await self._inner.ensure_coordinator_known()
            try:
                response = await self._inner._send_req(request)
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
            else:
                codes = {entry[-1]: topic for topic, entries in response.topics for entry in entries}
                codes[getattr(response, "error_code", 0)] = ""
                if not any(codes):
                    return response
                for code in filter(None, codes):
                    self._raise_unless_passing(code, codes[code])
            await asyncio.sleep(_RETRY_S)

    def _raise_unless_passing(self, code: int, topic: str) -> None:
        kind = errors.for_code(code)
        if kind in _MOVED:
            self._inner.coordinator_dead()
        elif kind in _STALE:
            raise Interrupted("fenced: the group went on without this worker")
        elif not (kind.retriable or kind is errors.ConcurrentTransactions or code == _UNSTABLE_OFFSET_COMMIT):
            raise kind(topic if kind is errors.TopicAuthorizationFailedError else self._group)


def _nest(partitions: Iterable[Any], entry: Callable[[Any], Any]) -> list[tuple[str, list[Any]]]:
    return [(topic, list(map(entry, own))) for topic, own in groupby(sorted(partitions), lambda one: one.topic)]
