"""Which variants run in one Deployment, and on which partitions."""

from dataclasses import dataclass

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service
from headrace.worker.process.workloads import Workload, select_workloads


@dataclass(frozen=True)
class Fleet:
    #: The first gives the Deployment its name, which so stays when a canary joins it.
    variants: list[str]
    partitions: dict[Workload, list[int]]

    @property
    def most_busy(self) -> int:
        """Each endpoint's partitions are dealt among all the workers, so the largest share decides."""
        return max(map(len, self.partitions.values()))


def fleets_of(service: Service, asked: int | None) -> list[Fleet]:
    """`--variant` chooses a name in every endpoint, and variants that share partitions can't run apart."""
    groups: list[list[str]] = []
    for workload in select_workloads(service):
        names = [variant.name for variant in workload.running]
        joined = [group for group in groups if set(group) & set(names)]
        merged = list(dict.fromkeys(name for group in (*joined, names) for name in group))
        groups = [*(group for group in groups if group not in joined), merged]
    return [
        Fleet(group, {workload: _own(workload, asked) for workload in select_workloads(service, group)})
        for group in groups
    ]


def _own(workload: Workload, asked: int | None) -> list[int]:
    count = workload.endpoint.partition_count(asked)
    if partitions := workload.endpoint.partitions_of(workload.variants[0], count):
        return partitions
    raise ServiceError(
        f'tags take all {count} partitions of endpoint "{workload.endpoint.name}", leaving "{workload.tag}" none'
    )
