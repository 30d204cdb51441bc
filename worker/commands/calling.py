"""What the commands that call a service share."""

from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

import uvloop

from headrace.producers.files.input_files import Specs
from headrace.producers.kafka.errors import KafkaError, denial, silence_client
from headrace.schemas.errors import HeadraceError, ServiceError
from headrace.schemas.service.service import Service

T = TypeVar("T")


def input_specs(service: Service, endpoint: str, variant: str | None = None) -> Specs:
    called = service.endpoint(endpoint)
    called.require_native()
    variants = called.variants if variant is None else (called.variant(variant),)
    first, *others = [service.workflow(one.workflow).inputs for one in variants]
    if any(other != first for other in others):
        raise ServiceError(f'the variants of "{endpoint}" take different inputs, so one file can\'t feed them all')
    return first


def read_tags(options: Iterable[str]) -> dict[str, str]:
    pairs = [option.partition("=") for option in options]
    if not all(name and equals for name, equals, _ in pairs):
        raise ServiceError("--tag takes NAME=VALUE")
    return {name: value for name, _, value in pairs}


def run_on_kafka(work: Coroutine[Any, Any, T]) -> T:
    silence_client()
    try:
        return uvloop.run(work)
    except (KafkaError, TimeoutError) as error:
        raise HeadraceError(denial(error) or f"Kafka failed: {error!r}") from None
