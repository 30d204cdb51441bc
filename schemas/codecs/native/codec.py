"""Headrace's own messages."""

from collections.abc import Container, Iterable, Mapping

from headrace.schemas.codecs.codec import Codec
from headrace.schemas.codecs.native.request_decoder import RequestDecoder
from headrace.schemas.codecs.native.results import ResultEncoder, encode_error
from headrace.schemas.errors import Failure
from headrace.schemas.requests import Requests
from headrace.schemas.service.workflow_spec import WorkflowSpec


class NativeCodec(Codec):
    def decoder(self, workflow: WorkflowSpec, reply_topics: Container[str] | None) -> RequestDecoder:
        return RequestDecoder(workflow, self._variant, reply_topics, self._service.file.limits)

    def encoder(self, outputs: Iterable[str], models: Mapping[str, str], tables: Mapping[str, str]) -> ResultEncoder:
        return ResultEncoder(outputs, self._variant.name, models, tables)

    def error(self, requests: Requests, at: int, failure: Failure) -> bytes:
        return encode_error(requests.ids[at], self._variant.name, failure, requests.json[at])
