"""Request messages, decoded many at a time into columns."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from operator import attrgetter, not_
from typing import Any

import msgspec
import numpy as np

from headrace.schemas.codecs.native.column_reader import ColumnReader
from headrace.schemas.columns import Indices
from headrace.schemas.errors import Failure, suggest
from headrace.schemas.limits import LimitsSpec, check_inputs
from headrace.schemas.parsing import decoders_for, explain, measure_all, parse_all
from headrace.schemas.requests import UNDECODABLE, DefaultIds, Id, Messages, Request, Requests, is_json
from headrace.schemas.service.choice import Variant
from headrace.schemas.service.workflow_spec import WorkflowSpec

#: Of a request's shared inputs, times its rows.
MAX_SHARED_BYTES = 32 << 20

# The request, its inputs, a list of rows, a {dtype, shape, data} and its shape.
_ENVELOPE_DEPTH = 5
_EXPIRED = Failure("expired", "the deadline passed before the request could run")


_OPTIONS = ("rows", "outputs", "trace", "variant", "workflow", "reply_to")
_options, _NONE = attrgetter(*_OPTIONS), (None,) * len(_OPTIONS)


class _Plain(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A `Request` with no options, which its type shows at a glance."""

    inputs: Any
    id: Id | None = None
    deadline: float | None = None
    rows = outputs = trace = variant = workflow = reply_to = None


class _Addressed(msgspec.Struct):
    id: Id | None = None
    deadline: msgspec.Raw = msgspec.Raw()
    reply_to: msgspec.Raw = msgspec.Raw()


class Split(Exception):
    """These requests can't run together: they want different outputs, get different types, or have too many rows."""

    def __init__(self, groups: Sequence[Indices]) -> None:
        self.groups = groups


class RequestDecoder:
    """Decodes the requests that one variant serves."""

    def __init__(
        self, workflow: WorkflowSpec, variant: Variant, reply_topics: Container[str] | None, limits: LimitsSpec
    ) -> None:
        """With `reply_topics` None, `reply_to` is ignored."""
        self._reply_topics = reply_topics
        self._workflow = workflow
        self._limits = limits
        self._unmeasured_bytes = limits.unmeasured_bytes
        if limits.max_depth < _ENVELOPE_DEPTH + max(len(spec.shape) for spec in workflow.inputs.values()):
            self._unmeasured_bytes = 0
        self._variant = variant.shadows or variant.name
        self._batch_rows = variant.batch.max_rows
        self._takes_workflows = variant.takes_workflows
        self._attributes = {name: f"input_{index}" for index, name in enumerate(workflow.inputs)}
        self._getters = {name: attrgetter(f"inputs.{attribute}") for name, attribute in self._attributes.items()}
        self._columns = ColumnReader(
            workflow.inputs, lambda name, _value, _json, error: Failure("bad_request", f"inputs.{name}: {error}")
        )
        self._inputs = inputs = msgspec.defstruct(
            "Inputs",
            list(self._attributes.values()),
            rename={attribute: name for name, attribute in self._attributes.items()},
            forbid_unknown_fields=True,
            gc=False,
        )
        request = msgspec.defstruct("Request", [("inputs", inputs), ("workflow", msgspec.Raw, None)], bases=(Request,))
        self._plain = msgspec.defstruct("Request", [("inputs", inputs)], bases=(_Plain,))
        self._forms = decoders_for(self._plain), decoders_for(request)

    def decode(self, given: Messages) -> Requests:
        messages, json, failures = self._parse_within_limits(given.values, given.refused)
        batch, now_ms = self._begin(given, messages, json, failures), given.now_ms
        counts = np.ones(len(messages), np.int64)
        plain = self._plain
        unusual = [
            (one.deadline is not None and one.deadline < now_ms) or (type(one) is not plain and _options(one) != _NONE)
            for one in messages
        ]
        for index in compress(range(len(messages)), unusual) if any(unusual) else ():
            message = messages[index]
            if message.reply_to and message.reply_to in (self._reply_topics or ()):
                batch.reply_to[index] = message.reply_to
            if refusal := failures.get(index) or self._refusal(message, now_ms):
                failures[index] = refusal
            elif message.rows or message.outputs is not None or message.trace:
                batch.shaped[index] = message
                counts[index] = message.rows or 1
        if batch.shaped:
            self._require_one_batch(batch, counts)

        def values_of(name: str, kept: Indices | None) -> list[Any]:
            chosen = messages if kept is None else compress(messages, np.bincount(kept).astype(bool).tobytes())
            return list(map(self._getters[name], chosen))

        self._columns.read(batch, values_of, counts)
        return batch

    def _begin(
        self, given: Messages, messages: list[Request], json: list[bool], failed: dict[int, Failure]
    ) -> Requests:
        return Requests(_ids(messages, given.default_ids), json, failed)

    def _require_one_batch(self, batch: Requests, counts: Indices) -> None:
        asked = {at: frozenset(one.outputs) for at, one in batch.shaped.items() if one.outputs is not None}
        groups: defaultdict[frozenset[str] | None, list[int]] = defaultdict(list)
        for at in range(len(counts)) if asked else ():
            if at not in batch.failures:
                groups[asked.get(at)].append(at)
        if len(groups) > 1:
            next(iter(groups.values())).extend(batch.failures)
            raise Split([np.sort(places) for places in groups.values()])
        batch.outputs = next(iter(groups), None)
        cuts, rows, shared = [], 0, 0
        for at, count in enumerate(counts.tolist()):
            size = self._shared_bytes(batch.shaped[at]) if at in batch.shaped else 0
            if rows and (rows + count > self._batch_rows or shared + size > 2 * MAX_SHARED_BYTES):
                cuts.append(at)
                rows = shared = 0
            rows, shared = rows + count, shared + size
        if cuts:
            raise Split(np.split(np.arange(len(counts)), cuts))

    def identify(self, given: Messages) -> Requests:
        """Only where each result goes, and which requests have expired."""
        json = list(map(is_json, given.values))
        messages = list(map(self._salvage, given.values, json))
        batch, now_ms = self._begin(given, messages, json, dict(given.refused)), given.now_ms
        for index, message in enumerate(messages):
            if message.reply_to and message.reply_to in (self._reply_topics or ()):
                batch.reply_to[index] = message.reply_to
            if message.deadline is not None and message.deadline < now_ms:
                batch.failures.setdefault(index, _EXPIRED)
        return batch

    def _parse_within_limits(
        self, values: Sequence[bytes | None], refused: Mapping[int, Failure]
    ) -> tuple[list[Request], list[bool], dict[int, Failure]]:
        large = measure_all(values, self._unmeasured_bytes, self._limits)
        failures = {at: failure for at, failure in large.items() if failure} | dict(refused)
        if not failures:
            messages, json, failures = self._parse(values)
        else:
            kept = [at for at in range(len(values)) if at not in failures]
            json = list(map(is_json, values))
            parsed, _, unparsed = self._parse([values[at] for at in kept])
            rest = iter(parsed)
            messages = [self._salvage(one, json[at]) if at in failures else next(rest) for at, one in enumerate(values)]
            failures |= {kept[at]: failure for at, failure in unparsed.items()}
        for at in set(large) - failures.keys():
            inputs, specs = messages[at].inputs, self._workflow.inputs.items()
            given = ((f"inputs.{name}", spec.dtype, getattr(inputs, self._attributes[name])) for name, spec in specs)
            if failure := check_inputs(given, json[at], self._limits):
                failures[at] = failure
        return messages, json, failures

    def _parse(self, values: Sequence[bytes | None]) -> tuple[list[Request], list[bool], dict[int, Failure]]:
        messages, json, errors = parse_all(values, *self._forms)
        for at in errors:
            messages[at] = self._salvage(values[at], json[at])
        return messages, json, {at: explain(values[at], one, self._limits, self._unknown) for at, one in errors.items()}

    def _unknown(self, place: str, problem: str) -> str | None:
        if not (unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL)):
            return None
        known = self._workflow.inputs if place else set(Request.__struct_fields__) - {"workflow"}
        name = unknown[1][:100]
        if not place and name in self._workflow.inputs:
            return f'"{name}" belongs under "inputs"'
        return f'unknown {"input" if place else "field"} "{name}"; {suggest(name, known)}'

    def _salvage(self, value: bytes | None, json: bool) -> Request:
        """What it takes for the sender to find the error. The inputs are skipped, and take no memory."""
        decode, request = msgspec.json.decode if json else msgspec.msgpack.decode, Request(None)
        with suppress(*UNDECODABLE):
            found = decode(value or b"", type=_Addressed)
            request.id = found.id
            with suppress(*UNDECODABLE):
                request.reply_to = decode(found.reply_to, type=str) if found.reply_to else None
            request.deadline = decode(found.deadline, type=float) if found.deadline else None
        return request

    def _refusal(self, message: Request, now_ms: float) -> Failure | None:
        if message.deadline is not None and message.deadline < now_ms:
            return _EXPIRED
        if message.variant not in (None, self._variant):
            return Failure("wrong_variant", f'"{self._variant}" serves this request')
        if message.rows and message.rows > self._limits.max_rows:
            return self._limits.refuse("max_rows", f"the request has {message.rows:,} rows, more")
        if self._shared_bytes(message) > MAX_SHARED_BYTES:
            return Failure("too_large", f"the shared inputs, repeated for each row, pass {MAX_SHARED_BYTES:,} bytes")
        if message.workflow and not self._takes_workflows and bytes(message.workflow) not in (b"null", b"\xc0"):
            return Failure("bad_request", "workflow: this endpoint does not allow it")
        if not (message.reply_to is None or self._reply_topics is None or message.reply_to in self._reply_topics):
            return Failure("bad_request", "reply_to: this topic is not among the endpoint's reply_topics")
        for name in message.outputs or ():
            if name not in self._workflow.outputs:
                hint = suggest(name[:100], self._workflow.outputs)
                return Failure("bad_request", f'outputs: no output "{name[:100]}"; {hint}')
        return None

    def _shared_bytes(self, message: Request) -> int:
        shared = (self._attributes[name] for name, spec in self._workflow.inputs.items() if spec.shared)
        values = [getattr(message.inputs, attribute) for attribute in shared] if message.rows else []
        return (message.rows or 0) * sum(len(one if isinstance(one, str | bytes) else repr(one)) for one in values)


def _ids(messages: list[Request], default_ids: DefaultIds) -> list[str]:
    ids: list[Any] = [message.id for message in messages]
    if all(ids):
        return ids
    if ids[0] is None and ids.count(None) == len(ids):
        return default_ids(range(len(ids)))
    places = [at for at in np.flatnonzero(np.frombuffer(bytes(map(not_, ids)), bool)).tolist() if ids[at] is None]
    for place, default in zip(places, default_ids(places), strict=True):
        ids[place] = default
    return ids
