"""Kafka's record batches, unpacked and filled with no Python step for each record.

aiokafka's public interface wraps its compiled record code in Python that costs more than all the rest of a
small request. This module reaches under it.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import count, repeat, takewhile
from operator import attrgetter, truth
from typing import Any, NamedTuple

import cramjam
import google_crc32c
import numpy as np
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.util import decode_varint_py

from headrace.producers.kafka.patches import patch
from headrace.producers.kafka.types import RECORD_OVERHEAD_BYTES, Partition
from headrace.schemas.limits import UNREAD

# One `getmany` unpacks about this much from a partition, however well it was compressed.
_UNPACKED_BYTES = 4 << 20
_BATCH_HEADER_BYTES = 61
_EPOCH = slice(12, 16)
# It covers all that follows it.
_CRC = slice(17, 21)
_MIN_BATCH_BYTES = 128 << 20
# Records and headers, which take 30 times their size once unpacked. They are counted only in a large batch.
_MAX_BATCH_ITEMS, _UNCOUNTED_BYTES = 1_000_000, 8 << 20
# By Kafka's number for each. Snappy can't shrink anything enough to be a danger.
_CODECS: dict[int, Any] = {1: cramjam.gzip, 3: cramjam.lz4, 4: cramjam.zstd}
_VALUE = attrgetter("value")


class _Unread(NamedTuple):
    offset: int
    timestamp: int
    headers: list[Any]
    key: None = None
    value: bytes = UNREAD


class Unpacker(OrderedDict[Any, Any]):
    """Takes the place of a consumer's fetched data, by partition, and notes the leaders' epochs in it."""

    def __init__(self, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        #: The partitions whose latest records began under another leader than those before, and where.
        self.new_leaders: dict[Partition, int] = {}
        #: The first offset read under each epoch.
        self._epochs: defaultdict[Partition, list[tuple[int, int]]] = defaultdict(list)

    def __setitem__(self, partition: Any, fetched: Any) -> None:
        # aiokafka insists on this exact type, so a subclass won't do. The proxy avoids a cycle.
        if type(fetched) is FetchResult:
            patch(fetched, "getall", partial(_unpack, partition, weakref.proxy(fetched), self))
            # Its own iterator is a cycle, which would keep the whole fetch in memory until the next collection.
            patch(fetched._partition_records, "_records_iterator", None)
        super().__setitem__(partition, fetched)

    def note_epoch(self, partition: Partition, offset: int, epoch: int) -> None:
        if not (known := self._epochs[partition]) or known[-1][1] != epoch:
            if known:
                self.new_leaders.setdefault(partition, offset)
            known.append((offset, epoch))

    def epoch_before(self, partition: Partition, offset: int) -> int:
        return next((epoch for first, epoch in reversed(self._epochs[partition]) if first < offset), -1)

    def forget(self, partition: Partition) -> None:
        self._epochs.pop(partition, None)
        self.new_leaders.pop(partition, None)


def unpack_in_bulk(consumer: Any, max_value_bytes: int | None) -> Unpacker:
    """Make a started, read-committed consumer's `getmany` return aiokafka's compiled records.

    `max_records` must not be given. A compressed batch that would unpack to far more than `max_value_bytes` is not
    unpacked, and its values are `UNREAD`.
    """
    unpacker = Unpacker(max_value_bytes and max(2 * max_value_bytes, _MIN_BATCH_BYTES))
    patch(consumer._fetcher, "_records", unpacker)
    return unpacker


def _unpack(partition: Any, fetched: Any, unpacker: Unpacker, max_records: None) -> list[Any]:
    if not fetched.check_assignment(partition):
        return []
    source, records, size, limit = fetched._partition_records, [], 0, unpacker.limit
    position, batches = source.next_fetch_offset, source._records
    # Only the pickled state gives the fetched bytes away.
    fetch, end = batches.__reduce__()[2]
    while size < _UNPACKED_BYTES and batches.has_next():
        # A batch starts with its base offset in 8 bytes, and then the length of the rest in 4.
        batch, start, end = batches.next_batch(), end, end + 12 + int.from_bytes(fetch[end + 8 : end + 12])
        packed = memoryview(fetch)[start:end]
        # aiokafka's own check takes ten times as long.
        if google_crc32c.value(packed[_CRC.stop :]) != int.from_bytes(packed[_CRC]):
            raise CorruptRecordException(f"a batch in {partition} is damaged, or of a format from before Kafka 0.11")
        unpacker.note_epoch(partition, source.next_fetch_offset, int.from_bytes(packed[_EPOCH], signed=True))
        if _is_committed_data(source, batch):
            measured = _measure(batch, packed, limit) if limit and batch.compression_type in _CODECS else len(packed)
            if measured is None:
                unpacked = [_Unread(at, batch.max_timestamp, []) for at in range(batch.base_offset, batch.next_offset)]
            else:
                unpacked = _records(batch, packed)
            if unpacked and unpacked[0].offset < position:
                unpacked = [record for record in unpacked if record.offset >= position]
            records += unpacked
            if batch.compression_type and not (limit and batch.compression_type in _CODECS):
                measured = sum(map(len, filter(None, map(_VALUE, unpacked))))
            size += (measured or 0) + RECORD_OVERHEAD_BYTES * len(unpacked)
        source.next_fetch_offset = batch.next_offset
    fetched._update_position()
    if not batches.has_next():
        fetched._partition_records = None
    return records


def _measure(batch: Any, packed: memoryview, limit: int) -> int | None:
    """The bytes of a compressed batch's records, or None if unpacking them would take too much memory."""
    for room in (_UNCOUNTED_BYTES, limit):
        plain = np.empty(room, np.uint8)
        with suppress(cramjam.DecompressionError):
            size: int = _CODECS[batch.compression_type].decompress_into(packed[_BATCH_HEADER_BYTES:], plain)
            return size if size <= _UNCOUNTED_BYTES or _has_few_items(plain.data[:size]) else None
    return None


def _has_few_items(records: memoryview) -> bool:
    """A record is its length, a byte, two numbers, its key and its value with their lengths, and its header count."""
    items = end = 0
    while end < len(records) and items <= _MAX_BATCH_ITEMS:
        length, at = decode_varint_py(records, end)
        end, at = at + length, at + 1
        for has_content in (False, False, True, True):
            length, at = decode_varint_py(records, at)
            at += max(length, 0) * has_content
        items += 1 + decode_varint_py(records, at)[0]
    return items <= _MAX_BATCH_ITEMS


def _records(batch: Any, packed: memoryview) -> list[Any]:
    try:
        return list(batch)
    except UnicodeDecodeError:
        # Kafka accepts a header name that is not UTF-8. Only aiokafka's Python parser can be made to read past it.
        lenient = _DefaultRecordBatchPy(bytes(packed))
        lenient._maybe_uncompress()
        lenient._buffer = _Lenient(lenient._buffer)
        return list(lenient)


class _Lenient(bytearray):
    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return _Lenient(found) if isinstance(place, slice) else found

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


def _is_committed_data(source: Any, batch: Any) -> bool:
    """No control batch is data. Redpanda has ones outside transactions, and compaction leaves ones with no record."""
    if not batch.is_transactional:
        return not batch.is_control_batch
    source._consume_aborted_up_to(batch.base_offset)
    if not batch.is_control_batch:
        return batch.producer_id not in source._aborted_producers
    if any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
        source._aborted_producers.discard(batch.producer_id)
    return False


def append_all(
    builder: Any, timestamp: int, keys: Iterable[Any], values: Iterable[Any], headers: Iterable[Any]
) -> None:
    """Append to a builder from `create_batch` until it is full. It always takes its first message."""
    appended = map(builder._builder.append, count(builder.record_count()), repeat(timestamp), keys, values, headers)
    builder._relative_offset += sum(map(truth, takewhile(truth, appended)))
