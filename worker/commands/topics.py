"""`headrace topics`"""

from pathlib import Path

from headrace.producers.kafka.cluster import open_cluster
from headrace.schemas.service.service import Service
from headrace.worker.commands.calling import run_on_kafka
from headrace.worker.reports.lag import open_lag


def topics(file: Path, create: bool, partitions: int | None, replicas: int | None) -> None:
    run_on_kafka(_topics(Service.from_file(file, for_client=True), create, partitions, replicas))


async def _topics(service: Service, create: bool, partitions: int | None, replicas: int | None) -> None:
    names = [name for endpoint in service.endpoints.values() for name in endpoint.all_topics]
    async with open_cluster(service) as cluster:
        if create:
            counts = [(endpoint, endpoint.partition_count(partitions)) for endpoint in service.endpoints.values()]
            for endpoint, count in counts:
                for name in await cluster.create(endpoint, count, replicas):
                    print(f"created {name}")
        found = await cluster.describe(names)
        for endpoint in service.endpoints.values():
            print(f"endpoint {endpoint.name}")
            width = max(map(len, endpoint.all_topics))
            for name in endpoint.all_topics:
                print(f"  {name:{width}}  {f'{found[name].partitions} partitions' if name in found else 'missing'}")
            if requests := found.get(endpoint.topics.requests):
                print(f"  {'partition':>9}  {'lag':>11}  variant")
                async with open_lag(service, requests, service.name, endpoint.start) as group:
                    lags = await group.read()
                for number, lag in lags.items():
                    tags = ", ".join(variant.name for variant in endpoint.variants_on(number))
                    print(f"  {number:>9}  {lag:>11,}  {tags or '(none: its requests wait)'}")
        await cluster.require(names)
