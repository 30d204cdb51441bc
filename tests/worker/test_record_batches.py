"""Unpacking a fetch, against aiokafka's own builders."""

from types import SimpleNamespace

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from headrace.producers.kafka.record_batches import _unpack


def unpacked(content):
    source = SimpleNamespace(next_fetch_offset=0, _records=MemoryRecords(bytes(content)))
    fetched = SimpleNamespace(check_assignment=bool, _update_position=lambda: None, _partition_records=source)
    return [record.value for record in _unpack("partition", fetched, None, None)]


@pytest.mark.parametrize("place", [17, 21, -2])
def test_a_batch_with_a_flipped_bit_is_refused(place):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
    builder.append(0, 0, None, b"value", [])
    content = builder.build()
    assert unpacked(content) == [b"value"]
    content[place] ^= 1
    with pytest.raises(CorruptRecordException):
        unpacked(content)
