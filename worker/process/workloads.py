"""What one worker process serves, and in which consumer groups."""

from collections.abc import Collection
from dataclasses import dataclass

from headrace.pipeline.running.executor import PoolSpec
from headrace.schemas.errors import ServiceError, suggest
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import Start
from headrace.worker.batching import Pace


@dataclass(frozen=True, eq=False)
class Workload:
    """Some of an endpoint's partitions: one variant's own, or the untagged ones, which several may share."""

    endpoint: Endpoint
    #: The variants that answer on these partitions.
    variants: tuple[Variant, ...]
    #: Set where this worker runs a shadow of one of them instead.
    shadow: Variant | None = None
    #: The consumer group, where this is a backfill.
    backfill: str | None = None
    #: Shared by the workloads of a process that is held to a rate.
    pace: Pace | None = None

    @property
    def start(self) -> Start:
        return "latest" if self.shadow and not self.backfill else self.endpoint.start

    @property
    def results_topic(self) -> str:
        is_live_shadow = self.shadow and not self.backfill
        return self.endpoint.results_of(self.running[0]) if is_live_shadow else self.endpoint.topics.results

    @property
    def reply_topics(self) -> tuple[str, ...] | None:
        """None where no caller waits for its results."""
        return None if self.shadow or self.backfill else self.endpoint.reply_topics

    @property
    def result_topics(self) -> list[str]:
        return [self.results_topic, *(self.reply_topics or ())]

    @property
    def written_topics(self) -> list[str]:
        topics = self.endpoint.topics
        return [*self.result_topics, *filter(None, (topics.timings, None if self.shadow else topics.dead_letters))]

    @property
    def tag(self) -> str:
        return "+".join(variant.name for variant in self.variants)

    @property
    def running(self) -> tuple[Variant, ...]:
        return (self.shadow,) if self.shadow else self.variants

    def group(self, service: Service) -> str:
        live = f"{service.name}.{self.endpoint.name}.{self.shadow.name}" if self.shadow else service.name
        return self.backfill or live

    def pool(self, variant: Variant) -> str:
        """The executor threads that run a variant. No two variants share any."""
        return f"{self.endpoint.name}.{variant.name}"


def select_workloads(service: Service, only: Collection[str] = (), endpoint_name: str | None = None) -> list[Workload]:
    """For the named variants, or for all, of one endpoint or of every one."""
    if not service.endpoints:
        raise service.source.error((), "the service has no endpoints to serve")
    endpoints = [service.endpoint(endpoint_name)] if endpoint_name else service.endpoints.values()
    known = {one.name for endpoint in endpoints for one in (*endpoint.variants, *endpoint.shadows)}
    for name in set(only) - known:
        raise ServiceError(f'no variant "{name}"; {suggest(name, known)}')
    wanted, workloads = set(only) or known, []
    for endpoint in endpoints:
        tags = {one.name: (one,) if one.partitions else endpoint.untagged for one in endpoint.variants}
        for variants in dict.fromkeys(tags[name] for name in tags if name in wanted):
            if left := [one.name for one in variants if one.name not in wanted]:
                names = " and ".join(one.name for one in variants)
                raise ServiceError(f"{names} share partitions, so they run together; add --variant {left[0]}")
            workloads.append(Workload(endpoint, variants))
        workloads += [Workload(endpoint, tags[str(one.shadows)], one) for one in endpoint.shadows if one.name in wanted]
    return workloads


def pools_of(workloads: Collection[Workload]) -> dict[str, PoolSpec]:
    return {
        workload.pool(one): PoolSpec(one.workflows, one.nodes) for workload in workloads for one in workload.running
    }
