"""The keys of a service file, as they are written. Field docstrings become the JSON Schema's help."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal, TypeAlias
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from headrace.schemas.limits import LimitsSpec
from headrace.schemas.service.event_spec import Fields, Keep, PathText, RegistrySpec, Wanted
from headrace.schemas.service.kafka_spec import KafkaSpec
from headrace.schemas.service.section import Count, Name, Names, Section
from headrace.schemas.service.workflow_spec import FieldName, WorkflowSpec

BackendName: TypeAlias = Literal["tensorrt", "onnxruntime"]

_MAX_PARTITION = 100_000


def check_topic(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", value):
        raise ValueError("a topic's name is 1 to 249 letters, digits, dots, underscores and hyphens")
    return value


def _table_source(value: SecretStr) -> SecretStr:
    scheme, remote, _ = value.get_secret_value().partition("://")
    # A mistyped address must not become a folder's name, password and all.
    if scheme not in ("redis", "rediss") if remote else ":" in scheme:
        raise ValueError("expected a redis:// or rediss:// address, or a folder with no colon in its path")
    try:
        if remote and not ((url := urlsplit(value.get_secret_value())).port != 0 and "@" not in "".join(url[2:])):
            raise ValueError
    except ValueError:
        raise ValueError("not a valid address; in a password, write / # ? @ and [ as %2F %23 %3F %40 and %5B") from None
    if remote and not re.fullmatch(r"/?\d*", url.path):
        raise ValueError("after the port, an address has at most a database's number")
    return value


def _partitions(value: object) -> object:
    numbers: set[int] = set()
    for part in value if isinstance(value, list) else str(value).split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", str(part))
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_PARTITION:
            raise ValueError(f'"{part}" is not a partition or a range; write 3, 0-4 or [0, 2, 5-7]')
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not numbers:
        raise ValueError("name at least one partition")
    return numbers


def _tag_values(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    if not values or not all(type(one) in (str, int) for one in values):
        raise ValueError('expected text or a list of it; quote words such as "no" and numbers such as "1.10"')
    return set(map(str, values))


def read_time(value: object) -> datetime:
    """ISO 8601, in UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f'expected a time such as 2030-01-31 or 2030-01-31T14:00, not "{value}"') from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def read_start(value: object) -> "Start":
    try:
        return "earliest" if value == "earliest" else "latest" if value == "latest" else read_time(value)
    except ValueError as error:
        raise ValueError(str(error).replace("expected", "expected earliest, latest, or")) from None


def _timings(value: object) -> object:
    if value is None or isinstance(value, str):
        return value != "false" and value and check_topic(value)
    if value is not False:
        raise ValueError("expected a topic's name, or false")
    return value


Topic = Annotated[str, AfterValidator(check_topic)]
Start: TypeAlias = Literal["earliest", "latest"] | datetime


class WorkerSpec(Section):
    threads: Annotated[int, Field(ge=1, le=64)] | None = None
    """Batches run at once. The default is 2 on the CPU and 4 on a GPU."""
    processes: Annotated[int, Field(ge=1, le=256)] = 1
    """Workers that one `headrace run` starts."""
    gpu: Annotated[int, Field(ge=0)] = 0
    """The index of the GPU to use."""
    plan_cache: str | None = None
    """The folder of built engines, and of what examining each model found. The default is ~/.cache/headrace/plans."""
    max_waiting_bytes: Annotated[int, Field(ge=1 << 16)] = 32 << 20
    """Memory for requests that are fetched and not yet in a batch."""
    drain_timeout_s: Annotated[float, Field(gt=0, le=240)] = 25
    """How long batches in flight may take to finish after SIGTERM."""


class ModelSpec(Section):
    source: str
    """hf://OWNER/REPO/PATH, an .onnx or .plan file, or a folder of numbered versions."""
    version: Annotated[int, Field(ge=0)] | None = None
    """Of those in its folder, the one to serve. The default is the highest that loads."""
    precision: Literal["fp16", "fp32"] | None = None
    """On TensorRT. The default is the model's own, with TF32; fp32 switches TF32 off."""
    backend: BackendName | None = None
    """Overrides the worker's backend for this model."""
    max_rows: Count | None = None
    """The most rows that the model is given at once."""
    max_length: Count | None = None
    """The longest row that the model takes, where a length varies."""
    min_length: Count = 1
    """The shortest row that the model takes, where a length varies."""
    ids: dict[str, Count | None] = {}
    """Where its tables can't be seen, as in a .plan: {INPUT: its table's size}, or null for what is no id."""
    threads: Count | None = None
    """On ONNX Runtime, the cores that one piece may use. The default is 1, and up to 4 for a piece that runs alone."""
    tolerance: Annotated[float, Field(gt=0)] = 0.02
    """How far a row from TensorRT may lie from ONNX Runtime's, as a relative error."""


class TableSpec(Section):
    source: Annotated[SecretStr, AfterValidator(_table_source)]
    """A folder, or a redis:// or rediss:// address."""
    missing: Literal["zeros", "reject"] = "zeros"
    """What an id that the table lacks gets."""
    on_outage: Literal["wait", "defaults"] = "wait"
    """With defaults, ids that can't be read get zeros, and their results say so."""
    cache_bytes: Annotated[int, Field(ge=0)] = 128 << 20
    timeout_ms: Count = 2000
    """For each of Redis's answers."""
    plain: bool = False
    """The source holds keys and values of your own, for your ops to read, rather than vectors."""

    @property
    def is_remote(self) -> bool:
        return "://" in self.source.get_secret_value()


class CacheSpec(Section):
    max_bytes: Count
    ttl_s: Annotated[float, Field(gt=0)] | None = None
    """How long a result may be reused."""


class BatchSpec(Section):
    max_rows: Count = 32_768
    """The most rows in a batch. A request with more is cut, and its results are joined."""
    max_bytes: Count = 16 << 20
    """The most request bytes in a batch, and about the most result bytes. A larger request runs alone."""
    max_wait_ms: Annotated[float, Field(ge=0, le=60_000)] = 0
    """How long a request may wait for others to fill its batch."""


class ClientSpec(Section):
    connect_timeout_ms: Count = 10_000
    """How long a client may take to connect."""
    retries: Annotated[int, Field(ge=0, le=100)] = 0
    """How many more times a call is sent after a timeout, to the same partition."""
    hedge_ms: Annotated[float, Field(gt=0)] | None = None
    """After this long with no result, a second copy goes to the variant's next partition."""
    compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None
    max_in_flight: Count | None = None
    """The most requests that one client has unanswered at once."""
    slice_rows: Count | None = None
    """A call with more rows than this is sent as slices, which run side by side."""


class AllowSpec(Section):
    workflows: Names = ()
    """The other workflows that a request may name."""
    nodes: Names = ()
    """The nodes that a request may wire into a DAG of its own: WORKFLOW.NODE, or WORKFLOW for all of its nodes."""


class VariantSettings(Section):
    workflow: str | None = None
    timeout_ms: Count = 30_000
    """How long a client waits for a result."""
    op_timeout_ms: Count = 60_000
    """How long one call of an op, or one piece on an engine, may take before it counts as hung."""
    batch: BatchSpec = Field(default_factory=BatchSpec)
    client: ClientSpec = Field(default_factory=ClientSpec)
    allow: AllowSpec = Field(default_factory=AllowSpec)
    """What a request's `workflow` may hold. By default, nothing."""


class VariantSpec(VariantSettings):
    partitions: Annotated[frozenset[int], BeforeValidator(_partitions, int | str | list[int | str])] | None = None
    """The partitions tagged with this variant: 3, 0-4 or [0, 2, 5-7]. The default is all untagged ones."""
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """Its share of requests. The default is its number of partitions."""
    match: dict[str, Annotated[frozenset[str], BeforeValidator(_tag_values, str | int | list[str | int])]] = {}
    """{TAG: VALUE or VALUES}: it takes the requests that have all these tags, and no others."""
    shadows: str | None = None
    """The variant whose requests this one also runs, without answering for it."""


class TopicsSpec(Section):
    requests: Topic | None = None
    results: Topic | None = None
    timings: Annotated[str | Literal[False] | None, BeforeValidator(_timings)] = None
    """false writes none."""
    dead_letters: Topic | None = None


class EndpointSpec(VariantSettings):
    defaults: VariantSettings = Field(default_factory=VariantSettings)
    """Merged, key by key, under each variant."""
    variants: dict[Name, VariantSpec] = {}
    topics: TopicsSpec = Field(default_factory=TopicsSpec)
    """The defaults are NAME.ENDPOINT.requests, .results, .timings and .dead-letters."""
    keep_headers: tuple[str, ...] = ()
    """Request headers that results repeat, besides tracing and correlation headers."""
    reply_topics: tuple[Topic, ...] = ()
    """The topics that a request's `reply_to` may name."""
    max_age_ms: Count | None = None
    """A request whose Kafka timestamp is older than this is answered `expired` without running."""
    start: Annotated[Start, BeforeValidator(read_start, str)] = "earliest"
    """Where to begin on a partition with no committed offset: earliest, latest, or an ISO 8601 time."""
    dead_letters: Literal["whole", "position"] = "whole"
    """With position, a dead letter says only where its request is, and with which code it failed."""
    codec: Literal["native", "record", "oip"] = "native"
    """The form of its messages: Headrace's own, your own events, or the Open Inference Protocol."""
    fields: dict[str, Fields] = {}
    """For record: the field, or the fields, of each input. The default is the field of the input's name."""
    keep: Keep = None
    """For record: the fields that a result repeats, or all."""
    filter: dict[PathText, Wanted] = {}
    """For record: {FIELD: VALUE or VALUES}. An event that lacks any of these gets no result."""
    inference_field: Annotated[FieldName, Field(min_length=1)] = "inference"
    """For record: the field that a result adds."""
    model_names: dict[str, str] = {}
    """For oip: the workflow that serves each further NAME, or NAME/VERSION, that requests' headers may give."""


class ServiceFile(Section):
    """A Headrace service."""

    name: Name
    """Also the consumer group."""
    kafka: KafkaSpec = Field(default_factory=KafkaSpec)
    schema_registry: RegistrySpec | None = None
    """Where the schemas of Avro events are."""
    delivery: Literal["at_least_once", "exactly_once"] = "at_least_once"
    """With exactly_once, results, dead letters and offsets commit together in Kafka transactions."""
    limits: LimitsSpec = Field(default_factory=LimitsSpec)
    worker: WorkerSpec = Field(default_factory=WorkerSpec)
    reload_interval_s: Annotated[float, Field(gt=0)] = 5
    """How often a worker looks for new versions of models and tables, and a client for changes in this file."""
    plugins: Names = ()
    """Python files beside the service file, or module names, that register ops."""
    models: dict[Name, ModelSpec] = {}
    tables: dict[Name, TableSpec] = {}
    together: tuple[Annotated[tuple[str, ...], Field(min_length=2)], ...] = ()
    """Lists of models and tables, such as [[ranker, features]]. Those in one list are served only at equal versions."""
    cache: CacheSpec | None = None
    """Keeps rows' results, and answers equal rows from them."""
    workflows: dict[Name, WorkflowSpec] = Field(min_length=1)
    endpoints: dict[Name, EndpointSpec] = {}
