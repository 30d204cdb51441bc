"""A workflow's inputs, from the fields of events."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.schemas.codecs.native.column_reader import ColumnReader
from headrace.schemas.codecs.record.feeds import Feed, feeds_of, prepared
from headrace.schemas.codecs.record.picker import Picker
from headrace.schemas.columns import take
from headrace.schemas.errors import Failure
from headrace.schemas.inputs import read_input
from headrace.schemas.limits import LimitsSpec, check_inputs
from headrace.schemas.requests import Requests
from headrace.schemas.service.event_spec import FieldSpec
from headrace.schemas.service.workflow_spec import InputSpec

log = logging.getLogger(__name__)

_EVENTS_TO_DOUBT = 100


class EventInputs:
    def __init__(self, specs: Mapping[str, InputSpec], fields: Mapping[str, Sequence[FieldSpec]]) -> None:
        self._specs = specs
        self._feeds = {name: feeds_of(name, spec, fields) for name, spec in specs.items()}
        self.picker = Picker([feed.path for feeds in self._feeds.values() for feed in feeds])
        #: The inputs that several fields form, as they are read.
        self._vectors = {
            name: InputSpec(dtype=specs[name].dtype, shape=(len(feeds),))
            for name, feeds in self._feeds.items()
            if len(feeds) > 1
        }
        self._reader = ColumnReader({**specs, **self._vectors}, self._describe)
        self._unseen = [feed for feeds in self._feeds.values() for feed in feeds if feed.default is not None]
        self._events = 0

    def read(self, batch: Requests, events: Sequence[Any], large: Sequence[int], limits: LimitsSpec) -> None:
        """Fills in the batch's columns, owners and failures. The `large` events are held to the limits."""
        values = {name: self._values(name, events) for name in self._specs}
        for at in large:
            given = (
                (feed.field.field, feed.spec.dtype, value)
                for name in self._specs
                for feed, value in self._by_field(name, values[name][at])
            )
            if failure := check_inputs(given, batch.json[at], limits):
                batch.failures.setdefault(at, failure)
        counts = np.ones(len(events), np.int64)
        counts[[*batch.skipped, *batch.tombstones]] = 0
        self._reader.read(batch, lambda name, kept: values[name] if kept is None else take(values[name], kept), counts)
        self._look_for_unseen(events, len(batch.owners))
        for name in self._vectors.keys() & batch.columns.keys():
            if len(shape := self._specs[name].shape) > 1:
                batch.columns[name] = batch.columns[name].reshape(-1, *shape)

    def _look_for_unseen(self, events: Sequence[Any], count: int) -> None:
        """A default would hide a misspelt field for ever."""
        self._unseen = [one for one in self._unseen if self.picker.column(events, one.path).count(None) == len(events)]
        self._events += count
        if self._unseen and self._events >= _EVENTS_TO_DOUBT:
            names, self._unseen = [feed.field.field for feed in self._unseen], []
            log.warning("no event so far has these fields, so all got their defaults", extra={"fields": names})

    def _values(self, name: str, events: Sequence[Any]) -> list[Any]:
        feeds = self._feeds[name]
        if name not in self._vectors:
            return prepared(self.picker.column(events, feeds[0].path), feeds[0])
        rows = self.picker.rows(events, [feed.path for feed in feeds])
        if any(feed.field.from_text or feed.default is not None for feed in feeds):
            rows = zip(*map(prepared, map(list, zip(*rows, strict=True)), feeds), strict=True)
        return list(rows if self._specs[name].type.numeric else map(list, rows))

    def _by_field(self, name: str, value: Any) -> Iterable[tuple[Feed, Any]]:
        return zip(self._feeds[name], value if name in self._vectors else [value], strict=True)

    def _describe(self, name: str, given: Any, json: bool, error: ValueError) -> Failure:
        feed, value = self._feeds[name][0], given
        for feed, value in self._by_field(name, given) if name in self._vectors else ():
            try:
                read_input(value, feed.spec, None, json)
            except ValueError as own:
                error = own
                break
        problem = "is missing or null" if value is None else str(error)
        if isinstance(value, str) and feed.spec.type.numeric:
            unread = " that is no plain decimal number, or does not fit"
            problem += unread if feed.field.from_text else "; from_text: true reads numbers that are written as text"
        return Failure("bad_request", f"{feed.field.field}: {problem}")
