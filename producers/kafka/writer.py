"""Messages, written in order as whole Kafka batches."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaProducer, errors
from aiokafka.errors import KafkaError, KafkaTimeoutError, UnknownError

from headrace.producers.kafka import patches
from headrace.producers.kafka.connections import running, settings_of, unattended
from headrace.producers.kafka.errors import Refused, denial
from headrace.producers.kafka.record_batches import append_all
from headrace.producers.kafka.types import Message, MessageColumns, Topic
from headrace.schemas.errors import HeadraceError
from headrace.schemas.requests import Headers
from headrace.schemas.service.service import Service

log = logging.getLogger(__name__)

_ABORT_TIMEOUT_S = 5
#: More than a batch's header and a record's framing take.
FRAMING_BYTES = 128


def size_of(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """At least what a batch of this one message takes."""
    size = len(value or b"") + len(key or b"") + FRAMING_BYTES
    for name, content in headers:
        size += len(name.encode()) + len(content or b"") + 10
    return size


class Writer:
    """`write` returns once its messages are queued, with the broker's acknowledgements to await."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self._state = producer._txn_manager
        self.has_failed = False
        self.is_transactional = bool(self._state.transactional_id)

    async def begin(self) -> None:
        with self._with_real_cause():
            await self._producer.begin_transaction()

    async def commit(self) -> None:
        with self._with_real_cause():
            await self._producer.commit_transaction()

    async def abort(self, error: BaseException) -> bool:
        """After this error. Returns False if it can't, as when another writer has taken its transactional id."""
        if isinstance(error.__cause__ or error, errors.ProducerFenced) or self._state.is_fatal_error():
            return False
        with suppress(KafkaError, TimeoutError):
            await asyncio.wait_for(self._producer.abort_transaction(), _ABORT_TIMEOUT_S)
        return True

    async def admit_group(self, group: str) -> tuple[str, int, int]:
        """Lets the open transaction take a group's offsets. Returns its transactional id, producer id and epoch."""
        while self._state.is_in_transaction() and self._state._txn_consumer_group is None:
            await self._producer._sender._do_add_offsets_to_txn(group)
        return self._state.transactional_id, self._state.producer_id, self._state.producer_epoch

    async def refresh(self) -> None:
        """Learn of partitions that were added."""
        await self._producer.client.force_metadata_update()

    async def write(
        self,
        topic: Topic,
        partition: int,
        messages: MessageColumns,
        smaller: Callable[[int], Iterable[Message]] = lambda _: (),
    ) -> list[Awaitable[Any]]:
        """`smaller` generates what to try in place of the message at an index, if that is too large."""
        acknowledgements: list[Awaitable[Any]] = []
        (keys, values, headers), at, now = messages, 0, time.time_ns() // 1_000_000
        while at < len(values):
            # A builder takes its first message whatever the size, so only that one can be too large.
            builder = self._start(topic, now, itertools.chain([(keys[at], values[at], headers[at])], smaller(at)))
            append_all(builder, now, keys[at + 1 :], values[at + 1 :], headers[at + 1 :])
            builder.close()
            at += builder.record_count()
            acknowledgements.append(await self._send(builder, topic.name, partition % topic.partitions))
        return acknowledgements

    def _start(self, topic: Topic, now: int, choices: Iterable[Message]) -> Any:
        for key, value, headers in choices:
            builder = self._producer.create_batch()
            builder.append(timestamp=now, key=key, value=value, headers=headers)
            if builder.size() <= topic.max_message_bytes:
                return builder
        raise HeadraceError(f"max.message.bytes of {topic.name}, {topic.max_message_bytes}, is too small to use")

    async def _send(self, builder: Any, topic: str, partition: int) -> Awaitable[None]:
        while True:
            try:
                with self._with_real_cause():
                    delivery = await self._producer.send_batch(builder, topic, partition=partition)
            except KafkaTimeoutError:
                # It was never queued, so sending it again repeats nothing.
                log.warning("waiting for the broker", extra={"topic": topic, "partition": partition})
            except KafkaError as error:
                raise self._refusal(error, topic) from error
            else:
                return unattended(self._acknowledged(delivery, topic))

    async def _acknowledged(self, delivery: Awaitable[Any], topic: str) -> None:
        try:
            await delivery
        except KafkaError as error:
            raise self._refusal(error, topic) from error

    @contextmanager
    def _with_real_cause(self) -> Iterator[None]:
        """Once a transaction has failed, aiokafka complains only of the state that it is in."""
        try:
            yield
        except (errors.IllegalOperation, AssertionError):
            ended = self._state._transaction_waiter
            raise (ended and ended.done() and ended.exception()) or errors.InvalidTxnState() from None

    def _refusal(self, error: Any, topic: str) -> Refused:
        self.has_failed = True
        hint = ". A compacted topic refuses records with no key" if type(error) is UnknownError else ""
        return Refused(denial(error) or f"the broker refused a write to {topic}: {error}{hint}")


@asynccontextmanager
async def open_writer(
    service: Service,
    topics: Iterable[Topic],
    compression: str | None = None,
    transactional_id: str | None = None,
    transaction_timeout_ms: int = 60_000,
) -> AsyncIterator[Writer]:
    """Opening one aborts what the last writer of the same transactional id left open."""
    limits = [topic.max_message_bytes for topic in topics]
    producer = AIOKafkaProducer(
        **settings_of(service),
        enable_idempotence=True,
        compression_type=compression,
        transactional_id=transactional_id,
        transaction_timeout_ms=transaction_timeout_ms,
        # A transaction is refused, and retried, until the broker has finished off the one before it.
        retry_backoff_ms=10 if transactional_id else 100,
        max_batch_size=min(patches.MAX_REQUEST_BYTES - patches.REQUEST_FRAMING_BYTES, *limits),
        max_request_size=max(limits),
    )
    patches.wrap_sequence_numbers(producer)
    patches.limit_requests(producer)
    try:
        async with running(service, producer, producer.client):
            yield Writer(producer)
    finally:
        if producer._sender.sender_task:
            producer._sender.sender_task.cancel()
