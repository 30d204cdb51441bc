"""Which variant and partition a request goes to. No I/O."""

import asyncio
import random
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.producers.kafka.types import Topic, hash_key
from headrace.schemas.codecs.native.input_encoder import InputEncoder
from headrace.schemas.errors import Failure, RequestError, suggest
from headrace.schemas.service.choice import Choice, Variant, seed_of
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service


@dataclass(eq=False)
class Target:
    """One variant, as a client sends to it."""

    endpoint: Endpoint
    variant: Variant
    topic: Topic
    partitions: list[int]
    #: By workflow.
    encoders: Mapping[str, InputEncoder]
    #: Set where the variant caps its requests in flight.
    room: asyncio.Semaphore | None

    def __post_init__(self) -> None:
        #: Variants with the same channel share a producer.
        self.channel = (self.topic.name, self.variant.client.compression)
        self.encoder = self.encoders[self.variant.workflow]
        client = self.variant.client
        self.is_plain = not (client.retries or client.hedge_ms or client.max_in_flight)

    def encoder_for(self, workflow: object) -> InputEncoder:
        """A DAG that a request carries takes the variant's own inputs."""
        if not isinstance(workflow, str):
            return self.encoder
        if workflow not in self.encoders:
            message = f'workflow: this endpoint does not allow "{workflow}"; {suggest(workflow, self.encoders)}'
            raise RequestError(Failure("bad_request", message))
        return self.encoders[workflow]

    def place(self, key: bytes | None) -> int:
        """An index into `partitions`."""
        hashed = random.getrandbits(31) if key is None else hash_key(key)
        return hashed % len(self.partitions)

    def neighbour(self, place: int) -> int:
        """Workers are dealt partitions in turn, so the last and the first may share one, but never neighbours."""
        return place + 1 if place + 1 < len(self.partitions) else place - 1


class Router:
    """For one endpoint. `before` is the router that this replaces, whose requests may still be in flight."""

    def __init__(self, service: Service, endpoint: Endpoint, topic: Topic, before: "Router | None" = None) -> None:
        self._endpoint = endpoint
        self._choice = Choice(endpoint.name, endpoint.variants)
        self._targets: list[Target] = []
        rooms = (
            {(one.variant.name, one.variant.client.max_in_flight): one.room for one in before._targets}
            if before
            else {}
        )
        for variant in endpoint.variants:
            partitions, limit = endpoint.partitions_of(variant, topic.partitions), variant.client.max_in_flight
            if len(partitions) < (2 if variant.client.hedge_ms else 1):
                need = "hedges, which needs two partitions" if partitions else "has no partition"
                message = f'variant "{variant.name}" {need}: {topic.name} has {len(partitions)} untagged'
                raise service.source.error(("endpoints", endpoint.name, "variants", variant.name), message)
            room = rooms.get((variant.name, limit)) or (asyncio.Semaphore(limit) if limit else None)
            encoders = {name: InputEncoder(service.workflow(name)) for name in variant.workflows}
            self._targets.append(Target(endpoint, variant, topic, partitions, encoders, room))

    def target(self, key: bytes | None, tags: Mapping[str, str], variant: str | None) -> Target:
        if variant is not None:
            return self._targets[self._endpoint.variants.index(self._endpoint.variant(variant))]
        if len(self._targets) == 1 and not self._choice.tags:
            return self._targets[0]
        index = self._choice.choose(random.getrandbits(32) if key is None else seed_of(key), tags)
        if index is None:
            names = ", ".join(sorted(self._choice.tags))
            raise RequestError(
                Failure("wrong_variant", f"no variant matches this request's tags; they match on {names}")
            )
        return self._targets[index]
