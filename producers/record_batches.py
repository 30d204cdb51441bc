"""Kafka's record batches, unpacked and filled with no Python step for each record.

aiokafka's public interface wraps its compiled record code in Python that costs more than all the rest of a
small request. This module reaches under it, which is why aiokafka's minor version is pinned.
"""

import struct
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from itertools import count, repeat, takewhile
from operator import attrgetter, truth
from typing import Any

from aiokafka.consumer.fetcher import FetchResult
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import _DefaultRecordBatchPy

#: What Python's objects add to each fetched record.
RECORD_OVERHEAD_BYTES = 250
# One `getmany` unpacks about this much from a partition, however well it was compressed.
_UNPACKED_BYTES = 4 << 20
_VALUE = attrgetter("value")


def unpack_in_bulk(consumer: Any) -> None:
    """Make a started, read-committed consumer's `getmany` return aiokafka's compiled records.

    They have `offset`, `timestamp`, `key`, `value` and `headers`. `max_records` must not be given.
    """
    consumer._fetcher._records = _Fetches(consumer._fetcher._records)


class _Fetches(OrderedDict[Any, Any]):
    def __setitem__(self, partition: Any, fetched: Any) -> None:
        # aiokafka insists on this exact type, so a subclass won't do. The proxy avoids a cycle.
        if type(fetched) is FetchResult:
            fetched.getall = partial(_unpack, partition, weakref.proxy(fetched))
        super().__setitem__(partition, fetched)


def _unpack(partition: Any, fetched: Any, max_records: None) -> list[Any]:
    if not fetched.check_assignment(partition):
        return []
    source, records, size = fetched._partition_records, [], 0
    # Its own iterator is a cycle, which would keep the whole fetch in memory until the next collection.
    source._records_iterator = None
    position, batches = source.next_fetch_offset, source._records
    while size < _UNPACKED_BYTES and batches.has_next():
        batch = batches.next_batch()
        if not batch.validate_crc():
            raise CorruptRecordException(f"invalid CRC in {partition}")
        if not batch.is_transactional or _is_committed_data(source, batch):
            try:
                unpacked = list(batch)
            except UnicodeDecodeError:
                unpacked = _with_mended_header_names(batches, batch)
            if unpacked and unpacked[0].offset < position:
                unpacked = [record for record in unpacked if record.offset >= position]
            records += unpacked
            size += sum(map(len, filter(None, map(_VALUE, unpacked)))) + RECORD_OVERHEAD_BYTES * len(unpacked)
        source.next_fetch_offset = batch.next_offset
    fetched._update_position()
    if not batches.has_next():
        fetched._partition_records = None
    return records


class _Lenient(bytearray):
    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return _Lenient(found) if isinstance(place, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


def _with_mended_header_names(batches: Any, batch: Any) -> list[Any]:
    """Kafka accepts a header name that is not UTF-8, and aiokafka then can't read past it.

    Its Python parser can be made to. That needs the batch's bytes, which only the pickled state gives away.
    """
    fetch, end = batches.__reduce__()[2]
    # A batch starts with its base offset in 8 bytes, and then the length of the rest in 4.
    marker = struct.pack(">q", batch.base_offset)
    start = fetch.rindex(marker, 0, end - 12)
    while int.from_bytes(fetch[start + 8 : start + 12]) != end - start - 12:
        start = fetch.rindex(marker, 0, start + 7)
    lenient = _DefaultRecordBatchPy(fetch[start:end])
    lenient._maybe_uncompress()
    lenient._buffer = _Lenient(lenient._buffer)
    return list(lenient)


def _is_committed_data(source: Any, batch: Any) -> bool:
    source._consume_aborted_up_to(batch.base_offset)
    if not batch.is_control_batch:
        return batch.producer_id not in source._aborted_producers
    if source._contains_abort_marker(batch):
        source._aborted_producers.discard(batch.producer_id)
    return False


def append_all(
    builder: Any, timestamp: int, keys: Iterable[Any], values: Iterable[Any], headers: Iterable[Any]
) -> None:
    """Append to a builder from `create_batch` until it is full. It always takes its first message."""
    appended = map(builder._builder.append, count(builder.record_count()), repeat(timestamp), keys, values, headers)
    builder._relative_offset += sum(map(truth, takewhile(truth, appended)))
