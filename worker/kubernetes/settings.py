"""What a deployment needs that the service file does not say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    gpu: bool
    image: str | None
    namespace: str | None
    cpu: str | None
    memory: str | None
    port: int
    #: Variables given in the open, and those to be taken from the Secret.
    env: Mapping[str, str]
    secret_env: Sequence[str]
    secret: str | None
    service_account: str | None
    include: Sequence[Path]
    data_claim: str | None
    cache_claim: str | None
    replicas: int
    max_replicas: int | None
    lag: int
    partitions: int | None
    topic_replicas: int | None
    keda: bool
    pod_monitor: bool
    topics_job: bool
