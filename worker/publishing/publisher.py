"""Where a batch's results, dead letters and timings go."""

import itertools
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from headrace.producers.kafka.connections import Topic
from headrace.producers.kafka.writer import FRAMING_BYTES, Message, Messages, Writer
from headrace.schemas.errors import Failure
from headrace.schemas.limits import UNREAD
from headrace.schemas.requests import Headers
from headrace.schemas.timings import Timings
from headrace.worker.answering.route import Answered, Route
from headrace.worker.batching import Run
from headrace.worker.publishing.dead_letters import OMITTED, cause_headers, replay_marks

_TRACING_HEADERS = frozenset(
    {
        *("traceparent", "tracestate", "baggage", "uber-trace-id", "x-amzn-trace-id", "x-cloud-trace-context"),
        *("b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags"),
        *("x-request-id", "request-id", "x-correlation-id", "correlation-id", "correlation_id", "correlationid"),
        "kafka_correlationid",
    }
)
_NAME = itemgetter(0)


class Publisher:
    def __init__(self, writer: Writer, topics: Mapping[str, Topic]) -> None:
        self._writer = writer
        self._topics = topics
        self._turns = itertools.count()
        self._timings: defaultdict[str, list[bytes]] = defaultdict(list)

    async def results(self, route: Route, batch: Answered, run: Run, start: int) -> list[Awaitable[Any]]:
        """For one run, which begins at `start` in its batch. Its dead letters too.

        Returns once they are queued in order, with the broker's acknowledgements to await.
        """
        span, sent = range(start, start + len(run.records)), []
        if batch.diverted:
            destinations: defaultdict[str | None, list[int]] = defaultdict(list)
            for index in span:
                destinations[batch.diverted.get(index, route.duty.results_topic)].append(index)
            for topic, indices in destinations.items():
                if topic:
                    records, results = (
                        [run.records[at - start] for at in indices],
                        [batch.results[at] for at in indices],
                    )
                    sent += await self._results(route, batch, run, topic, indices, records, results)
        else:
            results = batch.results[span.start : span.stop]
            sent += await self._results(route, batch, run, route.duty.results_topic, span, run.records, results)
        failed = sorted(at for at, failure in batch.failures.items() if at in span and failure.code != "expired")
        if failed and not route.shadow:
            sent += await self._dead_letters(route, batch, run, {at: run.records[at - start] for at in failed})
        return sent

    def note_timings(self, route: Route, timings: Timings) -> None:
        """They are kept for `flush_timings`, so that no result waits behind them."""
        if name := route.endpoint.topics.timings:
            self._timings[name] += timings.encode(self._topics[name].max_message_bytes - FRAMING_BYTES)

    @property
    def has_timings(self) -> bool:
        return bool(self._timings)

    async def flush_timings(self) -> list[Awaitable[Any]]:
        """Returns once they are queued, with the broker's acknowledgements to await."""
        kept, self._timings, sent = self._timings, defaultdict(list), []
        for name, values in kept.items():
            messages: Messages = ([None] * len(values), values, [[]] * len(values))
            sent += await self._writer.write(self._topics[name], next(self._turns), messages)
        return sent

    async def _results(
        self,
        route: Route,
        batch: Answered,
        run: Run,
        name: str,
        indices: Sequence[int],
        records: list[Any],
        results: list[bytes | None],
    ) -> list[Awaitable[Any]]:
        topic, kept = self._topics[name], _TRACING_HEADERS.union(map(str.lower, route.endpoint.spec.keep_headers))
        headers = _kept([one.headers for one in records], kept)
        keys, headers = route.codec.envelopes(records, lambda: [batch.ids[at] for at in indices], headers)

        def smaller(at: int) -> Iterator[Message]:
            size, limit = len(results[at] or b""), topic.max_message_bytes
            message = f"the result is {size:,} bytes plus its key and headers; {name} takes at most {limit:,}"
            for error in route.errors(batch, indices[at], records[at], Failure("too_large", message)):
                yield keys[at], error, headers[at]
            yield None, error, []

        return await self._writer.write(topic, run.partition.partition, (keys, results, headers), smaller)

    async def _dead_letters(
        self, route: Route, batch: Answered, run: Run, failed: Mapping[int, Any]
    ) -> list[Awaitable[Any]]:
        topic, records = self._topics[route.endpoint.topics.dead_letters], failed.values()
        causes = [_cause(batch, run, index, record) for index, record in failed.items()]
        is_private = route.endpoint.spec.dead_letters == "position"
        causes = list(map(_position, causes)) if is_private else causes
        letters: list[Message] = [
            (None, None, [*replay_marks(record.headers), *cause, OMITTED])
            if is_private or record.value == UNREAD
            else (record.key, record.value, record.headers + cause)
            for record, cause in zip(records, causes, strict=True)
        ]
        keys, values, headers = zip(*letters, strict=True)

        def smaller(index: int) -> Iterator[Message]:
            yield None, None, [*causes[index], OMITTED]
            yield None, None, [*(pair for pair in causes[index] if pair[0] != "headrace-message"), OMITTED]
            yield None, None, [*(pair for pair in causes[index] if len(pair[1] or b"") < 256), OMITTED]

        return await self._writer.write(topic, run.partition.partition, (keys, values, headers), smaller)


def _kept(headers: list[Headers], names: frozenset[str]) -> list[Headers]:
    """Requests mostly have the same headers in the same order, and then they are sifted a column at a time."""
    if not any(headers):
        return headers
    if len(set(map(len, headers))) == 1:
        columns = list(zip(*headers, strict=True))
        if all(len(set(map(_NAME, column))) == 1 for column in columns):
            if len(own := [column for column in columns if column[0][0].lower() in names]) == len(columns):
                return headers
            return list(map(list, zip(*own, strict=True))) if own else [[]] * len(headers)
    return [[pair for pair in pairs if pair[0].lower() in names] for pairs in headers]


def _position(cause: Headers) -> Headers:
    """An id or an error's message may quote the request."""
    return [pair for pair in cause if pair[0] not in ("headrace-id", "headrace-message")]


def _cause(batch: Answered, run: Run, index: int, record: Any) -> Headers:
    failure, (part, at) = batch.failures[index], batch.locate(index)
    facts = {
        "topic": run.partition.topic,
        "partition": run.partition.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "id": part.ids[at],
        "variant": part.variant,
        "code": failure.code,
        "message": failure.message,
        "op": failure.op,
    }
    return cause_headers(facts)
