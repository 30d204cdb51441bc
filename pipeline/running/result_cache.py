"""Rows' outputs, kept by a digest of all that they depend on."""

import copy
import hashlib
import math
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
import numpy as np

from headrace.pipeline.running.outcome import Callers, Outcome
from headrace.schemas.columns import Column, Columns, Indices, Ragged, take, type_of
from headrace.schemas.errors import Failure
from headrace.schemas.service.service_file import CacheSpec

# A key, an entry, and the dictionary's place for them.
_ENTRY_BYTES = 300
_pack = msgspec.msgpack.Encoder().encode


class _Entry(NamedTuple):
    #: One row of each output, and how such rows make a column.
    rows: tuple[Any, ...]
    forms: tuple[int | str, ...]
    #: An op that declares no types may give others in another batch.
    types: str
    size: int
    expires: float


class ResultCache:
    """The entry that was used longest ago goes first."""

    def __init__(self, spec: CacheSpec) -> None:
        self.size = 0
        self._spec = spec
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def through(
        self,
        scope: bytes,
        outputs: Sequence[str],
        columns: Columns,
        callers: Callers,
        run: Callable[[Columns, int, Callers], Future[Outcome]],
    ) -> Future[Outcome]:
        """`scope` stands for the plan, its outputs and every version. Only the rows that it lacks are `run`."""
        parts = zip(repeat(scope), *(_keyable(columns[name]) for name in sorted(columns)), strict=False)
        keys = [hashlib.blake2b(packed, digest_size=20).digest() for packed in map(_pack, parts)]
        entries = self._find(keys)
        misses = np.flatnonzero([entry is None for entry in entries])
        spans = {span.start: range(*misses.searchsorted([span.start, span.stop])) for span in callers.traced}
        future: Future[Outcome] = Future()

        def finish(ran: Callable[[], Outcome]) -> None:
            with suppress(InvalidStateError):
                try:
                    outcome = ran()
                    self._keep(outcome, outputs, misses, keys, entries)
                    outcome.summaries = {start: outcome.summaries[own.start] for start, own in spans.items() if own}
                    future.set_result(_whole(outcome, outputs, misses, entries))
                except BaseException as error:
                    future.set_exception(error)

        if len(misses):
            missed = {name: take(column, misses) for name, column in columns.items()}
            running = run(missed, len(misses), callers._replace(traced=list(filter(None, spans.values()))))
            running.add_done_callback(lambda done: finish(done.result))
        else:
            finish(lambda: Outcome(misses))
        return future

    def _find(self, keys: list[bytes]) -> list[_Entry | None]:
        now, found = time.monotonic(), []
        with self._lock:
            for key in keys:
                entry = self._entries.get(key)
                if entry := entry if entry and entry.expires > now else None:
                    self._entries.move_to_end(key)
                found.append(entry)
        return found

    def _keep(
        self, outcome: Outcome, outputs: Sequence[str], misses: Indices, keys: list[bytes], entries: list[_Entry | None]
    ) -> None:
        """Fills in `entries` too. A row that failed has none, and one with defaults or a borrowed form is not kept."""
        columns = [outcome.columns[name] for name in outputs] if len(outcome.rows) else []
        forms, expires = tuple(map(_form, columns)), time.monotonic() + (self._spec.ttl_s or math.inf)
        types = str(list(map(type_of, columns)))
        each = zip(*map(_own_rows, columns), strict=True) if columns else repeat(())
        with self._lock:
            for own, row, rows in zip(outcome.rows.tolist(), misses[outcome.rows].tolist(), each, strict=False):
                entries[row] = entry = _Entry(rows, forms, types, _ENTRY_BYTES + sum(map(_size, rows)), expires)
                if own not in outcome.defaults and own not in outcome.forms and entry.size <= self._spec.max_bytes:
                    replaced = self._entries.pop(keys[row], None)
                    self._entries[keys[row]] = entry
                    self.size += entry.size - (replaced.size if replaced else 0)
            while self.size > self._spec.max_bytes:
                self.size -= self._entries.popitem(last=False)[1].size


def _whole(outcome: Outcome, outputs: Sequence[str], misses: Indices, entries: list[_Entry | None]) -> Outcome:
    outcome.cache_hits = len(entries) - len(misses)
    if outcome.cache_hits:
        outcome.failures = {int(misses[row]): failure for row, failure in outcome.failures.items()}
        outcome.defaults = {int(misses[row]): tables for row, tables in outcome.defaults.items()}
        outcome.forms = {int(misses[row]): forms for row, forms in outcome.forms.items()}
        outcome.rows, passed = np.flatnonzero([entry is not None for entry in entries]), list(filter(None, entries))
        if len({entry.types for entry in passed}) > 1:
            for row, entry in zip(outcome.rows.tolist(), passed, strict=True):
                outcome.forms.setdefault(row, set()).add(entry.types)
        for at, name in enumerate(outputs):
            try:
                outcome.columns[name] = _column([entry.rows[at] for entry in passed], passed[0].forms[at])
            except ValueError:
                failure = Failure("op_failed", f'the type of the output "{name}" depends on which rows share a batch')
                outcome.failures |= dict.fromkeys(outcome.rows.tolist(), failure)
                outcome.rows, outcome.columns = outcome.rows[:0], {}
                break
    return outcome


def _keyable(column: Column) -> Iterable[Any]:
    """An input's type is fixed, so its bytes tell its rows apart."""
    return map(np.ndarray.tobytes, map(np.asarray, column)) if isinstance(column, np.ndarray | Ragged) else column


def _form(column: Column) -> int | str:
    return column.axis if isinstance(column, Ragged) else "array" if isinstance(column, np.ndarray) else "list"


def _own_rows(column: Column) -> Iterable[Any]:
    """A view would keep its whole batch in memory, and change with it."""
    return map(np.array, column) if isinstance(column, np.ndarray | Ragged) else map(copy.deepcopy, column)


def _size(row: Any) -> int:
    return sys.getsizeof(row) + (sum(map(_size, row)) if isinstance(row, list) else 0)


def _column(rows: list[Any], form: int | str) -> Column:
    if isinstance(form, int):
        return Ragged.from_rows(rows, form)
    return np.array(rows) if form == "array" else copy.deepcopy(rows)
