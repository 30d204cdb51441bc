"""Rates and percentiles for each variant, node and worker. A batch's time counts once for each of its requests."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeVar

import numpy as np

from headrace.schemas.timings import OpTiming
from headrace.worker.reports.batches import TimedBatch
from headrace.worker.reports.watch import Sighting

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Spread:
    p50: float
    p95: float
    p99: float
    max: float
    mean: float

    @classmethod
    def of(cls, values: Sequence[float], weights: Sequence[int] | None = None) -> "Spread":
        """Each percentile is a value that occurred."""
        array, counts = np.array(values, float), np.array(weights or [1] * len(values), float)
        p50, p95, p99 = np.percentile(array, (50, 95, 99), weights=counts, method="inverted_cdf").tolist()
        return cls(p50, p95, p99, float(array.max()), float(np.average(array, weights=counts)))


@dataclass
class NodeFigures:
    workflow: str
    name: str
    op: str
    stage: int
    rows: int = 0
    total_ns: int = 0
    device_ns: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    #: Of its variant's time in ops.
    share: float = 0
    time: Spread | None = None


@dataclass
class Traffic:
    """What some batches add up to. Times are nanoseconds."""

    name: str
    requests: int
    rows: int
    batches: int
    cache_hits: int
    per_second: float
    latency: Spread | None = None
    queue: Spread | None = None
    run: Spread | None = None
    #: The batches' run time, over their rows.
    row_ns: float | None = None


@dataclass
class VariantSummary:
    name: str
    shadows: str | None
    traffic: Traffic
    #: None where it is not known: for a shadow that has never run, or a variant that the file no longer has.
    lag: int | None
    #: By code. A shadow writes no dead letters, so it has None.
    failures: dict[str, int] | None
    nodes: list[NodeFigures]
    workers: list[Traffic]

    @property
    def failed_share(self) -> float | None:
        if self.failures is None or not self.traffic.requests:
            return None
        return min(1, sum(self.failures.values()) / self.traffic.requests)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: defaultdict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def summarise(seen: Sighting) -> list[VariantSummary]:
    """The file's variants in its order, and then any others that ran."""
    primaries = {one.name: one.shadows for one in (*seen.endpoint.variants, *seen.endpoint.shadows)}
    by_variant, seconds, summaries = grouped(seen.batches, attrgetter("variant")), seen.window.seconds, []
    for name in dict.fromkeys([*primaries, *sorted(by_variant)]):
        batches, lags, primary = by_variant.get(name, []), seen.variant_lags.get(name), primaries.get(name)
        workers = sorted(grouped(batches, attrgetter("worker")).items())
        summaries.append(
            VariantSummary(
                name,
                primary,
                traffic_of(name, batches, seconds),
                sum(lags.values()) if lags else None,
                None if primary else dict(seen.failures.get(name, {})),
                _nodes(batches),
                [traffic_of(worker, own, seconds) for worker, own in workers],
            )
        )
    return summaries


def traffic_of(name: str, batches: Sequence[TimedBatch], seconds: float) -> Traffic:
    requests, rows, hits = (sum(map(attrgetter(size), batches)) for size in ("requests", "rows", "cache_hits"))
    traffic = Traffic(name, requests, rows, len(batches), hits, requests / seconds)
    if served := [one for one in batches if one.was_served]:
        weights, runs = [one.requests for one in served], [one.run_ns for one in served]
        traffic.latency = Spread.of([one.latency_ns for one in served], weights)
        traffic.queue = Spread.of([one.queue_ns for one in served], weights)
        traffic.run = Spread.of(runs, weights)
        traffic.row_ns = sum(runs) / max(1, sum(one.rows for one in served))
    return traffic


def _nodes(batches: Iterable[TimedBatch]) -> list[NodeFigures]:
    nodes: dict[tuple[str, str], tuple[NodeFigures, list[int], list[int]]] = {}
    for batch in filter(attrgetter("was_served"), batches):
        for name, pieces in grouped(batch.ops, attrgetter("name")).items():
            if (key := (batch.workflow, name)) not in nodes:
                nodes[key] = NodeFigures(*key, pieces[0].op, pieces[0].stage), [], []
            node, times, weights = nodes[key]
            times.append(_busy_ns(pieces))
            weights.append(batch.requests)
            for piece in pieces:
                node.rows += piece.rows
                node.device_ns += piece.device_ns or 0
                if piece.counts:
                    node.counts.update(piece.counts)
    whole = sum(sum(times) for _, times, _ in nodes.values())
    for node, times, weights in nodes.values():
        node.total_ns, node.time = sum(times), Spread.of(times, weights)
        node.share = node.total_ns / max(whole, 1)
    return sorted((node for node, _, _ in nodes.values()), key=attrgetter("workflow", "stage", "name"))


def _busy_ns(pieces: list[OpTiming]) -> int:
    """How long at least one of them ran. Pieces may overlap, and other nodes' may run between them."""
    busy = reached = 0
    for piece in pieces if len(pieces) == 1 else sorted(pieces, key=attrgetter("start_ns")):
        busy += max(0, piece.end_ns - max(piece.start_ns, reached))
        reached = max(reached, piece.end_ns)
    return busy
