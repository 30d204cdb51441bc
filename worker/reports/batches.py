"""Timings records, put back together as the batches that they describe."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import msgspec

from headrace.schemas.requests import UNDECODABLE
from headrace.schemas.timings import OpTiming, Timings


class _Record(Timings):
    #: Left packed: a busy service lists hundreds of thousands a second, and most are only counted.
    ids: msgspec.Raw  # type: ignore[assignment]


_decode = msgspec.msgpack.Decoder(_Record).decode
_decode_ids = msgspec.msgpack.Decoder(list[str]).decode


@dataclass(slots=True)
class TimedBatch:
    name: str
    variant: str
    workflow: str
    worker: str
    written_ms: int
    rows: int
    cache_hits: int
    queue_ns: int
    requests: int = 0
    ops: list[OpTiming] = field(default_factory=list)
    #: Each record's ids, where they were kept.
    packed_ids: list[bytes] = field(default_factory=list)
    #: It holds a request that was asked for by its id.
    sought: bool = False
    #: From its first op's start to its last one's end. With no ops, both are when it was written.
    start_ns: int = 0
    end_ns: int = 0
    record_hashes: tuple[int, ...] = ()
    ids_hash: int = 0

    @property
    def run_ns(self) -> int:
        return max(0, self.end_ns - self.start_ns)

    @property
    def latency_ns(self) -> int:
        return self.queue_ns + self.run_ns

    @property
    def was_served(self) -> bool:
        """Otherwise all its requests failed, and its speed would flatter a broken variant."""
        return bool(self.requests and (self.ops or self.cache_hits))

    def ids(self) -> list[str]:
        return [one for packed in self.packed_ids for one in _unpack(packed)]

    def extend(self, ops: list[OpTiming]) -> None:
        self.ops = self.ops + ops
        self.start_ns = min(map(attrgetter("start_ns"), self.ops), default=self.written_ms * 1_000_000)
        self.end_ns = max(map(attrgetter("end_ns"), self.ops), default=self.start_ns)


class Batches:
    """One endpoint's. It keeps the ids of the first `id_bytes` that it is given, and any that are `sought`."""

    def __init__(self, service: str, endpoint: str, id_bytes: int = 0, sought: Collection[str] = ()) -> None:
        self._origin = (service, endpoint)
        self._id_bytes = id_bytes
        self._sought = {one: one.encode(errors="replace") for one in sought}
        self._by_name: dict[str, TimedBatch] = {}
        #: The records that were left out, by reason.
        self.skipped: Counter[str] = Counter()

    def take(self, kafka_record: Any) -> bool:
        try:
            record = _decode(kafka_record.value)
            requests = _length(packed := bytes(record.ids))
        except (*UNDECODABLE, ValueError):
            return self._skip("unreadable")
        if (record.service, record.endpoint) != self._origin:
            return self._skip("of another service or endpoint")
        if (batch := self._by_name.get(record.batch)) is None:
            origin = (record.batch, record.variant, record.workflow, record.worker, kafka_record.timestamp)
            sizes = (max(0, record.rows), max(0, record.cache_hits), max(0, record.queue_ns))
            batch = self._by_name[record.batch] = TimedBatch(*origin, *sizes)
        if (digest := hash(kafka_record.value)) in batch.record_hashes:
            return self._skip("repeated")
        batch.record_hashes += (digest,)
        batch.requests += requests
        batch.extend(record.ops)
        if requests == 1:
            batch.ids_hash = hash(packed)
        self._keep_ids(batch, packed)
        return True

    def since(self, start_ms: int, most: int | None = None) -> list[TimedBatch]:
        """Oldest first. The older ones, and those beyond the newest `most`, are forgotten."""
        kept = sorted(
            (one for one in self._by_name.values() if one.written_ms >= start_ms), key=attrgetter("written_ms")
        )[-(most or 0) :]
        self._by_name = {one.name: one for one in kept}
        return _join_cut_requests(kept)

    def __len__(self) -> int:
        return len(self._by_name)

    def _skip(self, reason: str) -> bool:
        self.skipped[reason] += 1
        return False

    def _keep_ids(self, batch: TimedBatch, packed: bytes) -> None:
        likely = {one for one, encoded in self._sought.items() if encoded in packed}
        found = sorted(likely.intersection(_unpack(packed))) if likely else []
        batch.sought |= bool(found)
        if self._id_bytes > 0:
            self._id_bytes -= len(packed)
            batch.packed_ids.append(packed)
        elif found:
            batch.packed_ids.append(msgspec.msgpack.encode(found))


def _length(packed: bytes) -> int:
    """Of a msgpack array, from its header."""
    if packed[0] >> 4 == 9:
        return packed[0] & 15
    if width := {0xDC: 2, 0xDD: 4}.get(packed[0]):
        return int.from_bytes(packed[1 : 1 + width])
    raise ValueError


def _unpack(packed: bytes) -> list[str]:
    try:
        return _decode_ids(packed)
    except UNDECODABLE:
        return []


def _join_cut_requests(batches: Iterable[TimedBatch]) -> list[TimedBatch]:
    """A request that was cut across batches is listed alone in each, with the same wait to the nanosecond."""
    groups: defaultdict[object, list[TimedBatch]] = defaultdict(list)
    for one in batches:
        groups[(one.worker, one.variant, one.queue_ns, one.ids_hash) if one.requests == 1 else one.name].append(one)
    return [group[0] if len(group) == 1 else _as_one(group) for group in groups.values()]


def _as_one(slices: list[TimedBatch]) -> TimedBatch:
    """Named for the last, as the result is."""
    whole = replace(
        max(slices, key=lambda one: (len(one.name), one.name)),
        rows=sum(one.rows for one in slices),
        cache_hits=sum(one.cache_hits for one in slices),
        packed_ids=max(one.packed_ids for one in slices),
        ops=[],
    )
    whole.extend([op for one in slices for op in one.ops])
    return whole
