"""Messages, written in order as whole Kafka batches."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeAlias

from aiokafka.errors import KafkaError, KafkaTimeoutError

from headrace.producers.cluster import Topic
from headrace.producers.record_batches import append_all
from headrace.schemas.errors import HeadraceError

log = logging.getLogger(__name__)

Headers: TypeAlias = list[tuple[str, bytes | None]]
#: Key, value and headers.
Message: TypeAlias = tuple[bytes | None, bytes | None, Headers]
Messages: TypeAlias = tuple[Sequence[bytes | None], Sequence[bytes | None], Sequence[Headers]]

#: More than a batch's header and a record's framing take.
FRAMING_BYTES = 128


class Writer:
    """`write` returns once its messages are queued, with the broker's acknowledgements to await."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer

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
            builder = self._producer.create_batch()
            builder.append(timestamp=now, key=key, value=value, headers=headers)
            if builder.size() <= topic.max_message_bytes:
                return builder
        raise HeadraceError(f"max.message.bytes of {topic.name}, {topic.max_message_bytes}, is too small to use")

    async def _send(self, builder: Any, topic: str, partition: int) -> Awaitable[None]:
        while True:
            try:
                delivery = await self._producer.send_batch(builder, topic, partition=partition)
            except KafkaTimeoutError:
                # It was never queued, so sending it again repeats nothing.
                log.warning("waiting for the broker", extra={"topic": topic, "partition": partition})
            else:
                return asyncio.create_task(_acknowledged(delivery, topic))


async def _acknowledged(delivery: Awaitable[Any], topic: str) -> None:
    try:
        await delivery
    except KafkaError as error:
        raise HeadraceError(
            f"the broker refused a write to {topic}: {error}. Check the topic's permissions and settings; "
            "a compacted topic refuses records with no key"
        ) from error
