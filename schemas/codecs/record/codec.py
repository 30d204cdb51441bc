"""Users' own events. A result is the event's kept fields, with the inference added."""

import re
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import repeat
from operator import setitem
from typing import Any

import msgspec
import numpy as np

from headrace.schemas.codecs.codec import Codec
from headrace.schemas.codecs.native.results import ENCODERS, Answers, note_failures, outputs_struct
from headrace.schemas.codecs.record.event_inputs import EventInputs
from headrace.schemas.codecs.record.framing import Schemas, is_framed
from headrace.schemas.codecs.record.picker import Picker, attribute_of
from headrace.schemas.columns import Column, Ragged
from headrace.schemas.errors import Failure
from headrace.schemas.limits import LimitsSpec
from headrace.schemas.parsing import Parsed, decoders_for, explain, measure_all, parse_all
from headrace.schemas.requests import Messages, Requests
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.endpoints import Endpoint
from headrace.schemas.service.event_spec import Scalar, path_of
from headrace.schemas.service.service import Service
from headrace.schemas.service.service_file import EndpointSpec
from headrace.schemas.service.workflow_spec import WorkflowSpec
from headrace.schemas.tensors import json_numbers

_MSGPACK_MAP = re.compile(rb"[\x80-\x8f\xde\xdf]")
_FRAMED = Failure("bad_request", "the event has the Schema Registry's framing, but the service has no schema_registry")


class _Inference(msgspec.Struct, omit_defaults=True, gc=False):
    variant: str
    models: Mapping[str, str] | None = None
    outputs: Any = None
    tables: Mapping[str, str] | None = None
    defaults: list[str] | None = None
    error: Failure | None = None


class _Kept:
    """The fields that results repeat. They are never parsed, so they come back byte for byte."""

    def __init__(self, spec: EndpointSpec) -> None:
        self.added, self.is_whole = spec.inference_field, spec.keep == "all"
        self._set: Any
        if self.is_whole:
            self.decoders = self.flat_decoders = decoders_for(dict[str, msgspec.Raw])
            self._new, self._set, self._key = dict, setitem, self.added
        else:
            paths = [*map(path_of, spec.keep), (self.added,)]
            picker = Picker(paths, msgspec.Raw, msgspec.UNSET)
            self.decoders = picker.decoders
            #: For an event in which the way to a nested field is no object.
            self.flat_decoders = Picker([one for one in paths if not one[1:]], msgspec.Raw, msgspec.UNSET).decoders
            self._new, self._set, self._key = picker.form, setattr, attribute_of(self.added)

    def encode(self, kept: Sequence[Any], inferences: Iterable[_Inference], json: bool) -> list[bytes]:
        kept = kept if all(kept) else [one or self._new() for one in kept]
        deque(map(self._set, kept, repeat(self._key), inferences), 0)
        return list(map(ENCODERS[json], kept))


class RecordCodec(Codec):
    def __init__(self, service: Service, endpoint: Endpoint, variant: Variant) -> None:
        super().__init__(service, endpoint, variant)
        self.schemas = Schemas() if service.file.schema_registry else None
        self._kept = _Kept(endpoint.spec)

    def decoder(self, workflow: WorkflowSpec, reply_topics: Container[str] | None) -> "_Decoder":
        return _Decoder(workflow, self._endpoint.spec, self._kept, self.schemas, self._service.file.limits)

    def encoder(self, outputs: Iterable[str], models: Mapping[str, str], tables: Mapping[str, str]) -> "_Encoder":
        return _Encoder(self, self._kept, outputs, _Inference(self._variant.name, models, None, tables or None))

    def error(self, requests: Requests, at: int, failure: Failure) -> bytes:
        kept = requests.echoes[at] if requests.echoes else None
        return self._kept.encode([kept], [_Inference(self._variant.name, error=failure)], requests.json[at])[0]


class _Decoder:
    def __init__(
        self, workflow: WorkflowSpec, spec: EndpointSpec, kept: _Kept, schemas: Schemas | None, limits: LimitsSpec
    ) -> None:
        self._inputs = EventInputs(workflow.inputs, spec.fields)
        # Python holds True equal to 1, and an event does not.
        self._wanted = {path_of(field): {_typed(one) for one in values} for field, values in spec.filter.items()}
        # Events of other kinds may have any shape, so the way to a nested field is not typed.
        self._filter = Picker([path[:1] for path in self._wanted])
        self._kept = kept
        self._schemas = schemas
        self._limits = limits

    def decode(self, given: Messages) -> Requests:
        batch, values, large = self._open(given)
        stoppers = _stoppers(given)
        if self._wanted:
            batch.skipped = [at for at in self._skipped(batch, _blanked(values, stoppers)) if at not in stoppers]
        self._keep(batch, values := _blanked(values, batch.skipped))
        idle = {*batch.skipped, *batch.tombstones}
        batch.failures |= {at: failure for at, failure in given.refused.items() if at not in idle}
        events = parse_all(values := _blanked(values, batch.failures), self._inputs.picker.decoders)
        self._note(batch, values, events)
        self._inputs.read(batch, events.messages, large, self._limits)
        return batch

    def identify(self, given: Messages) -> Requests:
        """Every event waits, as one that has expired might yet turn out to be of a kind that is skipped."""
        batch, values, _ = self._open(given)
        self._keep(batch, values)
        batch.failures, batch.tombstones = {}, []
        return batch

    def _open(self, given: Messages) -> tuple[Requests, Sequence[bytes | None], list[int]]:
        """The batch, its events with no framing, and which of them are large. Those not to be read are blank."""
        values, limits = given.values, self._limits
        batch = Requests(given.default_ids(range(len(values))), [])
        if self._schemas:
            large = ((at, value) for at, value in enumerate(values) if value and len(value) > limits.max_request_bytes)
            batch.failures = {at: failure for at, value in large if (failure := limits.check_size(value))}
            # Reading its Avro may be what stopped the worker.
            batch.failures |= {at: one for at, one in _stoppers(given).items() if is_framed(values[at])}
            values = self._schemas.unframe(values, batch.failures)
        measured = measure_all(values, limits.unmeasured_bytes, limits)
        batch.failures = {at: failure for at, failure in measured.items() if failure} | batch.failures
        if None in values:
            batch.tombstones = [at for at, value in enumerate(values) if value is None]
        return batch, _blanked(values, [*batch.failures, *batch.tombstones]), list(measured)

    def _skipped(self, batch: Requests, values: Sequence[bytes | None]) -> list[int]:
        """An event that can't be read is of no known kind, so it fails."""
        parsed = parse_all(values, self._filter.decoders)
        passing = np.ones(len(values), bool)
        for path, wanted in self._wanted.items():
            found = map(_typed, self._filter.column(parsed.messages, path))
            passing &= np.fromiter(map(wanted.__contains__, found), bool, len(values))
        passing[[*parsed.errors, *batch.failures, *batch.tombstones]] = True
        skipped: list[int] = np.flatnonzero(~passing).tolist()
        return skipped

    def _keep(self, batch: Requests, values: Sequence[bytes | None]) -> None:
        kept = parse_all(values, self._kept.decoders)
        batch.echoes, batch.json = kept.messages, kept.json
        self._note(batch, values, kept)
        flat = parse_all([values[at] for at in kept.errors], self._kept.flat_decoders)
        for at, echo in zip(kept.errors, flat.messages, strict=True):
            batch.echoes[at], batch.json[at] = echo, not _MSGPACK_MAP.match(values[at] or b"")
        if self._kept.is_whole:
            added = self._kept.added
            taken = Failure("bad_request", f"{added}: the event has this field already; set inference_field")
            batch.failures |= {at: taken for at, event in enumerate(batch.echoes) if event and added in event}

    def _note(self, batch: Requests, values: Sequence[bytes | None], parsed: Parsed) -> None:
        for at, error in parsed.errors.items():
            framed = is_framed(values[at]) and not self._schemas
            batch.failures[at] = _FRAMED if framed else explain(values[at], error, self._limits)


def _stoppers(given: Messages) -> dict[int, Failure]:
    return {at: failure for at, failure in given.refused.items() if failure.stops_workers}


def _blanked(values: Sequence[bytes | None], places: Iterable[int]) -> Sequence[bytes | None]:
    """With an empty event, in its own encoding, at each of these places."""
    blanked = list(values)
    for at in places:
        blanked[at] = b"\x80" if _MSGPACK_MAP.match(values[at] or b"") else b"{}"
    return blanked


def _typed(value: Any) -> Any:
    return value if type(value) is str else (type(value) is bool, value if isinstance(value, Scalar) else ())


class _Encoder:
    def __init__(self, codec: Codec, kept: _Kept, outputs: Iterable[str], common: _Inference) -> None:
        self._names = list(outputs)
        self._outputs = outputs_struct(self._names)
        self._codec = codec
        self._kept = kept
        self._common = common

    def encode(self, requests: Requests, answers: Answers) -> list[bytes | None]:
        note_failures(requests, answers)
        owners, encodings = requests.owners[answers.rows], np.array(requests.json)
        results = np.full(len(requests.ids), b"", object)
        for json in set(encodings[owners].tolist()):
            inferences, places = self._inferences(answers, json), owners.tolist()
            if not (own := encodings[owners] == json).all():
                inferences, places = [inferences[row] for row in np.flatnonzero(own)], owners[own].tolist()
            kept = requests.echoes if len(places) == len(results) else [requests.echoes[at] for at in places]
            results[places] = np.fromiter(self._kept.encode(kept, inferences, json), object, len(places))
        results[requests.tombstones] = None
        for at, failure in requests.failures.items():
            results[at] = self._codec.error(requests, at, failure)
        encoded: list[bytes | None] = results.tolist()
        return encoded

    def _inferences(self, answers: Answers, json: bool) -> list[_Inference]:
        common = self._common
        outputs = map(self._outputs, *(_as_lists(answers.columns[name], json) for name in self._names))
        made = list(map(_Inference, repeat(common.variant), repeat(common.models), outputs, repeat(common.tables)))
        for at, row in enumerate(answers.rows.tolist()) if answers.defaults else ():
            made[at].defaults = sorted(answers.defaults.get(row, ())) or None
        return made


def _as_lists(column: Column, json: bool) -> Any:
    if isinstance(column, Ragged):
        return [_as_lists(row, json) for row in column]
    if not isinstance(column, np.ndarray):
        return column
    return json_numbers(column) if json else column.tolist()
