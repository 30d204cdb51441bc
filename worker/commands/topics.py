"""`headrace topics`"""

import asyncio
import logging
from pathlib import Path

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from headrace.producers.cluster import Cluster, Topic, new_consumer, open_cluster
from headrace.schemas.errors import HeadraceError, ServiceError
from headrace.schemas.service import Endpoint, Service

_DEFAULT_PARTITIONS = 6
_APPEAR_TIMEOUT_S = 30


def topics(file: Path, create: bool, partitions: int | None, replicas: int | None) -> None:
    # aiokafka logs each failure that it then raises.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        asyncio.run(_topics(Service.from_file(file), create, partitions, replicas))
    except (KafkaError, TimeoutError) as error:
        raise HeadraceError(f"Kafka failed: {error!r}") from None


async def _topics(service: Service, create: bool, partitions: int | None, replicas: int | None) -> None:
    names = [name for endpoint in service.endpoints.values() for name in endpoint.topics]
    async with open_cluster(service) as cluster:
        if create:
            counts = [(endpoint, _partitions(endpoint, partitions)) for endpoint in service.endpoints.values()]
            for endpoint, count in counts:
                for name in await cluster.create(endpoint, count, replicas):
                    print(f"created {name}")
            await _await_topics(cluster, names)
        found = await cluster.describe(names)
        for endpoint in service.endpoints.values():
            print(f"endpoint {endpoint.name}")
            width = max(map(len, endpoint.topics))
            for name in endpoint.topics:
                print(f"  {name:{width}}  {f'{found[name].partitions} partitions' if name in found else 'missing'}")
            if requests := found.get(endpoint.topics.requests):
                print(f"  {'partition':>9}  {'lag':>11}  variant")
                for number, lag in enumerate(await _lags(service, requests)):
                    variant = endpoint.variant_on(number)
                    print(f"  {number:>9}  {lag:>11,}  {variant.name if variant else '(none: its requests wait)'}")
        await cluster.require(names)


def _partitions(endpoint: Endpoint, asked: int | None) -> int:
    needed = endpoint.min_partitions
    if asked and asked < needed:
        raise ServiceError(f'the tags of endpoint "{endpoint.name}" need {needed} partitions, not {asked}')
    tags = [variant.partitions for variant in endpoint.variants]
    return asked or (needed if all(tags) else max(_DEFAULT_PARTITIONS, needed + any(tags)))


async def _await_topics(cluster: Cluster, names: list[str]) -> None:
    """A new topic takes a moment to reach the brokers' metadata."""
    async with asyncio.timeout(_APPEAR_TIMEOUT_S):
        while (await cluster.describe(names)).keys() != set(names):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def _lags(service: Service, topic: Topic) -> list[int]:
    partitions = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
    # With no subscription it reads the group's offsets without joining it.
    async with new_consumer(service, group_id=service.name) as consumer:
        consumer.assign(partitions)
        consumer.pause(*partitions)
        starts, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        committed = await asyncio.gather(*map(consumer.committed, partitions))
    return [ends[one] - max(starts[one], done or 0) for one, done in zip(partitions, committed, strict=True)]
