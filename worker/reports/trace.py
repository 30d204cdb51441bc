"""Batches as a trace in Chrome's JSON format, which Perfetto opens and the page's timeline draws."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from headrace.worker.reports.batches import TimedBatch

Event: TypeAlias = dict[str, Any]

_QUEUE = "(queue)"


def trace_of(batches: Sequence[TimedBatch]) -> dict[str, Any]:
    """A process for each worker, and for each of its variants' nodes as many tracks as had slices at once."""
    origin_ns = min((one.start_ns - one.queue_ns for one in batches), default=0) // 1000 * 1000
    workers: defaultdict[str, defaultdict[tuple[str, int, str], list[Event]]] = defaultdict(lambda: defaultdict(list))
    for batch in batches:
        for stage, event in _slices(batch, origin_ns):
            workers[batch.worker][batch.variant, stage, event["name"]].append(event)
    events: list[Event] = []
    # Perfetto takes a thread whose id is a process's for its main thread.
    track = len(workers)
    for process, (worker, nodes) in enumerate(sorted(workers.items()), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": worker}})
        for (variant, _, node), slices in sorted(nodes.items()):
            for lane in _lanes(slices):
                place = {"pid": process, "tid": (track := track + 1)}
                names = {"name": f"{variant} {node}", "variant": variant, "node": node}
                events.append({"ph": "M", "name": "thread_name", **place, "args": names})
                events.append({"ph": "M", "name": "thread_sort_index", **place, "args": {"sort_index": track}})
                events += (event | place for event in lane)
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"origin_unix_us": origin_ns // 1000}}


def _slices(batch: TimedBatch, origin_ns: int) -> Iterator[tuple[int, Event]]:
    def event(name: str, kind: str, start_ns: int, end_ns: int, **facts: object) -> Event:
        start, end = (start_ns - origin_ns) // 1000, (end_ns - origin_ns) // 1000
        facts = {"batch": batch.name} | {key: value for key, value in facts.items() if value}
        return {"ph": "X", "name": name, "cat": kind, "ts": start, "dur": max(1, end - start), "args": facts}

    # Timings give the wait's length but not its end, which is no later than this.
    yield -1, event(_QUEUE, "queue", batch.start_ns - batch.queue_ns, batch.start_ns, rows=batch.rows)
    for op in batch.ops:
        marks = {tag: (ns - op.start_ns) // 1000 for tag, ns in op.marks.items()}
        facts = {"rows": op.rows, "device_ns": op.device_ns, "marks_us": marks, "counts": op.counts}
        yield op.stage, event(op.name, op.op, op.start_ns, op.end_ns, **facts)


def _lanes(slices: Iterable[Event]) -> list[list[Event]]:
    """The fewest on which none overlap. A viewer would nest or drop slices that overlap on one track."""
    lanes: list[list[Event]] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for event in sorted(slices, key=lambda one: one["ts"]):
        while busy and busy[0][0] <= event["ts"]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lanes[lane := heapq.heappop(free)].append(event)
        heapq.heappush(busy, (event["ts"] + event["dur"], lane))
    return lanes
