"""Publish: an answered batch's results and dead letters. A partition's results leave in request order."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from headrace.producers.kafka.types import MessageColumns, Partition, Topic
from headrace.producers.kafka.writer import Writer
from headrace.worker.answering.batch import AnsweredBatch
from headrace.worker.batching import Run
from headrace.worker.group.commits import Commits
from headrace.worker.monitoring.delivered import Delivered
from headrace.worker.monitoring.monitor import Monitor
from headrace.worker.publishing.dead_letters import letters_for
from headrace.worker.publishing.timings import TimingsWriter


@dataclass(eq=False)
class Turn:
    """A run's place in its partition's line."""

    #: What is not yet published.
    run: Run
    #: Each says whether a turn's results were queued to be sent, or given up.
    previous: asyncio.Future[bool] | None
    ended: asyncio.Future[bool]

    def end(self, published: bool) -> None:
        if not self.ended.done():
            self.ended.set_result(published)


class Publisher:
    def __init__(
        self, writer: Writer, topics: Mapping[str, Topic], timings: TimingsWriter, commits: Commits, monitor: Monitor
    ) -> None:
        self._writer, self._topics, self._timings = writer, topics, timings
        self._commits, self._monitor = commits, monitor
        self._last: dict[Partition, asyncio.Future[bool]] = {}

    def line_up(self, run: Run) -> Turn:
        """A run follows the one before it, unless that is of an earlier assignment."""
        offsets = self._commits.offsets
        previous = self._last[run.partition] if offsets.has_open(run.partition) else None
        self._last[run.partition] = ended = asyncio.get_running_loop().create_future()
        offsets.open(run.partition, run.end_offset)
        return Turn(run, previous, ended)

    async def publish(self, batch: AnsweredBatch, turns: list[Turn]) -> list[Turn]:
        """Each run up to its first request that is held for a retry. Returns the turns that have some left."""
        starts, answered_ns = accumulate((len(turn.run.records) for turn in turns), initial=0), time.time_ns()
        ran = [timings for part in batch.parts for timings in part.timings]
        for timings in ran if (topic := batch.workload.endpoint.topics.timings) else ():
            self._timings.keep(str(topic), timings)
        async with asyncio.TaskGroup() as tasks:
            for turn, start in zip(turns, starts, strict=False):
                if count := batch.answered_from(start, len(turn.run.records)):
                    tasks.create_task(self._in_turn(batch, turn, range(start, start + count), answered_ns))
        for timings in ran:
            self._monitor.metrics.ran(timings)
        return [turn for turn in turns if not turn.ended.done()]

    async def _in_turn(self, batch: AnsweredBatch, turn: Turn, span: range, answered_ns: int) -> None:
        if turn.previous and not await turn.previous:
            turn.end(published=False)
            return
        run, whole = turn.run, len(span) == len(turn.run.records)
        if not whole:
            run, turn.run = run.split(len(span))
            self._commits.offsets.open(run.partition, run.end_offset)
        async with self._commits.writing():
            acknowledgements = await self._write(batch, run, span)
            if whole:
                turn.end(published=True)
            await asyncio.gather(*acknowledgements)
            self._commits.offsets.acknowledge(run.partition, run.end_offset)
        self._monitor.delivered(Delivered(batch, run, span, answered_ns, time.time_ns()))

    async def _write(self, batch: AnsweredBatch, run: Run, span: range) -> list[Awaitable[Any]]:
        """Returns once all is queued in order, with the broker's acknowledgements to await."""
        sent, number = [], run.partition.partition
        for name, messages in _by_topic(batch, span).items():
            sent += await self._writer.write(self._topics[name], number, messages)
        failed = sorted(at for at, failure in batch.failures.items() if at in span and failure.code != "expired")
        if failed and not batch.workload.shadow:
            letters, smaller = letters_for(batch, run.partition, {at: run.records[at - span.start] for at in failed})
            sent += await self._writer.write(
                self._topics[batch.workload.endpoint.topics.dead_letters], number, letters, smaller
            )
        return sent


def _by_topic(batch: AnsweredBatch, span: range) -> dict[str, MessageColumns]:
    keys, values, headers, usual = batch.keys, batch.results, batch.headers, batch.workload.results_topic
    if not batch.diverted:
        whole = slice(span.start, span.stop)
        return {usual: (keys[whole], values[whole], headers[whole])}
    places: defaultdict[str | None, list[int]] = defaultdict(list)
    for at in span:
        places[batch.diverted.get(at, usual)].append(at)
    return {
        name: ([keys[at] for at in own], [values[at] for at in own], [headers[at] for at in own])
        for name, own in places.items()
        if name
    }
