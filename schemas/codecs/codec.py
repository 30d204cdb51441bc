"""What the worker needs of a message format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Protocol

from headrace.schemas.codecs.native.results import Answers
from headrace.schemas.codecs.record.framing import Schemas
from headrace.schemas.errors import Failure
from headrace.schemas.requests import Headers, Label, Messages, Requests
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.schemas.service.workflow_spec import WorkflowSpec


class Decoder(Protocol):
    def decode(self, given: Messages) -> Requests:
        """Raises `Split` for requests that can't run together."""

    def identify(self, given: Messages) -> Requests:
        """Only what an error needs, and which requests need not wait for a retry."""


class Encoder(Protocol):
    def encode(self, requests: Requests, answers: Answers) -> list[bytes | None]:
        """A value for each request. Those with a failed row are added to `requests.failures`."""


class Codec(ABC):
    """For one variant of one endpoint."""

    #: Set where messages name schemas, which must be learnt before they are decoded.
    schemas: Schemas | None = None

    def __init__(self, service: Service, endpoint: Endpoint, variant: Variant) -> None:
        self._service = service
        self._endpoint = endpoint
        self._variant = variant

    @abstractmethod
    def decoder(self, workflow: WorkflowSpec, reply_topics: Container[str] | None) -> Decoder:
        """With `reply_topics` None, a request's own choice of topic is ignored."""

    @abstractmethod
    def encoder(self, outputs: Iterable[str], models: Mapping[str, str], tables: Mapping[str, str]) -> Encoder: ...

    @abstractmethod
    def error(self, requests: Requests, at: int, failure: Failure) -> bytes: ...

    def labels(self, records: Iterable[Any]) -> list[Label]:
        """What each record's key and headers say, or nothing in a format whose values say it all."""
        return []

    def workflow_for(self, model: str | None) -> str | Failure:
        """Takes a label's model."""
        return self._variant.workflow

    def envelopes(
        self, records: Sequence[Any], ids: Callable[[], Sequence[str]], kept: list[Headers]
    ) -> tuple[list[bytes | None], list[Headers]]:
        """The results' keys and headers, given the headers that they repeat."""
        return [record.key for record in records], kept
