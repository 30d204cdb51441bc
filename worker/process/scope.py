"""What one `headrace run` takes on. A backfill goes over a topic's past, with a group and topics of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import structlog

from headrace.producers.kafka.cluster import open_cluster
from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import check_topic, read_start
from headrace.worker.batching import Pace
from headrace.worker.process.workloads import Workload, select_workloads

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Backfill:
    group: str
    results: str
    start: str

    @classmethod
    def of(cls, group: str | None, results: str | None, start: str | None) -> "Backfill | None":
        """From the command line's options."""
        if not group and (results or start):
            raise ServiceError("--results and --from are for a backfill, which needs a --group of its own")
        if not group:
            return None
        if not results:
            raise ServiceError("--group answers every request again, so say with --results which topic takes those")
        for option, value in (("group", group), ("results", results)):
            try:
                check_topic(value)
            except ValueError:
                raise ServiceError(f"--{option} takes letters, digits, dots, underscores and hyphens") from None
        try:
            read_start(start or "earliest")
        except ValueError as error:
            raise ServiceError(f"--from: {error}") from None
        return cls(group, results, start or "earliest")

    def applied(self, service: Service, name: str) -> Service:
        """With only this endpoint. It writes no timings, and no request is too old for it."""
        endpoint = service.endpoint(name)
        if self.group in {workload.group(service) for workload in select_workloads(service)}:
            raise ServiceError(f'"{self.group}" is a group of the live service; give --group another name')
        taken = {topic for one in service.endpoints.values() for topic in one.all_topics} - {endpoint.topics.results}
        if self.results in taken:
            raise ServiceError(f'the service has another use for "{self.results}"; give --results another topic')
        topics = {"requests": endpoint.topics.requests, "results": self.results, "timings": False}
        topics["dead_letters"] = f"{self.results}.dead-letters"
        assert isinstance(service.data, dict)
        changed = service.data["endpoints"][name] | {"topics": topics, "start": self.start, "max_age_ms": None}
        return Service(service.data | {"endpoints": {name: changed}}, service.source)


@dataclass(frozen=True)
class Scope:
    """Which requests a worker takes, and how fast."""

    variants: Sequence[str] = ()
    endpoint: str | None = None
    backfill: Backfill | None = None
    max_rate: float | None = None
    until_end: bool = False

    def select(self, service: Service) -> tuple[Service, list[Workload]]:
        workloads, backfill = select_workloads(service, self.variants, self.endpoint), self.backfill
        if backfill:
            if len(names := {workload.endpoint.name for workload in workloads}) > 1:
                raise ServiceError(f"a backfill takes one --endpoint; choose from {', '.join(sorted(names))}")
            service = backfill.applied(service, names.pop())
            workloads = [one for one in select_workloads(service, self.variants) if self.variants or not one.shadow]
            if len(workloads) > 1 and any(workload.shadow for workload in workloads):
                raise ServiceError("a backfill runs a shadow alone; give one --variant")
        pace = Pace(self.max_rate, time.time_ns) if self.max_rate else None
        return service, [
            replace(workload, backfill=backfill.group if backfill else None, pace=pace) for workload in workloads
        ]


async def create_own_topics(service: Service, workloads: Sequence[Workload]) -> None:
    async with open_cluster(service) as cluster:
        (requests,) = (await cluster.require([workloads[0].endpoint.topics.requests])).values()
        wanted = {name for workload in workloads for name in workload.written_topics}
        if missing := sorted(wanted - (await cluster.describe(wanted)).keys()):
            await cluster.create_topics(missing, requests.partitions, None)
            log.info("created topics", topics=missing)
