"""Kafka's record batches, unpacked and filled with no Python step for each record.

aiokafka's public interface wraps its compiled record code in Python that costs more than all the rest of a
small request. This is the one module that reaches under it, which is why aiokafka's minor version is pinned.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from functools import partial
from itertools import count, repeat, takewhile
from operator import attrgetter, truth
from typing import Any

from aiokafka.consumer.fetcher import FetchResult
from aiokafka.errors import CorruptRecordException

from headrace.worker.batching import RECORD_OVERHEAD_BYTES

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
            unpacked = list(batch)
            if unpacked and unpacked[0].offset < position:
                unpacked = [record for record in unpacked if record.offset >= position]
            records += unpacked
            size += sum(map(len, filter(None, map(_VALUE, unpacked)))) + RECORD_OVERHEAD_BYTES * len(unpacked)
        source.next_fetch_offset = batch.next_offset
    fetched._update_position()
    if not batches.has_next():
        fetched._partition_records = None
    return records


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
