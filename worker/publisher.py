"""Results, dead letters and timings, written in whole Kafka batches."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import structlog
from aiokafka.errors import KafkaTimeoutError

from headrace.producers.cluster import Topic
from headrace.schemas.errors import Failure, HeadraceError
from headrace.worker.route import Answered

log = structlog.get_logger(__name__)

Headers: TypeAlias = list[tuple[str, bytes | None]]
#: Key, value and headers.
Message: TypeAlias = tuple[bytes | None, bytes | None, Headers]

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

    async def results(self, batch: Answered, start: int, end: int) -> list[Awaitable[Any]]:
        """For the requests from `start` to `end`, which come from one partition. Their dead letters too."""
        records, endpoint = batch.records[start:end], batch.route.endpoint
        topic, partition = self._topics[endpoint.topics.results], records[0].partition
        kept = _TRACING_HEADERS.union(map(str.lower, endpoint.keep_headers))

        def headers_of(record: Any) -> Headers:
            return [header for header in record.headers if header[0].lower() in kept]

        def smaller(index: int) -> Iterator[Message]:
            size, limit = len(batch.results[start + index]), topic.max_message_bytes
            message = f"the result, {size:,} bytes plus its key and headers, is over the {limit:,} that {topic.name} takes"
            error = batch.fail(start + index, Failure("too_large", message))
            yield records[index].key, error, headers_of(records[index])
            yield None, error, []

        headers = (
            map(headers_of, records) if any(map(attrgetter("headers"), records)) else itertools.repeat([])
        )
        messages = zip(map(attrgetter("key"), records), batch.results[start:end], headers, strict=False)
        acknowledgements = await self._write(topic, partition, messages, smaller)
        failures = batch.requests.failures
        if failed := sorted(at for at in failures if start <= at < end and failures[at].code != "expired"):
            acknowledgements += await self._dead_letters(batch, failed, partition)
        return acknowledgements

    async def timings(self, batch: Answered) -> list[Awaitable[Any]]:
        topic = self._topics[batch.route.endpoint.topics.timings]
        values = batch.timings.encode(topic.max_message_bytes - _FRAMING_BYTES)
        return await self._write(
            topic, next(self._turns), ((None, value, []) for value in values), lambda _: ()
        )

    async def _dead_letters(
        self, batch: Answered, failed: Sequence[int], partition: int
    ) -> list[Awaitable[Any]]:
        def smaller(index: int) -> Iterator[Message]:
            yield None, None, [*_cause(batch, failed[index]), ("headrace-omitted", b"true")]

        messages = (
            (batch.records[at].key, batch.records[at].value, [*batch.records[at].headers, *_cause(batch, at)])
            for at in failed
        )
        return await self._write(
            self._topics[batch.route.endpoint.topics.dead_letters], partition, messages, smaller
        )

    async def _write(
        self,
        topic: Topic,
        partition: int,
        messages: Iterator[Message],
        smaller: Callable[[int], Iterable[Message]],
    ) -> list[Awaitable[Any]]:
        """`smaller` generates what to try in place of the message at an index, if that is too large."""
        acknowledgements, written = [], 0
        now = time.time_ns() // 1_000_000
        first = next(messages, None)
        while first is not None:
            # A builder takes its first message whatever the size, so only that one can be too large.
            builder = self._start(topic, now, itertools.chain([first], smaller(written)))
            append, first = builder.append, None
            for key, value, headers in messages:
                if append(timestamp=now, key=key, value=value, headers=headers) is None:
                    first = key, value, headers
                    break
            builder.close()
            written += builder.record_count()
            acknowledgements.append(await self._send(builder, topic.name, partition % topic.partitions))
        return acknowledgements

    def _start(self, topic: Topic, now: int, choices: Iterable[Message]) -> Any:
        for key, value, headers in choices:
            builder = self._producer.create_batch()
            builder.append(timestamp=now, key=key, value=value, headers=headers)
            if builder.size() <= topic.max_message_bytes:
                return builder
        raise HeadraceError(
            f"max.message.bytes of {topic.name}, {topic.max_message_bytes}, is too small to use"
        )

    async def _send(self, builder: Any, topic: str, partition: int) -> asyncio.Future[Any]:
        while True:
            try:
                acknowledgement: asyncio.Future[Any] = await self._producer.send_batch(
                    builder, topic, partition=partition
                )
            except KafkaTimeoutError:
                # It was never queued, so sending it again repeats nothing.
                log.warning("waiting for the broker", topic=topic, partition=partition)
            else:
                return acknowledgement


def _cause(batch: Answered, index: int) -> Headers:
    record, failure = batch.records[index], batch.requests.failures[index]
    facts = {
        "topic": record.topic,
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "id": batch.requests.ids[index],
        "variant": batch.route.variant.name,
        "code": failure.code,
        "message": failure.message,
        "op": failure.op,
    }
    return [(f"headrace-{name}", str(value).encode()) for name, value in facts.items() if value is not None]
