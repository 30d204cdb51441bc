"""A sample of a shadow's newest results, each with its primary's result for the same request."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from headrace.producers.kafka.cluster import Cluster
from headrace.producers.kafka.reading import Tail, fetched_bytes, open_tail
from headrace.producers.kafka.types import Topic
from headrace.schemas.codecs.native.results import UNREADABLE
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.service import Service
from headrace.worker.reports.answers import Outputs, ResultReader, reader_for
from headrace.worker.reports.differences import Differences
from headrace.worker.reports.watch import Sighting

#: Results by their key and identity, each with its partition.
Found: TypeAlias = dict[tuple[bytes | None, str], list[tuple[int, Any]]]

_SAMPLE, _SAMPLE_BYTES = 2000, 32 << 20
_SEARCH_BYTES = 256 << 20
# Lag is as old as the last commit, so the search starts this many results after the place that it points to.
_MARGIN = 20_000


async def compare_shadow(
    service: Service, cluster: Cluster, seen: Sighting, shadow: Variant, until_ms: int | None
) -> Differences:
    endpoint, differences = seen.endpoint, Differences(shadow.name, str(shadow.shadows))
    reader, names = reader_for(endpoint.spec), (endpoint.results_of(shadow), endpoint.topics.results)
    topics = await cluster.describe(names)
    if missing := [name for name in names if name not in topics]:
        differences.obstacle = f"Kafka has no topic {missing[0]}."
        return differences
    own_topic, other_topic = (topics[name] for name in names)
    # The two read the same requests at their own pace, so their lags say how far apart their newest results are.
    # With a filter they don't, as lag also counts events that get no result.
    lags = seen.variant_lags[shadow.name] if until_ms is None and not endpoint.spec.filter else {}
    behind = {number: lag - seen.lag[number] for number, lag in lags.items()}
    async with open_tail(service, own_topic) as own, open_tail(service, other_topic) as other:
        await own.go_to_end(until_ms, _skips({number: -count for number, count in behind.items()}, own_topic))
        await other.go_to_end(until_ms, _skips({one: count - _MARGIN for one, count in behind.items()}, other_topic))
        sample, numbers, unreadable = await _sample(own, reader, seen.window.start_ms)
        alike = own_topic.partitions == other_topic.partitions
        answers = await _search(other, reader, sample, numbers if alike else set(other.unread))
    differences.sampled, differences.has_ids = len(sample), reader.has_ids
    differences.ambiguous = sum(len(values) > 1 or len(answers.get(key, ())) > 1 for key, values in sample.items())
    differences.measure(_pairs(reader, sample, answers, other_topic.name))
    if not differences.paired:
        differences.obstacle = _obstacle(differences, reader, unreadable)
    return differences


def _skips(counts: Mapping[int, int], topic: Topic) -> Counter[int]:
    skips: Counter[int] = Counter()
    for number, count in counts.items():
        skips[number % topic.partitions] += max(0, count)
    return skips


def _identify(reader: ResultReader, record: Any) -> tuple[bytes | None, str] | None:
    try:
        return record.key, reader.identify(record.value)
    except UNREADABLE:
        return None


async def _sample(tail: Tail, reader: ResultReader, start_ms: int) -> tuple[Found, set[int], bool]:
    """With the partitions that it came from, and whether any result could not be read."""
    found: Found = defaultdict(list)
    finished: set[int] = set()
    numbers, unreadable, room, budget = set(), False, _SAMPLE, _SAMPLE_BYTES
    while room > 0 and budget > 0 and (left := set(tail.unread) - finished):
        runs = await tail.step_back(left, budget)
        share = -(-room // max(1, sum(map(bool, runs.values()))))
        for number, run in runs.items():
            budget -= fetched_bytes(run)
            if run and run[-1].timestamp < start_ms:
                finished.add(number)
            for record in [one for one in run if one.timestamp >= start_ms][::-1][: min(share, room)]:
                room -= 1
                if key := _identify(reader, record):
                    found[key].append((number, record))
                    numbers.add(number)
                unreadable |= key is None and record.value is not None
    return dict(found), numbers, unreadable


async def _search(tail: Tail, reader: ResultReader, sample: Found, numbers: set[int]) -> Found:
    found: Found = defaultdict(list)
    budget = _SEARCH_BYTES
    while len(found) < len(sample) and budget > 0 and (left := numbers.intersection(tail.unread)):
        for number, run in (await tail.step_back(left, budget)).items():
            budget -= fetched_bytes(run)
            for record in run:
                if (key := _identify(reader, record)) and key in sample:
                    # Two are enough to know that it is ambiguous.
                    found[key][1:] = [(number, record)]
    return dict(found)


def _pairs(reader: ResultReader, sample: Found, answers: Found, topic: str) -> Iterator[tuple[str, Outputs, Outputs]]:
    for key, others in answers.items():
        if len(others) == len(sample[key]) == 1:
            (_, own), (number, other) = sample[key][0], others[0]
            name = key[1] if reader.has_ids else f"{topic}:{number}:{other.offset}"
            with suppress(*UNREADABLE):
                yield name, reader.outputs(own.value), reader.outputs(other.value)


def _obstacle(differences: Differences, reader: ResultReader, unreadable: bool) -> str:
    if not differences.sampled:
        if unreadable:
            return "Its results are not JSON or msgpack with an id or kept fields, so they can't be paired."
        return f"It has no results in this window for requests that {differences.primary} has answered."
    if differences.ambiguous > differences.sampled / 2:
        shared = "an id" if reader.has_ids else "their kept fields, and the record codec gives them no id"
        return f"Its results can't be told apart: several share {shared}."
    return f"None of its {differences.sampled:,} newest results has one of {differences.primary}'s among those read."
