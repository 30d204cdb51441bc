"""A service's topics and groups on its Kafka cluster."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    GroupCoordinatorNotAvailableError,
    GroupLoadInProgressError,
    NotCoordinatorForGroupError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.protocol.metadata import MetadataRequest

from headrace.producers.kafka.connections import open_admin
from headrace.producers.kafka.consumer import theirs
from headrace.producers.kafka.errors import denial
from headrace.producers.kafka.types import DEFAULT_MESSAGE_BYTES, Partition, Topic
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service

_APPEAR_TIMEOUT_S = 30
_RETRY_S = 0.25


class Cluster:
    def __init__(self, service: Service, admin: Any, embedded: bool) -> None:
        self._admin = admin
        self._service = service
        self.embedded = embedded

    async def describe(self, names: Iterable[str]) -> dict[str, Topic]:
        """Those of these topics that exist."""
        names = list(dict.fromkeys(names))
        # Asking for a topic is the embedded broker's only way to create it, but on Kafka that would hide a misspelling.
        request = MetadataRequest(names, allow_auto_topic_creation=self.embedded)
        found = (await self._admin._send_request(request)).to_object()["topics"]
        if denied := {one["topic"] for one in found if one["error_code"] == TopicAuthorizationFailedError.errno}:
            raise HeadraceError(denial(TopicAuthorizationFailedError(denied)))
        counts = {topic["topic"]: len(topic["partitions"]) for topic in found if topic["partitions"]}
        names = [name for name in names if name in counts]
        limits = await self._message_limits(names)
        return {name: Topic(name, counts[name], limits.get(name, DEFAULT_MESSAGE_BYTES)) for name in names}

    async def require(self, names: Iterable[str]) -> dict[str, Topic]:
        names = list(dict.fromkeys(names))
        topics = await self.describe(names)
        if missing := [name for name in names if name not in topics]:
            raise HeadraceError(
                f"Kafka has no topic {', '.join(missing)}; "
                f"create the service's topics with: headrace topics {self._service.source.name} --create"
            )
        self.check_tags(topics)
        return topics

    def check_tags(self, topics: Mapping[str, Topic]) -> None:
        for endpoint in self._service.endpoints.values():
            topic = topics.get(endpoint.topics.requests)
            for variant in endpoint.variants:
                if topic and (last := max(variant.partitions, default=0)) >= topic.partitions:
                    raise self._service.source.error(
                        ("endpoints", endpoint.name, "variants", variant.name, "partitions"),
                        f'variant "{variant.name}" tags partition {last}, but {topic.name} has only '
                        f"0-{topic.partitions - 1}",
                    )

    async def create(self, endpoint: Endpoint, partitions: int, replicas: int | None) -> list[str]:
        """Create those of an endpoint's topics that are missing, and return their names."""
        existing = await self.describe(endpoint.all_topics)
        if requests := existing.get(endpoint.topics.requests):
            partitions = requests.partitions
        missing = [name for name in endpoint.all_topics if name not in existing]
        await self.create_topics(missing, partitions, replicas)
        return missing

    async def create_topics(
        self, names: list[str], partitions: int, replicas: int | None, config: Mapping[str, str] | None = None
    ) -> None:
        replicas = replicas or min(3, len((await self._admin.describe_cluster())["brokers"]))
        topics = [NewTopic(name, partitions, replicas, topic_configs=config) for name in names]
        # A topic that fails is reported in the response, and raises nothing.
        for name, code, message in (await self._admin.create_topics(topics)).topic_errors if topics else ():
            if code and for_code(code) is not TopicAlreadyExistsError:
                raise HeadraceError(f"can't create {name}: {message or for_code(code).__name__}")
        # A new topic takes a moment to reach the brokers' metadata.
        async with asyncio.timeout(_APPEAR_TIMEOUT_S):
            while True:
                with suppress(UnknownTopicOrPartitionError):
                    if (await self.describe(names)).keys() == set(names):
                        return
                await asyncio.sleep(0.05)

    async def committed(self, group: str, partitions: Iterable[Partition]) -> dict[Partition, int]:
        """Of those that have an offset. A cluster that has had no group yet first has to make its offsets' topic."""
        give_up_at, wanted = time.monotonic() + _APPEAR_TIMEOUT_S, theirs(partitions)
        while True:
            try:
                found = await self._admin.list_consumer_group_offsets(group, partitions=wanted)
                return {Partition._make(one): own.offset for one, own in found.items() if own.offset >= 0}
            except (GroupCoordinatorNotAvailableError, NotCoordinatorForGroupError, GroupLoadInProgressError):
                if time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(_RETRY_S)

    async def members(self, group: str) -> dict[str, str]:
        """Each member's client id, by its own."""
        (response,) = await self._admin.describe_consumer_groups([group], await self._admin.find_coordinator(group))
        return {member: client for member, client, *_ in response.groups[0][5]}

    async def evict(self, group: str, member: str) -> None:
        await self._admin._send_request(LeaveGroupRequest(group, member), await self._admin.find_coordinator(group))

    async def _message_limits(self, names: list[str]) -> dict[str, int]:
        """Without the DescribeConfigs permission, the default is assumed."""
        limits = {}
        wanted = [ConfigResource(ConfigResourceType.TOPIC, name, {"max.message.bytes": None}) for name in names]
        for response in await self._admin.describe_configs(wanted) if names and not self.embedded else ():
            for code, _, _, name, entries in response.resources:
                if (problem := for_code(code)).retriable:
                    raise problem(name)
                limits[name] = int(entries[0][1]) if entries else DEFAULT_MESSAGE_BYTES
        return limits


@asynccontextmanager
async def open_cluster(service: Service, timeout_ms: int = 10_000) -> AsyncIterator[Cluster]:
    async with open_admin(service, timeout_ms) as admin:
        identity = (await admin.describe_cluster()).get("cluster_id") or ""
        yield Cluster(service, admin, embedded=identity.startswith("mockCluster"))
