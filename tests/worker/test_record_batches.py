"""Unpacking a fetch, against aiokafka's own builders."""

from types import SimpleNamespace

import google_crc32c
import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords

from headrace.producers.kafka.patches import patch
from headrace.producers.kafka.record_batches import Unpacker, _unpack


def unpacked(content):
    source = SimpleNamespace(next_fetch_offset=0, _records=MemoryRecords(bytes(content)))
    fetched = SimpleNamespace(check_assignment=bool, _update_position=lambda: None, _partition_records=source)
    return [record.value for record in _unpack("partition", fetched, Unpacker(None), None)]


@pytest.mark.parametrize("place", [17, 21, -2])
def test_a_batch_with_a_flipped_bit_is_refused(place):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
    builder.append(0, 0, None, b"value", [])
    content = builder.build()
    assert unpacked(content) == [b"value"]
    content[place] ^= 1
    with pytest.raises(CorruptRecordException):
        unpacked(content)


def test_a_control_batch_outside_any_transaction_is_not_data():
    """Redpanda writes these."""
    batches = []
    for offset, (value, attributes) in enumerate([(b"first", 0), (b"control", 0x20), (b"last", 0)]):
        builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
        builder.append(0, 0, b"key", value, [])
        batches.append(batch := builder.build())
        batch[:8], batch[22] = offset.to_bytes(8), attributes
        batch[17:21] = google_crc32c.value(bytes(batch[21:])).to_bytes(4)
    assert unpacked(b"".join(batches)) == [b"first", b"last"]


def test_a_patch_whose_target_is_gone_says_so():
    with pytest.raises(RuntimeError, match="lacks _renamed; install the version"):
        patch(SimpleNamespace(), "_renamed", None)
