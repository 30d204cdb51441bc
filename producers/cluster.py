"""Connections to a service's Kafka cluster, with the settings that lose nothing."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaConnectionError, KafkaError, TopicAlreadyExistsError, for_code

from headrace.schemas.endpoints import Endpoint
from headrace.schemas.errors import HeadraceError
from headrace.schemas.service import Service

#: Kafka's own default for `max.message.bytes`.
DEFAULT_MESSAGE_BYTES = 1_048_588
_CLOSE_TIMEOUT_S = 3


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    max_message_bytes: int


def _settings(service: Service) -> dict[str, Any]:
    return {"bootstrap_servers": list(service.file.kafka.brokers), "client_id": f"headrace-{service.name}"}


def new_consumer(service: Service, **options: Any) -> Any:
    return AIOKafkaConsumer(
        **_settings(service) | {"auto_offset_reset": "earliest"} | options,
        enable_auto_commit=False,
        isolation_level="read_committed",
        # An idle fetch holds up, for this long, any partition that becomes fetchable meanwhile.
        fetch_max_wait_ms=100,
        fetch_max_bytes=16 << 20,
        # How soon it learns of partitions that were added.
        metadata_max_age_ms=5000,
    )


def new_producer(service: Service, topics: Iterable[Topic], compression: str | None = None) -> Any:
    limits = [topic.max_message_bytes for topic in topics]
    return AIOKafkaProducer(
        **_settings(service),
        enable_idempotence=True,
        compression_type=compression,
        max_batch_size=min(DEFAULT_MESSAGE_BYTES, *limits),
        max_request_size=max(limits),
    )


async def close_client(stop: Callable[[], Awaitable[None]]) -> None:
    """With the broker away, aiokafka would wait for it for ever."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_CLOSE_TIMEOUT_S):
            await stop()


class Cluster:
    """A service's topics."""

    def __init__(self, service: Service, admin: Any, embedded: bool) -> None:
        self.admin = admin
        self._service = service
        self.embedded = embedded

    async def describe(self, names: Iterable[str]) -> dict[str, Topic]:
        """Those of these topics that exist."""
        names = list(dict.fromkeys(names))
        # Asking for a topic by name creates it on some brokers. That is the embedded broker's only way, but
        # on Kafka it would hide a misspelling.
        found = await self.admin.describe_topics(names if self.embedded else None)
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
        replicas = replicas or min(3, len((await self.admin.describe_cluster())["brokers"]))
        missing = [NewTopic(name, partitions, replicas) for name in endpoint.all_topics if name not in existing]
        if missing:
            # A topic that fails is reported in the response, and raises nothing.
            for name, code, message in (await self.admin.create_topics(missing)).topic_errors:
                if code and for_code(code) is not TopicAlreadyExistsError:
                    raise HeadraceError(f"can't create {name}: {message or for_code(code).__name__}")
        return [topic.name for topic in missing]

    async def _message_limits(self, names: list[str]) -> dict[str, int]:
        """Where a broker won't tell, as without the DescribeConfigs permission, the default is assumed."""
        limits = {}
        wanted = [ConfigResource(ConfigResourceType.TOPIC, name, {"max.message.bytes": None}) for name in names]
        with suppress(KafkaError):
            for response in await self.admin.describe_configs(wanted) if names and not self.embedded else ():
                for _, _, _, name, entries in response.resources:
                    limits[name] = int(entries[0][1]) if entries else DEFAULT_MESSAGE_BYTES
        return limits


@asynccontextmanager
async def open_cluster(service: Service, timeout_ms: int = 10_000) -> AsyncIterator[Cluster]:
    admin = AIOKafkaAdminClient(**_settings(service), request_timeout_ms=timeout_ms)
    try:
        try:
            await admin.start()
        except KafkaConnectionError:
            raise HeadraceError(
                f"can't reach Kafka at {', '.join(service.file.kafka.brokers)}; check kafka.brokers in "
                f"{service.source.name}, or start a broker for local work with: headrace broker"
            ) from None
        identity = (await admin.describe_cluster()).get("cluster_id") or ""
        yield Cluster(service, admin, embedded=identity.startswith("mockCluster"))
    finally:
        await admin.close()
