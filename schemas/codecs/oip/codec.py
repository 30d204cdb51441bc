"""The Open Inference Protocol in JSON, as MLServer's Kafka front speaks it."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from headrace.schemas.codecs.codec import Codec
from headrace.schemas.codecs.oip.requests import OipDecoder
from headrace.schemas.codecs.oip.results import OipEncoder, encode_oip_error
from headrace.schemas.errors import Failure, suggest
from headrace.schemas.requests import MAX_ID_CHARACTERS, Headers, Label, Requests
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.service import Service
from headrace.schemas.service.workflow_spec import WorkflowSpec

_MAX_NAME_BYTES = 200


class OipCodec(Codec):
    def __init__(self, service: Service, endpoint: Endpoint, variant: Variant) -> None:
        super().__init__(service, endpoint, variant)
        # Clients name the model that they know. Which variant stands in for it is not theirs to say.
        own = [endpoint.name, *(one.workflow for one in endpoint.variants)]
        self._workflows = dict.fromkeys(own, variant.workflow) | {name: name for name in variant.workflows}
        aliases = endpoint.spec.model_names.items()
        self._workflows |= {alias: self._workflows[name] for alias, name in aliases if name in self._workflows}
        self._cloud_event = lru_cache(256)(self._describe)

    def decoder(self, workflow: WorkflowSpec, reply_topics: Container[str] | None) -> OipDecoder:
        return OipDecoder(workflow, self._variant, (), self._service.file.limits)

    def encoder(self, outputs: Iterable[str], models: Mapping[str, str], tables: Mapping[str, str]) -> OipEncoder:
        return OipEncoder(outputs, self._endpoint.name, self._variant.name, models, tables)

    def error(self, requests: Requests, at: int, failure: Failure) -> bytes:
        return encode_oip_error(requests, at, self._endpoint.name, self._variant.name, failure)

    def labels(self, records: Iterable[Any]) -> list[Label]:
        listed = list(records)
        return list(zip([one.key and _id_in(one.key) for one in listed], _models_in(listed), strict=True))

    def workflow_for(self, model: str | None) -> str | Failure:
        if model is None or model in self._workflows:
            return self._workflows[model or self._endpoint.name]
        hint = "list it under model_names" if "/" in model else suggest(model, self._workflows)
        return Failure("bad_request", f'mlserver-model: this endpoint does not serve "{model}"; {hint}')

    def envelopes(
        self, records: Sequence[Any], ids: Callable[[], Sequence[str]], kept: list[Headers]
    ) -> tuple[list[bytes | None], list[Headers]]:
        names, models = list(map(str.encode, ids())), _models_in(records)
        headers = [
            [*common, ("Ce-Id", name), ("Ce-Requestid", name), *own]
            for common, name, own in zip(map(self._cloud_event, models), names, kept, strict=True)
        ]
        return [record.key or name for record, name in zip(records, names, strict=True)], headers

    def _describe(self, model: str | None) -> Headers:
        service, name = self._service.name, (model or self._endpoint.name).partition("/")[0]
        facts = {
            "Specversion": "0.3",
            "Source": f"io.seldon.serving.deployment.{service}",
            "Type": "io.seldon.serving.inference.response",
            "Modelid": name,
            "Inferenceservicename": service,
            "Endpoint": name,
        }
        return [(f"Ce-{fact}", value.encode()) for fact, value in facts.items()]


def _id_in(key: bytes) -> str | None:
    with suppress(UnicodeError):
        return key.decode() if len(key) <= MAX_ID_CHARACTERS else None
    return None


def _models_in(records: Sequence[Any]) -> list[str | None]:
    headers = [record.headers for record in records]
    are_alike = headers[-1] == headers[0] and headers.count(headers[0]) == len(headers)
    return [_model_in(headers[0])] * len(headers) if are_alike else list(map(_model_in, headers))


def _model_in(headers: Headers) -> str | None:
    """NAME, or NAME/VERSION."""
    found = dict(headers)
    if not (model := found.get("mlserver-model")):
        return None
    if version := found.get("mlserver-version"):
        model += b"/" + version
    return model[:_MAX_NAME_BYTES].decode(errors="replace")
