"""What `/metrics` shows. Serving updates it once for a batch or a run, and never for a request."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Metric, ProcessCollector

from headrace.pipeline.metrics import Counter, Family, Gauge, Histogram, SeriesT
from headrace.pipeline.running.executor import Executor
from headrace.schemas.errors import Code
from headrace.schemas.service.service import Service
from headrace.schemas.timings import OpTiming, Timings
from headrace.worker.monitoring.delivered import Delivered
from headrace.worker.process.workloads import Workload

_STEPS = [float(f"{digits}e{power}") for power in range(-5, 4) for digits in (1, 2, 3, 5, 7.5)]
_OP_SECONDS = partial(Histogram, [step for step in _STEPS if 2e-5 <= step <= 50])
_REQUEST_SECONDS = partial(Histogram, [step for step in _STEPS if 2e-4 <= step <= 50] + [100, 300, 1000, 3600])
_ROWS = partial(Histogram, [1 << power for power in range(17)])
_VARIANT = ("endpoint", "variant")
_NODE = (*_VARIANT, "workflow", "node", "op")
# A request's own DAG may call its nodes anything, and an op its counts.
_CARRIED, _OTHER = "(carried)", "(other)"
_MAX_COUNTS, _MAX_NAME = 32, 100
# Reading every request's timestamp would be a loop over requests.
_AGES_A_RUN = 8


class Metrics:
    def __init__(self, status: Callable[[], str]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)
        self._status = status
        self._executor: Executor | None = None
        self._workflows: Mapping[str, object] = {}
        self._count_names: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        new = self._new

        self._requests = new(Counter, "requests", "Requests answered, failed ones too.", *_VARIANT)
        self._errors = new(Counter, "request_errors", "Requests answered with an error.", *_VARIANT, "code")
        self._skipped = new(Counter, "skipped_requests", "Events that the endpoint's filter skipped.", *_VARIANT)
        self._age = new(
            _REQUEST_SECONDS, "request_age_seconds", "From a request's timestamp to its stored result.", *_VARIANT
        )
        self._duration = new(
            _REQUEST_SECONDS, "request_duration_seconds", "From a request's fetch to its stored result.", *_VARIANT
        )
        self._queue = new(_REQUEST_SECONDS, "queue_duration_seconds", "From a request's fetch to its batch.", *_VARIANT)
        self._publish = new(
            _REQUEST_SECONDS, "publish_duration_seconds", "From a request's answer to its stored result.", *_VARIANT
        )

        self._rows = new(Counter, "rows", "Rows that were run, or answered by the cache.", *_VARIANT)
        self._cache_hits = new(Counter, "cache_hits", "Rows that the result cache answered.", *_VARIANT)
        self._batch_rows = new(_ROWS, "batch_rows", "The rows of each batch.", *_VARIANT)
        self._stage = new(
            _OP_SECONDS, "stage_duration_seconds", "A stage's time for each batch.", *_VARIANT, "workflow", "stage"
        )
        self._op = new(_OP_SECONDS, "op_duration_seconds", "A node's time for each batch, over all its pieces.", *_NODE)
        self._op_rows = new(Counter, "op_rows", "Rows that a node ran.", *_NODE)
        self._device = new(Counter, "op_device_seconds", "A node's time between CUDA events.", *_NODE)
        self._positions = new(Counter, "op_positions", "Positions that an engine ran, padding included.", *_NODE)
        self._padding = new(Counter, "op_padding_positions", "Positions that were padding.", *_NODE)
        self._counts = new(Counter, "op_counts", "What ops count with batch.count.", *_NODE, "name")

        self._lags: dict[str, Mapping[tuple[str, ...], int]] = {}
        self.unserved_partitions = new(
            Gauge, "unserved_partitions", "Partitions that no worker in the group serves.", "topic"
        )
        self.lost_requests = new(Counter, "lost_requests", "Offsets that Kafka deleted unanswered.", "topic")

        self._info = new(Gauge, "worker_info", "What this worker is.", "service", "backend", "role")
        self.loop_cpu = new(Counter, "event_loop_cpu_seconds", "CPU time of the thread that talks to Kafka.")
        self.gpu_used = new(Gauge, "gpu_memory_used_bytes", "GPU memory in use, by any process.", "gpu")
        self.gpu_size = new(Gauge, "gpu_memory_size_bytes", "All the GPU's memory.", "gpu")

    def _new(self, series: Callable[[], SeriesT], name: str, description: str, *labels: str) -> Family[SeriesT]:
        self.registry.register(family := Family(series, f"headrace_{name}", description, labels))
        return family

    def follow(self, service: Service, workloads: Sequence[Workload], executor: Executor) -> None:
        """Counters start at 0, because Prometheus sees no rise in a series' first sample."""
        variants = {
            workload.pool(one): (workload.endpoint.name, one.name) for workload in workloads for one in workload.running
        }
        for variant in variants.values():
            for counter in (self._requests, self._skipped, self._rows, self._cache_hits):
                counter.labels(*variant)
            for code in get_args(Code):
                self._errors.labels(*variant, code)
        for workload in workloads:
            self.lost_requests.labels(workload.endpoint.topics.requests)
        role = "shadow" if all(workload.shadow for workload in workloads) else "primary"
        self._info.labels(service.name, executor.backends.default, role).set(1)
        executor.op_metrics.pool_labels = {
            pool: dict(zip(_VARIANT, one, strict=True)) for pool, one in variants.items()
        }
        self.registry.register(executor.op_metrics)
        self._executor, self._workflows = executor, service.file.workflows

    def ran(self, timings: Timings) -> None:
        variant = timings.endpoint, timings.variant
        if timings.rows:
            self._rows.labels(*variant).inc(timings.rows)
            self._cache_hits.labels(*variant).inc(timings.cache_hits)
            self._batch_rows.labels(*variant).add(timings.rows)
        declared = timings.workflow in self._workflows
        for stage in timings.stages if declared else ():
            took = _seconds(stage.end_ns - stage.start_ns)
            self._stage.labels(*variant, timings.workflow, str(stage.stage)).add(took)
        nodes: defaultdict[tuple[str, str], list[OpTiming]] = defaultdict(list)
        for op in timings.ops:
            nodes[op.name if declared else _CARRIED, op.op].append(op)
        for node, runs in nodes.items():
            self._node_ran((*variant, timings.workflow if declared else _CARRIED, *node), runs)

    def _node_ran(self, node: tuple[str, ...], runs: list[OpTiming]) -> None:
        """Its runs are summed: the pieces of a chain take turns, so each of its nodes spans nearly the whole."""
        took_ns = device_ns = rows = positions = padding = 0
        for run in runs:
            took_ns += run.end_ns - run.start_ns
            device_ns += run.device_ns or 0
            rows += run.rows
            positions += run.positions
            padding += run.padding
            for name, amount in run.counts.items():
                self._counts.labels(*node, self._count_name(node, name)).inc(max(amount, 0))
        self._op.labels(*node).add(_seconds(took_ns))
        self._op_rows.labels(*node).inc(rows)
        if device_ns:
            self._device.labels(*node).inc(_seconds(device_ns))
        if positions:
            self._positions.labels(*node).inc(positions)
            self._padding.labels(*node).inc(padding)

    def _count_name(self, node: tuple[str, ...], name: str) -> str:
        known = self._count_names[node]
        if len(known) < _MAX_COUNTS and len(name) <= _MAX_NAME:
            known.add(name)
        return name if name in known else _OTHER

    def delivered(self, delivered: Delivered) -> None:
        run, span, stored_ns = delivered.run, delivered.indices, delivered.stored_ns
        for part in delivered.batch.parts:
            variant, own = (delivered.endpoint, part.variant), _among(part.places, span)
            if skipped := len(_among(part.skipped, own)):
                self._skipped.labels(*variant).inc(skipped)
            if not (count := len(own) - skipped):
                continue
            self._requests.labels(*variant).inc(count)
            self._duration.labels(*variant).add(_seconds(stored_ns - run.fetched_ns), count)
            self._publish.labels(*variant).add(_seconds(stored_ns - delivered.answered_ns), count)
            self._queue.labels(*variant).add(_seconds(delivered.admitted_ns(part) - run.fetched_ns), count)
            ages, step = self._age.labels(*variant), -(-count // _AGES_A_RUN)
            for first in range(0, count, step):
                like_it = min(step, count - first)
                index = part.places[own[(first + like_it // 2) * len(own) // count]]
                # A record may have no timestamp, which Kafka writes as -1.
                if (sent_ms := run.records[index - span.start].timestamp) >= 0:
                    ages.add(_seconds(stored_ns - sent_ms * 1_000_000), like_it)
        for (name, code), count in delivered.errors.items():
            self._errors.labels(delivered.endpoint, name, code).inc(count)

    def set_lags(self, group: str, lags: Mapping[tuple[str, ...], int]) -> None:
        """Of all this worker's partitions in one consumer group, by endpoint, variant, topic and partition."""
        self._lags[group] = lags

    def collect(self) -> Iterator[Metric]:
        """The metrics whose series come and go, or that are read where they are kept."""
        status = self._status()
        yield from _gauges("ready", "1 while /readyz answers 200.", (), {(): status == "serving"})
        yield from _gauges("paused", "1 while it waits for Kafka or for an op.", (), {(): status.startswith("paused")})
        lags = {place: lag for own in self._lags.copy().values() for place, lag in own.items()}
        yield from _gauges("partition_lag", "Offsets past the committed one.", (*_VARIANT, "topic", "partition"), lags)
        if not self._executor:
            return
        with self._executor.snapshot() as snapshot:
            models, tables = snapshot.model_versions(snapshot.models), snapshot.table_versions(snapshot.tables)
        for kind, versions in (("model", models), ("table", tables)):
            serving = dict.fromkeys(versions.items(), 1)
            yield from _gauges(f"{kind}_info", f"The version of each {kind} in use.", (kind, "version"), serving)
        if device := self._executor.backends.device:
            busy = Family(Counter, "headrace_gpu_busy_seconds", "Time with a batch of this worker on the GPU.", ["gpu"])
            busy.labels(str(device.index)).inc(device.busy_s())
            yield from busy.collect()


def _gauges(name: str, description: str, labels: Sequence[str], values: Mapping[Any, float]) -> Iterator[Metric]:
    family = Family(Gauge, f"headrace_{name}", description, labels)
    for own, value in values.items():
        family.labels(*own).set(value)
    return family.collect()


def _among(rising: Sequence[int], span: range) -> range:
    """The places of those that lie in the span."""
    return range(bisect_left(rising, span.start), bisect_left(rising, span.stop))


def _seconds(nanoseconds: int) -> float:
    """Clocks differ between machines, and may step back."""
    return nanoseconds / 1e9 if nanoseconds > 0 else 0
