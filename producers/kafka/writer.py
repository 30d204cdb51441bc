"""Messages, written in order as whole Kafka batches."""

import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeAlias

from aiokafka.errors import KafkaError, KafkaTimeoutError, UnknownError

from headrace.producers.kafka.connections import Topic, denial, unattended, with_real_cause
from headrace.producers.kafka.record_batches import append_all
from headrace.schemas.errors import HeadraceError
from headrace.schemas.requests import Headers

log = logging.getLogger(__name__)

#: Key, value and headers.
Message: TypeAlias = tuple[bytes | None, bytes | None, Headers]
Messages: TypeAlias = tuple[Sequence[bytes | None], Sequence[bytes | None], Sequence[Headers]]

#: More than a batch's header and a record's framing take.
FRAMING_BYTES = 128


def size_of(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    """At least what a batch of this one message takes."""
    size = len(value or b"") + len(key or b"") + FRAMING_BYTES
    for name, content in headers:
        size += len(name.encode()) + len(content or b"") + 10
    return size


class Refused(HeadraceError):
    """A write failed for good. Its producer is of no more use, as its sequence numbers are now wrong."""


class Writer:
    """`write` returns once its messages are queued, with the broker's acknowledgements to await."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.has_failed = False

    async def write(
        self,
        topic: Topic,
        partition: int,
        messages: Messages,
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
            builder = self.producer.create_batch()
            builder.append(timestamp=now, key=key, value=value, headers=headers)
            if builder.size() <= topic.max_message_bytes:
                return builder
        raise HeadraceError(f"max.message.bytes of {topic.name}, {topic.max_message_bytes}, is too small to use")

    async def _send(self, builder: Any, topic: str, partition: int) -> Awaitable[None]:
        while True:
            try:
                with with_real_cause(self.producer):
                    delivery = await self.producer.send_batch(builder, topic, partition=partition)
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

    def _refusal(self, error: Any, topic: str) -> Refused:
        self.has_failed = True
        hint = ". A compacted topic refuses records with no key" if type(error) is UnknownError else ""
        return Refused(denial(error) or f"the broker refused a write to {topic}: {error}{hint}")
