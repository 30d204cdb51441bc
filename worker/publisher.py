"""Results, dead letters and timings, written in whole Kafka batches."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import structlog
from aiokafka.errors import KafkaError, KafkaTimeoutError

from headrace.producers.cluster import Topic
from headrace.schemas.errors import Failure, HeadraceError
from headrace.worker.batching import Run
from headrace.worker.record_batches import append_all
from headrace.worker.route import Answered

log = structlog.get_logger(__name__)

Headers: TypeAlias = list[tuple[str, bytes | None]]
#: Key, value and headers.
Message: TypeAlias = tuple[bytes | None, bytes | None, Headers]
Messages: TypeAlias = tuple[Sequence[bytes | None], Sequence[bytes | None], Sequence[Headers]]

_TRACING_HEADERS = frozenset(
    {
        *(
            "traceparent",
            "tracestate",
            "baggage",
            "uber-trace-id",
            "x-amzn-trace-id",
            "x-cloud-trace-context",
        ),
        *("b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags"),
        *(
            "x-request-id",
            "request-id",
            "x-correlation-id",
            "correlation-id",
            "correlation_id",
            "correlationid",
        ),
        "kafka_correlationid",
    }
)
# More than a batch's header and a record's framing take.
_FRAMING_BYTES = 128


class Publisher:
    """Each method returns once its messages are queued in order, with the broker's acknowledgements to await."""

    def __init__(self, producer: Any, topics: Mapping[str, Topic]) -> None:
        self._producer = producer
        self._topics = topics
        self._turns = itertools.count()

    async def results(self, batch: Answered, run: Run, start: int) -> list[Awaitable[Any]]:
        """For one run, which begins at `start` in its batch. Its dead letters too."""
        records, endpoint = run.records, batch.route.endpoint
        topic, end = self._topics[endpoint.topics.results], start + len(records)
        kept = _TRACING_HEADERS.union(map(str.lower, endpoint.keep_headers))
        keys = [record.key for record in records]
        headers = [one.headers and [pair for pair in one.headers if pair[0].lower() in kept] for one in records]

        def smaller(index: int) -> Iterator[Message]:
            size, limit = len(batch.results[start + index]), topic.max_message_bytes
            message = f"the result is {size:,} bytes plus its key and headers; {topic.name} takes at most {limit:,}"
            error = batch.fail(start + index, Failure("too_large", message))
            yield keys[index], error, headers[index]
            yield None, error, []

        sent = await self._write(topic, run.partition.partition, (keys, batch.results[start:end], headers), smaller)
        failures = batch.requests.failures
        if failed := sorted(at for at in failures if start <= at < end and failures[at].code != "expired"):
            sent += await self._dead_letters(batch, run, {at: records[at - start] for at in failed})
        return sent

    async def timings(self, batch: Answered) -> list[Awaitable[Any]]:
        topic = self._topics[batch.route.endpoint.topics.timings]
        values = batch.timings.encode(topic.max_message_bytes - _FRAMING_BYTES)
        messages: Messages = ([None] * len(values), values, [[]] * len(values))
        return await self._write(topic, next(self._turns), messages, lambda _: ())

    async def _dead_letters(self, batch: Answered, run: Run, failed: Mapping[int, Any]) -> list[Awaitable[Any]]:
        topic, records = self._topics[batch.route.endpoint.topics.dead_letters], failed.values()
        causes = [_cause(batch, run, index, record) for index, record in failed.items()]
        headers = [record.headers + cause for record, cause in zip(records, causes, strict=True)]
        messages = ([record.key for record in records], [record.value for record in records], headers)

        def smaller(index: int) -> Iterator[Message]:
            yield None, None, [*causes[index], ("headrace-omitted", b"true")]

        return await self._write(topic, run.partition.partition, messages, smaller)

    async def _write(
        self, topic: Topic, partition: int, messages: Messages, smaller: Callable[[int], Iterable[Message]]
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
                log.warning("waiting for the broker", topic=topic, partition=partition)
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


def _cause(batch: Answered, run: Run, index: int, record: Any) -> Headers:
    failure = batch.requests.failures[index]
    facts = {
        "topic": run.partition.topic,
        "partition": run.partition.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "id": batch.requests.ids[index],
        "variant": batch.route.variant.name,
        "code": failure.code,
        "message": failure.message,
        "op": failure.op,
    }
    return [(f"headrace-{name}", str(value).encode()) for name, value in facts.items() if value is not None]
